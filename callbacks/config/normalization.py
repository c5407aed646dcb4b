"""Validates the list of callbacks that a user passes to an adapter."""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping
from typing import Any

from ...core import Callback
from ...core.callback import EVENTS, OPTIONAL_EVENTS
from ...core.utils.introspection import accepts_arguments

type CallbackEntries = Iterable[Callback | Mapping[str, Any]] | Callback

_HOOK_NAME = r"(?:on_)?(?:(?:train|fit)_)?(epoch_|step_|batch_|eval_|validation_)?(begin|start|end)"
_EVENT_WORDS = {"batch_": "step_", "validation_": "eval_", "start": "begin"}


def normalize_callbacks(entries: CallbackEntries) -> list[Callback]:
    """Return callbacks, from callbacks and config entries."""
    items: Any = (
        [entries] if isinstance(entries, Mapping | str) or not isinstance(entries, Iterable) else entries
    )
    callbacks = [_to_callback(entry) for entry in items]
    if len(set(map(id, callbacks))) < len(callbacks):
        raise ValueError("A callback is in the list twice, so it would act twice. Remove one, or make two.")
    return callbacks


def _to_callback(entry: Any) -> Callback:
    if isinstance(entry, Mapping):
        from .builder import callback_from_config

        entry = callback_from_config(entry)
    if not isinstance(entry, Callback):
        raise TypeError(
            f"Each entry must be an epochend Callback or a config entry; got {entry!r:.100}. A schedule or "
            "a rule goes inside LRScheduler(...), a class needs its (), and a host's own callback goes "
            "beside the adapter."
        )
    _validate_hooks(entry)
    return entry


def _validate_hooks(callback: Callback) -> None:
    """Reject a hook that would fail late in the run, or never be called."""
    cls = type(callback)
    overridden = [event for event in (*EVENTS, *OPTIONAL_EVENTS) if Callback.listens_to(callback, event)]
    for event in overridden:
        if not accepts_arguments(getattr(callback, event), "ctx"):
            raise TypeError(f"{cls.__name__}.{event} must be a method like {event}(self, ctx).")
    for name in sorted(set(dir(cls)) - set(dir(Callback))):
        if not callable(getattr(cls, name, None)):
            continue
        event = _guess_event(name)
        if (event and event not in overridden) or (name.startswith("on_") and not overridden):
            fix = f"Rename it to {event}(self, ctx)." if event else f"The events are {', '.join(EVENTS)}."
            raise TypeError(f"{cls.__name__}.{name} would never be called. {fix}")


def _guess_event(name: str) -> str:
    """Return the event that another library's hook of this name corresponds to, or ""."""
    match = re.fullmatch(_HOOK_NAME, name) if "_" in name else None
    event = "".join(_EVENT_WORDS.get(word, word) for word in match.groups("")) if match else ""
    return event if event in EVENTS else ""
