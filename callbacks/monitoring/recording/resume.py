"""Prepares a history file for a new or resumed run, without losing the record of any saved work."""

from __future__ import annotations

import json
import os
import re
import zlib
from bisect import bisect_left
from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import count
from pathlib import Path
from typing import BinaryIO, NamedTuple

from ....core.utils.errors import logger
from .data import MetricsRecord
from .reader import FORMAT, Header, Record, read_header, read_records

_CHECKSUM_BYTES = 1 << 12
_COPY_BYTES = 1 << 20
_TAIL_BYTES = 1 << 20
"""How far past the saved position to look for metrics of the saved step."""


class FilePosition(NamedTuple):
    """The end of the file when the run's state was saved."""

    size: int = 0
    checksum: int | None = None
    """Identifies the file among the branches of a run. The states of release 0.1 have none."""


def format_header(run_id: str, saved_step: int) -> bytes:
    """The first line. Its length does not depend on `saved_step`, so it can be updated in place."""
    fields = json.dumps({"type": "run", "epochend": FORMAT, "id": run_id})
    return f'{fields[:-1]}, "saved_step": {saved_step:<13}}}\n'.encode()


def compute_checksum(stream: BinaryIO, header: Header, size: int) -> int:
    """The CRC-32 of the last records before the offset `size`."""
    start = max(header.size, size - _CHECKSUM_BYTES)
    stream.seek(start)
    return zlib.crc32(stream.read(size - start))


def read_existing_header(path: Path) -> Header | None:
    """The header of `path`, or `None` if the file is missing or empty.

    Raises:
        FileExistsError: `path` holds something other than a history of a known format.
    """
    if not path.exists() or (path.is_file() and not path.stat().st_size):
        return None
    try:
        if not path.is_file():
            raise ValueError(f"{path} is not a regular file.")
        with path.open("rb") as stream:
            return read_header(stream, path)
    except ValueError as error:
        raise FileExistsError(f"{error} History would overwrite it, so choose another path.") from None


def list_archives(path: Path) -> list[Path]:
    """The files to which earlier contents of `path` were moved, such as history.1.jsonl."""
    pattern = re.compile(rf"{re.escape(path.stem)}\.\d+{re.escape(path.suffix)}")
    return sorted(each for each in path.parent.iterdir() if pattern.fullmatch(each.name))


def rewind_file(path: Path, run_id: str, position: FilePosition, step: int) -> list[MetricsRecord]:
    """Make `path` hold the run's records up to `position`, which was saved after `step` steps.

    The file is truncated if nothing later was saved, as after a crash. Otherwise it is archived whole, and
    the records are copied from it or from the archive that has `position`.

    Returns:
        The metrics of `step` that followed `position`. The resumed run may or may not produce them again.
    """
    header = read_existing_header(path)
    match = _find_position(path, run_id, position) if position.size else None
    if match is not None:
        source, source_header = match
        tail = _read_tail(source, position.size)
        metrics = list(_select_metrics(tail, step))
        if source == path and not _has_later_work(source_header, tail, step):
            os.truncate(path, position.size)
        else:
            _replace_file(path, header, run_id, step, _read_bytes(source, source_header.size, position.size))
    elif position.size and header is not None and header.run_id == run_id:
        logger.warning("%s differs from the file that was saved, so it may lack some steps.", path)
        metrics = list(_select_metrics(_salvage_records(path), step))
        kept = _select_earlier_records(_salvage_records(path), step)
        _replace_file(path, header, run_id, step, (f"{json.dumps(record)}\n".encode() for record in kept))
    else:
        metrics = []
        _replace_file(path, header, run_id, step, ())
    return metrics


def _find_position(path: Path, run_id: str, position: FilePosition) -> tuple[Path, Header] | None:
    """The file that has `position`: `path`, or else one of its archives."""
    if header := _match_position(path, run_id, position):
        return path, header
    for archive in list_archives(path):
        if header := _match_position(archive, run_id, position):
            return archive, header
    return None


def _match_position(path: Path, run_id: str, position: FilePosition) -> Header | None:
    with suppress(OSError, ValueError), path.open("rb") as stream:
        header = read_header(stream, path)
        stream.seek(position.size - 1)
        if header.run_id != run_id or position.size < header.size or stream.read(1) != b"\n":
            return None
        if position.checksum is None:
            return header if header.saved_step is None else None
        return header if compute_checksum(stream, header, position.size) == position.checksum else None
    return None


def _has_later_work(header: Header, tail: list[Record], step: int) -> bool:
    if header.saved_step is None:  # the file does not say which of its steps were saved
        return any(record["type"] == "step" for record in tail)
    return header.saved_step > step


def _read_tail(path: Path, offset: int) -> list[Record]:
    tail: list[Record] = []
    with path.open("rb") as stream, suppress(ValueError):  # a crash may have left a damaged tail
        stream.seek(offset)
        for records in read_records(stream, path, offset + _TAIL_BYTES):
            tail += records
    return tail


def _read_bytes(path: Path, start: int, end: int) -> Iterator[bytes]:
    with path.open("rb") as stream:
        stream.seek(start)
        while chunk := stream.read(min(_COPY_BYTES, end - stream.tell())):
            yield chunk


def _salvage_records(path: Path) -> Iterator[Record]:
    """The records that precede any damage."""
    with path.open("rb") as stream, suppress(ValueError):
        read_header(stream, path)
        for records in read_records(stream, path):
            yield from records


def _select_metrics(records: Iterable[Record], step: int) -> Iterator[MetricsRecord]:
    """The metrics and scalars that arrived after exactly `step` steps."""
    for record in records:
        if record["type"] == "metrics" and record["step"] == step:
            values = {name: float(value) for name, value in record["values"].items()}
            yield MetricsRecord(step, record["epoch"], values, "partial" in record)
        elif record["type"] == "scalars":
            for value_step, value in zip(record["steps"], record["values"], strict=True):
                if value_step == step:
                    yield MetricsRecord(step, None, {record["name"]: float(value)})


def _select_earlier_records(records: Iterable[Record], step: int) -> Iterator[Record]:
    """The records of the first `step` steps, without those that `_select_metrics` yields."""
    for record in records:
        match record["type"]:
            case "step" | "metrics" if record["step"] < step:
                yield record
            case "change" | "sweep" if record["step"] <= step:
                yield record
            case "losses" | "scalars" if value_count := bisect_left(record["steps"], step):
                yield record | {key: record[key][:value_count] for key in ("steps", "values")}


def _replace_file(path: Path, header: Header | None, run_id: str, step: int, body: Iterable[bytes]) -> None:
    """Put a new file with `body` at `path`. The present file is archived, unless it has no records."""
    partial_path = path.with_name(f".{path.name}.partial")
    try:
        with partial_path.open("wb") as stream:
            stream.write(format_header(run_id, step))
            stream.writelines(body)
        if header is not None and path.stat().st_size > header.size:
            names = (path.with_name(f"{path.stem}.{number}{path.suffix}") for number in count(1))
            archive = path.rename(next(name for name in names if not name.exists()))
            if header.run_id == run_id:
                logger.warning(
                    "%s is rewound to step %d. Its whole record is kept as %s.", path, step, archive
                )
            else:
                logger.warning("%s held the history of another run, which is kept as %s.", path, archive)
        partial_path.replace(path)
    finally:
        partial_path.unlink(missing_ok=True)
