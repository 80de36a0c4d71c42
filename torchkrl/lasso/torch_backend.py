"""The back end for any device: all descents advance in lockstep, one event a step.

A step reads nothing back to the host, launches the same operations each time, and changes its state
in place, so a CUDA graph can hold it. docs/egd.md derives the events.
"""

import math

import torch
from jaxtyping import Float
from torch import Tensor
from torch.nn.functional import pad

from torchkrl.lasso.problem import (
    FALL,
    PARALLEL,
    ROUGH,
    ROUNDING,
    SOLVED,
    TINY,
    Problems,
    Solutions,
    Status,
)
from torchkrl.lasso.torch_factor import Factors, Slots

STEPS_PER_CHECK = 12

Columns = Float[Tensor, "problem column"]
Scalars = Float[Tensor, "problem 1"]


def solve(problems: Problems, knots: int) -> Solutions:
    """Solve every problem, and record up to `knots` knots of each path."""
    with torch.inference_mode():  # Small operations cost a third less.
        descents, largest, deep = Descents(problems, knots), 0, 0
        while descents.lam.numel():
            descents.reserve(min(largest + STEPS_PER_CHECK, descents.rank))
            for _ in range(STEPS_PER_CHECK):
                descents.advance()
            counts = [descents.running.sum(), descents.size.max(), descents.deep.sum()]
            running, largest, deep = torch.stack(counts).tolist()
            if not running:
                break
        answer = descents.answer(any_deep=deep > 0)
    return Solutions(*(part.unflatten(0, problems.targets.shape[:2]).clone() for part in answer))


def _relative(error: Tensor, scale: Tensor) -> Tensor:
    return (error / scale).nan_to_num_(torch.inf, torch.inf).masked_fill_(scale < TINY, torch.inf)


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

        # Fresh memory for each step's results would cost more than computing them.
        self.scratch = self.targets.new_empty(4, count, columns).unbind()
        # Correlations and slopes are kept in units of the penalty, so that both compare with lam.
        self.correlation = self._correlate(self.targets).clone()
        energy = self.targets.square().sum(1, keepdim=True)
        self.finite = (self.correlation.norm(dim=1, keepdim=True) + energy).isfinite()
        self.allowed = mask.double()  # Neither masked nor frozen.
        # Gates are 1 where open and -inf elsewhere: arithmetic is faster than selecting by flags.
        self.inactive = torch.threshold_(self.allowed.clone(), 0.0, -torch.inf)
        self.candidate = self.inactive.clone()  # And not waiting for a feature to leave.
        self.lam_0 = self._largest(self.correlation)
        self.resolution = ROUNDING * self.lam_0
        self.floor = problems.lambda_min.reshape(-1, 1).maximum(problems.lambda_ratio * self.lam_0)
        self.excess = (1 - problems.residual_ratio**2) * energy
        self.lam = self.lam_0.maximum(self.floor)

        self.factors = Factors(self.targets)
        self.frozen = self.targets.new_zeros(count, columns)  # The weights that stay as they are.
        self.size = torch.zeros_like(self.lam, dtype=torch.int64)
        self.steps, self.event, self.status = (self.size.clone() for _ in range(3))
        # For each slot: the feature, its sign * penalty, and its weight.
        self.index, self.pull, self.weight = self.size[:, :0], self.lam[:, :0], self.lam[:, :0]
        self.left_pull = torch.zeros_like(self.lam)  # Nonzero if `event` has just left.
        self.running = self.finite & (self.lam > self.floor)
        self._stop(self.steps >= problems.max_steps, Status.MAX_STEPS)
        self.path_lam = self.lam.repeat(1, knots)
        self.path_weights = self.targets.new_zeros(count, knots, columns)

    def reserve(self, slots: int) -> None:
        """Make room for this many active features. That moves the state, and so ends a graph."""
        if (more := slots - self.pull.shape[1]) > 0:
            self.factors.widen(more)
            parts = self.index, self.pull, self.weight
            self.index, self.pull, self.weight = (pad(part, (0, more)) for part in parts)

    @property
    def weights(self) -> Columns:
        return self.frozen.scatter_add(1, self.index, self.weight)

    @property
    def deep(self) -> Tensor:
        """Where lam is too near zero for a duality gap to mean anything."""
        return (self.lam < SOLVED * self.lam_0) | (self.lam_0 == 0)

    def _stop(self, where: Tensor, status: Status) -> None:
        where = where & self.running
        self.status.masked_fill_(where, status)
        self.running ^= where

    def _correlate(self, vector: Tensor) -> Columns:
        """The result lasts until the next call."""
        grouped, out = vector.reshape(self.problems.targets.shape), self.scratch[0]
        torch.bmm(grouped, self.problems.features, out=out.view(self.problems.penalty.shape))
        return out.div_(self.penalty)

    def _largest(self, correlation: Columns) -> Scalars:
        return torch.abs(correlation, out=self.scratch[1]).mul_(self.allowed).amax(1, keepdim=True)

    def _entry_times(self, slope: Columns) -> tuple[Columns, Columns]:
        """How far lam falls before each candidate's correlation meets it, and with which sign."""
        _, sign, slack, closing = self.scratch
        # Only the sign that the correlation would have at lam = 0 can be met on the way there.
        torch.addcmul(self.correlation, self.lam, slope, value=-1, out=sign).sign_()
        level = (self.lam * (1 - ROUNDING)).masked_fill_(self.size == self.rank, torch.inf)
        torch.addcmul(level, sign, self.correlation, value=-1, out=slack).clamp_(min=0.0)
        torch.addcmul(self.candidate, sign, slope, value=-1, out=closing)
        torch.threshold_(closing, PARALLEL, 0.0)
        # Only rounding could bring a feature straight back.
        elsewhere = sign.gather(1, self.event).mul_(self.left_pull) <= 0
        closing.scatter_(1, self.event, closing.gather(1, self.event).mul_(elsewhere))
        return slack.div_(closing).nan_to_num_(torch.inf, torch.inf), sign

    def _exit_times(self, velocity: Slots, leaving: Tensor) -> Slots:
        """When each active feature would leave or freeze."""
        weight, ends = self.weight, leaving
        if self.problems.freezes:
            base = self.base.gather(1, self.index)
            weight, ends = weight + base.masked_fill(leaving, 0.0), leaving | (velocity * base < 0)
        return (weight / velocity).neg_().clamp_(min=0.0).masked_fill_(~ends, torch.inf)

    def _pause(self, step: Scalars, velocity: Slots, direction: Tensor, slope: Columns) -> Tensor:
        """Go part of the way where `step` would cost lam its digits, and say which did."""
        low = FALL * self.lam
        pauses = self.running & (low > self.problems.finest) & (step > self.lam - low)
        step = (self.lam - low).masked_fill_(~pauses, 0.0)
        self.weight.addcmul_(step, velocity)
        self.correlation.addcmul_(step, slope, value=-1)
        self.excess -= direction.square().sum(2) * step * (2 * self.lam - step)
        self.lam -= step
        return pauses

    def advance(self) -> None:
        """Move each running descent to its next event, and apply that."""
        problems, running = self.problems, self.running
        velocity, direction = self.factors.direction(self.pull)
        slope, outward = self._correlate(direction), velocity * self.pull
        leaving = outward < 0
        times, signs = self._entry_times(slope)
        times.scatter_reduce_(1, self.index, self._exit_times(velocity, leaving), "amin")
        # Of tied events the lowest index goes first, which keeps zero-length steps from cycling.
        time, event = times.min(1, keepdim=True)

        to_stop = to_floor = self.lam - self.floor
        if problems.residual_ratio:
            # Over a step t, |r|^2 falls by speed (lam^2 - (lam - t)^2).
            speed = direction.square().sum(2)
            needed = (self.excess / speed).masked_fill_(self.excess <= 0, 0.0)
            to_stop = to_floor.fmin(needed / (self.lam + (self.lam.square() - needed).sqrt()))
        resolution = self.resolution
        if problems.finest < math.inf:
            resolution = ROUNDING * self.lam.clamp(min=problems.finest).minimum(self.lam_0)
            running = running ^ self._pause(time.minimum(to_stop), velocity, direction, slope)
        goes_on = running & (time + resolution < to_stop)
        held = self.pull != 0
        freed = (self.index == event) & held & goes_on
        exits = freed.any(1, keepdim=True)
        stops, offered = running ^ goes_on, goes_on ^ exits
        column = problems.features[self.group, :, event[:, 0]]
        rest, distance, independent = self.factors.orthogonalised(column[:, None])
        enters = offered & independent
        moves = enters | exits | stops

        step = torch.where(stops, to_stop, time).masked_fill_(~moves, 0.0)
        self.weight.addcmul_(step, velocity)
        self.correlation.addcmul_(step, slope, value=-1)
        at_floor = stops
        if problems.residual_ratio:
            self.excess -= speed * step * (2 * self.lam - step)
            at_floor = stops & (to_stop == to_floor)
            self._stop(stops ^ at_floor, Status.RESIDUAL_RATIO)
        torch.where(at_floor, self.floor, self.lam - step, out=self.lam)
        self.steps += moves & ((self.size > 0) | (step > resolution))
        self.running ^= at_floor
        if problems.max_active < self.rank:
            self._stop(enters & (self.size == problems.max_active), Status.MAX_ACTIVE)
            enters &= self.running

        free = ~held
        taken = free & (free.cumsum(1) == 1) & enters
        self.factors.change(freed.double(), taken.double(), rest, distance)
        left_pull = self.pull.masked_fill(~(freed & leaving), 0.0).sum(1, keepdim=True)
        torch.where(moves, event, self.event, out=self.event)
        torch.where(moves, left_pull, self.left_pull, out=self.left_pull)
        self._update_gates(event, enters, exits, offered, left_pull != 0)
        pull = signs.gather(1, event) * self.penalty.gather(1, event)
        torch.where(taken, pull, self.pull, out=self.pull).masked_fill_(freed, 0.0)
        torch.where(taken, event, self.index, out=self.index)
        self.weight.masked_fill_(freed, 0.0)
        torch.sum(self.pull != 0, 1, keepdim=True, out=self.size)

        self._stop(self.steps >= problems.max_steps, Status.MAX_STEPS)
        if self.path_lam.shape[1]:
            self._record(moves)

    def _record(self, moved: Tensor) -> None:
        """Write the knot of each descent that has moved to one. The last takes any overflow."""
        knot = self.steps.clamp(max=self.path_lam.shape[1] - 1)
        self.path_lam.scatter_(1, knot, self.lam.where(moved, self.path_lam.gather(1, knot)))
        knot = knot[..., None].expand(-1, -1, self.frozen.shape[1])
        weights = self.weights[:, None].where(moved[..., None], self.path_weights.gather(1, knot))
        self.path_weights.scatter_(1, knot, weights)

    def _update_gates(
        self, event: Tensor, enters: Tensor, exits: Tensor, offered: Tensor, leaves: Tensor
    ) -> None:
        gate = self.inactive.gather(1, event).masked_fill_(enters, -torch.inf)
        self.inactive.scatter_(1, event, gate.masked_fill_(leaves, 1.0))
        self.candidate.scatter_(1, event, gate.masked_fill_(offered, -torch.inf))
        shut = torch.full_like(gate, -torch.inf).masked_fill_(exits, 0.0)
        self.candidate.clamp_(min=torch.add(self.inactive, shut, out=self.scratch[0]))
        if self.problems.freezes:
            freezes = (exits ^ leaves).double()
            self.frozen.scatter_add_(1, event, -freezes * self.base.gather(1, event))
            self.allowed.scatter_add_(1, event, -freezes)

    def _gap(self, any_deep: bool) -> tuple[Scalars, Slots]:
        """`EGDResult.gap`, from a fresh residual that shares no rounding with the descent.

        Also how far each active feature's correlation is from where it should be.
        """
        grouped = self.weights.view(self.problems.penalty.shape)
        residual = self.targets - torch.bmm(grouped, self.problems.features.mT).flatten(0, 1)
        correlation = self._correlate(residual)
        largest = self._largest(correlation).maximum(self.lam)
        shrink, active = self.lam / largest, correlation.gather(1, self.index)
        free = self.weight * self.pull.abs()
        gap = (self.lam * free.abs() - shrink * active * free).sum(1, keepdim=True)
        gap += 0.5 * (1 - shrink).square() * residual.square().sum(1, keepdim=True)
        gap = _relative(gap.abs(), 0.5 * self.targets.square().sum(1, keepdim=True))
        if any_deep:
            gap = self._worst_correlation(correlation).where(self.deep, gap)
        drift = active * self.pull.abs() - self.lam * self.pull
        return gap.masked_fill(~self.finite, torch.nan), drift

    def _worst_correlation(self, correlation: Columns) -> Scalars:
        """The largest error in a correlation, relative to the most that its column could have."""
        features, weights = self.problems.features, self.weights
        heights = features.amax(1).maximum(-features.amin(1))[self.group]
        length = self.targets.abs().sum(1, keepdim=True)
        most = heights * length
        scale = (most / self.penalty).minimum(self.lam_0.where(self.lam_0 > 0, torch.inf))
        on_path = (correlation - self.lam * weights.sign()).abs()
        errors = on_path.where(weights != 0, (correlation.abs() - self.lam).clamp(min=0.0))
        errors = _relative(errors, scale).masked_fill(most < TINY, torch.inf)
        counted = (self.allowed > 0) & (heights > 0) & (length > 0)
        return errors.where(counted, 0.0).amax(1, keepdim=True)

    def answer(self, any_deep: bool) -> Solutions:
        gap, drift = self._gap(any_deep)
        if (gap > ROUGH).any():
            before, correction = self.weight, self.factors.direction(drift)[0]
            self.weight = before + correction * ((gap > ROUGH) & (before != 0))
            polished, _ = self._gap(any_deep)
            self.weight, gap = self.weight.where(polished < gap, before), gap.minimum(polished)
        status = self.status.masked_fill(gap > SOLVED, Status.INEXACT)
        lam, steps = self.lam[:, 0], self.steps[:, 0]
        return Solutions(
            self.weights, lam, status[:, 0], steps, gap[:, 0], self.path_lam, self.path_weights
        )
