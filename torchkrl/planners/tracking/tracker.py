"""The tracking planner: from an estimated state, a load and setpoints to the next action."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from itertools import pairwise, starmap
from typing import Any

import numpy as np
import torch
from jaxtyping import Bool, Float
from torch import Tensor
from torch.nn.functional import pad

from torchkrl.components import is_built_in
from torchkrl.dynamics import Controls, Numbers, States
from torchkrl.errors import InputError
from torchkrl.gp.regression import Normals
from torchkrl.models.kalman import Filtered
from torchkrl.models.learned import LearnedDynamics
from torchkrl.models.tables import Array, Law, Scratch, law_of, own_law, state_origin
from torchkrl.objectives.limits import DEVIATIONS, WIDEST_MARGIN, at_stages
from torchkrl.objectives.tracking import SMALL_ERROR, SMALL_MOVE, TrackingObjective
from torchkrl.planners.base import MDP, Planner, PlannerState
from torchkrl.planners.tracking import blocking, redundancy, uncertainty
from torchkrl.planners.tracking.own_cost import own_cost
from torchkrl.planners.tracking.tables import (
    Ahead,
    Memory,
    Problem,
    Programme,
    Schedule,
    Work,
    memory_sizes,
)
from torchkrl.records import record
from torchkrl.spaces import Space, as_array, as_tables

# Readings this share of their range beyond those seen are far from the data.
MARGIN = 1.0
# To keep the arithmetic sound, readings count up to so many ranges beyond that. Setpoints count
# half as far, so that feedback never ends.
FARTHEST = 1000.0
# A setpoint is out of reach if the plant must stay this share of its spread away, beyond its noise.
OUT_OF_REACH = 0.03
# Where a curve is flatter than this, a move of the action is taken to have this much effect.
LEAST_SLOPE = 0.2
# An applied action was put there by someone else if it is this share of its range from ours.
OVERRIDDEN = 0.02
# Beside a unit penalty on errors: that on passing a limit, and on an action that others cancel.
SOFT, OPPOSED = 100.0, 30.0
# The posterior takes the model's memory and curve to be right. What they miss of a predicted change
# has this standard deviation, as a share of it.
DISCREPANCY = 0.07
# A band's margin at rest is so many standard deviations. With the posterior's, the share of a
# predicted change that is added to it is at most the second.
BAND_DEVIATIONS, MOST_DOUBT = 1.0, 0.5
# The economic plan reads so many rows of a table. It goes on for so many horizons more, in which
# whatever it has stored gets used.
FARTHEST_ROW, TAIL = 3000, 4
# There a move over the whole range costs as much as so many steps at its full price.
MOVE_PRICE = 0.03
# Its stages times its actions are at most so many.
MOST_SHARES = 220
# Under prices, the penalty on a split between spare actions that is not the economic plan's. Its
# first stages only mend errors, so the split is that after a horizon over the second.
SWITCHING, LEAD = 0.003, 6


@record("tracker")
class Tracker(Planner):
    """Offset-free predictive control of a `TrackingObjective`. Its state is a `Memory`.

    Attributes:
        known: the observations that are not far from the data.
        sensor: the variance of the sensors' noise that it was designed for.
        scenarios, noise_variance: see uncertainty.py.
        held: the actions with no effect, which it leaves where they are.
        trades: see `redundancy.trades`.
        doubt: see `uncertainty.doubt`.
        blocks, samples, newton_steps, stages: the most of each, which are fewer on a chip.
        iterations: each linearises the law and the cost anew. Later steps go on from their plan.
    """

    mdp: MDP
    known: Space
    horizon: int
    sensor: Float[Tensor, "reading"]
    scenarios: Normals
    noise_variance: Float[Tensor, "reading"]
    held: Bool[Tensor, "action"]
    trades: Float[Tensor, "trade action"]
    blocks: int = 8
    samples: int = 32
    newton_steps: int = 30
    iterations: int = 2
    stages: int = 110
    doubt: Float[Tensor, "reading"] | float = 0.0

    @property
    def model(self) -> LearnedDynamics:
        assert isinstance(self.mdp.dynamics, LearnedDynamics)
        return self.mdp.dynamics

    @property
    def objective(self) -> TrackingObjective:
        assert isinstance(self.mdp.objective, TrackingObjective)
        return self.mdp.objective

    @cached_property
    def bounds(self) -> tuple[Float[Tensor, "action"], Float[Tensor, "action"]]:
        return self.model.encoding.actions.bounds(self.held.device)

    @cached_property
    def max_move(self) -> Float[Tensor, "action"]:
        return self.objective.max_move.masked_fill(self.held, 0)

    def shares(self, actions: Controls) -> Controls:
        """Of the ranges of their effects."""
        low, high = self.bounds
        return (self.model.effects(actions) - low) / (high - low)

    def actions(self, shares: Controls) -> Controls:
        low, high = self.bounds
        return self.model.actions_for(low.lerp(high, shares)).clamp(low, high)

    @cached_property
    def idle(self) -> Float[Tensor, "action"]:
        """The share of each effect when its action is nearest to zero."""
        return self.shares((0 * self.bounds[0]).clamp(*self.bounds))

    @cached_property
    def _box(self) -> tuple[Float[Tensor, "observed"], Float[Tensor, "observed"]]:
        return self.known.bounds(self.held.device)

    @cached_property
    def origin(self) -> Float[Tensor, "observed"]:
        """The middle of the data, as a float32 holds it. An angle's is zero."""
        return (sum(self._box) / 2).float().double().nan_to_num(0, 0, 0)  # type: ignore[union-attr]

    @cached_property
    def data_range(self) -> Float[Tensor, "reading"]:
        """An angle's is infinite."""
        low, high = self._box
        return ((high - low) / (1 + 2 * MARGIN))[: self.model.readings].clamp(min=1e-100)

    @cached_property
    def observation_bounds(self) -> tuple[Float[Tensor, "observed"], Float[Tensor, "observed"]]:
        """Past `known`, the load estimate takes over from the model of a disturbance."""
        reach = pad(FARTHEST * self.data_range, (0, self.known.size - self.model.readings))
        return self._box[0] - reach, self._box[1] + reach

    @cached_property
    def setpoint_bounds(self) -> tuple[Float[Tensor, "reading"], Float[Tensor, "reading"]]:
        low, high = (end[: self.model.readings] for end in self._box)
        return low - FARTHEST / 2 * self.data_range, high + FARTHEST / 2 * self.data_range

    @cached_property
    def resting_margin(self) -> Float[Tensor, "reading"]:
        """The widest that a limit's margin is at rest: a filter does better than its sensor."""
        return DEVIATIONS * (self.sensor + self.noise_variance).sqrt()

    @cached_property
    def law(self) -> Law:
        return law_of(self.model, self.origin, self.scenarios)

    @cached_property
    def problem(self) -> Problem:
        model, goal, device = self.model, self.objective, self.held.device
        setpoints, limits, origin = goal.reward, goal.limits, self.origin[: model.readings]
        stages = torch.arange(
            max(map(len, (setpoints.weights, limits.low, limits.high))), device=device
        )
        (low, high), limited = limits.tightened(0 * origin, stages), limits.limited.nonzero()[:, 0]
        ripple = uncertainty.ripple(model, self.origin)
        inset = ripple.minimum((high - low) / 2)
        count, samples = len(self.held), None if goal.cost else self.samples
        steps = blocking.blocks(self.horizon, model.longest_dead_time, self.blocks)
        steps |= blocking.samples(self.horizon, min(model.dead_times[:count]), samples)
        penalties = np.outer(
            SOFT * steps["sample_weights"], as_array(setpoints.spread[limited]) ** -2
        )
        typical = self.shares(model.actions_for(model.typical_actions))
        none = torch.full_like(typical, math.nan)
        preferred = none if goal.preferred is None else self.shares(goal.preferred[None])[0]
        pulls, idles = redundancy.pulls(self.trades, preferred.isfinite())
        # Of the shares in force when nobody has said. Actions that are to spare are off.
        guess = self.idle.where(self.held | (self.trades[idles] != 0).any(0), typical)
        return as_tables(
            Problem,
            **steps,
            iterations=self.iterations,
            newton_steps=self.newton_steps,
            outputs_outnumber=len(setpoints.outputs) > (~self.held).sum(),
            outputs=setpoints.outputs,
            spread=setpoints.spread,
            error_weights=at_stages(setpoints.weights, stages),
            setpoint_low=self.setpoint_bounds[0] - origin,
            setpoint_high=self.setpoint_bounds[1] - origin,
            tolerance=OUT_OF_REACH * setpoints.spread + 2 * self.sensor.sqrt(),
            small_error=SMALL_ERROR,
            small_move=SMALL_MOVE,
            move_weight=float(goal.move_weight),
            least_slope=LEAST_SLOPE,
            max_move=self.max_move * (1 - 1e-6),  # So that a float's rounding cannot pass it.
            bounded_moves=(len(steps["ramps"]) - 1) * count * goal.max_move.isfinite().any(),
            move_scale=math.sqrt(SOFT),
            options=np.array(model.encoding.actions.choices or (), float).reshape(-1, count),
            limited=limited,
            limit_low=low + inset - origin,
            limit_high=high - inset - origin,
            limit_scales=np.sqrt(penalties),
            noise_variance=self.noise_variance,
            discrepancy=DISCREPANCY,
            deviations=DEVIATIONS,
            widest_margin=WIDEST_MARGIN,
            band_deviations=BAND_DEVIATIONS,
            ripple=ripple,
            doubt=((0 * origin + self.doubt) ** 2 + DISCREPANCY**2).sqrt().clamp(max=MOST_DOUBT),
            scheduled=list(dict.fromkeys([*setpoints.outputs, *limited.tolist()])),
            most_stages=min(self.stages, MOST_SHARES // count),
            move_price=MOVE_PRICE,
            farthest=FARTHEST_ROW,
            tail=TAIL * self.horizon,
            trades=self.trades,
            pulls=pulls / self.horizon,
            idles=idles,
            preferred_share=preferred.nan_to_num(-1),
            switching=SWITCHING,
            lead=self.horizon // LEAD,
            idle_share=self.idle,
            first_guess=preferred.where(preferred.isfinite(), guess),
            opposed=OPPOSED,
            overridden=OVERRIDDEN,
            origin=self.origin,
            unit=torch.ones_like(self.origin),
            observation_low=self.observation_bounds[0] - self.origin,
            observation_high=self.observation_bounds[1] - self.origin,
        )

    @cached_property
    def ahead(self) -> Ahead:
        """The band and the prices that were declared, in radians."""
        declared = self.objective.band, self.objective.prices
        return Ahead.of(*(None if x is None else as_array(x) for x in declared))

    def scratch(self) -> tuple[Scratch, Work, Programme, Schedule]:
        """New space for the compiled code to work in."""
        law, problem = self.law, self.problem
        unknowns = len(problem.ramps) * law.effects
        shares = problem.most_stages * law.effects
        readings = problem.most_stages * len(problem.scheduled)
        return (
            Scratch.of(law, max(unknowns, shares, law.uncertain + law.readings)),
            Work.of(law, problem),
            Programme.of(unknowns, problem.limit_scales.size + problem.bounded_moves),
            Schedule.of(shares, shares + readings, law.uncertain),
        )

    @cached_property
    def _parts(self) -> list[slice]:
        edges = np.cumsum([0, *memory_sizes(self.law, self.problem)]).tolist()
        return list(starmap(slice, pairwise(edges)))

    def memory(self, state: Any) -> Any:
        """A `Memory` of views of the state's last axis, for a tensor or an array."""
        return Memory._make(state[..., part] for part in self._parts)

    def is_plain(self) -> bool:
        """Whether compiled code may stand in for its own methods and its objective's."""
        return all(map(is_built_in, (self, self.objective, self.objective.reward)))

    def is_compilable(self) -> bool:
        """Whether it runs with no call back into Python."""
        return self.is_plain() and self.model.is_compilable() and self.objective.cost is None

    @contextmanager
    def joined(
        self,
        law: Law,
        problem: Problem,
        x: Array,
        plan: Array,
        scratch: Scratch,
        work: Work,
        programme: Programme,
    ) -> Iterator[tuple[Law, Problem]]:
        """The tables, with calls back to any model and cost of the user's own in these arrays."""
        from torchkrl.numba_callback import callback

        model, cost, origin = self.model, self.objective.cost, self.origin[: self.model.readings]
        change = None if model.is_compilable() else own_law(model, self.origin, scratch)
        arrays = x, plan, scratch.surplus, work, programme
        term = None if cost is None else own_cost(cost, problem, origin, *arrays)
        with callback(change) as law_address, callback(term) as term_address:
            yield law._replace(own_law=law_address), problem._replace(own_cost=term_address)

    def _planned(
        self, state: PlannerState, states: States, found: Float[Tensor, "point kind reading"]
    ) -> PlannerState:
        """After `plan_once` for each point."""
        from torchkrl.planners.tracking.numba_tracker import plan_once

        scratch, rows, states = self.scratch(), as_array(state), states - self._state_origin
        given = map(as_array, (states, self.model.seen(states), found))
        for row, x, seen, own in zip(rows, *given, strict=True):
            memory, scratch[1].seen[:] = self.memory(row), seen
            joined = self.joined(self.law, self.problem, x, memory.plan, *scratch[:3])
            with joined as (law, problem):
                plan_once(law, problem, self.ahead, x, own, memory, *scratch)
        return state.new_tensor(rows)

    @cached_property
    def _state_origin(self) -> Float[Tensor, "state"]:
        return state_origin(self.model, self.origin)

    def first_state(self, points: int) -> PlannerState:
        """Before it has taken over: with the first setpoints, and nothing else."""
        state = self.origin.new_zeros(points, self._parts[-1].stop)
        first = self.objective.reward.first
        return state if first is None else self.aimed(state, first[0].expand(points, -1))

    def initial_state(self, states: States) -> PlannerState:
        return self.take_over(states, states[:, :0], self.first_state(len(states)))[1]

    def take_over(
        self, states: States, effects: Controls, state: PlannerState
    ) -> tuple[Controls, PlannerState]:
        state = self._planned(state, states, states.new_zeros(len(states), 0, 0))
        return self.model.effects(self.memory(state).action), state

    def has_guessed(self, state: PlannerState) -> Bool[Tensor, "point"]:
        return self.memory(state).action_known[:, 0] == 0

    def holding(self, seen: States) -> Controls:
        """The actions that come nearest to holding these observations."""
        return self.memory(self.initial_state(self.model.at_rest(seen))).action

    def decide(self, filtered: Filtered, state: PlannerState) -> tuple[Controls, PlannerState]:
        state = self._planned(state, filtered.states, torch.stack(filtered[1:], 1))
        return self.memory(state).action.clone(), state

    def act(self, states: States, state: PlannerState) -> tuple[Controls, PlannerState]:
        actions, state = self.decide(Filtered.exactly(states, self.model.readings), state)
        return self.model.effects(actions), state

    def applied(self, state: PlannerState, actions: Controls) -> PlannerState:
        memory, (low, high) = self.memory(state := state.clone()), self.bounds
        put = (actions - memory.action).abs() > OVERRIDDEN * (high - low)
        memory.command[:] = memory.command.where(actions == memory.action, actions)
        memory.preferred[:] = actions.where(put, memory.preferred)
        memory.action[:], memory.action_known[:] = actions, 1.0
        return state

    def aimed(self, state: PlannerState, setpoints: Float[Tensor, "point output"]) -> PlannerState:
        memory, outputs = self.memory(state := state.clone()), self.objective.reward.outputs
        memory.setpoint[:], memory.aimed[:] = setpoints - self.origin[outputs], 1.0
        return state

    def is_unreachable(self, state: PlannerState) -> Bool[Tensor, "point"]:
        return self.memory(state).unreachable[:, 0] > 0

    @cached_property
    def _reach(self) -> tuple[Float[Tensor, "state"], Float[Tensor, "state"]]:
        """Bounds for states at rest, whose effects have none."""
        far = torch.full_like(self.bounds[0], math.inf)[None]
        low, high = (end.clamp(-1e300, 1e300)[None] for end in self.observation_bounds)
        return self.model.at_rest(low, -far)[0], self.model.at_rest(high, far)[0]

    def clamped(self, states: States) -> States:
        """Of states at rest."""
        return states.clamp(*self._reach)

    def region(self) -> tuple[Space, States]:
        """Its points only count the model's centres."""
        return self.known, self.origin.expand(max(self.model.centres, 1), -1)

    def is_outside(self, states: States) -> Bool[Tensor, "point"]:
        seen = self.model.seen(states)
        return (seen.clamp(*self._box) != seen).any(1)

    def value(self, states: States) -> Numbers:
        raise InputError("A controller that follows a setpoint has no value or return to estimate.")

    return_moments = value
