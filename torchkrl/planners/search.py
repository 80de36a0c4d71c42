"""Finding the best action: a search over the whole range, then gradient steps within bounds."""

from collections.abc import Callable

import torch
from jaxtyping import Float
from torch import Tensor

from torchkrl.records import record
from torchkrl.spaces import Actions

Tried = Float[Tensor, "point tried action"]
Chosen = Float[Tensor, "point action"]
ActionValues = Callable[[Tried], Float[Tensor, "point tried"]]


def best_of(tried: Tried, values: Float[Tensor, "point tried"]) -> tuple[Chosen, Tensor]:
    value, index = values.max(1)
    return tried.gather(1, index[:, None, None].expand(-1, 1, tried.shape[2]))[:, 0], value


@record("action_search")
class ActionSearch:
    """The best of `options`, since action values often have several peaks, then Newton steps."""

    options: Float[Tensor, "option action"]
    low: Float[Tensor, "action"]
    high: Float[Tensor, "action"]
    spacing: Float[Tensor, "action"]
    refinements: int

    @classmethod
    def over(
        cls, actions: Actions, most: int, refinements: int, device: torch.device
    ) -> "ActionSearch":
        """About `most` options, an odd number on each axis so that the middle is one of them."""
        levels = max(2 * round((most ** (1 / actions.size) - 1) / 2) + 1, 3)
        low, high = actions.bounds(device)
        refinements = refinements if actions.choices is None else 0
        return cls(
            actions.options(levels, device), low, high, (high - low) / (levels - 1), refinements
        )

    def refine(
        self, values_of: ActionValues, best: Chosen, best_value: Tensor
    ) -> tuple[Chosen, Tensor]:
        """Newton steps on central differences, which every export format can repeat exactly."""
        centre, reach, dims = best, self.spacing / 2, len(self.low)
        for _ in range(self.refinements):
            centre = centre.clamp(self.low + reach, self.high - reach)
            offsets = torch.cat([reach.diag(), -reach.diag(), torch.zeros_like(reach[None])])
            tried = centre[:, None] + offsets
            values = values_of(tried)
            above, below, middle = values[:, :dims], values[:, dims:-1], values[:, -1:]
            bend = (2 * middle - above - below).clamp(min=1e-12)
            step = ((above - below) / (2 * bend)).clamp(-2.0, 2.0)
            centre = (centre + step * reach).clamp(self.low, self.high)
            best, best_value = _keep_better(best, best_value, tried, values)
            reach = reach / 4
        if self.refinements:
            best, best_value = _keep_better(
                best, best_value, centre[:, None], values_of(centre[:, None])
            )
        return best.clamp(self.low, self.high), best_value

    def __call__(self, values_of: ActionValues, points: int) -> tuple[Chosen, Tensor]:
        tried = self.options.expand(points, -1, -1)
        return self.refine(values_of, *best_of(tried, values_of(tried)))


def _keep_better(
    best: Chosen, value: Tensor, tried: Tried, values: Tensor
) -> tuple[Chosen, Tensor]:
    return best_of(torch.cat([best[:, None], tried], 1), torch.cat([value[:, None], values], 1))
