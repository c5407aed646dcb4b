"""Converts callbacks to config entries."""

from __future__ import annotations

import os
from collections.abc import Iterable, Mapping
from enum import Enum
from typing import Any, overload

from ...core import Callback, Duration
from ...core.schedules import Schedule
from ...core.utils.introspection import get_keyword_parameters
from ...core.utils.serialization import encode_float
from ..scheduling.param_scheduler import ParamScheduler
from .registry import get_registered_name


@overload
def to_config(callbacks: Callback) -> dict[str, Any]: ...
@overload
def to_config(callbacks: Iterable[Callback]) -> list[dict[str, Any]]: ...
def to_config(callbacks: Callback | Iterable[Callback]) -> Any:
    """Return the entries that rebuild these callbacks, as plain data, without arguments at their default."""
    return (
        _to_entry(callbacks) if isinstance(callbacks, Callback) else [_to_entry(each) for each in callbacks]
    )


def _to_entry(instance: Any) -> dict[str, Any]:
    if (name := get_registered_name(type(instance))) is None:
        raise ValueError(
            f"{getattr(instance, '__name__', type(instance).__name__)} has no name to put in a config, which "
            "holds only plain data. Make it a class, and name that with @config.register."
        )
    settings = instance.settings() if isinstance(instance, Callback) else {}
    if isinstance(instance, ParamScheduler):
        settings["name"] = instance.target
    entry = {"type": name}
    for key, parameter in get_keyword_parameters(type(instance)).items():
        if key not in settings and not hasattr(instance, key):
            raise ValueError(
                f"{name} must keep its argument {key} as self.{key}, or it cannot become config."
            )
        value = settings[key] if key in settings else getattr(instance, key)
        if value is not parameter.default and value != parameter.default:
            entry[key] = _to_plain_value(value)
    return entry


def _to_plain_value(value: Any) -> Any:
    if isinstance(value, Schedule):
        return value.to_config()
    if isinstance(value, Enum):
        return value.name if isinstance(value, int) else value.value
    if isinstance(value, Duration | os.PathLike):
        return str(value)
    if isinstance(value, Mapping):
        return {key: _to_plain_value(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_to_plain_value(item) for item in value]
    if isinstance(value, float):
        return encode_float(value)
    return value if value is None or isinstance(value, str | int) else _to_entry(value)
