"""Appends records to a history file."""

from __future__ import annotations

import atexit
import json
import math
import os
import weakref
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from time import monotonic
from typing import Any

from ....core.utils.file_lock import FileLock, is_locked
from ....core.utils.serialization import encode_float
from .data import MetricsRecord
from .reader import read_header
from .resume import FilePosition, compute_checksum, format_header, rewind_file
from .status import LOOP_EXITED, NOT_ENDED, Outcome, RunStatus, get_uncaught_outcome

_FLUSH_SECONDS = 1.0
_BATCH_SECONDS = 10.0
"""Longer than `_FLUSH_SECONDS`, so that a slow run does not write a record for each value."""
_MAX_VALUES_PER_RECORD = 256


class _Output:
    """The open file and its unwritten lines. It is apart from the writer so that a finalizer can own it."""

    def __init__(self, path: Path, lock: FileLock) -> None:
        self.path = path
        self.lock = lock
        self.stream = path.open("r+b")
        self.lines: list[str] = []
        self.batches: dict[str | None, list[tuple[int, float | str]]] = {}
        """The unwritten steps and values of each scalar, and under `None` of the losses."""
        self.abandoned_outcome = NOT_ENDED
        """The outcome if the writer is never closed, and no exception is uncaught."""
        self._process_id = os.getpid()

    def pop_batch_lines(self) -> list[str]:
        lines = []
        for name, batch in self.batches.items():
            steps, values = zip(*batch, strict=True)
            fields = {"type": "losses"} if name is None else {"type": "scalars", "name": name}
            lines.append(f"{json.dumps({**fields, 'steps': steps, 'values': values})}\n")
        self.batches.clear()
        return lines

    def flush(self) -> None:
        self.lock.require_held()
        text = "".join(self.lines)
        self.lines.clear()
        self.stream.seek(0, os.SEEK_END)
        self.stream.write(text.encode())
        self.stream.flush()

    def close(self, outcome: Outcome) -> None:
        try:
            with self.stream:
                if not self.lock.is_superseded and os.getpid() == self._process_id:
                    self.lines += [*self.pop_batch_lines(), _format_outcome(outcome)]
                    self.flush()
        finally:
            self.lock.release()

    def close_abandoned(self) -> None:
        with suppress(OSError):
            self.close(get_uncaught_outcome() or self.abandoned_outcome)


_open_outputs: weakref.WeakValueDictionary[Path, _Output] = weakref.WeakValueDictionary()
_unexplained_failures: dict[Path, HistoryWriter] = {}
"""The writers that were closed with `LOOP_EXITED`. An uncaught exception supplies the cause at exit."""


class HistoryWriter:
    """Locks a history file, rewinds it to the run's saved position, and appends to it.

    Lines are buffered, and the first write after a second has passed flushes them. Scalars and losses that
    were on a device are written in batches, which are much faster to parse.

    Args:
        path: The file's absolute path.
        run_id: The run's identifier.
        position: The result of `get_position` in the run's loaded state, or the default for a new run.
        step: The number of steps done.

    Raises:
        FileExistsError: `path` is not a history file, or another live process is writing it.
    """

    def __init__(self, path: Path, run_id: str, position: FilePosition, step: int) -> None:
        self.path = path
        _unexplained_failures.pop(path, None)
        if (abandoned := _open_outputs.get(path)) and not abandoned.stream.closed:
            with suppress(OSError):
                abandoned.lines += abandoned.pop_batch_lines()
                abandoned.flush()
        path.parent.mkdir(parents=True, exist_ok=True)
        path.touch()
        lock = FileLock(path)
        lock.acquire()
        try:
            self.boundary_metrics = rewind_file(path, run_id, position, step)
            """The metrics of `step` that followed `position`, and are no longer in the file."""
            lock.acquire()  # the file may have been replaced
            self._output = _open_outputs[path] = _Output(path, lock)
        except BaseException:
            lock.release()
            raise
        self._lines = self._output.lines
        self._header = read_header(self._output.stream, path)
        self._batches = self._output.batches
        self._flush_time = 0.0
        self._batch_time = 0.0
        self._closed_size: int | None = None
        self._finalizer = weakref.finalize(self, self._output.close_abandoned)

    def write_step(self, step: int, epoch: int, lr: float, loss: float | None) -> None:
        """Append a step. If its loss is still on a device, pass `None` and call `write_batched_value`."""
        if loss is None:
            line = f'{{"type": "step", "step": {step}, "epoch": {epoch}, "lr": {lr!r}}}\n'
        elif math.isfinite(loss):
            line = f'{{"type": "step", "step": {step}, "epoch": {epoch}, "lr": {lr!r}, "loss": {loss!r}}}\n'
        else:
            line = f'{{"type": "step", "step": {step}, "epoch": {epoch}, "lr": {lr!r}, "loss": "{loss}"}}\n'
        self._lines.append(line)
        if monotonic() >= self._flush_time:
            self._flush_lines()

    def write_batched_value(self, name: str | None, step: int, value: float) -> None:
        """Add a value to the batch of the scalar `name`, or with `None` to that of the steps' losses."""
        batch = self._batches.setdefault(name, [])
        batch.append((step, encode_float(value)))
        if len(batch) >= _MAX_VALUES_PER_RECORD or self._closed_size is not None:
            self._buffer_batches()

    def write_metrics(self, metrics: MetricsRecord, monitors: Mapping[str, str]) -> None:
        """Append `metrics`, with the modes of those among them that are monitored."""
        if not self._batches.keys().isdisjoint(metrics.values):
            self._buffer_batches()  # the values of one name stay in order
        values = {name: encode_float(value) for name, value in metrics.values.items()}
        record = {"type": "metrics", "step": metrics.step, "epoch": metrics.epoch, "values": values}
        if monitors:
            record["monitors"] = monitors
        if metrics.is_partial:
            record["partial"] = True
        self.write_record(record)

    def write_record(self, record: Mapping[str, Any]) -> None:
        """Append `record`. After `close` it is dropped if another run has used the file since."""
        self._append_line(f"{json.dumps(record)}\n")
        if self._closed_size is None and monotonic() >= self._flush_time:
            self._flush_lines()

    def flush(self) -> None:
        """Pass the buffered lines and batches to the operating system."""
        self._buffer_batches()
        self._output.flush()

    def get_position(self) -> FilePosition:
        """Flush, and return the position to which a resume from the present state rewinds."""
        self.flush()
        stream = self._output.stream
        size = stream.tell()
        return FilePosition(size, compute_checksum(stream, self._header, size))

    def mark_saved(self, step: int) -> None:
        """Put the records on disk, and make a resume from a step before `step` archive them."""
        self.flush()
        header = self._header
        stream = self._output.stream
        line = format_header(header.run_id, step)
        if header.saved_step is not None and header.saved_step < step and len(line) == header.size:
            stream.seek(0)
            stream.write(line)
            stream.flush()
            self._header = header._replace(saved_step=step)
        os.fsync(stream.fileno())

    def mark_complete(self) -> None:
        """Record the run as finished even if `close` is never called, as behind a `TorchScheduler`."""
        self._output.abandoned_outcome = Outcome(RunStatus.FINISHED)
        self.flush()

    def close(self, outcome: Outcome) -> None:
        """Append the run's status, and release the file."""
        if self._finalizer.detach():
            self._closed_size = -1
            self._output.close(outcome)
            with suppress(OSError):
                self._closed_size = self.path.stat().st_size
            if outcome == LOOP_EXITED:
                _unexplained_failures[self.path] = self

    def _flush_lines(self) -> None:
        now = monotonic()
        self._flush_time = now + _FLUSH_SECONDS
        if now >= self._batch_time:
            self._batch_time = now + _BATCH_SECONDS
            self._buffer_batches()
        self._output.flush()

    def _buffer_batches(self) -> None:
        for line in self._output.pop_batch_lines():
            self._append_line(line)

    def _append_line(self, line: str) -> None:
        if self._closed_size is None:
            self._lines.append(line)
            return
        path = self.path
        if self._output.lock.is_superseded or is_locked(path):
            return
        if path.exists() and path.stat().st_size == self._closed_size:
            with path.open("ab") as stream:
                stream.write(line.encode())
                self._closed_size = stream.tell()


def _create_status_record(outcome: Outcome) -> dict[str, Any]:
    return {"type": "status", "status": outcome.status.value, "cause": outcome.cause}


def _format_outcome(outcome: Outcome) -> str:
    return f"{json.dumps(_create_status_record(outcome))}\n"


@atexit.register
def _record_uncaught_exception() -> None:
    if outcome := get_uncaught_outcome():
        for writer in _unexplained_failures.values():
            with suppress(OSError):
                writer.write_record(_create_status_record(outcome))
