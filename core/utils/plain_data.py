"""Copies data from a file or a config, within limits on its size."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

MAX_VALUES = 100_000
MAX_DEPTH = 80


def to_plain_data(config: Any, max_values: int = MAX_VALUES) -> Any:
    """Return a copy made of dicts and lists. For an OmegaConf container this resolves interpolations."""
    value_count = 0

    def copy_value(value: Any, depth: int) -> Any:
        nonlocal value_count
        value_count += 1
        if value_count > max_values or depth > MAX_DEPTH:
            raise ValueError(
                f"There may be at most {max_values:,} values, nested {MAX_DEPTH} deep, and none may hold "
                "itself."
            )
        if isinstance(value, Mapping):
            return {key: copy_value(value[key], depth + 1) for key in value}
        if isinstance(value, Sequence) and not isinstance(value, str | bytes):
            return [copy_value(item, depth + 1) for item in value]
        return value

    return copy_value(config, 0)
