"""How well a world predicts transitions that it was not fitted on."""

import torch
from jaxtyping import Float
from torch import Tensor

from torchkrl.envs import Transitions
from torchkrl.envs.base import HeldOut
from torchkrl.gp.crossvalidation import Z_95
from torchkrl.gp.subsets import spread_out
from torchkrl.gp.world import World
from torchkrl.records import record
from torchkrl.spaces import wrap_axes

MOST_ROWS, LONGEST_HORIZON, FEWEST_WINDOWS = 2000, 10, 5
BLOCKS = 20


@record("model_errors")
class ModelErrors:
    """Row h of an RMSE is for h + 1 steps ahead. The baseline predicts no change."""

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


def model_errors(world: World, held_out: Transitions) -> ModelErrors:
    """Further steps feed the model its own mean, and the logged actions."""
    space, to_states = world.coordinates.space, world.coordinates.states
    continues = held_out.continues
    rows = spread_out(len(continues), MOST_ROWS, continues.device)
    first = states = to_states(held_out.states[rows])
    rmse, baseline = [], []
    one_step: list[Tensor] = []
    for _ in range(LONGEST_HORIZON):
        truth = to_states(held_out.next_states[rows])
        mean, variance = world.next_state(states, held_out.actions[rows])
        errors, unchanged = (wrap_axes(guess - truth, space.angles) for guess in (mean, first))
        one_step = one_step or [errors, variance.sqrt()]
        rmse.append(errors.square().mean(0).sqrt())
        baseline.append(unchanged.square().mean(0).sqrt())
        going = continues[rows]
        rows, first, states = rows[going] + 1, first[going], space.clamped(mean)[going]
        if len(rows) < FEWEST_WINDOWS:
            break
    return ModelErrors(torch.stack(rmse), torch.stack(baseline), *one_step)
