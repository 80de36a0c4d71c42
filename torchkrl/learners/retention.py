"""Which rows to keep: those in which an output moves, since rest says nothing of the dynamics."""

import torch
from jaxtyping import Bool
from torch import Tensor
from torch.nn.functional import avg_pool1d, max_pool1d

from torchkrl.envs import Task, Transitions
from torchkrl.learners.feedback import feedback_only
from torchkrl.models.outliers import outlier_rows
from torchkrl.spaces import wrap_axes

# A row is informative if, within so many rows of it, an output moves by this share of the most
# that it does near any row.
NEAR, MOVED = 60, 0.15
# The output is first averaged over so many rows on either side, or noise would count as a move.
SMOOTHING = 4
# A fit takes rows at rest until it has so many rows in all.
ENOUGH_ROWS = 1000


def informative(task: Task, data: Transitions) -> Bool[Tensor, "row"]:
    """Of one replica's rows. Jumps between trials, outliers and feedback alone do not count."""
    assert task.tracking is not None
    changes = wrap_axes(data.next_states - data.states, task.observations.angles)
    excited = ~feedback_only(data)
    path = (changes * (excited & ~outlier_rows(data))[:, None]).cumsum(0).T[task.tracking.outputs]
    path = avg_pool1d(path, 2 * SMOOTHING + 1, 1, SMOOTHING, count_include_pad=False)
    moves = max_pool1d(torch.stack([path, -path]), 2 * NEAR + 1, 1, NEAR).sum(0)
    return (moves > MOVED * moves.amax(1, keepdim=True)).any(0) & excited


def most_informative(task: Task, data: Transitions, most: int) -> Transitions:
    """At most so many rows: the informative ones first, and of either kind the newest."""
    total = len(data.states)
    if total <= most:
        return data
    ranks = torch.arange(total, device=data.states.device) + total * informative(task, data)
    return data.rows(ranks.topk(most).indices.sort().values)


def without_excess_rest(task: Task, data: Transitions) -> Transitions:
    """The rows to fit and test a model on, where hours of rest would drown minutes of steps."""
    if len(data.states) <= ENOUGH_ROWS:
        return data
    return most_informative(task, data, max(int(informative(task, data).sum()), ENOUGH_ROWS))
