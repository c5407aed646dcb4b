"""A reusable context that reports the exception that leaves it."""

from __future__ import annotations

from collections.abc import Callable
from types import TracebackType


class ErrorGuard:
    """Calls `on_error` with any exception raised in the block, which then propagates."""

    def __init__(self, on_error: Callable[[BaseException], object]) -> None:
        self._on_error = on_error

    def __enter__(self) -> None:
        pass

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        if error is not None:
            self._on_error(error)
