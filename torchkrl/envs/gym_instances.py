"""Gymnasium environments for training, resumed by replaying the episode so far."""

import logging
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from jaxtyping import Float, Int
from torch import Tensor

from torchkrl.envs.base import Flags, Instances, Step
from torchkrl.envs.gym_copy import GymCopy
from torchkrl.streams import Streams

logger = logging.getLogger(__name__)

# Evaluation has the seeds below this to itself.
FIRST_TRAINING_SEED = 2**20

# An episode's observations, and the actions between them.
History = tuple[list[np.ndarray], list[np.ndarray]]


def _indices(flags: Flags) -> list[int]:
    return [index for index, flag in enumerate(flags.tolist()) if flag]


class GymInstances(Instances):
    """A copy for each replica, with how its state was reached, since that cannot be saved."""

    def __init__(
        self, copies: Sequence[GymCopy], streams: Streams, replay: bool, owned: bool
    ) -> None:
        self.copies, self.streams, self.replay, self.owned = copies, streams, replay, owned
        self.observations = np.zeros((len(copies), copies[0].task.observations.size))
        self.seeds = [0] * len(copies)
        self.histories: list[History | None] = [None] * len(copies)  # None after a failure.

    def _tensor(self, array: np.ndarray) -> Tensor:
        return torch.tensor(array, device=self.streams.device)

    def reset(self, which: Flags, episodes: Int[Tensor, "replica"]) -> Float[Tensor, "replica dim"]:
        bits = self.streams.bits("reset", episodes.cpu().numpy())
        for replica in _indices(which):
            seed = self.seeds[replica] = FIRST_TRAINING_SEED + (int(bits[replica]) >> 34)
            first = self.observations[replica] = self.copies[replica].reset(seed)
            self.histories[replica] = [first], []
        return self._tensor(self.observations)

    def step(self, which: Flags, actions: Float[Tensor, "replica action"]) -> Step:
        chosen, failure = actions.cpu().numpy().copy(), None
        rewards, flags = np.zeros(len(chosen)), np.zeros((3, len(chosen)), bool)
        for replica in _indices(which):
            history = self.histories[replica]
            assert history is not None
            try:
                seen, rewards[replica], *ends = self.copies[replica].step(chosen[replica])
            except BaseException as error:  # Raised once the other replicas' steps are recorded.
                failure, self.histories[replica] = error, None
                break
            self.observations[replica], flags[:, replica] = seen, (*ends, True)
            history[0].append(seen)
            history[1].append(chosen[replica])
        terminated, truncated, taken = self._tensor(flags)
        observations = self._tensor(self.observations)
        return Step(observations, self._tensor(rewards), terminated, truncated, taken, failure)

    def state(self) -> dict[str, Any]:
        histories = [
            history and [self._tensor(np.array(part)) for part in history]
            for history in self.histories
        ]
        return {"seeds": list(self.seeds), "histories": histories}

    def restore(self, state: dict[str, Any], running: Flags) -> Flags:
        self.seeds, goes_on = list(state["seeds"]), running.cpu().numpy().copy()
        for replica in _indices(running):
            stored = state["histories"][replica]
            if stored is not None and self.replay:
                seen, actions = (list(part.cpu().numpy()) for part in stored)
                if self._retrace(self.copies[replica], self.seeds[replica], seen, actions):
                    self.histories[replica], self.observations[replica] = (seen, actions), seen[-1]
                    continue
            goes_on[replica] = False
            logger.warning(
                "The episode that replica %d was in cannot be replayed, so a new episode starts. "
                "Its transitions are kept.",
                replica,
            )
        return self._tensor(goes_on)

    @staticmethod
    def _retrace(
        copy: GymCopy, seed: int, seen: list[np.ndarray], actions: list[np.ndarray]
    ) -> bool:
        """Stops at the first difference, so that a real rig is not driven blind."""
        if not np.array_equal(copy.reset(seed), seen[0]):
            return False
        steps = zip(actions, seen[1:], strict=True)
        return all(np.array_equal(copy.step(action)[0], then) for action, then in steps)

    def close(self) -> None:
        for copy in self.copies if self.owned else ():
            copy.env.close()
