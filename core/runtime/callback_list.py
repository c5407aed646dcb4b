"""A run's callbacks as a whole: their hooks, their saved states, and what changed since a save."""

from __future__ import annotations

import os
import zlib
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from contextlib import ExitStack
from typing import Any, NamedTuple

from ..callback import Callback
from ..utils.serialization import to_serializable

_ATTRIBUTE = "_epochend"
_MAX_SETTING_LENGTH = 160
_LIFECYCLE_EVENTS = ("before_begin", "begin", "before_end", "end")


type Hook = tuple[str, Callable[..., Any]]
"""A callback's label, and its method for one event."""


class _Lease:
    """One run's claim on its callbacks. `revoked_by` names a callback that a later run has taken."""

    revoked_by: str | None = None

    def revoke(self, key: str) -> None:
        self.revoked_by = key


class _Registration(NamedTuple):
    """Stored on a callback: its state before its first run, and the latest run's lease."""

    initial_state: Any
    lease: _Lease


class CallbackList:
    """The callbacks of one run, each with a label that is unique in the list."""

    def __init__(self, callbacks: Iterable[Callback]) -> None:
        given = tuple(callbacks)
        is_trial = any(callback.is_trial for callback in given)
        self.callbacks = tuple(callback for callback in given if not (is_trial and callback.sits_out_trials))
        key_counts: Counter[str] = Counter()
        self._labels = []
        for callback in self.callbacks:
            key = callback.state_key
            key_counts[key] += 1
            self._labels.append(key if key_counts[key] == 1 else f"{key} #{key_counts[key]}")
        self.lease = _Lease()

    def get_listeners(self, event: str) -> dict[str, Callback]:
        """Return the callbacks that handle `event`, by label, in list order."""
        is_suspended = event not in _LIFECYCLE_EVENTS and any(
            each.suspends_callbacks for each in self.callbacks
        )
        return {
            label: callback
            for label, callback in zip(self._labels, self.callbacks, strict=True)
            if callback.listens_to(event) and not (is_suspended and callback.sits_out_trials)
        }

    def acquire(self, saved_states: Mapping[str, Any]) -> None:
        """Give each callback its saved state, or else the state that it had before its first run."""
        self.lease = _Lease()
        for callback in self.callbacks:
            key = callback.state_key
            state = _get_state(callback)
            previous: _Registration | None = vars(callback).get(_ATTRIBUTE)
            if previous is not None and (state or callback.exclusive):
                previous.lease.revoke(key)
            initial_state = state if previous is None else previous.initial_state
            vars(callback)[_ATTRIBUTE] = _Registration(initial_state, self.lease)
            expected = saved_states.get(key, initial_state)
            if expected != state:
                callback.load_state_dict(to_serializable(expected, key))
        self.state_dict()  # rejects ambiguous keys before the run starts

    def require_lease(self) -> None:
        """Raise `RuntimeError` if another run has taken one of the callbacks, and with it its state."""
        if self.lease.revoked_by:
            raise RuntimeError(
                f"{self.lease.revoked_by} keeps state, and a second run took it over while this one was "
                "running. Give each adapter callbacks of its own."
            )

    def state_dict(self) -> dict[str, Any]:
        """Return the state of each callback that has any, by its key."""
        states: dict[str, Any] = {}
        for callback in self.callbacks:
            if state := _get_state(callback):
                if callback.state_key in states:
                    raise ValueError(
                        f"Two callbacks are both {callback.state_key}, so on a resume their saved states "
                        'would be ambiguous. Give each its own name=, such as name="first".'
                    )
                states[callback.state_key] = state
        return states

    def get_settings(self) -> list[list[Any]]:
        """Return the key and the formatted settings of each callback that has settings or state."""
        return [
            [callback.state_key, _format_settings(callback.settings())]
            for callback in self.callbacks
            if callback.setting_names or callback.state_dict()
        ]

    def describe_changes(self, saved_settings: list[list[Any]]) -> list[str]:
        """Describe how the callbacks differ from an earlier `get_settings`, ignoring their order."""
        removed = list(saved_settings)
        added = []
        for entry in self.get_settings():
            if entry in removed:
                removed.remove(entry)
            else:
                added.append(entry)
        changes = []
        for key, settings in added:
            previous = next((entry for entry in removed if entry[0] == key), None)
            if previous is None:
                changes.append(f"{key} was added")
                continue
            removed.remove(previous)
            changes += [
                f"{key} {name} changed from {previous[1].get(name)} to {settings.get(name)}"
                for name in {**previous[1], **settings}
                if previous[1].get(name) != settings.get(name)
            ]
        return changes + [f"{key} was removed" for key, _ in removed]

    def close(self) -> None:
        """Close every callback that this run still holds, in list order, even if one raises."""
        with ExitStack() as stack:
            for callback in reversed(self.callbacks):
                registration = vars(callback).get(_ATTRIBUTE)
                if registration is None or registration.lease is self.lease:
                    stack.callback(callback.close)


def _get_state(callback: Callback) -> Any:
    return to_serializable(callback.state_dict(), callback.state_key)


def _format_settings(settings: Mapping[str, Any]) -> dict[str, str]:
    """Format settings as short text that is equal in every process. A moved directory is not a change."""
    return {
        name: _format_setting(value)
        for name, value in settings.items()
        if value is not None
        and not isinstance(value, os.PathLike)
        and not (isinstance(value, str) and "://" in value)
    }


def _format_setting(value: Any) -> str:
    text = repr(value)
    if " at 0x" in text or hasattr(value, "state_dict"):
        text = getattr(value, "__name__", type(value).__name__)
    if len(text) > _MAX_SETTING_LENGTH:
        text = f"{text[:_MAX_SETTING_LENGTH]}... ({zlib.crc32(text.encode()):08x})"
    return text
