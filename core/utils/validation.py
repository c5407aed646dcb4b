"""Validates and converts numeric arguments."""

from __future__ import annotations

import math
from collections.abc import Mapping
from numbers import Integral
from typing import Any

from .errors import InvalidArgumentError


def validate_nonnegative(value: Any, name: str) -> float:
    """Return the argument `name` as a finite, non-negative float."""
    try:
        result = math.nan if isinstance(value, str | bool) else float(value)
    except (TypeError, ValueError, OverflowError):
        result = math.nan
    if not 0 <= result < math.inf:
        raise InvalidArgumentError(name, f"{name} must be a finite number, 0 or more; got {value!r}.")
    return result


def validate_integer(value: object, name: str, minimum: int = 0) -> int:
    """`value` as an int of at minimum `minimum`. Errors call it `name`."""
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < minimum:
        raise InvalidArgumentError(name, f"{name} must be a whole number, {minimum} or more; got {value!r}.")
    return int(value)


def to_float(value: Any, name: str) -> float:
    """Return a number, or an array or tensor of one element, as a float. Errors refer to it as `name`."""
    try:
        if isinstance(value, str):
            raise TypeError
        return float(value.item() if hasattr(value, "item") else value)
    except (TypeError, ValueError, RuntimeError):
        raise TypeError(f"{name} must be a single number; got {value!r:.200}. Reduce it first.") from None


def to_float_metrics(metrics: Mapping[str, Any]) -> dict[str, float]:
    """Return metrics as plain floats."""
    if not isinstance(metrics, Mapping):
        raise TypeError(f'Metrics must map names to numbers, like {{"val_loss": 0.3}}; got {metrics!r:.200}.')
    return {str(name): to_float(value, f"The metric {name!r}") for name, value in metrics.items()}
