"""Builds callbacks and rules from config entries."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping
from functools import reduce
from operator import or_
from typing import Any, get_origin

from ...core import Callback, Duration, schedules
from ...core.durations import parse_duration
from ...core.utils.errors import InvalidArgumentError, format_suggestion
from ...core.utils.introspection import get_keyword_parameters, get_signature
from ...core.utils.plain_data import to_plain_data
from .annotations import get_parameter_types, validate_value
from .errors import ConfigError, locate_errors
from .registry import Kind, find_class, get_names


def callback_from_config(entry: Mapping[str, Any]) -> Callback:
    """Return the callback of one entry, `{"type": name, ...}`, whose other keys are its arguments."""
    with locate_errors():
        callback: Callback = build_entry(to_plain_data(entry), "callback")
    return callback


def build_entry(entry: Any, kind: Kind) -> Any:
    """Return the callback or rule that `{"type": name, ...}` describes."""
    if not isinstance(entry, dict) or "type" not in entry:
        raise _create_missing_type_error(entry, kind)
    with locate_errors("type"):
        cls = find_class(entry["type"], kind)
    return build_instance(cls, entry["type"], {key: value for key, value in entry.items() if key != "type"})


def build_instance(cls: Any, title: str, values: Mapping[str, Any]) -> Any:
    """Return `cls(**values)`, with `values` validated and converted. Errors refer to the class as `title`."""
    parameters = get_keyword_parameters(cls)
    accepts_any_key = any(each.kind is each.VAR_KEYWORD for each in get_signature(cls).parameters.values())
    for key in values:
        if key not in parameters and not accepts_any_key:
            hint = f"{format_suggestion(key, parameters)} It takes: {', '.join(parameters) or 'none'}."
            raise ConfigError(f"{title} has no key {key!r:.80}.{hint}", (str(key),))
    for key, parameter in parameters.items():
        if parameter.default is parameter.empty and key not in values:
            raise ConfigError(f"{title} needs the key {key!r}.")
    arguments = dict(values)
    for key, value in values.items():
        if key in parameters and not (value is None and parameters[key].default is None):
            with locate_errors(key):
                arguments[key] = _convert_value(value, get_parameter_types(cls, parameters[key]), key)
    try:
        return cls(**arguments)
    except (ValueError, TypeError) as error:
        parameter_name = error.parameter if isinstance(error, InvalidArgumentError) else ""
        raise ConfigError(str(error), (parameter_name,) if parameter_name in values else ()) from None


def _create_missing_type_error(entry: Any, kind: Kind) -> ConfigError:
    example = entry if entry in get_names(kind) else get_names(kind)[0]
    rule = f"A {kind} is a mapping with a type, such as {{type: {example}}}"
    if not isinstance(entry, dict):
        return ConfigError(f"{rule}; got {entry!r:.80}.")
    message = f"{rule}; got the keys {list(entry)!r:.80}."
    if misspelled := next((str(key) for key in entry if format_suggestion(key, ["type"])), None):
        return ConfigError(f"{message} Did you mean 'type'?", (misspelled,))
    return ConfigError(message + " Give a whole plan to from_config." * ("callbacks" in entry))


def _convert_value(value: Any, types: list[Any], key: str) -> Any:
    origins = [get_origin(member) or member for member in types]
    if Any in types or not isinstance(value, dict | list | str | int | float | None):
        return value  # the constructor validates an object that code put in the config
    if value is None and type(None) in types:
        return None
    if Duration in types:
        return parse_duration(value, key)
    if Callable in origins and key == "rule":
        return build_entry(value, "rule")
    if schedules.Schedule in types and (isinstance(value, dict | str) or float not in types):
        return schedules.from_config(value)  # type: ignore[arg-type]
    if type(value) in types and not isinstance(value, dict | list):
        return value  # so that most configs never import pydantic
    data_types = [
        str if origin is os.PathLike else member
        for member, origin in zip(types, origins, strict=True)
        if origin not in (Callable, schedules.Schedule, type(None))
    ]
    if not data_types:
        raise ValueError(f"{key} must be a function, which only code can give; got {value!r:.80}.")
    return validate_value(value, reduce(or_, data_types), key)
