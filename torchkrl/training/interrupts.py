"""Turning Ctrl-C and SIGTERM into a stop at a point where the run can be saved."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager


class Interrupted(KeyboardInterrupt):
    """Training stopped on a signal, after saving what it had."""

    def __init__(self, number: int, message: str) -> None:
        super().__init__(message)
        self.number = number


@contextmanager
def deferred_signals() -> Iterator[list[int]]:
    """Yield a list that receives the first signal. A second one acts at once."""
    received: list[int] = []

    def note(number: int, frame: object) -> None:
        if received:
            raise Interrupted(number, "Stopped at once. The last checkpoint, if any, is whole.")
        received.append(number)

    # Python lets only the main thread handle signals.
    in_main = threading.current_thread() is threading.main_thread()
    numbers = (signal.SIGINT, signal.SIGTERM) if in_main else ()
    # Slurm sends SIGTERM ahead of the signal on which submitit queues a preempted job again.
    previous = {
        number: signal.signal(number, note)
        for number in numbers
        if not getattr(signal.getsignal(number), "__module__", "").startswith("submitit.")
    }
    try:
        yield received
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)
