"""Model predictive control in GP dynamics, for more coordinates than a grid can cover."""

from dataclasses import dataclass, replace
from typing import Any, ClassVar

from jaxtyping import Float
from torch import Tensor

from torchkrl.envs import Transitions
from torchkrl.envs.base import Flags
from torchkrl.errors import check_count, check_number
from torchkrl.learners.base import Chart
from torchkrl.learners.gp import GPLearner
from torchkrl.models.encoding import Encoding
from torchkrl.models.gp_dynamics import GPDynamics, without_jolts
from torchkrl.models.observer import Observer
from torchkrl.objectives.learned_reward import LearnedReward, fit_fine_reward
from torchkrl.objectives.termination import fit_quadric_sets
from torchkrl.planners.trajectory.design import design
from torchkrl.planners.trajectory.planner import TrajectoryPlanner
from torchkrl.policies.model_based import Agent
from torchkrl.records import pack, unpack

# It refits when the data has grown by this share, since less would change little.
GROWTH = 0.2
# The noise keeps one strength for this many decisions. Calm spells show the task's own states, and
# rough ones what the actions do.
SPELL = 10
# Within this many standard deviations of a limit, it explores without noise.
NEAR_LIMIT = 0.6
# Plans kept for the figure of a trial.
FORECASTS = 12
# Each pixel of a map is a plan.
MAP_PIXELS = 13


@dataclass(eq=False, repr=False, kw_only=True)
class GPMPC(GPLearner):
    """GP model and a trajectory planned at each step, for four to twelve coordinates."""

    name = "gp_mpc"
    default_budget: ClassVar[dict[str, int]] = {"transitions": 1000}
    default_settings: ClassVar[dict[str, Any]] = {"eval_episodes": 5, "eval_every": 0}
    most_continuous_actions = 8
    validates_fits = True
    reads_logs = True
    keeps_limits = True

    model_points: int = 300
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

    def build(self) -> None:
        super().build()
        self.explorers: list[Agent | None] = [None] * self.replicas
        self.plans: list[Tensor | None] = [None] * self.replicas  # The explorers' states.
        self.forecasts: list[
            Any
        ] = []  # Of replica 0: a step, its repeat, and the readings planned.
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
        for replica, explorer in enumerate(self.explorers):
            if explorer is not None:
                actions[replica] = self._explore(
                    replica, explorer, observations[replica, None], clock
                )
        return actions

    def _explore(self, replica: int, agent: Agent, seen: Tensor, clock: int) -> Tensor:
        planner, space, streams = agent.planner, self.task.actions, self.streams[replica]
        assert isinstance(planner, TrajectoryPlanner)
        states, state = agent.observer.states(seen), self.plans[replica]
        action, state = planner.act(
            states, planner.initial_state(states) if state is None else state
        )
        self.plans[replica], path = state, planner.plan_in(state).states[0]
        age = int(state[0, 0]) - 1
        if replica == 0 and age % (planner.repeat * (len(path) // 2)) == 0:
            row = self.data.rewards.shape[1] + self.steps - 1
            forecast = [row, planner.repeat, agent.observer.observe(path)]
            self.forecasts = [*self.forecasts[1 - FORECASTS :], forecast]

        decision = clock - age % planner.repeat
        strength = (
            self.action_noise
            * streams.uniform("spell", decision // planner.repeat // SPELL, 1)[0] ** 2
        )
        if (limits := agent.observer.limits(self.task)) is not None:
            (low, high), near = limits.bounds(self.device), NEAR_LIMIT * planner.problem.spread
            soon = path[: len(path) // 3]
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
        return super().fit_dynamics(observer, rows, previous, restart)

    def fit_reward(
        self, encoding: Encoding, data: Transitions, previous: object, restart: bool
    ) -> LearnedReward:
        return fit_fine_reward(encoding, data, self.model_points, previous, restart)

    def fit_terminal_sets(self, observer: Observer, data: Transitions) -> list[Any]:
        return fit_quadric_sets(data, observer.space, self.discount)

    def update(self, transitions: Transitions) -> None:
        self.steps, before = 0, self.data.rewards.shape[1]
        for replica, observer, data in self.remember(transitions):
            # Hyperparameters that suit little data can be a poor optimum for four times as much.
            grown = len(data.states).bit_length() // 2 > before.bit_length() // 2
            mdp = self.refit(replica, observer, data, restart=grown)
            settings: dict[str, Any] = {
                "repeat": None if self.repeat == "auto" else self.repeat,
                "horizon": None if self.horizon == "auto" else self.horizon,
                "limits": observer.limits(self.task),
            }
            for agents, curious in ((self.agents, False), (self.explorers, True)):
                planner = design(mdp, data, curious=curious, **settings)
                agents[replica] = Agent(observer, replace(planner, seconds=self.action_seconds))
            self.plans[replica] = None

    def chart(self, replica: int) -> Chart | None:
        chart = super().chart(replica)
        return chart and chart._replace(most_pixels=MAP_PIXELS)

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
