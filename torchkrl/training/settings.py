"""How a run is trained, evaluated and recorded, apart from its learner and environment."""

from dataclasses import dataclass, field, fields
from typing import Any

import torch

from torchkrl.errors import InputError, check_choice, check_count, check_flag, check_number

MAX_REPLICAS = 100_000
MAX_EVAL_EPISODES = 100_000


def _setting(default: Any, key: str, fixed: bool = False) -> Any:
    """`key` is the name in configs. A `fixed` setting cannot change when a run resumes."""
    return field(default=default, metadata={"key": key, "fixed": fixed})


@dataclass(frozen=True)
class Settings:
    """docs/configuration.md describes each."""

    seed: int = _setting(0, "seed", fixed=True)
    replicas: int = _setting(1, "replicas", fixed=True)
    device: str = _setting("auto", "device")
    episodes: int | None = _setting(None, "train.episodes")
    transitions: int | None = _setting(None, "train.transitions")
    max_episode_steps: int | None = _setting(None, "train.max_episode_steps", fixed=True)
    target_return: float | None = _setting(None, "train.target_return", fixed=True)
    start_log: Any = _setting(None, "train.start_log", fixed=True)  # noqa: RUF009
    trial_every: int = _setting(10, "trial.every", fixed=True)
    trial_episodes: int = _setting(2, "trial.episodes", fixed=True)
    eval_episodes: int = _setting(100, "eval.episodes")
    eval_every: int = _setting(25, "eval.every")
    checkpoint_seconds: float = _setting(2.0, "checkpoint.seconds")
    keep_best: bool = _setting(False, "checkpoint.keep_best", fixed=True)
    progress: bool = _setting(True, "report.progress")
    figures: bool = _setting(True, "report.figures")
    tensorboard: bool = _setting(False, "report.tensorboard")
    write_log: bool = _setting(False, "report.log", fixed=True)

    def __post_init__(self) -> None:
        check_count("seed", self.seed, least=0, most=2**63 - 1)
        check_count("replicas", self.replicas, most=MAX_REPLICAS)
        if self.device == "mps":
            raise InputError("torchkrl computes in float64, which MPS lacks. Use device=cpu.")
        check_choice("device", self.device, ["auto", "cpu", "cuda"])
        for name in ("episodes", "transitions", "max_episode_steps"):
            if getattr(self, name) is not None:
                check_count(KEYS[name], getattr(self, name))
        check_count("eval.episodes", self.eval_episodes, least=0, most=MAX_EVAL_EPISODES)
        check_count("eval.every", self.eval_every, least=0)
        for name in ("trial_every", "trial_episodes"):
            check_count(KEYS[name], getattr(self, name))
        if self.target_return is not None:
            check_number("train.target_return", self.target_return, "(-inf, inf)")
        check_number("checkpoint.seconds", self.checkpoint_seconds, "[0, inf]")
        for name in ("keep_best", "progress", "figures", "tensorboard", "write_log"):
            check_flag(KEYS[name], getattr(self, name))

    @property
    def has_trials(self) -> bool:
        return self.keep_best or self.target_return is not None

    def torch_device(self) -> torch.device:
        """`auto` is the CPU: the CUDA path has not run on a GPU, so it has to be asked for."""
        if self.device != "cuda":
            return torch.device("cpu")
        if not torch.cuda.is_available():
            raise InputError("device=cuda, but torch finds no CUDA GPU here. Use device=cpu.")
        return torch.device("cuda", 0)


KEYS = {setting.name: setting.metadata["key"] for setting in fields(Settings)}
CHANGEABLE = [setting.name for setting in fields(Settings) if not setting.metadata["fixed"]]
