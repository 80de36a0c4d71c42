"""The verbs that work with a stored run. Each imports torch only when it is called."""

import argparse
import importlib
from collections.abc import Callable
from typing import Any, NoReturn

import torchkrl
from torchkrl.cli.display import describe_measures, describe_run
from torchkrl.errors import InputError, check_choice

Option = tuple[tuple[str, ...], dict[str, Any]]
_VERBS: dict[str, tuple[Callable[..., None], tuple[Option, ...]]] = {}


class Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise InputError(f"{message}. See `{self.prog} --help`.")


def option(*flags: str, **keywords: Any) -> Option:
    return flags, keywords


def verb(*options: Option) -> Callable[[Callable[..., None]], None]:
    return lambda function: _VERBS.__setitem__(function.__name__, (function, options))


def descriptions() -> dict[str, str]:
    return {name: function.__doc__ or "" for name, (function, _) in _VERBS.items()}


def run(arguments: list[str]) -> None:
    function, options = _VERBS[arguments[0]]
    parser = Parser(prog=f"torchkrl {arguments[0]}", description=function.__doc__)
    for flags, keywords in options:
        parser.add_argument(*flags, **keywords)
    parser.add_argument(
        "--import",
        dest="modules",
        action="append",
        default=[],
        metavar="MODULE",
        help="a module that defines the run's own learner, kernel or environment",
    )
    given = vars(parser.parse_intermixed_args(arguments[1:]))
    for module in given.pop("modules"):
        try:
            importlib.import_module(module)
        except ImportError as error:
            raise InputError(f"Cannot import {module}: {error}. Run from its folder.") from error
    function(**given)


RUN = option("run", metavar="RUN", help="a run folder or a checkpoint file")


@verb(RUN, option("overrides", nargs="*", metavar="KEY=VALUE", help="such as train.episodes=600"))
def resume(run: str, overrides: list[str]) -> None:
    """Continue a run in place, or extend it."""
    from torchkrl.cli.train import parse_overrides
    from torchkrl.training.settings import KEYS

    names = {key: name for name, key in KEYS.items()}
    changes = parse_overrides(overrides)
    for key in changes:
        check_choice("key for resume", key, names)
    print(describe_run(torchkrl.resume(run, **{names[key]: changes[key] for key in changes})))


@verb(
    RUN,
    option("overrides", nargs="*", metavar="KEY=VALUE", help="such as env=gym env.id=Pendulum-v1"),
    option("--episodes", type=int, metavar="N", help="episodes for each replica"),
)
def evaluate(run: str, overrides: list[str], episodes: int | None) -> None:
    """Measure a run's policy, on its own environment or another."""
    from torchkrl.cli.train import compose_environment

    env = compose_environment(overrides) if overrides else None
    print(describe_measures(torchkrl.evaluate(run, episodes, env)))
