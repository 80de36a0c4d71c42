"""`gp_mpc` with a setpoint to follow: identify the plant, then tune a controller in the model."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from jaxtyping import Float
from torch import Tensor

from torchkrl.envs import Environment, Transitions
from torchkrl.envs.base import Flags, HeldOut
from torchkrl.errors import InputError
from torchkrl.learners.excitation import Excitation
from torchkrl.learners.identification import Identification
from torchkrl.models.encoding import Encoding
from torchkrl.models.memory.history import History
from torchkrl.models.observer import Observer
from torchkrl.planners.tracking.design import design
from torchkrl.planners.tracking.report import ControllerReport, predict_trials
from torchkrl.policies.model_based import ModelBased
from torchkrl.records import pack, unpack

# On an environment, so many random steps come before the first model. Later ones follow doublings.
FIRST_STEPS = 400


@dataclass(eq=False, repr=False, kw_only=True)
class GPTracking(Identification):
    """What `GPMPC` becomes under `Track`. Its `loops` are the replicas' controllers."""

    most_log_rows = 20_000
    offline = False
    reads_logs = True
    keeps_limits = True
    takes_feedthrough = False

    horizon: int | str = "auto"

    def accepted(self, env: Environment) -> Environment:
        return env

    def build(self) -> None:
        super().build()
        if Encoding(self.task.observations, self.task.actions).one_hot:
            raise InputError("objective=track needs actions with an order. Use a Box of actions.")
        self.loops: list[Any] = [None] * self.replicas
        self.acting: list[Any] = [None] * self.replicas  # An excitation, or a loop's memory.
        self.predicted: ControllerReport | None = None  # Of replica 0.
        self._trials: Any = None

    def observer(self, rows: Transitions) -> Observer:
        return Observer(self.task.observations, [])

    @property
    def steps_per_update(self) -> int:
        return max(FIRST_STEPS, self.data.rewards.shape[1])

    def start_episodes(self, which: Flags) -> None:
        self.acting = [None if new else old for new, old in zip(which, self.acting, strict=True)]

    def act(
        self, observations: Float[Tensor, "replica dim"], clock: int
    ) -> Float[Tensor, "replica action"]:
        """Random steps: of the actions at first, and then of the setpoints among the readings."""
        actions = self.random_actions(clock)
        for replica, (loop, seen) in enumerate(zip(self.loops, observations, strict=True)):
            streams, old = self.streams[replica], self.acting[replica]
            if loop is None:
                now = (old or Excitation.at(self.task, seen)).after(self.task, seen, streams, clock)
                actions[replica], self.acting[replica] = now.action, now
                continue
            rows = self.data.replica(replica)
            if old is None:
                old = loop.initial_state(seen[None])
                if (rows.next_states[-1] == seen).all():
                    old = loop.applied(old, rows.actions[-1:])
            draw = streams.uniform("setpoint", clock // loop.tracker.horizon, 1)[0]
            setpoints = rows.states[(draw * len(rows.states)).long()][:, loop.outputs]
            actions[replica], self.acting[replica] = loop.advance(
                seen[None], loop.aimed(old, setpoints)
            )
        return actions

    def update(self, transitions: Transitions) -> None:
        for replica, observer, data in self.remember(transitions):
            if self.task.logged or History(self.task, observer.space, data).can_test(self.memory):
                model = self.identify(replica, observer, data)
                horizon = self.horizon if isinstance(self.horizon, int) else None
                if horizon is not None and horizon <= (dead := max(model.lags.dead_times)) + 1:
                    raise InputError(
                        f"learner.horizon must be longer than the dead time, {dead} steps."
                    )
                self.loops[replica], trials = design(model, self.task, data.visited, horizon)
                self.acting[replica] = None
                if replica == 0:
                    self.predicted = predict_trials(self.loops[0], trials)

    def controller(self, replica: int | None = None) -> ModelBased:
        loops = self.loops if replica is None else [self.loops[replica]]
        return ModelBased(loops, self.task.actions.idle(self.device))

    def findings(self, held_out: Callable[[], HeldOut | None]) -> dict[str, Any]:
        found = super().findings(held_out)
        if self.predicted is None:
            found["warnings"].append("There is too little data for a model, so the policy is idle.")
            return found
        found["warnings"] += self.predicted.warnings()
        return found | {"predicted_control": self.predicted.summary}

    def get_extra_state(self) -> dict[str, Any]:
        own = {key: pack(getattr(self, key)) for key in ("loops", "acting", "predicted")}
        return super().get_extra_state() | own

    def set_extra_state(self, state: dict[str, Any]) -> None:
        super().set_extra_state(state)
        for key in ("loops", "acting", "predicted"):
            setattr(self, key, unpack(state[key]))
