"""Learning on a plant whose loop the user owns."""

import math
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from torchkrl.api import check_parts, fit
from torchkrl.envs import OwnLoop, Transitions
from torchkrl.envs.log.env import FEWEST_TRANSITIONS
from torchkrl.errors import InputError, check_choice
from torchkrl.labels import as_numbers
from torchkrl.learners import Learner
from torchkrl.learners.gathering import Gathering
from torchkrl.learners.retention import most_informative
from torchkrl.objectives.settings import ObjectiveSettings
from torchkrl.policies import Policy, PolicyStatus
from torchkrl.spaces import Actions, Space, tensor
from torchkrl.training import checkpoint
from torchkrl.training.folder import LAST, claimed
from torchkrl.training.handed import Handed
from torchkrl.training.recorded import in_stretches, starting_log
from torchkrl.training.run import Run
from torchkrl.training.settings import Settings
from torchkrl.training.trial_files import TrialFile, finished_trials, read_trial

SETTINGS = ("seed", "device", "start_log", "figures", "tensorboard")


class Rig:
    """A learner for a loop of your own. `step` only acts, and `end_trial` learns and saves.

    Args:
        observations, actions: Gymnasium spaces, or a `Space` and `Actions`, which have names.
        out: a new run folder.
        controller: a function of the observation, which acts until there is a model.
        angles: as for `Gym`.
        disturbances: the names of measured inputs, which `step` then takes.
        settings: `seed`, `device`, `start_log`, `figures` and `tensorboard`, as for `train`.
    """

    _open: ClassVar[dict[Path, TrialFile]] = {}  # The trial that this process has in each folder.

    @torch.inference_mode(False)
    def __init__(
        self,
        learner: Learner,
        observations: Any,
        actions: Any,
        *,
        out: str | Path,
        objective: ObjectiveSettings | None = None,
        controller: Callable[[Any], ArrayLike] | None = None,
        angles: Sequence[Any] = (),
        disturbances: Sequence[str] = (),
        **settings: Any,
    ) -> None:
        check_parts(learner, objective)
        for name in settings:
            check_choice("setting of a Rig", name, SETTINGS)
        seen, allowed = _spaces(observations, actions, angles, disturbances)
        quiet: dict[str, Any] = {
            "figures": False,
            "progress": False,
            "eval_episodes": 0,
            "eval_every": 0,
        }
        chosen = Settings(transitions=2**62, **quiet | settings)
        env = OwnLoop(len(disturbances))
        run = Run(learner, env, chosen, env.task_from(seen, allowed), objective)
        assert isinstance(run.source, Handed)
        if chosen.start_log is not None:
            log = starting_log(chosen.start_log, run.learner)
            run.source.waiting["start_log"] = self._within_limit(run, log)
        self._begin(run, Path(out), controller)
        with claimed(self.folder, new=True):
            checkpoint.write(self.folder / LAST, run.state())
            self._learn()

    @classmethod
    @torch.inference_mode(False)
    def open(
        cls, run: str | Path, *, controller: Callable[[Any], ArrayLike] | None = None
    ) -> "Rig":
        """Go on in a rig's folder. A trial that was cut short is learned from first."""
        rig, stored = cls.__new__(cls), Run.open(run)
        if not (isinstance(stored.source, Handed) and Path(run).is_dir()):
            raise InputError(
                f"{run} is not a Rig's folder. To go on from a log, make a Rig with start_log=."
            )
        rig._begin(stored, Path(run), controller)
        if earlier := cls._open.pop(rig.folder, None):
            earlier.close()
        with claimed(rig.folder, new=False):
            rig._learn()
        return rig

    def _begin(self, run: Run, folder: Path, controller: Callable[[Any], ArrayLike] | None) -> None:
        if not (controller is None or callable(controller)):
            raise InputError(
                f"controller must be a function of the observation, not {controller!r}."
            )
        self._run, self.folder, self._controller = run, folder.resolve(), controller
        self._ended = False

    @property
    def status(self) -> PolicyStatus:
        return self._policy.status

    @property
    def health(self) -> dict[str, Any]:
        return self._policy.health

    def acknowledge(self) -> None:
        """As `Policy.acknowledge`."""
        self._policy.acknowledge()

    @property
    def summary(self) -> dict[str, Any]:
        return self._run.summary if self._run.updates else {}

    def policy(self) -> Policy:
        """What has been learned so far, without exploration."""
        return self._run.policy()

    @staticmethod
    def _within_limit(run: Run, data: Transitions) -> Transitions:
        most = run.learner.most_log_rows or run.learner.most_transitions
        data, most = data.map(lambda column: column.to(run.device)), int(min(most, 2**62))
        task = run.learner.task
        return most_informative(task, data, most) if task.tracking else in_stretches(data, most)

    def _learn(self) -> None:
        """From every trial on disk that the run has not had. Then get ready for the next."""
        source: Any = self._run.source
        if checkpoint.read(self.folder)["source_state"]["_extra_state"] != source.learned:
            self._run = Run.open(self.folder)  # Another process has gone on here.
        run, source = self._run, self._run.source
        learner, task = run.learner, run.learner.task
        for path in finished_trials(self.folder):
            if path.name not in source.learned:
                source.waiting[path.name] = self._within_limit(
                    run, read_trial(path, task, run.device)
                )
        rows = sum(len(trial.states) for trial in source.waiting.values())
        if rows >= (1 if run.updates else FEWEST_TRANSITIONS):
            learner.make_room(rows)
            fit(run, self.folder)

        policy = run.policy() if learner.feature_counts().any() else None
        if policy:  # Whatever a first step would compile or cache is done now.
            learner.warm_up()
            middle = np.nan_to_num(np.clip(0.0, task.observations.low, task.observations.high))
            policy.step(middle.reshape(task.observations.array_shape))
            policy.reset()
        learner.start_episodes(torch.ones(1, dtype=torch.bool, device=run.device))
        clock = int(source.transitions) + sum(len(x.states) for x in source.waiting.values())
        gathering = Gathering(learner, clock, self._controller and self._own_action)
        self._policy = policy if policy and task.tracking else Policy(gathering, task, run.device)
        self._trial = self._open[self.folder] = TrialFile(self.folder, task)
        self._ended = False

    def _own_action(self) -> Tensor:
        assert self._controller is not None
        actions, given = self._run.learner.task.actions, self._controller(self._observation)
        asked = self._policy._numbers("The controller's action", given, actions.names)
        return tensor(asked.clip(actions.low, actions.high), self._run.device)[None, None]

    def _check_open(self) -> None:
        if self._ended or self._open.get(self.folder) is not self._trial:
            raise InputError("This trial is over. Call end_trial again, or use the newer Rig.")

    def _record(self, observation: Any, reward: Any, applied: Any, disturbances: Any) -> tuple:
        """The readings as numbers, and what has to be added to the row before."""
        task, policy, rows = self._run.learner.task, self._policy, self._trial.rows
        self._check_open()
        seen = (policy._reading(observation, disturbances)[0] / task.scales("cpu").numpy()).tolist()
        if not rows:
            return seen, None
        if reward is None and not task.tracking:
            raise InputError("Give the last step's reward, or use objective=torchkrl.Track().")
        try:
            paid = 0.0 if reward is None else float(as_numbers(reward).item())
        except (TypeError, ValueError):
            raise InputError(f"reward must be one number, not {reward!r}.") from None
        taken = rows[-1][len(seen) : -2]
        if applied is not None:
            taken = policy._numbers("applied", applied, task.actions.names).tolist()
        return seen, [*rows[-1][: len(seen)], *taken, paid, 0]

    def _distrusts(self, seen: list[float]) -> bool:
        """Whether these readings are impossible, or one of them does not answer the actions."""
        if self.status in (PolicyStatus.BRIDGED, PolicyStatus.NO_READING):
            return bool(self.health) and all(map(math.isfinite, seen))
        silent = self.status == PolicyStatus.NO_RESPONSE
        return silent and not all(self.health["answering"].values())

    def step(
        self,
        observation: Any,
        reward: float | None = None,
        *,
        setpoint: ArrayLike | None = None,
        applied: ArrayLike | None = None,
        disturbances: ArrayLike | None = None,
        band: tuple[ArrayLike | None, ArrayLike | None] | None = None,
        prices: ArrayLike | None = None,
    ) -> np.ndarray:
        """As `Policy.step`. `reward` is that of the step before, so the first has none."""
        self._check_open()
        self._observation, rows = observation, self._trial.rows
        try:
            seen, before = self._record(observation, reward, applied, disturbances)
            action = self._policy.step(
                observation,
                setpoint,
                applied=applied,
                disturbances=disturbances,
                band=band,
                prices=prices,
            )
            if before is not None:
                rows[-1] = before
            if self._distrusts(seen):
                seen = [math.nan] * len(seen)
            rows.append([*seen, *np.ravel(action).astype(float).tolist(), None, None])
        except BaseException:
            if rows:  # The plant may move on, so the rows on either side must not be paired.
                rows.append([math.nan] * len(rows[-1]))
            raise
        return action

    @torch.inference_mode(False)
    def end_trial(
        self,
        observation: Any = None,
        reward: float | None = None,
        terminated: bool = False,
        *,
        applied: ArrayLike | None = None,
        disturbances: ArrayLike | None = None,
    ) -> dict[str, Any]:
        """Learn and save, and return the summary. `observation` is what the last action led to."""
        if observation is not None and not self._ended and (rows := self._trial.rows):
            seen, before = self._record(observation, reward, applied, disturbances)
            rows[-1] = [*before[:-1], int(bool(terminated))]
            rows.append([*seen, *[None] * (len(before) - len(seen))])
        self._ended = True
        self._trial.close()
        with claimed(self.folder, new=False):
            self._learn()
        return self.summary


def _spaces(
    observations: Any, actions: Any, angles: Sequence[Any], disturbances: Sequence[str]
) -> tuple[Space, Actions]:
    from torchkrl.envs.gym_spaces import action_space, observation_space

    seen = (
        observations if isinstance(observations, Space) else observation_space(observations, angles)
    )
    if isinstance(disturbances, str) or len({*seen.names, *disturbances}) < seen.size + len(
        disturbances
    ):
        raise InputError(f"disturbances must be a list of new names, not {disturbances!r}.")
    if disturbances:
        if seen.entries or seen.pairs:
            raise InputError("With disturbances, the observations must be a flat Box.")
        far = [math.inf] * len(disturbances)
        low, high = [*seen.low, *(-end for end in far)], [*seen.high, *far]
        seen = Space([*seen.names, *disturbances], low, high, seen.angles)
    return seen, actions if isinstance(actions, Actions) else action_space(actions)
