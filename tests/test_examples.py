import json
import re
import shutil
from pathlib import Path

import pytest

EXAMPLES = Path(__file__).parents[1] / "examples"


@pytest.fixture(autouse=True)
def own_folder(tmp_path):
    shutil.copytree(EXAMPLES, tmp_path, dirs_exist_ok=True)


def numbers(text):
    return [float(number) for number in re.findall(r"\d+\.\d+", text)]


def test_the_oven_reaches_its_target(python):
    assert numbers(python("oven.py").stdout) == [pytest.approx(180, abs=5)]


def test_own_parts_learn_from_python(python):
    returns = numbers(python("parts.py").stdout)
    assert len(returns) == 2
    assert min(returns) > 17  # Standing still earns 10.


@pytest.mark.parametrize("choice", ["kernel=laplace", "learner=table_q"])
def test_own_parts_work_from_their_configs_and_checkpoints(choice, python, tmp_path):
    train = ["--config-dir", "conf", choice, "env=slider", "train.episodes=50", "hydra.run.dir=run"]
    python("-m", "torchkrl", *train)
    refused = python("-m", "torchkrl", "evaluate", "run", check=False)
    assert "'parts'" in refused.stderr
    assert "--import" in refused.stderr
    python("-m", "torchkrl", "resume", "run", "train.episodes=100", "--import", "parts")
    summary = json.loads((tmp_path / "run/summary.json").read_text())
    assert summary["episodes"] == [100]
    assert summary["eval_return"][0] > 17
