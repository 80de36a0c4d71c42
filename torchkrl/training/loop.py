"""The training loop: gather, update, report, save."""

import json
import logging
import time

import torch
from tqdm import tqdm

from torchkrl.envs.base import IN_ENVIRONMENT
from torchkrl.errors import EnvironmentFailure, TorchKRLError
from torchkrl.training.folder import BEST, LAST, METRICS, SUMMARY, write_atomically, writing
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
        if run.folder is not None:
            # Lightning takes seconds to import, and a run that writes nothing has no use for it.
            from torchkrl.training.fabric import make_fabric

            self.fabric = make_fabric(run)

    def fit(self) -> None:
        run = self.run
        _, limit, unit = run.source.spent()
        with deferred_signals() as signals:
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
                self._train(signals)
            finally:
                self.bar.close()
                run.source.close()
                for writer in self.fabric.loggers if run.folder else ():
                    writer.finalize("finished")
            if signals:
                raise Interrupted(signals[0], f"Stopped.{self._how_to_resume()}")
        for warning in run.findings["warnings"]:
            logger.warning("Warning: %s", warning)
        if run.folder is not None:
            summary = json.dumps(run.summary, indent=2) + "\n"
            write_atomically(run.folder / SUMMARY, summary.encode())

    def _begin(self) -> None:
        run = self.run
        unfinished = not run.source.finished()
        if unfinished and run.has_reported() and not run.report_is_due():
            # An extended run drops its closing report, to equal one that never stopped there.
            run.metrics.reports.pop()
        self._save()
        if run.folder is not None:
            write_atomically(run.folder / METRICS, run.metrics.csv().encode())
            if unfinished:
                (run.folder / SUMMARY).unlink(missing_ok=True)

    def _train(self, signals: list[int]) -> None:
        run = self.run
        try:
            while not signals:
                finished = run.source.finished()
                if run.updates and (finished or run.report_is_due()) and not run.has_reported():
                    self._report()
                if finished:
                    run.conclude()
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
            with writing(run.folder / METRICS), (run.folder / METRICS).open("ab") as file:
                file.write(run.metrics.csv(-1).encode())

    def _save_if_due(self) -> None:
        if time.monotonic() - self.saved_at >= self.run.settings.checkpoint_seconds:
            self._save()

    def _save(self, name: str = LAST, closing: bool = False) -> None:
        run = self.run
        if run.folder is not None:
            self.fabric.save(run.folder / name, run.state())
            if closing and isinstance(run.source, Rollouts) and run.source.journal:
                write_logs(run.folder, run.source.journal[0], run.learner.task)
        self.saved_at = time.monotonic()

    def _how_to_resume(self) -> str:
        folder = self.run.folder
        return f" Continue with: torchkrl resume {folder}" if folder else ""
