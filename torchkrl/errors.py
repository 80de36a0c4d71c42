"""The errors that users can mend, and the checks of settings that raise them."""

import difflib
import math
import numbers
from collections.abc import Iterable


class TorchKRLError(Exception):
    """A failure whose message names the cause and the remedy, so it needs no traceback."""


class InputError(TorchKRLError, ValueError):
    """A setting, tensor or file that cannot be used."""


class EnvironmentFailure(TorchKRLError):
    """The user's environment raised, or returned something that cannot be learned from."""


def check_number(name: str, value: object, interval: str) -> None:
    """Require a real number in an interval written as in maths, such as "[0, 1)"."""
    low, high = (float(end) for end in interval[1:-1].split(","))
    if not isinstance(value, numbers.Real) or isinstance(value, bool):
        raise InputError(f"{name} must be a number in {interval}, not {value!r}.")
    number = float(value)
    above = number > low if interval[0] == "(" else number >= low
    below = number < high if interval[-1] == ")" else number <= high
    if not (above and below):
        raise InputError(f"{name} must be in {interval}, not {value!r}.")


def check_count(name: str, value: object, least: int = 1, most: float = math.inf) -> None:
    """Require a whole number from `least` to `most`."""
    whole = isinstance(value, numbers.Integral) and not isinstance(value, bool)
    if not (whole and least <= int(value) <= most):  # type: ignore[call-overload]
        span = f"of at least {least}" if most == math.inf else f"from {least} to {most}"
        raise InputError(f"{name} must be a whole number {span}, not {value!r}.")


def check_flag(name: str, value: object) -> None:
    if not isinstance(value, bool):
        raise InputError(f"{name} must be true or false, not {value!r}.")


def check_choice(name: str, value: object, choices: Iterable[str]) -> None:
    choices = list(choices)
    if value not in choices:
        raise InputError(f"Unknown {name} {value!r}. {suggestion(str(value), choices)}")


def suggestion(word: str, choices: Iterable[str]) -> str:
    """Sentences that offer the nearest of `choices`, or those tied for it, and list them all."""
    choices = sorted(choices)
    close = difflib.get_close_matches(word, choices)
    likeness = [difflib.SequenceMatcher(None, choice, word).ratio() for choice in close]
    nearest = sorted(close[: likeness.count(max(likeness, default=0))])
    guess = f"Did you mean {' or '.join(map(repr, nearest))}? " if nearest else ""
    return f"{guess}Choose from: {', '.join(choices)}."
