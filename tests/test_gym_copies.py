"""Evaluation and replicas have the physics of the user's object, or say that they cannot."""

import threading

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium import spaces, wrappers
from gymnasium.utils import EzPickle
from rigs import Slider

import torchkrl
from torchkrl import InputError, KernelQ

EPISODES = 3


def train(env, **settings):
    quiet = {"progress": False, "figures": False, "eval_episodes": EPISODES, "transitions": 40}
    return torchkrl.train(KernelQ(update_steps=20, gamma=0.8), env, **quiet | settings)


def true_return(policy, env):
    total = 0.0
    for seed in range(EPISODES):
        seen, ends = env.reset(seed=seed)[0], [False]
        while not any(ends):
            seen, reward, *ends, _ = env.step(policy.predict(seen)[0])
            total += float(reward)
    return total / EPISODES


class Paid(Slider):
    wage = 0.0

    def step(self, action):
        seen, reward, *rest = super().step(action)
        return seen, reward + self.wage, *rest


class Pickled(Paid, EzPickle):
    def __init__(self):
        Paid.__init__(self)
        EzPickle.__init__(self)


def changed(kind):
    env = kind()
    env.wage = -7.0
    return env


def with_closure():
    inner = Slider()
    return wrappers.TransformReward(inner, lambda reward: 10 * float(inner.x[0]))


def with_default_argument():
    inner = Slider()
    return wrappers.TransformReward(inner, lambda reward, x=inner.x: 10 * float(x[0]))


def with_tables():
    import pandas as pd
    from scipy.interpolate import interp1d

    env = Slider()
    env.held = [pd.DataFrame({"x": [1.0, np.nan]}), torch.nn.Linear(1, 1), np.sin, range(3)]
    env.curve = interp1d([-9, 9], [0, 5])
    return wrappers.TransformReward(env, lambda reward: reward + env.curve(env.x[0]))


def with_a_counter():
    env, age = Slider(), 0

    def paid(reward):
        nonlocal age
        age = (age + 1) % 10
        return age * reward

    return wrappers.TransformReward(env, paid)


GAINS = {"reward": 3.0}
NOISE = np.random.default_rng(0)


class Scripted(gymnasium.Wrapper):
    """Reads global settings and draws from a global generator, as scripts do."""

    def step(self, action):
        seen, reward, *rest = self.env.step(action)
        return seen, GAINS["reward"] * reward + 0 * NOISE.normal(), *rest


@pytest.mark.parametrize(
    "make",
    [
        lambda: changed(Pickled),
        lambda: wrappers.TimeLimit(changed(Pickled), 7),
        with_closure,
        with_default_argument,
        with_a_counter,
        with_tables,
        lambda: Scripted(Slider()),
        lambda: wrappers.FlattenObservation(
            wrappers.RescaleAction(Slider(), *np.float32([[0], [5]]))
        ),
    ],
)
def test_every_replica_is_evaluated_on_the_objects_physics(make):
    run = train(make(), replicas=2)
    expected = [true_return(run.policy(replica), make()) for replica in range(2)]
    assert run.summary["eval_return"] == pytest.approx(expected, rel=1e-5)
    assert run.summary["warnings"] == []
    from_factory = train(make, replicas=2).metrics.last()["train_return"]
    assert torch.equal(run.metrics.last()["train_return"], from_factory)


class Forgetful(Paid):
    def __getstate__(self):
        return {key: value for key, value in vars(self).items() if key != "wage"}


class Singleton(Slider):
    def __deepcopy__(self, memo):
        return self


class Wired(Slider):
    def __init__(self):
        super().__init__()
        self.port = threading.Lock()


class Viewed(Slider):
    def __init__(self):
        super().__init__()
        self.position = self.x[:1]


PLANT = {"resets": 0}


class Remote(Slider):
    def reset(self, **keywords):
        PLANT["resets"] += 1
        return super().reset(**keywords)


class Pooled(Slider):
    pool = np.zeros(1)

    def step(self, action):
        self.pool += 1
        return super().step(action)


INNER = Slider()


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda: changed(Forgetful), "differs from it in env.wage"),
        (Singleton, "shares env with it"),
        (Wired, "env.port is a lock"),
        (Viewed, "env.position is a view of env.x"),
        (Remote, "changes PLANT"),
        (Pooled, "changes Pooled.pool"),
        (lambda: wrappers.TransformReward(INNER, lambda _: INNER.x[0]), "variable INNER"),
    ],
)
def test_an_object_that_cannot_be_copied_only_trains(make, cause, tmp_path):
    env = make()
    before = env.unwrapped.steps
    summary = train(env, out=tmp_path / "run").summary
    assert (summary["eval_return"], env.unwrapped.steps - before) == ([None], 40)
    (warning,) = summary["warnings"]
    assert cause in warning
    assert "factory" in warning
    with pytest.raises(InputError, match=r"Each replica.*factory"):
        train(env, replicas=2, out=tmp_path / "replicas")
    assert not (tmp_path / "replicas").exists()
    with pytest.raises(InputError, match="factory"):
        torchkrl.evaluate(tmp_path / "run", env=env)
    assert env.unwrapped.steps - before == 40


def test_a_factory_makes_up_for_it_unless_it_has_one_instance(tmp_path, caplog):
    run = train(Wired, out=tmp_path / "run")
    assert run.summary["eval_return"] == pytest.approx([true_return(run.policy(), Wired())])
    rig = Slider()
    summary = train(lambda: rig).summary
    assert (summary["eval_return"], rig.steps) == ([None], 40)
    cost = torchkrl.export_policy(run.folder, "c", tmp_path / "p.c", max_features=3, env=Wired())
    assert "return_after" not in cost
    assert "The return was not measured" in caplog.text


def test_without_evaluation_no_copy_is_made():
    before = PLANT["resets"]
    assert train(Remote(), eval_episodes=0).summary["warnings"] == []
    assert PLANT["resets"] - before == 4


def vector():
    return gymnasium.make_vec("Pendulum-v1", 2)


def baselines_vector():
    from stable_baselines3.common.vec_env import DummyVecEnv

    return DummyVecEnv([Slider])


@pytest.mark.parametrize("make", [vector, baselines_vector, lambda: vector])
def test_the_owner_of_a_vector_environment_is_told_what_to_pass(make):
    with pytest.raises(InputError, match=r"vector environment.*single.*replicas"):
        train(make())


class Switches(gymnasium.Env):
    """Each switch that is on adds its weight to the level, which should stay at 0."""

    observation_space = spaces.Box(-np.inf, np.inf, (1,), float)
    weights = np.array([0.4, 0.2, 0.1, -0.1, -0.2, -0.4])

    def __init__(self, actions):
        self.action_space = actions

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.level, self.age = self.np_random.uniform(-2, 2, 1), 0
        return self.level, {}

    def step(self, action):
        assert self.action_space.contains(action), action
        self.level, self.age = self.level + self.weights @ action.ravel(), self.age + 1
        return self.level, -float(self.level[0] ** 2), False, self.age >= 10, {}


@pytest.mark.parametrize(
    "actions", [spaces.MultiDiscrete([2] * 6), spaces.MultiBinary([2, 3])], ids=str
)
def test_a_bank_of_switches_is_learned(actions):
    learner = torchkrl.GPOnline(support_points=41, gamma=0.8, update_steps=40)
    run = torchkrl.train(learner, Switches(actions), transitions=40, eval_episodes=0)
    chosen = [run.policy().predict([level])[0] for level in (-1.5, 1.5)]
    assert all(map(actions.contains, chosen))
    assert [Switches.weights @ action.ravel() for action in chosen] == pytest.approx([0.7, -0.7])
