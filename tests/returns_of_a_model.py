"""Monte Carlo returns on the hill, to set beside the predicted moments."""

import torch

from torchkrl import ParkOnHill


def model_returns(agent, start, count):
    """Discounted returns of rollouts that sample the agent's own model."""
    generator = torch.Generator().manual_seed(0)
    states, returns = torch.tensor(start, dtype=torch.float64).repeat(count, 1), 0.0
    alive = torch.ones(count, dtype=torch.bool)
    for step in range(35):
        mean, variance = agent.world.next_state(states, agent.greedy(states))
        states = mean + variance.sqrt() * torch.randn(mean.shape, generator=generator)
        alive &= ~ParkOnHill().terminal(states)
        returns = returns + agent.gamma**step * alive * ParkOnHill.state_reward(states)
    return returns
