"""Kernel sets, and sparse expansions in them."""

from torchkrl.kernels.base import Basis, KernelSet
from torchkrl.kernels.expansion import Features, KernelExpansion
from torchkrl.kernels.gaussians import Gaussians
from torchkrl.kernels.scaling import Scaling

__all__ = ["Basis", "Features", "Gaussians", "KernelExpansion", "KernelSet", "Scaling"]
