"""A `Watch` and what it remembers as plain arrays, which the Numba and the C code both read."""

import math
from typing import NamedTuple

import numpy as np
import torch

from torchkrl.envs import Task
from torchkrl.models.tables import Array, Law
from torchkrl.planners.tracking.tables import Problem
from torchkrl.policies.watching.watch import Watch
from torchkrl.spaces import as_tables

# The factor on an action's gain stays within these.
LEAST_GAIN, MOST_GAIN = 0.25, 4.0
# Evidence is forgotten in so many horizons, and sooner if the squared innovations are more than so
# many times their variance.
MEMORY, USUAL = 2.0, 3.0
# A reading that makes this share of the expected move has answered. It is under the least gain.
ANSWERED = 0.2
# Unless it repeats, a reading must lie so many large moves short of its free run to miss one.
WIDER = 2.0
# Higher gains are believed if they leave at most this share of the squared innovations. Any other
# belief must leave at most the second, for so many times the patience. Loads look like lower gains.
CALMER, BOLDER, WAIT = 0.6, 0.3, 1.5
# In units of the innovations' variance: what chance explains, and the price of a squared change in
# a gain's factor.
CHANCE, RIDGE = 10.0, 60.0
# The plant has changed if, for a horizon, the belief leaves this share of the first model's.
# A gain that is the second factor beyond a changed one need only last that long.
PROVEN, PLAINLY = 0.25, 1.2
NO_WATCH = Watch(*[torch.zeros(0)] * 10, torch.zeros(0, 0))  # type: ignore[call-arg,arg-type]


class Thresholds(NamedTuple):
    """`Watch` and the constants above say what each is. A surplus is a gain's factor, less 1."""

    watching: int
    trips: int
    spike: Array
    reach: Array
    least_answer: Array
    large_move: Array
    small_move: Array
    frozen: Array
    patience: Array
    far_load: Array
    changed_gain: Array
    filter_gain: Array  # [entry, reading]
    growth: float
    latest: int
    candidates: int  # The dead times that are tried, from the latest back.
    changed_late: int
    precision: Array
    heeded: Array  # An actuator follows if it is this near to what was asked.
    forgetting: float
    wait: float
    usual_misfit: float
    most_forgetting: float
    least_surplus_used: float
    most_surplus_used: float
    earliest_used: int
    latest_used: int
    least_surplus: float = LEAST_GAIN - 1
    most_surplus: float = MOST_GAIN - 1
    answered: float = ANSWERED
    wider: float = WIDER
    calmer: float = CALMER
    bolder: float = BOLDER
    chance: float = CHANCE
    ridge: float = RIDGE
    proven: float = PROVEN
    plainly: float = PLAINLY


class Findings(NamedTuple):
    """What a tracker remembers of its sensors, its actuators and its plant.

    Attributes:
        tripped: whether the safe action holds until it is acknowledged.
        last_reading: as it was given.
        residual: the last reading that was taken, less its estimate.
        surprise: how far its change was from the predicted one.
        jumps: the impossible readings in a row that agree.
        unsettled: the steps for which a jump that was believed still counts.
        resuming: the steps for which an outage or a trip that has ended still counts.
        free_run: the uncertain state and the load, run on from each reading's last answer.
        anchor: where that run began.
        way: the side of the reading on which its setpoint lies, or 0 if it has none.
        worst: the reading furthest from that side since the run began.
        repeats: the steps for which a reading has been the same.
        overdue: the steps for which an expected move has not come.
        stuck_at, unheeded: where each actuator has stood, and for how long, against what was asked.
        told: whether this step was told what the actuators did.
        surplus, late: the believed factor on each gain, less 1, and the added dead time.
        used_surplus, used_late: as much of those as `objective.adapt` allows.
        pivot: the effects about which those factors act.
        first_model: the uncertain state and the load, as estimated with the model as it was fitted.
        sensitivity: [entry, action], of that estimate to each gain, at the latest dead time.
        energy, cross, gram: the sums of a least-squares fit of the gains, for each dead time.
        recent_setpoint: a running mean.
        pending: the steps for which a bolder belief has been better.
        proof: the steps for which the belief has been far better than the first model.
    """

    tripped: Array
    last_reading: Array
    residual: Array
    surprise: Array
    jumps: Array
    unsettled: Array
    resuming: Array
    free_run: Array
    anchor: Array
    way: Array
    worst: Array
    repeats: Array
    overdue: Array
    stuck_at: Array
    unheeded: Array
    told: Array
    surplus: Array
    late: Array
    used_surplus: Array
    used_late: Array
    pivot: Array
    first_model: Array
    sensitivity: Array
    energy: Array
    cross: Array
    gram: Array
    recent_setpoint: Array
    pending: Array
    proof: Array


def findings_sizes(law: Law, thresholds: Thresholds) -> dict[str, int]:
    entries, actions, candidates = law.uncertain + law.readings, law.effects, thresholds.candidates
    sizes = dict.fromkeys(Findings._fields, law.readings)
    sizes |= dict.fromkeys(["tripped", "jumps", "unsettled", "resuming", "told"], 1)
    sizes |= dict.fromkeys(["late", "used_late"], 1)
    sizes |= dict.fromkeys(["energy", "pending", "proof"], 1)
    sizes |= dict.fromkeys(["stuck_at", "unheeded", "surplus", "used_surplus", "pivot"], actions)
    return sizes | {
        "free_run": entries,
        "first_model": entries,
        "sensitivity": entries * actions,
        "cross": candidates * actions,
        "gram": candidates * math.comb(actions + 1, 2),
    }


class Fitting(NamedTuple):
    """Scratch space for the fit of the gains. In C these are on the stack."""

    innovation: Array
    load: Array  # Before the tracker's filter took the readings in.
    rolled: Array  # `Findings.sensitivity`, on its way to earlier dead times.
    regressors: Array  # [candidate, reading, action]
    gains: Array
    best: Array

    @classmethod
    def of(cls, law: Law, thresholds: Thresholds) -> "Fitting":
        readings, actions = law.readings, law.effects
        regressors = thresholds.candidates, readings, actions
        sizes = (
            readings,
            readings,
            (law.uncertain + readings) * actions,
            regressors,
            actions,
            actions,
        )
        return cls._make(map(np.zeros, sizes))


def with_longer_history(law: Law, thresholds: Thresholds) -> Law:
    """With room for the latest dead time, as it is after a step's prediction."""
    rows = (thresholds.latest + 1) * thresholds.watching
    return law._replace(state_size=law.state_size + rows * law.inputs)


def thresholds_of(watch: Watch | None, law: Law, problem: Problem, task: Task) -> Thresholds:
    """With no watch they are empty."""
    own, horizon = watch or NO_WATCH, len(problem.block_of)
    patience = max([2.0, *own.patience.tolist()])
    used = {
        True: (LEAST_GAIN - 1, MOST_GAIN - 1, own.earliest, own.latest),
        "gentler": (0.0, MOST_GAIN - 1, 0, own.latest),
        False: (0.0, 0.0, 0, 0),
    }
    names = "least_surplus_used", "most_surplus_used", "earliest_used", "latest_used"
    heeded = problem.overridden * (law.action_high - law.action_low)
    return as_tables(
        Thresholds,
        **{name: value for name, value in vars(own).items() if name in Thresholds._fields},
        **dict(zip(names, used[own.adapt], strict=True)),
        watching=watch is not None,
        trips=bool(task.tracking and task.tracking.trip),
        candidates=own.latest - own.earliest + 1,
        changed_late=max(own.latest // 2, 2),
        precision=1 / own.innovation_variance,
        heeded=np.minimum(heeded, problem.max_move / 2),
        forgetting=1 / (MEMORY * horizon),
        wait=min(WAIT * patience, horizon / 2),
        usual_misfit=USUAL * law.readings * MEMORY * horizon,
        most_forgetting=1 / patience,
    )
