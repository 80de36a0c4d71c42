"""From format 1, which had no objective, and named each record by its class."""

import itertools
import math
from typing import Any

KINDS = {
    "Space": "space",
    "Actions": "actions",
    "GaussianReward": "gaussian_reward",
    "QuadraticReward": "quadratic_reward",
    "CosineReward": "cosine_reward",
    "GaussianProcess": "gp",
    "Hyperparameters": "hyperparameters",
    "Support": "support",
    "PaperStep": "paper_step",
    "GridStep": "grid_step",
    "ScatteredStep": "scattered_step",
    "GuideStep": "quadratic_step",
    "SafeStep": "safe_step",
    "ValueFunction": "value_function",
    "Quadratic": "quadratic",
    "Search": "action_search",
    "Fence": "half_spaces",
    "Pits": "terminal_vote",
    "LearnedReward": "learned_reward",
    "ModelErrors": "model_errors",
}
FIELDS = {"guide": "prior"}


def _record(old: Any) -> Any:
    if isinstance(old, list):
        return [_record(item) for item in old]
    if not (isinstance(old, dict) and "record" in old):
        return old
    fields: Any = {FIELDS.get(name, name): _record(item) for name, item in old.items()}
    name = fields.pop("record")
    if name == "Agent":
        return _agent(**fields)
    return {"kind": KINDS[name], **fields} if name in KINDS else fields


def _agent(outlook: Any, plan: Any, search: Any, gamma: float, home: Any) -> dict[str, Any]:
    """Format 1 kept the objective inside the model, and worked the states out from the readings."""
    world = outlook["world"]
    seen, actions, pairs = (world["coordinates"][k] for k in ("observations", "actions", "pairs"))
    singles = [dim for dim in range(len(seen["names"])) if dim not in itertools.chain(*pairs)]
    space = dict(home)
    for end, angle in (("low", -math.pi), ("high", math.pi)):
        dims = range(len(home["names"]))
        space[end] = [angle if dim in home["angles"] else seen[end][singles[dim]] for dim in dims]
    encoding = {"kind": "encoding", "space": space, "actions": actions}
    reward = world["reward"] | ({"encoding": encoding} if "gp" in world["reward"] else {})
    objective = {"kind": "objective", "space": space, "reward": reward}
    objective["terminal_sets"] = world["endings"]
    dynamics = {"kind": "gp_dynamics", "encoding": encoding, "gp": world["dynamics"]}
    mdp = {"kind": "mdp", "dynamics": dynamics, "objective": objective, "gamma": gamma}
    penalty = {"kind": "penalty", "known": outlook["known"], "slope": outlook["toll"]}
    penalty |= {"pessimism": outlook["distrust"], "worst": outlook["worst"]}
    shaped = mdp | {"objective": objective | {"smoothing": outlook["blur"]}, "penalty": penalty}
    planner = {"kind": "value_planner", "mdp": mdp, "shaped": shaped, "search": search}
    planner |= {"solution": plan | {"kind": "solution"}, "bounds": home, "trusted": None}
    observer = {"kind": "observer", "observations": seen, "pairs": pairs}
    return {"kind": "agent", "observer": observer, "planner": planner}


def from_format_1(state: dict[str, Any]) -> None:
    state["objective"] = {"component": "reward", "module": "torchkrl", "settings": {}}
    extra = state["learner_state"].get("_extra_state")
    if isinstance(extra, dict):
        extra |= {
            key: _record(extra[key]) for key in {"agents", "explorers", "errors"} & set(extra)
        }
