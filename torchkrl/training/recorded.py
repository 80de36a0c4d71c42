"""Feeding a learner from a log."""

import hashlib
from typing import Any

import torch
from jaxtyping import Bool
from torch import Tensor

from torchkrl.envs import Log, Transitions
from torchkrl.envs.base import HeldOut
from torchkrl.errors import InputError, check_choice
from torchkrl.gp.subsets import MOST_CANDIDATES, long_stretches, spread_out
from torchkrl.learners import Learner
from torchkrl.models.validation import split_blocks
from torchkrl.training.settings import Settings
from torchkrl.training.sources import Source

# A long log keeps a row from each occupied cell of a grid with this many cells an axis.
CELLS = 12
# Or, where the order in time counts, so many stretches.
STRETCHES = 20


def thinned(data: Transitions) -> Transitions:
    """At most `MOST_CANDIDATES` rows: an even share of all, and one from every rare corner."""
    total, device = len(data.states), data.states.device
    if total <= MOST_CANDIDATES:
        return data
    columns = torch.column_stack([data.states, data.actions, data.terminated])
    low, high = columns.aminmax(dim=0)
    levels = ((columns - low) / (high - low).clamp(min=1e-300) * (CELLS - 0.5)).floor()
    names = levels @ torch.arange(1, columns.shape[1] + 1, dtype=low.dtype, device=device).sin()
    cells, owner = names.unique(return_inverse=True)
    everything = torch.arange(total, device=device)
    firsts = everything[: len(cells)].scatter_reduce(
        0, owner, everything, "amin", include_self=False
    )
    rare = firsts[spread_out(len(firsts), MOST_CANDIDATES // 2, device)]
    rows = torch.cat([rare, spread_out(total, MOST_CANDIDATES // 2, device)]).unique()
    kept = data.map(lambda column: column[rows])
    return kept._replace(truncated=torch.ones_like(kept.truncated))


def in_stretches(data: Transitions, most: int) -> Transitions:
    """At most so many rows, in stretches that are spread over all."""
    total, device = len(data.states), data.states.device
    return data if total <= most else data.rows(long_stretches(total, most, STRETCHES, device))


def digest(log: Log) -> str:
    """A goal's rewards are left out: they follow from the rest, and round by the processor."""
    data = log.recorded[0]
    if log.goal is not None:
        data = data._replace(rewards=data.rewards[:0])
    return hashlib.sha256(b"".join(column.numpy().tobytes() for column in data)).hexdigest()


def for_replicas(data: Transitions, learner: Learner) -> Transitions:
    most = learner.most_log_rows
    kept = (in_stretches(data, most) if most else thinned(data)).map(
        lambda column: column.to(learner.device)
    )
    return kept.map(lambda column: column.expand(learner.replicas, *column.shape))


def starting_log(given: Any, learner: Learner) -> Transitions:
    """`given` is a log that a run wrote, or the settings of any other."""
    seen, actions = learner.task.observations, learner.task.actions
    settings: dict[str, Any] = {"state": seen.names, "action": actions.names}
    settings |= {"reward": "reward"} if learner.needs_reward else {}
    if not isinstance(given, dict):
        given = {"path": given, "episode": "episode", "terminal": "terminal"}
    for key in given:
        check_choice("key in train.start_log", key, Log.__dataclass_fields__)
    log = Log(**{"path": None} | settings | given)
    if learner.needs_reward:
        log.check_reward()
    data = log.recorded[0]
    if (data.states.shape[1], data.actions.shape[1]) != (seen.size, actions.size):
        raise InputError(
            f"train.start_log needs {seen.size} state and {actions.size} action columns, "
            "in the environment's order."
        )
    return data


class Recorded(Source):
    """The log's transitions in one batch, or as many from its start as the budget allows."""

    env: Log
    exhausted: Bool[Tensor, ""]

    def __init__(self, env: Log, learner: Learner, settings: Settings) -> None:
        super().__init__(env, learner, settings)
        if settings.transitions is None:
            raise InputError("A log's budget is train.transitions. Leave out train.episodes.")
        self.keep(exhausted=self.episodes.any())
        self.digest: str | None = None  # Of the log that was learned from.

    def get_extra_state(self) -> str | None:
        return self.digest

    def set_extra_state(self, state: str | None) -> None:
        self.digest = state

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, *rest: Any) -> None:
        state.setdefault(f"{prefix}_extra_state", None)  # Format 1 may have no digest.
        super()._load_from_state_dict(state, prefix, *rest)

    def log_has_changed(self) -> bool:
        data = self.env.recorded[0]
        if self.digest is None:
            return bool(self.exhausted) and len(data.states) != int(self.transitions[0])
        return digest(self.env) != self.digest

    def finished(self) -> bool:
        return bool(self.exhausted) or super().finished()

    def _budgeted(self) -> Transitions:
        return self.env.recorded[0].map(lambda column: column[: self.settings.transitions])

    def gather(self, learner: Learner) -> Transitions:
        data, used = self._budgeted(), int(self.transitions[0])
        self.digest = digest(self.env)
        self.transitions.fill_(len(data.states))
        self.episodes.fill_(int((~data.continues).sum()))
        self.exhausted.fill_(len(data.states) == len(self.env.recorded[0].states))
        return for_replicas(data.map(lambda column: column[used:]), learner)

    def held_out(self, device: torch.device) -> HeldOut | None:
        data, (_, apart) = self._budgeted(), self.env.recorded
        if apart is not None:
            return HeldOut(apart.map(lambda column: column.to(device)))
        held = split_blocks(data.map(lambda column: column.to(device)))
        return held and held._replace(rest=held.rest and thinned(held.rest))

    def warnings(self) -> list[str]:
        return self.env.warnings
