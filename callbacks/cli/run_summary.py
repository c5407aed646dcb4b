"""Collects what a run's checkpoints, history file and locks say about it."""

from __future__ import annotations

import math
import os
import re
import statistics
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from enum import StrEnum
from pathlib import Path
from typing import Any

from ...core.lr.controller import Change
from ...core.utils.file_lock import is_locked
from ...core.utils.storage import is_url, open_local_path, redact_url
from ..checkpointing.state_reader import find_best_checkpoint, read_states, resolve_checkpoint_path
from ..monitoring.history import History
from ..monitoring.history_summary import BestValue, find_best_value
from ..monitoring.recording.data import HistoryData
from ..monitoring.recording.reader import is_history_file, read_header
from ..monitoring.recording.status import RunStatus
from .state_summary import Row, describe_state, get_planned_steps, has_reached_length

_MAX_RECENT_LOSSES = 200
_MAX_UNREAD_LOSSES = 257
"""The last steps of a live or killed run may have their losses on the device only."""


class InspectedStatus(StrEnum):
    """`RunStatus`, with "running" resolved by whether a process holds the run's lock."""

    LIVE = "live"
    FINISHED = "finished"
    STOPPED = "stopped"
    PREEMPTED = "preempted"
    FAILED = "failed"
    KILLED = "killed"
    UNKNOWN = "unknown"


@dataclass
class RunSummary:
    """What `epochend inspect` reports for one path. No path in it holds a credential."""

    path: str
    status: InspectedStatus = InspectedStatus.UNKNOWN
    cause: str | None = None
    step: int = 0
    planned_steps: int | None = None
    lr: float | None = None
    loss: float | None = None
    changes: list[Change] = field(default_factory=list)
    best: BestValue | None = None
    best_file: str | None = None
    checkpoint_file: str | None = None
    state_tables: dict[str, list[Row]] = field(default_factory=dict)
    """The description of each state in the checkpoint, by its key."""
    history_file: str | None = None
    history: History | None = None


def summarize_run(path: str) -> RunSummary:
    """Summarize the run at `path`: a directory, a checkpoint, a saved state or a history file.

    Raises:
        OSError: `path` cannot be read.
        ValueError: It is damaged, or holds no run.
    """
    summary = RunSummary(redact_url(path))
    if is_url(path) and summary.path.endswith(".jsonl"):
        with open_local_path(path) as local_copy:
            _add_history(summary, local_copy, None)
        summary.history_file = summary.path
        return summary
    location = path if is_url(path) else Path(path).expanduser()
    if isinstance(location, Path) and is_history_file(location):
        _summarize_history_file(summary, location)
        return summary
    checkpoint = resolve_checkpoint_path(location)
    has_no_checkpoint = isinstance(location, Path) and checkpoint == location
    if has_no_checkpoint and (history_path := _find_history_file(Path(location), None)):
        _summarize_history_file(summary, history_path)
    else:
        _summarize_checkpoint(
            summary, checkpoint, checkpoint.parent if isinstance(checkpoint, Path) else path
        )
    return summary


def _summarize_history_file(summary: RunSummary, path: Path) -> None:
    _add_history(summary, path, is_locked(path))
    _add_best_checkpoint(summary, path.parent, _read_run_id(path), require_in_history=True)


def _summarize_checkpoint(summary: RunSummary, checkpoint: Path | str, directory: Path | str) -> None:
    summary.checkpoint_file = redact_url(checkpoint)
    states = read_states(checkpoint)
    state = next(iter(states.values()))
    with _report_damage(summary.checkpoint_file):
        summary.state_tables = {key: describe_state(each) for key, each in states.items()}
        _add_state(summary, state)
    if isinstance(directory, Path):
        if resolve_checkpoint_path(directory) != directory and is_locked(directory):
            summary.status = InspectedStatus.LIVE
            summary.cause = None
        history_path = _find_history_file(directory, state["id"])
        if history_path := history_path or _find_history_file(
            Path(os.path.normpath(directory / "..")), state["id"]
        ):
            _add_history(summary, history_path, is_locked(history_path))
    _add_best_checkpoint(summary, directory, state["id"], require_in_history=False)


def _add_state(summary: RunSummary, state: Mapping[str, Any]) -> None:
    summary.step = state["position"]["step"]
    summary.planned_steps = get_planned_steps(state)
    summary.lr = float(max(state["rates"]["applied"]))
    summary.changes = [Change(*change) for change in state["rates"]["changes"]]
    if has_reached_length(state):
        summary.status = InspectedStatus.FINISHED
    else:
        summary.cause = "only a History file records how a run ended, and none is beside the checkpoint"


def _add_history(summary: RunSummary, path: Path, is_live: bool | None) -> None:
    """`is_live` is probed before the file is read, so that a run that ends in between is not "killed"."""
    summary.history = History.load(path)
    summary.history_file = str(path)
    data = summary.history.data
    summary.step = max(summary.step, data.end_step)
    summary.changes = data.changes
    summary.best = find_best_value(data)
    if data.lr:
        summary.lr = data.lr[-1]
    summary.loss = _compute_recent_loss(data)
    if data.status not in (None, RunStatus.RUNNING):
        summary.status = InspectedStatus(str(data.status))
        summary.cause = data.status_cause
    elif is_live or summary.status is InspectedStatus.LIVE:
        summary.status = InspectedStatus.LIVE
        summary.cause = None
    elif data.status is None:
        if summary.status is InspectedStatus.UNKNOWN:
            summary.cause = "the history file is from epochend 0.1, which recorded no status"
    elif is_live is None:
        summary.status = InspectedStatus.UNKNOWN
        summary.cause = "the run is live or was killed, and its storage has no locks that could tell"
    else:
        summary.status = InspectedStatus.KILLED
        summary.cause = "its process ended without recording a status, as on SIGKILL or a lost machine"


def _compute_recent_loss(data: HistoryData) -> float | None:
    """The median over the last 5% of the steps, and at most `_MAX_RECENT_LOSSES` of them."""
    count = min(_MAX_RECENT_LOSSES, 1 + len(data.loss) // 20)
    losses = [loss for loss in data.loss[-count - _MAX_UNREAD_LOSSES :] if not math.isnan(loss)]
    return statistics.median(losses[-count:]) if losses else None


def _add_best_checkpoint(
    summary: RunSummary, directory: Path | str, run_id: str, *, require_in_history: bool
) -> None:
    """With `require_in_history`, a best checkpoint of another branch of the run is ignored."""
    entry = find_best_checkpoint(directory)
    if entry is None or entry.score is None or entry.run != run_id:
        return
    best = BestValue(entry.score.monitor, entry.score.mode, entry.score.value, entry.step)
    # A file name holds the monitor without its punctuation.
    monitor = _find_metric_name(summary.history.data, best) if summary.history else None
    if monitor is not None or not require_in_history:
        summary.best = best._replace(monitor=monitor or best.monitor)
        summary.best_file = redact_url(entry.path)


def _find_metric_name(data: HistoryData, best: BestValue) -> str | None:
    for name in [*data.monitors, *data.metrics]:
        if (best.step, best.value) in zip(data.metric_steps[name], data.metrics[name], strict=True):
            return name
    return None


def _find_history_file(directory: Path, run_id: str | None) -> Path | None:
    """The newest history of `run_id`, or of any run, in `directory`. An archive is the last choice."""
    paths = []
    for path in directory.glob("*.jsonl"):
        with suppress(OSError, ValueError):
            if path.is_file() and run_id in (_read_run_id(path), None):
                paths.append(path)
    return max(
        paths, key=lambda path: (not re.search(r"\.\d+$", path.stem), path.stat().st_mtime), default=None
    )


def _read_run_id(path: Path) -> str:
    with path.open("rb") as stream:
        return read_header(stream, path).run_id


@contextmanager
def _report_damage(path: str) -> Iterator[None]:
    try:
        yield
    except (TypeError, ValueError, LookupError, AttributeError, OverflowError) as error:
        raise ValueError(f"{path} is damaged ({error}).") from None
