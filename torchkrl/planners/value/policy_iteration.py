"""The steps of planning on a value GP: the support, the Bellman operator, and the solution."""

import contextlib
import math
from dataclasses import dataclass

import torch

from torchkrl.dynamics import States
from torchkrl.effort import effort
from torchkrl.envs import Transitions
from torchkrl.envs.rewards import StateReward
from torchkrl.errors import InputError, TorchKRLError
from torchkrl.gp.subsets import spread_out
from torchkrl.planners.base import MDP, Penalty
from torchkrl.planners.search import ActionSearch
from torchkrl.planners.value import region
from torchkrl.planners.value.bellman import Bellman, DivergedError, Solution
from torchkrl.planners.value.interpolation import VALUE_STEPS, Values, interpolators
from torchkrl.planners.value.planner import ValuePlanner
from torchkrl.planners.value.quadratic import linear_quadratic_values
from torchkrl.planners.value.selection import best_in_model
from torchkrl.planners.value.support import Support
from torchkrl.spaces import Space
from torchkrl.streams import Streams

# The objective is smoothed by this share of the spacing, so that no goal slips between points.
SMOOTHING = 0.3
# Passing a side of the box by its whole width costs this share of the range of returns: enough to
# turn a plan back, and too little to outweigh the task.
PENALTY = 0.3
# A grid in more coordinates has too few points on each.
GRID_DIMS = 2
# By default. The first is the paper's. A box guessed from the data has wide margins to cover.
BOXED_GRID_POINTS, OPEN_GRID_POINTS, SCATTERED_POINTS = 21**2, 35**2, 625
# Memory: a dense matrix of the support points, and a scattered one's for every option.
MOST_SUPPORT_POINTS, MOST_WEIGHTS = 5000, 100_000_000
# Episodes in the model that choose a value function, from each kind of start.
STARTS = 5


@dataclass(frozen=True)
class PolicyIteration:
    """The settings of the value planner. `box` is the state space, if a simulator defines one."""

    kind: str
    support_points: int | None
    value_step: str
    iterations: int
    planning: ActionSearch
    acting: ActionSearch
    box: Space | None

    def on_grid(self, dims: int) -> bool:
        return self.kind == "grid" or (self.kind == "auto" and dims <= GRID_DIMS)

    def count(self, dims: int) -> int:
        grid = OPEN_GRID_POINTS if self.box is None else BOXED_GRID_POINTS
        return self.support_points or (grid if self.on_grid(dims) else SCATTERED_POINTS)

    def per_axis(self, dims: int) -> int:
        return min(
            max(int(self.count(dims) ** (1 / dims) + 1e-9), 3), effort().most_support_per_axis
        )

    @property
    def most_scattered(self) -> int:
        return math.isqrt(MOST_WEIGHTS // len(self.planning.options))

    def check_memory(self, dims: int) -> None:
        if self.on_grid(dims) and self.per_axis(dims) ** dims > MOST_SUPPORT_POINTS:
            raise InputError(
                f"A grid on {dims} coordinates needs more than the limit of "
                f"{MOST_SUPPORT_POINTS} support points. Use learner.support=scattered."
            )
        if not self.on_grid(dims) and self.count(dims) > self.most_scattered:
            raise InputError(
                f"With {len(self.planning.options)} actions to plan over, the limit is "
                f"{self.most_scattered} scattered support points. "
                "Lower learner.support_points or learner.planning_actions."
            )

    def support(self, mdp: MDP, data: Transitions, streams: Streams) -> Support:
        seen = data.visited
        box = self.box or region.planning_box(mdp.objective.space, seen, mdp.objective)
        if self.on_grid(box.size):
            self.check_memory(box.size)
            return Support.grid(box, self.per_axis(box.size), streams.device)
        # Until its angles are recognised, a task has more coordinates than was allowed for.
        count = min(self.count(box.size), self.most_scattered)
        if self.box is None:
            cloud = region.reachable_states(mdp.dynamics, box, seen, streams)
            return region.scattered_support(box, cloud, seen, count)
        cloud = box.spread(streams.uniform("cloud", 0, 10 * count, box.size)[0])
        return region.scattered_support(box, cloud, seen[:0], count)

    def bellman(
        self, mdp: MDP, support: Support, data: Transitions, pessimism: float = 0.0
    ) -> Bellman:
        """The Bellman operator at the support points, for `mdp` smoothed and penalised."""
        box, objective = support.box, mdp.objective
        if isinstance(objective.reward, StateReward):
            rewards = objective.reward(support.points)
        else:
            rewards = data.rewards.masked_fill(data.terminated, float(data.rewards.median()))
        # The worst is not zero: where rewards are negative, that would be the best there is.
        returns = torch.cat([rewards / (1 - mdp.gamma), data.rewards[data.terminated]])
        worst, best = map(float, returns.aminmax())
        low, high = box.bounds(rewards.device)
        slope = PENALTY * (best - worst) / (high - low)
        penalty = Penalty(region.open_sides(box, objective), slope, pessimism, worst)
        if self.value_step != "paper":
            objective = objective.smoothed((SMOOTHING * support.spacing).square())
        return Bellman(MDP(mdp.dynamics, objective, mdp.gamma, penalty), support, self.planning)

    def solve(self, bellman: Bellman, data: Transitions, start: Values | None = None) -> Solution:
        """Policy iteration with this value step or, if it diverges, the next safer one."""
        support, diverged = bellman.support, list[str]()
        guesses = [] if support.is_grid else linear_quadratic_values(bellman, data)
        for step in VALUE_STEPS[VALUE_STEPS.index(self.value_step) :]:
            found = []
            for interpolator in interpolators(support, step, guesses):
                with contextlib.suppress(DivergedError, torch.linalg.LinAlgError):
                    found.append(bellman.iterate(interpolator, self.iterations, start))
            if len(found) > 1:
                values, starts = [each.value for each in found], _starts(data, support)
                found = [found[best_in_model(bellman.mdp, self.planning.options, starts, values)]]
            if found:
                return Solution(found[0].value, found[0].history, found[0].stable, diverged)
            diverged.append(step)
        raise TorchKRLError(
            "Planning diverged under every value step, so the model's predictions are not "
            "finite. Check the scale of the rewards and observations."
        )

    def greedy(
        self, mdp: MDP, bellman: Bellman, solution: Solution, data: Transitions
    ) -> ValuePlanner:
        penalty, support = bellman.mdp.penalty, bellman.support
        assert penalty is not None
        values = solution.value.values
        trusted = region.trusted(bellman, values, data.visited) if penalty.pessimism else None
        bounds = region.sloped_part(support, penalty.known)
        return ValuePlanner(mdp, bellman.mdp, solution, self.acting, bounds, trusted)

    def plan(self, mdp: MDP, data: Transitions, streams: Streams) -> ValuePlanner:
        """All the steps. A grid on a known `box` needs no rows in `data`."""
        bellman = self.bellman(mdp, self.support(mdp, data, streams), data)
        return self.greedy(mdp, bellman, self.solve(bellman, data), data)


def _starts(data: Transitions, support: Support) -> States:
    """Where episodes began, other states seen, and points all over the support."""
    sources = (data.starts, data.states, support.points)
    return torch.cat([rows[spread_out(len(rows), STARTS, rows.device)] for rows in sources])
