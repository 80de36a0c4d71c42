"""The training loop: gather, update, report, save."""

import json
import logging
import time
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from tqdm import tqdm

from torchkrl.envs.base import IN_ENVIRONMENT
from torchkrl.errors import EnvironmentFailure, TorchKRLError
from torchkrl.training.folder import (
    BEST,
    LAST,
    LOG,
    METRICS,
    REPORT,
    SUMMARY,
    WriteDenied,
    write_atomically,
    writing,
)
from torchkrl.training.handed import Handed
from torchkrl.training.interrupts import Interrupted, deferred_signals
from torchkrl.training.journal import write_logs
from torchkrl.training.rollouts import Rollouts
from torchkrl.training.run import Run

logger = logging.getLogger(__name__)

SHOWN = ("eval_return", "score", "features")


class Loop:
    """Trains a run to the end of its budget. The caller has claimed `run.folder`, if it is set."""

    def __init__(self, run: Run) -> None:
        self.run, self.saved_at = run, time.monotonic()
        self.updating = False  # While it is, the learner and the source disagree.
        self.on_rig = isinstance(run.source, Handed)
        self.behind: set[str] = set()  # The files whose last write was denied.
        if run.folder is not None:
            # Lightning takes seconds to import, and a run that writes nothing has no use for it.
            from torchkrl.training.fabric import make_fabric

            self.fabric = make_fabric(run)

    def fit(self) -> None:
        run = self.run
        _, limit, unit = run.source.spent()
        # A rig's trials are on disk already, and its own handler may have a heater to switch off.
        with deferred_signals(leave_users=self.on_rig) as signals:
            self._begin()
            run.learner.warm_up()
            self.bar = tqdm(
                desc=run.learner.name,
                total=limit,
                initial=self._used(),
                unit=unit,
                disable=not run.settings.progress,
            )
            try:
                concluded = self._train(signals)
            finally:
                self.bar.close()
                run.source.close()
                for writer in self.fabric.loggers if run.folder else ():
                    writer.finalize("finished")
            if concluded:
                self._summarise()
            if signals:
                raise Interrupted(signals[0], f"Stopped.{self._how_to_resume()}")

    def _summarise(self) -> None:
        run = self.run
        for warning in run.findings["warnings"]:
            logger.warning("Warning: %s", warning)
        if run.folder is not None:
            summary = json.dumps(run.summary, indent=2) + "\n"
            with self._unless_denied(SUMMARY):
                write_atomically(run.folder / SUMMARY, summary.encode())

    def _begin(self) -> None:
        run = self.run
        unfinished = not run.source.finished()
        if unfinished and run.has_reported() and not run.report_is_due():
            # An extended run drops its closing report, to equal one that never stopped there.
            run.metrics.reports.pop()
        self._save()
        self._write_metrics()
        if run.folder is not None and unfinished:
            for name in (SUMMARY, REPORT):  # They would speak for a model that is gone.
                with self._unless_denied(name), writing(run.folder / name):
                    (run.folder / name).unlink(missing_ok=True)

    def _train(self, signals: list[int]) -> bool:
        """Whether the run has concluded."""
        run, concluded = self.run, False
        try:
            # A rig has no later call that would report on a trial that it has learned.
            while not signals or (self.on_rig and run.source.finished()):
                finished = run.source.finished()
                if finished and not run.has_reported():
                    with torch.no_grad():
                        run.learner.finish()
                if run.updates and (finished or run.report_is_due()) and not run.has_reported():
                    self._report()
                if finished:
                    run.conclude()
                    concluded = True
                    break
                self._save_if_due()
                self._update(signals)
        except TorchKRLError as error:
            if self.updating or run.folder is None:
                raise
            self._save(closing=True)
            mend = " Mend it first." if isinstance(error, EnvironmentFailure) else ""
            error.args = (
                f"{error} The transitions so far are saved.{mend}{self._how_to_resume()}",
            )
            raise
        except BaseException as stop:
            if IN_ENVIRONMENT in getattr(stop, "__notes__", ()) and run.folder is not None:
                self._save(closing=True)
                logger.warning("The transitions so far are saved.%s", self._how_to_resume())
            raise
        self._save(closing=True)
        return concluded

    @torch.no_grad()
    def _update(self, signals: list[int]) -> None:
        run, started = self.run, time.perf_counter()
        best = run.source.try_policy(run.learner, run.updates, lambda: bool(signals))
        if best and run.settings.keep_best:
            self._save(BEST)
        if not signals:
            run.source.collect(run.learner, lambda: bool(signals))
        if not signals:
            run.train_seconds += time.perf_counter() - started
            self._save_if_due()  # Slow steps on a rig then outlive an update that fails.
            self.updating, started = True, time.perf_counter()
            run.learner.update(run.source.gather(run.learner))
            self.updating, run.updates = False, run.updates + 1
        run.train_seconds += time.perf_counter() - started
        self.bar.update(self._used() - self.bar.n)

    def _used(self) -> int:
        used, limit, _ = self.run.source.spent()
        return min(int(used.min()), limit)

    def _report(self) -> None:
        run = self.run
        run.report()
        means = {name: column.nanmean() for name, column in run.metrics.last().items()}
        known = {name: float(mean) for name, mean in means.items() if not mean.isnan()}
        del known["replica"]
        self.bar.set_postfix({name: f"{known[name]:.4g}" for name in SHOWN if name in known})
        if run.folder is not None:
            self.fabric.log_dict(known, step=run.updates)
            path = run.folder / METRICS
            if METRICS in self.behind:
                self._write_metrics()
            else:
                with self._unless_denied(METRICS), writing(path), path.open("ab") as file:
                    file.write(run.metrics.csv(-1).encode())

    def _write_metrics(self) -> None:
        if (folder := self.run.folder) is not None:
            with self._unless_denied(METRICS):
                write_atomically(folder / METRICS, self.run.metrics.csv().encode())

    @contextmanager
    def _unless_denied(self, name: str) -> Iterator[None]:
        """Training goes on without a file that a checkpoint can make again."""
        try:
            yield
        except WriteDenied as error:
            if name not in self.behind:
                again = "The next trial" if self.on_rig else "`torchkrl resume`"
                logger.warning("%s Nothing is lost. %s brings it up to date.", error, again)
            self.behind.add(name)
        else:
            self.behind.discard(name)

    def _save_if_due(self) -> None:
        if time.monotonic() - self.saved_at >= self.run.settings.checkpoint_seconds:
            self._save()

    def _save(self, name: str = LAST, closing: bool = False) -> None:
        run = self.run
        if run.folder is not None:
            self.fabric.save(run.folder / name, run.state())
            if closing and METRICS in self.behind:
                self._write_metrics()
            if closing and isinstance(run.source, Rollouts) and run.source.journal:
                with self._unless_denied(LOG):
                    write_logs(run.folder, run.source.journal[0], run.learner.task)
        self.saved_at = time.monotonic()

    def _how_to_resume(self) -> str:
        folder = self.run.folder
        if self.on_rig:
            return f" Call end_trial again, or continue with: torchkrl.Rig.open({str(folder)!r})"
        return f" Continue with: torchkrl resume {folder}" if folder else ""
