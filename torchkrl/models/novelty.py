"""How far states are from those that were seen."""

import torch

from torchkrl.dynamics import Numbers, States
from torchkrl.gp.regression import GaussianProcess, Hyperparameters
from torchkrl.gp.subsets import informative_rows
from torchkrl.spaces import Space, embed_angles, embedded_dims

# A tenth of the box is about the distance at which a plant starts to behave differently.
LENGTH, NOISE, MOST_POINTS = 0.1, 0.01, 500


def novelty(box: Space, seen: States, states: States) -> Numbers:
    """The variance of a unit GP that has observed the states seen: 0 among them, 1 far away."""
    low, high = box.bounds(seen.device)
    scale = LENGTH * (high - low)[embedded_dims(box.size, box.angles)]
    middle = embed_angles(seen, box.angles).mean(0)
    inputs = (embed_angles(seen, box.angles) - middle) / scale
    inputs = inputs[informative_rows(inputs, MOST_POINTS)]
    one = inputs.new_ones(1)
    prior = Hyperparameters(torch.ones_like(inputs[:1]), one, 0 * one[None], NOISE * one)
    unit = GaussianProcess(inputs, 0 * inputs[:, :1], middle, scale, 0 * one, one, prior)
    return unit.predict(embed_angles(states, box.angles))[1][:, 0]
