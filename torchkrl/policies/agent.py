"""One replica's controller: estimate the state, plan, and remember what was applied."""

import torch
from jaxtyping import Bool, Float
from torch import Tensor

from torchkrl.dynamics import Controls, Numbers, States
from torchkrl.models.kalman import Belief, Filtered, KalmanFilter
from torchkrl.models.observer import Observations, Observer
from torchkrl.planners.base import Planner, PlannerState
from torchkrl.policies.watching.watch import Watch
from torchkrl.records import record

Memory = Float[Tensor, "point entry"]


@record("agent")
class Agent:
    """With a `filter`, states are estimated from all readings so far.

    The memory then begins with whether an episode is under way, the last actions' encoded effects,
    and the belief. The rest of it is the planner's state. A tracker's `watch` acts only in
    `CompiledTracker`.
    """

    observer: Observer
    planner: Planner
    filter: KalmanFilter | None = None
    watch: Watch | None = None

    def states(self, observations: Observations, effects: Controls | None = None) -> States:
        """As if the plant had long been at these readings, under these or typical effects."""
        seen = self.observer.states(observations)
        return seen if self.filter is None else self.filter.model.at_rest(seen, effects)

    def _parts(self, memory: Memory) -> tuple[Tensor, Controls, Belief, PlannerState]:
        assert self.filter is not None
        sizes = [1, len(self.filter.model.typical_actions), self.filter.size]
        begun, effects, belief, plan = memory.split([*sizes, memory.shape[1] - sum(sizes)], 1)
        return begun, effects, self.filter.unflattened(belief), plan

    def plan(self, memory: Memory) -> PlannerState:
        return memory if self.filter is None else self._parts(memory)[3]

    def _with_plan(self, memory: Memory, plan: PlannerState) -> Memory:
        return torch.cat([memory[:, : memory.shape[1] - plan.shape[1]], plan], 1)

    def _with_actions(self, memory: Memory, actions: Controls) -> Memory:
        if self.filter is None:
            return memory
        model = self.filter.model
        encoded = model.encoding.of_actions(model.effects(actions))
        return torch.cat([memory[:, :1], encoded, memory[:, 1 + encoded.shape[1] :]], 1)

    def initial_state(self, observations: Observations) -> Memory:
        plan = self.planner.initial_state(states := self.states(observations))
        if self.filter is None:
            return plan
        effects = self.filter.model.typical_actions.expand(len(plan), -1)
        belief = self.filter.start(states, effects).flattened()
        return torch.cat([0 * effects[:, :1], effects, belief, plan], 1)

    def observed(
        self, observations: Observations, memory: Memory, measured: Observations | None = None
    ) -> tuple[Filtered, Memory]:
        """What the filter finds, and the memory with these readings taken in.

        It starts anew at an episode's first step, and if its belief has left the numbers. It
        skips the readings that are no numbers in `measured`.
        """
        kalman, planner = self.filter, self.planner
        assert kalman is not None
        begun, effects, belief, plan = self._parts(memory)
        near = planner.clamped(self.states(observations, effects))
        if measured is not None:
            lost = self.observer.states(measured.where(measured.isfinite(), torch.nan)).isnan()
            kalman = kalman.without(lost.any(0)[: kalman.model.readings])
        later = kalman.update(belief, effects, kalman.model.seen(near))
        running = (begun > 0) & later.flattened().isfinite().all(1, keepdim=True)
        held, started = planner.take_over(near, effects, plan)
        near = near if held is effects else planner.clamped(self.states(observations, held))
        going_on = torch.cat([effects, later.flattened(), plan], 1)
        first = kalman.start(near, held)
        # A guess shows no load.
        loads = first.parameters.masked_fill(planner.has_guessed(started)[:, None], 0)
        afresh = torch.cat([held, first._replace(parameters=loads).flattened(), started], 1)
        memory = torch.cat([torch.ones_like(begun), going_on.where(running, afresh)], 1)
        _, effects, belief, _ = self._parts(memory)
        return kalman.filtered(belief, effects), memory

    def advance(
        self, observations: Observations, memory: Memory, measured: Observations | None = None
    ) -> tuple[Controls, Memory]:
        if self.filter is None:
            return self.planner.act(self.states(observations), memory)
        filtered, memory = self.observed(observations, memory, measured)
        actions, plan = self.planner.decide(filtered, self.plan(memory))
        return actions, self._with_actions(self._with_plan(memory, plan), actions)

    def applied(self, memory: Memory, actions: Controls) -> Memory:
        plan = self.planner.applied(self.plan(memory), actions)
        return self._with_actions(self._with_plan(memory, plan), actions)

    def aimed(self, memory: Memory, setpoints: Float[Tensor, "point output"]) -> Memory:
        return self._with_plan(memory, self.planner.aimed(self.plan(memory), setpoints))

    def is_unreachable(self, memory: Memory) -> Bool[Tensor, "point"]:
        return self.planner.is_unreachable(self.plan(memory))

    def readings(self, states: States) -> Observations:
        """What the sensors show in these states."""
        return self.observer.observe(self.filter.model.seen(states) if self.filter else states)

    def expected_next(
        self, observations: Observations, actions: Controls, memory: Memory
    ) -> Tensor:
        if self.filter is None:
            return self.readings(self.planner.mdp(self.states(observations), actions).mean)
        _, effects, belief, _ = self._parts(self._with_actions(memory, actions))
        return self.readings(self.filter.predict(belief, effects).states)

    def value(self, observations: Observations) -> Numbers:
        return self.planner.value(self.states(observations))

    def is_outside(self, observations: Observations) -> Bool[Tensor, "point"]:
        return self.planner.is_outside(self.states(observations))

    def return_moments(self, observations: Observations) -> Float[Tensor, "point 2"]:
        return self.planner.return_moments(self.states(observations))
