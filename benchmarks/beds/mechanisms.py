"""Machines drawn at random, of 2 to 10 coordinates, and each as a Gymnasium environment."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from math import inf, pi
from typing import Any, NamedTuple

import gymnasium
import numpy as np

from benchmarks.beds import equations as eq
from benchmarks.beds.draws import generator, log_uniform
from benchmarks.beds.equations import Array, Mechanism

Rng = np.random.Generator
Numbers = Sequence[float]

# A return is the mean over the episodes that these seeds start.
EPISODES = range(900_000, 900_005)


class Task(NamedTuple):
    """A machine's constants and job. `start`, `jitter`, `goal` and `widths` are of the positions.

    `seconds` is a typical step. `stops` are where end stops would be, if it has any.
    """

    constants: Numbers
    seconds: float
    start: Numbers
    jitter: Numbers
    goal: Numbers
    widths: Numbers
    turning: Sequence[int] = ()
    stops: Numbers | None = None
    balances: bool = False  # Whether it starts at an unstable rest.


def _pendulum(rng: Rng) -> Task:
    stiffness, up = log_uniform(rng, 5, 30), rng.random() < 0.25
    constants = stiffness, rng.uniform(0.3, 0.7), rng.uniform(0.02, 0.3)
    return Task(
        constants, 0.19 / stiffness**0.5, [0 if up else pi], [0.15], [0], [0.7], [0], None, up
    )


def _slider(rng: Rng) -> Task:
    constants = log_uniform(rng, 2, 8), *rng.uniform([0.2, 0, 0], [1.5, 0.25, 0.4])
    return Task(constants, 0.06, [-1], [0.5], [rng.uniform(0.5, 1.3)], [0.4], stops=[2])


def _cart_pole(rng: Rng) -> Task:
    length, up = log_uniform(rng, 0.3, 1.2), rng.random() < 0.5
    constants = rng.uniform(8, 16), length, *rng.uniform([0.05, 0.1], [0.5, 1])
    start, seconds = [0, 0 if up else pi], 0.055 * length**0.5
    return Task(constants, seconds, start, [0.2, 0.1], [0, 0], [1.5, 0.7], [1], [2.5, inf], up)


def _crane(rng: Rng) -> Task:
    constants = rng.uniform(2, 5), log_uniform(rng, 0.5, 2), *rng.uniform([0.1, 0.3], [1, 1])
    goal = [rng.uniform(0.5, 1.5), pi]
    return Task(constants, 0.06, [-1, pi], [0.3, 0.1], goal, [0.5, 0.3], [1], [2.5, inf])


def _rotary(rng: Rng) -> Task:
    stiffness, up = log_uniform(rng, 12, 40), rng.random() < 0.33
    constants = stiffness * rng.uniform(0.5, 0.9), stiffness, *rng.uniform([0.7, 0.7], [1.2, 1.5])
    start, seconds = [0, 0 if up else pi], 0.18 / stiffness**0.5
    return Task(constants, seconds, start, [0.2, 0.1], [0, 0], [2.5, 0.7], [1], None, up)


def _ball_and_beam(rng: Rng) -> Task:
    constants, goal = rng.uniform([3, 2, 0], [8, 5, 0.3]), rng.uniform(-0.4, 0.4)
    return Task(constants, 0.05, [0, 0], [0.4, 0.05], [goal, 0], [0.25, inf], (), [1.2, 0.5], True)


def _arm(rng: Rng) -> Task:
    constants = log_uniform(rng, 4, 12), *rng.uniform([0.2, 1], [0.6, 3])
    goal = [rng.uniform(0.8, 2), rng.uniform(-1.5, 1.5)]
    return Task(constants, 0.05, [-0.5, 0], [0.5, 0.8], goal, [0.5, 0.5], [0], [inf, 2.6])


def _puck(rng: Rng) -> Task:
    constants = log_uniform(rng, 2, 8), rng.uniform(0.5, 3), rng.uniform(-pi, pi)
    return Task(
        constants, 0.05, [0, 0], [1, 1], rng.uniform(-0.8, 0.8, 2), [0.35] * 2, (), [1.3] * 2
    )


def _drone(rng: Rng) -> Task:
    constants = rng.uniform([1.6, 8, 0.3, 1], [2.4, 18, 0.9, 3])
    start = [rng.uniform(-2, -1), rng.uniform(-1, 1), 0]
    return Task(constants, 0.05, start, [0.3, 0.3, 0.1], [0] * 3, [0.8, 0.8, 2], [2])


def _chain(rng: Rng) -> Task:
    masses, stiffness = rng.integers(3, 6), log_uniform(rng, 8, 25)
    constants = rng.uniform(1, 1.6), stiffness, *rng.uniform([0, 0.1], [1.5, 0.5])
    goal, widths = [rng.uniform(0.3, 0.6)] * masses, [inf] * (masses - 1) + [0.25]
    return Task(constants, 0.28 / stiffness**0.5, [0] * masses, [0.15] * masses, goal, widths)


# In the order of the kinds in `equations`.
FAMILIES: dict[str, Callable[[Rng], Task]] = {
    draw.__name__[1:]: draw
    for draw in (
        _pendulum,
        _slider,
        _cart_pole,
        _crane,
        _rotary,
        _ball_and_beam,
        _arm,
        _puck,
        _drone,
        _chain,
    )
}


@dataclass(frozen=True)
class Machine:
    """A mechanism with its episodes, and the units of its readings, actions and rewards."""

    mechanism: Mechanism
    actions: int
    steps: int
    start: Array
    jitter: Array
    balances: bool
    zero: Array
    scale: Array
    action_low: Array
    action_span: Array
    reward_scale: float

    @property
    def traits(self) -> list[str]:
        has = {
            "end stops": np.isfinite(self.mechanism.stops).any(),
            "sparse reward": self.mechanism.shape == eq.SPARSE,
            "unstable start": self.balances,
        }
        return [name for name in has if has[name]] or ["none of these"]

    def starting_state(self, seed: int | None) -> Array:
        return self.start + self.jitter * np.random.default_rng(seed).uniform(
            -1, 1, len(self.start)
        )


def draw_machine(family: str, seed: int) -> Machine:
    rng = generator(family, seed)
    task = FAMILIES[family](rng)
    size, actions = len(task.start), 1 + (family in ("arm", "puck", "drone"))
    # Only its stops keep a ball on its beam.
    stopped = task.stops is not None and (rng.random() < 0.5 or family == "ball_and_beam")
    shape, pace = rng.integers(4), log_uniform(rng, 0.5, 1.4)
    mechanism = Mechanism(
        kind=list(FAMILIES).index(family),
        constants=np.array(task.constants, float),
        seconds=task.seconds * pace,
        stops=np.array(task.stops if stopped else [inf] * size, float),
        turning=np.isin(np.arange(2 * size), task.turning),
        goal=np.r_[task.goal, np.zeros(size)],
        widths=np.r_[np.array(task.widths) * log_uniform(rng, 0.6, 1.3), [inf] * size],
        shape=int(shape),
        effort=rng.choice([0, 0.002, 0.02]) * (shape != eq.SPARSE),
    )
    scale, span = log_uniform(rng, 0.05, 200, 2 * size), log_uniform(rng, 0.1, 200, actions)
    return Machine(
        mechanism,
        actions,
        steps=round(rng.uniform(70, 130) / pace),
        start=np.r_[task.start, np.zeros(size)],
        jitter=np.r_[task.jitter, [0.1] * size],
        balances=bool(task.balances),
        zero=scale * np.r_[rng.choice([0, 0, 1], size) * rng.uniform(-5, 5, size), np.zeros(size)],
        scale=scale,
        action_low=span * rng.choice([-0.5, -0.5, 0], actions),
        action_span=span,
        reward_scale=log_uniform(rng, 0.1, 10),
    )


class BlackBox(gymnasium.Env):
    """A machine as a learner meets it: in its own units, with each angle as a cosine and a sine."""

    def __init__(self, machine: Machine) -> None:
        self.machine, low = machine, machine.action_low
        size = len(machine.start) + machine.mechanism.turning.sum()
        self.observation_space = gymnasium.spaces.Box(-inf, inf, (size,), float)
        self.action_space = gymnasium.spaces.Box(low, low + machine.action_span, dtype=float)

    def _readings(self) -> Array:
        machine, turning = self.machine, self.machine.mechanism.turning
        lines, angles = (machine.zero + machine.scale * self.state)[~turning], self.state[turning]
        return np.r_[lines, np.cos(angles), np.sin(angles)]

    def reset(self, *, seed: Any = None, options: Any = None) -> tuple:
        super().reset(seed=seed)
        self.state, self.age = self.machine.starting_state(seed), 0
        return self._readings(), {}

    def step(self, action: Array) -> tuple:
        machine, self.age = self.machine, self.age + 1
        taken = (2 * (action - machine.action_low) / machine.action_span - 1).clip(-1, 1)
        eq.move(machine.mechanism, self.state, taken, self.state)
        paid = machine.reward_scale * eq.reward(machine.mechanism, taken, self.state)
        return self._readings(), paid, False, self.age >= machine.steps, {}
