"""Everything that a run is, in memory: what a checkpoint stores and a summary reports."""

import dataclasses
import math
from pathlib import Path
from typing import Any

import torch
from torch.utils._pytree import tree_map_only

from torchkrl.components import plain, rebuild
from torchkrl.envs import Environment, Log, Task
from torchkrl.envs.adapt import adapted
from torchkrl.envs.base import Act, Measures
from torchkrl.envs.doubts import angles_in_degrees, never_moving
from torchkrl.errors import InputError
from torchkrl.learners import Learner
from torchkrl.learners.model_learner import ModelLearner
from torchkrl.models.model import Model
from torchkrl.objectives.settings import ObjectiveSettings, Reward
from torchkrl.policies import Policy
from torchkrl.spaces import Actions, Space
from torchkrl.streams import Streams
from torchkrl.training import checkpoint
from torchkrl.training.choose_source import source_for
from torchkrl.training.handed import Handed
from torchkrl.training.metrics import COUNTS, Metrics, cell
from torchkrl.training.rollouts import Rollouts
from torchkrl.training.settings import CHANGEABLE, KEYS, Settings


class Run:
    """Making one checks that its parts fit together, and takes no step."""

    def __init__(
        self,
        learner: Learner,
        env: Environment,
        settings: Settings,
        task: Task | None = None,
        objective: ObjectiveSettings | None = None,
    ) -> None:
        objective = objective or Reward()
        self.given, self.learner = learner, learner.for_objective(objective)
        env = self.learner.accepted(env)
        if task is None and self.learner.needs_reward:
            env.check_reward()
        if settings.episodes is None and settings.transitions is None:
            budget: dict[str, Any] = env.default_budget() or learner.default_budget
            settings = dataclasses.replace(settings, **budget)
        self.env, self.settings = env, settings
        self.device = settings.torch_device()
        self.specs = {"learner": learner.spec(), "env": env.spec()}
        streams = Streams.seeded(settings.seed, settings.replicas, self.device)
        task = task or env.task()
        self.objective = objective.ordered_for(task)
        self.specs["objective"] = self.objective.spec()
        task = self.objective.applied_to(task)
        if task.feedthrough and not self.learner.takes_feedthrough:
            raise InputError(
                "env.feedthrough is for `torchkrl identify`. A controller acts on a row's "
                "readings, so its action cannot have shaped them. Shift that column by a row."
            )
        if settings.start_log is not None:
            task = dataclasses.replace(task, logged=True)
        self.learner.start(task, streams)
        self.source = source_for(env, self.learner, settings)
        self.metrics = Metrics([*COUNTS, "train_return", *env.measures, "train_seconds"])
        self.updates = 0
        self.train_seconds = 0.0
        # Episodes and summed returns at the last scheduled report.
        self.reported = torch.stack([self.source.episodes.double(), self.source.return_sums])
        self.findings: dict[str, Any] = {"warnings": []}
        self.not_evaluated: list[str] = []  # The warning, if evaluation has to be skipped.
        self.folder: Path | None = None

    def policy(self, replica: int = 0) -> Policy:
        policy = self.learner.policy(replica)
        policy.sample_time = self.sample_time
        return policy

    @property
    def sample_time(self) -> float | None:
        """Of a log with a time column, in that column's unit."""
        return (
            self.env.dt or self.findings.get("sample_time") if isinstance(self.env, Log) else None
        )

    def model(self, replica: int = 0) -> Model:
        self.learner.check_replica(replica)
        model = self.learner.model(replica) if isinstance(self.learner, ModelLearner) else None
        if model is None:
            raise InputError("This run holds no model. Only a GP learner that has trained has one.")
        return dataclasses.replace(
            model, degrees=self.learner.task.degrees, sample_time=self.sample_time
        )

    @torch.no_grad()
    def evaluate(
        self, episodes: int, env: Environment | None = None, single: Act | None = None
    ) -> Measures:
        """Of all replicas or of a `single` controller, on the run's environment or on `env`."""
        if env is None and isinstance(self.env, Log):
            return {}
        act, replicas = (
            (single, 1) if single else (self.learner.controller(), self.learner.replicas)
        )
        if env is not None:
            act = adapted(act, self.learner.task, env.task())
        return (env or self.env).evaluate(act, replicas, episodes, self.device)

    def prepare(self) -> None:
        """Read and check what training needs beyond the settings."""
        if self.settings.replicas > 1 and (reason := self.env.why_no_copies()):
            raise InputError(f"Each replica needs its own environment. {reason}")
        self.source.prepare(self.learner)
        if self.settings.eval_episodes and (reason := self.env.why_no_copies()):
            self.not_evaluated = [f"Evaluation was skipped. {reason}"]

    @property
    def eval_episodes(self) -> int:
        return 0 if self.not_evaluated else self.settings.eval_episodes

    @property
    def _curve_episodes(self) -> int:
        return self.env.episodes_on_curve(self.eval_episodes) if self.settings.eval_every else 0

    def report_is_due(self) -> bool:
        """Every `eval.every` updates, and before that at powers of two, where curves are steep."""
        every, updates = self.settings.eval_every, self.updates
        return not every or updates % every == 0 or (updates < every and updates.bit_count() == 1)

    def report(self) -> None:
        """Evaluate, and add the result to the metrics."""
        source, episodes = self.source, self._curve_episodes
        totals = torch.stack([source.episodes.double(), source.return_sums])
        finished, returns = totals - self.reported
        self.metrics.add(
            {
                "update": torch.full_like(returns, self.updates),
                "replica": torch.arange(len(returns), device=self.device),
                "episodes": source.episodes,
                "transitions": source.transitions,
                "features": self.learner.feature_counts(),
                "train_return": returns / finished
                if isinstance(source, Rollouts | Handed)
                else returns * torch.nan,
                "train_seconds": torch.full_like(returns, self.train_seconds),
                **(self.evaluate(episodes) if episodes else {}),
            }
        )
        if self.report_is_due():
            self.reported = totals

    def has_reported(self) -> bool:
        return (
            bool(self.metrics.reports) and self.metrics.last()["update"][0].item() == self.updates
        )

    def _doubts(self) -> list[str]:
        """Of the readings that a learner keeps, or of the log's. A log checks its own angles."""
        task, data = self.learner.task, None
        if isinstance(self.learner, ModelLearner):
            data = self.learner.data.replica(0)
        elif isinstance(self.env, Log):
            data = self.env.recorded[0]
        said = [] if data is None else never_moving(task, data)
        return said if isinstance(self.env, Log) else said + angles_in_degrees(task, data)

    @torch.no_grad()
    def conclude(self) -> None:
        """Examine the finished learner, for the summary."""
        self.findings = self.learner.findings(lambda: self.source.held_out(self.device))
        said = self._doubts() + self.learner.warnings(self.findings) + self.source.warnings()
        if isinstance(self.env, Log) and self.env.time is not None:
            self.findings["sample_time"] = self.env.sample_time
            self.findings["time_unit"] = self.env.time_unit
        if isinstance(self.learner, ModelLearner) and self.learner.learned(0):
            pairs, doubts = self.learner.plant_findings(self.model())
            # JSON has no infinity.
            self.findings["plant"] = [
                {key: None if x in (math.inf, -math.inf) else x for key, x in row.items()}
                for row in pairs
            ]
            said += doubts
        self.findings["warnings"] = said + self.not_evaluated
        if self._curve_episodes < (episodes := self.eval_episodes):
            self.findings |= {name: x.tolist() for name, x in self.evaluate(episodes).items()}
            self.findings["warnings"] += self.learner.after_evaluation(self.findings)

    @property
    def summary(self) -> dict[str, Any]:
        last = self.metrics.last()
        per_replica = ["episodes", "transitions", "features", *self.env.measures]
        return {
            "learner": self.learner.name,
            "env": self.env.name,
            "seed": int(self.settings.seed),
            **{name: [cell(name, value) for value in last[name].tolist()] for name in per_replica},
            "train_seconds": self.train_seconds,
            "threads": torch.get_num_threads(),
            **self.findings,
        }

    def state(self) -> dict[str, Any]:
        task = self.learner.task
        described = {
            "settings": self.settings,
            "observations": task.observations,
            "actions": task.actions,
        }
        state = {
            **self.specs,
            **{key: plain(vars(value), key) for key, value in described.items()},
            "learner_state": dict(self.learner.state_dict()),
            "source_state": dict(self.source.state_dict()),
            "metrics": self.metrics.state(),
            "updates": self.updates,
            "train_seconds": self.train_seconds,
            "reported": self.reported,
            "findings": self.findings,
        }
        return tree_map_only(torch.Tensor, torch.Tensor.cpu, state)

    @classmethod
    def open(cls, run: str | Path, **changes: Any) -> "Run":
        """The run that a folder or checkpoint holds, with `changes` to its settings."""
        for name in changes:
            if name not in CHANGEABLE:
                raise InputError(
                    f"{KEYS.get(name, name)} cannot be changed in a stored run. "
                    f"These can: {', '.join(KEYS[name] for name in CHANGEABLE)}."
                )
        if "episodes" in changes:
            changes.setdefault("transitions", None)
        state = checkpoint.read(run)
        try:
            return cls._from_state(state, changes)
        except (KeyError, TypeError, RuntimeError) as error:
            raise InputError(
                f"The checkpoint in {run} does not fit this code ({error!r}). If it uses your own "
                "learner, kernel or environment, go back to the version that wrote it."
            ) from error

    def on(self, env: Environment) -> "Run":
        """The same run, with `env` in place of its environment."""
        return self._from_state(self.state(), {}, env)

    @classmethod
    def _from_state(
        cls, state: dict[str, Any], changes: dict[str, Any], env: Environment | None = None
    ) -> "Run":
        env = env or rebuild(state["env"])
        task = env.task_from(Space(**state["observations"]), Actions(**state["actions"]))
        settings, objective = Settings(**state["settings"] | changes), rebuild(state["objective"])
        run = cls(rebuild(state["learner"]), env, settings, task, objective)
        run.metrics = Metrics.from_state(state.pop("metrics"))
        state = tree_map_only(torch.Tensor, lambda tensor: tensor.to(run.device), state)
        run.learner.load_state_dict(state["learner_state"])
        run.source.load_state_dict(state["source_state"])
        run.updates, run.train_seconds = state["updates"], state["train_seconds"]
        run.reported, run.findings = state["reported"], state["findings"]
        return run
