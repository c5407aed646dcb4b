"""Builds a run's saved state, from any point of the run."""

from __future__ import annotations

import copy
from contextlib import suppress
from typing import Any

from ..callback import OPTIONAL_EVENTS
from ..context import Context
from ..lr.controller import LROwnership
from ..lr.lifecycle import LRLifecycle
from ..state import schema
from ..state.position import PendingEvent
from ..state.run_state import RunState
from .callback_list import CallbackList
from .dispatcher import Dispatcher


class RunSerializer:
    """Keeps the states that stand in for the live one once the run is ending or closed."""

    def __init__(
        self, state: RunState, ctx: Context, callbacks: CallbackList, dispatcher: Dispatcher, lr: LRLifecycle
    ) -> None:
        self._state = state
        self._ctx = ctx
        self._callbacks = callbacks
        self._dispatcher = dispatcher
        self._lr = lr
        self.reset()

    def reset(self) -> None:
        """Forget what was captured."""
        self._settings: list[list[Any]] | None = None
        self._before_end: dict[str, Any] | None = None
        self._at_close: dict[str, Any] | None = None

    def capture_settings(self) -> None:
        """The run begins, so its callbacks' settings are final."""
        self._settings = self._callbacks.get_settings()

    def capture_before_end(self) -> None:
        """`end` is about to fire. A resume fires it again, so its effects are not saved."""
        self._before_end = self.to_dict()

    def capture_at_close(self) -> None:
        """The callbacks are about to be closed, after which another run may take them."""
        with suppress(Exception):  # a state that cannot be built raises where it is requested
            self._at_close = self.to_dict()

    def reopen(self) -> None:
        """The closed run continues."""
        self._at_close = None

    def to_dict(self) -> dict[str, Any]:
        """Return the state as plain data."""
        state = self._state
        controller = self._ctx.session.lr_controller
        if not state.has_begun and state.saved is not None:
            return copy.deepcopy(dict(state.saved))
        if self._at_close is not None:
            return copy.deepcopy(self._at_close)
        if state.is_running and controller.ownership is not LROwnership.DISPLACED:
            controller.get_applied_lr()  # adopts an outside write
        if captured := copy.deepcopy(state.cut_short_state or self._before_end):
            captured["rates"]["applied"] = controller.get_applied_rates()
            return captured
        return {
            "epochend": schema.FORMAT,
            **state.to_dict(self._get_pending_event()),
            "rates": self._lr.state_dict(),
            "callbacks": self._callbacks.state_dict(),
            "settings": self._callbacks.get_settings()
            if self._settings is None
            else copy.deepcopy(self._settings),
        }

    def _get_pending_event(self) -> PendingEvent | None:
        """Return the rest of the event, if the state is requested inside a hook."""
        name = self._dispatcher.current_event
        if name is None or name in ("begin", "end", *OPTIONAL_EVENTS):
            return None
        event = self._state.event
        labels = self._dispatcher.get_remaining_labels()
        return PendingEvent(name, labels, event.metrics, event.from_validation, self._ctx.loss, event.lr)
