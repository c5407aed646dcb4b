"""Finds a run's state in any host's checkpoint, with no framework and with no code run from the file."""

from __future__ import annotations

import json
import os
import zipfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

from ...core.state import schema
from ...core.utils.plain_data import to_plain_data
from ...core.utils.serialization import to_serializable
from ...core.utils.storage import open_file_system, open_local_path, redact_url, translate_store_errors
from .directory import CheckpointDirectory
from .entries import CheckpointEntry
from .inert_pickle import load_inert
from .stores import open_store, parse_location

MAX_STRUCTURE_BYTES = 256_000_000
"""The size limit of a checkpoint without its tensors, which are never read."""
_MAX_VALUE_COUNT = 2_000_000
_MAX_SEARCH_DEPTH = 2
_STATE_FILES = ("run.npz", "run.pt", "meta.pt", "epochend.json")
"""The files that hold the state in checkpoints that are directories."""


def resolve_checkpoint_path(path: str | os.PathLike[str]) -> Path | str:
    """`path` itself, or the latest checkpoint if it is a directory of checkpoints. A URL stays a `str`."""
    location = parse_location(path)
    if not _is_directory(location):
        return location
    entry = CheckpointDirectory(location, verify_checksums=False).find_latest()
    return entry.path if entry else location


def find_best_checkpoint(directory: str | os.PathLike[str]) -> CheckpointEntry | None:
    """The best checkpoint in `directory`, or `None` if it has none or is not a directory."""
    location = parse_location(directory)
    return (
        CheckpointDirectory(location, verify_checksums=False).find_best() if _is_directory(location) else None
    )


def read_states(path: str | os.PathLike[str]) -> dict[str, dict[str, Any]]:
    """Each run's state in a checkpoint, by its key. There are several if each optimizer had an adapter.

    Raises:
        OSError: `path` does not exist, or its store is unreachable.
        ValueError: `path` is damaged, or holds no state.
    """
    checkpoint = resolve_checkpoint_path(path)
    label = redact_url(checkpoint)
    location = _find_state_file(checkpoint)
    states = None
    with _open_binary(location) as stream:
        try:
            states = {
                key: to_serializable(to_plain_data(state, _MAX_VALUE_COUNT), "the run")
                for key, state in _find_states(_read_structure(location, stream))
            }
        except Exception as error:  # a damaged pickle can raise anything
            reason = str(error)[:120] if isinstance(location, Path) else ""  # it may quote credentials
            reason = reason or type(error).__name__
    if states is None:
        raise ValueError(
            f"{label} cannot be read ({reason}). It is damaged, or is not a checkpoint or a saved state."
        )
    for state in states.values() or [None]:
        schema.check(state, label)
    return states


def _is_directory(location: Path | str) -> bool:
    if isinstance(location, Path):
        return location.is_dir()
    file_system, path = open_file_system(location)
    with translate_store_errors(location):
        return bool(file_system.info(path)["type"] == "directory")


def _find_state_file(checkpoint: Path | str) -> Path | str:
    if not _is_directory(checkpoint):
        return checkpoint
    store = open_store(checkpoint)
    names = store.list_names()
    for name in _STATE_FILES:
        if name in names:
            return store.get_path(name)
    raise ValueError(
        f"{redact_url(checkpoint)} holds no checkpoint. Give a checkpoint, or the directory of a Checkpoint."
    )


@contextmanager
def _open_binary(location: Path | str) -> Iterator[IO[bytes]]:
    """At a URL, only the ranges that are read are downloaded."""
    if isinstance(location, Path):
        with location.open("rb") as stream:
            yield stream
        return
    file_system, path = open_file_system(location)
    with translate_store_errors(location), file_system.open(path, "rb", block_size=1 << 20) as stream:
        yield stream


def _read_structure(location: Path | str, stream: IO[bytes]) -> Any:
    size = stream.seek(0, os.SEEK_END)
    stream.seek(0)
    magic = stream.read(2)
    stream.seek(0)
    if magic != b"PK":
        _check_size(size)
        return (
            load_inert(stream) if magic.startswith(b"\x80") else json.loads(stream.read(MAX_STRUCTURE_BYTES))
        )
    with zipfile.ZipFile(stream) as archive:
        for member in archive.infolist():
            if member.filename.endswith("/data.pkl"):
                _check_size(member.file_size)
                with archive.open(member) as structure:
                    return load_inert(structure)
            if member.filename == "epochend.json.npy":
                from ...core.backends.archive import read_archive

                _check_size(member.file_size)
                with open_local_path(location) as path:
                    return read_archive(path, "run")
    return None


def _check_size(size: int) -> None:
    if size > MAX_STRUCTURE_BYTES:
        raise ValueError(f"apart from tensors it may hold {MAX_STRUCTURE_BYTES:,} bytes, and has {size:,}")


def _find_states(
    value: Any, key: str = "run", depth: int = _MAX_SEARCH_DEPTH
) -> Iterator[tuple[str, Mapping[str, Any]]]:
    """A state may be the whole file, or be nested under keys of the user's or the host's."""
    if not isinstance(value, Mapping):
        return
    if type(value.get("epochend")) is int:
        yield key, value
    elif depth:
        for name, part in value.items():
            if isinstance(name, str):
                yield from _find_states(part, name, depth - 1)
