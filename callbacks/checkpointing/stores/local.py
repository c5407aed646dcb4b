"""Checkpoints in a directory of a mounted file system, committed by a rename."""

from __future__ import annotations

import errno
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO

from ....core.utils.file_lock import FileLock
from .base import STAGING_DIRECTORY

_NO_SYNC_ERRNOS = {errno.EINVAL, errno.ENOSYS, errno.ENOTSUP, errno.EOPNOTSUPP}
_NO_DIRECTORY_SYNC_ERRNOS = _NO_SYNC_ERRNOS | {errno.EACCES, errno.EBADF, errno.EPERM}


class LocalStore:
    """A `CheckpointStore` that writes in a staging directory, syncs, and renames."""

    is_local = True

    def __init__(self, path: Path) -> None:
        self.key = os.path.realpath(path)
        self._given_path = path
        self._path = path.absolute()  # the run may change its working directory
        self._staging = self._path / STAGING_DIRECTORY
        self._lock = FileLock(self._path)

    def list_names(self) -> set[str]:
        try:
            return set(os.listdir(self._path))
        except FileNotFoundError:
            return set()

    def get_path(self, name: str) -> Path:
        return self._given_path / name

    def list_files(self, name: str) -> dict[str, int]:
        path = self._path / name
        if not path.is_dir():
            return {"": path.stat().st_size}
        files = (each for each in path.rglob("*") if each.is_file())
        return {file.relative_to(path).as_posix(): file.stat().st_size for file in files}

    def open_file(self, name: str, member: str) -> IO[bytes]:
        return (self._path / name / member).open("rb")

    def acquire(self) -> None:
        self._path.mkdir(parents=True, exist_ok=True)
        self._lock.acquire()
        try:
            self._staging.mkdir(exist_ok=True)
        except OSError as error:
            raise type(error)(
                error.errno, f"Checkpoints cannot be written to {self._given_path} ({error.strerror})."
            ) from None
        self.clear_staging()

    def release(self) -> None:
        self._lock.release()

    def begin_write(self, name: str) -> None:
        self._lock.require_held()
        self._staging.mkdir(parents=True, exist_ok=True)

    @contextmanager
    def stage(self, name: str) -> Iterator[Path]:
        yield self._staging / name

    def commit(self, name: str) -> None:
        staged = self._staging / name
        for path in [*staged.rglob("*"), staged] if staged.is_dir() else [staged]:
            _sync(path)
        os.replace(staged, self._path / name)
        _sync(self._path)

    def remove(self, name: str) -> None:
        with suppress(FileNotFoundError):
            os.replace(self._path / name, self._staging / name)

    def put_marker(self, label: str, data: bytes = b"") -> None:
        self._staging.mkdir(parents=True, exist_ok=True)
        temporary = self._staging / f"{label}.partial"
        temporary.write_bytes(data)
        os.replace(temporary, self._staging / label)

    def read_marker(self, label: str) -> bytes:
        return (self._staging / label).read_bytes()

    def list_markers(self) -> set[str]:
        try:
            return set(os.listdir(self._staging))
        except FileNotFoundError:
            return set()

    def clear_staging(self) -> None:
        if not self._lock.is_superseded:
            shutil.rmtree(self._staging, ignore_errors=True)


def _sync(path: Path) -> None:
    """Flush to the disk where that is supported: Windows and some network mounts cannot sync a directory."""
    is_directory = path.is_dir()
    try:
        descriptor = os.open(path, os.O_RDONLY if is_directory else os.O_RDWR)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
    except OSError as error:
        if error.errno not in (_NO_DIRECTORY_SYNC_ERRNOS if is_directory else _NO_SYNC_ERRNOS):
            raise
