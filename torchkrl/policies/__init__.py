"""Controllers on tensors, and the NumPy policy that users hold."""

from torchkrl.policies.controller import Controller
from torchkrl.policies.lookahead import Lookahead
from torchkrl.policies.policy import Policy
from torchkrl.policies.status import PolicyStatus

__all__ = ["Controller", "Lookahead", "Policy", "PolicyStatus"]
