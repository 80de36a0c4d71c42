"""Fold any broadcast batch into (group, target), so that shared features are never copied."""

import math

import torch
from torch import Tensor


class BatchLayout:
    """Batch axes along which the features differ become `group`, and the others `target`."""

    def __init__(self, features: Tensor, batch: torch.Size) -> None:
        spread = features.expand(*batch, *features.shape[-2:])
        shared = [axis for axis in range(len(batch)) if spread.stride(axis) == 0 and batch[axis]]
        own = [axis for axis in range(len(batch)) if axis not in shared]
        self.batch = batch
        self.order = (*own, *shared)
        self.groups = math.prod(batch[axis] for axis in own)
        self.targets = math.prod(batch[axis] for axis in shared)
        one_each = tuple(0 if axis in shared else slice(None) for axis in range(len(batch)))
        self.features = spread[one_each].reshape(self.groups, *features.shape[-2:])

    def fold(self, tensor: Tensor, *item: int) -> Tensor:
        """[broadcastable to batch, *item] -> [group, target, *item]"""
        moved = tensor.expand((*self.batch, *item))
        if self.order != self._leading:
            moved = moved.movedim(self.order, self._leading)
        return moved.reshape(self.groups, self.targets, *item)

    def unfold(self, tensor: Tensor) -> Tensor:
        """[group, target, *item] -> [*batch, *item]"""
        shape = (*(self.batch[axis] for axis in self.order), *tensor.shape[2:])
        tensor = tensor.reshape(shape)
        return tensor if self.order == self._leading else tensor.movedim(self._leading, self.order)

    @property
    def _leading(self) -> tuple[int, ...]:
        return tuple(range(len(self.batch)))
