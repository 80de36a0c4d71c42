"""The active sets of a batch of descents, updated with fixed shapes and no branches."""

import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor
from torch.nn.functional import pad

# A column whose distance from the active span is below this share of its norm is in that span.
# An inverse factor resolves less than the QR factor of the CPU back end.
IN_SPAN = 1e-8

Slots = Float[Tensor, "problem slot"]
Rows = Float[Tensor, "problem row"]


def left_product(vector: Tensor, matrix: Tensor) -> Tensor:
    return torch.bmm(vector[:, None], matrix)[:, 0]


class ActiveSets:
    """Each active feature holds a slot, and free slots are zero throughout.

    `root` is a square T with T T' = (X_A' X_A)^-1. It need not be triangular, so one Householder
    reflection removes a feature, where a triangular factor would take a sequence of rotations.
    """

    def __init__(self, like: Rows) -> None:
        problems, rows = like.shape
        self.columns = like.new_zeros(problems, 0, rows)
        self.root = like.new_zeros(problems, 0, 0)
        self.pull = like.new_zeros(problems, 0)  # sign * penalty
        self.index = like.new_zeros(problems, 0, dtype=torch.int64)

    def reserve(self, slots: int) -> None:
        more = max(slots - self.pull.shape[1], 0)
        if more:
            self.columns = pad(self.columns, (0, 0, 0, more))
            self.root = pad(self.root, (0, more, 0, more))
            self.pull, self.index = pad(self.pull, (0, more)), pad(self.index, (0, more))

    def _gram_solve(self, right: Slots) -> Slots:
        return left_product(left_product(right, self.root), self.root.mT)

    def _correlate(self, vector: Rows) -> Slots:
        return left_product(vector, self.columns.mT)

    def direction(self) -> tuple[Slots, Rows]:
        """v = (X_A' X_A)^-1 pull, refined once to undo the factor's rounding, and X_A v."""
        velocity = self._gram_solve(self.pull)
        direction = left_product(velocity, self.columns)
        correction = self._gram_solve(self.pull - self._correlate(direction))
        return velocity + correction, direction + left_product(correction, self.columns)

    def project(self, column: Rows) -> tuple[Slots, Float[Tensor, "problem 1"], Tensor]:
        """A column's coefficients on the active ones, its distance, and whether that counts."""
        coefficients = self._gram_solve(self._correlate(column))
        rest = column - left_product(coefficients, self.columns)
        correction = self._gram_solve(self._correlate(rest))
        rest -= left_product(correction, self.columns)
        distance = rest.norm(dim=1, keepdim=True)
        independent = distance > IN_SPAN * column.norm(dim=1, keepdim=True)
        return coefficients + correction, distance, independent

    def add(
        self,
        where: Bool[Tensor, "problem 1"],
        index: Int[Tensor, "problem 1"],
        pull: Float[Tensor, "problem 1"],
        column: Rows,
        coefficients: Slots,
        distance: Float[Tensor, "problem 1"],
    ) -> None:
        free = self.pull == 0
        slot = free & (free.cumsum(1) == 1) & where
        unit = slot.to(column.dtype)
        vector = torch.where(where, (unit - coefficients) / distance, 0.0)
        self.root.addcmul_(vector[:, :, None], unit[:, None])
        self.columns.addcmul_(unit[:, :, None], column[:, None])
        self.pull = torch.where(slot, pull, self.pull)
        self.index = torch.where(slot, index, self.index)

    def remove(self, slot: Bool[Tensor, "problem slot"]) -> None:
        """Free the marked slots, at most one for each problem."""
        unit = slot.to(self.root.dtype)
        # The reflection gathers the slot's row of T into the slot's own column.
        row = left_product(unit, self.root)
        normal = row + unit * row.norm(dim=1, keepdim=True).copysign(row)
        scaled = (2 * normal / normal.square().sum(1, keepdim=True)).nan_to_num(0.0)
        self.root.addcmul_(left_product(normal, self.root.mT)[..., None], scaled[:, None], value=-1)
        keep = 1 - unit
        self.root.mul_(keep[:, None]).mul_(keep[:, :, None])
        self.columns.mul_(keep[:, :, None])
        self.pull = self.pull * keep
