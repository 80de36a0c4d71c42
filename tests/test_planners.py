"""Planners on true equations, against dynamic programming, and on a learned model."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from scipy.ndimage import map_coordinates

import torchkrl
from torchkrl import GPPolicyIteration, ParkOnHill, Pendulum, Transitions
from torchkrl.envs.rewards import GaussianReward
from torchkrl.objectives.objective import Objective
from torchkrl.objectives.termination import HalfSpaces
from torchkrl.planners.base import MDP
from torchkrl.streams import Streams

CPU, STREAMS = torch.device("cpu"), Streams.seeded(0, 1)


def true_mdp(env, gamma):
    sets = HalfSpaces.around(env.observations, torch.zeros(1).double()) if env.fenced else []
    return MDP(env, Objective(env.observations, env.state_reward, sets), gamma)


def planned(env, mdp):
    learner = GPPolicyIteration(support_points=961, planning_actions=15)
    learner.start(env.task(), STREAMS)
    return learner.planning.plan(mdp, Transitions.empty(1, 2, 1, CPU).replica(0), STREAMS)


def mean_return(env, policy):
    return env.evaluate(lambda states: policy(states[0])[None], 1, 100, CPU)["eval_return"].item()


def dynamic_programming(env, gamma, size=151):
    """The greedy policy of value iteration on a fine grid, with linear interpolation."""
    (low, high), fine = env.observations.bounds(CPU), env.actions.options(401, CPU)

    def backup_of(states, options):
        moved, rewards, ended = env.step(states[:, None], options)
        cells = ((moved - low) / (high - low) * (size - 1)).permute(2, 0, 1).numpy()
        going, rewards = gamma * ~ended.numpy(), rewards.numpy()
        return lambda v: rewards + going * map_coordinates(v, cells, order=1, mode="nearest")

    axis = torch.linspace(0, 1, size).double()
    backup = backup_of(
        env.observations.spread(torch.cartesian_prod(axis, axis)), env.actions.options(33, CPU)
    )
    values = np.zeros((size, size))
    for _ in range(round(6 / (1 - gamma))):
        values = backup(values).max(1).reshape(size, size)
    return lambda states: fine[backup_of(states, fine)(values).argmax(1)]


@pytest.mark.slow
@pytest.mark.parametrize(("env", "gamma"), [(Pendulum(), 0.95), (ParkOnHill(), 0.8)])
def test_on_true_equations_the_value_planner_matches_dynamic_programming(env, gamma):
    optimum = mean_return(env, dynamic_programming(env, gamma))
    ours = mean_return(env, planned(env, true_mdp(env, gamma)).greedy)
    assert ours == pytest.approx(optimum, rel=0.04)


def test_a_fitted_model_is_planned_in_again_for_a_new_goal():
    env = ParkOnHill()
    run = torchkrl.train(GPPolicyIteration(), env, transitions=100, eval_episodes=0, progress=False)
    mdp = run.learner.agents[0].planner.mdp
    for goal in (-0.3, 0.6):
        objective = replace(mdp.objective, reward=GaussianReward((goal, 0.0), (0.05, 0.05)))
        planner = planned(env, replace(mdp, objective=objective))
        assert planner.mdp.dynamics is mdp.dynamics
        path, *_ = true_mdp(env, 0.8).rollout(planner.policy(), env.evaluation_starts(1, CPU), 20)
        assert path.states[-1, 0].tolist() == pytest.approx([goal, 0], abs=0.05)


def test_a_subclass_own_reward_and_end_outrank_the_closed_forms_that_it_inherits(hurry):
    class Leftwards(ParkOnHill):
        def reward(self, states, actions, next_states):
            return -next_states[..., 0]

        def terminal(self, states):
            return states[..., 0] > 0.5

    hurry()
    settings = {"transitions": 100, "eval_episodes": 0, "progress": False}
    run = torchkrl.train(GPPolicyIteration(), Leftwards(), **settings)
    states = torch.tensor([[-0.5, 0.0], [0.8, 0.0]]).double()
    outcome = run.learner.agents[0].planner.mdp(states, 0 * states[:, :1])
    assert outcome.reward[0].item() == pytest.approx(0.5, abs=0.1)
    assert outcome.survival.tolist() == pytest.approx([1, 0], abs=0.01)
