"""Writes a small checkpoint of each learner, and what it answers. Run it once for a new format."""

import json
import shutil
import tempfile
from pathlib import Path

import numpy as np
from cases import CASES, SMALL_GP, Case
from test_log_learning import slider_log

import torchkrl
from torchkrl.training.checkpoint import FORMAT_VERSION

STORED = Path(__file__).parent / "stored"


def answers(policy):
    shape = policy.task.observations.array_shape
    points = 0.5 * np.sin(np.arange(5 * np.prod(shape))).reshape(5, *shape)
    return {"actions": policy.predict(points)[0].tolist(), "values": policy.value(points).tolist()}


if __name__ == "__main__":
    folder, expected = STORED / f"format{FORMAT_VERSION}", {}
    folder.mkdir(parents=True)  # Those of a released format are never written again.
    with tempfile.TemporaryDirectory() as scratch:
        log = torchkrl.Log(**slider_log(Path(scratch, "log.csv")), goal=0, tolerance=0.5)
        log.recorded, log.path = log.recorded, ["log.csv"]
        cases = CASES | {"log": Case(torchkrl.GPPolicyIteration(**SMALL_GP), log, 40)}
        for name, case in cases.items():
            name = name.replace(" ", "_")
            run = case.train(case.half, replicas=1, out=Path(scratch, name))
            shutil.copy(run.folder / "checkpoints/last.ckpt", folder / f"{name}.ckpt")
            expected[name] = answers(run.policy())
    (folder / "answers.json").write_text(json.dumps(expected) + "\n")
