"""`gp_mpc` with a setpoint to follow: identify the plant, then tune a controller in the model."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

from jaxtyping import Float
from torch import Tensor

from torchkrl.effort import effort
from torchkrl.envs import Environment, Log, OwnLoop, Transitions
from torchkrl.envs.base import Flags, HeldOut
from torchkrl.errors import InputError
from torchkrl.learners.excitation import Excitation, resting_action
from torchkrl.learners.identification import Identification
from torchkrl.learners.retention import most_informative
from torchkrl.learners.review import IDLE, TOO_LITTLE, Review
from torchkrl.models.encoding import Encoding
from torchkrl.models.memory.assessment import FreeRunErrors
from torchkrl.models.memory.narx import Narx
from torchkrl.models.observer import Observer
from torchkrl.models.outliers import outlier_rows
from torchkrl.planners.tracking.design import design
from torchkrl.planners.tracking.report import ControllerReport, predict_trials
from torchkrl.policies.model_based import ModelBased
from torchkrl.records import pack, unpack

# A controller's scales come from the data, so it is tuned again when that spans so much more.
WIDER = 1.5
RETUNED = "The readings now range much wider, so that controller is tuned again in the same model."


def _span(data: Transitions) -> Float[Tensor, "dim"]:
    return data.states.amax(0) - data.states.amin(0)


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
        self._env = env  # A log is all that there is. Any other can give more data.
        return env

    def build(self) -> None:
        super().build()
        if Encoding(self.task.observations, self.task.actions).one_hot:
            raise InputError("objective=track needs actions with an order. Use a Box of actions.")
        self.loops: list[Any] = [None] * self.replicas
        self.acting: list[Any] = [None] * self.replicas  # An excitation, or a loop's memory.
        self.predicted: ControllerReport | None = None  # Of replica 0.
        self.notes: list[list[str]] = [[] for _ in self.loops]  # On what the last update did.

    def observer(self, rows: Transitions) -> Observer:
        return Observer(self.task.observations, [])

    @property
    def steps_per_update(self) -> int:
        return max(effort().excitation_steps, self.data.rewards.shape[1])

    def start_episodes(self, which: Flags) -> None:
        for replica in which.nonzero()[:, 0].tolist():
            old, rest = self.acting[replica], resting_action(self.task, self.device)
            learned = old.rows if isinstance(old, Excitation) else None
            self.acting[replica] = (
                None if learned is None else Excitation.at(self.task, rest, rows=learned)
            )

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
            fresh = loop.initial_state(seen[None])
            if old is None or old.shape != fresh.shape:  # A stored run's memory may be narrower.
                old = fresh
                if (rows.next_states[-1] == seen).all():
                    old = loop.applied(old, rows.actions[-1:])
            draw = streams.uniform("setpoint", clock // loop.tracker.horizon, 1)[0]
            setpoints = rows.states[(draw * len(rows.states)).long()][:, loop.outputs]
            actions[replica], self.acting[replica] = loop.advance(
                seen[None], loop.aimed(old, setpoints)
            )
        return actions

    def make_room(self, rows: int) -> None:
        """`update` does that, since it matters what the new rows hold."""

    def update(self, transitions: Transitions) -> None:
        tested, before = list(self.free_runs), self.data.rewards.shape[1]
        for replica, observer, data in self.remember(transitions):
            self.notes[replica] = []
            if isinstance(self._env, Log):
                self.adopt(replica, observer, chosen := self.identify(observer, data))
                self._design(replica, chosen.model, data)
            elif not self._review(replica, observer, data, before):
                self.free_runs[replica] = tested[replica]
        if isinstance(self._env, OwnLoop):
            kept = most_informative(self.task, self.data.replica(0), self.most_log_rows)
            self.data = kept.map(lambda column: column[None])

    def _review(self, replica: int, observer: Observer, data: Transitions, before: int) -> bool:
        """Take a new model if it has earned its place, and say whether it has."""
        earlier = self.data.valid[replica, :before]
        first_new = int((~outlier_rows(self.data.replica(replica)))[: earlier.sum()].sum())
        old = self.models[replica] and self.models[replica][1]
        identify = partial(self.identify, observer)
        review = Review(self.task, self.memory, identify, old, data, first_new)
        chosen, warning, changed = review.verdict(may_change=isinstance(self._env, OwnLoop))
        self.notes[replica] = [warning] if warning else []
        if chosen:
            self._design(replica, chosen.model, review.newest if changed else data)
            self.adopt(replica, observer, chosen)
            earlier &= not changed
        elif old and first_new and (_span(data) > WIDER * _span(review.earlier)).any():
            self._design(replica, old, data)
            self.notes[replica].append(RETUNED)
        return chosen is not None

    def _design(self, replica: int, model: Narx, data: Transitions) -> None:
        horizon = self.horizon if isinstance(self.horizon, int) else None
        if horizon is not None and horizon <= (dead := max(model.lags.dead_times)) + 1:
            raise InputError(f"learner.horizon must be longer than the dead time, {dead} steps.")
        self.loops[replica], trials = design(model, self.task, data.visited, horizon)
        self.acting[replica] = None
        if replica == 0:
            self.predicted = predict_trials(self.loops[0], trials, self.task.scales(self.device))

    def free_run_errors(self, replica: int, held: HeldOut | None) -> FreeRunErrors:
        """A model that was kept keeps its figures."""
        stored = self.free_runs[replica] if self.notes[replica] else None
        return stored or super().free_run_errors(replica, held)

    def controller(self, replica: int | None = None) -> ModelBased:
        loops = self.loops if replica is None else [self.loops[replica]]
        return ModelBased(loops, resting_action(self.task, self.device))

    def findings(self, held_out: Callable[[], HeldOut | None]) -> dict[str, Any]:
        found = super().findings(held_out)
        for replica, notes in enumerate(self.notes):
            if not (notes or self.loops[replica]):
                notes = [f"{TOO_LITTLE}, {IDLE}"]
            found["warnings"] += [f"Replica {replica}: " * (self.replicas > 1) + x for x in notes]
        if self.predicted is None:
            return found
        found["warnings"] += self.predicted.warnings()
        return found | {"predicted_control": self.predicted.summary}

    def get_extra_state(self) -> dict[str, Any]:
        own = {key: pack(getattr(self, key)) for key in ("loops", "acting", "predicted")}
        return super().get_extra_state() | own | {"notes": pack(self.notes)}

    def set_extra_state(self, state: dict[str, Any]) -> None:
        super().set_extra_state(state)
        for key in ("loops", "acting", "predicted"):
            setattr(self, key, unpack(state[key]))
        self.notes = unpack(state.get("notes", [[]] * self.replicas))
