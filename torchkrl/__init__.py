"""Kernel reinforcement learning in PyTorch. The names in `__all__` are the public interface."""

from importlib import import_module
from typing import Any

# Names are imported on first use, so that the command line can answer --help without torch.
_HOMES = {
    "api": [
        "train",
        "identify",
        "resume",
        "evaluate",
        "load",
        "load_model",
        "plot",
        "export_policy",
    ],
    "rig": ["Rig"],
    "errors": ["TorchKRLError", "InputError"],
    "lasso": ["EGD", "EGDResult", "Status"],
    "kernels": ["KernelSet", "Gaussians"],
    "envs": ["Simulator", "Pendulum", "ParkOnHill", "Gym", "Log", "Transitions"],
    "spaces": ["Space", "Actions"],
    "objectives.settings": ["Reward", "Track"],
    "policies": ["Policy", "PolicyStatus", "Controller"],
    "learners": [
        "Learner",
        "KernelTD",
        "ResidualTD",
        "SparseLSTD",
        "IncrementalLSTD",
        "GridTD",
        "KernelQ",
        "GPPolicyIteration",
        "GPOnline",
        "GPMPC",
    ],
}
__all__ = [name for names in _HOMES.values() for name in names]


def __getattr__(name: str) -> Any:
    for module, names in _HOMES.items():
        if name in names:
            return getattr(import_module(f"torchkrl.{module}"), name)
    raise AttributeError(f"module 'torchkrl' has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
