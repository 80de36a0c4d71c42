"""Where episodes end, and with what reward."""

import math
from typing import Any

import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor
from torch.nn.functional import pad

from torchkrl.dynamics import Numbers, States
from torchkrl.envs import Transitions
from torchkrl.errors import InputError
from torchkrl.gp.subsets import informative_rows
from torchkrl.records import record
from torchkrl.spaces import Space, embed_angles, embedded_dims, varying, wrap_axes

# The reach of a vote, in standard deviations of the states.
VOTE_WIDTH = 0.2
# All voters are asked at every predicted step, and each terminal state needs some neighbours.
MOST_VOTERS, FEWEST_VOTERS = 1000, 10
# The classes can usually be parted exactly, so a ridge keeps the logistic regression finite.
RIDGE, NEWTON_STEPS = 1e-3, 15
# A quadric is scaled to minus this at a typical state, where its sigmoid still has a slope.
TYPICAL_LEVEL = 4.0


@record("half_spaces")
class HalfSpaces:
    """A terminal set: past any side, where sign * s[dim] > limit. Each side has its reward."""

    dims: list[int]
    signs: Float[Tensor, "side"]
    limits: Float[Tensor, "side"]
    rewards: Float[Tensor, "side"]

    @classmethod
    def of(cls, sides: list[tuple[int, float, float, float]], like: Tensor) -> "HalfSpaces":
        dims, *columns = zip(*sides, strict=True)
        return cls(list(dims), *map(like.new_tensor, columns))

    @classmethod
    def around(cls, box: Space, like: Tensor) -> list[Any]:
        """All that lies outside a finite box, with no reward."""
        ends = ((-1.0, box.low), (1.0, box.high))
        sides = [(dim, sign, sign * x, 0.0) for sign, end in ends for dim, x in enumerate(end)]
        return [cls.of(sides, like)]

    def __call__(self, mean: States, variance: States) -> tuple[Numbers, Numbers]:
        """The chance of going on, and the reward given that the episode ends."""
        position, spread = (
            torch.stack([x[:, dim] for dim in self.dims], 1) for x in (mean, variance)
        )
        margin = (self.limits - self.signs * position) / (2 * spread + 1e-30).sqrt()
        crossing = torch.erfc(margin) / 2
        ending = crossing @ self.rewards / (crossing.sum(1) + 1e-30)
        return (1 - crossing).prod(1), ending


@record("terminal_vote")
class TerminalVote:
    """A terminal set that no sides describe: a kernel vote among the nearby states seen."""

    states: States
    ended: Numbers
    rewards: Numbers
    width: Float[Tensor, "dim"]
    angles: list[int]

    def __call__(self, mean: States, variance: States) -> tuple[Numbers, Numbers]:
        offsets = wrap_axes(mean[:, None] - self.states, self.angles)
        votes = ((offsets / self.width).square().sum(-1) / -2).clamp(min=-100.0).exp()
        for_ending = votes @ self.ended
        chance = for_ending / (votes.sum(1) + math.exp(-2))
        return 1 - chance, votes @ self.rewards / (for_ending + 1e-30)


@record("quadric_set")
class QuadricSet:
    """A terminal set with a smooth edge: where (1, z) form (1, z)' > 0, for z the scaled state.

    Angles enter by their cosines and sines, so it can describe the height of a chain of links.
    """

    angles: list[int]
    mean: Float[Tensor, "input"]
    scale: Float[Tensor, "input"]
    form: Float[Tensor, "term term"]
    reward: float

    def __call__(self, mean: States, variance: States) -> tuple[Numbers, Numbers]:
        z = pad((embed_angles(mean, self.angles) - self.mean) / self.scale, (1, 0), value=1.0)
        level = ((z @ self.form) * z).sum(1)
        return (level <= 0).double(), torch.full_like(level, self.reward)


def fit_quadric_sets(data: Transitions, space: Space, gamma: float) -> list[Any]:
    """By logistic regression: one for the ends that pay more than staying, and one for the rest."""
    if data.terminated.all():
        return []
    points = embed_angles(data.next_states, space.angles)
    mean, scale = points.mean(0), points.std(0, correction=0).where(varying(points), 1.0)
    z = pad((points - mean) / scale, (1, 0), value=1.0)
    rows, columns = torch.triu_indices(z.shape[1], z.shape[1], device=z.device)
    terms, sets = z[:, rows] * z[:, columns], []
    pays = data.rewards > data.rewards[~data.terminated].max() / (1 - gamma)
    for ended in (data.terminated & pays, data.terminated & ~pays):
        if not ended.any():
            continue
        # Both classes weigh the same, however rare the terminal states are.
        weight, slopes = torch.where(ended, 1 / ended.sum(), 1 / (~ended).sum()), 0 * terms[0]
        for _ in range(NEWTON_STEPS):
            chance = (terms @ slopes).sigmoid()
            hessian = terms.T @ (terms * (weight * chance * (1 - chance))[:, None])
            hessian.diagonal().add_(RIDGE)
            gradient = terms.T @ (weight * (chance - ended.double())) + RIDGE * slopes
            slopes = slopes - torch.linalg.solve(hessian, gradient)
        typical = (terms @ slopes)[~ended].median().abs().clamp(min=1.0)
        form = z.new_zeros(z.shape[1], z.shape[1]).index_put((rows, columns), slopes)
        form = (form + form.T) / 2 * TYPICAL_LEVEL / typical
        reward = float(data.rewards[ended].mean())
        sets.append(QuadricSet(list(space.angles), mean, scale, form, reward))
    return sets


def as_quadric_sets(sides: HalfSpaces, states: States, space: Space) -> list[QuadricSet]:
    """A set for each side, with the slope that a fitted one would have among these states."""
    points = embed_angles(states, space.angles)
    mean, scale = points.mean(0), points.std(0, correction=0).where(varying(points), 1.0)
    columns = (part.tolist() for part in (sides.signs, sides.limits, sides.rewards))
    sets = []
    for dim, sign, limit, reward in zip(sides.dims, *columns, strict=True):
        if limit >= (math.pi if dim in space.angles else math.inf):
            continue  # No state lies beyond it.
        if dim in space.angles:
            raise InputError(
                f"A trajectory cannot be planned with a terminal side on the angle "
                f"{space.names[dim]!r}. Give a QuadricSet of its cosine and sine."
            )
        column = embedded_dims(space.size, space.angles).index(dim)
        form = mean.new_zeros(1 + len(mean), 1 + len(mean))
        form[0, 0] = (sign * mean[column] - limit) / scale[column]
        form[0, 1 + column] = form[1 + column, 0] = sign / 2
        form *= TYPICAL_LEVEL / form[0, 0].abs().clamp(min=1.0)
        sets.append(QuadricSet(list(space.angles), mean, scale, form, reward))
    return sets


def fit_terminal_sets(
    states: States, ended: Bool[Tensor, "point"], rewards: Numbers, space: Space
) -> list[HalfSpaces | TerminalVote]:
    """Add the side that best parts terminal from safe states, until none helps."""
    deviation = states.std(0, correction=0).clamp(min=1e-12)
    sides = []
    while ended.any():
        cuts = [
            (*_best_cut(sign * states[:, dim], ended, deviation[dim]), dim, sign)
            for dim in range(space.size)
            for sign in (-1.0, 1.0)
        ]
        gain, _, limit, dim, sign = max(cuts)
        if gain < 1:
            break
        beyond = sign * states[:, dim] > limit
        sides.append((dim, sign, limit, float(rewards[beyond & ended].mean())))
        states, ended, rewards = states[~beyond], ended[~beyond], rewards[~beyond]
    found: list[HalfSpaces | TerminalVote] = [HalfSpaces.of(sides, states)] if sides else []
    if ended.any():
        kept = _about_endings(embed_angles(states, space.angles), ended)
        votes = ended[kept].double()
        width = VOTE_WIDTH * deviation
        found.append(
            TerminalVote(states[kept], votes, votes * rewards[kept], width, list(space.angles))
        )
    return found


def _about_endings(points: Tensor, ended: Bool[Tensor, "point"]) -> Int[Tensor, "index"]:
    """Terminal states from every region, and their neighbours. Far from them no vote is needed."""
    points = (points - points.mean(0)) / points.std(0, correction=0).clamp(min=1e-300)
    centres = points[ended][informative_rows(points[ended], MOST_VOTERS // FEWEST_VOTERS)]
    distances = torch.cdist(centres, points)
    # By rank, so that a rare ending gets as many neighbours as a common one.
    ranks = distances.argsort(1).argsort(1).amin(0)
    return ranks.argsort(stable=True)[:MOST_VOTERS].sort().values


def _best_cut(position: Numbers, ended: Tensor, deviation: Tensor) -> tuple[int, float, float]:
    """Terminal less safe states beyond the best limit, the gap that it lies in, and the limit."""
    position, order = position.sort(descending=True, stable=True)
    gaps = position[:-1] - position[1:]
    if not len(gaps):
        return 0, 0.0, 0.0
    gains = (2 * ended[order].long() - 1).cumsum(0)[:-1] * (gaps > 0)
    best = int(gains.argmax())
    return int(gains[best]), float(gaps[best] / deviation), float(position[best] - gaps[best] / 2)
