"""GP policy iteration on one batch of transitions: Rasmussen and Kuss (2003)."""

import sys
from dataclasses import dataclass
from typing import ClassVar

from jaxtyping import Float
from torch import Tensor

from torchkrl.envs import Transitions
from torchkrl.errors import check_number
from torchkrl.learners.gp_value import GPValueLearner
from torchkrl.models.observer import Observer
from torchkrl.planners.base import MDP
from torchkrl.policies.agent import Agent


@dataclass(eq=False, repr=False, kw_only=True)
class GPPolicyIteration(GPValueLearner):
    """Fit a model to uniform samples of a simulator, random actions or a log, and plan once."""

    name = "gp_policy_iteration"
    default_budget: ClassVar[dict[str, int]] = {"transitions": 50}
    offline = True
    refinements = 1

    support_points: int | None = None
    planning_actions: int = 41
    acting_actions: int = 41
    pessimism: float = 0.1

    def check(self) -> None:
        super().check()
        check_number("learner.pessimism", self.pessimism, "[0, inf)")

    @property
    def steps_per_update(self) -> int:
        return sys.maxsize

    def act(
        self, observations: Float[Tensor, "replica dim"], clock: int
    ) -> Float[Tensor, "replica action"]:
        return self.random_actions(clock)

    def learn(self, replica: int, observer: Observer, data: Transitions) -> None:
        planning, pessimism = self.planning, self.pessimism if self.task.logged else 0.0
        streams = self.streams[replica]
        # 1. Identify the system: a GP for each coordinate of the state.
        dynamics = self.fit_dynamics(observer, data)
        mdp = MDP(dynamics, self.fit_objective(observer, dynamics, data, streams), self.discount)
        # 2. Choose the support points, and predict the step from each.
        support = planning.support(mdp, data, streams)
        bellman = planning.bellman(mdp, support, data, pessimism)
        # 3. From V = r, improve the policy and solve for its values until they are stable.
        solution = planning.solve(bellman, data)
        # 4. Act greedily on the value GP.
        self.agents[replica] = Agent(observer, planning.greedy(mdp, bellman, solution, data))
