"""How well a model predicts transitions that it was not fitted on."""

import torch
from jaxtyping import Float
from torch import Tensor

from torchkrl.dynamics import rollout
from torchkrl.envs import Transitions
from torchkrl.envs.base import HeldOut
from torchkrl.gp.crossvalidation import Z_95
from torchkrl.gp.subsets import spread_out
from torchkrl.models.learned import LearnedDynamics
from torchkrl.records import record
from torchkrl.spaces import wrap_axes

# More rows change no figure. A horizon counts while enough windows are that long.
MOST_ROWS, LONGEST_HORIZON, FEWEST_WINDOWS = 2000, 10, 5
BLOCKS = 20


@record("model_errors")
class ModelErrors:
    """Held-out errors, beside those of predicting no change. Row h is for h + 1 steps ahead."""

    rmse: Float[Tensor, "horizon dim"]
    baseline: Float[Tensor, "horizon dim"]
    errors: Float[Tensor, "row dim"]
    deviations: Float[Tensor, "row dim"]

    @property
    def coverage(self) -> Float[Tensor, "dim"]:
        """The share of one-step outcomes inside their 95% intervals."""
        return (self.errors.abs() <= Z_95 * self.deviations).double().mean(0)


def split_blocks(data: Transitions) -> HeldOut | None:
    """Every fifth block of time is held out, since neighbouring rows are too alike to test on."""
    total = len(data.states)
    held = torch.arange(total, device=data.states.device) * BLOCKS // total % 5 == 2
    return HeldOut(data.rows(held), data.rows(~held)) if held.any() else None


def model_errors(dynamics: LearnedDynamics, test: Transitions) -> ModelErrors:
    """On transitions between states. Further steps take the model's own mean."""
    space, total = dynamics.encoding.space, len(test.states)
    firsts = spread_out(total, MOST_ROWS, test.states.device)
    rows = (firsts + torch.arange(LONGEST_HORIZON, device=firsts.device)[:, None]) % total
    unbroken = torch.cat([test.valid[rows[:1]], test.continues[rows[:-1]]]).cumprod(0).bool()
    steps, starts = max(int((unbroken.sum(1) >= FEWEST_WINDOWS).sum()), 1), test.states[firsts]
    path = rollout(dynamics.move, lambda _, t: test.actions[rows[t]], starts, steps, space.adjust)
    # The path is kept inside the space, but a step that ends an episode may truly leave it.
    predicted = torch.stack(list(map(dynamics.move, path.states[:-1], path.actions)))
    errors, unchanged = (
        wrap_axes(guess - test.next_states[rows[:steps]], space.angles)
        for guess in (predicted, starts)
    )
    counted = unbroken[:steps, :, None]
    rmse, baseline = (
        (part.where(counted, 0).square().sum(1) / counted.sum(1)).sqrt()
        for part in (errors, unchanged)
    )
    variance = dynamics.predict(starts, path.actions[0]).variance + 2 * dynamics.sensor
    return ModelErrors(rmse, baseline, errors[0], variance.sqrt())
