"""Opening a stored run to train on, so that whatever is new takes effect or is refused."""

import dataclasses
import logging
from pathlib import Path
from typing import Any

from torchkrl.components import plain
from torchkrl.envs import Environment, Gym, Log
from torchkrl.envs.adapt import as_environment, check_same_sizes
from torchkrl.errors import InputError
from torchkrl.training.recorded import Recorded
from torchkrl.training.run import Run

logger = logging.getLogger(__name__)


def reopen(path: Path, given: Any, changes: dict[str, Any]) -> tuple[Run, bool]:
    """The run on the `given` environment or its own, and whether it has to learn from the start."""
    stored = Run.open(path, **changes)
    env = stored.env if given is None else _stand_in(stored, given)
    run = stored if given is None else stored.on(env)
    if run.learner.needs_reward:
        env.check_reward()
    afresh = bool(run.updates) and _log_differs(stored, run)
    if isinstance(source := run.source, Recorded) and (afresh or not run.updates):
        # A budget that was the whole log is the whole of the new one.
        whole = source.exhausted and source.transitions[0] == run.settings.transitions
        budget = None if whole and "transitions" not in changes else run.settings.transitions
        settings = dataclasses.replace(run.settings, transitions=budget, episodes=None)
        run = Run(run.given, env, settings, objective=run.objective)
        if budget and budget < (total := len(source.env.recorded[0].states)):
            logger.warning("train.transitions=%d uses part of the log's %d.", budget, total)
    run.prepare()
    used, limit, unit = run.source.spent()
    if used.max() > limit:
        raise InputError(
            f"The run has already used {int(used.max())} {unit}s, so train.{unit}s={limit} "
            "is too few. Give a larger budget, or none."
        )
    if "episodes" in changes:
        run.source.check_pace()
    if given is not None and run.source.finished() and not isinstance(env, Log):
        logger.warning(
            "The budget is spent, so nothing is learned from this environment. To go on, give a "
            "larger train.%ss.",
            unit,
        )
    return run, afresh


def _stand_in(stored: Run, given: Any) -> Environment:
    env, old = as_environment(given), stored.env
    if isinstance(env, Gym) and isinstance(old, Gym) and env is not given:
        # A bare id, object or factory keeps the run's other settings, such as `replay`.
        kwargs = old.kwargs if env.id == old.id else None
        env = dataclasses.replace(old, id=env.id, source=env.source, kwargs=kwargs)
    ours, theirs = stored.learner.task, env.task()
    check_same_sizes(ours, theirs)
    if (ours.logged, ours.model is None) != (theirs.logged, theirs.model is None):
        raise InputError(
            f"This run learned from {old.name}, and cannot go on with {env.name}. Train a new "
            "run. A learner that acts can start from a log, with train.start_log."
        )
    fixed = [("actions", key) for key in ("low", "high", "choices")]
    fixed += [("observations", key) for key in ("angles", "pairs")]
    for kind, key in fixed if not ours.logged else ():
        was, now = (plain(getattr(getattr(task, kind), key), key) for task in (ours, theirs))
        if now and was != now:
            raise InputError(
                f"The run's {kind} have {key}={was}, and this environment's have {key}={now}. "
                "A run cannot change them: train a new one."
            )
    return env


def _log_differs(stored: Run, run: Run) -> bool:
    if not isinstance(run.source, Recorded):
        return False
    # What is in the files counts, and not where they are.
    anywhere = {"path": None, "holdout": None}
    was, now = (each.specs["env"]["settings"] | anywhere for each in (stored, run))
    unverified = run.source.digest is None and run is not stored
    return was != now or unverified or run.source.log_has_changed()
