"""Equi-gradient kernel TD(lambda): Loth, Davy and Preux (2007), algorithm 2."""

from dataclasses import dataclass

from torchkrl.envs import Transitions
from torchkrl.errors import check_number
from torchkrl.kernels import Basis
from torchkrl.learners.descent import Columns
from torchkrl.learners.incremental import IncrementalTD
from torchkrl.learners.returns import PerStep, discounted_sums


@dataclass(eq=False, repr=False, kw_only=True)
class KernelTD(IncrementalTD):
    """Kernel TD(lambda): k(s_t) fits y_t = delta_t + gamma lambda y_{t+1}, the return's error."""

    name = "kernel_td"
    gamma: float = 0.85
    trace_decay: float = 0.9

    def check(self) -> None:
        super().check()
        check_number("learner.trace_decay", self.trace_decay, "[0, 1]")

    def columns(self, basis: Basis, transitions: Transitions) -> Columns:
        return basis(transitions.states)

    def targets(self, deltas: PerStep, transitions: Transitions) -> PerStep:
        decay = self.gamma * self.trace_decay * transitions.continues.double()
        return discounted_sums(deltas, decay)
