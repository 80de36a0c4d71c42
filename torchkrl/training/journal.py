"""Writing a run's transitions as a log that `env=log` reads."""

import csv
import io
from pathlib import Path

from torchkrl.envs import Task, Transitions
from torchkrl.training.folder import LOG, write_atomically


def write_logs(folder: Path, journal: Transitions, task: Task) -> None:
    """A file for each replica. Each episode ends in a row that holds its final state alone."""
    for replica in range(len(journal.states)):
        text = io.StringIO()
        writer = csv.writer(text, lineterminator="\n")
        writer.writerow(
            ["episode", *task.observations.names, *task.actions.names, "reward", "terminal"]
        )
        steps, episode = journal.replica(replica), 0
        rows = zip(*(column.tolist() for column in (*steps[:5], steps.continues)), strict=True)
        for state, action, reward, next_state, terminated, continues in rows:
            writer.writerow([episode, *state, *action, reward, int(terminated)])
            if not continues:
                writer.writerow([episode, *next_state, *[None] * (len(action) + 2)])
                episode += 1
        path = folder / LOG
        path = path.with_stem(f"{path.stem}-{replica}") if replica else path
        write_atomically(path, text.getvalue().encode())
