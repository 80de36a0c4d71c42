"""Sparse TD by one descent an episode: Loth, Davy and Preux (2007), section III."""

from abc import abstractmethod
from dataclasses import dataclass, field

import torch
from jaxtyping import Float, Int
from torch import Tensor

from torchkrl.envs import Transitions
from torchkrl.errors import check_count
from torchkrl.kernels import Basis, Features, Gaussians, KernelSet
from torchkrl.learners.descent import Columns, check_descent, compile_descent, grow, offer, prune
from torchkrl.learners.lookahead import LookaheadLearner
from torchkrl.learners.returns import PerStep, temporal_differences

# Pruning keeps the values right on this many of the latest states.
REMEMBERED = 1500


@dataclass(eq=False, repr=False, kw_only=True)
class IncrementalTD(LookaheadLearner):
    """TD by one descent an episode, over the features in use and every kernel on its states."""

    kernel: KernelSet = field(default_factory=Gaussians)
    alpha: float = 0.77
    residual_ratio: float = 0.3
    lambda_ratio: float = 0.01
    candidates: int = 1000
    prune_every: int | None = None

    def check(self) -> None:
        super().check()
        check_descent(self.kernel, self.alpha, self.residual_ratio, self.lambda_ratio)
        check_count("learner.candidates", self.candidates, most=20_000)
        if self.prune_every is not None:
            check_count("learner.prune_every", self.prune_every)

    def build(self) -> None:
        self.build_values(self.kernel)
        none = self.values.centres[:, :0]
        self.visited: Float[Tensor, "replica state dim"] = torch.nn.Buffer(none.clone())
        self.updates: Int[Tensor, ""] = torch.nn.Buffer(none.sum().long())

    def warm_up(self) -> None:
        compile_descent(self.device)

    @abstractmethod
    def columns(self, basis: Basis, transitions: Transitions) -> Columns:
        """How each feature's weight moves each row."""

    @abstractmethod
    def targets(self, deltas: PerStep, transitions: Transitions) -> PerStep: ...

    def update(self, transitions: Transitions) -> None:
        values, valid, updates = self.values, transitions.valid, int(self.updates)
        now, later = (
            values(states)[..., 0] for states in (transitions.states, transitions.next_states)
        )
        deltas = temporal_differences(transitions, now, later, self.gamma)

        def columns(features: Features) -> Columns:
            matrix = self.columns(values.basis(features), transitions)
            return matrix if valid.all() else matrix.mul_(valid[..., None])

        offered, rows = offer(values, transitions.states, self.candidates, self.streams, updates)
        penalty = torch.ones_like(deltas).masked_fill(~valid, torch.inf).gather(1, rows)
        grow(
            values,
            offered,
            penalty,
            columns,
            self.targets(deltas, transitions),
            self.alpha,
            residual_ratio=self.residual_ratio,
            lambda_ratio=self.lambda_ratio,
        )
        self.updates += 1
        if self.prune_every is not None:
            self.visited = torch.cat([self.visited, transitions.states], 1)[:, -REMEMBERED:].clone()
            if self.updates % self.prune_every == 0:
                prune(values, self.visited, valid.any(1))
