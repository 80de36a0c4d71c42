"""Controllers on a Cortex-M4 in QEMU, in closed loop with their simulated plants."""

import argparse
import tempfile
import time
from pathlib import Path
from statistics import median

import gymnasium
import numpy as np

import torchkrl
from benchmarks import mpc, tracking
from benchmarks.processes import Process
from tests.chips import CortexM4, avr_selftest
from torchkrl.plots.canvas import panels, save

# The learner, the flash that it may take, and its task in `mpc`.
TASKS = {"pendulum": (torchkrl.GPOnline, 4000), "swingup": (torchkrl.GPMPC, 64_000)}


def sizes(chip: CortexM4) -> str:
    ram = chip.ram + chip.variables
    used = f"{chip.flash} B of flash, {ram} B of RAM, {chip.instructions} instructions"
    return f"{used}, self-test {chip.selftest()}"


def task(name: str, seeds: range, episodes: int | None) -> None:
    (learner, budget), (label, transitions, tests, _), returns = TASKS[name], mpc.TASKS[name], []
    env = gymnasium.make(label)
    for seed in seeds:
        with tempfile.TemporaryDirectory() as folder:
            quiet = {"eval_episodes": 0, "progress": False, "figures": False, "out": folder}
            started = time.process_time()
            run = torchkrl.train(learner(), label, transitions=transitions, seed=seed, **quiet)
            trained = time.process_time()
            torchkrl.export_policy(folder, "mcu", Path(folder, "controller"), max_bytes=budget)
            seconds = f"{trained - started:.0f} s + {time.process_time() - trained:.0f} s to export"
            python = float(run.evaluate(episodes or tests)["eval_return"])
            flat, totals = run.learner.task.observations.as_array, []
            with CortexM4(folder) as chip:
                for episode in range(episodes or tests):
                    chip.reset()
                    seen, total, over = env.reset(seed=episode)[0], 0.0, False
                    while not over:
                        seen, reward, *ends, _ = env.step(chip.step(flat(seen)))
                        total, over = total + reward, any(ends)
                    totals.append(total)
                returns.append(np.mean(totals))
                avr = f", on AVR {avr_selftest(folder)[0]}" if budget < 32_000 else ""
                print(f"  {seed}: {returns[-1]:.1f} ({python:.1f} in Python)", end=", ")
                print(f"{sizes(chip)}{avr}, {seconds}", flush=True)
    print(
        f"{name}: median {median(returns):.1f}, from {min(returns):.1f} to {max(returns):.1f}",
        flush=True,
    )


def draw(plant: Process, python: tuple, ours: tuple, chip: CortexM4, path: Path) -> None:
    """The first output and action of a trial's errors and actions."""
    figure, (top, bottom) = panels(1, 2, sharex=True, height_ratios=[2, 1])
    figure.set_size_inches(9, 4)
    wanted = plant.schedule[:, 0]
    top.plot(wanted, "k--", lw=1, drawstyle="steps-post", label="setpoint")
    for (errors, actions), label, width in ((python, "Python", 4), (ours, "Cortex-M4", 1.2)):
        top.plot(wanted + errors[:, 0, 0], lw=width, label=label)
        bottom.plot(actions[:, 0, 0], lw=width)
    top.axvline(len(wanted) - plant.segment, color="grey", ls=":", label="a load starts")
    top.set(ylabel=plant.outputs[0], title=f"The same controller in {chip.flash:,} bytes of flash")
    bottom.set(xlabel="step", ylabel=plant.inputs[0])
    top.legend(ncols=4, loc="lower right")
    save(figure, path)


def process(name: str, seeds: range, figure: Path | None) -> None:
    plant, ratios = tracking.PLANTS[name](), []
    for seed in seeds:
        with tempfile.TemporaryDirectory() as folder:
            run = tracking.trained(plant, seed, out=folder)
            torchkrl.export_policy(folder, "mcu", Path(folder, "controller"), max_bytes=32_000)
            with CortexM4(folder) as chip:
                trials = [
                    plant.trial(tracking.driven(x, plant), seed) for x in (run.policy(), chip)
                ]
                (python, _), (ours, _) = trials
                if figure and seed == seeds[0]:
                    draw(plant, *trials, chip, figure)
                ratios.append(np.abs(ours).mean() / np.abs(python).mean())
                offset = np.abs(ours[-plant.segment // 4 :].mean(0)).max() / plant.resolution
                print(
                    f"  {seed}: {ratios[-1]:.3f} of Python's error, offset {offset:.2f} noise,",
                    sizes(chip),
                    flush=True,
                )
    print(f"{name}: at most {max(ratios):.3f} of Python's error", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="+", choices=[*TASKS, *tracking.PLANTS])
    parser.add_argument("--figure", type=Path, help="of a tracker's first trial")
    given, chosen = mpc.set_up(parser)
    for name in given.names:
        if name in TASKS:
            task(name, chosen, given.episodes)
        else:
            process(name, chosen, given.figure)
