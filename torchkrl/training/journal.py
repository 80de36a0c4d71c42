"""Writing a run's transitions as a log that `env=log` reads."""

import csv
import io
from pathlib import Path

from torchkrl.envs import Task, Transitions
from torchkrl.errors import InputError
from torchkrl.training.folder import LOG, write_atomically


def log_path(folder: Path, replica: int) -> Path:
    path = folder / LOG
    return path.with_stem(f"{path.stem}-{replica}") if replica else path


def refuse_overwriting(folder: Path, replicas: int) -> None:
    for path in (log_path(folder, replica) for replica in range(replicas)):
        if path.exists():
            raise InputError(
                f"report.log would overwrite {path}. Choose another folder, or move that file."
            )


def write_logs(folder: Path, journal: Transitions, task: Task) -> None:
    """A file for each replica. Each episode ends in a row that holds its final state alone."""
    for replica in range(len(journal.states)):
        text = io.StringIO()
        writer = csv.writer(text, lineterminator="\n")
        writer.writerow(
            ["episode", *task.observations.names, *task.actions.names, "reward", "terminal"]
        )
        steps, episode = journal.replica(replica), 0
        # The mark of an abandoned episode may be on a row that is not this replica's.
        follows = steps.continues & (steps.next_states == steps.states.roll(-1, 0)).all(-1)
        rows = zip(*(column.tolist() for column in (*steps[:5], follows)), strict=True)
        for state, action, reward, next_state, terminated, continues in rows:
            writer.writerow([episode, *state, *action, reward, int(terminated)])
            if not continues:
                writer.writerow([episode, *next_state, *[None] * (len(action) + 2)])
                episode += 1
        write_atomically(log_path(folder, replica), text.getvalue().encode())
