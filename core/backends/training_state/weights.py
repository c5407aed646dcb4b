"""Selects and merges entries of weights, which are a state dict or, without a model, a list."""

from __future__ import annotations

import copy
from collections.abc import Container, Mapping
from typing import Any

from ..interfaces.model import WeightKey


def get_entries(weights: Any) -> Mapping[WeightKey, Any]:
    """Return the weights by key. In a list, `None` marks an omitted entry."""
    if isinstance(weights, list):
        return {index: each for index, each in enumerate(weights) if each is not None}
    return weights if isinstance(weights, Mapping) else {}


def omit_entries(weights: Any, keys: Container[WeightKey]) -> Any:
    """Return `weights` without the entries at `keys`."""
    if not keys:
        return weights
    if isinstance(weights, list):
        return [None if index in keys else each for index, each in enumerate(weights)]
    result = copy.copy(weights)
    for key in [key for key in weights if key in keys]:
        del result[key]
    return result


def replace_entries(weights: Any, entries: Mapping[Any, Any]) -> Any:
    """Return `weights` with `entries` added or replaced."""
    if not entries:
        return weights
    if isinstance(weights, list):
        return [entries.get(index, each) for index, each in enumerate(weights)]
    result = copy.copy(weights)
    result.update(entries)
    return result


def complete_weights(weights: Any, defaults: Mapping[WeightKey, Any]) -> Any:
    """Return `weights` with each omitted entry taken from `defaults`."""
    present = get_entries(weights)
    return replace_entries(weights, {key: each for key, each in defaults.items() if key not in present})
