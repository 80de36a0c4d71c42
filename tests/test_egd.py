import shutil
import tracemalloc
from pathlib import Path

import numpy as np
import pytest
import torch
from graphs import captured, solve_by_replay
from lasso_problems import (
    FAMILIES,
    exact_solution,
    generic,
    kernel_problem,
    relative_gap,
    zeros_and_ones,
)
from sklearn.datasets import load_diabetes
from sklearn.linear_model import lars_path
from watchers import HostReads, no_stray_tensors

import torchkrl
from torchkrl import EGD, InputError, Status
from torchkrl.lasso import numba_backend, torch_backend
from torchkrl.lasso.problem import Problems

CUDA = pytest.param("cuda", marks=pytest.mark.cuda)


@pytest.fixture(params=["numba", "screened", "torch", CUDA])
def solve(request, gpu, monkeypatch):
    """EGD from arrays to arrays, on each back end. Only a large problem is screened unasked."""
    backend = "numba" if request.param in ("numba", "screened") else "torch"
    device = gpu if request.param == "cuda" else "cpu"
    if request.param == "screened":
        monkeypatch.setattr(numba_backend, "SCREENED_ENTRIES", 0)

    def move(value):
        return torch.tensor(value, device=device) if isinstance(value, np.ndarray) else value

    def call(*arguments, **keywords):
        result = EGD(backend)(*map(move, arguments), **{k: move(v) for k, v in keywords.items()})
        arrays = {k: v if v is None else v.cpu().numpy() for k, v in vars(result).items()}
        return type(result)(**arrays)

    return call


def problem(seed, rows=20, columns=40):
    rng = np.random.default_rng(seed)
    return rng.normal(size=(rows, columns)), rng.normal(size=rows)


@pytest.mark.parametrize("family", FAMILIES)
def test_the_duality_gap_closes_on_degenerate_problems(solve, family):
    # Deeper on wide kernels, weights pass 1e3 and float64 cannot resolve a gap of 1e-9.
    wide = family.__name__ == "wide_kernels"
    depths = np.array([0.5, 0.1, 0.01, 0.003] if wide else [0.5, 0.1, 0.01, 1e-4, 0])
    for seed in range(12):
        x, y = family(np.random.default_rng(1000 + seed))
        lams = depths * np.abs(x.T @ y).max()
        result = solve(x, y, lams)
        assert (result.status == Status.LAMBDA_MIN).all()
        assert (result.lam == lams).all()
        for weights, lam in zip(result.weights, lams, strict=True):
            assert relative_gap(x, y, weights, lam) < 1e-9


@pytest.mark.parametrize(
    ("rows", "columns", "width"), [(40, 340, 0.15), (300, 500, 0.05), (300, 500, 0.4)]
)
def test_screening_follows_the_same_path_as_the_torch_back_end(rows, columns, width):
    x, y = kernel_problem(np.random.default_rng(rows), rows, columns, width)
    x = np.hstack([x, x[:, :50], -x[:, 20:70]])
    lams = np.array([0.3, 0.02, 1e-3]) * np.abs(x.T @ y).max()
    given = [torch.tensor(part) for part in (x, y, lams)]
    screened, plain = (EGD(backend)(*given) for backend in ("numba", "torch"))
    np.testing.assert_allclose(
        screened.weights.numpy() @ x.T, plain.weights.numpy() @ x.T, atol=1e-6
    )
    for weights, lam in zip(screened.weights.numpy(), lams, strict=True):
        assert relative_gap(x, y, weights, lam) < 1e-9


def awkward_problem(kind):
    rng = np.random.default_rng(11)
    x, y = kernel_problem(rng, 90, 700, 0.12)
    penalty = rng.uniform(0.9, 1.1, 700)
    if kind == "dense":
        x = rng.normal(size=x.shape)
    if kind == "uneven":
        units = 10 ** rng.uniform(-6, 6, 700)
        x, penalty = x * units, penalty * units
    if kind == "faint tails":  # Each is left out of the rough products, but together they count.
        x = x + 0.9e-4 * x.max(0) * rng.choice([0, 1], 700)
    if kind == "near twins":  # Many are at the bound together.
        x, penalty = x[:, :140].repeat(5, 1) * rng.normal(1, 2e-3, x.shape), np.ones(700)
    return x, y, penalty


@pytest.mark.parametrize("kind", ["local", "dense", "uneven", "faint tails", "near twins"])
def test_screening_misses_no_event(kind, monkeypatch):
    x, y, penalty = map(torch.tensor, awkward_problem(kind))
    given = {"penalty": penalty, "max_steps": 60, "return_path": True}
    screened = EGD("numba")(x, y, **given)
    monkeypatch.setattr(numba_backend, "SCREENED_ENTRIES", x.numel() + 1)
    plain = EGD("numba")(x, y, **given)
    np.testing.assert_allclose(screened.path_lam, plain.path_lam, rtol=1e-9)
    # No difference at all would mean that screening had failed, and the plain descent taken over.
    assert 0 < ((screened.path_weights - plain.path_weights) * penalty).abs().max() < 1e-8


def test_many_targets_share_their_features_and_no_square_matrix_is_made():
    x, y = kernel_problem(np.random.default_rng(0), 400, 4000, 0.1)
    EGD()(torch.ones(1, 1), torch.ones(1))
    tracemalloc.start()  # It sees the arrays of NumPy and Numba.
    EGD()(torch.tensor(x), torch.tensor(y).repeat(8, 1), max_steps=20)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert 8 * 8 * 4000 < peak < x.nbytes


def test_a_tie_that_other_solvers_get_wrong(solve):
    weights = solve(np.eye(3), np.array([2.0, 2, 1]), 0.1).weights
    np.testing.assert_allclose(weights, [1.9, 1.9, 0.9])


def test_the_first_of_equal_columns_is_used(solve):
    x, y = problem(0, columns=8)
    weights = solve(np.hstack([x, x]), y, 0.1).weights
    assert weights[:8].any()
    assert not weights[8:].any()


@pytest.mark.parametrize("seed", range(6))
def test_the_path_matches_scikit_learn(solve, seed):
    x, y = generic(np.random.default_rng(seed))
    floor = 0.01 * np.abs(x.T @ y).max()
    alphas, _, coefficients = lars_path(x, y, method="lasso", alpha_min=floor / len(y))
    result = solve(x, y, floor, return_path=True)
    np.testing.assert_allclose(result.path_lam, alphas * len(y), rtol=1e-8)
    np.testing.assert_allclose(result.path_weights, coefficients.T, atol=1e-8)


def test_the_published_order_on_the_diabetes_data(solve):
    x, y = load_diabetes(return_X_y=True)
    result = solve(x, y - y.mean(), return_path=True)
    used = result.path_weights != 0
    entered = np.nonzero(used[1:] & ~used[:-1])[1] + 1
    left = np.nonzero(~used[1:] & used[:-1])[1] + 1
    assert (result.steps, list(entered), list(left)) == (
        12,
        [3, 9, 4, 7, 2, 10, 5, 8, 6, 1, 7],
        [7],
    )


def test_penalties_and_masks(solve):
    x, y = problem(1)
    rng = np.random.default_rng(1)
    penalty, mask = rng.uniform(0.2, 3, 40), rng.random(40) < 0.6
    weights = solve(x, y, 0.3, penalty=penalty, mask=mask).weights
    assert not weights[~mask].any()
    assert relative_gap(x[:, mask], y, weights[mask], 0.3, penalty[mask]) < 1e-12


@pytest.mark.parametrize(
    ("rule", "status", "measure"),
    [
        ({"residual_ratio": 0.4}, Status.RESIDUAL_RATIO, "residual"),
        ({"lambda_ratio": 0.2}, Status.LAMBDA_MIN, "lam"),
        ({"max_active": 5}, Status.MAX_ACTIVE, "active"),
        ({"max_active": 0}, Status.MAX_ACTIVE, "active"),
        ({"max_steps": 3}, Status.MAX_STEPS, "steps"),
    ],
)
def test_each_stop_rule_ends_exactly_and_on_the_path(solve, rule, status, measure):
    x, y = problem(2)
    result = solve(x, y, **rule)
    reached = {
        "residual": np.linalg.norm(y - x @ result.weights) / np.linalg.norm(y),
        "lam": result.lam / np.abs(x.T @ y).max(),
        "active": np.count_nonzero(result.weights),
        "steps": result.steps,
    }
    assert result.status == status
    assert reached[measure] == pytest.approx(*rule.values(), rel=1e-10)
    assert relative_gap(x, y, result.weights, result.lam) < 1e-12


def test_a_feature_freezes_when_its_total_weight_reaches_zero(solve):
    frozen_in_all = 0
    for seed in range(20):
        x, y = (zeros_and_ones if seed % 2 else generic)(np.random.default_rng(seed))
        base = np.random.default_rng(seed).normal(0, 0.1, x.shape[1]) * (np.arange(x.shape[1]) % 2)
        weights = solve(x, y, 0.05, base_weights=base).weights
        frozen = (base != 0) & (base + weights == 0)
        frozen_in_all += frozen.sum()
        assert ((base + weights) * base >= 0).all()
        rest = y - x[:, frozen] @ weights[frozen]
        assert relative_gap(x[:, ~frozen], rest, weights[~frozen], 0.05) < 1e-10
    assert frozen_in_all > 20


def test_batches_broadcast_and_equal_their_parts(solve):
    rng = np.random.default_rng(3)
    x, y, lam = rng.normal(size=(3, 8, 12)), rng.normal(size=(2, 1, 8)), rng.random((2, 3))
    result = solve(x, y, lam, return_path=True)
    np.testing.assert_array_equal(result.path_weights[:, :, -1], result.weights)
    for i, j in np.ndindex(2, 3):
        alone = solve(x[j], y[i, 0], lam[i, j])
        np.testing.assert_allclose(result.weights[i, j], alone.weights, atol=1e-12)
    assert solve(x[:0], y[0, 0]).weights.shape == (0, 12)


def test_a_large_lambda_gives_zero(solve):
    result = solve(*problem(4), 1e6)
    assert (result.lam, result.steps, result.status) == (1e6, 0, Status.LAMBDA_MIN)
    assert not result.weights.any()


def test_float32_in_and_out(solve):
    x, y = (part.astype(np.float32) for part in problem(5))
    weights = solve(x, y, 0.5).weights
    assert weights.dtype == np.float32
    assert relative_gap(x.astype(float), y.astype(float), weights, 0.5) < 1e-6


def assert_exact(x, y, weights, lam, penalty=None):
    penalty = np.ones(len(weights)) if penalty is None else penalty
    exact = exact_solution(x, y, np.sign(weights), lam, penalty)
    assert exact is not None
    np.testing.assert_allclose(weights, exact, rtol=1e-5)


@pytest.mark.parametrize("factor", [1e10, 1e15, 1e30, 1e100])
@pytest.mark.parametrize("through", ["column", "penalty"])
def test_one_feature_far_stronger_than_the_rest(solve, factor, through):
    (x, y), penalty = problem(9, 20, 30), np.ones(30)
    if through == "column":
        x[:, 3] *= factor
    else:
        penalty[3] /= factor
    result = solve(x, y, 2.0, penalty=penalty)
    assert (result.status, result.lam) == (Status.LAMBDA_MIN, 2)
    assert_exact(x, y, result.weights, 2.0, penalty)


@pytest.mark.parametrize(
    ("x_scale", "y_scale"),
    [(1e-200, 1), (1, 1e-200), (1e-200, 1e-200), (1e-160, 1e-140), (1e200, 1), (1e200, 1e200)],
)
def test_the_units_change_nothing(solve, x_scale, y_scale):
    x, y = problem(10, 12, 8)
    lam = x_scale * y_scale if x_scale != y_scale else 0.0
    result = solve(x * x_scale, y * y_scale, lam)
    assert (result.status, result.lam) == (Status.LAMBDA_MIN, lam)
    assert_exact(x * x_scale, y * y_scale, result.weights, lam)


@pytest.mark.parametrize(
    "rule", [{}, {"max_active": 4}, {"residual_ratio": 0.8}, {"lambda_ratio": 1e-25}]
)
def test_columns_of_all_sizes_follow_the_exact_path(solve, rule):
    for seed in range(3):
        x, y = problem(seed, 9, 6)
        even = x.copy()
        x *= 10.0 ** np.random.default_rng(seed).uniform(-25, 25, 6)
        both = solve(np.stack([x, even]), y, return_path=True, **rule)
        assert (both.status < Status.MAX_STEPS).all()
        np.testing.assert_allclose(both.weights[1], solve(even, y, **rule).weights, atol=1e-12)
        lams, knots = both.path_lam[0], both.path_weights[0]
        assert lams[0] == pytest.approx(np.abs(x.T @ y).max())
        for i in np.nonzero(lams[1:] < 0.99 * lams[:-1])[0]:
            assert_exact(x, y, (knots[i] + knots[i + 1]) / 2, (lams[i] + lams[i + 1]) / 2)
        if "residual_ratio" in rule and both.status[0] == Status.RESIDUAL_RATIO:
            assert np.linalg.norm(y - x @ both.weights[0]) == pytest.approx(0.8 * np.linalg.norm(y))
        if not rule:
            assert_exact(x, y, both.weights[0], 0)


def test_scales_too_far_apart_to_resolve_say_so(solve):
    x, y = problem(9, 20, 30)
    x[:, 3] *= 1e250
    assert solve(x, y, 2.0).status == Status.INEXACT


SOLVE_A_TIE = """import torch, torchkrl
print(torchkrl.EGD("numba")(torch.eye(3), torch.tensor([2.0, 2, 1]), 0.5).weights.tolist())"""


def test_the_compiled_back_end_runs_as_plain_python(python, monkeypatch):
    monkeypatch.setenv("NUMBA_DISABLE_JIT", "1")
    assert python("-c", SOLVE_A_TIE).stdout == "[1.5, 1.5, 0.5]\n"


@pytest.mark.slow
def test_the_compiled_cache_sees_a_change_in_any_file(python, tmp_path):
    shutil.copytree(Path(torchkrl.__file__).parent, tmp_path / "torchkrl")
    assert python("-c", SOLVE_A_TIE).stdout == "[1.5, 1.5, 0.5]\n"
    with (tmp_path / "torchkrl/lasso/problem.py").open("a") as file:
        file.write("PARALLEL = 2.0\n")  # No feature can enter.
    assert python("-c", SOLVE_A_TIE).stdout == "[0.0, 0.0, 0.0]\n"


def test_a_hopeless_problem_says_so(solve):
    points = np.linspace(0, 1, 14)
    x = np.exp(-((points[:, None] - points) ** 2))
    y = np.random.default_rng(0).normal(size=14)
    lam = 1e-8 * np.abs(x.T @ y).max()
    result = solve(x, y, lam)
    assert relative_gap(x, y, result.weights, lam) > 1e-9
    assert result.status == Status.INEXACT


@pytest.mark.parametrize("backend", ["numba", "torch"])
def test_inputs_stay_as_they_were_and_no_tensor_strays(backend):
    x, y = map(torch.tensor, problem(6))
    given = {"penalty": x[0].abs() + 1, "mask": x[1] > -1, "base_weights": x[2] / 10}
    inputs = [x.requires_grad_(), y, *given.values()]
    before = [tensor.clone() for tensor in inputs]
    with no_stray_tensors():
        result = EGD(backend)(x, y, 0.1, residual_ratio=0.1, return_path=True, **given)
    assert result.weights.any()
    assert all(map(torch.equal, inputs, before))


def test_threads_change_nothing():
    x = torch.randn(50, 40, 200, dtype=torch.float64, generator=torch.Generator().manual_seed(0))
    one = EGD()(x, x.sum(-1), 1.0).weights
    torch.set_num_threads(3)
    try:
        assert torch.equal(EGD()(x, x.sum(-1), 1.0).weights, one)
    finally:
        torch.set_num_threads(1)


def test_the_torch_back_end_waits_for_the_device_at_most_once_in_eight_steps():
    x, y = map(torch.tensor, problem(7, 80, 200))
    with HostReads() as reads:
        result = EGD("torch")(x, y)
    assert 0 < reads.count <= result.steps / 8


@pytest.mark.parametrize("device", ["cpu", CUDA])
@pytest.mark.parametrize(
    "rules",
    [
        {},
        {"max_steps": 7},
        {"residual_ratio": 0.3, "max_active": 9, "freezes": True, "finest": 1e-4},
    ],
)
def test_one_captured_step_replays_the_whole_descent(device, gpu, rules):
    """Every branch that a step can take on the host is in one of `rules`."""
    generator, device = torch.Generator().manual_seed(0), gpu if device == "cuda" else device
    x, y, base = (
        torch.randn(shape, dtype=torch.float64, generator=generator).to(device)
        for shape in [(3, 12, 30), (3, 2, 12), (3, 2, 30)]
    )
    penalty, base = torch.ones_like(base), base / 9 * rules.get("freezes", 0)
    problems = Problems(x, y, penalty, penalty > 0, base, y[..., 0] * 0, 0.01, 0.0, 30, 99, False)
    problems = problems._replace(**rules)
    replayed, eager = solve_by_replay(problems, knots=5), torch_backend.solve(problems, 5)
    assert eager.steps.max() > 6
    for first, second in zip(replayed, eager, strict=True):
        torch.testing.assert_close(first, second.flatten(0, 1))


@pytest.mark.parametrize(
    "step",
    [
        float,
        bool,
        torch.nonzero,
        torch.Tensor.tolist,
        lambda x: x[x > 0],
        lambda x: x.new_tensor([1.0]),
    ],
)
def test_a_step_that_needs_the_host_is_not_captured(step):
    with pytest.raises(AssertionError, match="host"):
        captured(lambda: step(torch.ones(1)), torch.device("cpu"))


X, Y = problem(8, 4, 3)


@pytest.mark.parametrize(
    ("arguments", "keywords", "message"),
    [
        ((np.where(X > 1, np.nan, X), Y), {}, "features hold NaN"),
        ((np.where(X > 1, np.inf, X), 0 * Y), {"mask": np.zeros(3, bool)}, "features hold NaN"),
        ((X, np.array([1, 2, np.nan, 4])), {}, r"targets hold NaN .* \[2\]"),
        ((X * 1e200, Y * 1e200), {"max_active": 1}, "Rescale"),
        ((X * 1e-200, Y * 1e-200), {"max_active": 1}, "Rescale"),
        ((X * 1e-200, Y * 1e200), {}, "Rescale"),
        ((X * 1e200, Y * 1e-200), {}, "Rescale"),
        ((np.float32(X * 1e-30), np.float32(Y * 1e30)), {}, "too small for torch.float32"),
        ((np.float32(X * 1e30), np.float32(Y * 1e-30)), {}, "too small for torch.float32"),
        ((np.float32(X * 1e30), np.float32(Y * 1e30)), {"max_steps": 1}, "torch.float32"),
        ((X, Y[:3]), {}, r"\[4, 3\] and \[3\]"),
        ((X.astype(int), Y), {}, "float32 or float64"),
        ((X.tolist(), Y), {}, "must be a tensor"),
        ((X, Y, -1.0), {}, "lambda_min"),
        ((X, Y, float("nan")), {}, "lambda_min"),
        ((X, Y), {"penalty": np.zeros(3)}, "penalty must be finite and positive"),
        ((X, Y), {"penalty": np.ones(4)}, "each of the 3 features"),
        ((X, Y), {"base_weights": np.full(3, np.nan)}, "base_weights"),
        ((X, Y), {"residual_ratio": 2}, "residual_ratio"),
        ((X, np.ones((2, 4)), np.ones(3)), {}, "do not broadcast"),
    ],
)
def test_bad_input_is_named(solve, arguments, keywords, message):
    with pytest.raises(InputError, match=message):
        solve(*arguments, **keywords)
