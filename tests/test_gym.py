import json

import gymnasium
import numpy as np
import pytest
import torch
from cases import SMALL_GP, outcome, same_state
from gymnasium import spaces
from rigs import Slider

import torchkrl
from torchkrl import GPOnline, InputError, KernelQ, TorchKRLError

LEARNERS = [GPOnline(**SMALL_GP, update_steps=10, gamma=0.9), KernelQ(update_steps=10, gamma=0.8)]
each_learner = pytest.mark.parametrize("learner", LEARNERS, ids=lambda learner: learner.name)


def train(learner, env, **settings):
    quiet = {"progress": False, "figures": False, "eval_episodes": 0, "device": "cpu"}
    return torchkrl.train(learner, env, **quiet | settings)


@each_learner
@pytest.mark.parametrize(
    "actions",
    [
        spaces.Box(-1, 1, ()),
        spaces.Box(-1, 1, (2,), np.float64),
        spaces.Discrete(3, start=-1),
        spaces.MultiDiscrete([3, 2], start=[-1, 4]),
    ],
    ids=str,
)
def test_every_kind_of_action_is_learned(learner, actions):
    budget = 40 if isinstance(learner, GPOnline) else 400
    policy = train(learner, Slider(actions), transitions=budget).policy()
    chosen = [policy.predict([x])[0] for x in (-1.5, 1.5)]
    assert all(map(actions.contains, chosen))
    assert [np.ravel(action)[0] for action in chosen] == pytest.approx([1, -1], abs=0.1)


@each_learner
@pytest.mark.parametrize("choices", [{}, {"keep_best": True, "trial_every": 1}])
def test_every_step_is_counted_and_evaluation_uses_another_instance(learner, choices):
    env = Slider()
    summary = train(learner, env, transitions=57, eval_episodes=2, **choices).summary
    assert summary["transitions"] == [env.steps] == [57]


def test_a_target_return_stops_the_run_and_the_best_checkpoint_is_kept(tmp_path):
    env, trials = Slider(), {"target_return": -4.0, "trial_every": 2, "keep_best": True}
    run = train(LEARNERS[0], env, transitions=500, out=tmp_path, **trials)
    assert run.summary["transitions"] == [env.steps]
    assert env.steps <= 100
    best = torchkrl.load(tmp_path / "checkpoints/best.ckpt")
    assert best.predict([1.0])[0] == run.policy().predict([1.0])[0]


def test_an_early_reset_is_a_truncation():
    run = train(LEARNERS[0], Slider(), transitions=20, max_episode_steps=4)
    assert run.summary["episodes"] == [5]
    assert not run.learner.data.terminated.any()
    assert run.learner.data.truncated[0].tolist() == [False, False, False, True] * 5


@pytest.mark.parametrize("name", ["CartPole-v1", "Pendulum-v1"])
@pytest.mark.filterwarnings("ignore:Evaluation environment is not wrapped")
def test_stable_baselines_evaluates_a_loaded_policy(name, tmp_path):
    from stable_baselines3.common.evaluation import evaluate_policy
    from stable_baselines3.common.vec_env import DummyVecEnv

    train(KernelQ(), name, transitions=200, out=tmp_path)
    env = DummyVecEnv([lambda: gymnasium.make(name)])
    env.seed(0)
    mean, _ = evaluate_policy(torchkrl.load(tmp_path), env, n_eval_episodes=1)
    assert [mean] == pytest.approx(torchkrl.evaluate(tmp_path, 1)["eval_return"], rel=1e-5)


@pytest.mark.parametrize(
    ("fault", "message"),
    [("raises", "TimeoutError: the motor"), ("nan", "NaN or infinity"), ("reward", "as reward")],
)
def test_a_failing_environment_loses_no_transition(fault, message, tmp_path):
    with pytest.raises(TorchKRLError, match=f"{message}.*are saved.*torchkrl resume"):
        train(LEARNERS[0], Slider(fault=fault, fails_at=16), transitions=30, out=tmp_path)
    mended = Slider()
    run = torchkrl.resume(tmp_path, env=mended)
    assert (mended.steps, int(run.learner.data.valid.sum())) == (15, 30)
    assert not run.learner.data.continues[0, 14]


@pytest.mark.slow
def test_an_episode_that_cannot_be_replayed_is_ended_aloud(tmp_path, caplog):
    train(LEARNERS[0], Slider(seeded=False), transitions=15, out=tmp_path)
    rig = Slider(seeded=False)
    data = torchkrl.resume(tmp_path, env=rig, transitions=25).learner.data
    assert "a new episode starts" in caplog.text
    assert rig.steps == 10
    follows = data.continues[0, :-1]
    assert torch.equal(data.next_states[0, :-1][follows], data.states[0, 1:][follows])


def test_a_run_with_trials_resumes_to_the_unbroken_result(tmp_path):
    settings = {"keep_best": True, "trial_every": 1, "trial_episodes": 1}
    train(LEARNERS[1], "rigs:Slider-v0", transitions=70, out=tmp_path / "a", **settings)
    train(LEARNERS[1], "rigs:Slider-v0", transitions=30, out=tmp_path / "b", **settings)
    torchkrl.resume(tmp_path / "b", transitions=70)
    assert same_state(outcome(tmp_path / "a"), outcome(tmp_path / "b"))


def test_a_run_writes_a_log_that_another_starts_from(tmp_path, hurry):
    hurry(fit_rounds=10)
    first = train(LEARNERS[0], Slider(), transitions=35, write_log=True, out=tmp_path)
    second = train(LEARNERS[0], Slider(), transitions=1, start_log=tmp_path / "transitions.csv")
    for written, read in zip(first.learner.data[:5], second.learner.data, strict=False):
        assert torch.equal(written, read[:, :35])
    assert second.summary["transitions"] == [1]
    assert second.policy().predict([1.5])[0] < -0.9


@pytest.mark.parametrize(
    ("env", "message"),
    [
        ("Pendlum-v1", "Cannot make the environment 'Pendlum-v1'"),
        ("no_such_module:Rig-v0", "no_such_module"),
        (Slider(observations=spaces.Box(0, 255, (8, 8, 3))), "like an image"),
        (Slider(observations=spaces.Discrete(2)), "Discrete space"),
        (Slider(actions=spaces.Box(-np.inf, np.inf, (1,))), "unbounded"),
        (torchkrl.Gym(angles=[7]), "env.angles"),
    ],
)
def test_an_unusable_environment_is_refused_before_any_file_is_made(env, message, tmp_path):
    with pytest.raises(InputError, match=message):
        train(GPOnline(), env, out=tmp_path / "run")
    assert not (tmp_path / "run").exists()


def test_the_command_line_takes_a_module_id_and_keywords(cli, tmp_path):
    command = "learner=kernel_q env=gym env.id=rigs:Slider-v0 train.transitions=30 eval.episodes=0"
    fault = "env.kwargs={fault:raises,fails_at:20}"
    status, output = cli(*command.split(), fault, "hydra.run.dir=run", "report.figures=false")
    assert (status, output.splitlines()[-1].count("torchkrl resume run")) == (1, 1)
    assert cli("resume", "run")[0] == 0
    assert json.loads((tmp_path / "run/summary.json").read_text())["transitions"] == [30]


def test_the_curve_has_fewer_episodes_than_the_summary(tmp_path):
    env, learner = torchkrl.Gym("Slider-v0", curve_episodes=2), torchkrl.KernelQ()
    quiet = {"progress": False, "figures": False, "transitions": 100}
    run = torchkrl.train(learner, env, eval_episodes=9, out=tmp_path / "run", **quiet)
    few, many = (torchkrl.evaluate(run.folder, count)["eval_return"] for count in (2, 9))
    assert run.metrics.last()["eval_return"].tolist() == few != many == run.summary["eval_return"]
    assert [row["eval_return"] for row in torchkrl.plot(tmp_path)] == many
