"""Model predictive control in GP dynamics, for more coordinates than a grid can cover."""

from dataclasses import dataclass, replace
from typing import Any, ClassVar

from jaxtyping import Float
from torch import Tensor

from torchkrl.envs import Transitions
from torchkrl.envs.base import Flags
from torchkrl.errors import InputError, check_count, check_number
from torchkrl.learners.base import Chart, Learner
from torchkrl.learners.gp import GPLearner
from torchkrl.learners.gp_tracking import GPTracking
from torchkrl.learners.model_learner import latest_steps
from torchkrl.models.diagnosis import may_need_memory
from torchkrl.models.encoding import Encoding
from torchkrl.models.gp_dynamics import GPDynamics, without_jolts
from torchkrl.models.memory.history import History
from torchkrl.models.memory.kalman import KalmanFilter
from torchkrl.models.memory.narx import Narx
from torchkrl.models.observer import Observer
from torchkrl.objectives.learned_reward import LearnedReward, fit_fine_reward
from torchkrl.objectives.settings import ObjectiveSettings, Track
from torchkrl.objectives.termination import fit_quadric_sets
from torchkrl.parallel import alone
from torchkrl.planners.base import MDP
from torchkrl.planners.trajectory.design import design, timing
from torchkrl.planners.trajectory.planner import TrajectoryPlanner
from torchkrl.policies.agent import Agent
from torchkrl.records import pack, unpack
from torchkrl.spaces import Space

# It refits when the data has grown by this share, since less would change little.
GROWTH = 0.2
# The noise keeps one strength for this many decisions. Calm spells show the task's own states, and
# rough ones what the actions do.
SPELL = 10
# Within this many standard deviations of a limit, it explores without noise.
NEAR_LIMIT = 0.6
# It looks for memory at this many transitions, and each time that they double.
FIRST_SEARCH = 50
# The timing comes from the first rows. A later trial that goes wild would shorten the horizon.
TIMING_ROWS = 500
# Plans kept for the figure of a trial.
FORECASTS = 12
# Each pixel of a map is a plan.
MAP_PIXELS, MAP_MARGIN = 13, 0.03


def _outgrown(rows: int, before: int) -> bool:
    """Hyperparameters that suit little data can be a poor optimum for four times as much."""
    return rows.bit_length() // 2 > before.bit_length() // 2


@dataclass(eq=False, repr=False, kw_only=True)
class GPMPC(GPLearner):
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

    model_points: int = 300
    memory: int | str = "auto"
    horizon: int | str = "auto"
    repeat: int | str = "auto"
    update_steps: int = 25
    action_noise: float = 0.3
    action_seconds: float | None = None

    def check(self) -> None:
        super().check()
        for key, least, most in (("horizon", 2, 500), ("repeat", 1, 100)):
            if getattr(self, key) != "auto":
                check_count(f"learner.{key}, unless auto,", getattr(self, key), least, most)
        check_count("learner.update_steps", self.update_steps, least=2)
        check_number("learner.action_noise", self.action_noise, "[0, 1]")
        if self.action_seconds is not None:
            check_number("learner.action_seconds", self.action_seconds, "(0, inf)")

    def for_objective(self, objective: ObjectiveSettings) -> Learner:
        if not isinstance(objective, Track):
            return super().for_objective(objective)
        shared = {
            key: getattr(self, key)
            for key in GPTracking.__dataclass_fields__
            if key in self.settings()
        }
        for key, value in self.settings().items():
            if key not in shared and value != getattr(GPMPC, key):
                raise InputError(
                    f"learner.{key} has no effect under objective=track. Leave it out."
                )
        tracking = GPTracking(**shared)
        vars(tracking)["name"] = self.name
        return tracking

    def build(self) -> None:
        super().build()
        self.explorers: list[Agent | None] = [None] * self.replicas
        self.plans: list[Any] = [None] * self.replicas  # The explorers' states.
        # Of replica 0: a step, its repeat, and the readings planned.
        self.forecasts: list[Any] = []
        self.steps = 0

    @property
    def steps_per_update(self) -> int:
        return max(self.update_steps, int(GROWTH * self.data.rewards.shape[1]))

    def start_episodes(self, which: Flags) -> None:
        self.plans = [None if new else old for new, old in zip(which, self.plans, strict=True)]

    def act(
        self, observations: Float[Tensor, "replica dim"], clock: int
    ) -> Float[Tensor, "replica action"]:
        actions, self.steps = self.random_actions(clock), self.steps + 1
        for replica, agent in enumerate(self.explorers):
            if agent:
                seen = observations[replica, None]
                actions[replica] = alone(self._explore, replica, agent, seen, clock)
        self.applied(actions)
        return actions

    def _caught_up(self, replica: int, agent: Agent, seen: Tensor) -> Tensor:
        """A new agent's memory, after the last steps of the episode if that goes on."""
        memory = agent.initial_state(seen)
        if agent.filter is not None and self.steps == 1:
            for row, action in latest_steps(self.data.replica(replica), seen[0]):
                memory = agent.applied(agent.observed(row, memory)[1], action)
        return memory

    def _explore(self, replica: int, agent: Agent, seen: Tensor, clock: int) -> Tensor:
        planner, space, streams = agent.planner, self.task.actions, self.streams[replica]
        assert isinstance(planner, TrajectoryPlanner)
        state = self.plans[replica]
        action, state = agent.advance(
            seen, self._caught_up(replica, agent, seen) if state is None else state
        )
        self.plans[replica], path = state, planner.plan_in(agent.plan(state)).states[0]
        age = int(agent.plan(state)[0, 0]) - 1
        if replica == 0 and age % (planner.repeat * (len(path) // 2)) == 0:
            row = self.data.rewards.shape[1] + self.steps - 1
            forecast = [row, planner.repeat, agent.readings(path)]
            self.forecasts = [*self.forecasts[1 - FORECASTS :], forecast]

        decision = clock - age % planner.repeat
        strength = (
            self.action_noise
            * streams.uniform("spell", decision // planner.repeat // SPELL, 1)[0] ** 2
        )
        if (limits := agent.observer.limits(self.task)) is not None:
            (low, high), spread = limits.bounds(self.device), planner.problem.spread
            soon, near = path[: len(path) // 3, : limits.size], NEAR_LIMIT * spread[: limits.size]
            strength = strength * ((low + near < soon) & (soon < high - near)).all()
        if space.choices is not None:
            swap = streams.uniform("explore", decision, 1)[0] < strength
            return self.random_actions(decision)[replica].where(swap, action[0])
        low, high = space.bounds(self.device)
        noise = streams.normal("explore", decision, space.size)[0] * (high - low) / 2
        return (action[0] + strength * noise).clamp(low, high)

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

    def _model(self, history: History, observer: Observer, old: Any, before: int) -> Any:
        """The GP of single steps, unless the readings do not hold the state."""
        task, data, remembered = self.task, history.data, isinstance(old, Narx)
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
        return model if model.lags.remembers else plain

    def update(self, transitions: Transitions) -> None:
        self.steps, self._rows_before = 0, self.data.rewards.shape[1]
        super().update(transitions)

    def learn(self, replica: int, observer: Observer, data: Transitions) -> None:
        before = self._rows_before
        old = (planner := self.previous(replica, observer)) and planner.mdp
        history = History(self.task, observer.space, data)
        dynamics, kalman = self._model(history, observer, old and old.dynamics, before), None
        restart = _outgrown(len(data.states), before)
        if isinstance(dynamics, Narx):
            data, kalman = history.in_states(dynamics), KalmanFilter(dynamics, epistemic=True)
        elif dynamics.gp.sensor_noise.any():
            kalman = KalmanFilter(Narx.of(dynamics), epistemic=True)
        same = old and old.objective.space.names == dynamics.spaces()[0].names
        objective = self.fit_objective(
            observer,
            dynamics,
            data,
            self.streams[replica],
            old.objective if same else None,
            restart or not same,
        )
        mdp = MDP(dynamics, objective, self.discount)
        settings: dict[str, Any] = {"limits": observer.limits(self.task)}
        given = (x if isinstance(x, int) else None for x in (self.repeat, self.horizon))
        early = data if self.task.logged else data.map(lambda column: column[:TIMING_ROWS])
        settings["repeat"], settings["horizon"] = timing(mdp, early, *given)
        for agents, curious in ((self.agents, False), (self.explorers, True)):
            planner = replace(
                design(mdp, data, curious=curious, **settings), seconds=self.action_seconds
            )
            agents[replica] = Agent(observer, planner, kalman)
        self.plans[replica] = None

    def chart(self, replica: int) -> Chart | None:
        if (chart := super().chart(replica)) is None or chart.data is None:
            return None
        # Its own box reaches far past the data, where a map would show guesses.
        (least, most), (low, high) = chart.space.bounds(self.device), chart.data.aminmax(dim=0)
        room = MAP_MARGIN * (most - least)
        ends = (low - room).maximum(least).tolist(), (high + room).minimum(most).tolist()
        return chart._replace(
            space=replace(chart.space, low=ends[0], high=ends[1]), most_pixels=MAP_PIXELS
        )

    def applied(self, actions: Float[Tensor, "replica action"]) -> None:
        for replica, (agent, plan) in enumerate(zip(self.explorers, self.plans, strict=True)):
            if agent and plan is not None:
                self.plans[replica] = agent.applied(plan, actions[replica, None])

    def make_room(self, rows: int) -> None:
        before = self.data.rewards.shape[1]
        super().make_room(rows)
        gone = before - self.data.rewards.shape[1]
        self.forecasts = [[row - gone, *rest] for row, *rest in self.forecasts if row >= gone]

    def warm_up(self) -> None:
        super().warm_up()
        for agent, seen in zip(self.explorers, self.data.states[:, :1], strict=True):
            if agent:
                agent.advance(seen, agent.initial_state(seen))

    def findings(self, held_out: Any) -> dict[str, Any]:
        planners: list[Any] = [agent.planner for agent in self.agents if agent]
        chosen = {key: [getattr(p.problem, key) for p in planners] for key in ("horizon", "repeat")}
        return chosen | super().findings(held_out)

    def get_extra_state(self) -> dict[str, Any]:
        own = {
            key: pack(getattr(self, key)) for key in ("explorers", "plans", "forecasts", "steps")
        }
        return super().get_extra_state() | own

    def set_extra_state(self, state: dict[str, Any]) -> None:
        super().set_extra_state(state)
        for key in ("explorers", "plans", "forecasts", "steps"):
            setattr(self, key, unpack(state[key]))
