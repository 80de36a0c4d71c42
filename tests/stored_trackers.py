"""Trackers as a release stored them, each with its model's free run and its error in closed loop.

The plants are part of what is stored, so they never change. Run this file for a format that is not
yet released.
"""

import json
import shutil
import tempfile
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import pandas as pd
from stored_runs import new_format_folder

import torchkrl
from torchkrl import GPMPC, Actions, Space, Track

NOISE, ROWS, SEGMENT = 0.1, 400, 70


@dataclass
class Plant:
    """Two lags behind a dead time of two steps. `source` is where the inputs would bring them."""

    source: Callable
    setpoints: tuple
    actions: tuple = ("power",)
    disturbances: tuple = ()
    objective: dict = field(default_factory=dict)

    def run(self, control, steps, seed, load_from=np.inf):
        """Rows of the true output, its reading, the actions and the disturbances."""
        rng, x, rows = np.random.default_rng(seed), np.array([20.0, 20.0]), []
        queue = [np.zeros(len(self.actions))] * 2
        outside = rng.uniform(-5, 5, (steps, len(self.disturbances))).repeat(25, 0)
        for time in range(steps):
            seen = x[1] + NOISE * rng.normal()
            queue.append(np.ravel(control(seen, outside[time], time)))
            rows.append([x[1], seen, *queue[-1], *outside[time]])
            source = self.source(queue.pop(0), outside[time]) - 4 * (time >= load_from)
            x = x + np.array([source - x[0], x[0] - x[1]]) / [3, 9]
        return np.array(rows)

    def steps(self, seed):
        levels = np.random.default_rng(seed).uniform(0, 100, (ROWS, len(self.actions)))
        return self.run(lambda seen, outside, time: levels[time // 16], ROWS, seed + 1)

    def log(self, path):
        columns = ["air", *self.actions, *self.disturbances]
        pd.DataFrame(self.steps(0)[:, 1:], columns=columns).round(4).to_csv(path, index=False)
        low, high = ([end] * len(self.actions) for end in (0, 100))
        names = {"state": "air", "action": self.actions, "disturbances": self.disturbances}
        return torchkrl.Log(path=path, **names, action_low=low, action_high=high)

    def error(self, policy):
        """The mean absolute error over the setpoints and a load."""
        wanted = np.repeat([*self.setpoints, self.setpoints[-1]], SEGMENT)

        def control(seen, outside, time):
            given = {"disturbances": outside} if self.disturbances else {}
            first = None if time else [0] * len(self.actions)
            return policy.step([seen], [wanted[time]], applied=first, **given)

        true = self.run(control, len(wanted), 7, len(wanted) - SEGMENT)[:, 0]
        return float(np.abs(true - wanted).mean())

    def free_run(self, model):
        rows, split = self.steps(5)[:60], 2 + len(self.actions)
        outside = rows[:, split:] if self.disturbances else None
        return model.simulate(rows[:10, 1:2], rows[:, 2:split], outside)[:, 0].tolist()


PLANTS = {
    "disturbance": Plant(lambda u, d: 20 + 0.5 * u[0] + d[0], (40, 52), disturbances=("room",)),
    "curve_and_limit": Plant(
        lambda u, d: 20 + 60 * (9 ** (u[0] / 100) - 1) / 8,
        (35, 62, 42),
        objective={"limits": {"air": [None, 55]}, "max_move": [30], "safe_action": [0]},
    ),
    "heat_and_cool": Plant(lambda u, d: 20 + 0.3 * u[0] - 0.2 * u[1], (32, 12), ("heat", "cool")),
    "rig": Plant(lambda u, d: 20 + 0.6 * u[0], (45, 35), objective={"max_move": [25]}),
}


def answers(folder):
    plant = PLANTS[folder.name]
    return {
        "free_run": plant.free_run(torchkrl.load_model(folder)),
        "error": plant.error(torchkrl.load(folder)),
    }


def rig_trial(rig, plant, seed):
    plant.run(lambda seen, outside, time: rig.step([seen], setpoint=[45]), 250, seed)
    return rig.end_trial()


def write(folder):
    plant, folder_is_rig = PLANTS[folder.name], folder.name == "rig"
    objective = Track(**plant.objective)
    if folder_is_rig:
        spaces = Space(["air"], [0], [150]), Actions(["power"], [0], [100])
        rig = torchkrl.Rig(GPMPC(), *spaces, objective=objective, out=folder)
        for seed in range(2):
            rig_trial(rig, plant, seed)
        return
    with tempfile.TemporaryDirectory() as scratch:
        log = plant.log(Path(scratch, "log.csv"))
        log.recorded, log.path = log.recorded, ["log.csv"]
        torchkrl.train(GPMPC(), log, objective=objective, out=folder, figures=False)
        shutil.copy(Path(scratch, "log.csv"), folder)


if __name__ == "__main__":
    home = new_format_folder() / "trackers"
    for name in PLANTS:
        if not (home / name).exists():
            write(home / name)
            (home / name / "answers.json").write_text(json.dumps(answers(home / name)) + "\n")
