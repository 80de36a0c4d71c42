"""A quadratic guess at the value function, from a linear-quadratic copy of the world.

A few hundred points cannot cover four dimensions finely, and say nothing outside their box. Where
a task is to hold a state, this guess is close near that state and slopes the right way far off.
"""

import torch
from jaxtyping import Float
from torch import Tensor

from torchkrl.gp.world import Controls, Outcome, States
from torchkrl.records import record
from torchkrl.spaces import wrap_axes

# Every direction costs at least this share of the dearest, so that none drifts unchecked.
LEAST_COST = 0.01
RICCATI_STEPS = 200


@record("quadratic")
class Quadratic:
    """z' matrix z, for z = ((s - centre) / scale, 1)."""

    centre: Float[Tensor, "dim"]
    scale: Float[Tensor, "dim"]
    angles: list[int]
    matrix: Float[Tensor, "term term"]

    def lifted(self, states: States) -> Float[Tensor, "point term"]:
        offsets = wrap_axes(states - self.centre, self.angles) / self.scale
        return torch.cat([offsets, torch.ones_like(offsets[:, :1])], 1)

    def __call__(self, states: States) -> Float[Tensor, "point"]:
        lifted = self.lifted(states)
        return ((lifted @ self.matrix) * lifted).sum(1)


def _least_squares(terms: Tensor, targets: Tensor, weight: Tensor) -> Tensor:
    gram = terms.T @ (terms * weight[:, None])
    gram.diagonal().add_(1e-8 * gram.trace())
    return torch.linalg.solve(gram, terms.T @ (targets * weight[:, None]))


def linear_quadratic_values(
    frame: Quadratic,
    states: States,
    actions: Controls,
    outcomes: Outcome,
    gamma: float,
    restraints: tuple[float, ...],
) -> list[Quadratic]:
    """Optimal values of the copy fitted near `frame.centre`, with `actions` scaled to about +-1.

    The copy has no action limits. Each of `restraints` stands in for them as a cost of acting.
    """
    lifted, size = frame.lifted(states), states.shape[1]
    weight = (lifted[:, :size].square().sum(1) / -2).clamp(min=-50.0).exp()
    changes = wrap_axes(outcomes.mean - states, frame.angles) / frame.scale
    moves = _least_squares(torch.cat([lifted, actions], 1), changes, weight).T
    moves = torch.nn.functional.pad(moves, (0, 0, 0, 1))
    moves.diagonal().add_(1.0)  # Maps (z, u) to the next z.

    # An ending loses the rewards that would have followed.
    typical = weight @ outcomes.reward / weight.sum() / (1 - gamma)
    rewards = outcomes.expected_reward - gamma * (1 - outcomes.survival) * typical
    products = (lifted[:, :, None] * lifted[:, None]).flatten(1)
    fitted = _least_squares(torch.cat([products, actions.square()], 1), rewards[:, None], weight)[
        :, 0
    ]
    state_reward = fitted[: products.shape[1]].view(size + 1, size + 1).clone()
    curvatures, directions = torch.linalg.eigh(state_reward[:size, :size])
    dearest = torch.cat([curvatures, state_reward[size, :size]]).abs().max() + 1e-300
    state_reward[:size, :size] = (
        directions * curvatures.clamp(max=-LEAST_COST * dearest) @ directions.T
    )

    guides = []
    for restraint in restraints:
        action_reward = fitted[products.shape[1] :].clamp(max=0) - restraint * dearest
        reward, matrix = torch.block_diag(state_reward, action_reward.diag()), state_reward
        for _ in range(RICCATI_STEPS):
            worth = torch.addmm(reward, moves.T, matrix @ moves, alpha=gamma)
            cross = worth[size + 1 :, : size + 1]
            best = torch.linalg.solve_ex(worth[size + 1 :, size + 1 :], cross).result
            matrix = worth[: size + 1, : size + 1] - cross.T @ best
            matrix = (matrix + matrix.T) / 2
        guides.append(Quadratic(frame.centre, frame.scale, frame.angles, matrix))
    return guides
