"""The CPU back end: a problem in a GP's mean, as arrays for the compiled iterative LQR."""

import numpy as np
import torch
from torch.nn.functional import pad

from torchkrl.dynamics import Numbers, States
from torchkrl.gp.expansion import Expansion
from torchkrl.models.expansion import change_of
from torchkrl.models.gp_law import GPLaw
from torchkrl.planners.trajectory import numba_ilqr as ilqr
from torchkrl.planners.trajectory import problem as constants
from torchkrl.planners.trajectory.problem import Conditions, Plan, Problem
from torchkrl.spaces import as_array, embedded_dims


def _gaussians(expansion: Expansion) -> ilqr.Gaussians:
    centres, precisions = (
        pad(part, (0, -len(expansion.mean) % 4))
        for part in (expansion.centres, expansion.precisions)
    )
    offsets = precisions @ centres.T.square() / -2
    return ilqr.Gaussians(*map(as_array, (centres.T, precisions, offsets, expansion.weights)))


class Compiled:
    """`torch_backend.optimise` for one problem."""

    def __init__(self, problem: Problem) -> None:
        cost, space, frame = problem.cost, problem.cost.encoding.space, problem.cost.terms
        assert isinstance(problem.dynamics, GPLaw)
        assert isinstance(cost.reward, Expansion)
        dynamics = change_of(problem.dynamics, frame.mean, frame.scale)
        angles, size = len(space.angles), len(problem.sizes)
        functions = [ilqr.STRAIGHT] * (space.size - angles) + [ilqr.COSINE] * angles
        functions += [ilqr.SINE] * angles + [ilqr.STRAIGHT] * (size - space.size)
        search = [constants.DAMPING, constants.EASING, constants.STIFFENING, constants.CONVERGED]
        self.problem, reward = problem, cost.reward.forms.sum(0, keepdim=True)
        self.arrays = ilqr.Arrays(
            np.array([*embedded_dims(space.size, space.angles), *range(space.size, size)]),
            np.array(functions),
            as_array(frame.mean),
            as_array(frame.scale),
            np.isin(np.arange(space.size), space.angles),
            np.concatenate([space.low, as_array(problem.bounds[0])]),
            np.concatenate([space.high, as_array(problem.bounds[1])]),
            as_array(problem.sizes),
            as_array(problem.proximal),
            _gaussians(dynamics),
            as_array(torch.cat([dynamics.forms[:, 0, :1], 2 * dynamics.forms[:, 0, 1:]], 1)),
            _gaussians(cost.reward),
            as_array(
                torch.cat([reward, cost.goal.forms if cost.goal else 0 * reward, frame.forms])
            ),
            float(cost.attraction),
            as_array(cost.gains),
            as_array(cost.walls),
            as_array(cost.stiffness),
            float(cost.cap),
            float(cost.unit),
            *problem.strides,
            constants.CURVATURE_STEPS,
            np.array([*search, constants.HOPELESS, *constants.STEP_LENGTHS]),
        )

    def __call__(
        self, starts: States, plan: Plan, iterations: int, given: Conditions | None = None
    ) -> tuple[Plan, Numbers]:
        p, dims = self.arrays, starts.shape[1]
        inputs, size = len(p.sources), len(p.sizes)
        centres = max(p.dynamics.centres.shape[1], p.reward.centres.shape[1])
        shapes = (inputs + 3, inputs, centres, centres, inputs, inputs, (inputs, inputs))
        work = ilqr.Work(*map(np.zeros, (*shapes, size, size, dims, dims)))
        paths = torch.cat([plan.states, plan.actions, plan.states[..., :1]], 2).contiguous()
        gains, weights = as_array(plan.gains), self.problem.weights(paths.shape[1]).numpy()
        bounds, loads = map(as_array, given or self.problem.usual_conditions(len(starts)))
        costs = ilqr.optimise(
            p, as_array(starts), bounds, loads, paths.numpy(), gains, weights, iterations, work
        )
        improved = Plan(paths[..., :dims], paths[..., dims:-1], torch.from_numpy(gains))
        return improved, torch.from_numpy(costs)
