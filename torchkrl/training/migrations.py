"""Older checkpoint formats, brought up to date as plain dicts."""

from typing import Any

# Format 1 named each record by its class.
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
    "Agent": "agent",
    "Outlook": "outlook",
    "World": "world",
    "Plan": "plan",
    "Coordinates": "observer",
}


def _record(old: Any) -> Any:
    if isinstance(old, list):
        return [_record(item) for item in old]
    if not (isinstance(old, dict) and "record" in old):
        return old
    fields = {name: _record(item) for name, item in old.items() if name != "record"}
    return {"kind": KINDS[old["record"]], **fields}


def _from_format_1(state: dict[str, Any]) -> None:
    extra = state["learner_state"].get("_extra_state")
    if isinstance(extra, dict):
        extra |= {
            key: _record(extra[key]) for key in {"agents", "explorers", "errors"} & set(extra)
        }


# Entry n - 1 changes a checkpoint of format n into one of format n + 1, in place.
MIGRATIONS = [_from_format_1]
