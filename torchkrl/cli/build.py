"""From a composed config to the learner, environment and settings of a run."""

import inspect
from typing import Any

from hydra.utils import get_class
from omegaconf import DictConfig, OmegaConf

from torchkrl.api import prepare
from torchkrl.cli.defaults import GROUPS
from torchkrl.errors import InputError, check_choice
from torchkrl.training.run import Run
from torchkrl.training.settings import KEYS


def build_run(config: DictConfig) -> Run:
    tree: Any = OmegaConf.to_container(config, resolve=True, throw_on_missing=True)
    learner, kernel, env, objective = (tree.pop(group, None) for group in GROUPS)
    if kernel is not None and isinstance(learner, dict):
        learner["kernel"] = component("kernel", kernel)
    names = {key: name for name, key in KEYS.items()}
    settings = {}
    for section, content in tree.items():
        nested = isinstance(content, dict)
        for name, value in content.items() if nested else [(None, content)]:
            key = f"{section}.{name}" if nested else section
            check_choice("key", key, names)
            settings[names[key]] = value
    return prepare(
        component("learner", learner),
        component("env", env),
        settings,
        objective and component("objective", objective),
    )


def component(group: str, node: Any) -> Any:
    if not isinstance(node, dict) or "_target_" not in node:
        raise InputError(f"The {group} config needs a _target_. Choose one with {group}=NAME.")
    target = node.pop("_target_")
    try:
        kind = get_class(target)
    except (ImportError, ValueError) as error:
        raise InputError(
            f"Cannot load the {group} {target!r}: {error.__cause__ or error}. "
            "Check the name, and run from the folder that holds its module."
        ) from error
    accepted = [f"{group}.{name}" for name in inspect.signature(kind).parameters]
    if "kernel" in node and "learner.kernel" not in accepted:
        raise InputError(f"The {group} {target} takes no kernel set. Leave out kernel=.")
    for name in node:
        check_choice("key", f"{group}.{name}", accepted)
    return kind(**node)
