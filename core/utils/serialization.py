"""Converts state to plain data, and loads it into objects."""

from __future__ import annotations

import math
from collections import deque
from collections.abc import Mapping
from typing import Any

_MAX_DEPTH = 32


def encode_float(value: float) -> float | str:
    """Return a value that strict JSON accepts. `float()` reads it back."""
    return value if math.isfinite(value) else repr(value)


def to_serializable(value: Any, owner: str, depth: int = 0) -> Any:
    """Return a copy of `value` that `json` and a weights-only load accept. Errors name `owner`."""
    if value is None or type(value) in (bool, int, float, str):
        return value
    if depth > _MAX_DEPTH:
        raise ValueError(f"The state of {owner} is nested more than {_MAX_DEPTH} deep. Flatten it.")
    if isinstance(value, Mapping) and all(type(key) in (str, int) for key in value):
        return {key: to_serializable(item, owner, depth + 1) for key, item in value.items()}
    if isinstance(value, list | tuple | deque):
        return [to_serializable(item, owner, depth + 1) for item in value]
    if hasattr(value, "item") and not tuple(getattr(value, "shape", (0,))):
        return to_serializable(value.item(), owner, depth + 1)
    raise TypeError(
        f"The state of {owner} must be plain data (numbers, text, lists and dicts with text keys), or its "
        f"checkpoint would not load; it holds a {type(value).__name__}. Convert that in state_dict()."
    )


def load_object_state(target: Any, state: Any) -> None:
    """Load an object's state, with torch's or paddle's method."""
    (getattr(target, "load_state_dict", None) or target.set_state_dict)(state)


def is_stateful(target: Any) -> bool:
    """Return whether an object can be saved and loaded."""
    loads = hasattr(target, "load_state_dict") or hasattr(target, "set_state_dict")
    return loads and hasattr(target, "state_dict")


def encode_floats(values: Mapping[str, float]) -> dict[str, float | str]:
    """Apply `encode_float` to each value."""
    return {name: encode_float(value) for name, value in values.items()}


def decode_floats(values: Mapping[str, float | str]) -> dict[str, float]:
    """Read what `encode_floats` returned."""
    return {name: float(value) for name, value in values.items()}
