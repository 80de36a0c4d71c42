import itertools
import json
from unittest import mock

import numpy as np
import pytest
import torch
from cases import CASES, outcome, same_state
from exported import RUNNERS, SUFFIXES
from matplotlib.image import imread
from watchers import no_stray_tensors

import torchkrl
from torchkrl.effort import using_effort

RUNS = {}
# These promises hold however long the searches go on.
SHORTER = {"fit_rounds": 6, "warm_fit_rounds": 3, "imagined_steps": 4, "hill_substeps": 3}
SHORTER |= {"shrink_rounds": 1, "shrink_states": 400, "shrink_centres": 60}


@pytest.fixture(params=CASES)
def trained(request, tmp_path_factory):
    case = CASES[request.param]
    with using_effort(**SHORTER):
        if request.param not in RUNS:
            RUNS[request.param] = case.train(out=tmp_path_factory.mktemp("run"))
        yield case, RUNS[request.param]


def observations(run, count=30):
    shape = (count, *run.learner.task.observations.array_shape)
    rng = np.random.default_rng(0)
    return rng.uniform(-1, 1, shape) * rng.choice([0.1, 1], (count, 1))


def test_the_seed_decides_the_result(trained):
    case, run = trained
    assert same_state(case.train().learner.state_dict(), run.learner.state_dict())
    assert not same_state(case.train(seed=4).learner.state_dict(), run.learner.state_dict())


def test_a_replica_does_not_depend_on_the_others(trained):
    case, run = trained
    alone, points = case.train(replicas=1, eval_episodes=0).policy(), observations(run)
    np.testing.assert_allclose(alone.value(points), run.policy(0).value(points), 1e-6, 1e-6)
    assert not np.allclose(alone.value(points), run.policy(1).value(points))


def test_a_run_that_dies_in_its_last_update_resumes_to_the_unbroken_result(trained, tmp_path):
    case, run = trained
    kind, updates = type(case.learner), itertools.count(1)

    def update(self, transitions, real=kind.update):
        real(self, transitions)
        if next(updates) == run.updates:
            raise SystemExit

    with mock.patch.object(kind, "update", update), pytest.raises(SystemExit):
        case.train(out=tmp_path, checkpoint_seconds=0)
    torchkrl.resume(tmp_path)
    assert same_state(outcome(tmp_path), outcome(run.folder))


def test_an_extended_run_equals_a_longer_one(trained, tmp_path):
    case, run = trained
    case.train(case.half, out=tmp_path)
    torchkrl.resume(tmp_path, transitions=2 * case.half)
    extended, longer = outcome(tmp_path), outcome(run.folder)
    assert same_state(extended["learned"], longer["learned"])
    # A learner of one batch has reported on both budgets.
    assert extended["rows"] == longer["rows"] or run.updates == 1


def test_a_loaded_policy_acts_as_the_trained_one(trained):
    _, run = trained
    loaded, policy, points = torchkrl.load(run.folder, replica=1), run.policy(1), observations(run)
    actions, state = loaded.predict(points)
    np.testing.assert_array_equal(actions, policy.predict(points)[0])
    np.testing.assert_array_equal(loaded.value(points), policy.value(points))
    assert (state is None) == (run.learner.name != "gp_mpc")
    assert actions.shape == (30, *run.learner.task.actions.array_shape)
    np.testing.assert_allclose(loaded.predict(points[4])[0], actions[4], atol=1e-6)
    assert loaded.predict(points[4])[0].shape == actions[4].shape
    assert loaded.value(points[4]).shape == ()


def test_the_summary_and_evaluate_agree(trained):
    case, run = trained
    summary = json.loads((run.folder / "summary.json").read_text())
    assert summary["learner"] == case.learner.name
    assert summary["transitions"] == [2 * case.half] * 2
    assert min(summary["features"]) > 0
    assert torchkrl.evaluate(run.folder)["eval_return"] == pytest.approx(summary["eval_return"])


# Tracing and drawing take long, so the quick tests do them for a TD learner and a GP learner.
TRACED = ("kernel_td", "gp_online")
EXPORTABLE = [name for name in CASES if name != "gp_mpc"]


def is_quick(name, kind):
    return kind == "c" or (name in TRACED and (name, kind) != ("gp_online", "onnx"))


EXPORTS = [
    pytest.param(name, kind, marks=[] if is_quick(name, kind) else pytest.mark.slow)
    for name in EXPORTABLE
    for kind in RUNNERS
]


@pytest.mark.parametrize(("trained", "kind"), EXPORTS, indirect=["trained"])
def test_an_export_acts_as_the_policy(trained, tmp_path, kind):
    _, run = trained
    points, path = observations(run, 200), tmp_path / f"policy.{SUFFIXES[kind]}"
    torchkrl.export_policy(run.folder, kind, path, replica=1)
    expected = run.policy(1).predict(points)[0].reshape(200, -1)
    same = np.isclose(RUNNERS[kind](path, points, expected.shape[1]), expected, atol=1e-4)
    assert same.mean() >= 0.98  # Rounding may settle a near-tie the other way.
    assert len(np.unique(expected)) > 1


@pytest.mark.parametrize("trained", EXPORTABLE, indirect=True)
def test_a_shrunk_policy_keeps_to_its_size(trained, tmp_path):
    _, run = trained
    cost = torchkrl.export_policy(run.folder, "c", tmp_path / "p.c", max_features=9)
    assert cost["features"] <= 9
    assert f"FEATURES = {cost['features']:.0f}," in (tmp_path / "p.c").read_text()
    assert cost["return_before"] == pytest.approx(run.summary["eval_return"][0])
    low, high = run.learner.task.actions.low, run.learner.task.actions.high
    actions = RUNNERS["c"](tmp_path / "p.c", observations(run), len(low))
    assert ((low <= actions) & (actions <= high)).all()


@pytest.mark.parametrize(
    "trained",
    [pytest.param(x, marks=[pytest.mark.slow] * (x not in (*TRACED, "gp_mpc"))) for x in CASES],
    indirect=True,
)
def test_plot_draws_a_stored_run(trained, hurry, tmp_path):
    hurry()
    torchkrl.plot(trained[1].folder, out=tmp_path)
    figures = {path.stem: imread(path) for path in tmp_path.glob("*.png")}
    assert figures.keys() >= {"learning_curve", "features", "value_and_policy"}
    assert all(image.std() > 0.05 for image in figures.values())


def test_an_odd_budget_is_not_exceeded(trained, hurry):
    case, _ = trained
    hurry()
    summary = case.train(case.half + 7, eval_episodes=0, replicas=1).summary
    assert (summary["transitions"], summary["eval_return"]) == ([case.half + 7], [None])


def test_no_tensor_lands_on_the_wrong_device(trained, hurry, tmp_path):
    case, run = trained
    hurry()
    with no_stray_tensors():
        case.train(case.half, out=tmp_path, replicas=1)
        values = torchkrl.load(tmp_path).value(observations(run))
    assert np.isfinite(values).all()


def test_the_device_check_can_fail():
    given = torch.ones(3)
    with pytest.raises(AssertionError, match="without a device"), no_stray_tensors():
        given[torch.arange(2)]


@pytest.mark.cuda
def test_it_trains_on_a_gpu(trained, tmp_path, gpu):
    case, run = trained
    case.train(case.half, out=tmp_path, device=gpu)
    resumed = torchkrl.resume(tmp_path, transitions=2 * case.half)
    assert all(buffer.device.type == gpu for buffer in resumed.learner.buffers())
    points = observations(run)
    values = torchkrl.load(tmp_path).value(points)
    np.testing.assert_allclose(values, resumed.policy().value(points), 1e-5, 1e-5)
