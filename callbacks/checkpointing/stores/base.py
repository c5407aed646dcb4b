"""The interface of a place that holds checkpoints."""

from __future__ import annotations

from contextlib import AbstractContextManager
from pathlib import Path
from typing import IO, Protocol

STAGING_DIRECTORY = ".epochend-partial"


class CheckpointStore(Protocol):
    """Stores files and directories by name. A kill at any point leaves each name complete or invisible.

    A save calls `begin_write` on rank 0, then `stage` on each rank that writes, then `commit` and
    `clear_staging` on rank 0. Every method raises `OSError` if the store fails.
    """

    key: str
    """Identifies the store within this process."""
    is_local: bool

    def list_names(self) -> set[str]:
        """The names in the directory; none if it does not exist."""

    def get_path(self, name: str) -> Path | str:
        """The path or URL from which a host loads `name`."""

    def list_files(self, name: str) -> dict[str, int]:
        """The size of each file in the directory `name`, by relative path. For a file the key is ""."""

    def open_file(self, name: str, member: str) -> AbstractContextManager[IO[bytes]]:
        """Open one of the files that `list_files(name)` returned."""

    def acquire(self) -> None:
        """Create the directory, become its only writer, and remove what unfinished writes left."""

    def release(self) -> None:
        """Undo `acquire`. It does not raise."""

    def begin_write(self, name: str) -> None:
        """Prepare for `stage(name)`. It raises if another run has acquired the store since."""

    def stage(self, name: str) -> AbstractContextManager[Path]:
        """Yields the local path at which to write this rank's files of `name`. It may be repeated."""

    def commit(self, name: str) -> None:
        """Make the staged checkpoint durable, and then visible."""

    def remove(self, name: str) -> None:
        """Hide a checkpoint, and then delete it. One that does not exist is ignored."""

    def put_marker(self, label: str, data: bytes = b"") -> None:
        """Leave a small file for the other ranks, until `clear_staging`."""

    def read_marker(self, label: str) -> bytes:
        """The data of a marker that `list_markers` has returned."""

    def list_markers(self) -> set[str]:
        """The labels that any rank has put."""

    def clear_staging(self) -> None:
        """Delete the markers and what `stage` and `remove` left. It does not raise."""
