"""Validates a config's values against the annotations of a constructor, with pydantic."""

from __future__ import annotations

import inspect
import sys
from collections.abc import Iterator
from contextlib import suppress
from functools import cache
from types import SimpleNamespace, UnionType
from typing import Any, Literal, TypeAliasType, Union, get_args, get_origin, get_type_hints

from ...core.utils.errors import format_suggestion
from .errors import ConfigError, KeyPath


def get_parameter_types(cls: Any, parameter: inspect.Parameter) -> list[Any]:
    """Return the members of the parameter's annotation, or else the type of its default."""
    if parameter.annotation is parameter.empty:
        default_type = type(parameter.default)
        return _flatten_union({bool: bool, float: float, int: int | float}.get(default_type, Any))
    owner = next(base for base in cls.__mro__ if "__init__" in vars(base))
    # One annotation at a time, since others may name types that only a type checker imports.
    holder = SimpleNamespace(__annotations__={"value": parameter.annotation})
    with suppress(NameError, TypeError, KeyError, AttributeError):
        hints = get_type_hints(holder, vars(sys.modules[owner.__module__]), include_extras=True)
        return _flatten_union(hints["value"])
    return [Any]


def validate_value(value: Any, annotation: Any, key: str) -> Any:
    """Return `value` converted to `annotation`, or raise a `ConfigError` that refers to it as `key`."""
    from pydantic import ValidationError

    if not _accepts_booleans(annotation):
        for key_path, item in _walk_values(value):
            if isinstance(item, bool):
                raise ConfigError(f"{key} takes no true or false (yes, no, on, off); got {item}.", key_path)
    if annotation is int and isinstance(value, str) and "e" in value.lower():
        with suppress(ValueError):
            value = float(value)  # PyYAML reads 1e5 as text
    try:
        return _create_adapter(annotation).validate_python(value)
    except ValidationError as error:
        failures = [(_to_key_path(value, details["loc"]), details) for details in error.errors()]
    key_path, details = max(failures, key=lambda failure: len(failure[0]))
    invalid = details["input"]
    rule = details["msg"].partition(", unable")[0].replace("Input should", f"{key} must")
    hint = (
        format_suggestion(invalid, map(str, get_args(annotation)))
        if get_origin(annotation) is Literal
        else ""
    )
    if details["type"] == "string_type" and isinstance(invalid, int | float):
        hint = " Put it in quotes."
    raise ConfigError(f"{rule}; got {invalid!r:.80}.{hint}", key_path)


def _flatten_union(annotation: Any) -> list[Any]:
    if isinstance(annotation, TypeAliasType):
        return _flatten_union(annotation.__value__)
    if get_origin(annotation) in (Union, UnionType):
        return [member for argument in get_args(annotation) for member in _flatten_union(argument)]
    return [annotation]


def _accepts_booleans(annotation: Any) -> bool:
    return annotation is bool or annotation is Any or any(map(_accepts_booleans, get_args(annotation)))


@cache
def _create_adapter(annotation: Any) -> Any:
    from pydantic import ConfigDict, PydanticUserError, TypeAdapter

    try:
        return TypeAdapter(annotation, config=ConfigDict(arbitrary_types_allowed=True))
    except PydanticUserError:  # a dataclass or a model has its own config
        return TypeAdapter(annotation)


def _to_key_path(value: Any, location: tuple[str | int, ...]) -> KeyPath:
    """Return the parts of pydantic's `location` that index `value`. The others name a union's members."""
    key_path = []
    for key in location:
        if isinstance(value, dict) and key in value:
            key_path.append(key)
            value = value[key]
        elif isinstance(value, list) and isinstance(key, int):
            key_path.append(key)
            value = value[key] if key < len(value) else None
    return tuple(key_path)


def _walk_values(value: Any, key_path: KeyPath = ()) -> Iterator[tuple[KeyPath, Any]]:
    """Yield `value` and everything in it, each with its key path."""
    yield key_path, value
    if isinstance(value, list | dict):
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            yield from _walk_values(item, (*key_path, key))
