"""Actions that wait until every callback has handled an event."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple


class DeferredAction(NamedTuple):
    """`function` was deferred by the callback `caller`."""

    function: Callable[[], object]
    is_last: bool
    caller: str


class ActionQueue:
    """A queue without duplicates, in which actions marked `is_last` stay behind the others."""

    def __init__(self, on_added: Callable[[], None]) -> None:
        self.actions: list[DeferredAction] = []
        self._on_added = on_added

    def add(self, action: DeferredAction) -> None:
        """Enqueue `action`, unless its function is already waiting."""
        if not any(queued[:2] == action[:2] for queued in self.actions):
            self.actions.append(action)
            self.actions.sort(key=lambda queued: queued.is_last)
            self._on_added()

    def pop(self) -> DeferredAction:
        """Remove and return the first action."""
        return self.actions.pop(0)

    def clear(self) -> None:
        """Drop all actions."""
        self.actions.clear()
