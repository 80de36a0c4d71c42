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
from tests.chips import CortexM4, avr_selftest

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


def process(name: str, seeds: range) -> None:
    plant, ratios = tracking.PLANTS[name](), []
    for seed in seeds:
        with tempfile.TemporaryDirectory() as folder:
            run = tracking.trained(plant, seed, out=folder)
            torchkrl.export_policy(folder, "mcu", Path(folder, "controller"), max_bytes=32_000)
            with CortexM4(folder) as chip:
                python, ours = (
                    plant.trial(tracking.driven(x, plant), seed)[0] for x in (run.policy(), chip)
                )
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
    given, chosen = mpc.set_up(parser)
    for name in given.names:
        task(name, chosen, given.episodes) if name in TASKS else process(name, chosen)
