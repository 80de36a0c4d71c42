"""A GP model on fewer centres, for an exported filter."""

from dataclasses import replace

import torch

from torchkrl.dynamics import Controls, States
from torchkrl.errors import InputError
from torchkrl.gp.regression import GaussianProcess, Inputs, Normals, solve_each
from torchkrl.gp.sparse import SparseGP
from torchkrl.gp.subsets import informative_rows
from torchkrl.models.given import GivenDynamics
from torchkrl.models.gp_law import GPLaw
from torchkrl.models.learned import LearnedDynamics
from torchkrl.models.memory.narx import Narx
from torchkrl.models.memory.smoothing import NO_SIGNAL

# Of a GP's signal. With less noise its weights grow until float32 cannot add them up.
FLOAT_NOISE = 1e-3


def check_exportable(model: LearnedDynamics) -> None:
    if not model.is_compilable():
        own = model.dynamics if isinstance(model, GivenDynamics) else model
        raise InputError(
            f"This controller runs your own {type(own).__name__}, which no export can carry. Keep "
            "the policy in Python, or train with the built-in model."
        )


def _on_centres(gp: GaussianProcess, inputs: Inputs, centres: int, draws: Normals) -> SparseGP:
    """The mean and each draw are regressed on the kernels that are kept."""
    points, targets = gp.standardised(inputs, gp.mean(inputs))
    root = gp.deviations(draws).permute(1, 2, 0)
    if gp.prior.signal.max() <= NO_SIGNAL:
        return SparseGP.of(gp, root)
    kept = informative_rows(points / gp.prior.lengths.amin(0), centres)
    prior = replace(gp.prior, noise=(FLOAT_NOISE * gp.prior.signal).clamp(min=1e-6), sensor=None)
    small = replace(gp, inputs=points[kept], targets=targets[kept], prior=prior)
    features = small.features(points)[0]
    gram = features @ features.mT
    gram.diagonal(dim1=1, dim2=2).add_(prior.noise[:, None])
    coefficients = solve_each(gram, features @ (gp.covariance(points) @ root))
    root = torch.linalg.solve_triangular(small.kernel_factor().mT, coefficients, upper=True)
    return SparseGP.of(small.given(points, targets), root)


def reduced(
    model: LearnedDynamics,
    states: States,
    actions: Controls,
    centres: int,
    draws: Normals | None = None,
) -> Narx:
    """On so many centres, with weights that suit float32. What that misses counts as noise.

    Its own normals are one for each of the `draws`.
    """
    check_exportable(model)
    assert isinstance(model, GPLaw)
    whole, inputs = Narx.of(model), model.lags.regressors(states, actions)
    exact, unknown = model.gp.predict(inputs)
    gp = _on_centres(model.gp, inputs, centres, model.normals(0) if draws is None else draws)
    missed = (gp.mean(inputs) - exact).square().mean(0) + unknown.median(0).values
    floor = 1e-8 * model.typical_change.square()
    return replace(
        whole, gp=gp, process=model.process + missed + floor, sensor=model.sensor + floor
    )
