"""The defaults of the dataclasses, offered to Hydra as the configs /dataclass/NAME."""

import dataclasses
from typing import Any

from hydra.core.config_store import ConfigStore
from omegaconf import MISSING, OmegaConf

import torchkrl
from torchkrl.cli.configs import CONF
from torchkrl.components import UNSTORED, Component, built_in, plain
from torchkrl.envs import Environment
from torchkrl.kernels import KernelSet
from torchkrl.learners import Learner
from torchkrl.objectives.settings import ObjectiveSettings
from torchkrl.training.settings import KEYS, Settings

GROUPS: dict[str, type[Component]] = {
    "learner": Learner,
    "kernel": KernelSet,
    "env": Environment,
    "objective": ObjectiveSettings,
}


def node(kind: type[Component]) -> dict[str, Any]:
    """A component's class and its settings, but for the kernel set, which is a group of its own."""
    home = "torchkrl" if kind.__name__ in torchkrl.__all__ else kind.__module__
    found: dict[str, Any] = {"_target_": f"{home}.{kind.__name__}"}
    for field in dataclasses.fields(kind):
        if field.metadata != UNSTORED and field.name != "kernel":
            made = field.default_factory
            default = field.default if made is dataclasses.MISSING else made()
            required = default is dataclasses.MISSING
            found[field.name] = MISSING if required else plain(default, field.name)
    return found


def store_defaults() -> None:
    store, run = ConfigStore.instance(), OmegaConf.create()
    for name, key in KEYS.items():
        OmegaConf.update(run, key, getattr(Settings, name))
    store.store("run", run, "dataclass", package="_global_")
    for group, base in GROUPS.items():
        for kind in built_in(base):
            own = OmegaConf.create({group: node(kind)})
            for name, value in getattr(kind, "default_settings", {}).items():
                OmegaConf.update(own, KEYS[name], value)
            store.store(kind.name, own, "dataclass", package="_global_")
            # A file is needed only to choose other groups, or to name a set of values.
            if group != "kernel" and not (CONF / group / f"{kind.name}.yaml").exists():
                chosen: list[Any] = [f"/dataclass/{kind.name}"]
                if group == "learner" and "kernel" not in kind.__dataclass_fields__:
                    chosen.append({"override /kernel": None})
                store.store(kind.name, {"defaults": chosen}, group, package="_global_")
