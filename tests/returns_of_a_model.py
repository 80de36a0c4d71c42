"""Monte Carlo returns on the hill, to set beside the predicted moments."""

import torch

from torchkrl import ParkOnHill


def model_returns(planner, start, count):
    """Discounted returns of rollouts that sample the planner's own model."""
    generator = torch.Generator().manual_seed(0)
    states, returns = torch.tensor(start, dtype=torch.float64).repeat(count, 1), 0.0
    alive = torch.ones(count, dtype=torch.bool)
    for step in range(35):
        mean, variance, _ = planner.mdp.dynamics.predict(states, planner.greedy(states))
        states = mean + variance.sqrt() * torch.randn(mean.shape, generator=generator)
        alive &= ~ParkOnHill().terminal(states)
        returns = returns + planner.mdp.gamma**step * alive * ParkOnHill.state_reward(states)
    return returns
