"""The types of builders' arguments, and the validation of a call against them.

Each type carries the function that validates a value and converts it to its canonical form.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from inspect import Parameter, Signature
from itertools import islice
from numbers import Integral, Real
from types import NoneType
from typing import Annotated, Any, Literal, TypeAliasType, get_args, get_origin

from ..durations import DurationLike, has_ambiguous_separator, parse_duration
from ..utils.errors import format_suggestion
from ..utils.validation import validate_integer, validate_nonnegative
from .base import Schedule
from .errors import ScheduleConfigError, prefix_key_path

MAX_ITEMS = 10_000
MAX_DEPTH = 32
_MAX_NUMBER = 1e50  # no ratio of two arguments can then overflow

type Converter = Callable[[Any, str], Any]
"""Takes a value and its name in error messages, and returns the canonical value."""


def parse_number(value: Any) -> Any:
    """Convert a string that spells a number, since YAML 1.1 reads 3e-4 as a string."""
    if isinstance(value, str):
        for parse in (int, float):
            with suppress(ValueError):
                return parse(value)
    return value


def convert_float(value: Any, name: str) -> float:
    """Return `value` as a finite float, 0 or more."""
    result = validate_nonnegative(parse_number(value), name)
    if result > _MAX_NUMBER:
        raise ValueError(f"{name} must be at most {_MAX_NUMBER}; got {result}.")
    return result


def convert_integer(value: Any, name: str, minimum: int = 0) -> int:
    """Return `value` as an int of at least `minimum`."""
    if isinstance(value, str) and has_ambiguous_separator(value.strip()):
        raise ValueError(
            f"{name} is ambiguous: the dot in {value!r} may be a thousands separator. Remove it."
        )
    value = parse_number(value)
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    result = validate_integer(value, name, minimum)
    if result > 2**53:
        raise ValueError(f"{name} must be at most 2^53; got {value!r:.80}.")
    return result


def _convert_positive(value: Any, name: str) -> float:
    result = convert_float(value, name)
    if result < 1 / _MAX_NUMBER:
        raise ValueError(f"{name} must be more than 0 (at least {1 / _MAX_NUMBER:g}); got {value!r}.")
    return result


def _convert_fraction(value: Any, name: str) -> float:
    result = convert_float(value, name)
    if result > 1:
        raise ValueError(f"{name} must be from 0 to 1; got {value!r}.")
    return result


def _convert_bool(value: Any, name: str) -> bool:
    if not (isinstance(value, Hashable) and value in (True, False)):
        raise ValueError(f"{name} must be True or False; got {value!r:.80}.")
    return bool(value)


def _convert_function(value: Any, name: str) -> Any:
    if not callable(value):
        raise ValueError(f"{name} must be a function, which only code can give; got {value!r:.80}.")
    return value


def _convert_schedule(value: Any, name: str) -> Schedule:
    if not isinstance(value, Schedule):
        raise ValueError(
            f"{name} must be a schedule, from schedules.get or a preset; got {value!r:.80}. "
            "Wrap a function of the step in schedules.from_function."
        )
    return value


def _convert_rate_or_schedule(value: Any, name: str) -> float | Schedule:
    return _convert_positive(value, name) if isinstance(value, Real | str) else _convert_schedule(value, name)


type Positive = Annotated[float, _convert_positive]
type Fraction = Annotated[float, _convert_fraction]
type Count = Annotated[int, partial(convert_integer, minimum=1)]
type LastEpoch = Annotated[int, partial(convert_integer, minimum=-1)]
type Function = Annotated[Callable[[Any], Any], _convert_function]
type RateOrSchedule = Annotated[float | Schedule, _convert_rate_or_schedule]
type PerGroup[T] = T
"""One value, or a list with a value for each parameter group. The builder receives one value at a time."""

_CONVERTERS: dict[object, Converter] = {
    float: convert_float,
    int: convert_integer,
    bool: _convert_bool,
    Schedule: _convert_schedule,
    DurationLike: parse_duration,
}


def bind_arguments(
    name: str, signature: Signature, args: tuple[Any, ...], kwargs: Mapping[str, Any], *, typed: bool
) -> dict[str, Any]:
    """Validate a call of the builder `name`, and return its arguments that differ from their defaults.

    With `typed`, each value is converted by its annotation. Otherwise it is only copied.
    """
    parameters = signature.parameters
    variadic = next((p.name for p in parameters.values() if p.kind is p.VAR_POSITIONAL), None)
    keywords = next((p.name for p in parameters.values() if p.kind is p.VAR_KEYWORD), None)
    for key in kwargs:
        if key not in parameters and keywords is None:
            raise ScheduleConfigError(
                f"{name or 'The empty name'} has no argument {key!r:.80}."
                f"{format_suggestion(key, parameters)} It takes: {', '.join(parameters) or 'none'}.",
                key,
            )
    kwargs = dict(kwargs)
    if variadic is not None and variadic in kwargs and not args:
        with prefix_key_path(variadic):
            args = tuple(_read_list(kwargs.pop(variadic), f"{variadic} of {name}"))
    try:
        given = dict(signature.bind_partial(*args, **kwargs).arguments)
    except TypeError as error:
        raise ScheduleConfigError(f"{name}: {error}. It takes: {', '.join(parameters)}.") from None
    if keywords is not None:
        given.update(sorted(given.pop(keywords, {}).items()))
    for key, parameter in parameters.items():
        if key not in given and parameter.default is parameter.empty and key not in (variadic, keywords):
            raise ScheduleConfigError(_format_missing_argument(name, key))

    arguments = {}
    for key, value in given.items():
        parameter = parameters.get(key) or Parameter("extra", Parameter.KEYWORD_ONLY)
        label = f"{key} of {name}"
        default = parameter.default
        with prefix_key_path(key):
            if not typed:
                value = _copy_value(parse_number(value) if _is_numeric(parameter) else value, label)
            elif key == variadic:
                value = _convert_items(value, parameter.annotation, label)
            else:
                value = _convert(value, parameter.annotation, label)
                if default is not parameter.empty:
                    default = _convert(default, parameter.annotation, label)
        if type(value) is not type(default) or value != default:
            arguments[key] = value
    return arguments


def is_per_group(parameter: Parameter) -> bool:
    """Return whether `parameter` accepts a list with a value for each parameter group."""
    return get_origin(parameter.annotation) is PerGroup


def _format_missing_argument(name: str, key: str) -> str:
    if key == "interval":
        return (
            f'{name} needs interval="step" or interval="epoch": its source leaves the unit to the caller. '
            "Use the one after which you called scheduler.step()."
        )
    return f"{name} needs the argument {key}=."


def _convert(value: Any, annotation: Any, name: str) -> Any:
    if annotation in _CONVERTERS:
        return _CONVERTERS[annotation](value, name)
    if isinstance(annotation, TypeAliasType):
        return _convert(value, annotation.__value__, name)
    origin = get_origin(annotation)
    options = get_args(annotation)
    if origin is Annotated:
        return options[1](value, name)
    if origin is Literal:
        if not isinstance(value, str) or value not in options:
            expected = " or ".join(map(repr, options))
            raise ValueError(
                f"{name} must be {expected}; got {value!r:.80}.{format_suggestion(value, options)}"
            )
        return value
    if origin is Sequence:
        return _convert_items(value, options[0], name)
    if origin is PerGroup:
        if not isinstance(value, list | tuple):
            return _convert(value, options[0], name)
        if not value:
            raise ValueError(f"{name} is an empty list. Give one value, or one for each parameter group.")
        values = _convert_items(value, options[0], name)
        return values[0] if len(values) == 1 else values
    (required,) = (option for option in options if option is not NoneType)  # the form `X | None`
    return None if value is None else _convert(value, required, name)


def _convert_items(value: Any, annotation: Any, name: str) -> tuple[Any, ...]:
    converted = []
    for index, item in enumerate(_read_list(value, name)):
        with prefix_key_path(index):
            converted.append(_convert(item, annotation, f"Each of {name}"))
    return tuple(converted)


def _read_list(value: Any, name: str) -> list[Any]:
    if isinstance(value, str | bytes | Mapping) or not isinstance(value, Iterable):
        raise ValueError(f"{name} must be a list; got {value!r:.80}.")
    items = list(islice(value, MAX_ITEMS + 1))
    if len(items) > MAX_ITEMS:
        raise ValueError(f"{name} may have at most {MAX_ITEMS} entries. Use from_function for more.")
    return items


def _is_numeric(parameter: Parameter) -> bool:
    """Return whether a user's parameter takes a number. Its annotation may be an unevaluated string."""
    type_name = getattr(parameter.annotation, "__name__", str(parameter.annotation))
    return type_name.removesuffix(" | None") in ("int", "float") or type(parameter.default) in (int, float)


def _copy_value(root: Any, name: str) -> Any:
    """Return a deep copy of an argument of a user's builder, with lists as tuples."""
    value_count = 0

    def copy(value: Any, depth: int) -> Any:
        nonlocal value_count
        value_count += 1
        if depth > MAX_DEPTH or value_count > MAX_ITEMS:
            raise ValueError(f"{name} may hold at most {MAX_ITEMS} values, nested {MAX_DEPTH} deep.")
        if isinstance(value, list | tuple):
            return tuple(copy(item, depth + 1) for item in value)
        if isinstance(value, Mapping):
            return {key: copy(item, depth + 1) for key, item in value.items()}
        if isinstance(value, Real) and not isinstance(value, bool):
            return int(value) if isinstance(value, Integral) else float(value)
        return value

    return copy(root, 0)
