"""What each part of `gp_mpc` adds: a task's returns with that part left out."""

import argparse
from unittest import mock

from benchmarks import mpc
from torchkrl.learners import gp_mpc
from torchkrl.models import observer

design = gp_mpc.design


def designed_with(**fixed: object) -> tuple:
    return gp_mpc, "design", lambda *given, **settings: design(*given, **settings | fixed)


# The task, and what to put in the part's place.
PARTS = {
    "timing": ("swingup1000", designed_with(horizon=25, repeat=1)),
    "angles": ("pendulum", (observer, "recognise_pairs", lambda *_: [])),
    "curiosity": ("car", designed_with(curious=False)),
    "termination": ("cartpole", (gp_mpc, "fit_quadric_sets", lambda *_: [])),
    "validation": ("reacher", (gp_mpc.GPMPC, "validates_fits", False)),
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="+", choices=PARTS)
    given, seeds = mpc.set_up(parser)
    for part in given.parts:
        name, patch = PARTS[part]
        print(f"Without {part}:")
        with mock.patch.object(*patch):
            mpc.task(name, seeds, given.episodes)
