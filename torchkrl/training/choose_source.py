"""Which source feeds a learner on an environment, or why none can."""

from torchkrl.envs import Environment, Log, OwnLoop
from torchkrl.errors import InputError
from torchkrl.learners import Learner
from torchkrl.training.handed import Handed
from torchkrl.training.recorded import Recorded
from torchkrl.training.rollouts import Rollouts
from torchkrl.training.settings import KEYS, Settings
from torchkrl.training.sources import Samples, Source
from torchkrl.training.trials import RolloutsWithTrials

NEED_ACTING = ("target_return", "keep_best", "write_log", "start_log")


def source_for(env: Environment, learner: Learner, settings: Settings) -> Source:
    if isinstance(env, OwnLoop):
        return Handed(env, learner, settings)
    if isinstance(env, Log) and not (learner.offline or learner.reads_logs):
        raise InputError(
            f"{learner.name} learns by acting, which a log does not allow. Use "
            "learner=gp_policy_iteration, or give an environment and the log as train.start_log."
        )
    model = learner.task.model
    if not isinstance(env, Log):
        _check_budget(learner, settings, model.horizon if model else 1)
        if not (learner.offline and model):
            kind = RolloutsWithTrials if settings.has_trials else Rollouts
            return kind(env, learner, settings)
    for name in NEED_ACTING:
        if getattr(settings, name) is not getattr(Settings, name):
            raise InputError(
                f"{KEYS[name]} needs a learner that acts, and {learner.name} on {env.name} learns "
                "from a fixed batch. Leave it out, or use learner=gp_online."
            )
    if isinstance(env, Log):
        return Recorded(env, learner, settings)
    return Samples(env, learner, settings)


def _check_budget(learner: Learner, settings: Settings, episode_steps: int) -> None:
    wanted = settings.transitions or (settings.episodes or 0) * episode_steps
    if wanted > learner.most_transitions:
        raise InputError(
            f"{learner.name} keeps every transition, up to {learner.most_transitions:,}, and "
            f"this run asks for {wanted:,}. Lower train.transitions or train.episodes."
        )
