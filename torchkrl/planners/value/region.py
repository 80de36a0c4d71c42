"""Choosing, from the data, where to plan and where to put the support points."""

import math

import torch

from torchkrl.dynamics import Controls, Dynamics, States, rollout
from torchkrl.gp.subsets import farthest_points, informative_rows, spread_out
from torchkrl.objectives.objective import Objective
from torchkrl.planners.value.bellman import Bellman, predict_each
from torchkrl.planners.value.interpolation import Values
from torchkrl.planners.value.support import Support
from torchkrl.spaces import Space, embed_angles, embedded_dims, varying, wrap_axes
from torchkrl.streams import Streams

# Past the states seen, on each side, as a share of their range.
MARGIN = 0.5
# A declared bound is taken if it is this near. A swing may have been seen in one direction only.
REACH = 1.5
# Rollouts in the model that show scattered support points where the system can go.
ROLLOUTS, ROLLOUT_STEPS = 300, 20
# The spread added to their starts, in standard deviations of the states seen.
START_SPREAD = 1.0
# Of scattered points, this share are states seen, where accuracy matters most.
SEEN_SHARE = 0.2
# A point is trusted if its epistemic variance is no more than at this share of the states seen,
# or too small to matter.
TRUSTED_SHARE, NEGLIGIBLE, STATES_COMPARED = 0.9, 0.01, 100


def planning_box(space: Space, seen: States, objective: Objective) -> Space:
    """The range of `seen` with a margin, within the declared bounds and the terminal sides."""
    least, most = seen.aminmax(dim=0)
    span = (most - least).where(varying(seen), most.abs().clamp(min=1.0))
    floor, ceiling = space.bounds(seen.device)
    low = floor.where(floor >= least - REACH * span, least - MARGIN * span).tolist()
    high = ceiling.where(ceiling <= most + REACH * span, most + MARGIN * span).tolist()
    for dim, sign, position in objective.terminal_sides():
        if sign > 0:
            high[dim] = min(high[dim], position)
        else:
            low[dim] = max(low[dim], position)
    for dim in range(space.size):
        if dim in space.angles:
            low[dim], high[dim] = -math.pi, math.pi
        elif low[dim] >= high[dim]:  # Constant, or outside its declared bounds.
            low[dim], high[dim] = float(least[dim] - span[dim]), float(most[dim] + span[dim])
    return Space(space.names, low, high, space.angles)


def open_sides(box: Space, objective: Objective) -> Space:
    """The box's bounds where the system can pass them and go on, and infinity elsewhere."""
    closed = {*enumerate(objective.space.low), *enumerate(objective.space.high)}
    closed |= {(dim, position) for dim, _, position in objective.terminal_sides()}
    low, high = (
        [far if (dim, bound) in closed else bound for dim, bound in enumerate(bounds)]
        for bounds, far in ((box.low, -math.inf), (box.high, math.inf))
    )
    return Space(box.names, low, high, box.angles)


def sloped_part(support: Support, known: Space) -> Space:
    """Where values have a slope: a little inside the open sides, and just past the others."""
    low, high = support.box.bounds(support.spacing.device)
    inset = support.spacing.minimum((high - low) / 10)
    least, most = known.bounds(inset.device)
    low, high = (least + inset).maximum(low - inset), (most - inset).minimum(high + inset)
    return Space(known.names, low.tolist(), high.tolist(), known.angles)


def trusted(bellman: Bellman, values: Values, seen: States) -> States:
    """The support points in the data, and those where the model is about as sure as there.

    Better points than all of those count too. Otherwise a policy that aims beyond the data would
    never find that it has arrived.
    """
    states = seen[spread_out(len(seen), STATES_COMPARED, seen.device)]
    usual = predict_each(bellman.mdp, states, bellman.tried[:1].expand(len(states), -1, -1))
    limit = usual.epistemic.view(len(states), -1).mean(1).quantile(TRUSTED_SHARE)
    epistemic = bellman.outcomes.epistemic.view(len(values), -1).mean(1)
    sure, support = epistemic <= limit.clamp(min=NEGLIGIBLE), bellman.support
    covering = seen[informative_rows((seen - seen[0]) / support.spacing, 1000)]
    offsets = wrap_axes(covering[:, None] - support.points, support.box.angles) / support.spacing
    sure[offsets.norm(dim=-1).argmin(1)] = True
    return support.points[sure | (values > values[sure].max())]


def reachable_states(dynamics: Dynamics, box: Space, seen: States, streams: Streams) -> States:
    """Rollouts of the model's mean from near the states seen, under random held actions."""
    actions = dynamics.spaces()[1]
    starts = seen[(streams.uniform("start", 0, ROLLOUTS)[0] * len(seen)).long()]
    jitter = streams.normal("spread", 0, ROLLOUTS, box.size)[0] * seen.std(0, correction=0)
    starts, (low, high) = box.clamped(starts + START_SPREAD * jitter), box.bounds(seen.device)
    visited = [starts]

    def at_random(states: States, time: int) -> Controls:
        return actions.spread(streams.uniform("imagine", time // 2, ROLLOUTS, actions.size)[0])

    def restart(states: States, moved: States, time: int) -> States:
        visited.append(box.clamped(moved))
        left = ((moved < low) | (moved > high)).any(1, keepdim=True)
        return torch.where(left, starts.roll(time + 1, 0), moved)

    rollout(dynamics.move, at_random, starts, ROLLOUT_STEPS, restart)
    return torch.cat(visited)


def scattered_support(box: Space, cloud: States, seen: States, count: int) -> Support:
    """Points that cover the cloud evenly, and some states seen."""
    low, high = box.bounds(cloud.device)
    scale = cloud.std(0, correction=0).maximum((high - low) / 20)
    embedded = embed_angles(cloud, box.angles)
    embedded = (embedded - embedded.mean(0)) / scale[embedded_dims(box.size, box.angles)]
    visited = box.clamped(seen[spread_out(len(seen), int(count * SEEN_SHARE), seen.device)])
    chosen, gap = farthest_points(embedded, count - len(visited))
    # A cloud with few distinct points leaves no gap to measure.
    spacing = gap.clamp(min=2 / count**0.5) * scale
    return Support(box, [torch.cat([cloud[chosen], visited])], spacing)
