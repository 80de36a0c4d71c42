"""Three `pcgym` problems: `Track` from 960 random steps, beside the oracle on the true equations.

The score is 0 for holding the middle action and 1 for the oracle, in the sum of squared errors.
"""

import argparse
import copy
import logging
import tempfile
import time
import warnings
from collections.abc import Callable
from pathlib import Path

import numpy as np
import pandas as pd
import torch
from pcgym import make_env
from pcgym.oracle import oracle

import torchkrl

STEPS, EPISODES, NOISE = 121, 8, 0.001
# The duration, the start, the action limits, the setpoints by thirds, and the states that are read.
PROBLEMS = {
    "cstr": (52, [0.85, 325], [[295], [302]], {"Ca": [0.85, 0.9, 0.87]}, ["Ca", "T"]),
    "four_tank": (
        2000,
        [0.141, 0.112, 0.072, 0.42],
        [[0.1, 0.1], [10, 10]],
        {"h3": [0.5, 0.1, 0.3], "h4": [0.2, 0.3, 0.35]},
        ["h1", "h2", "h3", "h4"],
    ),
    "multistage_extraction": (
        120,
        [0.55, 0.3, 0.45, 0.25, 0.4, 0.2, 0.35, 0.15, 0.25, 0.1],
        [[5, 10], [500, 1000]],
        {"X5": [0.3, 0.4, 0.35]},
        ["X5", "Y1"],
    ),
}


class Problem:
    def __init__(self, name: str) -> None:
        duration, start, limits, targets, self.read = PROBLEMS[name]
        (self.low, self.high), self.outputs = np.array(limits, float), list(targets)
        self.setpoints = np.repeat(np.array([*targets.values()]).T, STEPS // 3 + 1, 0)[:STEPS]
        start = np.r_[start, self.setpoints[0]]
        self.settings = {
            "model": name,
            "N": STEPS,
            "tsim": duration,
            "x0": start,
            "SP": dict(zip(targets, self.setpoints.T.tolist(), strict=True)),
            "a_space": {"low": self.low, "high": self.high},
            "o_space": {"low": 0 * start, "high": 0 * start + 1e3},
            "normalise_a": False,
            "normalise_o": False,
        }
        self.env = make_env(self.settings)
        self.states = self.env.model.info()["states"]

    def episode(
        self, control: Callable[[np.ndarray, int], np.ndarray], rng: np.random.Generator
    ) -> tuple:
        """The sum of squared errors, and the rows of readings and actions."""
        state, total, rows = self.env.reset()[0], 0.0, []
        read, outputs = ([*map(self.states.index, names)] for names in (self.read, self.outputs))
        for step in range(STEPS - 1):
            seen = state[read] * rng.normal(1, NOISE, len(read))
            rows.append(np.r_[seen, control(seen, step)])
            state = self.env.step(rows[-1][len(read) :])[0]
            total += np.sum((state[outputs] - self.setpoints[step]) ** 2)
        return total, rows

    def oracle_error(self) -> float:
        """With a horizon of 20 steps, and no delay in seeing a new setpoint."""
        mpc = oracle(make_env, copy.deepcopy(self.settings), {"N": 20}).setup_mpc()[0]
        mpc.x0 = self.settings["x0"][: len(self.states)]
        mpc.u0 = (self.low + self.high) / 2
        mpc.set_initial_guess()
        parameters = mpc.p_fun

        def control(seen: np.ndarray, step: int) -> np.ndarray:
            mpc.p_fun = lambda _: parameters((step + 1.5) * self.env.dt)  # It looks a step back.
            return mpc.make_step(self.env.state[: len(self.states)].copy()).ravel()

        return self.episode(control, np.random.default_rng(0))[0]

    def learned_error(self, seed: int) -> tuple[float, list[str]]:
        rng, frames = np.random.default_rng(seed), []
        actions = [f"u{index}" for index in range(len(self.low))]
        for episode in range(EPISODES):
            levels = rng.uniform(self.low, self.high, (STEPS, len(actions)))
            levels = levels.repeat(rng.integers(3, 20, STEPS), 0)
            rows = self.episode(lambda seen, step, levels=levels: levels[step], rng)[1]
            frames.append(pd.DataFrame(rows, columns=self.read + actions).assign(episode=episode))
        with tempfile.TemporaryDirectory() as folder:
            pd.concat(frames).to_csv(path := Path(folder, "log.csv"), index=False)
            bounds = {"action_low": self.low, "action_high": self.high}
            log = torchkrl.Log(
                path=path, state=self.read, action=actions, episode="episode", **bounds
            )
            objective = torchkrl.Track(outputs=self.outputs)
            run = torchkrl.train(torchkrl.GPMPC(), log, objective=objective, progress=False)
        policy = run.policy()
        error = self.episode(lambda seen, step: policy.step(seen, self.setpoints[step]), rng)[0]
        return error, run.summary["warnings"]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="+", choices=PROBLEMS)
    parser.add_argument("--seed", type=int, default=7100, help="the first")
    parser.add_argument("--seeds", type=int, default=10)
    given = parser.parse_args()
    logging.disable()
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    for name in given.names:
        problem, scores = Problem(name), []
        middle = (problem.low + problem.high) / 2
        held = problem.episode(lambda *_, action=middle: action, np.random.default_rng(0))[0]
        best = problem.oracle_error()
        for seed in range(given.seed, given.seed + given.seeds):
            started, (error, said) = time.process_time(), problem.learned_error(seed)
            scores.append((held - error) / (held - best))
            seconds = time.process_time() - started
            print(
                f"  {seed}: {error:.4g}, score {scores[-1]:.3f}, {seconds:.0f} s", *said, flush=True
            )
        print(
            f"{name}: held {held:.4g}, oracle {best:.4g},",
            f"median score {np.median(scores):.3f}, least {min(scores):.3f}",
            flush=True,
        )
