"""A small controller as a header and a source file."""

import math
from typing import Any

import numpy as np
import torch

from torchkrl.envs import Task
from torchkrl.export.c_text import harmless
from torchkrl.export.firmware import parts
from torchkrl.export.firmware.program import Program
from torchkrl.export.small import Small
from torchkrl.models.observer import Observer
from torchkrl.planners.tracking.loop import TrackingLoop
from torchkrl.policies import Policy, PolicyStatus
from torchkrl.policies.agent import Agent

# The self-test's steps, and its tolerance as a share of each action's range. The chip's tracker
# samples its cost and stops its search sooner, so there it is looser.
TESTS, TOLERANCE, TRACKING_TOLERANCE = 6, 0.01, 0.05

HEADER = """\
/* A controller made by torchkrl, in C99 with no heap and no variables outside its state.
 *
 * Call {name}_reset before each trial, and {name}_step once for
 * {pace}.
 *
{entries}
 *
 * {name}_step returns one of the statuses below, and always writes an action within its limits.
 * `setpoint` may be NULL. {name}_applied says what the actuator really did since the last step or,
 * before the first, which action is in force. {name}_selftest returns 0 if this build is sound.
 */
#ifndef TORCHKRL_{name}_H
#define TORCHKRL_{name}_H

#define {name}_OBSERVATIONS {observations}
#define {name}_SETPOINTS {setpoints}
#define {name}_ACTIONS {actions}
{sample_time}
enum {{
    {name}_SOUND,
    {name}_BRIDGED,      /* A reading was NaN or infinite, and a prediction took its place. */
    {name}_NO_READING,   /* That cannot go on, so the action is the safe one. */
    {name}_OUTSIDE_DATA, /* A reading is far from the data, and counts as the nearest known. */
    {name}_UNREACHABLE,  /* It heads for the nearest point to the setpoint that it can reach. */
    {name}_BAD_SETPOINT  /* The setpoint was NaN or infinite, so the last one holds. */
}};

typedef struct {{
{fields}
    long bridged;
    unsigned char stage, told, aimed;
}} {name}_state;

#ifdef __cplusplus
extern "C" {{
#endif

void {name}_reset({name}_state *state);
int {name}_step({name}_state *state, const float *observation, const float *setpoint,
    float *action);
void {name}_applied({name}_state *state, const float *action);
int {name}_selftest(void);

#ifdef __cplusplus
}}
#endif
#endif
"""


def _self_test(program: Program, small: Small, task: Task) -> None:
    """Steps of the same controller in Python, and one reading that is lost."""
    policy, rows = Policy(small.controller, task, torch.device("cpu")), []
    (observations, action), setpoint = small.test, None
    observations = observations[:TESTS].float().double()
    if task.tracking:
        setpoint = observations[0, task.tracking.outputs].numpy()
        program.floats(test_setpoint=setpoint)
    lost = torch.full_like(observations[:1], math.nan)
    for seen in torch.cat([lost, observations]):
        chosen = np.ravel(
            policy.step(
                seen.numpy().reshape(task.observations.array_shape),
                setpoint,
                applied=action.numpy(),
            )
        )
        far = (seen != seen.clamp(*small.known)).any() and policy.status != PolicyStatus.NO_READING
        rows.append([*seen, *action, *chosen, PolicyStatus.OUTSIDE_DATA if far else policy.status])
    program.define(
        TESTS=len(rows), TEST_TOLERANCE=TRACKING_TOLERANCE if task.tracking else TOLERANCE
    )
    if task.tracking and task.actions.choices:  # When a switch flips depends on rounding.
        program.define(TEST_TOLERANCE=1.0)
    program.floats(tests=rows)


def assemble(small: Small, task: Task) -> Program:
    program, actions = Program(), task.actions
    program.define(OBSERVED=task.observations.size, ACTIONS=actions.size, ANGLES=False)
    program.define(BRIDGE=min(task.bridge_steps, 2**30), SAFE_ACTION=task.safe_action is not None)
    program.floats(action_low=actions.low, action_high=actions.high, idle=actions.idle("cpu"))
    program.floats(
        known_low=small.known[0], known_high=small.known[1], safe_action=task.safe_action or ()
    )
    first = task.tracking.setpoint if task.tracking else None
    program.define(FIRST_SETPOINT=first is not None)
    program.floats(first_setpoint=first or ())
    program.state["action"] = actions.size
    agent: Any = getattr(small.controller, "agents", [None])[0]
    if isinstance(agent, TrackingLoop):
        parts.add_filter(program, agent.filter, Observer(task.observations, []))
        parts.add_tracker(program, agent)
    elif isinstance(agent, Agent) and agent.filter is not None:
        parts.add_filter(program, agent.filter, agent.observer)
        parts.add_expansion(program, agent.planner.policy_of_states)  # type: ignore[attr-defined]
        program.parts.append("filtered")
    else:
        parts.add_expansion(program, small.controller)
        parts.add_plain(program, small.steps)
    program.parts.append("shell")
    program.scratch += 2 * task.observations.size + actions.size
    _self_test(program, small, task)
    return program


def header(name: str, program: Program, small: Small, task: Task, sample_time: float | None) -> str:
    seen, actions = task.observations, task.actions
    outputs = task.tracking.outputs if task.tracking else []
    entries = [
        f"observation[{i}]: {harmless(label)}, trained from {low:.6g} to {high:.6g}"
        for i, (label, low, high) in enumerate(zip(seen.names, *small.trained, strict=True))
    ]
    entries += [f"setpoint[{i}]: {harmless(seen.names[dim])}" for i, dim in enumerate(outputs)]
    entries += [
        f"action[{i}]: {harmless(label)}, from {low:.6g} to {high:.6g}"
        for i, (label, low, high) in enumerate(
            zip(actions.names, actions.low, actions.high, strict=True)
        )
    ]
    pace = "each step of the environment or the log that it learned from"
    if sample_time is not None:
        pace = f"each sample time of {sample_time:g}, in the unit of the log's time column"
    return HEADER.format(
        name=name,
        pace=pace,
        entries="\n".join(f" * {entry}" for entry in entries),
        observations=seen.size,
        setpoints=len(outputs),
        actions=actions.size,
        sample_time=""
        if sample_time is None
        else f"#define {name}_SAMPLE_TIME {float(sample_time)!r}f\n",
        fields="\n".join(f"    float {field}[{size}];" for field, size in program.state.items()),
    )
