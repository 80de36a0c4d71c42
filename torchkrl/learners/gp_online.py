"""GP policy iteration while acting: the online algorithm that Rasmussen and Kuss left open."""

from dataclasses import dataclass
from typing import Any, ClassVar

from jaxtyping import Float
from torch import Tensor

from torchkrl.envs import Transitions
from torchkrl.errors import check_count, check_number
from torchkrl.learners.gp_value import GPValueLearner
from torchkrl.models.observer import Observer
from torchkrl.planners.base import MDP
from torchkrl.planners.value.exploration import exploring
from torchkrl.policies.agent import Agent
from torchkrl.policies.model_based import ModelBased
from torchkrl.records import pack, unpack


@dataclass(eq=False, repr=False, kw_only=True)
class GPOnline(GPValueLearner):
    """Act at random, then refit and replan at intervals. Data comes from a second, curious plan."""

    name = "gp_online"
    default_budget: ClassVar[dict[str, int]] = {"transitions": 200}
    learned_lists = ("agents", "explorers")

    update_steps: int = 25
    action_noise: float = 0.3

    def check(self) -> None:
        super().check()
        check_count("learner.update_steps", self.update_steps, least=2)
        check_number("learner.action_noise", self.action_noise, "[0, 1]")

    def build(self) -> None:
        super().build()
        self.explorers: list[Agent | None] = [None] * self.replicas

    @property
    def steps_per_update(self) -> int:
        """Doubles whenever the data has grown fourfold, since each refit then changes less."""
        intervals = self.data.rewards.shape[1] // self.update_steps
        return self.update_steps * 2 ** (max(intervals.bit_length() - 1, 0) // 2)

    def act(
        self, observations: Float[Tensor, "replica dim"], clock: int
    ) -> Float[Tensor, "replica action"]:
        space, actions = self.task.actions, self.random_actions(clock)
        planned = ModelBased(self.explorers, actions[:, None])(observations[:, None])[:, 0]
        if space.choices is not None:
            return self.sometimes_random(planned, self.action_noise / 2, clock)
        low, high = space.bounds(self.device)
        noise = self.streams.normal("explore", clock, space.size) * (high - low) / 2
        return (planned + self.action_noise * noise).clamp(low, high)

    def learn(self, replica: int, observer: Observer, data: Transitions) -> None:
        planning = self.planning
        old = (previous := self.previous(replica, observer)) and previous.mdp
        dynamics, streams = (
            self.fit_dynamics(observer, data, old and old.dynamics),
            self.streams[replica],
        )
        objective = self.fit_objective(observer, dynamics, data, streams, old and old.objective)
        mdp = MDP(dynamics, objective, self.discount)
        support = planning.support(mdp, data, streams)
        bellman = planning.bellman(mdp, support, data)
        solution = planning.solve(bellman, data, previous and previous.value(support.points))
        greedy = planning.greedy(mdp, bellman, solution, data)
        self.agents[replica] = Agent(observer, greedy)
        self.explorers[replica] = Agent(observer, exploring(greedy, bellman, data.next_states))

    def get_extra_state(self) -> dict[str, Any]:
        return super().get_extra_state() | {"explorers": pack(self.explorers)}

    def set_extra_state(self, state: dict[str, Any]) -> None:
        super().set_extra_state(state)
        self.explorers = unpack(state["explorers"])
