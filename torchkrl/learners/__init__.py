"""The learning methods. A learner owns no environment, logger or file."""

from torchkrl.learners.base import Learner
from torchkrl.learners.gp_mpc import GPMPC
from torchkrl.learners.gp_online import GPOnline
from torchkrl.learners.gp_policy_iteration import GPPolicyIteration
from torchkrl.learners.grid_td import GridTD
from torchkrl.learners.identification import Identification
from torchkrl.learners.incremental_lstd import IncrementalLSTD
from torchkrl.learners.kernel_q import KernelQ
from torchkrl.learners.kernel_td import KernelTD
from torchkrl.learners.residual_td import ResidualTD
from torchkrl.learners.sparse_lstd import SparseLSTD

__all__ = [
    "GPMPC",
    "GPOnline",
    "GPPolicyIteration",
    "GridTD",
    "Identification",
    "IncrementalLSTD",
    "KernelQ",
    "KernelTD",
    "Learner",
    "ResidualTD",
    "SparseLSTD",
]
