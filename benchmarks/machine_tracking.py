"""Machines that follow setpoints, and a drone whose mass changes after training."""

import argparse
import math
import tempfile
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

import torchkrl as krl
from benchmarks import mpc
from benchmarks.beds import equations as eq
from benchmarks.beds.machines import episode
from benchmarks.beds.mechanisms import EPISODES, BlackBox, Machine, draw_machine
from benchmarks.beds.references import of_machine

RADIUS, PERIOD, SECONDS, LAPS = 0.5, 5.0, 0.1, 2
PAYLOAD = 1.3


def hovering_drone(seed: int) -> Machine:
    """One of the bed's at 10 Hz, which starts near the origin and shows its readings in metres."""
    drone = draw_machine("drone", seed)
    mechanism = drone.mechanism._replace(seconds=SECONDS)
    plain = {"zero": 0 * drone.zero, "scale": np.ones(6), "start": np.zeros(6), "steps": 100}
    return replace(drone, mechanism=mechanism, **plain)


def circle_error(drone: Machine, policy: Any) -> float:
    """The RMSE of the distance in two laps, from rest at the circle's start."""
    env, steps = BlackBox(drone), round(LAPS * PERIOD / SECONDS)
    turns = math.tau * SECONDS / PERIOD * np.arange(steps + 60)
    path = RADIUS * np.c_[np.sin(turns), 1 - np.cos(turns)]
    env.reset(seed=0)
    env.state[:], errors = 0, []
    policy.reset()
    seen = env._readings()
    for step in range(steps):
        seen, *_ = env.step(policy.step(seen, None if step else path))
        errors.append(np.linalg.norm(seen[:2] - path[step + 1]))
    return float(np.sqrt(np.mean(np.square(errors))))


def piloted_log(drone: Machine, rows: int, seed: int, path: Path) -> krl.Log:
    """A plain cascade of PD loops flies it between random places, with a shaky hand."""
    env, rng = BlackBox(replace(drone, steps=rows)), np.random.default_rng(seed)
    (lift, roll, *_), lines = drone.mechanism.constants, []
    env.reset(seed=seed)
    for row in range(rows):
        if row % 25 == 0:
            place = rng.uniform(-1, 1, 2)
        x, z, angle, x_rate, z_rate, angle_rate = env.state
        lean = np.clip((x - place[0] + 1.5 * x_rate) / eq.GRAVITY, -0.4, 0.4)
        turn = (16 * (lean - angle) - 4 * angle_rate) / roll
        both = 4 * (1 + (2 * (place[1] - z) - 2 * z_rate) / eq.GRAVITY) / lift - 2
        rotors = (np.array([both - turn, both + turn]) / 2 + rng.normal(0, 0.05, 2)).clip(-1, 1)
        action = drone.action_low + drone.action_span * (rotors + 1) / 2
        lines.append([*env.state, *action])
        env.step(action)
    names = ["x", "z", "roll", "x_rate", "z_rate", "roll_rate"]
    np.savetxt(path, lines, delimiter=",", header=",".join([*names, "left", "right"]), comments="")
    ends = {
        "action_low": drone.action_low.tolist(),
        "action_high": (drone.action_low + drone.action_span).tolist(),
    }
    return krl.Log(path=str(path), state=names, action=["left", "right"], **ends)


class RawAngle:
    """A policy of the log's columns, on the environment's readings."""

    def __init__(self, policy: Any) -> None:
        self.policy, self.reset = policy, policy.reset

    def step(self, seen: np.ndarray, setpoint: Any) -> np.ndarray:
        return self.policy.step(np.r_[seen[:2], math.atan2(seen[6], seen[5]), seen[2:5]], setpoint)


def circle(seed: int, logged: bool) -> None:
    drone, objective = hovering_drone(seed), krl.Track(outputs=[0, 1])
    with tempfile.TemporaryDirectory() as folder:
        env = (
            piloted_log(drone, 500, seed, Path(folder, "log.csv"))
            if logged
            else partial(BlackBox, drone)
        )
        run, seconds = mpc.train(env, None if logged else 500, seed, objective=objective)
    policy = RawAngle(run.policy()) if logged else run.policy()
    error, said = circle_error(drone, policy), run.summary["warnings"]
    print(f"  {seed}: {error:.3f} m, {seconds:.0f} s, {run.summary['planner']}, {said}", flush=True)


def payload(seed: int) -> None:
    """The score is against the reference of the heavier drone."""
    drone = draw_machine("drone", seed)
    # The thrust, the torque and the drags all move more mass.
    heavier = replace(
        drone, mechanism=drone.mechanism._replace(constants=drone.mechanism.constants / PAYLOAD)
    )
    policy, scores = mpc.train(partial(BlackBox, drone), 1000, seed)[0].policy(), []
    for machine in (drone, heavier):
        known, env = of_machine(machine), BlackBox(machine)
        paid = np.mean([episode(env, policy, each, math.inf)[:, -1].sum() for each in EPISODES])
        scores.append((paid - known.random) / (known.best - known.random))
    print(f"  {seed}: {scores[0]:.3f} as trained, {scores[1]:.3f} with the payload", flush=True)


EXPERIMENTS = {
    "circle": partial(circle, logged=False),
    "circle_from_log": partial(circle, logged=True),
    "payload": payload,
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="+", choices=EXPERIMENTS)
    given, seeds = mpc.set_up(parser)
    for name in given.names:
        print(name)
        for each in seeds:
            EXPERIMENTS[name](each)
