"""The writes that this process has not finished, so that readers and the interpreter's exit can wait."""

from __future__ import annotations

import os
import threading
from functools import cache
from typing import Protocol


class PendingWrite(Protocol):
    """A checkpoint that is being written."""

    def wait(self) -> None:
        """Return when it has been committed or has failed."""

    def close(self) -> None:
        """Wait as the run or the process ends, and log a failure that was never raised."""


_pending: dict[str, PendingWrite] = {}


def register_write(key: str, write: PendingWrite) -> None:
    """Record the write in progress to the store `key`."""
    _install_exit_hook()
    _pending[key] = write


def unregister_write(key: str, write: PendingWrite) -> None:
    """Undo `register_write`, unless a later write has replaced it."""
    if _pending.get(key) is write:
        _pending.pop(key, None)


def wait_for_write(key: str) -> None:
    """Return when this process's write to the store `key` has been committed or has failed."""
    if (write := _pending.get(key)) is not None:
        write.wait()


def _close_writes() -> None:
    for write in list(_pending.values()):
        write.close()


@cache
def _install_exit_hook() -> None:
    # An upload needs thread pools, which shut down before `atexit` handlers run. This hook runs before
    # theirs, since it is registered after their import.
    import concurrent.futures.thread  # noqa: F401

    threading._register_atexit(_close_writes)  # type: ignore[attr-defined]


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_pending.clear)
