"""Model predictive control in GP dynamics: of a reward, or of setpoints."""

from dataclasses import dataclass, replace
from functools import partial
from typing import Any, ClassVar

from torchkrl.dynamics import Dynamics
from torchkrl.effort import effort
from torchkrl.envs import Environment, Log, OwnLoop, Transitions
from torchkrl.errors import InputError, check_count, check_number
from torchkrl.learners.base import Chart, Learner
from torchkrl.learners.excitation import resting_action
from torchkrl.learners.exploration import Exploring
from torchkrl.learners.model_learner import ModelLearner
from torchkrl.learners.retention import most_informative
from torchkrl.learners.review import IDLE, TOO_LITTLE, Review
from torchkrl.learners.tracker_update import from_log, reviewed
from torchkrl.models.diagnosis import may_need_memory
from torchkrl.models.encoding import Encoding
from torchkrl.models.given import GivenDynamics
from torchkrl.models.gp_dynamics import GPDynamics, without_jolts
from torchkrl.models.kalman import KalmanFilter
from torchkrl.models.learned import LearnedDynamics
from torchkrl.models.memory.history import History
from torchkrl.models.memory.selection import Chosen
from torchkrl.models.observer import Observer
from torchkrl.models.outliers import outlier_rows
from torchkrl.objectives.cost_term import StateCost
from torchkrl.objectives.learned_reward import LearnedReward, fit_fine_reward
from torchkrl.objectives.limits import Limits
from torchkrl.objectives.settings import ObjectiveSettings, Track
from torchkrl.objectives.termination import fit_quadric_sets
from torchkrl.planners.base import MDP
from torchkrl.planners.trajectory.design import design, timing
from torchkrl.policies.agent import Agent
from torchkrl.policies.model_based import ModelBased
from torchkrl.records import pack, unpack
from torchkrl.spaces import Space
from torchkrl.tuning.report import ControllerReport, predict_trials

# It refits when the data has grown by this share, since less would change little.
GROWTH = 0.2
# It looks for memory at this many transitions, and each time that they double.
FIRST_SEARCH = 50
# The timing comes from the first rows. A later trial that goes wild would shorten the horizon.
TIMING_ROWS = 500
# Each pixel of a map is a plan.
MAP_PIXELS, MAP_MARGIN = 13, 0.03
REWARD_SETTINGS = ("gamma", "reward", "repeat", "update_steps", "action_noise", "action_seconds")
STORED = ("explorers", "plans", "notes", "forecasts", "predicted", "steps")


def _outgrown(rows: int, before: int) -> bool:
    """Hyperparameters that suit little data can be a poor optimum for four times as much."""
    return rows.bit_length() // 2 > before.bit_length() // 2


@dataclass(eq=False, repr=False, kw_only=True)
class GPMPC(Exploring):
    """GP model and a trajectory planned at each step, for four to twelve coordinates."""

    name = "gp_mpc"
    learned_lists = ("agents", "explorers", "plans")
    default_budget: ClassVar[dict[str, int]] = {"transitions": 1000}
    default_settings: ClassVar[dict[str, Any]] = {"eval_episodes": 5, "eval_every": 0}
    most_continuous_actions = 8
    validates_fits = True
    reads_logs = True
    most_log_rows = 20_000
    keeps_limits = True
    plans_ahead = True

    model_points: int = 300
    memory: int | str = "auto"
    horizon: int | str = "auto"
    repeat: int | str = "auto"
    update_steps: int = 25
    action_seconds: float | None = None

    def check(self) -> None:
        super().check()
        for key, least, most in (("horizon", 2, 500), ("repeat", 1, 100)):
            if getattr(self, key) != "auto":
                check_count(f"learner.{key}, unless auto,", getattr(self, key), least, most)
        check_count("learner.update_steps", self.update_steps, least=2)
        if self.action_seconds is not None:
            check_number("learner.action_seconds", self.action_seconds, "(0, inf)")

    def for_objective(self, objective: ObjectiveSettings) -> Learner:
        copy = super().for_objective(objective)
        copy.needs_reward = not isinstance(objective, Track)
        for key in () if copy.needs_reward else REWARD_SETTINGS:
            if getattr(self, key) != getattr(GPMPC, key):
                raise InputError(
                    f"learner.{key} has no effect under objective=track. Leave it out."
                )
        return copy

    def accepted(self, env: Environment) -> Environment:
        self._on_log, self._own_loop = isinstance(env, Log), isinstance(env, OwnLoop)
        return env

    def build(self) -> None:
        super().build()
        if self.task.tracking and Encoding(self.task.observations, self.task.actions).one_hot:
            raise InputError("objective=track needs actions with an order. Use a Box of actions.")
        self.notes: list[list[str]] = [[] for _ in self.agents]  # On what the last update did.
        self.predicted: ControllerReport | None = None  # Of replica 0's tracker.

    def observer(self, rows: Transitions) -> Observer:
        return (
            Observer(self.task.observations, []) if self.task.tracking else super().observer(rows)
        )

    @property
    def steps_per_update(self) -> int:
        rows = self.data.rewards.shape[1]
        if self.task.tracking:
            return max(effort().excitation_steps, rows)
        return max(self.update_steps, int(GROWTH * rows))

    def own_dynamics(self, data: Transitions) -> Dynamics | None:
        """A subclass returns its own model of these transitions, to plan in instead of the GP."""
        return None

    def _given(self, observer: Observer, data: Transitions) -> GivenDynamics | None:
        if (own := self.own_dynamics(data)) is None:
            return None
        if self.task.disturbances:
            raise InputError("own_dynamics takes no disturbances. Name them among the readings.")
        return GivenDynamics.on(own, Encoding(observer.space, self.task.actions), data)

    def identify(self, observer: Observer, data: Transitions) -> Chosen:
        if (given := self._given(observer, data)) is None:
            return super().identify(observer, data)
        (history := History(self.task, observer.space, data)).check(0)
        return history.tested(given, search=False)

    def fresh_model(self, observer: Observer, data: Transitions) -> LearnedDynamics:
        return self._given(observer, data) or super().fresh_model(observer, data)

    def fit_dynamics(
        self,
        observer: Observer,
        data: Transitions,
        previous: GPDynamics | None = None,
        restart: bool = False,
    ) -> GPDynamics:
        rows = without_jolts(previous, data) if previous else data
        fitted = super().fit_dynamics(observer, rows, previous, restart)
        if previous is None and len(without_jolts(fitted, data).states) < len(data.states):
            return self.fit_dynamics(observer, data, fitted, restart=True)
        return fitted

    def fit_reward(
        self, encoding: Encoding, data: Transitions, previous: object, restart: bool
    ) -> LearnedReward:
        return fit_fine_reward(encoding, data, self.model_points, previous, restart)

    def fit_terminal_sets(self, space: Space, data: Transitions) -> list[Any]:
        return fit_quadric_sets(data, space, self.discount)

    def _model(
        self, history: History, observer: Observer, old: Any, before: int
    ) -> LearnedDynamics:
        """The GP of single steps, unless the readings do not hold the state."""
        task, data, remembered = self.task, history.data, old and old.needs_filter
        if given := self._given(observer, data):
            return given
        doubled = (len(data.states) // FIRST_SEARCH).bit_length() > (
            before // FIRST_SEARCH
        ).bit_length()
        if remembered and not doubled:
            return history.refit(old)
        if task.disturbances or (task.logged and self.memory not in (0, "auto")):
            return history.identify(self.memory, self.model_points).model
        restart = _outgrown(len(data.states), before)
        plain = self.fit_dynamics(observer, data, None if remembered else old, restart)
        if self.memory == 0 or not history.can_test(self.memory):
            return plain
        if self.memory == "auto" and not (
            doubled and (remembered or task.logged or may_need_memory(plain, data))
        ):
            return plain
        model = history.identify(self.memory, self.model_points, plain).model
        return model if model.remembers else plain

    def update(self, transitions: Transitions) -> None:
        self.steps, self._rows_before = 0, self.data.rewards.shape[1]
        if self.task.tracking:
            self._update_trackers(transitions)
        else:
            super().update(transitions)

    def _update_trackers(self, transitions: Transitions) -> None:
        tested = list(self.free_runs)
        for replica, observer, data in self.remember(transitions):
            earlier, learned = self.data.valid[replica, : self._rows_before], self.learned(replica)
            first_new = int((~outlier_rows(self.data.replica(replica)))[: earlier.sum()].sum())
            identify, old = partial(self.identify, observer), learned[1] if learned else None
            review = Review(self.task, self.memory, identify, old, data, first_new)
            if self._on_log:
                new = from_log(review, self.horizon)
            else:
                new = reviewed(review, self.horizon, may_change=self._own_loop)
            earlier &= not new.plant_changed
            self.notes[replica] = new.notes
            if new.chosen:
                self.chosen[replica] = new.chosen
            else:
                self.free_runs[replica] = tested[replica]
            if new.design:
                self.agents[replica], self.plans[replica] = new.design.agent, None
            if new.design and replica == 0:
                self.predicted = predict_trials(
                    new.design, new.rows.visited, self.task.scales(self.device)
                )
        if self._own_loop:
            kept = most_informative(self.task, self.data.replica(0), self.most_log_rows)
            self.data = kept.map(lambda column: column[None])

    def learn(self, replica: int, observer: Observer, data: Transitions) -> None:
        before = self._rows_before
        old = (planner := self.previous(replica, observer)) and planner.mdp
        history = History(self.task, observer.space, data)
        dynamics, kalman = self._model(history, observer, old and old.dynamics, before), None
        restart = _outgrown(len(data.states), before)
        if dynamics.needs_filter or dynamics.sensor.any():
            kalman = KalmanFilter(dynamics, epistemic=True)
        if dynamics.needs_filter:
            data = history.in_states(dynamics)
        same = old and old.objective.space.names == dynamics.spaces()[0].names
        objective = self.fit_objective(
            observer,
            dynamics,
            data,
            self.streams[replica],
            old.objective if same else None,
            restart or not same,
        )
        if (limits := observer.limits(self.task)) is not None:
            objective = replace(objective, limits=Limits.of(limits, limits.size, self.device))
        if self.task.cost is not None:
            objective = replace(objective, cost=StateCost.of(self.task.cost, dynamics, data.states))
        mdp = MDP(dynamics, objective, self.discount)
        given = (x if isinstance(x, int) else None for x in (self.repeat, self.horizon))
        early = data if self.task.logged else data.map(lambda column: column[:TIMING_ROWS])
        repeat, horizon = timing(mdp, early, *given)
        for agents, curious in ((self.agents, False), (self.explorers, True)):
            planner = replace(
                design(mdp, data, curious=curious, repeat=repeat, horizon=horizon),
                seconds=self.action_seconds,
            )
            agents[replica] = Agent(observer, planner, kalman)
        self.plans[replica] = None

    def controller(self, replica: int | None = None) -> ModelBased:
        controller = super().controller(replica)
        if self.task.tracking:
            controller.idle = resting_action(self.task, self.device)
        return controller

    def chart(self, replica: int) -> Chart | None:
        if self.task.tracking or (chart := super().chart(replica)) is None or chart.data is None:
            return None
        # Its own box reaches far past the data, where a map would show guesses.
        (least, most), (low, high) = chart.space.bounds(self.device), chart.data.aminmax(dim=0)
        room = MAP_MARGIN * (most - least)
        ends = (low - room).maximum(least).tolist(), (high + room).minimum(most).tolist()
        return chart._replace(
            space=replace(chart.space, low=ends[0], high=ends[1]), most_pixels=MAP_PIXELS
        )

    def _tracker_findings(self, held_out: Any) -> dict[str, Any]:
        found = ModelLearner.findings(self, held_out)
        for replica, (notes, agent) in enumerate(zip(self.notes, self.agents, strict=True)):
            said = notes if notes or agent else [TOO_LITTLE.warning(IDLE)]
            found["warnings"] += [f"Replica {replica}: " * (self.replicas > 1) + x for x in said]
        if self.predicted is None:
            return found
        found["warnings"] += self.predicted.warnings()
        if (first := self.agents[0]) and first.watch is not None:
            found["watching"] = first.watch.described(self.task)
        return found | {"predicted_control": self.predicted.summary}

    def findings(self, held_out: Any) -> dict[str, Any]:
        if self.task.tracking:
            return self._tracker_findings(held_out)
        planners: list[Any] = [agent.planner for agent in self.agents if agent]
        chosen = {key: [getattr(p.problem, key) for p in planners] for key in ("horizon", "repeat")}
        return chosen | super().findings(held_out)

    def get_extra_state(self) -> dict[str, Any]:
        return super().get_extra_state() | {key: pack(getattr(self, key)) for key in STORED}

    def set_extra_state(self, state: dict[str, Any]) -> None:
        super().set_extra_state(state)
        for key in STORED:
            setattr(self, key, unpack(state[key]))
