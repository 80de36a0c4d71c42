"""Sparse TD by one descent an episode: Loth, Davy and Preux (2007), section III."""

from abc import abstractmethod
from dataclasses import dataclass, field
from typing import ClassVar

import torch
from jaxtyping import Float, Int
from torch import Tensor

from torchkrl.envs import Transitions
from torchkrl.envs.base import Flags
from torchkrl.errors import InputError, check_count, check_flag
from torchkrl.kernels import Basis, Features, Gaussians, KernelExpansion, KernelSet
from torchkrl.learners.descent import (
    Columns,
    check_descent,
    choose_offers,
    compile_descent,
    grow,
    offer,
    prune,
)
from torchkrl.learners.lookahead import LookaheadLearner
from torchkrl.learners.returns import PerStep, temporal_differences
from torchkrl.spaces import tensor

# Pruning keeps the values right on this many of the latest states.
REMEMBERED = 1500


@dataclass(eq=False, repr=False, kw_only=True)
class IncrementalTD(LookaheadLearner):
    """TD by one descent an episode, over the features in use and every kernel on its states.

    With `unit_norm`, each kernel is penalised as if it were scaled to norm 1 over the whole space.
    """

    residual: ClassVar[bool] = False  # Whether `columns` are k(s) - gamma k(s'), or else k(s).

    kernel: KernelSet = field(default_factory=Gaussians)
    alpha: float = 0.77
    residual_ratio: float = 0.3
    lambda_ratio: float = 0.01
    candidates: int = 1000
    prune_every: int | None = None
    unit_norm: bool = False

    def check(self) -> None:
        super().check()
        check_descent(self.kernel, self.alpha, self.residual_ratio, self.lambda_ratio)
        check_count("learner.candidates", self.candidates, most=20_000)
        if self.prune_every is not None:
            check_count("learner.prune_every", self.prune_every)
        check_flag("learner.unit_norm", self.unit_norm)
        if self.unit_norm and not isinstance(self.kernel, Gaussians):
            raise InputError("learner.unit_norm knows the norms of Gaussian kernels alone.")

    def build(self) -> None:
        self.build_values(self.kernel)
        dims = self.task.observations.size
        norms = [1.0] * self.kernel.kinds(dims)
        if self.unit_norm and isinstance(self.kernel, Gaussians):
            norms = self.kernel.norms(dims)
        self._penalties = tensor(norms, self.device)  # Of a new feature of each kind.
        none = self.values.centres[:, :0]
        self.visited: Float[Tensor, "replica state dim"] = torch.nn.Buffer(none.clone())
        self.updates: Int[Tensor, ""] = torch.nn.Buffer(none.sum().long())

    def warm_up(self) -> None:
        compile_descent(self.device)
        super().warm_up()
        if self.compiled:
            self._grow_compiled(self.values.replica(0), self.no_transitions())

    @abstractmethod
    def columns(self, basis: Basis, transitions: Transitions) -> Columns:
        """How each feature's weight moves each row."""

    @abstractmethod
    def targets(self, deltas: PerStep, transitions: Transitions) -> PerStep: ...

    def update(self, transitions: Transitions) -> None:
        if not self.compiled:
            self._grow(transitions)
        elif (left := self._grow_compiled(self.values, transitions)).any():
            # The reference tries again in other units, and explains numbers that are not finite.
            self._grow(transitions._replace(valid=transitions.valid & left[:, None]))
        self.updates += 1
        if self.prune_every is not None:
            self.visited = torch.cat([self.visited, transitions.states], 1)[:, -REMEMBERED:].clone()
            if self.updates % self.prune_every == 0:
                prune(self.values, self.visited, transitions.valid.any(1))

    def _grow_compiled(self, values: KernelExpansion, transitions: Transitions) -> Flags:
        from torchkrl.learners import numba_sparse, numba_td  # Importing Numba is slow.

        _, rows, dims = transitions.states.shape
        total = rows * self.kernel.kinds(dims)
        offers = choose_offers(total, self.candidates, self.streams, int(self.updates))
        steps = numba_td.Steps.of(transitions, self.gamma, getattr(self, "trace_decay", 0.0))
        ratios = float(self.residual_ratio), float(self.lambda_ratio)
        rule = numba_sparse.Rule(self._penalties.numpy(), float(self.alpha), *ratios, self.residual)
        return numba_sparse.grow(values, steps, offers, rule)

    def _grow(self, transitions: Transitions) -> None:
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
            penalty * self._penalties[offered.kinds],
            columns,
            self.targets(deltas, transitions),
            self.alpha * self._penalties[values.kinds],
            residual_ratio=self.residual_ratio,
            lambda_ratio=self.lambda_ratio,
        )
