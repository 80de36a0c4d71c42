"""Turning Ctrl-C and SIGTERM into a stop at a point where the run can be saved."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType
from typing import Any


class Interrupted(KeyboardInterrupt):
    """Training stopped on a signal, after saving what it had."""

    def __init__(self, number: int, message: str) -> None:
        super().__init__(message)
        self.number = number


def _is_users(handler: Any) -> bool:
    return callable(handler) and handler is not signal.default_int_handler


def _must_stay(handler: Any) -> bool:
    # None stands for that of a program that embeds Python, and could not be put back.
    # Slurm sends SIGTERM ahead of the signal on which submitit queues a preempted job again.
    return handler is None or getattr(handler, "__module__", "").startswith("submitit.")


@contextmanager
def deferred_signals(leave_users: bool = False) -> Iterator[list[int]]:
    """Yield a list that receives the first signal. A second one acts at once.

    A handler of the user's own is called on the way out. With `leave_users`, it stays in place.
    """
    received: list[int] = []
    frames: dict[int, FrameType | None] = {}

    def note(number: int, frame: FrameType | None) -> None:
        frames[number] = frame
        if received:
            raise Interrupted(number, "Stopped at once. The last checkpoint, if any, is whole.")
        received.append(number)

    # Python lets only the main thread handle signals.
    in_main = threading.current_thread() is threading.main_thread()
    previous: dict[int, Any] = {}
    for each in (signal.SIGINT, signal.SIGTERM) if in_main else ():
        handler = signal.getsignal(each)
        if not (_must_stay(handler) or (leave_users and _is_users(handler))):
            previous[each] = signal.signal(each, note)
    try:
        yield received
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)
        for number, frame in frames.items():
            if _is_users(previous[number]):
                previous[number](number, frame)
