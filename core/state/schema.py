"""The format of a run's saved state."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any

FORMAT = 1
_NUMBER = (int, float, str)  # a number that is not finite is saved as its name
_OPTIONAL_INT = (int, type(None))
_SCHEMA: dict[str, Any] = {
    "id": str,
    "position": {
        "step": int,
        "epoch": int,
        "epoch_open": bool,
        "epoch_first_step": int,
        "step_open": bool,
        "batches": int,
        "data_done": bool,
        "validated": list,
        "metrics": dict,
        "trained": dict,
        "loss_total": _NUMBER,
        "loss_count": _NUMBER,
        "owed": (dict, type(None)),
    },
    "clocks": {"samples": _NUMBER, "tokens": _NUMBER, "seconds": _NUMBER, "marks": dict},
    "plan": {
        "steps": _OPTIONAL_INT,
        "epochs": _OPTIONAL_INT,
        "sizes": list,
        "stretches": list,
        "trial_epoch": _OPTIONAL_INT,
        "steps_disproved": bool,
    },
    "rates": {"declared": list, "peaks": list, "applied": list, "changes": list},
    "callbacks": dict,
    "settings": list,
}


def check(state: Any, source: str) -> None:
    """Raise `ValueError`, naming `source` and the fix, unless `state` is a readable run state."""
    if not isinstance(state, Mapping) or "epochend" not in state:
        raise ValueError(
            f"{source} holds no epochend state, so the run's position and cuts are unknown. Resume from "
            "what state_dict() or a Checkpoint saved, or load only the weights and start a new run."
        )
    version = state["epochend"]
    if type(version) is int and version > FORMAT:
        raise ValueError(
            f"{source} has the newer state format {version}; this epochend reads format {FORMAT}. "
            "Upgrade epochend."
        )
    invalid_key = _find_invalid_key(state, _SCHEMA) if version == FORMAT else "epochend"
    if invalid_key is None and not _has_valid_numbers(state):
        invalid_key = "a counter or rate"
    if invalid_key:
        raise ValueError(
            f"{source} is damaged: {invalid_key} is missing or invalid. Resume from an earlier checkpoint."
        )


def _find_invalid_key(value: Mapping[str, Any], schema: dict[str, Any]) -> str | None:
    for key, expected in schema.items():
        is_nested = isinstance(expected, dict)
        if key not in value or not isinstance(value[key], Mapping if is_nested else expected):
            return key
        if is_nested and (inner := _find_invalid_key(value[key], expected)):
            return f"{key}.{inner}"
    return None


def _has_valid_numbers(state: Mapping[str, Any]) -> bool:
    rates = state["rates"]
    position = state["position"]
    lists = [rates["declared"], rates["peaks"], rates["applied"]]
    counts = [position[name] for name in ("step", "epoch", "epoch_first_step", "batches")]
    return len({len(each) for each in lists}) == 1 and all(
        isinstance(value, int | float) and 0 <= value < math.inf
        for each in [*lists, counts]
        for value in each
    )
