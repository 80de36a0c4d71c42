"""The logs that a loop's owner has: of a bump test, of one under a load, and from a historian."""

from pathlib import Path

import numpy as np
import pandas as pd
from scipy.signal import lfilter

from benchmarks.beds import pid
from benchmarks.beds.draws import generator
from benchmarks.beds.processes import Array, Loop, Rng, Signals
from benchmarks.beds.store import remembered

KINDS = ("bump", "drift", "historian")
ROWS = 600
# The load on each action walks by the first in a step, and forgets in the second number of steps.
WALK, FORGETTING = 0.4, 300
# How far a bump test steps from the action's rest, and its dither on an unstable plant.
BUMP, DITHER = 30.0, 2.0


def _held(rng: Rng, levels: Array, shortest: float, longest: float) -> Array:
    """After a short rest, each level for a random number of steps."""
    holds = rng.uniform(shortest, longest, len(levels)).round().astype(int)
    return np.concatenate([0 * levels[:5], levels.repeat(holds, 0)])[:ROWS]


def _steps(rng: Rng, loop: Loop, reach: float, shortest: float, longest: float) -> Array:
    """Of each action on its own."""
    levels = rng.uniform(-reach, reach, (loop.size, ROWS))
    return np.column_stack([_held(rng, each, shortest, longest) for each in levels])


def record(loop: Loop, kind: str) -> tuple[Array, Array]:
    """The readings and the actions, each [row, loop]. A drift log has its bump log's steps."""
    rng = generator(loop.family, loop.seed, "historian" if kind == "historian" else "bump")
    noise, walk = rng.normal(size=(2, ROWS, loop.size))
    loads = lfilter([WALK * (kind != "bump")], [1, 1 / FORGETTING - 1], walk, axis=0)
    if kind != "historian" and loop.family not in ("integrator", "unstable"):
        actions = loop.rest + _steps(rng, loop, BUMP, loop.pace / 2, 3 * loop.pace)
        return loop.run(lambda _, row: actions[row], Signals(0 * noise, loads, loop.noise * noise))[
            1:
        ]
    holds = np.array([4, 8] if kind == "historian" else [1.5, 4]) * loop.pace
    setpoints = _held(rng, loop.setpoints(rng, ROWS // 10, 12), *holds)
    unstable = loop.family == "unstable"
    gains = remembered(pid.rival_gains if unstable else pid.calm_gains, loop.family, loop.seed)
    dither = _steps(rng, loop, DITHER * (unstable and kind != "historian"), 1, 5)
    signals = Signals(setpoints, loads, loop.noise * noise)
    _, seen, actions = pid.simulate(loop.plant, loop.rest[0], gains, signals, dither)
    return seen, actions


def write_log(loop: Loop, kind: str, path: Path) -> dict[str, object]:
    """As a CSV file in the owner's units. Returns the keywords of `torchkrl.Log`."""
    (seen, actions), units = record(loop, kind), loop.units
    state, action = ([f"{letter}{i + 1}" for i in range(loop.size)] for letter in "yu")
    columns = units.sample_time * np.arange(ROWS), units.reading(seen), units.action(actions)
    table = pd.DataFrame(np.column_stack(columns), columns=["time", *state, *action])
    table.to_csv(path, index=False, float_format="%.9g")
    ends = {"action_low": units.low.tolist(), "action_high": (units.low + units.span).tolist()}
    names = {"state": state, "action": action, "time": "time"}
    return {"path": path, "continuous": True, **names, **ends}
