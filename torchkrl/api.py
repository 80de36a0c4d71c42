"""The verbs of the command line, as functions."""

from collections.abc import Callable
from contextlib import nullcontext
from pathlib import Path
from typing import Any

from torchkrl.envs import Environment, Gym
from torchkrl.errors import InputError, check_choice, check_count
from torchkrl.learners import Learner
from torchkrl.policies import Policy
from torchkrl.training import checkpoint
from torchkrl.training.folder import LAST, claimed, write_atomically
from torchkrl.training.metrics import cell
from torchkrl.training.run import Run
from torchkrl.training.settings import KEYS, MAX_EVAL_EPISODES, Settings


def train(learner: Learner, env: Any, *, out: str | Path | None = None, **settings: Any) -> Run:
    """Train a copy of `learner`, and return the run, with its `policy()` and `summary`.

    `env` is one of torchkrl's environments, or a Gymnasium id, environment or function that makes
    one. `out` is a new run folder; without it nothing is written. docs/configuration.md lists the
    settings, such as `episodes`, `transitions`, `seed` and `replicas`.
    """
    return start(prepare(learner, env, settings), None if out is None else Path(out))


def _environment(env: Any) -> Environment:
    if isinstance(env, Environment):
        return env
    if isinstance(env, type) and issubclass(env, Environment):
        raise InputError(f"Give an environment, not its class: {env.__name__}().")
    return Gym(env) if isinstance(env, str) else Gym(source=env)


def prepare(learner: Learner, env: Any, settings: dict[str, Any]) -> Run:
    """A new run, with all its input checked."""
    for name in settings:
        check_choice("setting", name, KEYS)
    if not isinstance(learner, Learner):
        raise InputError(f"train needs a learner first, such as KernelTD(), not {learner!r}.")
    run = Run(learner, _environment(env), Settings(**settings))
    run.source.prepare(run.learner)
    return run


def start(run: Run, folder: Path | None, on_claim: Callable[[], None] = lambda: None) -> Run:
    with nullcontext() if folder is None else claimed(folder, new=True):
        on_claim()
        return _fit(run, folder)


def resume(run: str | Path, *, env: Any = None, **changes: Any) -> Run:
    """Continue a run in its folder, or with a larger `episodes` or `transitions` extend it.

    `env` is needed where the run trained on a Python object. Any checkpoint but a folder's last
    continues in a new folder beside it.
    """
    path = checkpoint.locate(run)
    if not path.absolute().match(LAST):
        return start(_reopen(path, env, changes), path.with_name(f"{path.stem}-resumed"))
    folder = Path(run) if Path(run).is_dir() else path.absolute().parents[1]
    with claimed(folder, new=False):
        return _fit(_reopen(path, env, changes), folder)


def _reopen(path: Path, env: Any, changes: dict[str, Any]) -> Run:
    run = Run.open(path, env and _environment(env), **changes)
    run.source.prepare(run.learner)
    used, limit, unit = run.source.spent()
    if used.max() > limit:
        raise InputError(
            f"The run has already used {int(used.max())} {unit}s, so train.{unit}s={limit} "
            "is too few. Give a larger budget, or none."
        )
    return run


def _fit(run: Run, folder: Path | None) -> Run:
    # Lightning and matplotlib take seconds to import, and only training needs them.
    from torchkrl.training.loop import Loop

    run.folder = folder
    Loop(run).fit()
    if folder is not None and run.settings.figures:
        from torchkrl.plots import draw_run

        draw_run(run, folder / "figures")
    return run


def evaluate(
    run: str | Path, episodes: int | None = None, env: Any = None
) -> dict[str, list[float | None]]:
    """Each replica's mean return and other measures, on the run's environment or on `env`."""
    if episodes is not None:
        check_count("episodes", episodes, most=MAX_EVAL_EPISODES)
    opened = Run.open(run, device="auto")
    episodes = episodes or opened.settings.eval_episodes or Settings.eval_episodes
    measures = opened.evaluate(episodes, env and _environment(env))
    if not measures:
        raise InputError(
            "This run learned from a log, so there is nothing to evaluate on. Name an "
            "environment, as in: torchkrl evaluate RUN env=gym env.id=Pendulum-v1"
        )
    return {name: [cell(name, x) for x in values.tolist()] for name, values in measures.items()}


def load(run: str | Path, replica: int = 0) -> Policy:
    """One replica's policy, on the CPU, from a run folder or a checkpoint file."""
    return Run.open(run, device="cpu").policy(replica)


def plot(*runs: str | Path, out: str | Path | None = None) -> list[dict[str, Any]]:
    """Draw a run's figures again, or compare the runs in several folders or a sweep's.

    Writes into `out`, or else the first folder. Returns the comparison's table, if there is one.
    """
    from torchkrl.plots import draw_run
    from torchkrl.plots.sweep import draw_sweep, find_runs

    paths, first = [Path(run) for run in runs], Path(runs[0])
    if len(paths) == 1 and (first.is_file() or (first / LAST).exists()):
        home = (
            first
            if first.is_dir()
            else first.absolute().parents[first.parent.name == "checkpoints"]
        )
        draw_run(Run.open(first, device="cpu"), Path(out or home / "figures"))
        return []
    return draw_sweep(
        find_runs(paths), Path(out or first / "figures"), Path(out or first) / "summary.csv"
    )


def export_policy(
    run: str | Path,
    format: str,
    out: str | Path,
    *,
    max_features: int | None = None,
    replica: int = 0,
    env: Any = None,
) -> dict[str, float]:
    """Write a policy as "c", "onnx" or "torch". Returns what shrinking it cost, if it was shrunk.

    That cost includes the return on the run's environment, or on `env`, unless evaluation is off.
    """
    from torchkrl import export

    export.check_format(format)
    if max_features is not None:
        check_count("max_features", max_features, most=2000)
    if Path(out).is_dir() or Path(out).suffix == ".ckpt":
        raise InputError(f"{out} is a folder or a checkpoint. Give --out the name of a new file.")
    opened = Run.open(run, device="cpu")
    policy = opened.policy(replica)
    cost: dict[str, float] = {}
    if not opened.updates:
        raise InputError(f"{run} has learned nothing yet. Continue it with `torchkrl resume`.")
    small = max_features is None or (
        hasattr(policy.controller, "options")
        and opened.learner.feature_counts()[replica] <= max_features
    )
    if not small and max_features is not None:
        student, cost = export.shrink(opened.learner, replica, max_features)
        episodes = opened.settings.eval_episodes or (Settings.eval_episodes if env else 0)
        if episodes and (env or opened.env.is_available()):
            for name, act in (("return_before", policy.controller), ("return_after", student)):
                measures = opened.evaluate(episodes, env and _environment(env), act)
                cost[name] = float(measures["eval_return"])
        policy = Policy(student, policy.task, policy.device)
    write_atomically(Path(out), export.render(policy, format))
    return cost
