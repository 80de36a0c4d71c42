"""Batches of exact LASSO paths. Nothing here knows of reinforcement learning."""

from torchkrl.lasso.egd import EGD, EGDResult
from torchkrl.lasso.problem import Status

__all__ = ["EGD", "EGDResult", "Status"]
