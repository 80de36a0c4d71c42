"""Kernel residual-gradient TD: Loth, Davy and Preux (2007), section III.C."""

from dataclasses import dataclass

from torchkrl.envs import Transitions
from torchkrl.kernels import Basis
from torchkrl.learners.descent import Columns, bellman_columns
from torchkrl.learners.incremental import IncrementalTD
from torchkrl.learners.returns import PerStep


@dataclass(eq=False, repr=False, kw_only=True)
class ResidualTD(IncrementalTD):
    """Residual-gradient TD: k(s_t) - gamma k(s_{t+1}) fits delta_t, so noise biases it."""

    name = "residual_td"
    residual = True
    residual_ratio: float = 0.5

    def columns(self, basis: Basis, transitions: Transitions) -> Columns:
        steps = transitions.states, transitions.next_states, transitions.terminated
        return bellman_columns(basis, *steps, self.gamma)

    def targets(self, deltas: PerStep, transitions: Transitions) -> PerStep:
        return deltas
