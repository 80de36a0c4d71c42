"""What the two back ends of iterative LQR are given, and what they hand back."""

from functools import cached_property
from typing import NamedTuple

import torch
from jaxtyping import Float
from torch import Tensor

from torchkrl.dynamics import Controls, Dynamics, States
from torchkrl.models.learned import LearnedDynamics
from torchkrl.planners.trajectory.cost import Cost
from torchkrl.records import record
from torchkrl.spaces import wrap_axes

# The last step stands for this many, so that no plan ends in a fall.
TAIL = 5.0
# The cost's curvature is half of an iteration's work, and only shapes the step. So each serves for
# this many steps.
CURVATURE_STEPS = 3
# Step lengths of the line search.
STEP_LENGTHS = (1.0, 0.4, 0.15, 0.05)
# Levenberg's damping, in units of cost for a squared half range of action: at first, and the
# factors after a full step and after none.
DAMPING, EASING, STIFFENING = 0.01, 0.3, 10.0
# An iteration that promises less than this share of a unit of cost ends the search.
CONVERGED = 1e-4
# The cost of a plan that leaves the numbers.
HOPELESS = 1e300

Load = Float[Tensor, "point dim"] | float


class Conditions(NamedTuple):
    """What differs between decisions: the cost's walls after the first, and a load in each step."""

    bounds: Float[Tensor, "point side=2 step wall dim"]
    load: Float[Tensor, "point dim"]

    def rows(self, which: Tensor) -> "Conditions":
        return Conditions(*(part[which] for part in self))

    def repeated(self, times: int) -> "Conditions":
        return Conditions(*(part.repeat_interleave(times, 0) for part in self))


class Plan(NamedTuple):
    """A feedback law for each step: action = actions + gains (state - states)."""

    states: Float[Tensor, "point step dim"]
    actions: Float[Tensor, "point step action"]
    gains: Float[Tensor, "point step action dim"]


@record("trajectory_problem")
class Problem:
    """Minimise the discounted cost of `horizon` steps, each holding an action `repeat` times.

    `spread` is the typical size of each state coordinate.
    """

    dynamics: Dynamics
    cost: Cost
    gamma: float
    horizon: int
    repeat: int
    spread: Float[Tensor, "dim"]

    @cached_property
    def bounds(self) -> tuple[Float[Tensor, "action"], Float[Tensor, "action"]]:
        """Of the relaxed actions."""
        encoding = self.cost.encoding
        options = encoding.of_actions(encoding.actions.options(2, self.spread.device))
        return options.amin(0), options.amax(0)

    @cached_property
    def sizes(self) -> Float[Tensor, "dim_and_action"]:
        low, high = self.bounds
        return torch.cat([self.spread, ((high - low) / 2).clamp(min=1e-12)])

    @cached_property
    def proximal(self) -> Float[Tensor, "dim_and_action"]:
        """What the damping multiplies. On the state, it makes gains that hold an unstable plant."""
        return self.cost.unit / self.sizes.square()

    def usual_conditions(self, points: int) -> Conditions:
        """The cost's own walls at every step, and no load."""
        bounds = self.cost.walls[:, None, 1:].expand(points, -1, self.horizon, -1, -1)
        return Conditions(bounds, self.spread.new_zeros(points, len(self.spread)))

    def weights(self, steps: int) -> Float[Tensor, "step"]:
        weights = self.gamma ** torch.arange(steps, device=self.spread.device).double()
        weights[-1] *= TAIL
        return weights

    def _change(self, states: States, relaxed: Controls, load: Load) -> States:
        moved = self.dynamics.move(states, relaxed)
        return wrap_axes(moved - states, self.cost.encoding.space.angles) + load

    @property
    def strides(self) -> tuple[int, int]:
        """The strides in a step, and the repeats in each. A memory must shift at every repeat."""
        remembers = isinstance(self.dynamics, LearnedDynamics) and self.dynamics.needs_filter
        return (self.repeat, 1) if remembers else (1, self.repeat)

    def _midpoint(self, states: States, relaxed: Controls, load: Load) -> States:
        """Halfway through a stride. The change there stands for all its repeats."""
        if (repeat := self.strides[1]) == 1:
            return states
        return states + (repeat - 1) / 2 * self._change(states, relaxed, load)

    def _stride(self, states: States, relaxed: Controls, load: Load) -> States:
        change = self._change(self._midpoint(states, relaxed, load), relaxed, load)
        return self.cost.encoding.space.clamped(states + self.strides[1] * change)

    def move(self, states: States, relaxed: Controls, load: Load = 0.0) -> States:
        for _ in range(self.strides[0]):
            states = self._stride(states, relaxed, load)
        return states

    def linearise(
        self, states: States, relaxed: Controls, load: Load = 0.0
    ) -> Float[Tensor, "point dim both"]:
        """[A B] of `move`, with the derivatives at a midpoint standing for its whole stride."""
        dims, (strides, repeat), sizes = states.shape[1], self.strides, self.sizes
        total = identity = torch.eye(dims, len(sizes), dtype=sizes.dtype, device=sizes.device)
        low, high = self.cost.encoding.space.bounds(sizes.device)
        for _ in range(strides):
            change = (
                self.dynamics.linearise(self._midpoint(states, relaxed, load), relaxed) - identity
            )
            moves = repeat * change + repeat * (repeat - 1) / 2 * change[..., :dims] @ change
            states = self._stride(states, relaxed, load)
            total = total + moves[..., :dims] @ (total - identity) + moves
            total = total * ((low < states) & (states < high))[..., None]
        return total
