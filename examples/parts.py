"""Your own kernel, simulator and learner. Run this file, or use the configs in conf/."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from jaxtyping import Float, Int
from torch import Tensor

import torchkrl


@dataclass(eq=False)
class Laplace(torchkrl.KernelSet):
    """The fields are the settings, in Python and in configs."""

    width: float = 0.3

    def bind(
        self, centres: Float[Tensor, "replica feature dim"], kinds: Tensor, scaling: Callable
    ) -> Callable[[Float[Tensor, "replica point dim"]], Float[Tensor, "replica point feature"]]:
        def basis(points: Tensor) -> Tensor:
            offsets = scaling(points)[:, :, None] - scaling(centres)[:, None]
            return (offsets.abs().sum(-1) / -self.width).exp()

        return basis


@dataclass(eq=False)
class Slider(torchkrl.Simulator):
    """Push a slider to the middle of its rail."""

    observations = torchkrl.Space(["position"], [-1.0], [1.0])
    actions = torchkrl.Actions(["push"], [-1.0], [1.0])
    horizon = 20

    gain: float = 0.2

    def move(self, states: Float[Tensor, "*batch 1"], actions: Float[Tensor, "*batch 1"]) -> Tensor:
        return (states + self.gain * actions).clamp(-1, 1)

    def reward(self, states: Tensor, actions: Tensor, next_states: Tensor) -> Tensor:
        return 1 - next_states[..., 0].abs()


class Lookup(torchkrl.Controller):
    """Greedy in a table that has a row for each cell of the first coordinate."""

    def __init__(self, table: Tensor, edges: Tensor, options: Tensor) -> None:
        super().__init__()
        self.table, self.edges, self.options = table, edges, options

    def cells(self, observations: Float[Tensor, "replica point dim"]) -> Tensor:
        return (observations[..., :1] > self.edges).sum(-1)

    def worths(self, observations: Tensor) -> Float[Tensor, "replica point option"]:
        return self.table.take_along_dim(self.cells(observations)[..., None], 1)

    def forward(self, observations: Tensor) -> Float[Tensor, "replica point action"]:
        return self.options[self.worths(observations).argmax(-1)]

    def value(self, observations: Tensor) -> Float[Tensor, "replica point"]:
        return self.worths(observations).amax(-1)


@dataclass(eq=False, repr=False)
class TableQ(torchkrl.Learner):
    """Q-learning from random actions. Checkpoints store its buffers."""

    cells: int = 9
    gamma: float = 0.5
    steps_per_update = 20

    def build(self) -> None:
        low, high = self.task.observations.bounds(self.device)
        self.edges = torch.linspace(low[0], high[0], self.cells + 1, device=self.device)[1:-1]
        self.options = self.task.actions.options(3, self.device)
        self.table = torch.nn.Buffer(low.new_zeros(self.replicas, self.cells, len(self.options)))

    def act(self, observations: Tensor, clock: int) -> Float[Tensor, "replica action"]:
        return self.options[(self.streams.uniform("pick", clock) * len(self.options)).long()]

    def update(self, steps: torchkrl.Transitions) -> None:
        lookup = self.controller()
        targets = steps.rewards + self.gamma * lookup.value(steps.next_states) * ~steps.terminated
        taken = (steps.actions[:, :, None] - self.options).abs().sum(-1).argmin(-1)
        cells = lookup.cells(steps.states)
        for replica, step in steps.valid.nonzero().tolist():
            entry = replica, cells[replica, step], taken[replica, step]
            self.table[entry] += 0.1 * (targets[replica, step] - self.table[entry])

    def controller(self, replica: int | None = None) -> Lookup:
        table = self.table if replica is None else self.table[replica, None]
        return Lookup(table, self.edges, self.options)

    def feature_counts(self) -> Int[Tensor, "replica"]:
        return self.table.count_nonzero((1, 2))


if __name__ == "__main__":
    for learner in (torchkrl.KernelTD(kernel=Laplace()), TableQ()):
        run = torchkrl.train(learner, Slider(), episodes=100)
        print(f"{learner.name} earns {run.summary['eval_return'][0]:.1f} of at most 20.")
