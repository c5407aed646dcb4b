"""Detects damaged checkpoints by their file formats, without a framework."""

from __future__ import annotations

import errno
import json
import os
import pickle
import struct
import zipfile
import zlib
from collections.abc import Callable, Mapping
from pathlib import PurePosixPath
from typing import IO

from .inert_pickle import load_inert
from .stores import CheckpointStore

UNKNOWN_FORMAT = "it is not a zip archive"
"""Not certain damage for a `.ckpt` file, which a custom Lightning `CheckpointIO` may have written."""

_REQUIRED_FILES = {
    ".dcp": ("run.pt", ".metadata"),
    ".pd": ("run.npz", "model.pdparams"),
    ".hf": ("trainer_state.json", "epochend.json"),
}
_CORRUPT = "it is truncated or corrupt"
_PARSE_ERRORS = (
    *(zipfile.BadZipFile, zlib.error, struct.error, pickle.UnpicklingError, EOFError),
    *(ArithmeticError, AttributeError, LookupError, RuntimeError, TypeError, ValueError),
)
_CHUNK_BYTES = 1 << 22
_CACHED_FROM_BYTES = 1 << 26
_verified_files: set[tuple[int, int, int, int]] = set()
"""Large local files whose checksums matched, by device, inode, size and modification time."""


def find_damage(store: CheckpointStore, name: str, *, verify_checksums: bool) -> str | None:
    """What is wrong with the checkpoint `name`, or `None`. A failure of the store raises `OSError`.

    `verify_checksums` reads all the data of a local checkpoint. An object store verifies its own.
    """
    try:
        sizes = store.list_files(name)
        for member in _REQUIRED_FILES.get(PurePosixPath(name).suffix, ()):
            if member not in sizes:
                return f"{member} is missing"
        for member, size in sizes.items():
            check = _select_check(member or name, sizes, verify_checksums and store.is_local)
            if check is None:
                continue
            with store.open_file(name, member) as file:
                damage = _run_check(check, file) if size else "it is empty"
            if damage is not None:
                return f"{member}: {damage}" if member else damage
    except FileNotFoundError:
        return "it was deleted"
    return None if sizes else "it is empty"


type _Check = Callable[[IO[bytes]], str | None]


def _select_check(file_name: str, sizes: Mapping[str, int], verify_checksums: bool) -> _Check | None:
    path = PurePosixPath(file_name)
    if path.name == ".metadata":
        return lambda file: _check_shard_index(file, path.parent, sizes)
    if path.suffix in (".pt", ".pth", ".ckpt", ".npz") or path.match("pytorch_model*.bin"):
        return lambda file: _check_archive(file, verify_checksums)
    checks = {".pdparams": _check_pickle, ".safetensors": _check_safetensors, ".json": _check_json}
    return checks.get(path.suffix)


def _run_check(check: _Check, file: IO[bytes]) -> str | None:
    try:
        return check(file)
    except (*_PARSE_ERRORS, OSError) as error:
        for cause in (error, error.__context__):  # zipfile reports a failed read as a bad archive
            if isinstance(cause, OSError) and cause.errno != errno.EINVAL:  # EINVAL: a corrupt offset
                raise cause from None
        return _CORRUPT


def _check_archive(file: IO[bytes], verify_checksums: bool) -> str | None:
    if file.read(2) != b"PK":
        return UNKNOWN_FORMAT
    with zipfile.ZipFile(file) as archive:
        if verify_checksums:
            _verify_checksums(archive, os.fstat(file.fileno()))
    return None


def _verify_checksums(archive: zipfile.ZipFile, status: os.stat_result) -> None:
    identity = (status.st_dev, status.st_ino, status.st_size, status.st_mtime_ns)
    if identity in _verified_files:
        return
    for info in archive.infolist():
        if info.CRC:  # torch writes 0 if its checksums are disabled
            with archive.open(info) as member:
                while member.read(_CHUNK_BYTES):
                    pass
    if status.st_size >= _CACHED_FROM_BYTES:
        _verified_files.add(identity)


def _check_shard_index(file: IO[bytes], parent: PurePosixPath, sizes: Mapping[str, int]) -> str | None:
    for item in load_inert(file).state["storage_data"].values():
        shard = str(parent / item.state["relative_path"])
        if sizes.get(shard, -1) < item.state["offset"] + item.state["length"]:
            return f"{shard} is missing or truncated"
    return None


def _check_pickle(file: IO[bytes]) -> str | None:
    first_byte = file.read(1)
    file.seek(-1, os.SEEK_END)
    return None if first_byte + file.read(1) == b"\x80." else _CORRUPT


def _check_safetensors(file: IO[bytes]) -> str | None:
    size = file.seek(0, os.SEEK_END)
    file.seek(0)
    header_size = int.from_bytes(file.read(8), "little")
    header = json.loads(file.read(min(header_size, size)))
    data_size = max(
        (each["data_offsets"][1] for key, each in header.items() if key != "__metadata__"), default=0
    )
    return None if size == 8 + header_size + data_size else _CORRUPT


def _check_json(file: IO[bytes]) -> None:
    json.load(file)
