"""The places that hold checkpoints: a local directory, or a directory at an fsspec URL."""

from __future__ import annotations

import os
from pathlib import Path

from ....core.utils.errors import InvalidArgumentError
from ....core.utils.storage import is_url, redact_url
from .base import CheckpointStore
from .local import LocalStore
from .remote import RemoteStore

__all__ = ["CheckpointStore", "open_store", "parse_local_directory", "parse_location"]


def parse_location(value: str | os.PathLike[str]) -> Path | str:
    """The argument `dir` as a local path, or as the text of a URL."""
    text = os.fspath(value) if isinstance(value, os.PathLike) else value
    if isinstance(text, str):
        text = text.removeprefix("file://")
    if not isinstance(text, str) or not text:
        raise InvalidArgumentError("dir", f'dir must be a path, such as "runs/a"; got {value!r:.80}.')
    return text if is_url(text) else Path(text).expanduser()


def parse_local_directory(value: str | os.PathLike[str]) -> Path:
    """The argument `dir` as a local path. A URL raises `InvalidArgumentError`."""
    location = parse_location(value)
    if not isinstance(location, Path):
        raise InvalidArgumentError(
            "dir", f"dir must be a path on a mounted file system; got the URL {redact_url(location)!r}."
        )
    return location


def open_store(location: Path | str) -> CheckpointStore:
    """The store for what `parse_location` returned. Nothing is created."""
    return LocalStore(location) if isinstance(location, Path) else RemoteStore(location)
