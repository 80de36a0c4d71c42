"""The thresholds by which a tracker judges its readings and its model. tuning/watch.py has why."""

from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor

from torchkrl.envs import Task
from torchkrl.records import record

Readings = Float[Tensor, "reading"]


@record("watch")
class Watch:
    """Times are in steps.

    Attributes:
        spike: a reading whose change is further than this from the predicted one is in doubt.
        reach: and one that is further than this is impossible.
        least_answer: a move of a reading that is more than noise.
        large_move: no reading may miss this move.
        small_move: nor this one, if it has been the same for more than `frozen` steps.
        patience: the time in which an action shows in each reading.
        far_load: a load that would take most of the actions' range.
        growth: the share by which a free run is drawn to the estimate, if the plant never settles.
        changed_gain: a factor on each action's gain that the data rules out.
        filter_gain: of the filter whose innovations test the model.
        innovation_variance: what those have while the model is right.
        earliest, latest: the dead times that are tried, as steps more than the model's.
        adapt: `objective.adapt`.
    """

    spike: Readings
    reach: Readings
    least_answer: Readings
    large_move: Readings
    small_move: Readings
    frozen: Readings
    patience: Readings
    far_load: Readings
    changed_gain: Float[Tensor, "action"]
    innovation_variance: Readings
    filter_gain: Float[Tensor, "entry reading"]
    growth: float = 0.0
    earliest: int = 0
    latest: int = 0
    adapt: bool | str = False

    def described(self, task: Task) -> dict[str, Any]:
        """For the summary, in the user's units."""
        scales = task.scales(self.reach.device)[: len(self.reach)]
        rows = torch.stack([self.reach * scales, self.large_move * scales, self.patience], 1)
        readings = {
            name: dict(zip(("jump", "missed_move", "patience_steps"), row, strict=True))
            for name, row in zip(task.observations.names, rows.tolist(), strict=False)
        }
        trip = bool(task.tracking and task.tracking.trip)
        return {"adapt": self.adapt, "trip": trip, "readings": readings}
