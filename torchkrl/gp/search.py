"""Finding the best action: a search over the whole range, then gradient steps within bounds."""

from collections.abc import Callable

import torch
from jaxtyping import Float
from torch import Tensor

from torchkrl.records import record
from torchkrl.spaces import Actions

Tried = Float[Tensor, "point tried action"]
Chosen = Float[Tensor, "point action"]
Worth = Callable[[Tried], Float[Tensor, "point tried"]]


def best_of(tried: Tried, worths: Float[Tensor, "point tried"]) -> tuple[Chosen, Tensor]:
    worth, index = worths.max(1)
    return tried.gather(1, index[:, None, None].expand(-1, 1, tried.shape[2]))[:, 0], worth


@record("action_search")
class Search:
    """Local search alone is not enough: the worth of an action often has several peaks."""

    options: Float[Tensor, "option action"]
    low: Float[Tensor, "action"]
    high: Float[Tensor, "action"]
    spacing: Float[Tensor, "action"]
    refinements: int

    @classmethod
    def over(cls, actions: Actions, most: int, refinements: int, device: torch.device) -> "Search":
        """About `most` options, an odd number on each axis so that the middle is one of them."""
        levels = max(2 * round((most ** (1 / actions.size) - 1) / 2) + 1, 3)
        low, high = actions.bounds(device)
        refinements = refinements if actions.choices is None else 0
        return cls(
            actions.options(levels, device), low, high, (high - low) / (levels - 1), refinements
        )

    def refine(self, worth: Worth, best: Chosen, best_worth: Tensor) -> tuple[Chosen, Tensor]:
        """Newton steps on central differences, which every export format can repeat exactly."""
        centre, reach, dims = best, self.spacing / 2, len(self.low)
        for _ in range(self.refinements):
            centre = centre.clamp(self.low + reach, self.high - reach)
            offsets = torch.cat([reach.diag(), -reach.diag(), torch.zeros_like(reach[None])])
            tried = centre[:, None] + offsets
            worths = worth(tried)
            above, below, middle = worths[:, :dims], worths[:, dims:-1], worths[:, -1:]
            bend = (2 * middle - above - below).clamp(min=1e-12)
            step = ((above - below) / (2 * bend)).clamp(-2.0, 2.0)
            centre = (centre + step * reach).clamp(self.low, self.high)
            best, best_worth = _keep_better(best, best_worth, tried, worths)
            reach = reach / 4
        if self.refinements:
            best, best_worth = _keep_better(
                best, best_worth, centre[:, None], worth(centre[:, None])
            )
        return best.clamp(self.low, self.high), best_worth

    def __call__(self, worth: Worth, points: int) -> tuple[Chosen, Tensor]:
        tried = self.options.expand(points, -1, -1)
        return self.refine(worth, *best_of(tried, worth(tried)))


def _keep_better(
    best: Chosen, worth: Tensor, tried: Tried, worths: Tensor
) -> tuple[Chosen, Tensor]:
    return best_of(torch.cat([best[:, None], tried], 1), torch.cat([worth[:, None], worths], 1))
