"""Applies, on a resume, the weight decay, momentum and other options that changed in the code."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any

from ..backends.interfaces.optimizer import Hyperparameters, OptimizerBackend

type _Key = tuple[int, str]
"""A group's index and a hyperparameter's name."""


class SettingsResolver:
    """Tracks the optimizer's options as `BaseLRResolver` tracks its rates.

    A value that the code declares as it did at the save continues as the run left it. Any other replaces it.

    Args:
        backend: The optimizer.
    """

    def __init__(self, backend: OptimizerBackend) -> None:
        self._backend = backend
        self._candidates = _flatten(backend.read_settings())
        self._expected = dict(self._candidates)
        """What the optimizer holds, unless the user has written to it."""
        self._from_code: set[_Key] = set()
        """The candidates that are certain not to come from a checkpoint."""
        self._declared = dict(self._candidates)
        self._targets: dict[_Key, float] = {}

    def adopt_user_writes(self, saved: Mapping[str, Any] | None) -> None:
        """Take values that the user wrote before the run began as declared."""
        applied = _read_saved(saved, "applied")
        current = _flatten(self._backend.read_settings())
        for key, value in current.items():
            if (
                key in self._expected
                and value != self._expected[key]
                and not _is_same(value, applied.get(key))
            ):
                self._candidates[key] = value
                self._from_code.add(key)
        self._expected = current

    def note_own_write(self) -> None:
        """Record that the run, and not the user, wrote the optimizer's current values."""
        self._expected = _flatten(self._backend.read_settings())

    def note_load(self) -> None:
        """The optimizer has just been loaded, so the values that it held before came from the code."""
        self._from_code.update(self._candidates)
        self.note_own_write()

    def resolve_settings(self, saved: Mapping[str, Any] | None) -> list[str]:
        """Decide what `write_settings` writes, and return a description of each change since the save."""
        declared = _read_saved(saved, "declared")
        applied = _read_saved(saved, "applied")
        saved_defaults = _read_saved(saved, "defaults")
        defaults = _flatten(self._backend.read_default_settings()) if declared else {}
        self._declared = self._expected | declared | self._candidates
        self._targets = {}
        notes: dict[str, None] = {}
        for key in sorted(declared.keys() & applied.keys() & self._expected.keys()):
            old = declared[key]
            new = self._declared[key]
            if key not in self._from_code and _is_same(new, applied[key]):
                # The optimizer may have been loaded earlier. Its constructor's arguments survive that.
                new = defaults.get(key, old) if _is_same(old, saved_defaults.get(key)) else old
            self._declared[key] = new
            self._targets[key] = applied[key] if _is_same(new, old) else new
            if not _is_same(new, old):
                notes[f"{key[1]} changed from {_format_value(old)} to {_format_value(new)}"] = None
        return list(notes)

    def get_resolved_values(self, name: str) -> dict[int, float]:
        """Return the values of one option that `write_settings` writes, by group index."""
        return {index: value for (index, each), value in self._targets.items() if each == name}

    def write_settings(self) -> None:
        """Put the resolved values in the optimizer."""
        for (index, name), value in self._targets.items():
            if not _is_same(value, self._expected.get((index, name))):
                self._backend.write_setting(index, name, value)

    def state_dict(self) -> dict[str, Any]:
        """Return each group's declared, applied and default values."""
        applied = self._backend.read_settings()
        declared = [
            {name: self._declared.get((index, name), value) for name, value in group.items()}
            for index, group in enumerate(applied)
        ]
        defaults = [dict(group) for group in self._backend.read_default_settings()]
        return {"settings": {"declared": declared, "applied": applied, "defaults": defaults}}


def _flatten(groups: Hyperparameters) -> dict[_Key, float]:
    return {(index, name): value for index, group in enumerate(groups) for name, value in group.items()}


def _read_saved(saved: Mapping[str, Any] | None, part: str) -> dict[_Key, float]:
    try:
        values = _flatten(saved["settings"][part]) if saved and "settings" in saved else {}
        if all(math.isfinite(value) for value in values.values()):
            return values
    except (AttributeError, KeyError, TypeError):
        pass
    raise ValueError(
        f"The saved state is damaged: rates.settings.{part} is invalid. Resume from an earlier one."
    )


def _format_value(value: float) -> str:
    return str(value) if isinstance(value, bool) else f"{value:g}"


def _is_same(first: float, second: float | None) -> bool:
    """Return whether two values are equal up to the rounding of a float32 tensor."""
    return second is not None and math.isclose(first, second, rel_tol=1e-7)
