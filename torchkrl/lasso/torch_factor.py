"""The factors of a batch of active sets, updated with fixed shapes and no branches."""

import torch
from jaxtyping import Float
from torch import Tensor
from torch.nn.functional import pad

from torchkrl.lasso.problem import IN_SPAN

Slots = Float[Tensor, "problem slot"]
Rows = Float[Tensor, "problem 1 row"]
Joined = Float[Tensor, "problem 1 row+slot"]


class Factors:
    """Each active feature holds a slot, and free slots are zero throughout.

    `joined` is [Q T], where the rows of Q = T X_A' are orthonormal. T need not be triangular, so
    one Householder reflection removes a feature, where a triangle would take many rotations.
    """

    def __init__(self, like: Float[Tensor, "problem row"]) -> None:
        problems, self.rows = like.shape
        self.joined = like.new_zeros(problems, 0, self.rows)

    def widen(self, more: int) -> None:
        self.joined = pad(self.joined, (0, more, 0, more))
        self.basis, self.root = self.joined.mT[:, : self.rows], self.joined.mT[:, self.rows :]

    def direction(self, pull: Slots) -> tuple[Slots, Rows]:
        """v = (X_A' X_A)^-1 pull, and X_A v."""
        both = torch.bmm(torch.bmm(pull[:, None], self.root), self.joined)
        return both[:, 0, self.rows :], both[..., : self.rows]

    def orthogonalised(self, column: Rows) -> tuple[Joined, Float[Tensor, "problem 1"], Tensor]:
        """Gram-Schmidt, twice: what is left of a column, its length, and whether that counts."""
        rest = pad(column, (0, self.joined.shape[1]))
        left = rest[..., : self.rows]
        for _ in range(2):
            rest -= torch.bmm(torch.bmm(left, self.basis), self.joined)
        distance = torch.linalg.vector_norm(left, dim=2)
        return rest, distance, distance > IN_SPAN * torch.linalg.vector_norm(column, dim=2)

    def change(self, freed: Slots, taken: Slots, rest: Joined, distance: Tensor) -> None:
        """Free the slot marked 1 in `freed`, or give that in `taken` to the column of `rest`."""
        # The reflection gathers the slot's column of T into the slot's own row.
        column = torch.bmm(freed[:, None], self.root)[:, 0]
        length = torch.linalg.vector_norm(column, dim=1, keepdim=True)
        normal = torch.addcmul(column, freed, length.copysign(column))
        scaled = (normal / (normal * column).sum(1, keepdim=True)).nan_to_num_(0.0)
        rest[:, 0, self.rows :] += taken
        # A problem does one or the other, so one outer product serves both.
        row = torch.bmm(normal[:, None], self.joined)
        row -= rest.mul_((taken.sum(1, keepdim=True) / distance).nan_to_num_(0.0)[..., None])
        self.joined.addcmul_((scaled + taken)[..., None], row, value=-1)
        kept = (1 - freed)[..., None]
        self.joined *= kept
        self.root *= kept
