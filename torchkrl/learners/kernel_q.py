"""Model-free sparse kernel learning with replay."""

import math
from dataclasses import dataclass, field
from typing import Any, ClassVar

import torch
from jaxtyping import Float, Int
from torch import Tensor
from torch.nn.functional import pad

from torchkrl.envs import Transitions
from torchkrl.errors import InputError, check_count, check_number
from torchkrl.kernels import Features, Gaussians, KernelExpansion, KernelSet, Scaling
from torchkrl.kernels.expansion import SHARED
from torchkrl.learners.base import Chart, Learner
from torchkrl.learners.descent import Columns, check_descent, compile_descent, grow
from torchkrl.learners.returns import discounted_sums, temporal_differences
from torchkrl.policies.sparse import GreedyQ
from torchkrl.spaces import Space

# Replay draws stretches of this many consecutive steps, since a lambda-return needs what followed.
STRETCH = 50
# These bound the cost of an update: its candidates, its descent, and the outputs of Q.
CENTRES_OFFERED, MOST_STEPS, MOST_OPTIONS = 40, 100, 100
# A feature of one action costs this much more, so that what the actions share is learned once.
OWN_PENALTY = 2.0
# The unit range of a coordinate, in standard deviations of the states seen.
RANGE_IN_DEVIATIONS = 8.0


@dataclass(eq=False, repr=False, kw_only=True)
class KernelQ(Learner):
    """Q-learning with replay, on a sum of features each shared by all actions or owned by one."""

    name = "kernel_q"
    default_budget: ClassVar[dict[str, int]] = {"transitions": 30_000}
    most_transitions = 2_000_000

    kernel: KernelSet = field(default_factory=lambda: Gaussians([0.08, 0.11, 0.15]))
    gamma: float = 0.99
    trace_decay: float = 0.8
    alpha: float = 0.77
    residual_ratio: float = 0.5
    lambda_ratio: float = 0.01
    epsilon: float = 0.05
    action_levels: int = 3
    update_steps: int = 100
    replay_rows: int = 1000

    def check(self) -> None:
        check_descent(self.kernel, self.alpha, self.residual_ratio, self.lambda_ratio)
        check_number("learner.gamma", self.gamma, "[0, 1)")
        check_number("learner.trace_decay", self.trace_decay, "[0, 1]")
        check_number("learner.epsilon", self.epsilon, "[0, 1]")
        check_count("learner.action_levels", self.action_levels, 2, MOST_OPTIONS)
        check_count("learner.update_steps", self.update_steps, 1, 10_000)
        check_count("learner.replay_rows", self.replay_rows, 0, 100_000)

    def build(self) -> None:
        seen, actions = self.task.observations, self.task.actions
        if self.kernel.even:
            raise InputError(
                "Symmetric kernels assume Q(s, a) = Q(-s, a), but mirroring a state mirrors the "
                "action too. Use kernel=multi_gauss."
            )
        count = len(actions.choices) if actions.choices else self.action_levels**actions.size
        if count > MOST_OPTIONS:
            raise InputError(
                f"kernel_q handles up to {MOST_OPTIONS} actions, and this task has {count}. "
                "Lower learner.action_levels, or use learner=gp_online."
            )
        self.options = actions.options(self.action_levels, self.device)
        span = self.options.new_ones(self.replicas, 1, seen.size)
        self.worths = KernelExpansion(self.kernel, Scaling(0 * span, span, seen.angles), count)
        self.memory = Transitions.empty(self.replicas, seen.size, actions.size, self.device)
        self.updates = 0

    def warm_up(self) -> None:
        compile_descent(self.device)

    @property
    def steps_per_update(self) -> int:
        return self.update_steps

    def act(
        self, observations: Float[Tensor, "replica dim"], clock: int
    ) -> Float[Tensor, "replica action"]:
        draw, pick = self.streams.uniform("explore", clock, 2).unbind(1)
        greedy = self.worths(observations[:, None])[:, 0].argmax(-1)
        random, chance = (pick * len(self.options)).long(), self.epsilon if self.updates else 1
        return self.options[torch.where(draw < chance, random, greedy)]

    def update(self, transitions: Transitions) -> None:
        # The next update's first row may not follow on, as after a resume on hardware.
        ends = pad(transitions.truncated[:, :-1], (0, 1), value=True)
        newest = transitions._replace(truncated=ends)
        self.memory = Transitions.join([self.memory, newest])
        learning = newest.valid.any(1)
        self._rescale(learning)
        batch = Transitions.join([newest, self._replayed()])
        self._descend(batch._replace(valid=batch.valid & learning[:, None]))
        self.updates += 1

    def _rescale(self, learning: Tensor) -> None:
        """Follow the spread of the states seen. Replay soon mends what that does to Q."""
        states, weight = self.memory.states, self.memory.valid[..., None].double()
        weight = weight / weight.sum(1, keepdim=True).clamp(min=1)
        mean = (weight * states).sum(1, keepdim=True)
        deviation = (weight * (states - mean).square()).sum(1, keepdim=True).sqrt()
        span = torch.where(deviation > 1e-9 * mean.abs(), RANGE_IN_DEVIATIONS * deviation, 1.0)
        span[..., list(self.task.observations.angles)] = math.tau
        scaling, where = self.worths.scaling, learning[:, None, None]
        scaling.rescale(mean.where(where, scaling.middle), span.where(where, scaling.span))
        self.worths.loaded()

    def _replayed(self) -> Transitions:
        total = self.memory.rewards.shape[1]
        length = min(STRETCH, total)
        count = min(self.replay_rows, total) // length
        starts = self.streams.uniform("replay", self.updates, count, 1) * (total - length + 1)
        offsets = torch.arange(length, device=self.device)
        rows = (starts.long() + offsets).flatten(1)
        replicas = torch.arange(self.replicas, device=self.device)[:, None]
        drawn = self.memory.map(lambda column: column[replicas, rows])
        return drawn._replace(truncated=drawn.truncated | (offsets == length - 1).repeat(count))

    def _descend(self, batch: Transitions) -> None:
        worths, states, valid = self.worths, batch.states, batch.valid
        taken = (batch.actions[:, :, None] - self.options).abs().sum(-1).argmin(-1)
        now = worths(states)
        best = now.amax(-1)
        deltas = temporal_differences(batch, best, worths(batch.next_states).amax(-1), self.gamma)
        # G_t - max Q(s_t), for G_t = r + gamma ((1 - lambda) max Q(s') + lambda G_{t+1}).
        errors = discounted_sums(deltas, self.gamma * self.trace_decay * batch.continues.double())
        targets = (errors + best - now.gather(2, taken[..., None])[..., 0]) * valid

        draws = self.streams.uniform("centres", self.updates, CENTRES_OFFERED)
        rows = (draws * valid.shape[1]).long()
        shared = worths.offer(states.take_along_dim(rows[..., None], 1))
        rows = rows.repeat_interleave(self.kernel.kinds(states.shape[-1]), 1)
        offered = shared.join(shared._replace(owners=taken.gather(1, rows)))
        penalty = torch.ones_like(targets).masked_fill(~valid, torch.inf).gather(1, rows)

        def columns(features: Features) -> Columns:
            owners = features.owners[:, None]
            feeds = ((owners == SHARED) | (owners == taken[..., None])) & valid[..., None]
            return worths.basis(features)(states).mul_(feeds)

        grow(
            worths,
            offered,
            torch.cat([penalty, OWN_PENALTY * penalty], 1),
            columns,
            targets,
            self.alpha * torch.where(worths.owners == SHARED, 1.0, OWN_PENALTY).double(),
            residual_ratio=self.residual_ratio,
            lambda_ratio=self.lambda_ratio,
            max_steps=MOST_STEPS,
        )

    def controller(self, replica: int | None = None) -> GreedyQ:
        worths = self.worths if replica is None else self.worths.replica(replica)
        return GreedyQ(worths, self.options)

    def feature_counts(self) -> Int[Tensor, "replica"]:
        return self.worths.mask.sum(1)

    def chart(self, replica: int) -> Chart | None:
        seen = self.memory.replica(replica).states
        if not len(seen):
            return None
        (low, high), observed = seen.aminmax(dim=0), self.task.observations
        high = torch.where(high > low, high, low + 1)
        space = Space(observed.names, low.tolist(), high.tolist(), observed.angles)
        return Chart(space, self.worths.centres[replica][self.worths.mask[replica]], typical=seen)

    def get_extra_state(self) -> dict[str, Any]:
        return {"memory": self.memory._asdict(), "updates": self.updates}

    def set_extra_state(self, state: dict[str, Any]) -> None:
        self.memory, self.updates = Transitions(**state["memory"]), state["updates"]
