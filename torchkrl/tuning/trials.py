"""Closed-loop trials in the model: a step of each output's setpoint, and then a load.

They serve tuning, the controller report and the exports.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor
from torch.nn.functional import pad

from torchkrl.dynamics import Controls, States, rollout
from torchkrl.envs import Task
from torchkrl.planners.tracking.tracker import Tracker
from torchkrl.policies.agent import Agent
from torchkrl.policies.compiled import CompiledTracker, holding, is_compilable
from torchkrl.spaces import as_array, tensor
from torchkrl.streams import Streams
from torchkrl.tuning.plants import Plants

# From the readings with any disturbances, and the outputs' setpoints.
Control = Callable[[States, Float[Tensor, "point output"]], Controls]
# From the actions in force.
Start = Callable[[Controls], Control]

# The load is this share of each action's range.
LOAD = 0.08
# A step is about so many times the noise, or its settling could not be seen.
STEP_NOISES = 100
# A run that has diverged is held this many spreads away.
FARTHEST = 1e3
# Multiples of the first spread evenly over the data. A row in a transient may be no rest, so a
# step's ends lie only the second share of the way from the middle to their rows.
GOLDEN, INWARDS = 0.618, 0.8


class Outcome(NamedTuple):
    """The true readings less their setpoints, and the actions."""

    errors: Float[Tensor, "step control plant output reading"]
    actions: Float[Tensor, "step control plant output action"]


def allowed_setpoints(
    tracker: Tracker,
) -> tuple[Float[Tensor, "reading"], Float[Tensor, "reading"]]:
    """Those so far inside the limits that the tracker can rest on them."""
    margins = tracker.resting_margin
    return tracker.objective.limits.tightened(margins, margins.new_zeros(()).long())


def along_outputs(tracker: Tracker, seen: Float[Tensor, "row observed"]) -> Float[Tensor, "row"]:
    """Where each row lies in the direction in which the outputs vary most."""
    setpoints = tracker.objective.reward
    offsets = (seen - seen.mean(0))[:, setpoints.outputs] / setpoints.spread[setpoints.outputs]
    direction = torch.linalg.eigh(offsets.T @ offsets).eigenvectors[:, -1]
    return offsets @ direction * direction[direction.abs().argmax()].sign()


def _segment(tracker: Tracker) -> int:
    return max(3 * tracker.horizon // 2, 40)


@dataclass(frozen=True)
class Trials:
    """Each output starts at rest in `starts`.

    After half a `segment` its setpoint steps to `goal`. A segment later, a load acts for one more.
    With `wandering`, the load that was fitted acts throughout. Each `purpose` has its own noise.
    """

    tracker: Tracker
    starts: Float[Tensor, "*plant output observed"]
    goal: Float[Tensor, "*plant reading"]
    segment: int
    purpose: str = "report"
    wandering: bool = False

    @classmethod
    def of(cls, tracker: Tracker, seen: Float[Tensor, "row observed"]) -> "Trials":
        """Steps of one or two spreads, to the first setpoints from nearer the data's middle."""
        setpoints, middle = tracker.objective.reward, seen.mean(0)
        outputs = setpoints.outputs
        spread = setpoints.spread
        least, most = allowed_setpoints(tracker)
        (low, high), goal = seen[:, : len(spread)].aminmax(dim=0), middle[: len(spread)].clone()
        goal[outputs] = (
            (goal + spread / 2)[outputs] if setpoints.first is None else setpoints.first[0]
        )
        goal = goal.clamp(low, high).clamp(least, most)
        starts = torch.cat([goal, middle[len(goal) :]]).repeat(len(outputs), 1)
        sizes = (STEP_NOISES * tracker.sensor.sqrt()).clamp(spread, 2 * spread)
        # An angle's stays far from the other way round.
        sizes[setpoints.angles] = sizes[setpoints.angles].clamp(max=math.pi / 2)
        for row, dim in enumerate(outputs):
            options = goal[dim] + sizes[dim] * tensor([-1.0, 1.0], seen.device)
            options = options.clamp(low[dim], high[dim]).clamp(least[dim], most[dim])
            merit = (options - goal[dim]).abs() * 2 - (options - middle[dim]).abs()
            starts[row, dim] = options[merit.argmax()]
        return cls(tracker, starts, goal, _segment(tracker))

    @classmethod
    def across(cls, tracker: Tracker, seen: Float[Tensor, "row observed"], plants: int) -> "Trials":
        """For tuning. Each plant has one step of all outputs, between two places in the data."""
        size, middle = tracker.model.readings, seen.mean(0)
        ordered = seen[along_outputs(tracker, seen).argsort()]
        shares = (GOLDEN * torch.arange(plants, device=seen.device)[:, None] + 0.2) % 1
        places = torch.cat([shares, (shares + 0.5) % 1], 1) * (len(seen) - 1)
        ends = middle.lerp(ordered[places.long()], INWARDS)
        ends[..., :size] = ends[..., :size].clamp(*allowed_setpoints(tracker))
        return cls(tracker, ends[:, :1], ends[:, 1, :size], _segment(tracker), "tuning", True)

    @cached_property
    def _holding(self) -> Controls:
        return holding(self.tracker, self.starts.flatten(0, -2)).unflatten(
            0, self.starts.shape[:-1]
        )

    @property
    def stepped(self) -> slice:
        return slice(self.segment // 2, self.segment // 2 + self.segment)

    def _noises(self, steps: int, plants: int) -> tuple[Tensor, Tensor]:
        """The sensors', and what the fitted ones add to a change, as [step, plant, reading]."""
        tracker, model = self.tracker, self.tracker.model
        streams = Streams.seeded(0, 1, tracker.sensor.device)
        drawn = streams.normal(self.purpose, 0, plants, 3, steps, model.readings)[0]
        sensor, process, walk = drawn.permute(1, 2, 0, 3)
        load = walk * (0 * tracker.sensor + model.drift).sqrt()
        for time in range(1, steps):
            load[time] += model.persistence * load[time - 1]
        return sensor * tracker.sensor.sqrt(), (
            load + process * model.process.sqrt()
        ) * self.wandering

    def run(self, start: Start, controls: int, plants: Plants) -> Outcome:
        """`start` gets a row for each control, plant and output."""
        tracker, steps = self.tracker, self.stepped.stop + self.segment
        model, setpoints, (low, high) = tracker.model, tracker.objective.reward, tracker.bounds
        shape, size = (controls, len(plants.gains), self.starts.shape[-2]), model.readings

        def rows(values: Tensor) -> Tensor:
            """From [*plant, output or 1, entry]."""
            return values.expand(*shape, -1).flatten(0, 2)

        starts, actions, goal = map(rows, (self.starts, self._holding, self.goal[..., None, :]))
        normals, gains, late = (rows(part.reshape(shape[1], 1, part[0].numel())) for part in plants)
        late = late.clamp(0, 1)  # No plant can answer early.
        plant, control = model.drawn(normals) if normals.any() else model, start(actions)
        wanted = goal.repeat(steps, 1, 1)
        wanted[: self.stepped.start] = starts[:, :size]
        noise, upsets = self._noises(steps, shape[1])
        noise = pad(noise, (0, starts.shape[1] - size))
        first, taken, far = model.effects(actions), [actions], FARTHEST * setpoints.spread
        # Towards the middle, where the actuator has room to answer.
        load = LOAD * (high - low) * (2.0 * (first > (low + high) / 2) - 1)

        def effects(states: States, time: int) -> Controls:
            seen = model.seen(states) + rows(noise[time, :, None])
            taken.append(control(seen, wanted[time][:, setpoints.outputs]))
            acting = model.effects(taken[-1].lerp(taken[-2], late))
            return first + gains * (acting - first) + load * (time >= self.stepped.stop)

        def move(states: States, effects: Controls) -> States:
            offsets, upset = states[:, :size] - goal, rows(upsets[len(taken) - 2, :, None])
            later = offsets + plant.change(states, effects).nan_to_num(0) + upset
            return model.after(states, effects, later.clamp(-far, far) - offsets)

        path = rollout(move, effects, model.at_rest(starts, first), steps).states[:-1]
        errors = model.wrapped(path[..., :size] - wanted)
        return Outcome(errors.unflatten(1, shape), torch.stack(taken[1:]).unflatten(1, shape))

    def error(self, outcome: Outcome) -> Float[Tensor, "control plant"]:
        """The mean absolute error from the step on, in spreads."""
        setpoints = self.tracker.objective.reward
        weights, errors = setpoints.weights[0].sqrt(), outcome.errors[self.stepped.start :]
        return errors.abs().mean((0, 3)) @ (weights / weights.sum() / setpoints.spread)

    def moves(self, outcome: Outcome) -> Float[Tensor, "step control plant output action"]:
        """As shares of the range."""
        low, high = self.tracker.bounds
        return outcome.actions.diff(dim=0).abs() / (high - low)

    def chatter(self, outcome: Outcome) -> Float[Tensor, "control plant action"]:
        """The mean move as a share of the range, while the loop should be at rest."""
        moves, half = self.moves(outcome), self.segment // 2
        calm = moves[half // 2 : half - 1], moves[self.stepped.stop - half // 2 : self.stepped.stop]
        return torch.cat([*calm, moves[-half // 2 :]]).mean((0, 3))


def _in_torch(agent: Agent, in_force: Controls) -> Control:
    tracker, memory = agent.planner, None
    if isinstance(tracker, Tracker):  # A trial's setpoints take the place of any band.
        objective = replace(tracker.objective, band=None, prices=None)
        agent = replace(
            agent, planner=replace(tracker, mdp=replace(tracker.mdp, objective=objective))
        )

    def control(seen: States, setpoints: Tensor) -> Controls:
        nonlocal memory
        if memory is None:
            memory = agent.applied(agent.initial_state(seen), in_force)
        actions, memory = agent.advance(seen, agent.aimed(memory, setpoints))
        return actions

    return control


def _compiled(agents: tuple[Agent, ...], in_force: Controls) -> Control:
    task = Task(agents[0].observer.observations, agents[0].planner.mdp.dynamics.spaces()[1])
    applied = list(as_array(in_force).reshape(len(agents), -1, in_force.shape[1]))
    trackers = [CompiledTracker(replace(x, watch=None), task, len(applied[0])) for x in agents]

    def control(seen: States, setpoints: Tensor) -> Controls:
        given = (
            as_array(part).reshape(len(agents), -1, part.shape[1]) for part in (seen, setpoints)
        )
        applied[:] = (
            each.step(*rows)[0] for each, *rows in zip(trackers, *given, applied, strict=True)
        )
        return seen.new_tensor(np.concatenate(applied))

    return control


def driven_by(*agents: Agent) -> Start:
    """Each is one of a trial's controls. None watches, so that its margins alone are tried."""

    def start(in_force: Controls) -> Control:
        if all(map(is_compilable, agents)):
            return _compiled(agents, in_force)
        each = list(map(_in_torch, agents, in_force.chunk(len(agents))))
        return lambda *given: torch.cat(
            [
                control(*rows)
                for control, *rows in zip(each, *(x.chunk(len(each)) for x in given), strict=True)
            ]
        )

    return start
