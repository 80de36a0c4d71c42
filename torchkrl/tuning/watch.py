"""A tracker's `Watch`, from its model, its posterior and its data."""

from dataclasses import replace
from typing import Any

import numpy as np
import torch
from jaxtyping import Float
from scipy.special import erf
from torch import Tensor

from torchkrl.dynamics import rollout
from torchkrl.envs import Task
from torchkrl.models.memory.free_run import STEP_SHARE, drawn_step_responses
from torchkrl.policies.agent import Agent
from torchkrl.policies.compiled import CompiledTracker
from torchkrl.policies.watching.watch import Watch
from torchkrl.spaces import as_array
from torchkrl.tuning.linear import Array, Rest
from torchkrl.tuning.plants import posterior_plants
from torchkrl.tuning.trackers import without_own_parts

Readings = Float[Array, "reading"]

# In deviations of the noise: a spike in a reading's change, an answer, and a move that must show.
SPIKE, ANSWER, MOVE = 4.25, 5.0, 10.0
# No move counts that is under so many of a converter's steps, and no jump that is under so many
# deviations of the logged changes.
COUNTS, CHANGES = 5, 5
# A large move is this share of the full effect. A valve that sticks can lose a tenth as it turns.
# It is at least the second share of that effect's deviation in the posterior.
LARGE, DOUBTED = 0.14, 0.75
# It is also more than the loop misses under a load of this share of each action's range, times the
# first factor. The second is for a plant that never settles, where any drift of a load adds up.
LOAD, MARGINS = 0.25, (1.2, 2.4)
# A far load is this share of what the actions' whole ranges add to a change.
FAR_LOAD = 0.6
# A reading is frozen once its noise would repeat it so often with a chance of e to minus this.
UNLIKELY = 25.0
# The filter that tests the model expects a load on each action that walks by this share a step.
WALK = 0.003
# The dead time may shrink and grow by these shares of itself, and grow by so many steps.
EARLIER, LATER, LATER_STEPS = 0.3, 0.75, (3, 40)
# A changed gain is this factor beyond two deviations of the posterior, but within the second.
CHANGED, SURELY_CHANGED, DRAWS = 1.5, 2.5, 16


def _resolution(readings: Float[Array, "row reading"]) -> Readings:
    """The least step between two logged values."""
    return np.array([min(np.diff(np.unique(column)), default=0.0) for column in readings.T])


def _repeats_by_chance(sensor: Readings, resolution: Readings) -> Readings:
    """Part of the fitted noise is the converter's rounding, which shakes no reading."""
    same = erf(resolution / np.sqrt(8 * (sensor - resolution**2 / 8).clip(1e-300)))
    return UNLIKELY / -np.log(same.clip(1e-9, 1 - 1e-9))


def _doubts(rest: Rest) -> tuple[Float[Array, "action"], Readings]:
    """The posterior's deviations: of a factor on each action's gain, and of the full effects.

    They come from the draws' median, since a draw can diverge.
    """
    tracker, normals = rest.tracker, posterior_plants(rest.tracker.model, DRAWS).normals
    drawn = drawn_step_responses(tracker.model, rest.seen, tracker.horizon, normals)
    drawn = as_array(drawn.nan_to_num(0, 0, 0).clamp(-1e100, 1e100)) / STEP_SHARE
    products = (drawn * drawn[0] / tracker.problem.spread**2).sum((1, 3, 4))
    errors = products[1:] / (products[0] + 1e-300) - 1, (drawn[1:] - drawn[0])[:, 0, :, -1]
    factors, effects = (
        1.48 * np.median(abs(x), 0) if len(x) else np.zeros(x.shape[1:]) for x in errors
    )
    return factors, np.linalg.norm(effects, axis=0)


def _full_effects(rest: Rest) -> Readings:
    """Of the strongest action over its whole range, at the horizon's end or at half its peak."""
    tracker, model = rest.tracker, rest.tracker.model
    own = torch.ones_like(rest.actions).diag() > 0
    effects = model.effects(torch.cat([end.where(own, rest.actions) for end in tracker.bounds]))
    start = model.at_rest(rest.seen[None], model.effects(rest.actions[None]))
    path = rollout(model.move, lambda *_: effects, start.expand(len(effects), -1), tracker.horizon)
    down, up = model.wrapped(path.states[..., : model.readings].diff(dim=0)).cumsum(0).chunk(2, 1)
    sizes = as_array((up - down).abs().nan_to_num(0, 0, 0))
    return np.maximum(sizes[-1], sizes.max(0) / 2).max(0)


def _missed_under(load: Float[Array, "action"], loop: CompiledTracker, rest: Rest) -> Readings:
    """The largest move that each reading misses while the loop answers a step of this load."""
    tracker, size, steps = rest.tracker, rest.tracker.model.readings, 3 * rest.tracker.horizon
    pulses = np.diff(rest.step_responses(steps), axis=0, prepend=0)
    first, applied, missed = as_array(rest.seen), as_array(rest.actions), np.zeros(size)
    seen, moves = first.copy(), np.zeros((steps, len(load)))
    loop.reset()
    for time in range(steps):
        applied = loop.step(seen, first[tracker.problem.outputs], applied)[0][0]
        shares = tracker.shares(torch.stack([rest.actions, rest.actions.new_tensor(applied)]))
        moves[time] = as_array(shares[1] - shares[0])[rest.moved] + load
        seen[:size] = first[:size] + np.einsum("tka,ta->k", pulses[: time + 1], moves[time::-1])
        expected = loop.part("free_run")[:size] - loop.part("anchor")
        missed = np.fmax(missed, loop.part("way") * expected)
    return missed


def _missed_under_loads(agent: Agent, watch: Watch, rest: Rest) -> Readings:
    """With a load on each action, added up as independent ones are."""
    tracker, endless = rest.tracker, replace(watch, patience=watch.patience + 1e31)
    task = Task(tracker.known, tracker.model.encoding.actions)
    loop = CompiledTracker(replace(without_own_parts(agent), watch=endless), task)
    # The actions then go towards the middle, where they have room.
    loads = np.where(as_array(tracker.shares(rest.actions[None])[0]) > 0.5, LOAD, -LOAD)[rest.moved]
    each = [_missed_under(load, loop, rest) for load in np.diag(loads)]
    return np.linalg.norm([0 * watch.reach.cpu().numpy(), *each], axis=0)


def _testing_filter(rest: Rest) -> tuple[Float[Array, "entry reading"], Readings]:
    """Its gain and its innovations' variance. Its noises are the fitted ones, and a walk."""
    model, sensor = rest.tracker.model, as_array(rest.tracker.sensor)
    loads = as_array(0 * model.sensor + model.drift) + WALK**2 * (rest.pushes**2).sum(1)
    identity = np.eye(len(sensor))
    (gain,), _ = rest.steady_filters(as_array(model.process)[None], loads[None], identity)
    return gain, np.linalg.inv(identity - gain[: len(sensor)]).diagonal() * sensor


def watched(
    agent: Agent, rest: Rest, seen: Float[Tensor, "row observed"], adapt: bool | str
) -> Agent:
    """With a `Watch`. `rest` is in the middle of the data, whose observations `seen` holds."""
    tracker, model, horizon = rest.tracker, rest.tracker.model, rest.tracker.horizon
    sensor, resolution = as_array(tracker.sensor), _resolution(as_array(seen[:, : model.readings]))
    responses, small = rest.step_responses(horizon), MOVE * sensor**0.5
    sizes = abs(responses).max(2, initial=0)
    patience = 1 + (sizes < LARGE * sizes.max(0)).cumprod(0).sum(0)
    spike = SPIKE * (2 * sensor + as_array(model.process)) ** 0.5
    fastest = abs(np.diff(responses, axis=0, prepend=0)).max(0).sum(1)
    fastest = np.maximum(fastest, CHANGES * as_array(model.typical_change))
    gain_doubt, effect_doubt = _doubts(rest)
    large = np.max(
        [LARGE * _full_effects(rest), DOUBTED * effect_doubt, small, COUNTS * resolution], 0
    )
    tables = {
        "spike": spike,
        "reach": fastest + 2 * spike + COUNTS * resolution,
        "least_answer": ANSWER * sensor**0.5,
        "large_move": large,
        "small_move": small,
        "frozen": np.maximum(patience, _repeats_by_chance(sensor, resolution)),
        "patience": patience,
        "far_load": FAR_LOAD * abs(rest.pushes).sum(1),
        "changed_gain": np.exp(np.log(CHANGED) + 2 * gain_doubt.clip(max=1)).clip(
            max=SURELY_CHANGED
        ),
    }
    tables["filter_gain"], tables["innovation_variance"] = _testing_filter(rest)
    settles = rest.radius < 0.5 ** (0.2 / horizon)  # Halfway in five horizons.
    tensors: dict[str, Any] = {name: seen.new_tensor(values) for name, values in tables.items()}
    watch = Watch(
        **tensors,
        growth=0.0 if settles else min(2 * (rest.radius - 1) + 1 / horizon, 0.5),
        earliest=-int(np.ceil(EARLIER * min(model.dead_times[: len(tracker.held)]))),
        latest=int(np.clip(np.ceil(LATER * model.longest_dead_time), *LATER_STEPS)),
    )
    large = np.maximum(large, MARGINS[not settles] * _missed_under_loads(agent, watch, rest))
    return replace(agent, watch=replace(watch, large_move=seen.new_tensor(large), adapt=adapt))
