"""Converts the scheduler blocks and the whole configs of other projects. Both are read as plain data."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NoReturn

from ...utils.errors import format_suggestion
from ..argument_types import convert_float, convert_integer, parse_number
from ..base import Schedule
from ..builder import Builder, load_builders
from ..errors import KeyPath, ScheduleConfigError, prefix_key_path, rename_keys
from ..registry import RECIPE_SOURCES as SOURCES

__all__ = ["SOURCES", "Recipe", "convert", "read_recipe"]

_MMENGINE_LIST = "param_scheduler"
_TRANSFORMERS_KEYS = (
    "lr_scheduler_type",
    "lr_scheduler_kwargs",
    "learning_rate",
    "warmup_ratio",
    "warmup_steps",
)
_TRANSFORMERS_LENGTH_KEYS = ("max_steps", "num_train_epochs")
_TRANSFORMERS_OTHER_PREFIXES = (
    "output_dir",
    "per_device_",
    "gradient_",
    "model_",
    "logging_",
    "save_",
    "eval_",
    "weight_decay",
    "optim",
    "seed",
)
"""A key with one of these prefixes shows that a mapping holds all training arguments."""
_TRANSFORMERS_DEFAULT_LR = 5e-5
_TRANSFORMERS_DEFAULT_EPOCHS = 3


@dataclass(frozen=True)
class Recipe:
    """The schedule of a whole config, and the facts about its run that the config states.

    Attributes:
        key_path: The location of the scheduler block in the config.
        lr: The optimizer's rate, unless the schedule specifies its own.
    """

    schedule: Schedule
    key_path: KeyPath
    lr: float | None = None
    epochs: int | None = None
    steps: int | None = None
    steps_per_epoch: int | None = None


def convert(source: str, block: Mapping[str, Any] | Sequence[Mapping[str, Any]]) -> Schedule:
    """Convert a scheduler block of another project's config to a schedule with that project's values.

    Args:
        source: "paddleocr", "paddleclas", "transformers" or "mmengine".
        block: `Optimizer.lr` of the first two, the training arguments of transformers, or mmengine's
            `param_scheduler`. The length of the run comes from the host, as it does in those projects.

    Raises:
        ValueError: The block has an unknown name, an argument that would be dropped, or a scheduler that
            follows a metric. The attribute `key_path` locates the value within `block`.
    """
    _check_source(source)
    if source == "mmengine":
        return _convert_mmengine(block)
    arguments = _read_mapping(block, f"A scheduler block of {source}")
    if source == "transformers":
        is_complete = any(key.startswith(_TRANSFORMERS_OTHER_PREFIXES) for key in arguments)
        return _convert_transformers(arguments, is_complete)
    name = arguments.pop("name", "Const" if source == "paddleocr" else "Constant")
    for key in ("epochs", "step_each_epoch"):  # both trainers overwrite these
        arguments.pop(key, None)
    if name == "ReduceOnPlateau" and source == "paddleclas":
        _reject_plateau(name, "name", arguments)
    return _find_builder(source, name, "name").build((), arguments)


def read_recipe(source: str, config: Mapping[str, Any]) -> Recipe:
    """Find and convert the scheduler block of a whole parsed config of `source`.

    Of several optimizers in a PaddleClas config, the first is read.

    Raises:
        ValueError: As for `convert`, with `key_path` relative to `config`.
    """
    _check_source(source)
    config = _read_mapping(config, f"A config of {source}")
    if source == "transformers":
        return _read_transformers(config)
    if source == "mmengine":
        return Recipe(
            _convert_at(source, config, (_MMENGINE_LIST,)),
            (_MMENGINE_LIST,),
            lr=_read_number(config, ("optim_wrapper", "optimizer", "lr"), convert_float),
            epochs=_read_number(config, ("train_cfg", "max_epochs"), convert_integer),
            steps=_read_number(config, ("train_cfg", "max_iters"), convert_integer),
        )
    key_path: KeyPath = ("Optimizer", "lr")
    first_optimizer = _look_up(config, ("Optimizer", 0))
    if isinstance(first_optimizer, Mapping) and first_optimizer:
        key_path = ("Optimizer", 0, next(iter(first_optimizer)), "lr")
    schedule = _convert_at(source, config, key_path)
    if source == "paddleocr":
        return Recipe(
            schedule, key_path, epochs=_read_number(config, ("Global", "epoch_num"), convert_integer)
        )
    batch_count = _read_number(config, ("Global", "iter_per_epoch"), convert_integer)
    accumulation = _read_number(config, ("Global", "update_freq"), convert_integer) or 1
    return Recipe(
        schedule,
        key_path,
        epochs=_read_number(config, ("Global", "epochs"), convert_integer),
        steps_per_epoch=(batch_count // accumulation or batch_count) if batch_count else None,
    )


def _check_source(source: object) -> None:
    if source not in SOURCES:
        raise ScheduleConfigError(
            f"source must be one of {', '.join(SOURCES)}; got {source!r:.80}."
            f"{format_suggestion(source, SOURCES)}"
        )


def _read_mapping(value: object, name: str) -> dict[str, Any]:
    if not isinstance(value, Mapping):
        raise ScheduleConfigError(f"{name} must be a mapping; got {value!r:.80}.")
    return {str(key): value[key] for key in value}


def _is_list(value: object) -> bool:
    return isinstance(value, Sequence) and not isinstance(value, str | bytes)


def _look_up(value: Any, key_path: KeyPath) -> Any:
    """Return the value at `key_path`, or `None` if there is none."""
    for key in key_path:
        if isinstance(value, Mapping):
            value = value.get(key)
        else:
            value = value[key] if _is_list(value) and isinstance(key, int) and key < len(value) else None
    return value


def _read_number[T](
    config: Mapping[str, Any], key_path: KeyPath, convert_value: Callable[[Any, str], T]
) -> T | None:
    value = _look_up(config, key_path)
    with prefix_key_path(*key_path):
        return None if value is None else convert_value(value, ".".join(map(str, key_path)))


def _convert_at(source: str, config: Mapping[str, Any], key_path: KeyPath) -> Schedule:
    block = _look_up(config, key_path)
    if block is None:
        hint = (
            " Base configs are not followed: give the merged config."
            if {"_base_", "_BASE_"} & set(config)
            else ""
        )
        raise ScheduleConfigError(
            f"A config of {source} has its scheduler at {'.'.join(map(str, key_path))}, and this one has "
            f"none.{hint}"
        )
    with prefix_key_path(*key_path):
        return convert(source, block)


def _find_builder(source: str, name: object, key: str) -> Builder:
    prefix = f"{source}."
    builders = {
        known.removeprefix(prefix): b for known, b in load_builders().items() if known.startswith(prefix)
    }
    builders.pop(_MMENGINE_LIST, None)
    if not isinstance(name, str) or name not in builders:
        raise ScheduleConfigError(
            f"{source} has no supported scheduler {name!r:.80}.{format_suggestion(name, builders, 0.0)} "
            f"The supported names: {', '.join(builders)}.",
            key,
        )
    return builders[name]


def _reject_plateau(name: str, key: str, arguments: Mapping[str, Any]) -> NoReturn:
    """Raise the error that gives the equivalent callback. `arguments` have the names of torch's scheduler."""
    mode = str(arguments.get("mode", "min")).lower()
    patience = parse_number(arguments.get("patience", 10))
    converted = {
        "factor": parse_number(arguments.get("factor", 0.1)),
        # The sources cut when the bad-value count exceeds `patience`, and the callback when it equals it.
        "patience": patience + 1 if isinstance(patience, int) else patience,
        "mode": mode,
        "threshold": parse_number(arguments.get("threshold", 1e-4)),
        "threshold_mode": arguments.get("threshold_mode", "rel"),
        "cooldown": parse_number(arguments.get("cooldown", 0)),
        "min_lr": parse_number(arguments.get("min_lr", 0)),
    }
    monitor = arguments.get("monitor", "val_accuracy" if mode == "max" else "val_loss")
    call = ", ".join(
        [f"{monitor!r:.80}", *(f"{option}={value!r:.80}" for option, value in converted.items())]
    )
    raise ScheduleConfigError(
        f"{name} follows a metric, not the step, so it is not a schedule. Use the callback "
        f"ReduceOnPlateau({call}), with your metric's name, alone or beside a schedule.",
        key,
    )


def _convert_mmengine(block: Any) -> Schedule:
    if not _is_list(block):
        return _convert_mmengine_entry(block)
    entries = []
    for index, entry in enumerate(block):
        with prefix_key_path(index):
            entries.append(_convert_mmengine_entry(entry))
    with rename_keys({"schedulers": ()}):
        return load_builders()[f"mmengine.{_MMENGINE_LIST}"].build((entries,), {})


def _convert_mmengine_entry(entry: object) -> Schedule:
    arguments = _read_mapping(entry, "A scheduler of mmengine")
    if "type" not in arguments:
        raise ScheduleConfigError(
            f"A scheduler of mmengine needs the key 'type'; got the keys {list(arguments)!r:.80}. If these "
            "name several optimizers, convert the list of each on its own."
        )
    name = str(arguments.pop("type")).removeprefix("mmengine.")
    for key in ("_scope_", "_delete_"):  # directives for mmengine's config loader
        arguments.pop(key, None)
    parameter = "momentum" if name.endswith("Momentum") else arguments.pop("param_name", "lr")
    if parameter != "lr":
        raise ScheduleConfigError(
            f"{name:.80} schedules {parameter!r:.80}, not the rate. Remove it from the list, and use the "
            f"callback ParamScheduler({parameter!r:.80}, schedule).",
            "type",
        )
    name = name.replace("ParamScheduler", "LR")
    if name == "ReduceOnPlateauLR":
        renamed = {"threshold_rule": "threshold_mode", "min_value": "min_lr"}
        options = {renamed.get(key, key): value for key, value in arguments.items()}
        _reject_plateau(
            name, "type", options | {"mode": "max" if options.get("rule") == "greater" else "min"}
        )
    return _find_builder("mmengine", name, "type").build((), arguments)


def _read_transformers(config: Mapping[str, Any]) -> Recipe:
    if not config.keys() & {*_TRANSFORMERS_KEYS, *_TRANSFORMERS_LENGTH_KEYS}:
        raise ScheduleConfigError(
            f"A config of transformers has training arguments such as {', '.join(_TRANSFORMERS_KEYS)} at its "
            "top level, and this one has none."
        )
    schedule = _convert_transformers(config, is_complete=True)
    lr = _TRANSFORMERS_DEFAULT_LR if schedule.rate is None else None
    if parse_number(config.get("max_steps")) not in (None, -1, 0):
        return Recipe(schedule, (), lr, steps=_read_number(config, ("max_steps",), convert_integer))
    epochs = _read_number(config, ("num_train_epochs",), convert_float) or _TRANSFORMERS_DEFAULT_EPOCHS
    return Recipe(schedule, (), lr, epochs=int(epochs) if epochs == int(epochs) else None)


def _convert_transformers(block: Mapping[str, Any], is_complete: bool) -> Schedule:
    """Convert training arguments. If `is_complete`, keys unrelated to the scheduler are skipped."""
    for key in block:
        if key in _TRANSFORMERS_KEYS or key in _TRANSFORMERS_LENGTH_KEYS:
            continue
        is_misspelt = format_suggestion(key, _TRANSFORMERS_KEYS, 0.85) or key.startswith(
            ("warmup", "lr_sched")
        )
        if is_misspelt or not is_complete:
            raise ScheduleConfigError(
                f"{key!r:.80} is not a scheduler argument of transformers."
                f"{format_suggestion(key, _TRANSFORMERS_KEYS)} They are: {', '.join(_TRANSFORMERS_KEYS)}.",
                key,
            )
    given = {key: block[key] for key in _TRANSFORMERS_KEYS if block.get(key) is not None}
    name = given.pop("lr_scheduler_type", "linear")
    name = getattr(name, "value", name)  # `TrainingArguments` holds an enum
    with prefix_key_path("lr_scheduler_kwargs"):
        options = _read_scheduler_kwargs(given.pop("lr_scheduler_kwargs", {}))
    if name in ("reduce_lr_on_plateau", "greedy"):
        _reject_plateau(name, "lr_scheduler_type", options)
    builder = _find_builder("transformers", name, "lr_scheduler_type")
    paths: dict[str | int, KeyPath] = {key: ("lr_scheduler_kwargs", key) for key in options}
    for key in options.keys() & {*_TRANSFORMERS_KEYS, "num_warmup_steps", "num_training_steps"}:
        raise ScheduleConfigError(
            f"Trainer sets {key} itself. Remove it from lr_scheduler_kwargs.", *paths[key]
        )
    if warmup := _read_number(given, ("warmup_steps",), convert_float):
        # A value below 1 is a fraction of the run.
        key = "warmup_ratio" if warmup < 1 else "num_warmup_steps"
        if _read_number(given, ("warmup_ratio",), convert_float):
            raise ScheduleConfigError(
                f"transformers ignores warmup_ratio={given['warmup_ratio']} beside warmup_steps={warmup:g}. "
                "Remove one of them.",
                "warmup_ratio",
            )
        given[key] = warmup if warmup < 1 else given["warmup_steps"]
        paths[key] = ("warmup_steps",)
    given.pop("warmup_steps", None)
    with rename_keys(paths):
        return builder.build((), given | options)


def _read_scheduler_kwargs(value: object) -> dict[str, Any]:
    if isinstance(value, str):  # the form that a command line gives
        import json

        try:
            value = json.loads(value)
        except (ValueError, RecursionError):
            raise ValueError(
                f"lr_scheduler_kwargs must be a mapping or its JSON text; got {value!r:.80}."
            ) from None
    return _read_mapping(value, "lr_scheduler_kwargs")
