"""A step of the two heaters' tracker on one thread, beside do-mpc and a linear plan in OSQP.

Times are in bare steps of Gymnasium's Pendulum-v1. Each controller replays the same trial's inputs.
"""

import argparse
import logging
import warnings
from collections.abc import Callable
from functools import partial

import gymnasium
import numpy as np
import osqp
import torch
from scipy import sparse

import torchkrl
from benchmarks import tracking
from benchmarks.measure import interleaved, processor
from benchmarks.processes import Array, Heaters
from torchkrl.training.run import Run

# From the readings, the setpoints and the last action.
Step = Callable[[Array, Array, Array], object]

ROUNDS, MOVE_WEIGHT = 41, 0.01


def ours(policy: torchkrl.Policy) -> Step:
    return lambda seen, wanted, last: policy.step(seen, wanted, applied=last)


def in_osqp(run: Run) -> Step:
    """The same blocks in the model's linearisation, condensed once. It has no filter."""
    (a, b, c, _), blocks = run.model().linearise(), run.learner.agents[0].planner.problem.block_of
    size, middle = 2 * (blocks[-1] + 1), run.model().seen.mean(0).numpy()
    free, forced, by_state, by_plan = np.eye(len(a)), np.zeros((len(a), size)), [], []
    for block in blocks:
        free, forced = a @ free, a @ forced + b @ np.eye(2, size, 2 * block)
        by_state.append(c @ free), by_plan.append(c @ forced)
    by_state = np.vstack(by_state)
    by_plan = np.vstack(by_plan)
    moves = np.eye(size) - np.eye(size, k=-2)
    hessian, solver = by_plan.T @ by_plan + MOVE_WEIGHT * moves.T @ moves, osqp.OSQP()
    bounds = np.full(size, -50.0), np.full(size, 50.0)
    solver.setup(
        sparse.csc_matrix(hessian),
        np.zeros(size),
        sparse.eye(size, format="csc"),
        *bounds,
        verbose=False,
    )
    of_readings = by_plan.T @ by_state @ c.T
    of_setpoints = by_plan.T @ np.tile(np.eye(2), (len(blocks), 1))

    def step(seen: Array, wanted: Array, last: Array) -> Array:
        slope = of_readings @ (seen - middle) - of_setpoints @ (wanted - middle)
        slope[:2] -= MOVE_WEIGHT * (last - 50)
        solver.update(q=slope)
        return solver.solve(raise_error=True).x[:2] + 50

    return step


def in_do_mpc(run: Run) -> Step:
    """The same horizon in that linearisation, by IPOPT. It has no filter either."""
    import do_mpc

    (a, b, c, _), middle = run.model().linearise(), run.model().seen.mean(0).numpy()
    model = do_mpc.model.Model("discrete")
    x, u = model.set_variable("_x", "x", (len(a), 1)), model.set_variable("_u", "u", (2, 1))
    model.set_variable("_tvp", "r", (2, 1))

    model.set_rhs("x", a @ x + b @ u)
    model.setup()
    mpc, error = do_mpc.controller.MPC(model), c @ model.x["x"] - model.tvp["r"]
    mpc.settings.n_horizon, mpc.settings.t_step = run.learner.agents[0].planner.horizon, 1.0
    mpc.settings.supress_ipopt_output()
    mpc.set_objective(mterm=error.T @ error, lterm=error.T @ error)
    mpc.set_rterm(u=MOVE_WEIGHT)
    mpc.bounds["lower", "_u", "u"], mpc.bounds["upper", "_u", "u"] = -50, 50
    setpoints = mpc.get_tvp_template()
    mpc.set_tvp_fun(lambda _: setpoints)
    mpc.setup()
    mpc.set_initial_guess()

    def step(seen: Array, wanted: Array, last: Array) -> Array:
        setpoints["_tvp", :, "r"] = wanted - middle
        return mpc.make_step(c.T @ (seen - middle)[:, None])

    return step


def replay(step: Step, inputs: list[tuple[Array, Array, Array]]) -> None:
    for given in inputs:
        step(*given)


def main(seed: int) -> None:
    plant, inputs = Heaters(), []
    plain = tracking.trained(plant, seed)
    limited = tracking.trained(
        plant, seed, limits={0: [None, plant.setpoints[1][0] - 2]}, max_move=[20, 20]
    )
    policy, last = plain.policy(), np.array(plant.idle, float)

    def recorded(seen: Array, wanted: Array) -> Array:
        nonlocal last
        inputs.append((seen[0], np.array(wanted, float), last))
        return (last := policy.step(seen[0], wanted, applied=last))

    plant.trial(recorded, seed)
    steps = {
        "torchkrl": ours(plain.policy()),
        "torchkrl, with a limit that binds": ours(limited.policy()),
        "OSQP": in_osqp(plain),
        "do-mpc": in_do_mpc(plain),
    }
    jobs = {name: partial(replay, step, inputs) for name, step in steps.items()}
    slow, action = {"do-mpc": jobs.pop("do-mpc")}, np.zeros(1, np.float32)
    env = gymnasium.make("Pendulum-v1").unwrapped
    env.reset(seed=0)
    jobs["bare"] = partial(replay, lambda *_: env.step(action), inputs)
    seconds = interleaved(jobs, ROUNDS) | interleaved(slow, 1)
    tracker = plain.learner.agents[0].planner
    unit = seconds.pop("bare") / len(inputs)
    print(
        f"{processor()}: a bare step takes {1e6 * unit:.0f} us. "
        f"The horizon is {tracker.horizon}, "
        f"and the law has {tracker.law.law_centres.shape[1]} centres."
    )
    for name, total in seconds.items():
        print(f"  {name}: {total / len(inputs) / unit:.1f} bare steps")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=7200)
    logging.disable()
    warnings.filterwarnings("ignore", module="do_mpc|casadi")
    torch.set_num_threads(1)
    main(parser.parse_args().seed)
