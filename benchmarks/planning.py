"""Planning on the hill, beside dense matrices and GPyTorch predictions on every sweep."""

import dataclasses
from dataclasses import replace

import gpytorch
import torch
from torch import Tensor

import torchkrl
from benchmarks.measure import interleaved
from torchkrl.gp.fitting import FittedModel
from torchkrl.gp.regression import GaussianProcess
from torchkrl.planners.value.bellman import Bellman, predict_each
from torchkrl.planners.value.interpolation import ValueFunction
from torchkrl.planners.value.support import Support


class ByLibrary(GaussianProcess):
    def predict(self, inputs: Tensor) -> tuple[Tensor, Tensor]:
        model = vars(self).get("model") or vars(self).setdefault("model", FittedModel(self))
        with gpytorch.settings.min_variance(double_value=0.0):
            parts = [model(part) for part in inputs.split(400)]
            mean = torch.cat([part.mean for part in parts], 1).T
            return mean, torch.cat([part.variance for part in parts], 1).T


class Forgetful(Bellman):
    """Predicts every outcome, and its weights, anew for each sweep after the first."""

    def _improve(self, value: ValueFunction, outcomes: tuple) -> tuple:
        if self._cached is not None:
            outcomes, self._cached = predict_each(self.mdp, self.support.points, self.tried), None
        return super()._improve(value, outcomes)


if __name__ == "__main__":
    torch.set_num_threads(1)
    torch.set_grad_enabled(False)
    quiet = {"progress": False, "eval_episodes": 0}
    learner = torchkrl.train(torchkrl.GPPolicyIteration(), torchkrl.ParkOnHill(), **quiet).learner
    planner, search = learner.agents[0].planner, learner.planning.planning
    grid, dynamics = planner.support, planner.mdp.dynamics
    fields = {
        field.name: getattr(dynamics.gp, field.name) for field in dataclasses.fields(dynamics.gp)
    }
    slow = replace(planner.shaped, dynamics=replace(dynamics, gp=ByLibrary(**fields)))
    dense = Support(grid.box, [grid.points], grid.spacing)

    def plan(kind: type[Bellman], mdp: object, support: Support) -> Tensor:
        interpolator = replace(planner.solution.value.interpolator, support=support)
        return kind(mdp, support, search).iterate(interpolator, 10).history

    jobs = {
        "torchkrl": lambda: plan(Bellman, planner.shaped, grid),
        "dense, GPyTorch": lambda: plan(Forgetful, slow, dense),
    }
    ours, theirs = (job() for job in jobs.values())
    print(f"{len(ours) - 1} sweeps; the values differ by {(ours - theirs).abs().max():.0e}")
    seconds = interleaved(jobs, 3)
    for name, each in seconds.items():
        print(f"{name:18}{1000 * each:8.0f} ms{each / seconds['torchkrl']:8.1f}")
