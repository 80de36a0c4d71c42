"""The back end for any device: all descents advance in lockstep, one event a step.

No step reads a value back to the host. docs/egd.md derives the events.
"""

import torch
from jaxtyping import Float
from torch import Tensor

from torchkrl.lasso.problem import PARALLEL, ROUNDING, SOLVED, Problems, Solutions, Status
from torchkrl.lasso.torch_factor import ActiveSets, Rows, Slots

STEPS_PER_CHECK = 12
RUNNING = -1

Columns = Float[Tensor, "problem column"]
Scalars = Float[Tensor, "problem 1"]


def solve(problems: Problems, knots: int) -> Solutions:
    """Solve every problem, and record up to `knots` knots of each path."""
    descents = Descents(problems, knots)
    largest = 0
    while descents.lam.numel():
        descents.sets.reserve(min(largest + STEPS_PER_CHECK, descents.rank))
        for _ in range(STEPS_PER_CHECK):
            descents.advance()
        running, largest = torch.stack([descents.running.sum(), descents.size.max()]).tolist()
        if not running:
            break
    return Solutions(*(part.unflatten(0, problems.targets.shape[:2]) for part in descents.answer()))


class Descents:
    """The state of every descent, with groups and targets flattened into `problem`."""

    def __init__(self, problems: Problems, knots: int) -> None:
        self.problems = problems
        self.rank = min(problems.features.shape[1:])
        self.targets, self.penalty, self.base, mask = (
            part.flatten(0, 1)
            for part in (problems.targets, problems.penalty, problems.base_weights, problems.mask)
        )
        count, columns = self.penalty.shape
        device = self.targets.device
        self.group = torch.arange(count, device=device) // max(problems.targets.shape[1], 1)
        self.residual = self.targets.clone()
        # Correlations and slopes are kept in units of the penalty, so that both compare with lam.
        self.correlation = self._correlate(self.targets)
        energy = self.targets.square().sum(1, keepdim=True)
        self.finite = (self.correlation.square().sum(1, keepdim=True) + energy).isfinite()
        self.allowed = mask.clone()  # Neither masked nor frozen.
        self.inactive = mask.clone()
        self.candidate = mask.clone()  # Inactive, and not waiting for a feature to leave.
        self.lam_0 = self._largest(self.correlation)
        self.floor = problems.lambda_min.reshape(-1, 1).maximum(problems.lambda_ratio * self.lam_0)
        self.goal = problems.residual_ratio**2 * energy
        self.lam = self.lam_0.maximum(self.floor)

        self.sets = ActiveSets(self.targets)
        self.weights = self.targets.new_zeros(count, columns)
        self.size = torch.zeros_like(self.lam, dtype=torch.int64)
        self.steps, self.event = self.size.clone(), self.size.clone()
        self.left_pull = torch.zeros_like(self.lam)  # Nonzero if `event` has just left.
        self.status = torch.where(self.finite & (self.lam > self.floor), RUNNING, self.size)
        self._stop(self.steps >= problems.max_steps, Status.MAX_STEPS)
        self.path_lam = self.lam.repeat(1, knots)
        self.path_weights = self.targets.new_zeros(count, knots, columns)

    @property
    def running(self) -> Tensor:
        return self.status == RUNNING

    def _stop(self, where: Tensor, status: Status) -> None:
        self.status = self.status.masked_fill(where & self.running, status)

    def _correlate(self, vector: Rows) -> Columns:
        grouped = vector.reshape(self.problems.targets.shape)
        return torch.bmm(grouped, self.problems.features).flatten(0, 1).div_(self.penalty)

    def _largest(self, correlation: Columns) -> Scalars:
        return correlation.abs().mul_(self.allowed).amax(1, keepdim=True)

    def _first_entry(self, slope: Columns) -> tuple[Scalars, Tensor, Scalars]:
        """The time, index and sign of the next candidate whose correlation meets lam."""
        # Only the sign that the correlation would have at lam = 0 can be met on the way there.
        sign = torch.addcmul(self.correlation, self.lam, slope, value=-1).sign_()
        slack = torch.addcmul(self.lam, sign, self.correlation, value=-1)
        slack.mul_(slack > ROUNDING * self.lam)
        closing = (sign * slope).neg_().add_(1)
        enters = (closing > PARALLEL).logical_and_(self.candidate)
        # Only rounding could bring a feature straight back.
        returning = sign.gather(1, self.event) * self.left_pull > 0
        enters.scatter_(1, self.event, enters.gather(1, self.event) & ~returning)
        time, index = torch.where(enters, slack.div_(closing), torch.inf).min(1, keepdim=True)
        return time, index, sign.gather(1, index)

    def _first_exit(self, velocity: Slots) -> tuple[Scalars, Tensor]:
        """The time and index of the next active feature to leave or freeze."""
        index = self.sets.index
        weights, base = self.weights.gather(1, index), self.base.gather(1, index)
        leaving = velocity * self.sets.pull < 0
        times = (torch.where(leaving, weights, weights + base) / -velocity).clamp_(min=0)
        times = torch.where(leaving | (velocity * base < 0), times, torch.inf)
        time = times.amin(1, keepdim=True)
        last = self.weights.shape[1] - 1
        return time, torch.where(times == time, index, last).amin(1, keepdim=True)

    def _residual_time(self, direction: Rows) -> Scalars:
        """The least t with |residual - t direction|^2 = goal."""
        excess = self.residual.square().sum(1, keepdim=True) - self.goal
        along = (self.residual * direction).sum(1, keepdim=True)
        discriminant = along.square() - direction.square().sum(1, keepdim=True) * excess
        time = torch.where(discriminant > 0, excess / (along + discriminant.sqrt()), torch.inf)
        return time.masked_fill_(excess <= 0, 0.0)

    def advance(self) -> None:
        """Move each running descent to its next event, and apply that."""
        velocity, direction = self.sets.direction()
        slope = self._correlate(direction)
        entry_time, entry, sign = self._first_entry(slope)
        entry_time.masked_fill_(self.size == self.rank, torch.inf)
        exit_time, exit_index = self._first_exit(velocity)
        # Of tied events the lowest index goes first, which keeps zero-length steps from cycling.
        exits = (exit_time < entry_time) | ((exit_time == entry_time) & (exit_index < entry))
        time = torch.where(exits, exit_time, entry_time)
        to_stop = to_floor = self.lam - self.floor
        if self.problems.residual_ratio:
            to_stop = to_floor.minimum(self._residual_time(direction))

        running = self.running
        goes_on = running & (time < to_stop - ROUNDING * self.lam_0)
        stops, exits, offered = running & ~goes_on, goes_on & exits, goes_on & ~exits
        column = self.problems.features[self.group, :, entry[:, 0]]
        coefficients, distance, independent = self.sets.project(column)
        moves = running & (independent | ~offered)
        step = torch.where(moves, torch.where(stops, to_stop, time), 0.0)

        self.weights.scatter_add_(1, self.sets.index, step * velocity)
        self.residual.addcmul_(step, direction, value=-1)
        self.correlation.addcmul_(step, slope, value=-1)
        at_floor = stops & (to_stop == to_floor)
        self.lam = torch.where(at_floor, self.floor, self.lam - step)
        self.steps += moves & ((self.size > 0) | (step > ROUNDING * self.lam_0))
        self._stop(at_floor, Status.LAMBDA_MIN)
        self._stop(stops, Status.RESIDUAL_RATIO)
        self._stop(moves & offered & (self.size == self.problems.max_active), Status.MAX_ACTIVE)

        enters = offered & independent & self.running
        self._exit(exits, exit_index, velocity, moves)
        self.sets.add(
            enters, entry, sign * self.penalty.gather(1, entry), column, coefficients, distance
        )
        self.inactive.scatter_(1, entry, self.inactive.gather(1, entry) & ~enters)
        self.candidate.scatter_(1, entry, self.candidate.gather(1, entry) & ~offered)
        self.size += enters.long() - exits.long()
        self._stop(self.steps >= self.problems.max_steps, Status.MAX_STEPS)
        if self.path_lam.shape[1]:
            self.path_lam.scatter_(1, self.steps, self.lam)
            knot = self.steps[..., None].expand(-1, -1, self.weights.shape[1])
            self.path_weights.scatter_(1, knot, self.weights[:, None])

    def _exit(self, exits: Tensor, index: Tensor, velocity: Slots, moves: Tensor) -> None:
        pull = self.sets.pull
        slot = exits & (self.sets.index == index) & (pull != 0)
        left_pull = (pull * (slot & (velocity * pull < 0))).sum(1, keepdim=True)
        leaves = left_pull != 0
        freezes = exits & ~leaves
        weight = torch.where(freezes, -self.base.gather(1, index), self.weights.gather(1, index))
        self.weights.scatter_(1, index, weight.masked_fill_(leaves, 0.0))
        self.allowed.scatter_(1, index, self.allowed.gather(1, index) & ~freezes)
        self.inactive.scatter_(1, index, self.inactive.gather(1, index) | leaves)
        self.candidate |= self.inactive & exits
        self.event = torch.where(moves, index, self.event)
        self.left_pull = torch.where(moves, left_pull, self.left_pull)
        self.sets.remove(slot)

    def _gap(self) -> Scalars:
        """`EGDResult.gap`, from a fresh residual that shares no rounding with the descent."""
        grouped = self.weights.reshape(self.problems.penalty.shape)
        residual = self.targets - torch.bmm(grouped, self.problems.features.mT).flatten(0, 1)
        correlation = self._correlate(residual)
        largest = self._largest(correlation).maximum(self.lam)
        shrink = self.lam / largest
        free = self.weights * self.penalty * self.allowed
        gap = (self.lam * free.abs() - shrink * correlation * free).sum(1, keepdim=True)
        gap += 0.5 * (1 - shrink).square() * residual.square().sum(1, keepdim=True)
        gap = gap.abs() / (0.5 * self.targets.square().sum(1, keepdim=True))
        gap = torch.where(self.lam < SOLVED * self.lam_0, (largest - self.lam) / self.lam_0, gap)
        gap = gap.nan_to_num(torch.inf, torch.inf).masked_fill(self.lam_0 == 0, 0.0)
        return gap.masked_fill(~self.finite, torch.nan)

    def answer(self) -> Solutions:
        gap = self._gap()
        status = self.status.masked_fill(gap > SOLVED, Status.INEXACT)
        lam, steps = self.lam[:, 0], self.steps[:, 0]
        return Solutions(
            self.weights, lam, status[:, 0], steps, gap[:, 0], self.path_lam, self.path_weights
        )
