"""The training loop: gather, update, report, save."""

import json
import logging
import time

import torch
from tqdm import tqdm

from torchkrl.errors import EnvironmentFailure
from torchkrl.training.fabric import make_fabric
from torchkrl.training.folder import BEST, LAST, METRICS, SUMMARY, write_atomically, writing
from torchkrl.training.interrupts import Interrupted, deferred_signals
from torchkrl.training.journal import write_logs
from torchkrl.training.rollouts import Rollouts
from torchkrl.training.run import Run

SHOWN = ("eval_return", "score", "features")


class Loop:
    """Trains a run to the end of its budget. The caller has claimed `run.folder`, if it is set."""

    def __init__(self, run: Run) -> None:
        self.run, self.fabric = run, make_fabric(run)
        self.saved_at = time.monotonic()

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
                for logger in self.fabric.loggers:
                    logger.finalize("finished")
            if signals:
                raise Interrupted(signals[0], f"Stopped.{self._how_to_resume()}")
        for warning in run.findings["warnings"]:
            logging.getLogger(__name__).warning("Warning: %s", warning)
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
                if time.monotonic() - self.saved_at >= run.settings.checkpoint_seconds:
                    self._save()
                self._update(signals)
        except EnvironmentFailure as failure:
            self._save(closing=True)
            kept = " The transitions so far are saved. Mend it first." if run.folder else ""
            raise EnvironmentFailure(f"{failure}{kept}{self._how_to_resume()}") from failure
        self._save(closing=True)

    @torch.no_grad()
    def _update(self, signals: list[int]) -> None:
        run, started = self.run, time.perf_counter()
        best = run.source.try_policy(run.learner, run.updates, lambda: bool(signals))
        if best and run.settings.keep_best:
            self._save(BEST)
        transitions = None if signals else run.source.gather(run.learner, lambda: bool(signals))
        if transitions is not None:
            run.learner.update(transitions)
            run.updates += 1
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
        self.fabric.log_dict(known, step=run.updates)
        self.bar.set_postfix({name: f"{known[name]:.4g}" for name in SHOWN if name in known})
        if run.folder is not None:
            with writing(run.folder / METRICS), (run.folder / METRICS).open("ab") as file:
                file.write(run.metrics.csv(-1).encode())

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
