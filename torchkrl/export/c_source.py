"""The C file: a table of features where the policy is one, and otherwise its traced operations."""

import logging
import math
import re

from torch import Tensor, nn

from torchkrl.export.c_text import harmless, number, table
from torchkrl.export.c_trace import traced
from torchkrl.kernels import Gaussians, KernelExpansion
from torchkrl.policies import Policy
from torchkrl.policies.sparse import Bounds, Confined, GreedyQ, SparseActions

logger = logging.getLogger(__name__)

SIGNATURE = "void torchkrl_act(const double *observation, double *action)"
# Bytes of tables and working arrays. Common microcontrollers have no more flash than this.
LARGE = 256_000

PREAMBLE = """\
#include <float.h>
#include <math.h>

#if defined(__FINITE_MATH_ONLY__) && __FINITE_MATH_ONLY__
#error "-ffast-math removes the check for NaN. Add -fno-finite-math-only after it."
#endif

/* AVR would copy plain constants to RAM. */
#if defined(__FLASH) && !defined(__STRICT_ANSI__)
#define TORCHKRL_FLASH __flash
#else
#define TORCHKRL_FLASH
#endif
"""
NEEDS_FLOAT64 = """\
#if DBL_MANT_DIG < 53
#error "This policy needs a 64-bit double. Export it with --max-features, which does not."
#endif
"""
REFUSE_NAN = """\
    for (int seen = 0; seen < {observations}; seen++)
        if (!isfinite(observation[seen])) {{
            for (int i = 0; i < {actions}; i++) action[i] = NAN;
            return;
        }}
"""
IN_RADIANS = """\
    double radians[{size}];
    for (int i = 0; i < {size}; i++) radians[i] = observation[i] / units[i];
    observation = radians;
"""
CONFINE = """\
    double inside[{size}];
    for (int i = 0; i < {size}; i++) inside[i] = observation[i] - middle[i];
{wraps}    for (int i = 0; i < {size}; i++)
        inside[i] = middle[i] + fmin(fmax(inside[i], -radius[i]), radius[i]);
    observation = inside;
"""
SUM = """\
    double x[DIMS], output[OUTPUTS] = {{0}};
    int feature, i;
{scaling}
    for (feature = 0; feature < FEATURES; feature++) {{
        double distance = 0, term;
        for (i = 0; i < DIMS; i++) {{
            double offset = x[i] - centres[feature * DIMS + i];
            distance += precisions[kinds[feature] * DIMS + i] * offset * offset;
        }}
        term = weights[feature] * exp(-0.5 * distance);
{adding}    }}
"""
TO_THE_OUTPUT = "        output[0] += term;\n"
TO_THE_OWNERS = """\
        for (i = 0; i < OUTPUTS; i++)
            if (owners[feature] < 0 || owners[feature] == i) output[i] += term;
"""
BEST_OPTION = """\
    {{
        int best = 0;
        for (i = 1; i < OUTPUTS; i++)
            if (output[i] > output[best]) best = i;
        for (i = 0; i < {size}; i++) action[i] = options[best * {size} + i];
    }}
"""
WITHIN_LIMITS = """\
    for (i = 0; i < OUTPUTS; i++) {
        double wanted = low[i] + (high[i] - low[i]) * (output[i] + 1) / 2;
        action[i] = wanted < low[i] ? low[i] : wanted > high[i] ? high[i] : wanted;
    }
"""


def c_source(module: nn.Module, policy: Policy, example: Tensor) -> str:
    outer, task = policy.controller, policy.task
    controller = outer.controller if isinstance(outer, Confined) else outer
    tabular = isinstance(controller, GreedyQ | SparseActions)
    if tabular and type(controller.expansion.kernel) is Gaussians:  # type: ignore[union-attr]
        data, body = _from_table(controller)  # type: ignore[arg-type]
        if isinstance(outer, Confined):
            bounds, confine = _confinement(outer.bounds)
            data, body = f"{data}\n{bounds}", confine + body
        if task.degrees:
            data += "\n" + table("units", task.scales("cpu").tolist())
            body = IN_RADIANS.format(size=task.observations.size) + body
        sizes = {"observations": example.shape[1], "actions": task.actions.size}
        body, note = REFUSE_NAN.format(**sizes) + body, "It keeps no state."
    else:
        data, body = traced(module, example)
        data = f"{NEEDS_FLOAT64}\n{data}"
        note = "It works in static arrays, so call it from one thread at a time."
    ends = (("observation", task.observations), ("action", task.actions))
    names = [
        f" * {end}[{i}]: {harmless(name)}" + ", in degrees" * (task.degrees and i in space.angles)
        for end, space in ends
        for i, name in enumerate(space.names)
    ]
    failure = " * Every action is NaN if an observation is NaN or infinite. Check before using it."
    header = "\n".join([f"/* A controller made by torchkrl. {note}", failure, " *", *names, " */"])
    source = f"{header}\n{PREAMBLE}\n{data}\n\n{SIGNATURE};\n\n{SIGNATURE}\n{{\n{body}}}\n"
    _warn_if_large(source)
    return source


def _warn_if_large(source: str) -> None:
    tables, working = (
        8 * sum(map(int, re.findall(rf"^static {kind}double \w+\[(\d+)\]", source, re.MULTILINE)))
        for kind in ("const TORCHKRL_FLASH ", "")
    )
    if tables + working > LARGE:
        logger.warning(
            f"Warning: this C file is {len(source) / 1e6:.1f} MB, with {tables // 1000:,} kB of "
            f"tables and {working // 1000:,} kB of working memory, which is too much for most "
            "microcontrollers. Shrink it with --max-features 200, which takes about 10 kB."
        )


def _confinement(bounds: Bounds) -> tuple[str, str]:
    data = [table("middle", bounds.middle.tolist()), table("radius", bounds.radius.tolist())]
    wraps = "".join(
        f"    inside[{dim}] -= {math.tau} * round(inside[{dim}] / {math.tau});\n"
        for dim in bounds.angles
    )
    return "\n".join(data), CONFINE.format(size=len(bounds.middle), wraps=wraps)


def _from_table(controller: GreedyQ | SparseActions) -> tuple[str, str]:
    expansion = controller.expansion
    assert isinstance(expansion.kernel, Gaussians)
    centres = expansion.scaling(expansion.centres)[0]
    arrays = {
        "centres": centres,
        "weights": expansion.weights,
        "precisions": expansion.kernel.precisions(expansion.scaling),
    }
    if isinstance(controller, GreedyQ):
        arrays["options"] = controller.options
        ending = BEST_OPTION.format(size=controller.options.shape[1])
    else:
        arrays, ending = arrays | {"low": controller.low, "high": controller.high}, WITHIN_LIMITS
    count, dims = centres.shape
    data = [f"enum {{ FEATURES = {count}, DIMS = {dims}, OUTPUTS = {expansion.outputs} }};"]
    data += [table(name, array.flatten().tolist()) for name, array in arrays.items()]
    several = expansion.outputs > 1
    for name in ("kinds", "owners") if several else ("kinds",):
        values = getattr(expansion, name)[0].tolist()
        integer = "signed char" if max(values) < 128 else "short"
        data.append(table(name, values).replace("double", integer).replace(".0", ""))
    adding = TO_THE_OWNERS if several else TO_THE_OUTPUT
    return "\n".join(data), SUM.format(scaling=_scaling(expansion), adding=adding) + ending


def _scaling(expansion: KernelExpansion) -> str:
    scaling = expansion.scaling
    count = len(scaling.angles)
    functions = [""] * (len(scaling.sources) - 2 * count) + ["cos"] * count + ["sin"] * count
    terms = zip(
        functions, scaling.sources, scaling.shift.flatten(), scaling.divisor.flatten(), strict=True
    )
    return "\n".join(
        f"    x[{i}] = ({function}(observation[{dim}]) - {number(shift)}) / {number(divisor)};"
        for i, (function, dim, shift, divisor) in enumerate(terms)
    )
