"""Equi-gradient kernel TD(lambda): Loth, Davy and Preux (2007), algorithm 2."""

from dataclasses import dataclass, field

import torch

from torchkrl.envs import Transitions
from torchkrl.errors import check_number
from torchkrl.kernels import Features, Gaussians, KernelSet
from torchkrl.learners.descent import Columns, check_descent, compile_descent, grow
from torchkrl.learners.lookahead import LookaheadLearner
from torchkrl.learners.returns import discounted_sums, temporal_differences


@dataclass(eq=False, repr=False, kw_only=True)
class KernelTD(LookaheadLearner):
    """After each episode, one descent fits the lambda-return's error with a few features."""

    name = "kernel_td"
    kernel: KernelSet = field(default_factory=Gaussians)
    trace_decay: float = 0.9
    alpha: float = 0.77
    residual_ratio: float = 0.3
    lambda_ratio: float = 0.01

    def check(self) -> None:
        super().check()
        check_descent(self.kernel, self.alpha, self.residual_ratio, self.lambda_ratio)
        check_number("learner.trace_decay", self.trace_decay, "[0, 1]")

    def build(self) -> None:
        self.build_values(self.kernel)

    def warm_up(self) -> None:
        compile_descent(self.device)

    def update(self, transitions: Transitions) -> None:
        values, states, valid = self.values, transitions.states, transitions.valid
        deltas = temporal_differences(
            transitions, values(states)[..., 0], values(transitions.next_states)[..., 0], self.gamma
        )
        decay = self.gamma * self.trace_decay * transitions.continues.double()

        def columns(features: Features) -> Columns:
            return values.basis(features)(states).mul_(valid[..., None])

        offered = values.offer(states)
        kinds = self.kernel.kinds(states.shape[-1])
        penalty = torch.ones_like(deltas).masked_fill(~valid, torch.inf).repeat_interleave(kinds, 1)
        grow(
            values,
            offered,
            penalty,
            columns,
            discounted_sums(deltas, decay),
            self.alpha,
            residual_ratio=self.residual_ratio,
            lambda_ratio=self.lambda_ratio,
        )
