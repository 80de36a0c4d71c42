"""An action of `gp_mpc` at six coordinates, beside pytorch-mppi around the same GPs in GPyTorch."""

import logging
import time
from collections.abc import Callable
from functools import partial

import gpytorch
import numpy as np
import torch
from pytorch_mppi import MPPI
from torch import Tensor

from benchmarks.crane_and_drone import BlackBox, Drone
from benchmarks.mpc import train
from torchkrl.gp.fitting import FittedModel

SAMPLES, EPISODES = 200, 2


def episodes(label: str, start: Callable[[], Callable[[np.ndarray], np.ndarray]]) -> float:
    env, total, seconds = BlackBox(Drone()), 0.0, 0.0
    for seed in range(EPISODES):
        (seen, _), act = env.reset(seed=seed), start()
        for _ in range(Drone.horizon):
            started = time.process_time()
            action = act(seen)
            seconds += time.process_time() - started
            seen, reward, *_ = env.step(action)
            total += reward
    each = seconds / EPISODES / Drone.horizon
    print(f"{label}: {1000 * each:.1f} ms an action, return {total / EPISODES:.1f}", flush=True)
    return each


if __name__ == "__main__":
    logging.disable()
    torch.set_num_threads(1)
    torch.set_grad_enabled(False)
    torch.manual_seed(0)
    run, _ = train(partial(BlackBox, Drone()), 1000, 7000)
    policy, agent = run.policy(), run.learner.agents[0]
    mdp, problem = agent.planner.mdp, agent.planner.problem
    dynamics, reward = FittedModel(mdp.dynamics.gp), FittedModel(mdp.objective.reward.gp)

    def ours() -> Callable[[np.ndarray], np.ndarray]:
        policy.reset()
        return policy.step

    def move(states: Tensor, actions: Tensor) -> Tensor:
        return states + dynamics(mdp.dynamics.encoding(states, actions)).mean.T

    def cost(states: Tensor, actions: Tensor) -> Tensor:
        return -reward(mdp.dynamics.encoding(states, actions)).mean[0]

    def theirs() -> Callable[[np.ndarray], np.ndarray]:
        low, high = problem.bounds
        limits = {"u_min": low, "u_max": high, "u_init": (low + high) / 2}
        limits["U_init"] = limits["u_init"].repeat(problem.horizon, 1)
        noise = ((high - low) / 6).square().diag()
        mppi = MPPI(move, cost, 6, noise, SAMPLES, problem.horizon, lambda_=0.1, **limits)
        return lambda seen: mppi.command(agent.observer.states(torch.tensor(seen))).numpy()

    fast = episodes("gp_mpc", ours)
    with gpytorch.settings.skip_posterior_variances():
        print(f"{episodes('pytorch-mppi', theirs) / fast:.0f} times as fast")
