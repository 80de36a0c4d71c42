"""The C file: a table of features where the policy is one, and otherwise its traced operations."""

from torch import Tensor, nn

from torchkrl.export.c_text import harmless, number, table
from torchkrl.export.c_trace import traced
from torchkrl.kernels import Gaussians, KernelExpansion
from torchkrl.policies import Policy
from torchkrl.policies.sparse import GreedyQ, SparseActions

SIGNATURE = "void torchkrl_act(const double *observation, double *action)"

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
        for (i = 0; i < OUTPUTS; i++)
            if (owners[feature] < 0 || owners[feature] == i) output[i] += term;
    }}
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
    for (i = 0; i < OUTPUTS; i++)
        action[i] = fmin(fmax(low[i] + (high[i] - low[i]) * (output[i] + 1) / 2, low[i]), high[i]);
"""


def c_source(module: nn.Module, policy: Policy, example: Tensor) -> str:
    controller = policy.controller
    tabular = isinstance(controller, GreedyQ | SparseActions)
    if tabular and type(controller.expansion.kernel) is Gaussians:  # type: ignore[union-attr]
        data, body = _from_table(controller)  # type: ignore[arg-type]
        note = "It keeps no state."
    else:
        data, body = traced(module, example)
        note = "It works in static arrays, so call it from one thread at a time."
    ends = (("observation", policy.task.observations), ("action", policy.task.actions))
    names = [
        f" * {end}[{i}]: {harmless(name)}"
        for end, space in ends
        for i, name in enumerate(space.names)
    ]
    header = "\n".join([f"/* A controller made by torchkrl. {note}", " *", *names, " */"])
    return f"{header}\n#include <math.h>\n\n{data}\n\n{SIGNATURE};\n\n{SIGNATURE}\n{{\n{body}}}\n"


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
        arrays["options"], ending = (
            controller.options,
            BEST_OPTION.format(size=controller.options.shape[1]),
        )
    else:
        arrays, ending = arrays | {"low": controller.low, "high": controller.high}, WITHIN_LIMITS
    count, dims = centres.shape
    data = [f"enum {{ FEATURES = {count}, DIMS = {dims}, OUTPUTS = {expansion.outputs} }};"]
    data += [table(name, array.flatten().tolist()) for name, array in arrays.items()]
    for name in ("kinds", "owners"):
        whole = table(name, getattr(expansion, name)[0].tolist())
        data.append(whole.replace("double", "short").replace(".0", ""))
    return "\n".join(data), SUM.format(scaling=_scaling(expansion)) + ending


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
