"""The learning methods. A learner owns no environment, logger or file."""

from torchkrl.learners.base import Learner
from torchkrl.learners.kernel_td import KernelTD

__all__ = ["KernelTD", "Learner"]
