"""Writes a small checkpoint of each learner and each stored kind, and what it answers.

Run it for a format that is not yet released. It adds the files that are missing.
"""

import json
import shutil
import tempfile
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
from cases import CASES, SMALL_GP, Case
from own_cost import Fuel
from own_dynamics import TankMPC
from test_log_learning import slider_log

import torchkrl
from benchmarks.processes import Valve
from torchkrl import GPMPC, GPPolicyIteration, Gym
from torchkrl.learners import Identification
from torchkrl.training.checkpoint import FORMAT_VERSION

STORED = Path(__file__).parent / "stored"
LAST_RELEASED_FORMAT = 3


def new_format_folder():
    if FORMAT_VERSION <= LAST_RELEASED_FORMAT:
        raise SystemExit(
            f"Format {FORMAT_VERSION} is released, so its stored runs stay as they are."
        )
    return STORED / f"format{FORMAT_VERSION}"


def answers(policy):
    """Near the middle of the data, and far outside it."""
    shape, found = policy.task.observations.array_shape, {}
    for prefix, size in (("", 0.5), ("far_", 20)):
        points = size * np.sin(np.arange(5 * np.prod(shape))).reshape(5, *shape)
        found[f"{prefix}actions"] = policy.predict(points)[0].tolist()
        if not policy.task.tracking:
            found[f"{prefix}values"] = policy.value(points).tolist()
    return found


def stored_answers(path):
    if path.stem != "identify":
        return answers(torchkrl.load(path))
    return {
        "run": np.ravel(
            torchkrl.load_model(path).simulate([0.2], np.sin(range(9)), interval=0.9)
        ).tolist()
    }


def valve_log(folder):
    """Rounded, so that every processor writes the same file."""
    log = Valve(2).log(folder, 0, 200)
    pd.read_csv(log.path[0]).round(4).to_csv(log.path[0], index=False)
    return log


def stored_cases(scratch):
    def on_log(learner=None, **reward):
        log = torchkrl.Log(**slider_log(Path(scratch, "log.csv")), **reward, continuous=True)
        log.recorded, log.path = log.recorded, ["log.csv"]
        return Case(learner or GPPolicyIteration(**SMALL_GP), log, 40)

    def tracking(case):
        return replace(case, objective=torchkrl.Track(setpoint=[0.5], max_move=[30]))

    valve = valve_log(scratch)
    valve.recorded, valve.path = valve.recorded, ["0.csv"]

    def with_step(step):
        return GPPolicyIteration(**SMALL_GP, value_step=step)

    own = torchkrl.Reward(limits={0: [None, 1.5]}, cost=Fuel())
    cart = Gym("CartPole-v1", {"max_episode_steps": 30})
    return CASES | {
        "identify": on_log(Identification(memory=1)),
        "gp_mpc_memory": on_log(GPMPC(memory=1, horizon=6), goal=0, tolerance=0.5),
        "gp_mpc_own_parts": replace(
            on_log(TankMPC(horizon=4), goal=0, tolerance=0.5), objective=own
        ),
        "gp_mpc_tracking": tracking(Case(GPMPC(), valve, 189)),
        "gp_mpc_machine": replace(
            Case(GPMPC(horizon=6), Gym("Pendulum-v1"), 50),
            objective=torchkrl.Track(outputs=[0, 1], setpoint=[1, 0]),
        ),
        "gp_mpc_exciting": tracking(Case(GPMPC(), Gym("rigs:Slider-v0"), 8)),
        "log": on_log(goal=0, tolerance=0.5),
        "quadratic_reward": on_log(goal=0, tolerance=1, goal_shape="quadratic"),
        "paper_step": Case(with_step("paper"), torchkrl.ParkOnHill(), 30),
        "safe_step_cosine_reward": Case(with_step("safe"), torchkrl.Pendulum(), 30),
        "terminal_hole": Case(GPPolicyIteration(**SMALL_GP), Gym("rigs:SliderWithHole-v0"), 50),
        "quadratic_prior": Case(GPPolicyIteration(**SMALL_GP, gamma=0.9), cart, 50),
        "quadratic_value": Case(GPPolicyIteration(**SMALL_GP), cart, 60),
    }


if __name__ == "__main__":
    folder, expected = new_format_folder(), {}
    folder.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory() as scratch:
        for name, case in stored_cases(scratch).items():
            path = folder / f"{name.replace(' ', '_')}.ckpt"
            if not path.exists():
                run = case.train(case.half, replicas=1, out=Path(scratch, name))
                shutil.copy(run.folder / "checkpoints/last.ckpt", path)
            expected[path.stem] = stored_answers(path)
    (folder / "answers.json").write_text(json.dumps(expected) + "\n")
