"""What training relies on in every environment that can be acted in."""

import io

import pytest
import torch
from watchers import no_stray_tensors

from torchkrl import Gym, ParkOnHill, Pendulum
from torchkrl.components import rebuild
from torchkrl.streams import Streams

CPU, REPLICAS = torch.device("cpu"), 3
ENVIRONMENTS = [
    Pendulum(),
    Pendulum(distractors=2),
    ParkOnHill(),
    ParkOnHill(equation="ernst", noise=0.02),
    Gym("Pendulum-v1", {"max_episode_steps": 10}),
    Gym("CartPole-v1"),
]
pytestmark = pytest.mark.parametrize("env", ENVIRONMENTS, ids=lambda env: env.name)
EVERY = torch.ones(REPLICAS, dtype=torch.bool)


def started(env, seed=0):
    instances = env.open(Streams.seeded(seed, REPLICAS))
    return instances, instances.reset(EVERY, EVERY.long()).clone()


def step(env, instances, clock=0, which=EVERY):
    actions = env.task().actions
    uniform = Streams.seeded(9, REPLICAS).uniform("action", clock, actions.size)
    return instances.step(which, actions.spread(uniform))


def test_a_step_has_the_shapes_of_the_task(env):
    with no_stray_tensors():
        instances, first = started(env)
        result = step(env, instances)
    assert first.shape == result.observations.shape == (REPLICAS, env.task().observations.size)
    assert result.observations.dtype == result.rewards.dtype == torch.float64
    assert result.rewards.shape == result.terminated.shape == result.truncated.shape == (REPLICAS,)
    assert result.observations.isfinite().all()
    assert (result.observations != first).any(1).all()


def test_the_seed_and_the_replica_decide_the_start(env):
    first = started(env)[1]
    assert torch.equal(first, started(rebuild(env.spec()))[1])
    assert not torch.equal(first, started(env, seed=1)[1])
    assert len(first.unique(dim=0)) == REPLICAS


def test_a_replica_that_is_left_out_does_not_move(env):
    instances, first = started(env)
    result = step(env, instances, which=torch.tensor([True, False, True]))
    assert result.taken.tolist() == [True, False, True]
    assert torch.equal(result.observations[1], first[1])


def test_a_restored_copy_goes_on_as_the_original(env):
    instances, stored = started(env)[0], io.BytesIO()
    step(env, instances)
    torch.save(instances.state(), stored)
    stored.seek(0)
    copy = env.open(Streams.seeded(0, REPLICAS))
    assert copy.restore(torch.load(stored, weights_only=True), EVERY).all()
    assert torch.equal(step(env, copy, 1).observations, step(env, instances, 1).observations)


def test_every_replica_is_evaluated_on_the_same_episodes(env):
    action = env.task().actions.bounds(CPU)[0]
    measures = env.evaluate(lambda seen: action.expand(*seen.shape[:2], -1), 2, 3, CPU)
    assert tuple(measures) == env.measures
    first, second = measures["eval_return"].tolist()
    assert first == pytest.approx(second)
