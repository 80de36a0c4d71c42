"""The settings that trade a result's quality for time. They change no method and no format."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, replace
from typing import Any


@dataclass(frozen=True)
class Effort:
    """How long each search goes on. The defaults are those behind docs/results.md."""

    # Evaluation ends an episode here, in case the environment never does.
    longest_episode: int = 10_000
    # Of the Runge-Kutta method, in a step of the car on the hill.
    hill_substeps: int = 15
    # For a GP's hyperparameters: enough to converge from a fixed start, and from the last fit.
    fit_rounds: int = 40
    warm_fit_rounds: int = 12

    # A free run starts from so many rows, and goes on for as long as the plant needs, within these.
    warm_up_rows: int = 30
    shortest_free_run: int = 200
    longest_free_run: int = 5000
    # The search for a model's memory. Several readings share the order.
    longest_dead_time: int = 30
    most_order: int = 8
    most_curves: int = 4
    smoothing_iterations: int = 9
    # A law that bends has its length scales and its noises fitted in turn, up to so many times.
    prior_rounds: int = 3
    # For laws that are fitted as runs: the prior variances that are tried, as shares of a step's.
    # Each stretch of rows adds a weight to one with a hidden lag.
    signal_variances: tuple[float, ...] = (0.02, 0.3, 4.0)
    most_stretches_with_lags: int = 30

    # On an environment, so many random steps come before a tracker's first model.
    excitation_steps: int = 400
    # A tracker's longest horizon past the dead time, unless twice that is needed for stability.
    longest_horizon: int = 90
    # Tuning starts from a grid with so many levels of the gain or the bandwidth, and half as many
    # of the rest. It then refines the best in so many rounds.
    tuning_levels: int = 14
    tuning_rounds: int = 4
    # Draws from the posterior: for margins in tuning and in the report, and for their trials.
    tuning_draws: int = 20
    report_draws: int = 200
    tuning_trials: int = 6
    report_trials: int = 39

    most_support_per_axis: int = 200
    # The steps of a return that is predicted in the model.
    imagined_steps: int = 100
    map_pixels: int = 61

    # Shrinking imitates on so many states, among so many centres. Its cost is their product.
    shrink_states: int = 2000
    shrink_centres: int = 300
    shrink_rounds: int = 4
    # Each round of distilling starts this share of the way from the planner's paths to the data.
    distil_reaches: tuple[float, ...] = (0.0, 0.0, 0.0, 0.5, 1.0)
    # The best imitation then takes so many steps of policy search.
    distil_searches: int = 40
    # Its first round and its tests are so many times longer, to see a manoeuvre to its end.
    distil_test_length: int = 3


_CURRENT = ContextVar("effort", default=Effort())  # noqa: B039


def effort() -> Effort:
    """The settings in force."""
    return _CURRENT.get()


@contextmanager
def using_effort(**changes: Any) -> Iterator[None]:
    """Within it, these fields of `Effort` differ, in this thread and in its worker processes."""
    token = _CURRENT.set(replace(effort(), **changes))
    try:
        yield
    finally:
        _CURRENT.reset(token)
