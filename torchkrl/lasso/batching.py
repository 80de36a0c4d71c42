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
        self._leading = tuple(range(len(batch)))
        self.moves = self.order != self._leading
        self._shape = [batch[axis] for axis in self.order]
        self.groups = math.prod(batch[axis] for axis in own)
        self.targets = math.prod(batch[axis] for axis in shared)
        one_each = tuple(0 if axis in shared else slice(None) for axis in range(len(batch)))
        self.features = spread[one_each].reshape(self.groups, *features.shape[-2:])

    def fold(self, tensor: Tensor, *item: int) -> Tensor:
        """[broadcastable to batch, *item] -> [group, target, *item]"""
        if tensor.ndim <= len(item):
            return tensor.expand(self.groups, self.targets, *item)
        moved = tensor.expand((*self.batch, *item))
        if self.moves:
            moved = moved.movedim(self.order, self._leading)
        return moved.reshape(self.groups, self.targets, *item)

    def unfold(self, tensor: Tensor) -> Tensor:
        """[group, target, *item] -> [*batch, *item]"""
        tensor = tensor.reshape((*self._shape, *tensor.shape[2:]))
        return tensor.movedim(self._leading, self.order) if self.moves else tensor
