"""Random numbers for a batch of replicas, as a pure function of where they are needed.

A number is a SplitMix64 hash of (seed, replica, purpose, counter, position). So a replica's
stream does not depend on the other replicas or on the device, and has no state to checkpoint.
"""

import math
import zlib
from dataclasses import dataclass

import numpy as np
import torch
from jaxtyping import Float, UInt64
from torch import Tensor

Counter = int | np.ndarray
Keys = UInt64[np.ndarray, "..."]
Draws = Float[Tensor, "replica ..."]


def _derive(keys: Keys, counter: Counter) -> Keys:
    bits = keys + (np.atleast_1d(counter).astype(np.uint64) + 1) * np.uint64(0x9E3779B97F4A7C15)
    bits = (bits ^ (bits >> 30)) * np.uint64(0xBF58476D1CE4E5B9)
    bits = (bits ^ (bits >> 27)) * np.uint64(0x94D049BB133111EB)
    return bits ^ (bits >> 31)


@dataclass(frozen=True)
class Streams:
    """One stream for each of `keys`. A counter is one number, or one for each stream."""

    keys: Keys
    device: torch.device

    @classmethod
    def seeded(cls, seed: int, replicas: int, device: torch.device | str = "cpu") -> "Streams":
        root = _derive(np.zeros(1, np.uint64), seed)
        return cls(_derive(root, np.arange(replicas)), torch.device(device))

    def __len__(self) -> int:
        return len(self.keys)

    def __getitem__(self, replica: int) -> "Streams":
        return Streams(self.keys[replica : replica + 1], self.device)

    def bits(self, purpose: str, counter: Counter) -> Keys:
        return _derive(_derive(self.keys, zlib.crc32(purpose.encode())), counter)

    def uniform(self, purpose: str, counter: Counter, *shape: int, skip: int = 0) -> Draws:
        """Uniform in the open interval (0, 1): the rows from `skip` on of an endless table."""
        positions = np.arange(math.prod(shape)) + skip * math.prod(shape[1:])
        bits = _derive(self.bits(purpose, counter)[:, None], positions)
        numbers = ((bits >> 12) + 0.5) / 2.0**52
        return torch.as_tensor(numbers.reshape(len(self), *shape), device=self.device)

    def normal(self, purpose: str, counter: Counter, *shape: int, skip: int = 0) -> Draws:
        return torch.special.ndtri(self.uniform(purpose, counter, *shape, skip=skip))
