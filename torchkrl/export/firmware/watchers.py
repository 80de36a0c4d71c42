"""How much of a tracker's watcher goes on a chip that cannot hold it all."""

import math
from dataclasses import replace
from typing import Any, NamedTuple

import torch

from torchkrl.envs import Task
from torchkrl.export.small import Small
from torchkrl.policies.model_based import ModelBased
from torchkrl.policies.watching.watch import Watch

NO_FIT = (
    "the fit of the gains and the dead time, so it neither adapts nor gives PLANT_CHANGED when "
    "they change"
)
NO_WATCHER = (
    "the watcher, so it takes spikes and jumps for true readings, never adapts, and gives neither "
    "NO_RESPONSE nor PLANT_CHANGED"
)


class Version(NamedTuple):
    """A controller, what it lacks, and the setting that rules out the next smaller one."""

    small: Small
    lacks: str = ""
    needed_by: str = ""


def _with_watch(small: Small, watch: Watch | None) -> Small:
    whole: Any = small.controller
    agent = replace(whole.agents[0], watch=watch)
    return replace(small, controller=ModelBased([agent], whole.idle))


def versions(small: Small, task: Task) -> list[Version]:
    """With all of its watcher, with all but the fit, and with none. Most policies have just one."""
    watch = getattr(getattr(small.controller, "agents", [None])[0], "watch", None)
    if watch is None or task.tracking is None:
        return [Version(small)]
    # With these a fit could find nothing, so Python does as the C code does without one.
    never = torch.full_like(watch.changed_gain, math.inf)
    unfitted = replace(watch, adapt=False, earliest=0, latest=0, changed_gain=never)
    return [
        Version(small, needed_by="objective.adapt=true" * (watch.adapt is True)),
        Version(_with_watch(small, unfitted), NO_FIT, "objective.trip=true" * task.tracking.trip),
        Version(_with_watch(small, None), NO_WATCHER),
    ]
