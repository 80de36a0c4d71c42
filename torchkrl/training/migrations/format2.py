"""From format 2, whose models with memory had no covariance, and whose trackers were no agents."""

from typing import Any

import torch

from torchkrl.envs import Task, Transitions
from torchkrl.envs.log.layout import listed
from torchkrl.models.kalman import KalmanFilter, Load
from torchkrl.models.memory.history import History
from torchkrl.models.memory.narx import Narx
from torchkrl.models.observer import Observer
from torchkrl.models.outliers import without_outliers
from torchkrl.objectives.limits import Limits
from torchkrl.objectives.tracking import Setpoints, TrackingObjective
from torchkrl.planners.base import MDP
from torchkrl.planners.tracking import redundancy, uncertainty
from torchkrl.planners.tracking.tracker import Tracker
from torchkrl.policies.agent import Agent
from torchkrl.records import pack, unpack
from torchkrl.spaces import Actions, Space
from torchkrl.tuning.envelope import rests_across
from torchkrl.tuning.watch import watched

# How far from rest a tracker took its plant to be at the start.
START_SPREAD = 0.03


def _each(value: Any, kind: str) -> list[dict[str, Any]]:
    """The records of a kind, at any depth."""
    items = value.values() if isinstance(value, dict) else value if isinstance(value, list) else ()
    own = [value] if isinstance(value, dict) and value.get("kind") == kind else []
    return own + [found for item in items for found in _each(item, kind)]


def _history(state: dict[str, Any], replica: int, observer: Observer, model: Narx) -> History:
    """The stored rows, as the model saw them."""
    rows = Transitions(**state["learner_state"]["_extra_state"]["data"]).replica(replica)
    names = listed(state["env"]["settings"].get("feedthrough"), "feedthrough")
    task = Task(
        Space(**state["observations"]),
        Actions(**state["actions"]),
        disturbances=len(model.dead_times) - len(model.typical_actions),
        feedthrough=[name for name in model.input_names if name in names],
    )
    return History(task, observer.space, observer.transitions(without_outliers(rows)))


def _add_covariance(state: dict[str, Any], replica: int) -> None:
    """To each copy of the replica's model. The intervals are then calibrated again."""
    extra = state["learner_state"]["_extra_state"]
    own = [extra[key][replica] for key in ("models", "agents", "explorers") if key in extra]
    fitted = [each for each in _each(own, "narx") if each.pop("ratio", None) is not None]
    if not fitted:
        return
    history = _history(state, replica, unpack(_each(own, "observer")[0]), unpack(fitted[0]))
    model = history.with_posterior(unpack(fitted[0]))
    for each in fitted:
        each["gp"] = pack(model)["gp"]
    if (errors := extra.get("free_runs", {replica: None})[replica]) and history.can_test():
        errors["widening"] = history.widening(model)


def _agent(loop: dict[str, Any], rows: Transitions, observer: Observer, model: Narx) -> Agent:
    """With the model and the tuning that it had. It gets today's margins, and watches."""
    old, known, outputs = loop["tracker"], unpack(loop["known"]), loop["outputs"]
    sensor, spread, weights = old["model"]["sensor"], old["spread"], old["weights"]
    # A reading with no setpoint had a margin in its limits: its noise, or a quarter of the way.
    low, high = unpack(old["limits"]).bounds("cpu")
    margin = sensor.sqrt().minimum((high - low) / 2) * (weights == 0)
    first, angles = loop["setpoints"][None, outputs], list(model.encoding.space.angles)
    objective = TrackingObjective(
        model.spaces()[0],
        Setpoints(
            outputs, first if first.isfinite().all() else None, weights[None], spread, angles
        ),
        limits=Limits((low - margin)[None], (high + margin)[None]),
        max_move=old["max_move"],
        move_weight=float(old["move_weight"]),
    )
    middle, horizon = (sum(known.bounds("cpu")) / 2).nan_to_num(0, 0, 0), old["horizon"]  # type: ignore[union-attr]
    spare = old.get("held"), old.get("trades")
    tracker = Tracker(
        MDP(model, objective, 1.0),
        known,
        horizon,
        sensor,
        uncertainty.scenarios(model, middle, horizon, spread, objective.limits.limited),
        uncertainty.noise_variance(model, middle),
        *(
            redundancy.spare_actions(model, objective, middle, horizon)
            if spare[0] is None
            else spare
        ),
    )
    load = Load(loop["filter"]["drift"])
    kalman = KalmanFilter(model, [load], False, START_SPREAD, tracker.data_range, sensor)
    seen = without_outliers(rows).visited
    return watched(Agent(observer, tracker, kalman), rests_across(tracker, seen)[0], seen, False)


def _as_agents(extra: dict[str, Any]) -> None:
    """A trial that was under way goes on with a new memory, from the action in force."""
    loops, models, acting = (extra.pop(key) for key in ("loops", "models", "acting"))
    data, pairs = Transitions(**extra["data"]), enumerate(zip(loops, models, strict=True))
    extra["agents"] = [
        loop and pack(_agent(loop, data.replica(i), *unpack(model))) for i, (loop, model) in pairs
    ]
    extra["plans"] = [None if isinstance(each, torch.Tensor) else each for each in acting]
    extra |= {"explorers": [None] * len(loops), "errors": None, "forecasts": [], "steps": 0}
    for each in _each(extra["plans"], "excitation"):
        each.pop("first", None), each.pop("average", None)


def from_format_2(state: dict[str, Any]) -> None:
    extra = state["learner_state"].get("_extra_state")
    if not (isinstance(extra, dict) and "data" in extra and {"agents", "models"} & set(extra)):
        return
    for each in _each(extra, "narx"):
        each.pop("variants", None)
    for each in _each([extra.get("agents"), extra.get("explorers")], "kalman_filter"):
        each.pop("drift", None)  # Only trackers had one.
    replicas = len(extra["data"]["states"])
    for replica in range(replicas):
        _add_covariance(state, replica)
    if "loops" in extra:
        _as_agents(extra)
    if "plans" in extra:
        extra.setdefault("predicted", None)
        extra.setdefault("notes", [[] for _ in range(replicas)])
