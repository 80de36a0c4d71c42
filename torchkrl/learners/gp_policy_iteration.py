"""GP policy iteration on one batch of transitions: Rasmussen and Kuss (2003)."""

import sys
from dataclasses import dataclass
from typing import ClassVar

from jaxtyping import Float
from torch import Tensor

from torchkrl.envs import Transitions
from torchkrl.errors import check_number
from torchkrl.gp.learning import with_reward_function
from torchkrl.learners.gp import GPLearner


@dataclass(eq=False, repr=False, kw_only=True)
class GPPolicyIteration(GPLearner):
    """Fit the world to uniform samples of a simulator, random actions or a log, and plan once."""

    name = "gp_policy_iteration"
    default_budget: ClassVar[dict[str, int]] = {"transitions": 50}
    offline = True

    support_points: int | None = None
    planning_actions: int = 41
    acting_actions: int = 41
    pessimism: float = 0.1

    def check(self) -> None:
        super().check()
        check_number("learner.pessimism", self.pessimism, "[0, inf)")

    @property
    def refinements(self) -> int:
        return 1

    @property
    def steps_per_update(self) -> int:
        return sys.maxsize

    def act(
        self, observations: Float[Tensor, "replica dim"], clock: int
    ) -> Float[Tensor, "replica action"]:
        return self.random_actions(clock)

    def learn(self, replica: int, data: Transitions) -> None:
        world, streams = self.fit(data), self.streams[replica]
        if self.task.reward_function is not None:
            world = with_reward_function(
                world, self.task.reward_function, data, self.model_points, streams
            )
        distrust = self.pessimism if self.task.logged else 0.0
        self.agents[replica], _ = self.planning.agent(world, data, streams, distrust=distrust)
