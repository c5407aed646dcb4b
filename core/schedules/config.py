"""Builds schedules by name, and converts them to and from plain data. A config never runs code."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from ..durations import Duration
from .argument_types import MAX_DEPTH, MAX_ITEMS
from .base import Schedule
from .builder import Builder, NamedSchedule
from .errors import KeyPath, ScheduleConfigError, prefix_key_path, rename_keys
from .registry import find_builder, is_registered

_MAX_VALUES = 2 * MAX_ITEMS
_FEDERATEDSCOPE_METADATA_KEYS = ("__help_info__", "__cfg_check_funcs__", "is_ready_for_run")
_FEDERATEDSCOPE_WARMUP_KEYS = ("warmup_ratio", "warmup_steps")
_MMENGINE_KEYS = ("by_epoch", "begin", "end", "convert_to_iter_based")
_TRANSFORMERS_OPTIONS_KEY = "scheduler_specific_kwargs"


def get(type: str, **kwargs: Any) -> Schedule:
    """Build a schedule by name, with its source's own arguments. `names()` lists the names."""
    return from_config({"type": type, **kwargs})


def from_config(config: Mapping[str, Any] | str | Schedule) -> Schedule:
    """Build a schedule from `{"type": name, ...}`, or from a name. Nested schedules have the same form.

    Raises:
        ValueError: The config is invalid. The attribute `key_path` locates the value within `config`.
    """
    if isinstance(config, Schedule):
        return config
    with prefix_key_path():
        if isinstance(config, str):
            return find_builder(config).build((), {})
        return _ConfigReader().read_schedule(config, 1, None)


class _ConfigReader:
    """Reads one config. Its limits also stop cycles and the exponential expansion of YAML aliases."""

    def __init__(self) -> None:
        self._value_count = 0

    def read_schedule(self, config: object, depth: int, interval: object) -> Schedule:
        if not isinstance(config, Mapping) or "type" not in config:
            raise ScheduleConfigError(_format_missing_type(config))
        with prefix_key_path("type"):
            builder = find_builder(config["type"])
        arguments = {str(key): config[key] for key in config if key != "type"}
        _reject_mmengine_keys(builder, arguments)
        arguments = _drop_federatedscope_keys(builder, arguments)
        if interval is not None and builder.is_builtin and "interval" in builder.signature.parameters:
            arguments.setdefault("interval", interval)
        paths: dict[str | int, KeyPath] = {}
        if builder.source == "transformers" and _TRANSFORMERS_OPTIONS_KEY in arguments:
            options = arguments.pop(_TRANSFORMERS_OPTIONS_KEY) or {}
            if not isinstance(options, Mapping):
                message = f"{_TRANSFORMERS_OPTIONS_KEY} must be a mapping; got {options!r:.80}."
                raise ScheduleConfigError(message, _TRANSFORMERS_OPTIONS_KEY)
            arguments.update(options)
            paths = {key: (_TRANSFORMERS_OPTIONS_KEY, key) for key in options}
        with rename_keys(paths):
            values = self._read_children(arguments, builder, depth, arguments.get("interval"))
            return builder.build((), values)

    def _read_children(
        self, children: Mapping[Any, Any], builder: Builder, depth: int, interval: object
    ) -> dict[Any, Any]:
        values = {}
        for key in children:
            with prefix_key_path(key):
                values[key] = self._read_value(children[key], builder, depth, interval)
        return values

    def _read_value(self, value: Any, builder: Builder, depth: int, interval: object) -> Any:
        self._value_count += 1
        if depth > 2 * MAX_DEPTH or self._value_count > _MAX_VALUES:
            raise ScheduleConfigError(
                f"A schedule's config may hold at most {_MAX_VALUES} values, with schedules nested "
                f"{MAX_DEPTH} deep. Put the phases in one sequence, or use repeat."
            )
        if isinstance(value, Mapping):
            if builder.is_builtin or is_registered(value.get("type")):
                return self.read_schedule(value, depth + 1, interval)
            return self._read_children(value, builder, depth + 1, None)
        if isinstance(value, Sequence) and not isinstance(value, str | bytes):
            items = dict(zip(range(_MAX_VALUES + 1), value, strict=False))
            return list(self._read_children(items, builder, depth + 1, interval).values())
        return value


def _format_missing_type(config: object) -> str:
    message = 'A schedule\'s config is a mapping such as {"type": "cosine"}; got '
    if not isinstance(config, Mapping):
        return f"{message}{type(config).__name__}."
    is_recipe = "name" in config or "lr_scheduler_type" in config
    hint = " For a block from another project's config, use schedules.convert." if is_recipe else ""
    return f"{message}the keys {list(config)!r:.80}.{hint}"


def _reject_mmengine_keys(builder: Builder, arguments: Mapping[str, Any]) -> None:
    """mmengine reuses the class names of torch, with other arguments and other values."""
    if builder.source == "torch":
        for key in (key for key in _MMENGINE_KEYS if key in arguments):
            raise ScheduleConfigError(
                f"{builder.name} is torch's scheduler, which has no argument {key!r}. For a block from an "
                'mmengine config, use schedules.convert("mmengine", block).',
                key,
            )


def _drop_federatedscope_keys(builder: Builder, arguments: dict[str, Any]) -> dict[str, Any]:
    """Remove the keys that FederatedScope passes with every name, where they do not apply to `builder`."""
    parameters = builder.signature.parameters
    unused = set(_FEDERATEDSCOPE_METADATA_KEYS)
    is_federatedscope = bool(
        arguments.keys() & {*_FEDERATEDSCOPE_METADATA_KEYS, *_FEDERATEDSCOPE_WARMUP_KEYS}
    )
    if is_federatedscope and not any(p.kind is p.VAR_KEYWORD for p in parameters.values()):
        unused |= {*_FEDERATEDSCOPE_WARMUP_KEYS, "total_steps"} - parameters.keys()
    if builder.is_exported or "." in builder.name:  # these have their own arguments for warm-up and length
        unused = {key for key in unused if key in _FEDERATEDSCOPE_METADATA_KEYS or arguments.get(key) == 0}
    for key in _FEDERATEDSCOPE_WARMUP_KEYS:
        if key in unused and arguments.get(key):
            raise ScheduleConfigError(
                f"{builder.name or 'The empty name'} has no warm-up; got {key}={arguments[key]!r:.80}, which "
                'FederatedScope would ignore. Set it to 0, or multiply by schedules.constant(warmup="5%").',
                key,
            )
    ignores_interval = (is_federatedscope or not builder.is_builtin) and "interval" not in parameters
    if ignores_interval and arguments.get("interval") == "step":
        unused.add("interval")
    return {key: value for key, value in arguments.items() if key not in unused}


def to_config(schedule: Schedule) -> dict[str, Any]:
    """Return the call that created `schedule`, as plain data."""
    if not isinstance(schedule, NamedSchedule):
        raise ValueError(
            f"{type(schedule).__name__} has no name to put in a config. Register it with "
            "@schedules.register, and build it with schedules.get."
        )
    return {"type": schedule.builder.name, **_to_plain_data(schedule.arguments, schedule)}


def _to_plain_data(value: Any, owner: Schedule) -> Any:
    if isinstance(value, Schedule):
        return value.to_config()
    if isinstance(value, Duration):
        return str(value)
    if isinstance(value, Mapping):
        return {key: _to_plain_data(item, owner) for key, item in value.items()}
    if isinstance(value, tuple):
        return [_to_plain_data(item, owner) for item in value]
    if value is None or isinstance(value, str | int | float):
        return value
    raise ValueError(
        f"{owner!r} holds a {type(value).__name__}, and a config holds only plain data. Name it with "
        "@schedules.register, and build it from its name."
    )
