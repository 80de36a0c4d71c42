"""PI loops tuned on the model, as the yardstick of a tracking controller."""

from typing import NamedTuple

import torch
from jaxtyping import Float
from torch import Tensor

from torchkrl.dynamics import Controls, States
from torchkrl.effort import effort
from torchkrl.models.memory.free_run import STEP_SHARE, step_responses
from torchkrl.spaces import wrap_axes
from torchkrl.tuning.design import merits, perturbed
from torchkrl.tuning.trials import Control, Start, Trials

# Each round tries gains and integral times within these factors of the best.
FIRST_FACTOR, LATER_FACTOR = 60.0, 2.5


class Loops(NamedTuple):
    """For each pair, action = gain * (error + sum of errors / integral_steps)."""

    outputs: list[int]
    actions: list[int]
    gains: Float[Tensor, "*control loop"]
    integral_steps: Float[Tensor, "*control loop"]

    def control(self, trials: Trials) -> Start:
        """The integral stops while the actuator cannot follow."""
        tracker, outputs = trials.tracker, trials.tracker.objective.reward.outputs
        (low, high), own = tracker.bounds, list(map(outputs.index, self.outputs))
        angles = [i for i, dim in enumerate(outputs) if dim in tracker.objective.reward.angles]

        def start(last: Controls) -> Control:
            each = (part.view(-1, len(self.outputs)) for part in self[2:])
            gains, steps = (part.repeat_interleave(len(last) // len(part), 0) for part in each)
            integral = last[:, self.actions]

            def act(seen: States, wanted: Tensor) -> Controls:
                nonlocal integral, last
                errors = wrap_axes(wanted - seen[:, outputs], angles)[:, own]
                asked, more = last.clone(), gains * errors / steps
                asked[:, self.actions] = gains * errors + integral + more
                last = asked.clamp(last - tracker.max_move, last + tracker.max_move).clamp(
                    low, high
                )
                integral = integral + more * ((asked - last)[:, self.actions] * more <= 0)
                return tracker.model.encoding.nearest_action(last)

            return act

        return start


def tuned_pi(trials: Trials) -> Loops:
    """Each output gets the action that moves it most, and the gains that score best."""
    from scipy.optimize import linear_sum_assignment  # It is slow to import.

    tracker, device = trials.tracker, trials.goal.device
    (low, high), outputs = tracker.bounds, tracker.objective.reward.outputs
    finals = step_responses(tracker.model, trials.starts[0], tracker.horizon)[0, :, -1, outputs].T
    strength = (finals.abs() / tracker.objective.reward.spread[outputs, None] + 1e-12).log()
    rows, actions = (each.tolist() for each in linear_sum_assignment(-strength.cpu().numpy()))
    gains = (STEP_SHARE * (high - low) / finals)[rows, actions].nan_to_num(0, 0, 0)
    best = torch.stack([gains, torch.full_like(gains, tracker.horizon / 2)])
    loops, plants = Loops([outputs[row] for row in rows], actions, *best), perturbed(tracker.model)
    powers = torch.linspace(-1, 1, effort().pi_levels, dtype=torch.float64, device=device)
    powers, own = torch.cartesian_prod(powers, powers), torch.ones_like(gains).diag()
    for factor, which in [(FIRST_FACTOR, own.sum(0)), *((LATER_FACTOR, row) for row in own)]:
        tried = best[:, None] * factor ** (powers.T[..., None] * which)
        control = loops._replace(gains=tried[0], integral_steps=tried[1]).control(trials)
        best = tried[:, merits(trials, trials.run(control, len(powers), plants)).argmin()]
    return loops._replace(gains=best[0], integral_steps=best[1])
