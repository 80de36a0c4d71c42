import dataclasses
import json

import pytest
import torch
from matplotlib.image import imread
from omegaconf import OmegaConf

import torchkrl
from torchkrl.cli.configs import CONF, options
from torchkrl.components import plain
from torchkrl.training.settings import KEYS, Settings

QUICK = ["train.episodes=2", "eval.episodes=2", "report.figures=false"]
SLOW_IMPORTS = "print(sorted({'lightning', 'gpytorch', 'numba'} & set(sys.modules)))"


def test_the_main_job_leaves_a_run_folder_and_no_warnings(python, tmp_path):
    done = python("-m", "torchkrl", "learner=kernel_td", "kernel=multi_gauss", "train.episodes=3")
    (folder,) = (tmp_path / "outputs").iterdir()
    assert f"Run folder: outputs/{folder.name}" in done.stdout
    assert all(line.startswith("kernel_td:") for line in done.stderr.splitlines() if line)
    assert json.loads((folder / "summary.json").read_text())["transitions"] == [120]
    assert OmegaConf.load(folder / ".hydra/config.yaml").train.episodes == 3
    figures = {path.stem: imread(path) for path in (folder / "figures").iterdir()}
    assert figures.keys() == {"learning_curve", "features", "value_and_policy"}
    assert all(image.std() > 0.05 for image in figures.values())


def test_resume_and_evaluate(cli, tmp_path):
    assert cli(*QUICK, "hydra.run.dir=run")[0] == 0
    assert cli("resume", "run", "train.episodes=5")[0] == 0
    summary = json.loads((tmp_path / "run/summary.json").read_text())
    assert summary["episodes"] == [5]
    assert f"{summary['eval_return'][0]:.5g}" in cli("evaluate", "run/checkpoints/last.ckpt")[1]
    assert "score" in cli("evaluate", "run", "--episodes", "100")[1]


def test_a_sweep_gives_each_job_its_settings(cli, tmp_path):
    assert cli("-m", *QUICK, "learner.alpha=1,0.625", "seed=0,1", "hydra.sweep.dir=s")[0] == 0
    states = [torch.load(tmp_path / f"s/{job}/checkpoints/last.ckpt") for job in range(4)]
    chosen = [(s["learner"]["settings"]["alpha"], s["settings"]["seed"]) for s in states]
    assert chosen == [(1, 0), (1, 1), (0.625, 0), (0.625, 1)]


def test_tensorboard_gets_the_metrics(cli, tmp_path):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    cli(*QUICK, "report.tensorboard=true", "hydra.run.dir=run")
    events = EventAccumulator(str(tmp_path / "run/tensorboard")).Reload()
    assert [event.value for event in events.Scalars("transitions")] == [40, 80]


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("learner.gama=0.5", "Did you mean 'learner.gamma'"),
        ("+learner.gama=0.5", "Did you mean 'learner.gamma'"),
        ("trian.episodes=3", "Did you mean 'train' or 'trial'?"),
        ("learner=kernal_td", "Did you mean 'kernel_td'"),
        ("resum run", "Did you mean 'resume'"),
        ("learner.gamma=1.5", "learner.gamma must be in [0, 1)"),
        ("learner.gamma=high", "learner.gamma must be a number"),
        ("kernel.widths=[-0.1]", "kernel.widths must be in"),
        ("replicas=0", "replicas must be a whole number"),
        ("seed=${nope}", "nope"),
        ("seed=[", "Cannot read"),
        ("resume nowhere", "no checkpoint at nowhere"),
        ("evaluate", "required: RUN"),
        pytest.param(
            "device=cuda",
            "no CUDA GPU",
            marks=pytest.mark.skipif(torch.cuda.is_available(), reason="there is a GPU"),
        ),
    ],
)
def test_a_mistake_gives_one_message_and_leaves_nothing(cli, tmp_path, command, message):
    status, output = cli(*command.split())
    assert status == 1
    assert message in output
    assert len(output.splitlines()) == 1
    assert not list(tmp_path.glob("outputs/*"))


def test_a_folder_that_cannot_be_made_is_named(cli, tmp_path):
    (tmp_path / "file").touch()
    status, output = cli("hydra.run.dir=file/run")
    assert status == 1
    assert "file/run" in output


def test_help_mistakes_and_load_need_no_slow_import(python, cli):
    cli(*QUICK, "hydra.run.dir=run")
    done = python(
        "-c",
        "import sys, torchkrl\n"
        "from torchkrl.cli.main import dispatch\n"
        "dispatch(['--help'])\n"
        "assert 'torch' not in sys.modules\n"
        "torchkrl.load('run').predict([0, 0])\n"
        "try: dispatch(['learner.gamma=2'])\n"
        f"except torchkrl.InputError: {SLOW_IMPORTS}",
    )
    assert done.stdout.endswith("[]\n")
    assert all(name in done.stdout for name in [*options("learner"), *options("env"), "resume"])


def test_configs_and_python_have_the_same_defaults(cli):
    config = OmegaConf.load(CONF / "config.yaml")
    assert {name: OmegaConf.select(config, key) for name, key in KEYS.items()} == vars(Settings())
    for group in ("learner", "env"):
        for name in options(group):
            node = dict(
                OmegaConf.create(cli("--cfg", "job", f"{group}={name}")[1])[group].items_ex(False)
            )
            kind = getattr(torchkrl, node.pop("_target_").removeprefix("torchkrl."))
            defaults = {
                field.name: "???" if field.default is dataclasses.MISSING else field.default
                for field in dataclasses.fields(kind)
                if field.default_factory is dataclasses.MISSING and not field.metadata
            }
            assert (kind.name, node) == (name, plain(defaults, name))
