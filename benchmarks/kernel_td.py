"""The cost of a kernel TD transition, in bare steps of Gymnasium's Pendulum-v1."""

import argparse

import gymnasium
import numpy as np

import torchkrl
from benchmarks.measure import interleaved, peak_megabytes

STEPS = 20_000


def bare_step_seconds() -> float:
    """Without the wrappers that `make` adds, which would flatter the comparison."""
    env, action = gymnasium.make("Pendulum-v1").unwrapped, np.zeros(1, np.float32)
    env.reset(seed=0)

    def steps() -> None:
        for _ in range(STEPS):
            env.step(action)

    return interleaved({"steps": steps}, 3)["steps"] / STEPS


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--replicas", type=int, default=100)
    parser.add_argument("--episodes", type=int, default=300)
    parser.add_argument("--device", default="cpu")
    learner = torchkrl.KernelTD(kernel=torchkrl.Gaussians([0.08, 0.11, 0.15]))
    before = bare_step_seconds()
    summary = torchkrl.train(
        learner, torchkrl.Pendulum(), eval_episodes=0, progress=False, **vars(parser.parse_args())
    ).summary
    step = min(before, bare_step_seconds())
    transition = summary["train_seconds"] / sum(summary["transitions"])
    print(f"training        {summary['train_seconds']:.1f} s")
    print(f"a transition    {1e6 * transition:.1f} us")
    print(f"a bare step     {1e6 * step:.1f} us")
    print(f"ratio           {transition / step:.2f}")
    print(f"peak memory     {peak_megabytes():.0f} MB")
