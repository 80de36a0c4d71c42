"""The two heaters' firmware on a Cortex-M4 in QEMU, in the bed's changes and faults."""

import argparse
import tempfile
from pathlib import Path

import numpy as np

import torchkrl
from benchmarks import firmware, mpc
from benchmarks.beds import pid, watching
from benchmarks.beds.process_logs import write_log
from benchmarks.beds.processes import Loop, Transfer, Units, plant_of
from benchmarks.processes import Heaters
from tests.chips import CortexM4

# In seconds, and the degrees that a percent of the first heater adds to its own sensor.
STEP, RESIDENCE, DEGREES = 5.0, 157.0, 0.6


def heaters(seed: int) -> Loop:
    """The equations of `Heaters`, about half power."""
    poles, powers = np.poly([-0.05, -0.07, -1 / 140]), np.array([200, 100]) / 5720 / 140 / DEGREES
    transfers = [
        [
            Transfer(power * np.array([1, 0.06] if i == j else [0.01]), poles, 0.0, RESIDENCE)
            for j, power in enumerate(powers)
        ]
        for i in range(2)
    ]
    plant = plant_of(transfers, STEP)._replace(converter=Heaters.converter / DEGREES)
    rest = 21 + 50 * DEGREES * (plant.b.sum(2) / plant.a.sum(2)).sum(1)
    units = Units(rest, np.full(2, DEGREES), np.zeros(2), np.full(2, 100.0), STEP)
    return Loop("coupled", seed, transfers, plant, RESIDENCE / STEP, Heaters.noise / DEGREES, units)


def measure(seed: int, folder: Path) -> dict:
    loop, guarded = heaters(seed), {"safe_action": [0, 0], "trip": True, "adapt": True}
    log = torchkrl.Log(**write_log(loop, "bump", folder / "log.csv"))
    objective = torchkrl.Track(limits={"y1": [None, 70]}, **guarded)
    quiet = {"out": folder / "run", "progress": False, "figures": False}
    run = torchkrl.train(torchkrl.GPMPC(), log, objective=objective, **quiet)
    torchkrl.export_policy(run.folder, "mcu", folder / "controller", max_bytes=16_000)
    with CortexM4(folder) as chip:
        changes = watching.changes(loop, pid.best_pid(loop).gains, chip)
        faults = watching.faults(loop, chip, watching.variant(run.policy(), None))
        print(f"  {seed}: {firmware.sizes(chip)}", flush=True)
    return {(True, change): own for change, own in changes.items()} | faults


if __name__ == "__main__":
    found = []
    for seed in mpc.set_up(argparse.ArgumentParser(description=__doc__))[1]:
        with tempfile.TemporaryDirectory() as folder:
            found.append(measure(seed, Path(folder)))
    print(*watching.change_lines(found, True), *watching.fault_lines(found), sep="\n")
