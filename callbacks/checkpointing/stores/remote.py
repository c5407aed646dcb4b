"""Checkpoints at an fsspec URL, where there is no rename and no lock."""

from __future__ import annotations

import os
import posixpath
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO

from ....core.utils.file_lock import PathInUseError
from ....core.utils.storage import open_file_system, redact_url, translate_store_errors
from ..entries import INCOMPLETE_SUFFIX
from .base import STAGING_DIRECTORY

_OWNER = ".epochend-owner"
_READ_BLOCK_BYTES = 1 << 18


class RemoteStore:
    """A `CheckpointStore` that uploads under the final name, hidden by a marker until the commit.

    The marker flags incomplete checkpoints and not complete ones, so that a directory copied to or from a
    local disk is valid as it is. A store cannot release a killed process's lock, so the latest run to
    `acquire` is the owner, and an earlier one raises at its next save.
    """

    is_local = False

    def __init__(self, url: str) -> None:
        self._url = url
        self._file_system, root = open_file_system(url)
        self._root = root.rstrip("/")
        self.key = redact_url(url).rstrip("/")
        self._token = os.urandom(16).hex().encode()
        self._has_markers = False
        self._staged_directory_name: str | None = None

    def list_names(self) -> set[str]:
        return self._list_directory(self._root)

    def get_path(self, name: str) -> str:
        base, separator, query = self._url.partition("?")
        return f"{base.rstrip('/')}/{name}{separator}{query}"

    def list_files(self, name: str) -> dict[str, int]:
        path = self._join(name)
        with translate_store_errors(self._url):
            files = self._file_system.find(path, detail=True)
        return {key.removeprefix(path).lstrip("/"): info["size"] for key, info in files.items()}

    @contextmanager
    def open_file(self, name: str, member: str) -> Iterator[IO[bytes]]:
        with (
            translate_store_errors(self._url),
            self._file_system.open(self._join(name, member), "rb", block_size=_READ_BLOCK_BYTES) as file,
        ):
            yield file

    def acquire(self) -> None:
        self._put(self._join(_OWNER), self._token)
        for marker in self.list_names():
            if marker.startswith("step-") and marker.endswith(INCOMPLETE_SUFFIX):
                self._delete_hidden(marker.removesuffix(INCOMPLETE_SUFFIX))
        self._delete(self._join(STAGING_DIRECTORY))

    def release(self) -> None:
        """The owner's token stays, so that a run that this one displaced remains displaced."""

    def begin_write(self, name: str) -> None:
        self._require_ownership()
        self._put(self._join(name + INCOMPLETE_SUFFIX))

    @contextmanager
    def stage(self, name: str) -> Iterator[Path]:
        with tempfile.TemporaryDirectory(prefix="epochend-") as directory:
            path = Path(directory, name)
            if name == self._staged_directory_name:
                path.mkdir()
            yield path
            self._staged_directory_name = name if path.is_dir() else None
            for file in Path(directory).rglob("*"):
                if file.is_file():
                    self._upload(file, self._join(file.relative_to(directory).as_posix()))

    def commit(self, name: str) -> None:
        self._require_ownership()
        self._delete(self._join(name + INCOMPLETE_SUFFIX))

    def remove(self, name: str) -> None:
        self._put(self._join(name + INCOMPLETE_SUFFIX))
        self._delete_hidden(name)

    def put_marker(self, label: str, data: bytes = b"") -> None:
        self._put(self._join(STAGING_DIRECTORY, label), data)

    def read_marker(self, label: str) -> bytes:
        with translate_store_errors(self._url):
            return bytes(self._file_system.cat_file(self._join(STAGING_DIRECTORY, label)))

    def list_markers(self) -> set[str]:
        self._has_markers = True
        return self._list_directory(self._join(STAGING_DIRECTORY))

    def clear_staging(self) -> None:
        """A failed upload stays hidden until the next `acquire`, since another rank may still add to it."""
        if self._has_markers:
            with suppress(OSError):
                self._delete(self._join(STAGING_DIRECTORY))

    def _require_ownership(self) -> None:
        try:
            with translate_store_errors(self._url):
                token = self._file_system.cat_file(self._join(_OWNER))
        except FileNotFoundError:
            return
        if token != self._token:
            raise PathInUseError(
                f"Another run began to use {self.key} while this run was still using it, so this run saves "
                "nothing more there. Give each run its own directory."
            )

    def _join(self, *parts: str) -> str:
        return "/".join([self._root, *filter(None, parts)])

    def _list_directory(self, path: str) -> set[str]:
        try:
            with translate_store_errors(self._url):
                self._file_system.invalidate_cache()
                keys = self._file_system.ls(path, detail=False)
        except FileNotFoundError:
            return set()
        return {posixpath.basename(key.rstrip("/")) for key in keys}

    def _create_parent(self, path: str) -> None:
        # Object stores are asynchronous and need no directories. There `makedirs` would create a bucket.
        if not self._file_system.async_impl:
            self._file_system.makedirs(posixpath.dirname(path), exist_ok=True)

    def _put(self, path: str, data: bytes = b"") -> None:
        with translate_store_errors(self._url):
            self._create_parent(path)
            self._file_system.pipe_file(path, data)

    def _upload(self, file: Path, path: str) -> None:
        with translate_store_errors(self._url):
            self._create_parent(path)
            self._file_system.put_file(str(file), path)

    def _delete(self, path: str) -> None:
        with suppress(FileNotFoundError), translate_store_errors(self._url):
            self._file_system.invalidate_cache()
            # Not `rm`, which reads a path as a glob pattern, and on S3 ignores a key that it cannot delete.
            for key in self._file_system.find(path):
                self._file_system.rm_file(key)
            if not self._file_system.async_impl and self._file_system.isdir(path):
                self._file_system.rm(path, recursive=True)

    def _delete_hidden(self, name: str) -> None:
        self._delete(self._join(name))
        self._delete(self._join(name + INCOMPLETE_SUFFIX))
