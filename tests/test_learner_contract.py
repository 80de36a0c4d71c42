import json

import numpy as np
import pytest
import torch
from cases import CASES, outcome, same_state
from watchers import no_stray_tensors

import torchkrl


@pytest.fixture(scope="module", params=CASES)
def trained(request, tmp_path_factory):
    case = CASES[request.param]
    return case, case.train(out=tmp_path_factory.mktemp("run"))


def observations(run, count=30):
    shape = (count, *run.learner.task.observations.array_shape)
    return np.random.default_rng(0).uniform(-1, 1, shape)


def test_the_seed_decides_the_result(trained):
    case, run = trained
    assert same_state(case.train().learner.state_dict(), run.learner.state_dict())
    assert not same_state(case.train(seed=4).learner.state_dict(), run.learner.state_dict())


def test_a_replica_does_not_depend_on_the_others(trained):
    case, run = trained
    alone, points = case.train(replicas=1).policy(), observations(run)
    np.testing.assert_allclose(alone.value(points), run.policy(0).value(points), 1e-6, 1e-6)
    assert not np.allclose(alone.value(points), run.policy(1).value(points))


def test_stop_and_resume_equals_an_unbroken_run(trained, tmp_path):
    case, run = trained
    case.train(case.half, out=tmp_path)
    torchkrl.resume(tmp_path, transitions=2 * case.half)
    assert same_state(outcome(tmp_path), outcome(run.folder))


def test_a_loaded_policy_acts_as_the_trained_one(trained):
    _, run = trained
    loaded, policy, points = torchkrl.load(run.folder, replica=1), run.policy(1), observations(run)
    actions, state = loaded.predict(points)
    np.testing.assert_array_equal(actions, policy.predict(points)[0])
    np.testing.assert_array_equal(loaded.value(points), policy.value(points))
    assert state is None
    assert actions.shape == (30, *run.learner.task.actions.array_shape)
    np.testing.assert_allclose(loaded.predict(points[4])[0], actions[4], atol=1e-6, strict=True)
    assert loaded.value(points[4]).shape == ()


def test_the_summary_and_evaluate_agree(trained):
    case, run = trained
    summary = json.loads((run.folder / "summary.json").read_text())
    assert summary["learner"] == case.learner.name
    assert summary["transitions"] == [2 * case.half] * 2
    assert min(summary["features"]) > 0
    assert torchkrl.evaluate(run.folder)["eval_return"] == pytest.approx(summary["eval_return"])


def test_an_odd_budget_is_not_exceeded(trained):
    case, _ = trained
    summary = case.train(case.half + 7, eval_episodes=0, replicas=1).summary
    assert (summary["transitions"], summary["eval_return"]) == ([case.half + 7], [None])


def test_no_tensor_lands_on_the_wrong_device(trained, tmp_path):
    case, run = trained
    with no_stray_tensors():
        case.train(case.half, out=tmp_path, replicas=1)
        values = torchkrl.load(tmp_path).value(observations(run))
    assert np.isfinite(values).all()


def test_the_device_check_can_fail():
    given = torch.ones(3)
    with pytest.raises(AssertionError, match="without a device"), no_stray_tensors():
        given[torch.arange(2)]


@pytest.mark.cuda
def test_it_trains_on_a_gpu(trained, tmp_path):
    case, run = trained
    case.train(case.half, out=tmp_path, device="cuda")
    resumed = torchkrl.resume(tmp_path, transitions=2 * case.half)
    assert all(buffer.is_cuda for buffer in resumed.learner.buffers())
    points = observations(run)
    values = torchkrl.load(tmp_path).value(points)
    np.testing.assert_allclose(values, resumed.policy().value(points), 1e-5, 1e-5)
