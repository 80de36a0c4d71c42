"""The part that the TD family shares: a value function, made a policy by the task's model."""

from dataclasses import dataclass

from jaxtyping import Int
from torch import Tensor

from torchkrl.envs import Transitions
from torchkrl.errors import InputError, check_choice, check_count, check_number
from torchkrl.kernels import KernelExpansion, KernelSet, Scaling
from torchkrl.learners.base import Chart, Learner
from torchkrl.policies import Lookahead


@dataclass(eq=False, repr=False, kw_only=True)
class LookaheadLearner(Learner):
    """A learner of a value function, which acts by looking one step ahead in the task's model.

    Args:
        gamma: the discount.
        action_levels: values tried on each axis of a continuous action.
        backend: "auto" runs built-in parts as compiled loops on the CPU, and "torch" never does.
    """

    gamma: float = 0.9
    action_levels: int = 3
    backend: str = "auto"

    def check(self) -> None:
        check_number("learner.gamma", self.gamma, "[0, 1)")
        check_count("learner.action_levels", self.action_levels, least=2, most=201)
        check_choice("learner.backend", self.backend, ["auto", "torch"])

    def build_values(self, kernel: KernelSet, narrowing: float = 1.0) -> None:
        if self.task.model is None:
            raise InputError(
                f"{self.name} needs a model of the dynamics, and this environment has none. "
                "Use learner=gp_online or learner=kernel_q on Gymnasium environments, and "
                "learner=gp_policy_iteration on logs."
            )
        self.model = self.task.model
        if kernel.even and not self.model.symmetric:
            raise InputError(
                f"Symmetric kernels assume V(s) = V(-s), which {self.model.name} does not "
                "declare. Use kernel=gauss or kernel=multi_gauss."
            )
        scaling = Scaling.of(self.task.observations, self.replicas, self.device, narrowing)
        self.values = KernelExpansion(kernel, scaling)
        built_in = self.is_unchanged() and kernel.is_unchanged()
        self.compiled = self.backend == "auto" and self.device.type == "cpu" and built_in
        # In a tuple, so that the module does not store the values a second time.
        self._greedy = (self._lookahead(self.values),)

    def _lookahead(self, values: KernelExpansion) -> Lookahead:
        options = self.task.actions.options(self.action_levels, self.device)
        return Lookahead(self.model, values, options, self.gamma, self.compiled)

    def warm_up(self) -> None:
        if (greedy := self.controller()).follows(self.model):
            greedy.follow(self.values.centres[:, :0], 0, None)

    def no_transitions(self) -> Transitions:
        sizes = self.task.observations.size, self.task.actions.size
        return Transitions.empty(self.replicas, *sizes, self.device)

    @property
    def steps_per_update(self) -> int:
        return self.model.horizon

    def controller(self, replica: int | None = None) -> Lookahead:
        return self._greedy[0] if replica is None else self._lookahead(self.values.replica(replica))

    def feature_counts(self) -> Int[Tensor, "replica"]:
        return self.values.mask.sum(1)

    def chart(self, replica: int) -> Chart:
        space = self.task.observations
        centres = self.values.centres[replica][self.values.mask[replica]]
        return Chart(space, centres, move=lambda *step: space.clamped(self.model.move(*step)))
