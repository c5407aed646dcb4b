"""Parses a history file."""

from __future__ import annotations

import codecs
import json
import weakref
from array import array
from collections.abc import Iterator, Mapping, Sequence
from math import nan
from operator import itemgetter
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

from ....core.lr.controller import Change
from ....core.utils.errors import logger
from .data import HistoryData, Stop
from .status import RunStatus
from .step_columns import StepColumns, parse_columns

type Record = dict[str, Any]

FORMAT = 1
_CHUNK_BYTES = 1 << 16
_MAX_LINE_BYTES = 1 << 20
_MAX_HEADER_BYTES = 1 << 12
_MAX_MISSING_STEPS = 10**7
_RECORD_ERRORS = (LookupError, TypeError, ValueError, AttributeError, OverflowError)


class Header(NamedTuple):
    """The first record of a history file."""

    run_id: str
    saved_step: int | None
    """The latest step at which the run was saved or ended. Release 0.1 wrote neither this nor a status."""
    size: int
    """The offset of the next record."""


def is_history_file(path: Path) -> bool:
    """Whether `path` is a file that starts with a header, of any format version."""
    if not path.is_file():
        return False
    with path.open("rb") as stream:
        return _parse_header(stream) is not None


def read_header(stream: BinaryIO, name: object) -> Header:
    """Read the header, and leave `stream` at the next record. Errors call the file `name`."""
    record = _parse_header(stream)
    if record is None:
        raise ValueError(f"{name} is not a history file: its first line is not a record of type 'run'.")
    if record["epochend"] != FORMAT:
        raise ValueError(
            f"{name} is not a history file of format {FORMAT}. If a newer epochend wrote it, upgrade."
        )
    saved_step = record.get("saved_step")
    return Header(str(record.get("id")), saved_step if type(saved_step) is int else None, stream.tell())


def read_records(stream: BinaryIO, name: object, end: int | None = None) -> Iterator[list[Record]]:
    """Yield the records from the position of `stream` to the offset `end`, in batches."""
    for lines, offset in _read_chunks(stream, name, end):
        yield _parse_lines(lines, stream, name, offset)


def read_history(stream: BinaryIO, name: object, end: int | None = None) -> HistoryData:
    """Read the file up to the offset `end`.

    Raises:
        ValueError: It is damaged, or is not a history file of a known format.
    """
    header = read_header(stream, name)
    builder = _DataBuilder(None if header.saved_step is None else RunStatus.RUNNING)
    for lines, offset in _read_chunks(stream, name, end):
        columns, records = parse_columns(lines) or (None, _parse_lines(lines, stream, name, offset))
        try:
            if columns is not None:
                builder.add_steps(columns)
            builder.add_records(records)
        except _RECORD_ERRORS as error:
            raise ValueError(f"{name} is damaged ({error!r:.100}) near {builder.record!r:.200}.") from None
    if builder.unknown_types:
        logger.warning("%s: records of type %.200r were skipped.", name, sorted(builder.unknown_types))
    return builder.data


class SavedPrefix:
    """The first `size` bytes of a history file, parsed on demand so that a resume takes constant time.

    It keeps the file open, so a later rename or deletion does not affect it.
    """

    def __init__(self, path: Path, size: int) -> None:
        self._path = path
        self._size = size
        self._data: HistoryData | None = None
        self._stream = path.open("rb")
        self._close_stream = weakref.finalize(self, self._stream.close)
        self._close_stream.atexit = False  # an exit handler may still read the history

    def read(self) -> HistoryData:
        """Parse the records, once."""
        if self._data is None:
            self._data = read_history(self._stream, self._path, self._size)
            self._close_stream()
        return self._data

    def __getstate__(self) -> dict[str, Any]:
        return {"_data": self.read()}


class _DataBuilder:
    """Applies records to a `HistoryData`."""

    def __init__(self, status: RunStatus | None) -> None:
        self.data = HistoryData(status=status)
        self.record: Record = {}
        """The record, or the first of the steps, that is being applied."""
        self.unknown_types: set[str] = set()
        self._missing_step_count = 0

    def add_records(self, records: Sequence[Record]) -> None:
        for record in records:
            self.record = record
            self._add_record(record)

    def add_steps(self, columns: StepColumns) -> None:
        data = self.data
        first_step, epochs, rates, losses = columns
        self.record = {"type": "step", "step": first_step}
        missing_count = first_step - data.end_step if data.lr else 0
        self._missing_step_count += missing_count
        if missing_count < 0 or first_step < 0 or self._missing_step_count > _MAX_MISSING_STEPS:
            raise ValueError("the steps are out of order")
        data.advance_to(first_step)
        data.lr.values.extend(_to_array(rates))
        data.loss.values.extend(_to_array(losses))
        for step, epoch in enumerate(epochs[:1] if epochs[0] == epochs[-1] else epochs, first_step):
            data.epoch_starts.setdefault(int(epoch), step)

    def _add_record(self, record: Record) -> None:
        data = self.data
        match record["type"]:
            case "step":
                loss = record.get("loss", nan)
                self.add_steps(StepColumns(int(record["step"]), [record["epoch"]], [record["lr"]], [loss]))
            case "metrics":
                step = int(record["step"])
                for name, value in record["values"].items():
                    data.add_metric(name, step, float(value))
                if "monitors" in record:
                    data.monitors.update((name, record["monitors"][name]) for name in _get_monitored(record))
            case "scalars":
                steps = list(map(int, record["steps"]))
                data.extend_metric(record["name"], steps, list(map(float, record["values"])))
            case "losses":
                for step, value in zip(record["steps"], record["values"], strict=True):
                    if step >= data.first_step:
                        data.loss.values[int(step) - data.first_step] = float(value)
            case "change":
                rates = (float(record["old"]), float(record["new"]))
                data.changes.append(Change(int(record["step"]), *rates, str(record["cause"])))
            case "sweep":
                data.sweep_end = int(record["step"])
            case "stop":
                data.stop = Stop(int(record["step"]), str(record["cause"]))
                data.status = RunStatus.STOPPED
                data.status_cause = data.stop.cause
            case "status":
                data.status = RunStatus(record["status"])
                data.status_cause = None if record.get("cause") is None else str(record["cause"])
            case unknown_type:
                self.unknown_types.add(str(unknown_type))


def _read_chunks(stream: BinaryIO, name: object, end: int | None) -> Iterator[tuple[bytes, int]]:
    """Yield whole lines without the final newline, and the offset of the first.

    An unterminated last line that does not parse was cut off by a kill, and is skipped.
    """
    offset = stream.tell()
    remainder = b""
    while chunk := stream.read(_CHUNK_BYTES if end is None else min(_CHUNK_BYTES, end - stream.tell())):
        lines, newline, remainder = (remainder + chunk).rpartition(b"\n")
        if newline:
            yield lines, offset
            offset += len(lines) + 1
        if len(remainder) > _MAX_LINE_BYTES:
            line_number = _find_line_number(stream, offset)
            raise ValueError(f"{name}, line {line_number}, is longer than {_MAX_LINE_BYTES:,} bytes.")
    if _parse_line(remainder) is not None:
        yield remainder, offset


def _find_line_number(stream: BinaryIO, offset: int) -> int:
    """For an error message. Counting lines while reading would take as long as parsing them."""
    stream.seek(0)
    sizes = (min(_CHUNK_BYTES, offset - start) for start in range(0, offset, _CHUNK_BYTES))
    return 1 + sum(stream.read(size).count(b"\n") for size in sizes)


def _to_array(values: list[Any]) -> array[float]:
    try:
        return array("d", values)
    except TypeError:  # a value that is not finite is a string
        return array("d", map(float, values))


def _get_monitored(record: Mapping[str, Any]) -> list[str]:
    return [name for name in record["values"] if record["monitors"].get(name) in ("min", "max")]


def _parse_header(stream: BinaryIO) -> Record | None:
    stream.seek(0)
    line = b"\n"
    while line.isspace() and stream.tell() < _MAX_HEADER_BYTES:
        line = stream.readline(_MAX_HEADER_BYTES).removeprefix(codecs.BOM_UTF8)
    record = _parse_line(line)
    return record if record and record["type"] == "run" and "epochend" in record else None


def _parse_lines(lines: bytes, stream: BinaryIO, name: object, offset: int) -> list[Record]:
    from pydantic_core import from_json

    try:
        records: list[Record] = from_json(b"[%b]" % lines.replace(b"\n", b","), cache_strings="keys")
        if len(list(map(itemgetter("type"), records))) == lines.count(b"\n") + 1:
            return records
    except (ValueError, TypeError, KeyError):
        pass
    # One line at a time accepts blank lines, and locates an error.
    records = []
    for index, line in enumerate(lines.split(b"\n")):
        if (record := _parse_line(line)) is not None:
            records.append(record)
        elif line.strip():
            line_number = _find_line_number(stream, offset) + index
            raise ValueError(f"{name}, line {line_number}, is not a record of a history file.")
    return records


def _parse_line(line: bytes) -> Record | None:
    try:
        record = json.loads(line.decode(errors="replace"))
    except (ValueError, RecursionError):
        return None
    return record if isinstance(record, dict) and "type" in record else None
