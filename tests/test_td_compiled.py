"""The TD learners' compiled loops against their torch reference."""

import math
from dataclasses import dataclass, replace
from unittest import mock

import numpy as np
import pytest
import torch
from cases import same_state

import torchkrl
from torchkrl import Gaussians, GridTD, KernelTD, ParkOnHill, Pendulum, ResidualTD, SparseLSTD
from torchkrl import numba_math as functions
from torchkrl.learners import IncrementalLSTD
from torchkrl.policies import Lookahead

WIDE = Gaussians([0.1, 0.15])
MIXED = Gaussians([0.1, 0.2], symmetric=True, projections=2)


def train(learner, env=None, **settings):
    settings = {"transitions": 150, "replicas": 2, "eval_episodes": 5, "eval_every": 9} | settings
    return torchkrl.train(learner, env or Pendulum(), progress=False, seed=11, **settings)


def test_the_polynomials_are_as_good_as_the_library():
    both = functions.compiled(lambda x: (functions.exp(x), functions.sin(x)))
    for x in np.random.default_rng(0).uniform(-100, 30, 2000):
        assert both(x)[0] == pytest.approx(math.exp(x), rel=1e-15, abs=0)
        assert both(x)[1] == pytest.approx(math.sin(x), rel=0, abs=1e-15)


@pytest.mark.parametrize(
    ("learner", "env", "settings"),
    [
        (KernelTD(kernel=WIDE, prune_every=3), Pendulum(), {}),
        (KernelTD(kernel=MIXED, candidates=50), Pendulum(1), {"max_episode_steps": 17}),
        (KernelTD(kernel=MIXED, unit_norm=True), Pendulum(from_rest=True), {}),
        (IncrementalLSTD(), Pendulum(1), {}),
        (KernelTD(gamma=0, alpha=1), Pendulum(), {"keep_best": True, "trial_every": 1}),
        (ResidualTD(kernel=MIXED), Pendulum(), {"max_episode_steps": 25}),
        (GridTD(kernel=MIXED, points_per_axis=5), Pendulum(), {"max_episode_steps": 25}),
        (SparseLSTD(batch=50, candidates=20), Pendulum(2), {}),
        # Episodes end at different times here, so some rows are terminal and some are padding.
        (KernelTD(), ParkOnHill(noise=0.05), {"transitions": None, "episodes": 4}),
        (ResidualTD(), ParkOnHill(), {"transitions": None, "episodes": 4}),
        (GridTD(points_per_axis=5), ParkOnHill(), {"transitions": None, "episodes": 4}),
    ],
    ids=lambda value: getattr(value, "name", ""),
)
def test_it_equals_the_reference(learner, env, settings, hurry):
    hurry()
    fast, slow = (train(replace(learner, backend=b), env, **settings) for b in ("auto", "torch"))
    assert (fast.learner.compiled, slow.learner.compiled) == (True, False)
    points = env.observations.spread(torch.rand(2, 200, env.observations.size).double())
    values = [run.learner.controller().value(points) for run in (fast, slow)]
    assert values[1].abs().max() > 0
    torch.testing.assert_close(*values, rtol=0, atol=1e-8 * values[1].abs().max())
    for name in fast.metrics.columns[:-1]:
        columns = (run.metrics.column(name) for run in (fast, slow))
        torch.testing.assert_close(*columns, equal_nan=True)


@pytest.mark.parametrize(
    "learner", [KernelTD(kernel=WIDE, prune_every=7), ResidualTD(), GridTD()], ids=lambda x: x.name
)
def test_a_replica_is_the_same_to_the_last_bit_beside_others_and_in_threads(learner):
    alone = train(learner, replicas=1, transitions=800).learner.values
    with mock.patch("torch.get_num_threads", lambda: 2):
        among = train(learner, replicas=17, transitions=800).learner.values
    assert same_state(alone.state_dict(), among.replica(0).state_dict())
    assert same_state(
        among.state_dict(), train(learner, replicas=17, transitions=800).learner.values.state_dict()
    )


@dataclass(eq=False)
class Heavier(Pendulum):
    def move(self, states, actions):
        return super().move(states, actions / 2)


@dataclass(eq=False)
class Doubled(Gaussians):
    def bind(self, centres, kinds, scaling):
        basis = super().bind(centres, kinds, scaling)
        return lambda points: 2 * basis(points)


@dataclass(eq=False, repr=False, kw_only=True)
class Cautious(KernelTD):
    def targets(self, deltas, transitions):
        return super().targets(deltas, transitions) / 2


def patched():
    env = Pendulum()
    env.reward = lambda states, actions, next_states: -next_states[..., 0].abs()
    return env


@pytest.mark.parametrize(
    ("learner", "env"),
    [
        (KernelTD(), Heavier()),
        (KernelTD(), patched()),
        (KernelTD(kernel=Doubled()), Pendulum()),
        (Cautious(), Pendulum()),
    ],
)
def test_what_a_user_overrides_is_obeyed(learner, env):
    own, reference, plain = (
        train(*parts, transitions=80).learner.values.weights
        for parts in ((learner, env), (replace(learner, backend="torch"), env), (KernelTD(),))
    )
    torch.testing.assert_close(own, reference)
    assert abs(own.abs().sum() / plain.abs().sum() - 1) > 0.01


def test_a_lookahead_of_the_users_own_is_the_one_evaluated():
    class Idle(Lookahead):
        def forward(self, observations):
            return 0 * observations[..., :1]

    greedy, cpu = train(KernelTD()).learner.controller(), torch.device("cpu")
    idle = Idle(greedy.model, greedy.values, greedy.options, greedy.gamma, compiled=True)
    paths = (Pendulum().rollout(act, 2, 3, cpu).states for act in (idle, idle.forward))
    torch.testing.assert_close(*paths)


def test_built_in_parts_take_no_step_in_torch_unless_the_plant_is_another():
    with mock.patch.object(Lookahead, "forward", side_effect=LookupError):
        run = train(KernelTD())
        with pytest.raises(LookupError):
            Heavier().evaluate(run.learner.controller(), 2, 1, run.device)
        with (
            mock.patch.object(Pendulum, "move", lambda self, states, actions: states),
            pytest.raises(LookupError),
        ):
            run.evaluate(1)


def test_an_uncertified_descent_goes_to_the_reference():
    learner = train(KernelTD()).learner
    steps = Pendulum().sample(learner.streams, 5)
    with pytest.raises(torchkrl.InputError, match="NaN"):
        learner.update(steps._replace(rewards=steps.rewards * torch.nan))
    before = learner.values(steps.states)
    learner.update(steps._replace(rewards=1e200 * steps.rewards.sign()))
    assert (learner.values(steps.states) - before).abs().amax((1, 2)).min() > 1e199


def test_a_cached_loop_sees_a_change_in_a_module_that_it_uses(python, tmp_path):
    (tmp_path / "outer.py").write_text(
        "import inner, numba, torchkrl.numba_cache as cache\n"
        "def call(): return inner.number()\n"
        "print(cache.cached(numba.njit, call, uses=[inner])())"
    )
    for number in ("1", "22"):
        (tmp_path / "inner.py").write_text(f"import numba\nnumber = numba.njit(lambda: {number})")
        assert python("outer.py").stdout.strip() == number
