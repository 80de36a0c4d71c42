"""Adds to references.json what each machine's scores of 0 and 1 stand for.

They are the return of random actions, and the best return found on the true equations. An entry
that is there stays as it is.
"""

import json
import os
from concurrent.futures import ProcessPoolExecutor
from functools import cache
from pathlib import Path
from typing import NamedTuple

import gymnasium
import numpy as np

from benchmarks.beds import equations as eq
from benchmarks.beds.draws import SEEDS
from benchmarks.beds.equations import Array, Mechanism
from benchmarks.beds.mechanisms import EPISODES, FAMILIES, Machine, draw_machine
from benchmarks.beds.store import write

FILE = Path(__file__).with_suffix(".json")
# Machines of each family and set of seeds that have a reference.
STORED = 10
DM_CONTROL = (
    *("pendulum-swingup", "cartpole-balance", "cartpole-swingup", "cartpole-swingup_sparse"),
    *("point_mass-easy", "reacher-easy", "acrobot-swingup", "ball_in_cup-catch", "finger-spin"),
)
# No episode of those can pay more.
DM_CONTROL_BEST = 1000.0
# Of so many random plans, the best few are improved.
PLANS, KEPT = 200, 4


class Reference(NamedTuple):
    """`fingerprint` shows whether a seed still draws the machine that the returns are of."""

    random: float
    best: float
    fingerprint: float = 0.0


def fingerprint(machine: Machine) -> float:
    numbers = [*machine.mechanism.constants, *machine.starting_state(EPISODES[0])]
    return round(sum(numbers) + machine.steps + machine.reward_scale, 6)


def dm_control_id(task: str) -> str:
    return f"shimmy:dm_control/{task}-v0"


def _polished(mechanism: Mechanism, start: Array, actions: Array) -> list[Array]:
    """Plans for ever closer likenesses of the reward, each of which starts from the last."""
    plans, sharpnesses = (
        [actions],
        (1.0, 2.0, 5.0, 15.0) if mechanism.shape == eq.SPARSE else (1.0,),
    )
    for sharpness in sharpnesses:
        plans.append(eq.improve(mechanism, mechanism.shape, sharpness, start, plans[-1], 80))
    return plans


def _outwards(mechanism: Mechanism, start: Array, actions: Array) -> Array:
    """On ever longer beginnings of the episode, which catches an unstable plant as it falls."""
    actions = actions.copy()
    for steps in range(15, len(actions) + 15, 15):
        actions[:steps] = eq.improve(mechanism, eq.QUADRATIC, 1.0, start, actions[:steps], 8)
    return actions


def best_plan(
    mechanism: Mechanism, start: Array, shape: tuple[int, int], plans: list[Array]
) -> Array:
    """By iLQR from several first guesses, among them `plans`. It knows the episode's length."""
    rng, easy = np.random.default_rng(0), mechanism._replace(shape=eq.LOGARITHM)
    guesses = []
    for _ in range(PLANS):  # Held actions in the first half, and then none.
        held = rng.uniform(-1.5, 1.5, shape).repeat(rng.integers(3, 25), 0)[: shape[0]]
        guesses.append(held.clip(-1, 1) * (np.arange(shape[0]) < shape[0] / 2)[:, None])
    guesses.sort(key=lambda plan: -eq.total_reward(easy, start, plan[: shape[0] // 2]))
    guesses = [*guesses[:KEPT], *plans, _outwards(mechanism, start, np.zeros(shape))]
    found = [eq.improve(mechanism, eq.LOGARITHM, 1.0, start, plan, 60) for plan in guesses]
    found.sort(key=lambda plan: -eq.total_reward(easy, start, plan))
    polished = [each for plan in found[:2] for each in _polished(mechanism, start, plan)]
    return max(polished, key=lambda plan: eq.total_reward(mechanism, start, plan))


def of_machine(machine: Machine) -> Reference:
    mechanism, shape, rng = (
        machine.mechanism,
        (machine.steps, machine.actions),
        np.random.default_rng(0),
    )
    random, best, plans = [], [], []
    for start in map(machine.starting_state, EPISODES):
        random += [eq.total_reward(mechanism, start, x) for x in rng.uniform(-1, 1, (40, *shape))]
        plans = [best_plan(mechanism, start, shape, plans)]
        best.append(eq.total_reward(mechanism, start, plans[0]))
    returns = (float(f"{machine.reward_scale * np.mean(each):.6g}") for each in (random, best))
    return Reference(*returns, fingerprint(machine))


def _of_dm_control(task: str) -> Reference:
    env, total = gymnasium.make(dm_control_id(task)), 0.0
    env.action_space.seed(0)
    for seed in EPISODES:
        env.reset(seed=seed)
        over = False
        while not over:
            _, paid, *ends, _ = env.step(env.action_space.sample())
            total, over = total + paid, any(ends)
    return Reference(round(float(total) / len(EPISODES), 2), DM_CONTROL_BEST)


def _computed(key: str) -> Reference:
    family, _, seed = key.partition("/")
    return of_machine(draw_machine(family, int(seed))) if seed else _of_dm_control(family)


@cache
def stored() -> dict[str, Reference]:
    return {key: Reference(*row) for key, row in json.loads(FILE.read_bytes()).items()}


def reference(family: str, seed: int) -> Reference:
    if family in DM_CONTROL:
        return stored()[family]
    if (found := stored().get(f"{family}/{seed}")) is None:
        raise SystemExit(f"{family}/{seed} has no reference. See {__name__}.STORED.")
    if abs(found.fingerprint - fingerprint(draw_machine(family, seed))) > 1e-5:
        raise SystemExit(f"{family}/{seed} is no longer the machine that its reference is of.")
    return found


if __name__ == "__main__":
    os.environ.setdefault("MUJOCO_GL", "disable")
    seeds = [first + index for index in range(STORED) for first in SEEDS.values()]
    keys = [*DM_CONTROL, *(f"{family}/{seed}" for seed in seeds for family in FAMILIES)]
    known = stored()
    missing = [key for key in keys if key not in known]
    with ProcessPoolExecutor() as pool:
        for key, found in zip(missing, pool.map(_computed, missing), strict=True):
            known[key] = found
            rows = [f" {json.dumps(key)}: {json.dumps(row)}" for key, row in sorted(known.items())]
            write(FILE, ("{\n" + ",\n".join(rows) + "\n}\n").encode())
            print(key, found, flush=True)
