"""GP policy iteration while acting: the online algorithm that Rasmussen and Kuss left open."""

import contextlib
import dataclasses
from dataclasses import dataclass
from typing import Any, ClassVar

from jaxtyping import Float
from torch import Tensor

from torchkrl.envs import Transitions
from torchkrl.errors import check_count, check_number
from torchkrl.gp.agent import Agent
from torchkrl.gp.curiosity import bonus
from torchkrl.gp.planner import DivergedError
from torchkrl.learners.gp import GPLearner
from torchkrl.records import pack, unpack

# Sweeps for the exploring plan, which starts from the greedy one and need not be exact.
EXPLORING_ITERATIONS = 4


@dataclass(eq=False, repr=False, kw_only=True)
class GPOnline(GPLearner):
    """Act at random, then refit and replan at intervals. Data comes from a second, curious plan."""

    name = "gp_online"
    default_budget: ClassVar[dict[str, int]] = {"transitions": 200}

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
        planned = actions.clone()
        for replica, explorer in enumerate(self.explorers):
            if explorer is not None:
                planned[replica] = explorer.act(observations[replica, None])[0]
        if space.choices is not None:
            return self.sometimes_random(planned, self.action_noise / 2, clock)
        low, high = space.bounds(self.device)
        noise = self.streams.normal("explore", clock, space.size) * (high - low) / 2
        return (planned + self.action_noise * noise).clamp(low, high)

    def learn(self, replica: int, data: Transitions) -> None:
        previous = self.agents[replica]
        world = self.fit(data, previous.world if previous else None)
        agent, planner = self.planning.agent(world, data, self.streams[replica], previous=previous)
        self.agents[replica] = agent
        value = agent.plan.value
        extra = bonus(world, planner, agent.plan, world.coordinates.states(data.next_states))
        with contextlib.suppress(DivergedError):  # The greedy plan then explores, by its noise.
            value, *_ = planner.iterate(
                value.interpolator, EXPLORING_ITERATIONS, value.values, extra
            )
        curious = dataclasses.replace(agent.plan, value=value)
        self.explorers[replica] = dataclasses.replace(agent, plan=curious, search=planner.search)

    def get_extra_state(self) -> dict[str, Any]:
        return super().get_extra_state() | {"explorers": pack(self.explorers)}

    def set_extra_state(self, state: dict[str, Any]) -> None:
        super().set_extra_state(state)
        self.explorers = unpack(state["explorers"])
