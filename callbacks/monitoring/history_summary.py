"""Selects the points, events and metrics of a history that a chart shows."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Collection, Iterable, Sequence
from string import ascii_uppercase
from typing import NamedTuple

from .recording.data import HistoryData
from .recording.status import RunStatus

MAX_LABELS = 10
_MAX_METRICS = 3
_RUNTIME_SUFFIXES = ("runtime", "_per_second", "_per_sec", "_time", "flos", "tokens_seen", "epoch")
_LOG_SCALE_RATIO = 30


class Event(NamedTuple):
    """A change, an action or the early end of a run."""

    step: int
    kind: str
    """The callback that caused it, without the details that differ between its events."""
    text: str


class BestValue(NamedTuple):
    """The best value of the metric `monitor`, which arrived after `step` steps."""

    monitor: str
    mode: str
    value: float
    step: int


def downsample(values: Sequence[float], max_points: int) -> list[int]:
    """About `max_points` indices of finite values, including each interval's minimum and maximum."""
    interval_size = 1 if len(values) <= max_points else 2 * len(values) // max_points + 1
    indices = {index for index in (0, len(values) - 1) if values and math.isfinite(values[index])}
    for start in range(0, len(values), interval_size):
        interval = values[start : start + interval_size]
        finite = interval if math.isfinite(sum(interval)) else list(filter(math.isfinite, interval))
        if finite:
            indices |= {start + interval.index(min(finite)), start + interval.index(max(finite))}
    return sorted(indices)


def needs_log_scale(losses: Collection[float]) -> bool:
    """Whether the finite `losses` are positive, and span a range that would flatten a linear chart."""
    return bool(losses) and 0 < min(losses) * _LOG_SCALE_RATIO < max(losses)


def get_end_event(data: HistoryData) -> Event | None:
    """The stop, failure or preemption that ended the run."""
    if data.status in (RunStatus.FAILED, RunStatus.PREEMPTED):
        return Event(data.end_step, data.status, f"{data.status}: {data.status_cause}")
    if data.stop is not None:
        return Event(data.stop.step, RunStatus.STOPPED, f"stopped by {data.stop.cause}")
    return None


def list_events(data: HistoryData) -> list[Event]:
    """The run's changes and actions in order, and then its end event."""
    events = [
        Event(step, cause.partition(":")[0], f"{cause} (x{new / old:.3g})" if old and new != old else cause)
        for step, old, new, cause in data.changes
    ]
    end_event = get_end_event(data)
    return events if end_event is None else [*events, end_event]


def select_labelled_events(data: HistoryData, max_count: int = MAX_LABELS) -> list[Event]:
    """At most `max_count` events: the end, the first of each kind, and then those of the rarer kinds."""
    events = list_events(data)
    counts = Counter(event.kind for event in events)
    first_indices = {event.kind: index for index, event in reversed(list(enumerate(events)))}
    candidates = [len(events) - 1] if get_end_event(data) else []
    candidates += sorted(first_indices.values())
    max_kind_count = max_count if len(events) <= max_count else max_count // 2
    candidates += [index for index, event in enumerate(events) if counts[event.kind] <= max_kind_count]
    selected = [events[index] for index in sorted(list(dict.fromkeys(candidates))[:max_count])]
    selected_counts = Counter(event.kind for event in selected)
    for index, event in enumerate(selected):
        if selected_counts.pop(event.kind, math.inf) < counts[event.kind]:
            selected[index] = event._replace(text=f"{event.text}, first of {counts[event.kind]:,}")
    return selected


def label_events(histories: Collection[HistoryData]) -> tuple[list[list[Event]], dict[int, str]]:
    """The labelled events of each history, and a letter for each step that has one."""
    max_count = max(1, min(MAX_LABELS, 2 * MAX_LABELS // max(1, len(histories))))
    events = [select_labelled_events(data, max_count) for data in histories]
    steps = sorted({event.step for each in events for event in each})
    return events, dict(zip(steps, ascii_uppercase, strict=False))


def select_metrics(histories: Collection[HistoryData]) -> list[str]:
    """Every monitored metric, then losses, then other metrics that measure no time, up to three in all."""
    monitored = _deduplicate(name for data in histories for name in data.monitors)
    has_step_loss = any(any(map(math.isfinite, data.loss)) for data in histories)
    others = [
        name
        for name in _deduplicate(name for data in histories for name in data.metrics)
        if name not in monitored
        and not name.endswith(_RUNTIME_SUFFIXES)
        and not (name == "loss" and has_step_loss)
    ]
    others.sort(key=lambda name: (not name.endswith("loss"), not name.startswith(("val", "eval"))))
    return monitored + others[: max(0, _MAX_METRICS - len(monitored))]


def find_best_value(data: HistoryData) -> BestValue | None:
    """The first best value of the first monitored metric, or without a monitor of a validation loss."""
    data = data.exclude_sweep()
    losses = (name for name in data.metrics if name.startswith(("val", "eval")) and name.endswith("loss"))
    for name, mode in (data.monitors or dict.fromkeys(losses, "min")).items():
        values = data.metrics.get(name, [])
        if comparable := [value for value in values if not math.isnan(value)]:
            best = min(comparable) if mode == "min" else max(comparable)
            return BestValue(name, mode, best, data.metric_steps[name][values.index(best)])
    return None


def _deduplicate(names: Iterable[str]) -> list[str]:
    return list(dict.fromkeys(names))
