"""The entry point: picks the verb, and shows a mistake as one message."""

import atexit
import gc
import logging
import os
import sys

from torchkrl.cli import verbs
from torchkrl.cli.configs import options
from torchkrl.errors import TorchKRLError, check_choice

USAGE = """\
torchkrl: kernel reinforcement learning in PyTorch

Usage:
  torchkrl [KEY=VALUE ...]        train, into a new folder under outputs/
  torchkrl -m [KEY=A,B ...]       train a sweep
  torchkrl --cfg job [KEY=VALUE]  show every key with its value
  torchkrl VERB ...               `torchkrl VERB --help` says more
"""

EXAMPLES = """\
Examples:
  torchkrl learner=kernel_td kernel=multi_gauss
  torchkrl learner=gp_policy_iteration env=park_on_hill
  torchkrl learner=gp_online env=gym env.id=Pendulum-v1 train.transitions=200
  torchkrl learner=gp_policy_iteration env=log env.path=run.csv \\
      'env.state=[angle,speed]' 'env.action=[torque]' 'env.angles=[angle]' env.reward=reward
  torchkrl identify env.path=run.csv 'env.state=[level]' 'env.action=[pump]'
  torchkrl export outputs/RUN --format c --max-features 200 --out controller.c
  torchkrl -m learner=kernel_td learner.alpha=1,0.77,0.625 seed=0,1
  torchkrl resume outputs/RUN train.episodes=600"""


def help_text() -> str:
    sections = {
        "Verbs": verbs.descriptions(),
        "Learners (learner=NAME)": options("learner"),
        "Kernels (kernel=NAME)": options("kernel"),
        "Environments (env=NAME)": options("env"),
    }
    listed = [
        "\n".join([f"{title}:", *(f"  {name:<21}{text}" for name, text in entries.items()), ""])
        for title, entries in sections.items()
    ]
    return "\n".join([USAGE, *listed, EXAMPLES])


def dispatch(arguments: list[str]) -> None:
    first = arguments[0] if arguments else "--"
    if "=" not in first and not first.startswith(("-", "~")):
        check_choice("verb", first, verbs.descriptions())
        verbs.run(arguments)
    elif "--help" in arguments or "-h" in arguments:
        print(help_text())
    else:
        from torchkrl.cli.train import train_with_hydra

        train_with_hydra(arguments)


def main() -> None:
    # The libraries make a million objects that live to the end. Searching those for garbage
    # would take a third of their import, and most of the exit.
    gc.set_threshold(100_000)
    atexit.register(gc.freeze)
    # Idle threads that spin slow a run many times over when another program holds a core.
    # OpenMP reads this when torch is imported.
    os.environ.setdefault("OMP_WAIT_POLICY", "passive")
    # As under `python -m`, the user's own modules in this folder can be named in configs.
    sys.path.append(os.getcwd())
    handler = logging.StreamHandler()
    handler.setFormatter(logging.Formatter("torchkrl: %(message)s"))
    logger = logging.getLogger("torchkrl")
    logger.handlers, logger.propagate = [handler], False
    try:
        dispatch(sys.argv[1:])
    except TorchKRLError as error:
        sys.exit(f"torchkrl: {error}")
    except OSError as error:
        sys.exit(
            f"torchkrl: {error}. Check the path, its permissions and the free space, and that no "
            "other program has the file open."
        )
    except KeyboardInterrupt as stop:
        print(f"torchkrl: {str(stop) or 'Stopped.'}", file=sys.stderr)
        sys.exit(128 + getattr(stop, "number", 2))
