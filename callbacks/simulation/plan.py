"""Plans: whole runs, read from a config."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from ...core import Callback
from ...core.lr.base_lr import scale_rates
from ...core.utils.plain_data import to_plain_data
from ..config.builder import build_entry, build_instance
from ..config.errors import ConfigError, locate_errors
from .result import Preview
from .settings import RunSettings

type Config = Sequence[Any] | Mapping[Any, Any] | str | os.PathLike[str]

_LENGTH_KEYS = ("epochs", "steps", "length")


@dataclass
class RunPlan(RunSettings):
    """The contents of a plan file. The fields are `preview`'s arguments."""

    def override(self, **overrides: Any) -> RunPlan:
        """Return a copy with some fields replaced.

        `epochs`, `steps` or `length` replaces the whole length. One `lr` keeps the ratios of several groups.
        """
        if overrides.keys() & _LENGTH_KEYS:
            overrides = dict.fromkeys(_LENGTH_KEYS) | overrides
        if isinstance(lr := overrides.get("lr"), int | float) and isinstance(groups := self.lr, dict | list):
            rates = scale_rates(list(groups.values() if isinstance(groups, dict) else groups), lr)
            overrides["lr"] = dict(zip(groups, rates, strict=True)) if isinstance(groups, dict) else rates
        return replace(self, **overrides)

    def preview(self, *, resume: Any = None, **overrides: Any) -> Preview:
        """Preview the plan, with any of `preview`'s arguments overridden as `override` does."""
        from .api import preview

        return preview(**vars(self.override(**overrides)), resume=resume)


def from_config(config: Config) -> list[Callback]:
    """Return the callbacks of a list of entries, of a plan, or of a YAML or JSON file that holds either."""
    return load_plan(config).callbacks


def load_plan(config: Config) -> RunPlan:
    """Read what `from_config` reads, and keep the plan's rate and length beside its callbacks."""
    if not isinstance(config, str | os.PathLike):
        with locate_errors():
            return _build_plan(to_plain_data(config))
    from ..config.yaml_loader import ConfigFile

    file = ConfigFile(Path(config).expanduser())
    with file.add_error_source(), locate_errors():
        return _build_plan(to_plain_data(file.data))


def load_recipe(path: str | os.PathLike[str], source: str) -> RunPlan:
    """Read the schedule, rate and length from a YAML or JSON config of the project `source`."""
    from ...core.schedules.compat.recipes import read_recipe
    from ..config.yaml_loader import ConfigFile
    from ..scheduling.lr_scheduler import LRScheduler

    path = Path(path).expanduser()
    if path.suffix == ".py":
        reason = "A Python config is not executed. Dump it as JSON, as mmengine's Config.dump does."
        raise ConfigError(reason, source=str(path))
    file = ConfigFile(path, is_foreign=True)
    with file.add_error_source(), locate_errors():
        recipe = read_recipe(source, file.data)
        return RunPlan(
            [LRScheduler(recipe.schedule)], recipe.lr, recipe.epochs, recipe.steps_per_epoch, recipe.steps
        )


def _build_plan(data: Any) -> RunPlan:
    if isinstance(data, list):
        return RunPlan(_build_callbacks(data))
    if not isinstance(data, dict):
        raise ConfigError(f"A plan is a mapping with the key callbacks, or a list of them; got {data!r:.80}.")
    if "type" in data:
        return RunPlan([build_entry(data, "callback")])
    values = {key: value for key, value in data.items() if not str(key).startswith("x-")}
    entries = values.pop("callbacks", None)
    plan: RunPlan = build_instance(RunPlan, "A plan", values)
    with locate_errors("callbacks"):
        callbacks = _build_callbacks([] if entries is None else entries)
    return replace(plan, callbacks=callbacks)


def _build_callbacks(entries: Any) -> list[Callback]:
    if not isinstance(entries, list):
        raise ConfigError(f'callbacks must be a list, with "- " before each entry; got {entries!r:.80}.')
    callbacks = []
    for index, entry in enumerate(entries):
        with locate_errors(index):
            callbacks.append(entry if isinstance(entry, Callback) else build_entry(entry, "callback"))
    return callbacks
