"""The bed of machines: `gp_mpc` learns a reward online, between random actions and a reference."""

from functools import partial
from pathlib import Path
from typing import Any

import gymnasium
import numpy as np

from benchmarks.beds.command import main
from benchmarks.beds.draws import Bed, Draw, train_gp_mpc
from benchmarks.beds.mechanisms import EPISODES, FAMILIES, BlackBox, draw_machine
from benchmarks.beds.references import DM_CONTROL, STORED, dm_control_id, reference

# Machines of each family, and seeds of each dm_control task.
SIZES = {"quick": (1, 0), "full": (3, 1), "long": (STORED, 3)}
STEPS, DM_CONTROL_STEPS = 1000, 3000


def draws(size: str, first: int, steps: str | None) -> list[Draw]:
    if not (steps is None or (steps.isdecimal() and int(steps) > 0)):
        raise SystemExit("--data must be a number of steps.")
    machines, tasks = SIZES[size]
    # The long runs go first, so that the cores finish together.
    parts = (DM_CONTROL, tasks, DM_CONTROL_STEPS), (FAMILIES, machines, STEPS)
    return [
        Draw(family, first + index, steps or str(usual))
        for families, count, usual in parts
        for index in range(count)
        for family in families
    ]


def _factory(draw: Draw) -> Any:
    if draw.family in DM_CONTROL:
        return partial(gymnasium.make, dm_control_id(draw.family))
    return partial(BlackBox, draw_machine(draw.family, draw.seed))


def train(draw: Draw, folder: Path, figures: bool) -> float:
    reference(draw.family, draw.seed)  # Without one, training would be in vain.
    settings = {"transitions": int(draw.data), "seed": draw.seed, "figures": figures}
    return train_gp_mpc(_factory(draw), folder, **settings)


def warm_up(folder: Path) -> None:
    train(Draw("pendulum", 0, "60"), folder, False)


def episode(env: gymnasium.Env, policy: Any, seed: int, lasts: float) -> np.ndarray:
    """Rows of readings, actions and the reward. After `lasts` steps the actions are random."""
    (seen, _), rows, over = env.reset(seed=seed), [], False
    policy.reset()
    env.action_space.seed(seed)
    while not over:
        action = policy.step(seen) if len(rows) < lasts else env.action_space.sample()
        readings = gymnasium.spaces.flatten(env.observation_space, seen)
        seen, paid, *ends, _ = env.step(action)
        rows.append(np.r_[readings, action, paid])
        over = any(ends)
    return np.array(rows)


def judge(draw: Draw, policy: Any, handicap: float, figure: Path | None) -> float:
    env, known = _factory(draw)(), reference(draw.family, draw.seed)
    steps = env.machine.steps if isinstance(env, BlackBox) else 1000
    # A machine takes a while to leave its goal, so random actions cost only half of their time.
    runs = [episode(env, policy, seed, steps * (1 - 2 * handicap)) for seed in EPISODES]
    if figure:
        _draw(runs, env.action_space.shape[0], known.best, figure)
    return (np.mean([run[:, -1].sum() for run in runs]) - known.random) / (
        known.best - known.random
    )


def _draw(runs: list[np.ndarray], actions: int, best: float, path: Path) -> None:
    from matplotlib.figure import Figure

    names = [f"reading {i}" for i in range(runs[0].shape[1] - actions - 1)]
    names += [*(f"action {i}" for i in range(actions)), "reward"]
    figure = Figure((9, 1 + 1.2 * len(names)), layout="constrained")
    for column, axes in enumerate(figure.subplots(len(names), sharex=True)):
        for run in runs:
            axes.plot(run[:, column], lw=1, label=f"{run[:, -1].sum():.4g}")
        axes.set_ylabel(names[column])
    axes.set_xlabel("step")
    title = f"Each episode's return. The reference's mean is {best:.4g}"
    figure.legend(handles=axes.lines, title=title, ncols=len(runs), loc="outside upper center")
    figure.savefig(path)


def groups(draw: Draw) -> list[str]:
    if draw.family in DM_CONTROL:
        return [draw.family, "dm_control"]
    traits = draw_machine(draw.family, draw.seed).traits
    return [draw.family, "machines", *(f"machines: {trait}" for trait in traits)]


BED = Bed(
    "machines",
    "the return, from 0 for random actions to 1 for the reference",
    *(draws, train, warm_up, judge, groups),
    good=0.9,
    bad=0.5,
    failure=0.0,
    relative=False,
)

if __name__ == "__main__":
    main(BED, __doc__)
