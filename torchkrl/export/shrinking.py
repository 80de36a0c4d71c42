"""A policy as a small kernel expansion: EGD picks the features that imitate it."""

import math
from collections.abc import Callable

import torch
from jaxtyping import Float, Int
from torch import Tensor

from torchkrl.dynamics import rollout
from torchkrl.effort import effort
from torchkrl.errors import InputError
from torchkrl.gp.subsets import informative_rows, spread_out
from torchkrl.kernels import Features, Gaussians, KernelExpansion, Scaling
from torchkrl.lasso import EGD
from torchkrl.learners.base import Chart, Learner
from torchkrl.models.observer import recognise_pairs
from torchkrl.policies import Controller
from torchkrl.policies.sparse import Bounds, Confined, GreedyQ, SparseActions
from torchkrl.spaces import Actions, Space
from torchkrl.streams import Streams

Observations = Float[Tensor, "point dim"]

# In shares of each range: several, so that EGD can choose how sharp each feature is.
WIDTHS = (0.04, 0.08, 0.16, 0.4)
# In standard deviations. Without it the draws, held-out ones too, would repeat the same points.
JITTER = 0.1
# Each round adds the states that the small policy reaches in the model, labelled by the large one.
ROLLOUTS, ROLLOUT_STEPS, STATES_PER_ROUND = 60, 60, 800
# Each refit changes which states count. The ridge keeps the solve defined when few of them do.
REFITS, RIDGE = 12, 1e-7
# Draws that look for gaps in the states. More would take features from the states themselves.
PROBES = 600


@torch.no_grad()
def shrink(learner: Learner, replica: int, most: int) -> tuple[Controller, dict[str, float]]:
    """A controller of at most `most` features, and how far its actions are from the original's.

    Gaussians fade away from the states that they are fitted on. So the controller is confined to
    those states' box, and is taught to act in that box's gaps as at the nearest of them.
    """
    teacher, chart = learner.controller(replica), learner.chart(replica)
    if chart is None:
        raise InputError("This run has no trained policy to shrink. Resume it first.")
    streams = Streams.seeded(0, 1)
    starts = typical(chart, streams, "fit", effort().shrink_states)
    task, options = learner.task, getattr(teacher, "options", None)
    imitation = Imitation(task.observations, task.actions, starts, most, options)

    def label(points: Observations) -> Tensor:
        return torch.cat([teacher(part[None])[0] for part in points.split(256)])

    held_out = typical(chart, streams, "test", effort().shrink_states // 4)
    states, chosen, probes = starts, label(starts), _probes(chart, streams)
    for number in range(effort().shrink_rounds + 1):
        student = imitation.fitted(states, chosen, probes)
        if chart.move is None or number == effort().shrink_rounds:
            break
        reached = _reached(student, chart.move, starts.roll(7 * number, 0))
        states, chosen = torch.cat([states, reached]), torch.cat([chosen, label(reached)])
    return student, imitation.cost(student, held_out, label(held_out))


class Imitation:
    """Fits of at most `most` features to actions, on points of `space` that are like `sample`."""

    def __init__(
        self,
        space: Space,
        actions: Actions,
        sample: Observations,
        most: int,
        options: Tensor | None = None,
    ) -> None:
        if options is None and actions.choices:
            options = actions.options(0, "cpu")
        if most < (outputs := actions.size if options is None else len(options)):
            raise InputError(
                f"This policy has {outputs} outputs, so --max-features must be that or more."
            )
        self.actions, self.options, self.most = actions, options, most
        self.scaling = _scaling(space, sample)

    def fitted(
        self, states: Observations, chosen: Tensor, probes: Observations | None = None
    ) -> Confined:
        bounds = Bounds(states, self.scaling.angles)
        if probes is not None:
            gaps, nearest = _gaps(bounds(probes), states, self.scaling)
            states, chosen = torch.cat([states, gaps]), torch.cat([chosen, chosen[nearest]])
        targets = _targets(chosen, self.actions, self.options)
        expansion = _fit(self.scaling, states, targets, self.most)
        if self.options is None:
            return Confined(SparseActions(expansion, *self.actions.bounds("cpu")), bounds)
        return Confined(GreedyQ(expansion, self.options), bounds)

    def cost(self, student: Confined, states: Observations, chosen: Tensor) -> dict[str, float]:
        errors = student(states[None])[0] - chosen
        cost = {"features": float(student.controller.expansion.mask.sum())}
        if self.options is None:
            return cost | {"action_rmse": float(errors.square().mean().sqrt())}
        return cost | {"same_action": float((errors == 0).all(1).double().mean())}


def typical(chart: Chart, streams: Streams, purpose: str, count: int) -> Observations:
    """Draws near the chart's `typical` points, or else from all over its box."""
    space = chart.space
    if chart.typical is None:
        return chart.observe(space.spread(streams.uniform(purpose, 0, count, space.size)[0]))
    rows = (streams.uniform(purpose, 1, count)[0] * len(chart.typical)).long()
    normal = streams.normal(purpose, 2, count, space.size)[0]
    jitter = JITTER * chart.typical.std(0, correction=0) * normal
    return chart.observe(space.clamped(chart.typical[rows] + jitter))


def _probes(chart: Chart, streams: Streams) -> Observations:
    """Draws from the chart's box, with many on its sides, where states from outside land."""
    count = 0 if chart.typical is None else PROBES  # The states then come from all of the box.
    wide = 2 * streams.uniform("probe", 0, PROBES, chart.space.size)[0, :count] - 0.5
    return chart.observe(chart.space.clamped(chart.space.spread(wide)))


def _gaps(
    probes: Observations, states: Observations, scaling: Scaling
) -> tuple[Observations, Int[Tensor, "point"]]:
    """The probes further from the states than those are apart, and the state nearest to each."""
    scaled = scaling(states[None])[0]
    distance, nearest = torch.cdist(scaling(probes[None])[0], scaled).min(1)
    spacing = torch.cdist(scaled[:PROBES], scaled).kthvalue(2).values.max()
    return probes[distance > spacing], nearest[distance > spacing]


def _scaling(space: Space, states: Observations) -> Scaling:
    low, high = states.aminmax(dim=0)
    span = torch.where(high > low, high - low, 1.0)
    paired = [dim for pair in recognise_pairs(space, states) for dim in pair]
    span[[*space.angles, *paired]] = math.tau
    return Scaling((low + high)[None, None] / 2, span[None, None], space.angles)


def _targets(
    chosen: Tensor, actions: Actions, options: Tensor | None
) -> Float[Tensor, "point output"]:
    if options is not None:
        return 2.0 * (chosen[:, None] == options).all(-1).double() - 1
    low, high = actions.bounds("cpu")
    return 2 * (chosen - low) / (high - low).clamp(min=1e-300) - 1


def _reached(
    student: Controller, move: Callable[[Tensor, Tensor], Tensor], starts: Observations
) -> Observations:
    starts = starts[spread_out(len(starts), ROLLOUTS, starts.device)]
    path = rollout(move, lambda seen, _: student(seen[None])[0], starts, ROLLOUT_STEPS)
    states = path.states[1:].flatten(0, 1)
    return states[informative_rows(states / (states.std(0) + 1e-300), STATES_PER_ROUND)]


def _fit(scaling: Scaling, states: Observations, targets: Tensor, most: int) -> KernelExpansion:
    outputs = targets.shape[1]
    expansion = KernelExpansion(Gaussians(WIDTHS), scaling, outputs)
    centres = informative_rows(scaling(states[None])[0], effort().shrink_centres)
    offered = expansion.offer(states[None, centres])
    columns = expansion.basis(offered)(states[None])[0]
    norms, each = columns.norm(dim=0), most // outputs
    # A rotation of the rows leaves the LASSO as it is, and this one leaves far fewer of them.
    rotated = torch.linalg.qr(torch.cat([columns, targets], 1), mode="r").R
    design, wanted = rotated.split([columns.shape[1], outputs], 1)
    weights = EGD()(design, wanted.T, penalty=norms, max_active=each, lambda_ratio=1e-4).weights
    for output, target in enumerate(targets.T):
        used = weights[output] != 0
        weights[output, used] = saturating_fit(
            columns[:, used], target, target.sign() * (target.abs() >= 1 - 1e-9)
        )
    owners = torch.arange(outputs, device=states.device).repeat_interleave(columns.shape[1])
    features = Features(
        offered.centres.repeat(1, outputs, 1), offered.kinds.repeat(1, outputs), owners[None]
    )
    expansion.assign(features, weights.flatten()[None])
    return expansion


def saturating_fit(columns: Tensor, target: Tensor, sides: Tensor) -> Tensor:
    """Least squares in which passing a target costs nothing to its side, if that is 1 or -1.

    That lets smooth features switch sharply, as good controllers do.
    """
    counted, weights = torch.ones_like(target, dtype=torch.bool), None
    gram = columns.T @ columns
    gram.diagonal().add_(RIDGE * len(columns))
    for _ in range(REFITS):
        solved = torch.linalg.solve(gram, columns.T @ (target * counted))
        weights = solved if weights is None else (weights + solved) / 2
        before, counted = counted, (sides == 0) | ((columns @ weights - target) * sides < 0)
        added, dropped = columns[counted & ~before], columns[before & ~counted]
        gram += added.T @ added - dropped.T @ dropped
    assert weights is not None
    return weights
