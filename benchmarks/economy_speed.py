"""A step of a room's tracker with 96 stages of prices, beside do-mpc on the same problem.

Both get the same day of prices and of weather at each step, on one thread. do-mpc plans in the
learned model's linearisation, and has no filter, no margins and no steps past the 96.
"""

import argparse
import logging
import tempfile
import warnings
from functools import partial
from itertools import count
from pathlib import Path

import numpy as np
import torch

import torchkrl
from benchmarks.beds import rooms
from benchmarks.beds.draws import Draw
from benchmarks.measure import interleaved, processor
from torchkrl.models.model import Model

STAGES, ROUNDS = 96, 5


def in_do_mpc(room: rooms.Room, days: rooms.Days, learned: Model) -> rooms.Control:
    import do_mpc

    (a, b, c, _), (middle, usual) = learned.linearise(), learned.seen.mean(0).tolist()
    model, now = do_mpc.model.Model("discrete"), [0]
    x, u = model.set_variable("_x", "x", (len(a), 1)), model.set_variable("_u", "u")
    outside, price = (model.set_variable("_tvp", name) for name in ("outside", "price"))
    steady = room.loss * (middle - usual - 1)
    model.set_rhs("x", a @ x + b[:, :1] * (u - steady) + b[:, 1:] * (outside - usual))
    model.setup()
    mpc, air = do_mpc.controller.MPC(model), middle + c @ model.x["x"]
    mpc.settings.n_horizon, mpc.settings.t_step = STAGES, 1.0
    mpc.settings.supress_ipopt_output()
    mpc.set_objective(mterm=0 * air, lterm=price * u)
    mpc.set_rterm(u=1e-6)
    mpc.bounds["lower", "_u", "u"], mpc.bounds["upper", "_u", "u"] = 0, room.power
    for name, sign, end in (("cold", -1, rooms.BAND[0]), ("warm", 1, rooms.BAND[1])):
        mpc.set_nl_cons(name, sign * air, sign * end, soft_constraint=True, penalty_term_cons=100)
    tables = mpc.get_tvp_template()

    def tables_now(_: float) -> object:
        day = slice(now[0], now[0] + STAGES + 1)
        tables.master[:] = np.column_stack([days.outside[day], days.prices[day]]).ravel()
        return tables

    mpc.set_tvp_fun(tables_now)
    mpc.setup()
    mpc.set_initial_guess()

    def control(seen: float, time: int) -> float:
        now[0] = time
        return float(mpc.make_step(c.T * (seen - middle))[0, 0])

    return control


def compare(room: rooms.Room, folder: Path) -> None:
    rooms.train(Draw("room", room.seed, "steps"), folder, False)
    policy, days = torchkrl.load(folder / "run"), room.days("trial", 3)
    seen = (
        room.run(rooms.planning(room, policy, days, None, 0), days, STAGES)[0] + days.noise[:STAGES]
    )
    controls = {
        "torchkrl": rooms.planning(room, policy, days, None, 0),
        "do-mpc": in_do_mpc(room, days, torchkrl.load_model(folder / "run")),
    }

    def replay(control: rooms.Control) -> None:
        for time, reading in enumerate(seen):
            control(reading, time)

    jobs = {name: partial(replay, control) for name, control in controls.items()}
    ours, theirs = (1e3 * total / STAGES for total in interleaved(jobs, ROUNDS).values())
    print(f"  {room.seed}: {ours:.2f} ms against {theirs:.1f}, which is {ours / theirs:.3f} of it")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=0, help="the first")
    parser.add_argument("--rooms", type=int, default=6)
    given = parser.parse_args()
    logging.disable()
    warnings.filterwarnings("ignore", module="do_mpc|casadi")
    torch.set_num_threads(1)
    print(processor())
    fitting = (room for room in map(rooms.Room, count(given.seed)) if room.day == STAGES)
    for _ in range(given.rooms):
        with tempfile.TemporaryDirectory() as folder:
            compare(next(fitting), Path(folder))
