"""Planning on the hill, beside dense matrices and GPyTorch predictions on every sweep."""

import dataclasses

import gpytorch
import torch
from gpytorch.kernels import LinearKernel, RBFKernel, ScaleKernel
from torch import Tensor

import torchkrl
from benchmarks.measure import interleaved
from torchkrl.gp.planner import Planner, predict_each
from torchkrl.gp.regression import GaussianProcess, trend_terms
from torchkrl.gp.support import Support
from torchkrl.gp.value import ValueFunction


class LibraryModel(gpytorch.models.ExactGP):
    """The same GPs, as GPyTorch's own documentation would build them. Inputs are (1, x)."""

    def __init__(self, gp: GaussianProcess) -> None:
        batch, dims, prior = gp.targets.shape[1:], gp.inputs.shape[1], gp.prior
        noise = prior.noise[:, None].expand(-1, len(gp.inputs))
        with gpytorch.settings.min_fixed_noise(double_value=0.0):
            likelihood = gpytorch.likelihoods.FixedNoiseGaussianLikelihood(noise)
        super().__init__(trend_terms(gp.inputs, 1), gp.targets.T, likelihood)
        local = RBFKernel(dims, batch_shape=batch, active_dims=tuple(range(1, dims + 1)))
        self.local = ScaleKernel(local, batch_shape=batch)
        self.trend = LinearKernel(dims + 1, batch_shape=batch)
        self.double().eval()
        local.lengthscale, self.local.outputscale = prior.lengths[:, None], prior.signal
        self.trend.variance = prior.trend[:, None]

    def forward(self, terms: Tensor) -> gpytorch.distributions.MultivariateNormal:
        covariance = self.local(terms) + self.trend(terms)
        return gpytorch.distributions.MultivariateNormal(
            terms.new_zeros(covariance.shape[:-1]), covariance
        )


class ByLibrary(GaussianProcess):
    def predict(self, inputs: Tensor) -> tuple[Tensor, Tensor]:
        model = self.__dict__.get("model") or self.__dict__.setdefault("model", LibraryModel(self))
        terms = trend_terms((inputs - self.input_mean) / self.input_scale, 1)
        with gpytorch.settings.min_variance(double_value=0.0):
            parts = [model(part) for part in terms.split(400)]
            mean = torch.cat([part.mean for part in parts], 1).T
            variance = torch.cat([part.variance for part in parts], 1).T
        return mean * self.target_scale + self.target_mean, variance * self.target_scale.square()


class Forgetful(Planner):
    """Predicts every outcome, and its weights, anew for each sweep after the first."""

    def _improve(self, value: ValueFunction, outcomes: tuple) -> tuple:
        if self._cached is not None:
            outcomes, self._cached = predict_each(self.model, self.support.points, self.tried), None
        return super()._improve(value, outcomes)


if __name__ == "__main__":
    torch.set_num_threads(1)
    torch.set_grad_enabled(False)
    quiet = {"progress": False, "eval_episodes": 0}
    learner = torchkrl.train(torchkrl.GPPolicyIteration(), torchkrl.ParkOnHill(), **quiet).learner
    agent, search = learner.agents[0], learner.planning.planning
    grid, gp = agent.interpolator.support, agent.world.dynamics
    fields = {field.name: getattr(gp, field.name) for field in dataclasses.fields(gp)}
    world = dataclasses.replace(agent.world, dynamics=ByLibrary(**fields))
    slow = dataclasses.replace(agent.outlook, world=world)
    dense = Support(grid.box, [grid.points], grid.spacing)

    def plan(kind: type[Planner], model: object, support: Support) -> Tensor:
        interpolator = dataclasses.replace(agent.interpolator, support=support)
        return kind(model, support, search, agent.gamma).iterate(interpolator, 10)[1]

    jobs = {
        "torchkrl": lambda: plan(Planner, agent.outlook, grid),
        "dense, GPyTorch": lambda: plan(Forgetful, slow, dense),
    }
    ours, theirs = (job() for job in jobs.values())
    print(f"{len(ours) - 1} sweeps; the values differ by {(ours - theirs).abs().max():.0e}")
    seconds = interleaved(jobs, 3)
    for name, each in seconds.items():
        print(f"{name:18}{1000 * each:8.0f} ms{each / seconds['torchkrl']:8.1f}")
