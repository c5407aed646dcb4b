"""A checkpoint that has been captured and is still to be written."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any


@dataclass(frozen=True)
class CheckpointWrite:
    """Every rank calls it with a local path whose parent exists. Then rank 0 calls `finalize`."""

    write: Callable[[Path], Any] | None = None
    """Writes this rank's files, if it has any, and returns JSON-compatible data for `write_index`."""
    is_detached: bool = False
    """Whether it holds a copy and makes no collective call, so that any thread may call it at any time.

    It is equal on all ranks. If it is false, call it on the training thread before the state changes.
    """
    write_index: Callable[[Path, Sequence[Any]], object] | None = None
    """Writes what depends on the results of all ranks."""

    def __call__(self, path: Path) -> Any:
        return None if self.write is None else self.write(path)

    def finalize(self, path: Path, results: Sequence[Any]) -> None:
        """On rank 0: complete the checkpoint from what each rank's call returned, in rank order."""
        if self.write_index is not None:
            self.write_index(path, results)
