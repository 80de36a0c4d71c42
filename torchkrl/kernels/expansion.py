"""A weighted sum of kernel features that can grow and shrink, for each replica."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from torchkrl.buffers import Growing
from torchkrl.kernels.base import Basis, KernelSet
from torchkrl.kernels.scaling import Scaling

SHARED = -1


class Features(NamedTuple):
    """Kernels on centres. `owners` gives the output that each adds to, or `SHARED` for all."""

    centres: Float[Tensor, "replica feature dim"]
    kinds: Int[Tensor, "replica feature"]
    owners: Int[Tensor, "replica feature"]

    def join(self, other: "Features") -> "Features":
        return Features(*(torch.cat(pair, 1) for pair in zip(self, other, strict=True)))

    def pick(self, index: Int[Tensor, "replica picked"]) -> "Features":
        centres = self.centres.take_along_dim(index[..., None], 1)
        return Features(centres, self.kinds.gather(1, index), self.owners.gather(1, index))


class KernelExpansion(Growing):
    """The sum f(s) = sum_j w_j k_j(c_j, s). Zero weights pad replicas with fewer features."""

    centres: Float[Tensor, "replica feature dim"]
    kinds: Int[Tensor, "replica feature"]
    owners: Int[Tensor, "replica feature"]
    weights: Float[Tensor, "replica feature"]

    def __init__(self, kernel: KernelSet, scaling: Scaling, outputs: int = 1) -> None:
        super().__init__()
        self.kernel, self.scaling, self.outputs = kernel, scaling, outputs
        replicas, _, dims = scaling.middle.shape
        weights = scaling.middle.new_zeros(replicas, 1)
        centres = weights.new_zeros(replicas, 1, dims)
        self.keep(centres=centres, kinds=weights.long(), owners=weights.long(), weights=weights)
        self.loaded()

    def loaded(self) -> None:
        self._bound: tuple[Basis, Tensor] | None = None

    @property
    def features(self) -> Features:
        return Features(self.centres, self.kinds, self.owners)

    @property
    def mask(self) -> Bool[Tensor, "replica feature"]:
        return self.weights != 0

    def offer(self, centres: Float[Tensor, "replica centre dim"]) -> Features:
        """Shared features of every kind on each centre, ordered by centre."""
        replicas, count, dims = centres.shape
        per_centre = self.kernel.kinds(dims)
        kinds = torch.arange(per_centre, device=centres.device).repeat(replicas, count)
        centres = centres.repeat_interleave(per_centre, 1)
        return Features(centres, kinds, torch.full_like(kinds, SHARED))

    def basis(self, features: Features) -> Basis:
        return self.kernel.bind(features.centres, features.kinds, self.scaling)

    def assign(self, features: Features, weights: Float[Tensor, "replica feature"]) -> None:
        """Become this sum, less the features whose weight is zero."""
        unused = weights == 0
        width = max(int((~unused).sum(1).max()), 1)
        order = unused.to(torch.uint8).argsort(dim=1, stable=True)[:, :width]
        self.centres, self.kinds, self.owners = features.pick(order)
        self.weights = weights.gather(1, order)
        self.loaded()

    def replica(self, index: int) -> "KernelExpansion":
        single = KernelExpansion(self.kernel, self.scaling.replica(index), self.outputs)
        features = Features(*(part[index, None] for part in self.features))
        single.assign(features, self.weights[index, None])
        return single

    def gather(self, replicas: Sequence["KernelExpansion"]) -> None:
        """Become these sums of one replica each."""
        parts = zip(*((*single.features, single.weights) for single in replicas), strict=True)
        *features, weights = (pad_sequence([x[0] for x in part], True) for part in parts)
        self.assign(Features(*features), weights)

    def bound(self) -> tuple[Basis, Float[Tensor, "replica feature output"]]:
        """The basis, and each feature's weight in each output; kept until the sum changes."""
        if self._bound is None:
            outputs = torch.arange(self.outputs, device=self.owners.device)
            feeds = (self.owners[..., None] == SHARED) | (self.owners[..., None] == outputs)
            self._bound = self.basis(self.features), self.weights[..., None] * feeds
        return self._bound

    def forward(
        self, points: Float[Tensor, "replica point dim"]
    ) -> Float[Tensor, "replica point output"]:
        basis, weights = self.bound()
        return torch.bmm(basis(points), weights)
