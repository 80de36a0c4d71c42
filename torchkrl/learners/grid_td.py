"""The paper's baseline: TD(lambda) with eligibility traces on a fixed grid of kernels."""

from dataclasses import dataclass, field

import torch
from jaxtyping import Float
from torch import Tensor

from torchkrl.envs import Transitions
from torchkrl.errors import InputError, check_count, check_number
from torchkrl.kernels import Gaussians, KernelSet
from torchkrl.learners.descent import bellman_columns, check_kernel
from torchkrl.learners.lookahead import LookaheadLearner
from torchkrl.planners.value.support import Support
from torchkrl.spaces import as_array

# The grid grows as a power of the coordinates, and every step visits all of it.
MOST_FEATURES = 20_000


@dataclass(eq=False, repr=False, kw_only=True)
class GridTD(LookaheadLearner):
    """TD(lambda) on a grid. The weights move at every step, and the policy at every episode.

    `narrowing` scales the kernels' widths, since a full grid does best with narrower ones than a
    sparse learner. `step_size` is shared among the kernels on each centre.
    """

    name = "grid_td"
    kernel: KernelSet = field(default_factory=Gaussians)
    gamma: float = 0.85
    points_per_axis: int = 15
    narrowing: float = 0.75
    step_size: float = 0.2
    trace_decay: float = 0.9

    def check(self) -> None:
        super().check()
        check_kernel(self.kernel)
        check_count("learner.points_per_axis", self.points_per_axis, least=2)
        check_number("learner.narrowing", self.narrowing, "(0, inf)")
        check_number("learner.step_size", self.step_size, "(0, 1]")
        check_number("learner.trace_decay", self.trace_decay, "[0, 1]")

    def build(self) -> None:
        self.build_values(self.kernel, self.narrowing)
        space = self.task.observations
        kinds = self.kernel.kinds(space.size)
        if (count := kinds * self.points_per_axis**space.size) > MOST_FEATURES:
            raise InputError(
                f"This grid has {count:,} features, and the limit is {MOST_FEATURES:,}. "
                "Lower learner.points_per_axis, or use learner=kernel_td."
            )
        centres = Support.grid(space, self.points_per_axis, self.device).points
        self.grid = self.values.offer(centres.expand(self.replicas, -1, -1))
        self.rate = self.step_size / kinds / (2 if self.kernel.even else 1)
        zeros = centres.new_zeros(self.replicas, count)
        self.weights: Float[Tensor, "replica feature"] = torch.nn.Buffer(zeros)

    def warm_up(self) -> None:
        super().warm_up()
        if self.compiled:
            self._descend_compiled(self.no_transitions())

    def update(self, transitions: Transitions) -> None:
        (self._descend_compiled if self.compiled else self._descend)(transitions)
        if not self.weights.abs().max() < 1e100:
            raise InputError("grid_td diverged. Lower learner.step_size or learner.narrowing.")
        self.values.assign(self.grid, self.weights)

    def _descend(self, transitions: Transitions) -> None:
        basis, valid = self.values.basis(self.grid), transitions.valid
        steps = transitions.states, transitions.next_states, transitions.terminated
        now, differences = basis(transitions.states), bellman_columns(basis, *steps, self.gamma)
        decay = self.gamma * self.trace_decay * transitions.continues.double()
        trace = torch.zeros_like(self.weights)
        for step in range(valid.shape[1]):
            delta = transitions.rewards[:, step] - (differences[:, step] * self.weights).sum(1)
            trace += now[:, step]
            self.weights.addcmul_(trace, (delta * valid[:, step])[:, None], value=self.rate)
            trace *= decay[:, step, None]

    def _descend_compiled(self, transitions: Transitions) -> None:
        from torchkrl.kernels.numba_gaussians import Metric
        from torchkrl.learners.numba_td import Steps, trace_updates
        from torchkrl.numba_math import over_replicas

        steps = Steps.of(transitions, self.gamma, self.trace_decay)
        grid = as_array(self.grid.centres[0]), as_array(self.grid.kinds[0])
        given = Metric.of(self.values), steps, *grid, self.weights.numpy(), self.rate
        over_replicas(trace_updates, given, self.replicas)
