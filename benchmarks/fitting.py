"""The batched BFGS that fits hyperparameters, beside SciPy's L-BFGS-B on the same likelihoods."""

import time
from collections.abc import Callable
from unittest import mock

import numpy as np
import torch
from scipy.optimize import minimize
from torch import Tensor

import torchkrl
from torchkrl.gp import fitting
from torchkrl.gp.minimise import minimise


def compare(
    objective: Callable, start: Tensor, low: Tensor, high: Tensor, *stopping: float
) -> tuple[Tensor, Tensor]:
    """SciPy minimises the sum of the losses, and stops once it has come as low."""
    started = time.process_time()
    points, losses = minimise(objective, start, low, high, *stopping)
    ours = time.process_time() - started

    @torch.enable_grad()
    def total(flat: np.ndarray) -> tuple[float, np.ndarray]:
        leaf = torch.tensor(flat, requires_grad=True)
        loss = objective(leaf.view_as(start), torch.arange(len(start))).sum()
        return loss.item(), torch.autograd.grad(loss, leaf)[0].numpy()

    def stop(intermediate_result: object) -> None:
        if intermediate_result.fun <= losses.sum() + 1:
            raise StopIteration

    bounds = torch.stack([low, high], 1).repeat(len(start), 1).tolist()
    first, started = start.clamp(low, high).flatten(), time.process_time()
    minimize(total, first, jac=True, bounds=bounds, callback=stop)
    print(f"{len(start)} problems: {(time.process_time() - started) / ours:.1f} times as long")
    return points, losses


if __name__ == "__main__":
    torch.set_num_threads(1)
    quick = torchkrl.GPPolicyIteration(support_points=9, iterations=1, acting_actions=3)
    for env in (torchkrl.ParkOnHill(), "Pendulum-v1", "Acrobot-v1"):
        print(env)
        with mock.patch.object(fitting, "minimise", compare):
            torchkrl.train(quick, env, transitions=100, eval_episodes=0, progress=False)
