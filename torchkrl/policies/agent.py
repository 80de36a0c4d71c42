"""One replica's controller: what turns readings into states, and a planner on those states."""

import torch
from jaxtyping import Bool, Float
from torch import Tensor

from torchkrl.dynamics import Controls, Numbers, States
from torchkrl.models.memory.kalman import Belief, KalmanFilter
from torchkrl.models.observer import Observations, Observer
from torchkrl.planners.base import Planner
from torchkrl.records import record

Memory = Float[Tensor, "point entry"]


@record("agent")
class Agent:
    """With a `filter`, states are estimated from all readings so far.

    The memory then begins with whether an episode is under way, the last action, and the belief.
    The rest of it is the planner's state.
    """

    observer: Observer
    planner: Planner
    filter: KalmanFilter | None = None

    def states(self, observations: Observations, actions: Controls | None = None) -> States:
        """As if the plant had long been at these readings, under these or typical actions."""
        seen = self.observer.states(observations)
        if self.filter is None:
            return seen
        model = self.filter.model
        actions = model.typical_actions.expand(seen.shape[0], -1) if actions is None else actions
        return model.lags.at_rest(seen, actions)

    def _parts(self, memory: Memory) -> tuple[Tensor, Controls, Belief, Memory]:
        assert self.filter is not None
        sizes = [1, len(self.filter.model.typical_actions), self.filter.size]
        begun, action, belief, plan = memory.split([*sizes, memory.shape[1] - sum(sizes)], 1)
        return begun, action, self.filter.unflattened(belief), plan

    def plan(self, memory: Memory) -> Memory:
        return memory if self.filter is None else self._parts(memory)[3]

    def initial_state(self, observations: Observations) -> Memory:
        plan = self.planner.initial_state(states := self.states(observations))
        if self.filter is None:
            return plan
        action = self.filter.model.typical_actions.expand(len(plan), -1)
        return torch.cat(
            [0 * action[:, :1], action, self.filter.start(states).flattened(), plan], 1
        )

    def observed(self, observations: Observations, memory: Memory) -> tuple[States, Memory]:
        """The states now, and the memory with these readings taken in."""
        if self.filter is None:
            return self.states(observations), memory
        begun, action, belief, plan = self._parts(memory)
        lags, resting = self.filter.model.lags, self.states(observations, action)
        near = self.planner.clamped(resting)
        later = self.filter.correct(
            self.filter.predict(belief, action), lags.seen(near)
        ).flattened()
        sound = (begun > 0) & later.isfinite().all(1, keepdim=True)
        now = later.where(sound, self.filter.start(near).flattened())
        memory = torch.cat([torch.ones_like(begun), action, now, plan], 1)
        return self.filter.unflattened(now).states, memory

    def advance(self, observations: Observations, memory: Memory) -> tuple[Controls, Memory]:
        states, memory = self.observed(observations, memory)
        actions, plan = self.planner.act(states, self.plan(memory))
        memory = torch.cat([memory[:, : memory.shape[1] - plan.shape[1]], plan], 1)
        actions = actions if self.filter is None else self.filter.model.lags.causes(actions)
        return actions, self.applied(memory, actions)

    def applied(self, memory: Memory, actions: Controls) -> Memory:
        if self.filter is None:
            return memory
        lags = self.filter.model.lags
        encoded = lags.encoding.of_actions(lags.effects(actions))
        return torch.cat([memory[:, :1], encoded, memory[:, 1 + encoded.shape[1] :]], 1)

    def readings(self, states: States) -> Observations:
        """What the sensors show in these states."""
        if self.filter is not None:
            states = self.filter.model.lags.seen(states)
        return self.observer.observe(states)

    def expected_next(
        self, observations: Observations, actions: Controls, memory: Memory
    ) -> Tensor:
        if self.filter is None:
            return self.readings(self.planner.mdp(self.states(observations), actions).mean)
        _, effects, belief, _ = self._parts(self.applied(memory, actions))
        return self.readings(self.filter.model.move(belief.states, effects))

    def value(self, observations: Observations) -> Numbers:
        return self.planner.value(self.states(observations))

    def is_outside(self, observations: Observations) -> Bool[Tensor, "point"]:
        return self.planner.is_outside(self.states(observations))

    def return_moments(self, observations: Observations) -> Float[Tensor, "point 2"]:
        return self.planner.return_moments(self.states(observations))
