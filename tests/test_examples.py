import json
import re
import runpy
import shutil
import sys
from pathlib import Path

import pytest

EXAMPLES = Path(__file__).parents[1] / "examples"


def numbers(text):
    return [float(number) for number in re.findall(r"\d+\.\d+", text)]


def test_the_oven_reaches_its_target(capsys):
    runpy.run_path(EXAMPLES / "oven.py", run_name="__main__")
    assert numbers(capsys.readouterr().out) == [pytest.approx(180, abs=5)]


def test_own_parts_learn_from_python(capsys):
    runpy.run_path(EXAMPLES / "parts.py", run_name="__main__")
    returns = numbers(capsys.readouterr().out)
    assert len(returns) == 2
    assert min(returns) > 17  # Standing still earns 10.


@pytest.mark.slow
@pytest.mark.parametrize("choice", ["kernel=laplace", "learner=table_q"])
def test_own_parts_work_from_their_configs_and_checkpoints(choice, cli, python, tmp_path):
    sys.modules.pop("parts", None)  # Imported anew, its classes replace those of a script.
    shutil.copytree(EXAMPLES, tmp_path, dirs_exist_ok=True)
    cli("--config-dir", "conf", choice, "env=slider", "train.episodes=50", "hydra.run.dir=run")
    cli("resume", "run", "train.episodes=100")
    summary = json.loads((tmp_path / "run/summary.json").read_text())
    assert summary["episodes"] == [100]
    refused = python("-m", "torchkrl", "evaluate", "run", check=False).stderr
    assert re.search("'parts'.*--import", refused)
    (value,) = numbers(python("-m", "torchkrl", "evaluate", "run", "--import", "parts").stdout)
    assert value == pytest.approx(summary["eval_return"][0], abs=1e-3)
    assert value > 17
