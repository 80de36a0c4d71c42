"""Choosing, from the data, where to plan and where to put the support points."""

import math

import torch

from torchkrl.gp.subsets import farthest_points, spread_out
from torchkrl.gp.support import Support
from torchkrl.gp.termination import Fence
from torchkrl.gp.world import States, World
from torchkrl.spaces import Space, embed_angles, embedded_dims, varying, wrap_axes
from torchkrl.streams import Streams

# Past the states seen, on each side, as a share of their range.
MARGIN = 0.5
# A declared bound is taken if it is this near. A swing may have been seen in one direction only.
REACH = 1.5
# Imagined rollouts that show scattered support points where the system can go.
ROLLOUTS, ROLLOUT_STEPS = 300, 20
# The spread added to their starts, in standard deviations of the states seen.
START_SPREAD = 1.0
SEEN_SHARE = 0.2


def planning_box(world: World, seen: States) -> Space:
    """The range of `seen` with a margin, within the declared bounds and the learned fences."""
    space = world.coordinates.space
    least, most = seen.aminmax(dim=0)
    span = (most - least).where(varying(seen), most.abs().clamp(min=1.0))
    floor, ceiling = space.bounds(seen.device)
    low = floor.where(floor >= least - REACH * span, least - MARGIN * span).tolist()
    high = ceiling.where(ceiling <= most + REACH * span, most + MARGIN * span).tolist()
    for fence in (ending for ending in world.endings if isinstance(ending, Fence)):
        for dim, sign, limit in zip(
            fence.dims, fence.signs.tolist(), fence.limits.tolist(), strict=True
        ):
            if sign > 0:
                high[dim] = min(high[dim], limit)
            else:
                low[dim] = max(low[dim], -limit)
    for dim in range(space.size):
        if dim in space.angles:
            low[dim], high[dim] = -math.pi, math.pi
        elif low[dim] >= high[dim]:  # Constant, or outside its declared bounds.
            low[dim], high[dim] = float(least[dim] - span[dim]), float(most[dim] + span[dim])
    return Space(space.names, low, high, space.angles)


def open_sides(box: Space, world: World) -> tuple[list[float], list[float]]:
    """The box's bounds where the system can pass them and go on, and infinity elsewhere."""
    space = world.coordinates.space
    closed = {(dim, bounds[dim]) for bounds in (space.low, space.high) for dim in range(box.size)}
    for fence in (ending for ending in world.endings if isinstance(ending, Fence)):
        closed |= set(zip(fence.dims, (fence.signs * fence.limits).tolist(), strict=True))
    low, high = (
        [far if (dim, bound) in closed else bound for dim, bound in enumerate(bounds)]
        for bounds, far in ((box.low, -math.inf), (box.high, math.inf))
    )
    return low, high


def imagined_states(world: World, box: Space, seen: States, streams: Streams) -> States:
    """Rollouts of the model's mean from near the states seen, under random held actions."""
    actions, device = world.coordinates.actions, seen.device
    starts = seen[(streams.uniform("start", 0, ROLLOUTS)[0] * len(seen)).long()]
    jitter = streams.normal("spread", 0, ROLLOUTS, box.size)[0] * seen.std(0, correction=0)
    states, visited = box.clamped(starts + START_SPREAD * jitter), []
    starts, (low, high) = states, box.bounds(device)
    for step in range(ROLLOUT_STEPS):
        chosen = actions.spread(streams.uniform("imagine", step // 2, ROLLOUTS, actions.size)[0])
        change = world.dynamics.mean(world.coordinates.inputs(states, chosen))
        moved = wrap_axes(states + change, box.angles)
        visited.append(box.clamped(moved))
        left = ((moved < low) | (moved > high)).any(1, keepdim=True)
        states = torch.where(left, starts.roll(step + 1, 0), moved)
    return torch.cat([starts, *visited])


def scattered_support(box: Space, cloud: States, seen: States, count: int) -> Support:
    """Points that cover the cloud evenly, and some states seen, where accuracy matters most."""
    low, high = box.bounds(cloud.device)
    scale = cloud.std(0, correction=0).maximum((high - low) / 20)
    embedded = embed_angles(cloud, box.angles)
    embedded = (embedded - embedded.mean(0)) / scale[embedded_dims(box.size, box.angles)]
    visited = box.clamped(seen[spread_out(len(seen), int(count * SEEN_SHARE), seen.device)])
    chosen, gap = farthest_points(embedded, count - len(visited))
    # A cloud with few distinct points leaves no gap to measure.
    spacing = gap.clamp(min=2 / count**0.5) * scale
    return Support(box, [torch.cat([cloud[chosen], visited])], spacing)
