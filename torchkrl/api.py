"""The verbs of the command line, as functions."""

from collections.abc import Callable
from contextlib import nullcontext
from pathlib import Path
from typing import Any

from torchkrl.envs import Environment
from torchkrl.errors import InputError, check_choice, check_count
from torchkrl.learners import Learner
from torchkrl.policies import Policy
from torchkrl.training import checkpoint
from torchkrl.training.folder import LAST, claimed
from torchkrl.training.metrics import cell
from torchkrl.training.run import Run
from torchkrl.training.settings import KEYS, MAX_EVAL_EPISODES, Settings


def train(
    learner: Learner, env: Environment, *, out: str | Path | None = None, **settings: Any
) -> Run:
    """Train a copy of `learner`, and return the run, with its `policy()` and `summary`.

    `out` is a new run folder; without it nothing is written. docs/configuration.md lists the
    settings, such as `episodes`, `transitions`, `seed` and `replicas`.
    """
    return start(prepare(learner, env, settings), None if out is None else Path(out))


def prepare(learner: Learner, env: Environment, settings: dict[str, Any]) -> Run:
    for name in settings:
        check_choice("setting", name, KEYS)
    if not isinstance(learner, Learner) or not isinstance(env, Environment):
        raise InputError(
            "train needs a learner and then an environment, as in "
            f"train(KernelTD(), Pendulum()), not {learner!r} and {env!r}."
        )
    return Run(learner, env, Settings(**settings))


def start(run: Run, folder: Path | None, on_claim: Callable[[], None] = lambda: None) -> Run:
    with nullcontext() if folder is None else claimed(folder, new=True):
        on_claim()
        return _fit(run, folder)


def resume(run: str | Path, **changes: Any) -> Run:
    """Continue a run in its folder, or with a larger `episodes` or `transitions` extend it.

    Any checkpoint but a folder's last continues in a new folder, named as the file.
    """
    path = checkpoint.locate(run)
    if not path.absolute().match(LAST):
        return start(_reopen(path, changes), path.with_name(f"{path.stem}-resumed"))
    folder = Path(run) if Path(run).is_dir() else path.absolute().parents[1]
    with claimed(folder, new=False):
        return _fit(_reopen(path, changes), folder)


def _reopen(path: Path, changes: dict[str, Any]) -> Run:
    run = Run.open(path, **changes)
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


def evaluate(run: str | Path, episodes: int | None = None) -> dict[str, list[float | None]]:
    """Each replica's mean return, and the environment's other measures. Changes no file."""
    if episodes is not None:
        check_count("episodes", episodes, most=MAX_EVAL_EPISODES)
    opened = Run.open(run, device="auto")
    episodes = episodes or opened.settings.eval_episodes or Settings.eval_episodes
    measures = opened.evaluate(episodes)
    return {name: [cell(name, x) for x in values.tolist()] for name, values in measures.items()}


def load(run: str | Path, replica: int = 0) -> Policy:
    """One replica's policy, on the CPU, from a run folder or a checkpoint file."""
    return Run.open(run, device="cpu").policy(replica)
