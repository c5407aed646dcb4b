"""What a history holds in memory."""

from __future__ import annotations

import math
from array import array
from bisect import bisect_left, bisect_right
from dataclasses import dataclass, field, replace
from operator import attrgetter
from typing import NamedTuple

from ....core.lr.controller import Change
from .float_array import FloatArray
from .status import RunStatus


class Stop(NamedTuple):
    """`cause` stopped the run after `step` steps."""

    step: int
    cause: str


class MetricsRecord(NamedTuple):
    """Metric values that arrived together, after `step` steps."""

    step: int
    epoch: int | None
    values: dict[str, float]
    is_partial: bool = False
    """Whether they are the means of an epoch that the end of the run cut short."""


@dataclass(eq=False)
class HistoryData:
    """The record of a run. `History` documents the fields that it exposes."""

    first_step: int = 0
    lr: FloatArray = field(default_factory=FloatArray)
    loss: FloatArray = field(default_factory=FloatArray)
    changes: list[Change] = field(default_factory=list)
    metrics: dict[str, list[float]] = field(default_factory=dict)
    metric_steps: dict[str, list[int]] = field(default_factory=dict)
    monitors: dict[str, str] = field(default_factory=dict)
    """The mode, "min" or "max", of each recorded metric that a callback monitors."""
    epoch_starts: dict[int, int] = field(default_factory=dict)
    sweep_end: int | None = None
    """The first step after the sweep of `LRFinder(apply=True)`, whose updates were undone."""
    stop: Stop | None = None
    status: RunStatus | None = None
    status_cause: str | None = None

    @property
    def end_step(self) -> int:
        """The number of steps done, including those before `first_step`."""
        return self.first_step + len(self.lr)

    def add_metric(self, name: str, step: int, value: float) -> None:
        """Append a value that arrived after `step` steps."""
        if name not in self.metrics:
            self.metrics[name] = []
            self.metric_steps[name] = []
        self.metrics[name].append(value)
        self.metric_steps[name].append(step)

    def extend_metric(self, name: str, steps: list[int], values: list[float]) -> None:
        """Append `values`, each of which arrived after the corresponding number of `steps`."""
        if len(steps) != len(values):
            raise ValueError(f"{len(steps)} steps have {len(values)} values")
        if values:
            self.metrics.setdefault(name, []).extend(values)
            self.metric_steps.setdefault(name, []).extend(steps)

    def exclude_sweep(self) -> HistoryData:
        """The record from `sweep_end` on, for reading. It is this record if no step has followed a sweep."""
        step = self.sweep_end
        if step is None or not self.first_step < step < self.end_step:
            return self
        changes = [change for change in self.changes if change.step >= step]
        data = replace(
            self,
            first_step=step,
            lr=FloatArray(),
            loss=FloatArray(),
            changes=changes,
            metrics={},
            metric_steps={},
        )
        data.lr.values.extend(self.lr.values[step - self.first_step :])
        data.loss.values.extend(self.loss.values[step - self.first_step :])
        for name, steps in self.metric_steps.items():
            index = bisect_right(steps, step)
            data.extend_metric(name, steps[index:], self.metrics[name][index:])
        return data

    def remove_last_metric(self, name: str) -> None:
        """Remove the last value of the metric `name`."""
        del self.metrics[name][-1], self.metric_steps[name][-1]
        if not self.metrics[name]:
            del self.metrics[name], self.metric_steps[name]

    def advance_to(self, step: int) -> None:
        """Make `step` the next step. Steps that were not recorded get NaN."""
        if not self.lr:
            self.first_step = step
        padding = array("d", [math.nan]) * (step - self.end_step)
        self.lr.values.extend(padding)
        self.loss.values.extend(padding)

    def truncate(self, step: int) -> list[tuple[str, float]]:
        """Remove what followed `step` steps, and the metrics at exactly `step`, which are returned."""
        del self.lr.values[step - self.first_step :], self.loss.values[step - self.first_step :]
        del self.changes[bisect_right(self.changes, step, key=attrgetter("step")) :]
        self.epoch_starts = {epoch: start for epoch, start in self.epoch_starts.items() if start < step}
        self.stop = None
        if self.sweep_end is not None and self.sweep_end > step:
            self.sweep_end = None
        boundary_metrics = []
        for name, steps in list(self.metric_steps.items()):
            values = self.metrics[name]
            index = bisect_left(steps, step)
            boundary_metrics += [(name, value) for value in values[index : bisect_right(steps, step)]]
            del values[index:], steps[index:]
            if not values:
                del self.metrics[name], self.metric_steps[name]
        return boundary_metrics

    def prepend(self, earlier: HistoryData) -> None:
        """Insert the record of the steps before `first_step`. The arrays keep their identity."""
        if self.lr or not earlier.lr:
            earlier.advance_to(self.first_step)
        self.first_step = earlier.first_step
        self.lr.values[:0] = earlier.lr.values
        self.loss.values[:0] = earlier.loss.values
        self.changes[:0] = earlier.changes
        for name, values in self.metrics.items():
            earlier.metrics.setdefault(name, []).extend(values)
            earlier.metric_steps.setdefault(name, []).extend(self.metric_steps[name])
        self.metrics = earlier.metrics
        self.metric_steps = earlier.metric_steps
        self.sweep_end = self.sweep_end or earlier.sweep_end
        self.monitors = earlier.monitors | self.monitors
        self.epoch_starts = dict(sorted((self.epoch_starts | earlier.epoch_starts).items()))
