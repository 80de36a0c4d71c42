"""The hill, and the car's path on it."""

import torch
from matplotlib.figure import Figure

from torchkrl.envs import hill
from torchkrl.learners import Learner
from torchkrl.plots.canvas import array, panels
from torchkrl.spaces import tensor

STEPS_NUMBERED = 6


def car_path(env: hill.ParkOnHill, learner: Learner, replica: int = 0) -> Figure:
    states = env.rollout(learner.controller(replica), 1, 1, learner.device).states[:, 0, 0]
    path = torch.cat([tensor([hill.START], learner.device), states])
    x, speed, height = array(path[:, 0]), array(path[:, 1]), array(hill.height(path[:, 0]))
    ground = torch.linspace(-1, 1, 200, device=learner.device)
    figure, (side, phase) = panels(2)
    side.fill_between(array(ground), array(hill.height(ground)), -0.4, color="0.85")
    side.plot(x, height, "o")
    phase.plot(x, speed, "o-")
    for step in range(STEPS_NUMBERED + 1):
        for axes, y in ((side, height), (phase, speed)):
            offset = (2, 7 + 9 * (step % 2))
            axes.annotate(step, (x[step], y[step]), offset, textcoords="offset points", ha="center")
    target = [hill.GOAL[0] - hill.TARGET_RADIUS, hill.GOAL[0] + hill.TARGET_RADIUS]
    side.axvspan(*target, color="C2", alpha=0.25, label="target")
    phase.fill_between(target, -hill.TARGET_RADIUS, hill.TARGET_RADIUS, color="C2", alpha=0.4)
    side.set(xlabel="x", ylabel="height", xlim=(-1, 1), ylim=(-0.4, 0.6))
    side.legend(loc="upper left")
    phase.set(xlabel="x", ylabel="speed", xlim=(-1, 1), ylim=(-2, 2.4))
    figure.suptitle("the true car under the policy, with its first steps numbered")
    return figure
