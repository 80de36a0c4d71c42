"""Taking the environment that a user gives, and running a policy on another than its own."""

from typing import Any

import torch
from torch import Tensor

from torchkrl.envs.base import Act, Environment, Task, stepper
from torchkrl.envs.gym import Gym
from torchkrl.errors import InputError
from torchkrl.spaces import DEGREES, tensor


def as_environment(env: Any) -> Environment:
    if isinstance(env, Environment):
        return env
    if isinstance(env, type) and issubclass(env, Environment):
        raise InputError(f"Give an environment, not its class: {env.__name__}().")
    return Gym(env) if isinstance(env, str) else Gym(source=env)


def check_same_sizes(
    ours: Task, theirs: Task, kinds: tuple[str, ...] = ("observations", "actions")
) -> None:
    for kind in kinds:
        learned, offered = getattr(ours, kind), getattr(theirs, kind)
        if learned.size != offered.size:
            raise InputError(
                f"The policy's {kind} are {list(learned.names)}, and the environment has "
                f"{offered.size}. Name one with the same coordinates in the same order."
            )
        if learned.entries and offered.entries and list(learned.names) != list(offered.names):
            raise InputError(
                f"The policy's {kind} are {list(learned.names)}, and the environment's are "
                f"{list(offered.names)}. Give them the same keys in the same order."
            )


def adapted(act: Act, ours: Task, theirs: Task) -> Act:
    """Where the environment shows each angle as a cosine and then a sine, they are joined.

    An angle that it does not declare is in the policy's own unit, and any other in radians.
    Actions are brought to the nearest that the environment allows.
    """
    seen, allowed = ours.observations, theirs.actions
    joins = bool(seen.angles) and theirs.observations.size == seen.size + len(seen.angles)
    check_same_sizes(ours, theirs, ("actions",) if joins else ("observations", "actions"))
    in_degrees = set(seen.angles) - set(theirs.observations.angles)

    def adapted_act(observations: Tensor) -> Tensor:
        parts = list(observations.unbind(-1))
        for dim in in_degrees if ours.degrees and not joins else ():
            parts[dim] = parts[dim] / DEGREES
        for dim in sorted(seen.angles) if joins else ():
            cos, sin = parts[dim : dim + 2]
            if (cos.hypot(sin) - 1).abs().max() > 0.5:
                raise InputError(
                    f"The environment's observations {dim} and {dim + 1} are not the cosine and "
                    f"sine of {seen.names[dim]!r}. Wrap it so that it gives {list(seen.names)}."
                )
            parts[dim : dim + 2] = [torch.atan2(sin, cos)]
        actions = act(torch.stack(parts, -1)).clamp(*allowed.bounds(observations.device))
        if allowed.choices is None:
            return actions
        choices = tensor(allowed.choices, actions.device)
        return choices[(actions[..., None, :] - choices).abs().sum(-1).argmin(-1)]

    vars(adapted_act)["stepper"] = lambda: adapted(stepper(act), ours, theirs)
    return adapted_act
