"""Sparse least-squares TD, in policy iteration: Loth, Davy and Preux (2007), section III.A."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import numpy as np
import torch
from jaxtyping import Float, Int
from numpy.typing import ArrayLike
from torch import Tensor

from torchkrl.envs import Transitions
from torchkrl.errors import InputError, check_count, check_number
from torchkrl.kernels import Gaussians, KernelExpansion, KernelSet, Scaling
from torchkrl.lasso import EGD
from torchkrl.learners.descent import bellman_columns, check_kernel, compile_descent, offer
from torchkrl.learners.lookahead import LookaheadLearner
from torchkrl.spaces import Space, tensor
from torchkrl.streams import Streams


@dataclass(eq=False, repr=False, kw_only=True)
class SparseLSTD(LookaheadLearner):
    """Sparse least-squares TD, with `iterations` of policy iteration on each uniform batch.

    The LASSO on k(s) - gamma k(s') minimises the Bellman residual, so noise biases the values.
    """

    name = "sparse_lstd"
    offline = True

    kernel: KernelSet = field(default_factory=Gaussians)
    gamma: float = 0.85
    batch: int = 1000
    iterations: int = 3
    candidates: int = 300
    max_features: int = 60
    lambda_ratio: float = 0.01

    def check(self) -> None:
        super().check()
        check_kernel(self.kernel)
        check_count("learner.batch", self.batch, most=20_000)
        check_count("learner.iterations", self.iterations)
        check_count("learner.candidates", self.candidates, most=20_000)
        check_count("learner.max_features", self.max_features)
        check_number("learner.lambda_ratio", self.lambda_ratio, "(0, 1)")

    def build(self) -> None:
        self.build_values(self.kernel)
        none = self.values.centres[:, :0]
        self.states: Float[Tensor, "replica state dim"] = torch.nn.Buffer(none.clone())
        self.rounds: Int[Tensor, ""] = torch.nn.Buffer(none.sum().long())

    def warm_up(self) -> None:
        super().warm_up()
        compile_descent(self.device)

    @property
    def steps_per_update(self) -> int:
        return self.batch

    def update(self, transitions: Transitions) -> None:
        """Only the states are used: the model says where the greedy action leads."""
        # A short last batch is made up from the one before.
        self.states = torch.cat([self.states, transitions.states], 1)[:, -self.batch :].clone()
        self._improve(self.values, self.states, self.streams)
        self.rounds += self.iterations

    def _improve(self, values: KernelExpansion, states: Tensor, streams: Streams) -> None:
        """Policy iteration: find the greedy steps from these states, and fit their values."""
        greedy, first = self._lookahead(values), int(self.rounds)
        for rounds in range(first, first + self.iterations):
            if greedy.follows(self.model):
                actions = greedy.follow(states, 1, None).actions[0]
            else:
                actions = torch.cat([greedy(part) for part in states.split(100, 1)], 1)
            normal = self.model.draw_noise(streams, rounds + 1, states.shape[1])
            steps = states, *self.model.step(states, actions, normal)
            self._evaluate(values, steps, streams, rounds)

    def _evaluate(
        self, values: KernelExpansion, steps: Sequence[Tensor], streams: Streams, counter: int
    ) -> None:
        states, next_states, rewards, terminated = steps
        offered, _ = offer(values, states, self.candidates, streams, counter)
        features = values.features.join(offered)
        mask = torch.cat([values.mask, torch.ones_like(offered.kinds, dtype=torch.bool)], 1)
        basis = values.basis(features)
        columns = bellman_columns(basis, states, next_states, terminated, self.gamma)
        result = EGD()(
            columns,
            rewards,
            mask=mask,
            lambda_ratio=self.lambda_ratio,
            max_active=self.max_features,
        )
        values.assign(features, result.weights)

    @torch.no_grad()
    def evaluate_policy(
        self,
        states: ArrayLike,
        rewards: ArrayLike,
        next_states: ArrayLike,
        terminated: ArrayLike | None = None,
        angles: tuple[int, ...] = (),
    ) -> Callable[[ArrayLike], np.ndarray]:
        """The value function of the policy that made these [N, D] and [N] arrays.

        It needs no environment and no training. `angles` indexes the coordinates that wrap.
        """
        now, gained, later = (tensor(np.array(x), "cpu") for x in (states, rewards, next_states))
        ended = gained.isnan() if terminated is None else tensor(np.array(terminated), "cpu").bool()
        rows = now.shape[:1]
        if not (now.ndim == 2 and later.shape == now.shape and gained.shape == ended.shape == rows):
            raise InputError("states and next_states must be [N, D], rewards and terminated [N].")
        if not len(now) or not all(part.isfinite().all() for part in (now, gained, later)):
            raise InputError("The transitions are empty, or hold NaN or infinity.")
        low, high = torch.cat([now, later]).aminmax(dim=0)
        low[list(angles)], high[list(angles)] = -math.pi, math.pi
        high = torch.where(high > low, high, low + 1)
        box = Space([""] * len(low), low.tolist(), high.tolist(), angles)
        values = KernelExpansion(self.kernel, Scaling.of(box, 1, "cpu"))
        steps = [part[None] for part in (now, later, gained, ended)]
        self._evaluate(values, steps, Streams.seeded(0, 1), 0)

        def value(points: ArrayLike) -> np.ndarray:
            given = tensor(np.array(points), "cpu")
            return values(given.reshape(1, -1, box.size)).reshape(given.shape[:-1]).numpy()

        return value
