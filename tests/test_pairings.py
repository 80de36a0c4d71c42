"""Every learner, kernel and environment together: it runs, or is refused with the reason."""

import json

import pytest
from cases import SMALL_GP
from test_log_learning import slider_log

from torchkrl.cli.configs import options

GP = ("gp_policy_iteration", "gp_online", "gp_mpc")
SMALL = {
    **{name: [f"learner.{key}={value}" for key, value in SMALL_GP.items()] for name in GP},
    "gp_mpc": ["learner.horizon=3"],
    "grid_td": ["learner.points_per_axis=4"],
}
LOG = ["env.path=log.csv", "env.state=[x]", "env.action=[push]", "env.reward=reward"]
QUICK = ["train.transitions=20", "eval.episodes=0", "report.figures=false", "hydra.run.dir=run"]


def reason_against(learner, kernel, env):
    if learner in (*GP, "identify") and kernel:
        return "takes no kernel set"
    if learner not in (*GP, "kernel_q") and env in ("gym", "log"):
        return "needs a model"
    if kernel == "symmetric" and (learner == "kernel_q" or env == "park_on_hill"):
        return "Symmetric kernels assume"
    if env == "log" and learner not in ("gp_policy_iteration", "gp_mpc"):
        return "learns by acting"
    return None


LEARNERS, KERNELS, ENVS = map(options, ("learner", "kernel", "env"))
# The quick tests give each learner and kernel one environment, in turn.
PAIRINGS = [(learner, None, env) for learner in GP for env in ENVS] + [
    pytest.param(learner, kernel, env, marks=[pytest.mark.slow] * ((i + j + k) % len(ENVS) > 0))
    for i, learner in enumerate(LEARNERS)
    for j, kernel in enumerate(KERNELS)
    for k, env in enumerate(ENVS)
]


@pytest.mark.parametrize(("learner", "kernel", "env"), PAIRINGS)
def test_a_pairing_runs_or_is_refused_before_training(learner, kernel, env, cli, hurry, tmp_path):
    hurry()
    slider_log(tmp_path / "log.csv")
    choices = [f"learner={learner}", f"env={env}", *[f"kernel={kernel}"] * bool(kernel)]
    status, output = cli(*choices, *SMALL.get(learner, []), *LOG * (env == "log"), *QUICK)
    if reason := reason_against(learner, kernel, env):
        assert status == 1
        assert reason in output
        assert not (tmp_path / "run").exists()
    else:
        assert status == 0, output
        assert json.loads((tmp_path / "run/summary.json").read_text())["transitions"] == [20]
