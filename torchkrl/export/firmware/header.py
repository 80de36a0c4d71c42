"""The firmware's header, which is also its manual."""

from typing import NamedTuple

from torchkrl.envs import Task
from torchkrl.export.c_text import harmless
from torchkrl.export.firmware.program import Program, literal
from torchkrl.export.small import Small
from torchkrl.policies.preview import Preview

HEADER = """\
/* A controller made by torchkrl, in C99 with no heap and no variables outside its state.
 * It comes from {run}.
 *
 * Call {name}_reset before each trial, and {name}_step once for
 * {pace}.
 *
{entries}
 *
 * {name}_step returns one of {name}_status, and always writes an action within its limits.
 * `setpoint` may be NULL. {name}_applied says what the actuator really did since the last step or,
 * before the first, which action is in force. {name}_selftest returns 0 if this build is sound.
 */
#ifndef TORCHKRL_{name}_H
#define TORCHKRL_{name}_H

{defines}

typedef enum {{
    {name}_SOUND,
    {name}_BRIDGED,      /* A reading was lost or impossible, and a prediction took its place. */
    {name}_NO_READING,   /* That cannot go on, so {fallback}. */
    {name}_OUTSIDE_DATA, /* A reading is far from the data, where the model is a guess. */
    {name}_UNREACHABLE,  /* It heads for the nearest point to the setpoint that it can reach. */
    {name}_BAD_SETPOINT, /* The setpoint was NaN or infinite, so the last one holds. */
    {name}_PAST_LIMIT,   /* A reading is beyond a declared limit. */
    {name}_PLANT_CHANGED, /* The plant no longer answers as it did in the data. */
    {name}_NO_RESPONSE   /* A reading does not answer, or an actuator does not follow.{trip} */
}} {name}_status;

{table}typedef struct {{
{fields}
    long bridged;
    unsigned char begun, action_known, aimed;
}} {name}_state;

#ifdef __cplusplus
extern "C" {{
#endif

void {name}_reset({name}_state *state);
int {name}_step({name}_state *state, const float *observation, const float *setpoint,
    float *action);
void {name}_applied({name}_state *state, const float *action);
int {name}_selftest(void);
{ahead}{watching}
#ifdef __cplusplus
}}
#endif
#endif
"""


WATCHING = """
/* What the controller now believes. The readings are the first of the observations. */
typedef struct {{
    float gain[{name}_ACTIONS]; /* The factor on each action's gain. */
    float load[{readings}]; /* What is added to each reading's change in a step. */
    int dead_time_steps; /* Added to the model's. */
    unsigned char answering[{readings}], following[{name}_ACTIONS]; /* 0 gives NO_RESPONSE. */
}} {name}_belief;

void {name}_health(const {name}_state *state, {name}_belief *belief);
void {name}_acknowledge({name}_state *state); /* Ends a trip. */
"""
TABLE = """\
typedef struct {{
    const float *rows;
    int count;
}} {name}_table;

"""
AHEAD = """
/* Looking ahead. Row 0 of a table is for the next step, row k for k steps later, and the last row
 * holds after that. Each step moves on by a row. The table stays yours: keep it in RAM, unchanged,
 * until you give another, or 0 rows, or call {name}_reset. Each function returns 0, or else
 * {name}_BAD_SETPOINT for a table with NaN or infinity in it, which is then not taken. */
"""
# By the table's name in the state: the function, and what a row holds.
TAKING = {
    "profile": (
        "profile({name}_state *state, const float *setpoints, int rows)",
        "A row has every setpoint. Pass NULL to {name}_step, since a setpoint there ends it.",
    ),
    "forecast": (
        "forecast({name}_state *state, const float *disturbances, int rows)",
        "A row has the last {width} of the observations, which are still measured at each step.",
    ),
    "band_low": (
        "band({name}_state *state, const float *low, const float *high, int rows)",
        "A row has the {width} with a band, in the setpoints' order. 1e30 is an open side.",
    ),
    "prices": (
        "prices({name}_state *state, const float *prices, int rows)",
        "A row has the cost of a unit of each action for one step.",
    ),
}
NO_FIT = "\n/* This build fits no gains and no dead time, so those stay at 1 and 0. */\n"
NO_WATCHER = "\n/* This build has no watcher, so it never gives PLANT_CHANGED or NO_RESPONSE. */\n"


class Provenance(NamedTuple):
    """The run that a controller comes from. `digest` is the SHA-256 of its checkpoint."""

    name: str
    learner: str
    replica: int
    digest: str
    sample_time: float | None
    time_unit: str


def _entries(small: Small, task: Task) -> list[str]:
    seen, actions, scales = task.observations, task.actions, task.scales("cpu")
    entries = []
    for dim, name in enumerate(seen.names):
        low, high = (float(end[dim] * scales[dim]) for end in small.trained)
        unit = (" in radians" if scales[dim] == 1 else " in degrees") * (dim in seen.angles)
        entry = f"observation[{dim}]: {harmless(name)}{unit}, trained from {low:.7g} to {high:.7g}"
        for side, ends in (("above", "low"), ("under", "high")) if task.limits else ():
            end = getattr(task.limits, ends)[dim] * float(scales[dim])
            entry += f", kept {side} {end:.7g}" * (abs(end) < float("inf"))
        entries.append(entry)
    outputs = task.tracking.outputs if task.tracking else []
    banded = Preview(task).banded if outputs else []
    entries += [
        f"setpoint[{i}]: {harmless(seen.names[dim])}" + ", unused: it has a band" * (i in banded)
        for i, dim in enumerate(outputs)
    ]
    ranges = zip(actions.names, actions.low, actions.high, strict=True)
    return entries + [
        f"action[{i}]: {harmless(name)}, from {low:.7g} to {high:.7g}"
        for i, (name, low, high) in enumerate(ranges)
    ]


def header(name: str, program: Program, small: Small, task: Task, source: Provenance) -> str:
    defines: dict[str, object] = {
        "OBSERVATIONS": task.observations.size,
        "SETPOINTS": len(task.tracking.outputs) if task.tracking else 0,
        "ACTIONS": task.actions.size,
    }
    widths = {"DISTURBANCES": "forecast", "BANDS": "band_low", "PRICES": "prices"}
    defines |= {key: program.pointers[x] for key, x in widths.items() if x in program.pointers}
    pace = "each step of the environment or the log that it learned from"
    if source.sample_time is not None:
        pace = f"each sample time of {source.sample_time:g} {harmless(source.time_unit)}"
        defines["SAMPLE_TIME"] = f"{float(source.sample_time)!r}f"
    fallback = "the last action holds: no safe action was declared"
    if task.safe_action is not None:
        fallback = f"the action is {name}_SAFE_ACTION"
        defines["SAFE_ACTION"] = "{" + ", ".join(map(literal, task.safe_action)) + "}"
    watching, trip = "", ""
    if task.tracking and program.constants["WATCHING"]:
        watching = WATCHING.format(name=name, readings=program.constants["READINGS"])
        trip = "\n        The controller goes on, since no trip was set."
        if task.tracking.trip:
            trip = f"\n        The action is {name}_SAFE_ACTION until {name}_acknowledge."
        if not program.constants["FITS"]:
            watching += NO_FIT
    elif task.tracking:
        watching = NO_WATCHER
    ahead = [AHEAD.format(name=name)] * bool(program.pointers)
    for table, (function, row) in TAKING.items():
        if width := program.pointers.get(table):
            ahead.append(f"\n/* {row} */\nint {name}_{function};\n".format(name=name, width=width))
    fields = [f"float {field}[{size}]" for field, size in program.state.items()]
    fields += [f"{name}_table {table}" for table in program.pointers]
    return HEADER.format(
        name=name,
        table=TABLE.format(name=name) * bool(program.pointers),
        ahead="".join(ahead),
        watching=watching,
        trip=trip,
        run=f"replica {source.replica} of the {harmless(source.learner)} run "
        f"{harmless(source.name)}, whose checkpoint has the SHA-256\n * {source.digest}",
        pace=pace,
        entries="\n".join(f" * {entry}" for entry in _entries(small, task)),
        defines="\n".join(f"#define {name}_{key} {value}" for key, value in defines.items()),
        fallback=fallback,
        fields="\n".join(f"    {field};" for field in fields),
    )
