"""A trajectory planner as a kernel expansion, taught along the trajectories that it takes."""

import math
from dataclasses import dataclass, replace
from typing import Any

import torch
from jaxtyping import Bool
from torch import Tensor

from torchkrl.dynamics import Controls, Numbers, States
from torchkrl.envs import Transitions
from torchkrl.export.shrinking import Imitation
from torchkrl.gp.subsets import informative_rows, spread_out
from torchkrl.models.memory.narx import Narx
from torchkrl.models.memory.priors import NO_SIGNAL
from torchkrl.planners.base import MDP, Planner, PlannerState
from torchkrl.planners.trajectory.planner import TrajectoryPlanner
from torchkrl.policies.agent import Agent
from torchkrl.policies.sparse import Confined
from torchkrl.spaces import Space
from torchkrl.streams import Streams

# The planner drives in the first round, and the expansion in the others. Each round has so many
# rollouts of so many horizons.
ROUNDS, ROLLOUTS, HORIZONS = 6, 24, 1.2
# Each state also teaches at points about it, through the plan's feedback gains. The sizes are
# shares of the data's spread, and the last is the noise on the rollouts.
NEIGHBOURS, NOISE = (0.03, 0.1), 0.01
MOST_STATES = 9000
# Of a GP's signal. With less noise its weights grow until float32 cannot add them up.
FLOAT_NOISE = 1e-3


@dataclass(eq=False)
class Imitator(Planner):
    """An expansion of the states in a planner's place."""

    mdp: MDP
    box: Space
    policy_of_states: Confined

    def act(self, states: States, state: PlannerState) -> tuple[Controls, PlannerState]:
        return self.policy_of_states(states[None])[0], state

    def value(self, states: States) -> Numbers:
        return self.policy_of_states.value(states[None])[0]

    def region(self) -> tuple[Space, States]:
        return self.box, self.policy_of_states.bounds.middle[None]

    def is_outside(self, states: States) -> Bool[Tensor, "point"]:
        return (self.box.clamped(states) != states).any(1)


def small_law(model: Narx, states: States, actions: Controls, centres: int) -> Narx:
    """On so many centres, with weights that suit float32. What that misses counts as noise."""
    gp, inputs = model.gp, model.lags.regressors(states, actions)
    exact, unknown = gp.predict(inputs)
    if gp.prior.signal.max() > NO_SIGNAL:
        points, targets = gp.standardised(inputs, exact)
        kept = informative_rows(points / gp.prior.lengths.amin(0), centres)
        prior = replace(
            gp.prior, noise=(FLOAT_NOISE * gp.prior.signal).clamp(min=1e-6), sensor=None
        )
        gp = replace(gp, inputs=points[kept], targets=targets[kept], prior=prior).given(
            points, targets
        )
    missed = (gp.mean(inputs) - exact).square().mean(0) + unknown.median(0).values * (
        model.ratio is None
    )
    floor = 1e-8 * model.gp.target_scale.square()
    return replace(
        model,
        gp=gp,
        process=model.process + missed + floor,
        sensor=model.sensor + floor,
        variants=None,
    )


def starting_states(data: Transitions, number: int, count: int = ROLLOUTS) -> States:
    """A third are where episodes began, and the others lie along them."""
    firsts, total = data.states[~data.continues.roll(1)], len(data.states)
    along = data.states.roll(number * total // (ROUNDS * count), 0)
    some = (torch.arange(count // 3) + number * (count // 3)) % len(firsts)
    rows = spread_out(total, count - len(some), firsts.device)
    return torch.cat([firsts[some], along[rows]])


def distil(agent: Agent, data: Transitions, most: int) -> tuple[Confined, dict[str, float]]:
    """An expansion of the observations or, if the agent has a filter, of its states.

    `data` is between those states. Of the rounds' expansions, that with the best return in the
    model is kept.
    """
    planner: Any = agent.planner
    assert isinstance(planner, TrajectoryPlanner)
    problem, mdp, streams = planner.problem, planner.mdp, Streams.seeded(0, 1)
    encoding, steps = problem.cost.encoding, math.ceil(HORIZONS * problem.horizon)
    view = (lambda states: states) if agent.filter else agent.observer.observe
    space = encoding.space if agent.filter else agent.observer.observations
    tests = starting_states(data, 0, 4 * ROLLOUTS)
    points, labels, rounds = [], [], []
    student: Any = None

    def drive(states: States, time: int = 0) -> Controls:
        return student(view(states)[None])[0]

    for number in range(ROUNDS):
        draws = streams.normal(
            "distil", number, steps + 1, 1 + len(NEIGHBOURS), ROLLOUTS, len(problem.spread)
        )[0]
        states = starting_states(data, number)
        draws = draws[:, :, : len(states)] * problem.spread
        states = planner.box.clamped(states + NEIGHBOURS[0] * draws[-1, 0])
        memory, alive = planner.initial_state(states), torch.ones(len(states), dtype=torch.bool)
        for noise, *offsets in draws[:-1]:
            memory[:, 0] = memory[:, 0].sign() * planner.repeat  # So that each call is a decision.
            actions, memory = planner.act(states, memory)
            plan = planner.plan_in(memory)
            points.append(view(states)[alive])
            labels.append(actions[alive])
            for size, offset in zip(NEIGHBOURS, offsets, strict=True):
                nearby = (
                    plan.actions[:, 0] + (plan.gains[:, 0] @ (size * offset)[..., None])[..., 0]
                )
                points.append(view(states + size * offset)[alive])
                labels.append(encoding.nearest_action(nearby)[alive])
            for _ in range(planner.repeat):
                outcome = mdp(states, drive(states) if student else actions, epistemic=False)
                states, alive = outcome.mean, alive & (outcome.survival > 0.5)
            alive = alive & ~planner.is_outside(states)
            states = planner.box.clamped(states + NOISE * noise)
        seen, chosen = torch.cat(points), torch.cat(labels)
        rows = informative_rows(seen / (seen.std(0) + 1e-300), MOST_STATES)
        imitation = Imitation(space, encoding.actions, seen[rows], most)
        student = imitation.fitted(seen[rows], chosen[rows])
        earned = float(mdp.rollout(drive, tests, 2 * steps * planner.repeat)[1].sum(0).mean())
        rounds.append((earned if math.isfinite(earned) else -math.inf, student))
    best = max(rounds, key=lambda each: each[0])[1]
    return best, imitation.cost(best, seen, chosen)
