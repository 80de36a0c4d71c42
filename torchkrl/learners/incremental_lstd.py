"""Sparse least-squares TD that learns by acting, and replays the states of its own episodes."""

from dataclasses import dataclass

import numpy as np
import torch
from jaxtyping import Float, Int
from torch import Tensor

from torchkrl.envs import Transitions
from torchkrl.errors import check_number
from torchkrl.kernels import Scaling
from torchkrl.learners.sparse_lstd import SparseLSTD

Points = Float[Tensor, "point dim"]


def spaced(kept: Points, new: Points, scaling: Scaling, spacing: float) -> Points:
    """`kept`, and in their order those of `new` that are `spacing` away from all taken so far."""
    points = torch.cat([kept, new])
    scaled = scaling(points[None])[0]
    distances = torch.cdist(
        scaled[len(kept) :], scaled, compute_mode="donot_use_mm_for_euclid_dist"
    )
    near = (distances < spacing).cpu().numpy()
    taken = list(range(len(kept)))
    for index in np.flatnonzero(~near[:, : len(kept)].any(1)).tolist():
        if not near[index, taken[len(kept) :]].any():
            taken.append(len(kept) + index)
    return points[torch.as_tensor(taken, device=points.device)]


@dataclass(eq=False, repr=False, kw_only=True)
class IncrementalLSTD(SparseLSTD):
    """After each episode, one descent refits the value function on the states that it has kept.

    It keeps the latest `batch` states that lie `spacing` apart, in shares of each range. So the
    few states of a manoeuvre weigh as much as the many at its goal.
    """

    name = "incremental_lstd"
    offline = False

    iterations: int = 1
    candidates: int = 100
    max_features: int = 100
    lambda_ratio: float = 0.005
    spacing: float = 0.03

    def check(self) -> None:
        super().check()
        check_number("learner.spacing", self.spacing, "[0, 1]")

    def build(self) -> None:
        super().build()
        self.states = self.states.new_zeros(self.replicas, self.batch, self.states.shape[2])
        self.counts: Int[Tensor, "replica"] = torch.nn.Buffer(self.rounds.repeat(self.replicas))

    @property
    def steps_per_update(self) -> int:
        return self.model.horizon

    def update(self, transitions: Transitions) -> None:
        """Each replica keeps its own number of states, so they are fitted one after another."""
        sums = [self.values.replica(replica) for replica in range(self.replicas)]
        for replica, (values, count) in enumerate(zip(sums, self.counts.tolist(), strict=True)):
            if len(new := transitions.states[replica][transitions.valid[replica]]):
                kept = spaced(self.states[replica, :count], new, values.scaling, self.spacing)
                kept = kept[-self.batch :]
                self.states[replica, : len(kept)], self.counts[replica] = kept, len(kept)
                self._improve(values, kept[None], self.streams[replica])
        self.values.gather(sums)
        self.rounds += self.iterations
