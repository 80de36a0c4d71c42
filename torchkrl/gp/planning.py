"""From a world and its data to an agent: the region, the outlook, and the plan."""

import math
from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import Tensor

from torchkrl.envs import Transitions
from torchkrl.envs.rewards import StateReward
from torchkrl.errors import InputError
from torchkrl.gp import region
from torchkrl.gp.agent import Agent, Outlook
from torchkrl.gp.guide import Quadratic, linear_quadratic_values
from torchkrl.gp.judge import best_in_imagination
from torchkrl.gp.planner import Planner, predict_each
from torchkrl.gp.search import Search
from torchkrl.gp.subsets import spread_out
from torchkrl.gp.support import Support
from torchkrl.gp.world import LearnedReward, States, World
from torchkrl.spaces import Space, embedded_dims, wrap_axes
from torchkrl.streams import Streams

# Rewards and endings are blurred by this share of the spacing, so that none slips between points.
BLUR = 0.3
# Passing a side of the box by its whole width costs this share of the range of returns.
TOLL = 0.3
GRID_DIMS, MOST_PER_AXIS = 2, 200
# By default. A box that is guessed from the data has wide margins, and needs more points.
BOXED_GRID_POINTS, OPEN_GRID_POINTS, SCATTERED_POINTS = 21**2, 35**2, 625
# A dense matrix of this size squared is kept a few times over.
MOST_SUPPORT_POINTS = 5000
# Support points squared times options: the entries of a scattered planner's weights.
MOST_WEIGHTS = 100_000_000
# A state is trusted where the model's doubt is no more than at this share of the states seen.
TRUSTED_SHARE, LEAST_DOUBT, DOUBT_STATES = 0.9, 0.01, 100
# Imagined episodes that judge a value function, from each kind of start.
STARTS = 5
GOOD_SHARE, RESTRAINTS = 0.2, (0.3, 0.02, 3.0)


@dataclass(frozen=True)
class Planning:
    """The settings of planning. `box` is the state space, where a simulator defines one."""

    gamma: float
    support: str
    support_points: int | None
    value_step: str
    iterations: int
    planning: Search
    acting: Search
    box: Space | None

    def on_grid(self, dims: int) -> bool:
        return self.support == "grid" or (self.support == "auto" and dims <= GRID_DIMS)

    def count(self, dims: int) -> int:
        if self.support_points is not None:
            return self.support_points
        if not self.on_grid(dims):
            return SCATTERED_POINTS
        return OPEN_GRID_POINTS if self.box is None else BOXED_GRID_POINTS

    def per_axis(self, dims: int) -> int:
        return min(max(int(self.count(dims) ** (1 / dims) + 1e-9), 3), MOST_PER_AXIS)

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

    def agent(
        self,
        world: World,
        data: Transitions,
        streams: Streams,
        *,
        distrust: float = 0.0,
        previous: Agent | None = None,
    ) -> tuple[Agent, Planner]:
        """Plan, starting from the values of `previous`."""
        seen = world.coordinates.states(torch.cat([data.states, data.next_states]))
        support = self._support(world, seen, streams)
        outlook = self._outlook(world, support, data, distrust)
        planner = Planner(outlook, support, self.planning, self.gamma)
        start, guides = None, []
        if previous is not None and previous.world.coordinates.pairs == world.coordinates.pairs:
            start = previous.plan.value.expected(support.points, torch.zeros_like(support.points))
        if not support.is_grid:
            guides = self._guides(planner, world, data)
        judge = partial(
            best_in_imagination, outlook, self.planning, self.gamma, _starts(world, data, support)
        )
        plan = planner.plan(self.value_step, self.iterations, start, guides, judge)
        trusted = _trusted(planner, plan.value.values, seen) if distrust else None
        home = _home(outlook.known, support)
        return Agent(outlook, plan, self.acting, self.gamma, home, trusted), planner

    def _guides(self, planner: Planner, world: World, data: Transitions) -> list[Quadratic]:
        """About the best states seen, and the actions taken there."""
        points, angles = planner.support.points, list(planner.support.box.angles)
        good = data.rewards >= data.rewards.quantile(1 - GOOD_SHARE)
        states = world.coordinates.states(data.states[good])
        best = states[data.rewards[good].argmax()]
        centre = best + wrap_axes(states - best, angles).mean(0)
        frame = Quadratic(centre, points.std(0).clamp(min=1e-300), angles, centre.diag())
        search = self.planning
        actions = (
            2
            * (planner.tried.flatten(0, 1) - data.actions[good].mean(0))
            / (search.high - search.low).clamp(min=1e-300)
        )
        states = points.repeat_interleave(len(search.options), 0)
        return linear_quadratic_values(
            frame, states, actions, planner.outcomes, self.gamma, RESTRAINTS
        )

    def _support(self, world: World, seen: States, streams: Streams) -> Support:
        box = self.box or region.planning_box(world, seen)
        # Until its angles are recognised, a task has more coordinates than was allowed for.
        count = min(self.count(box.size), self.most_scattered)
        if self.on_grid(box.size):
            self.check_memory(box.size)
            return Support.grid(box, self.per_axis(box.size), seen.device)
        if self.box is None:
            return region.scattered_support(
                box, region.imagined_states(world, box, seen, streams), seen, count
            )
        cloud = box.spread(streams.uniform("cloud", 0, 10 * count, box.size)[0])
        return region.scattered_support(box, cloud, seen[:0], count)

    def _outlook(
        self, world: World, support: Support, data: Transitions, distrust: float
    ) -> Outlook:
        box, horizon = support.box, 1 / (1 - self.gamma)
        if isinstance(world.reward, StateReward):
            rewards = world.reward(support.points)
        else:
            rewards = data.rewards.masked_fill(data.terminated, float(data.rewards.median()))
        # The worst is not zero: where rewards are negative, that would be the best there is.
        worst, best = map(
            float, torch.cat([horizon * rewards, data.rewards[data.terminated]]).aminmax()
        )
        low, high = box.bounds(rewards.device)
        known = Space(box.names, *region.open_sides(box, world), box.angles)
        blur = (BLUR * support.spacing).square() * (self.value_step != "paper")
        if isinstance(world.reward, LearnedReward):
            spread = blur[embedded_dims(box.size, box.angles)]
            world = replace(world, reward=replace(world.reward, blur=spread))
        return Outlook(world, blur, known, TOLL * (best - worst) / (high - low), distrust, worst)


def _starts(world: World, data: Transitions, support: Support) -> States:
    """Where episodes began, other states seen, and points all over the support."""
    states = world.coordinates.states(data.states)
    sources = (states[~data.continues.roll(1)], states, support.points)
    return torch.cat([rows[spread_out(len(rows), STARTS, rows.device)] for rows in sources])


def _trusted(planner: Planner, values: Tensor, seen: States) -> States:
    """The support points where the model is about as sure as in the data.

    Better points than all of those count too. Otherwise a policy that aims beyond the data would
    never find that it has arrived.
    """
    states, options = seen[spread_out(len(seen), DOUBT_STATES, seen.device)], planner.search.options
    usual = predict_each(planner.model, states, options.expand(len(states), -1, -1)).doubt
    limit = usual.view(len(states), -1).mean(1).quantile(TRUSTED_SHARE).clamp(min=LEAST_DOUBT)
    doubt = planner.outcomes.doubt.view(len(values), -1).mean(1)
    sure = doubt <= limit.maximum(doubt.min())
    return planner.support.points[sure | (values > values[sure].max())]


def _home(known: Space, support: Support) -> Space:
    """A little inside the open sides."""
    low, high = support.box.bounds(support.spacing.device)
    inset: Tensor = support.spacing.minimum((high - low) / 10)
    low, high = known.bounds(inset.device)
    return Space(known.names, (low + inset).tolist(), (high - inset).tolist(), known.angles)
