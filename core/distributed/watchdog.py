"""Logs a warning when a collective call takes suspiciously long."""

from __future__ import annotations

import threading
import time
from collections.abc import Callable

WAIT_WARNING_SECONDS = 60.0


class Watchdog:
    """One thread serves many calls, since starting a timer costs as much as the call that it would watch."""

    def __init__(self, warn: Callable[[float], object]) -> None:
        self._warn = warn
        self._deadline: float | None = None
        self._timer: threading.Timer | None = None

    def start(self) -> None:
        """A call starts."""
        self._deadline = time.monotonic() + WAIT_WARNING_SECONDS
        if self._timer is None:
            self._schedule(WAIT_WARNING_SECONDS)

    def stop(self) -> None:
        """The call has returned."""
        self._deadline = None

    def close(self) -> None:
        """End the thread."""
        timer = self._timer
        self._timer = None
        self._deadline = None
        if timer is not None:
            timer.cancel()

    def _schedule(self, seconds: float) -> None:
        timer = threading.Timer(seconds, self._check)
        timer.daemon = True
        self._timer = timer
        timer.start()

    def _check(self) -> None:
        self._timer = None
        if (deadline := self._deadline) is None:
            return
        if (remaining := deadline - time.monotonic()) > 0:
            self._schedule(remaining)
        else:
            self._warn(WAIT_WARNING_SECONDS)
