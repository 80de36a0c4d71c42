"""Plants drawn at random, with limits, and the excitation's trial on them.

Run this file for a table: `python random_plants.py FIRST_SEED COUNT`.
"""

import sys
from dataclasses import dataclass

import numpy as np
import torch

from torchkrl import Actions, Space, Track
from torchkrl.envs import Task
from torchkrl.learners.excitation import Excitation
from torchkrl.streams import Streams

STARTS = ("at rest", "drifting", "outside")


@dataclass
class Plant:
    """An action from 0 to 100 goes through a dead time, a lag, and a lag or an integrator.

    `balance` is the action that holds the reading at 50. A `lag` of infinity integrates.
    """

    rate: float
    lag: float
    second: float = 1.0
    dead: int = 0
    noise: float = 0.05
    balance: float = 50.0
    reading: float = 50.0
    action: float = 50.0
    seed: int = 0

    def __post_init__(self):
        self.queue, self.flow = [self.action] * self.dead, self.action
        self.rng = np.random.default_rng(self.seed)

    def seen(self):
        return [self.reading + self.noise * self.rng.normal()]

    def move(self, action):
        self.queue.append(float(np.ravel(action)[0]))
        self.flow += (self.queue.pop(0) - self.flow) / self.second
        self.reading += self.rate * (self.flow - self.balance) - (self.reading - 50) / self.lag


def drawn(seed):
    """A plant, its limits from 30 to 70 or one of them, its `max_move`, and its kind of start."""
    rng, start = np.random.default_rng(seed), STARTS[seed % 3]

    def between(low, high):
        return float(np.exp(rng.uniform(np.log(low), np.log(high))))

    sign, side = rng.choice([-1, 1], 2)
    lag = np.inf if rng.random() < 0.3 else between(4, 60)
    rate = sign * (between(0.005, 0.04) if np.isinf(lag) else between(0.5, 2.5) / lag)
    balance, reading = rng.uniform(25, 75), 50 + side * rng.uniform(0, 15)
    if start == "outside":
        reading = 50 + side * rng.uniform(22, 40)
    action = np.clip(balance + (reading - 50) / lag / rate, 0, 100)
    if start == "drifting" or (start == "outside" and rng.random() < 0.5):
        action = rng.choice([0, rng.uniform(0, 100)])
    second, dead = rng.choice([1, between(2, 8)]), rng.choice([0, rng.integers(1, 11)])
    plant = Plant(rate, lag, second, dead, between(0.02, 0.5), balance, reading, action, seed)
    limits = [30, 70] if rng.random() < 0.6 else [30, None] if side < 0 else [None, 70]
    return plant, limits, rng.choice([np.inf, 20]), start


def excited(plant, limits, max_move=np.inf, steps=200):
    """The true readings and the actions."""
    task = Task(Space(["y"], [-np.inf], [np.inf]), Actions(["u"], [0], [100]))
    task = Track(limits={0: limits}, max_move=[float(max_move)]).applied_to(task)
    streams, now, rows = Streams.seeded(plant.seed, 1), None, []
    for clock in range(steps):
        seen = torch.tensor(plant.seen(), dtype=torch.float64)
        now = now or Excitation.at(task, seen, seen.new_tensor([plant.action]))
        now = now.after(task, seen, streams, clock)
        plant.move(now.action)
        rows.append((plant.reading, float(now.action)))
    return np.array(rows).T


def measures(seed):
    """How far past a limit it goes, in all and in the second half, and how much the action varies.

    From outside, the first counts only what it adds to the start.
    """
    plant, limits, max_move, _ = drawn(seed)
    low, high, first = limits[0] or -np.inf, limits[1] or np.inf, plant.reading
    readings, actions = excited(plant, limits, max_move)
    wider = np.abs(readings - readings.clip(min(low, first), max(high, first))).max()
    return wider, np.abs(readings - readings.clip(low, high))[100:].max(), actions[100:].std()


if __name__ == "__main__":
    seeds = int(sys.argv[1]) + np.arange(int(sys.argv[2]))
    found = np.array([measures(int(seed)) for seed in seeds])
    print("start: past, late past, action's deviation (median / worst tenth); share past by 1")
    for index, start in enumerate(STARTS):
        own = found[seeds % 3 == index]
        worst = [*np.quantile(own[:, :2], 0.9, 0), np.quantile(own[:, 2], 0.1)]
        cells = [f"{a:5.1f} /{b:5.1f}" for a, b in zip(np.median(own, 0), worst, strict=True)]
        print(f"{start:9}", *cells, (own[:, :2] > 1).mean(0).round(2), sep="   ")
    print("worst:", *(f"{seeds[i]}:{found[i, 0]:.0f}" for i in found[:, 0].argsort()[::-1][:12]))
