"""What the learners reach at their defaults. Name the experiments to run, or none for all."""

import argparse
import dataclasses
import statistics
from collections.abc import Callable
from functools import partial
from typing import Any

import gymnasium
import torch

import torchkrl as krl
from benchmarks import faults, plants
from tests.returns_of_a_model import model_returns
from torchkrl.envs.hill import GOAL, START
from torchkrl.envs.pendulum import OPTIMAL_RETURN, RANDOM_RETURN
from torchkrl.plots.sweep import interval
from torchkrl.training.loop import Loop
from torchkrl.training.run import Run

SEED, WIDTHS = 2026, [0.08, 0.11, 0.15]
QUIET = {"progress": False, "eval_episodes": 0, "seed": SEED}


def train(learner: krl.Learner, env: Any, replicas: int, tests: int = 100, **settings: Any) -> Run:
    """Evaluates once, at the end."""
    run = krl.train(learner, env, replicas=replicas, **QUIET, **settings)
    run.measures = {name: column.tolist() for name, column in run.evaluate(tests).items()}
    return run


def extend(run: Run, **budget: int) -> None:
    run.settings = run.source.settings = dataclasses.replace(run.settings, **budget)
    Loop(run).fit()


def report(label: str, run: Run, goal: float, values: list[float] | None = None) -> None:
    values = sorted(values or run.measures["eval_return"])
    print(
        f"{label}, {max(run.summary['transitions'])} transitions: "
        f"{sum(value >= goal for value in values)} of {len(values)} reach {goal}, "
        f"median {statistics.median(values):.4g}, {values[0]:.4g} to {values[-1]:.4g}; "
        f"{run.train_seconds / len(values):.1f} s each",
        flush=True,
    )


def hill() -> None:
    for step in ("stabilised", "paper"):
        for transitions, goal in ((50, 1.2), (200, 1.5)):
            learner = krl.GPPolicyIteration(value_step=step)
            run = train(learner, krl.ParkOnHill(), 20, transitions=transitions)
            report(f"hill, {step}", run, goal)
            stable = sum(agent.planner.solution.stable for agent in run.learner.agents)
            print(f"  parked {sum(run.measures['parked']):.0f}, stable {stable}", end=", ")
            print(f"at most {max(run.summary['iterations'])} iterations")


def moments() -> None:
    run = train(krl.GPPolicyIteration(), krl.ParkOnHill(noise=0.02), 3, transitions=100)
    for replica, agent in enumerate(run.learner.agents):
        for start in (START, GOAL):
            mean, variance = run.policy(replica).return_moments(start)
            returns = model_returns(agent.planner, start, 3000)
            print(f"{start}: predicted {mean:.3f} +- {variance**0.5:.3f}", end=", ")
            print(f"rollouts {returns.mean():.3f} +- {returns.std():.3f}", flush=True)


def on_gym(
    learner: krl.Learner, *rows: tuple[str, int, int, float], tests: int = 100
) -> Callable[[], None]:
    def experiment() -> None:
        for name, transitions, replicas, goal in rows:
            run = train(learner, name, replicas, tests, transitions=transitions)
            report(f"{learner.name} on {name}", run, goal)

    return experiment


def unseen() -> None:
    for plant in (plants.Tanks, plants.Dish, plants.Barge):
        random, reference = plants.reference_returns(plant(), 100)
        run = train(krl.GPOnline(), plant, 5, transitions=400)
        scores = [(value - random) / (reference - random) for value in run.measures["eval_return"]]
        report(f"{plant.__name__} (random {random:.1f}, LQR {reference:.1f})", run, 0.9, scores)
        print(f"  median return {statistics.median(run.measures['eval_return']):.1f}")


def faulty() -> None:
    for label, (wrapper, *settings) in {
        "noise of 0.1 and 0.4": (faults.Noisy, [0.1, 0.1, 0.4]),
        "one reading of -9999": (faults.Sentinel, 2, 30),
    }.items():
        env = partial(
            lambda kind, *rest: kind(gymnasium.make("Pendulum-v1"), *rest), wrapper, *settings
        )
        report(f"Pendulum-v1, {label}", train(krl.GPOnline(), env, 10, transitions=200), -200)


def plus_minus(samples: torch.Tensor) -> str:
    return "{:.4f} +- {:.4f}".format(*interval(samples.numpy()))


def curve(label: str, learner: krl.Learner, replicas: int = 100, **env: int) -> torch.Tensor:
    """Scores after 25, 50 and 300 episodes, and the last policy's on 500 other starts."""
    run = krl.train(learner, krl.Pendulum(**env), episodes=25, replicas=replicas, **QUIET)
    scores = []
    for episodes in (25, 50, 300):
        extend(run, episodes=episodes)
        scores.append(run.evaluate(100)["score"])
    features = statistics.fmean(run.summary["features"])
    print(f"{label:28}", *map(plus_minus, scores), sep="  ", end="  ")
    print(f"worst {scores[-1].min():.3f}, {features:.0f} features", end=" ")
    print(f"(at most {max(run.summary['features'])}), {run.train_seconds:.0f} s", flush=True)
    rewards = run.env.rollout(run.learner.controller(), replicas, 600, run.device).rewards
    others = (rewards[..., 100:].sum(0).mean(1) - RANDOM_RETURN) / (OPTIMAL_RETURN - RANDOM_RETURN)
    return torch.stack([*scores, others])


def td() -> None:
    curve("kernel_td multi_gauss", krl.KernelTD(kernel=krl.Gaussians(WIDTHS)))
    curve("kernel_td symmetric", krl.KernelTD(kernel=krl.Gaussians(0.11, symmetric=True)))
    curve("residual_td", krl.ResidualTD())
    grid = curve("grid_td", krl.GridTD())
    curve("grid_td symmetric", krl.GridTD(kernel=krl.Gaussians(symmetric=True)))
    best = curve("experiment=incremental_best", krl.IncrementalLSTD(kernel=krl.Gaussians(0.12)))
    print("  its lead on grid_td, and on other starts:", *map(plus_minus, best - grid), sep="  ")
    curve("sparse_lstd", krl.SparseLSTD())
    curve("experiment=beat_the_grid", krl.SparseLSTD(kernel=krl.Gaussians(0.12, symmetric=True)))


def distractors() -> None:
    curve("projections", krl.KernelTD(kernel=krl.Gaussians(projections=2)), distractors=4)
    curve("gauss", krl.KernelTD(), replicas=5, distractors=4)


def pruning() -> None:
    learner = krl.KernelTD(prune_every=25)
    run = krl.train(learner, krl.Pendulum(), episodes=300, replicas=20, **QUIET)
    for episodes in (300, 3000):
        extend(run, episodes=episodes)
        features = statistics.fmean(run.summary["features"])
        print(f"{episodes} episodes: {features:.1f} features, ", end="")
        print(f"score {plus_minus(run.evaluate(100)['score'])}", flush=True)


EXPERIMENTS = {
    **{
        function.__name__: function
        for function in (hill, moments, unseen, faulty, td, distractors, pruning)
    },
    "pendulum": on_gym(krl.GPOnline(), *(("Pendulum-v1", n, 20, -150) for n in (100, 200))),
    "car": on_gym(krl.GPOnline(), ("MountainCarContinuous-v0", 500, 10, 90)),
    "cartpole": on_gym(krl.GPOnline(), ("CartPole-v1", 500, 10, 475)),
    "harder": on_gym(
        krl.GPOnline(), ("InvertedPendulum-v5", 500, 3, 950), ("Acrobot-v1", 500, 3, -100), tests=10
    ),
    "kernel_q": on_gym(
        krl.KernelQ(),
        ("MountainCar-v0", 30_000, 10, -110),
        ("CartPole-v1", 30_000, 10, 475),
        ("Acrobot-v1", 30_000, 10, -100),
    ),
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help=", ".join(EXPERIMENTS))
    parser.add_argument("--seed", type=int, default=SEED)
    given = parser.parse_args()
    QUIET["seed"] = given.seed
    torch.set_num_threads(1)
    for name in given.names or EXPERIMENTS:
        EXPERIMENTS[name]()
