"""Adds losses, metrics and changes to a history's data and to its file."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Mapping
from functools import partial
from typing import Any

from ....core import Context
from ....core.lr.controller import Change
from .data import HistoryData, MetricsRecord, Stop
from .status import Outcome
from .writer import HistoryWriter

_MAX_HELD_STEPS = 256
_MAX_HELD_SCALARS = 1 << 14


class Recorder:
    """Records a run from one `begin` on. Values on a device are read together with the epoch's losses.

    Args:
        data: The record so far.
        writer: The open file, if this rank has one.
        monitors: The mode of each metric that a callback monitors.
        boundary_metrics: Metrics of the step that the run resumes from, which may have arrived after its
            state was saved. Each is replaced if the run produces it again, and kept otherwise.
    """

    def __init__(
        self,
        data: HistoryData,
        writer: HistoryWriter | None,
        monitors: Mapping[str, str],
        boundary_metrics: Iterable[MetricsRecord],
    ) -> None:
        self._data = data
        self._writer = writer
        self._monitors = monitors
        self._boundary_metrics = list(boundary_metrics)
        self._read_held_values: Callable[[], None] | None = None
        """Set while a value may still be on a device."""
        self._held_scalar_counts: Counter[str] = Counter()
        self._first_held_step = 0
        for metrics in self._boundary_metrics:
            self._store_metrics(metrics)

    def add_change(self, change: Change) -> None:
        """Record a change of the learning rate, or another action."""
        self._data.changes.append(change)
        if self._writer is not None:
            step, old, new, cause = change
            self._writer.write_record(
                {"type": "change", "step": step, "old": old, "new": new, "cause": cause}
            )

    def add_sweep_end(self, step: int) -> None:
        """Record that the first `step` steps were a learning-rate sweep, which has been undone."""
        self._data.sweep_end = step
        if self._writer is not None:
            self._writer.write_record({"type": "sweep", "step": step})

    def add_stop(self, stop: Stop) -> None:
        """Record that a callback stopped the run."""
        self._write_boundary_metrics()
        self._data.stop = stop
        if self._writer is not None:
            self._writer.write_record({"type": "stop", "step": stop.step, "cause": stop.cause})

    def add_metrics(self, metrics: MetricsRecord) -> None:
        """Record values that are in host memory."""
        if not self._held_scalar_counts.keys().isdisjoint(metrics.values):
            self.read_held_values()  # the values of one name stay in order
        self._resolve_boundary(metrics.step, metrics.values)
        self._store_metrics(metrics)
        self._write_metrics(metrics)

    def add_scalar(self, ctx: Context, name: str, value: Any) -> None:
        """Record a logged value, which may be on a device."""
        step = ctx.progress.steps
        held_counts = self._held_scalar_counts
        self._resolve_boundary(step, (name,))
        if type(value) is float and name not in held_counts:
            self._commit_scalar(step, name, value)
            return
        if not held_counts:
            self._first_held_step = step
        held_counts[name] += 1
        self._read_later(ctx, value, partial(self._receive_scalar, step, name))
        # Losses on a device trigger a read before either limit; a run with none needs its own.
        if step - self._first_held_step > _MAX_HELD_STEPS or held_counts[name] >= _MAX_HELD_SCALARS:
            self.read_held_values()

    def add_held_loss(self, ctx: Context, loss: Any) -> None:
        """Record the present step's loss as NaN, and as the value of `loss`, if any, once that is read."""
        self._data.loss.values.append(math.nan)
        if loss is not None:
            self._read_later(ctx, loss, partial(self._receive_loss, ctx.step))

    def confirm_progress(self, step: int) -> None:
        """Declare that the run has made `step` steps, so it will not produce earlier metrics again."""
        self._resolve_boundary(step, ())

    def read_held_values(self) -> None:
        """Read the values that are still on a device."""
        read = self._read_held_values
        self._read_held_values = None
        if read is not None:
            read()

    def close(self, outcome: Outcome) -> None:
        """Record how the run ended, and release the file."""
        self._data.status, self._data.status_cause = outcome
        try:
            self._write_boundary_metrics()
        finally:
            if self._writer is not None:
                self._writer.close(outcome)

    def _read_later(self, ctx: Context, value: Any, receive: Callable[[float], None]) -> None:
        self._read_held_values = ctx.read_held_values
        ctx.read_later(value, receive)

    def _receive_loss(self, step: int, loss: float) -> None:
        self._data.loss.values[step - self._data.first_step] = loss
        if self._writer is not None:
            self._writer.write_batched_value(None, step, loss)

    def _receive_scalar(self, step: int, name: str, value: float) -> None:
        self._held_scalar_counts[name] -= 1
        if not self._held_scalar_counts[name]:
            del self._held_scalar_counts[name]
        self._commit_scalar(step, name, value)

    def _commit_scalar(self, step: int, name: str, value: float) -> None:
        self._data.add_metric(name, step, value)
        if self._writer is not None:
            self._writer.write_batched_value(name, step, value)

    def _store_metrics(self, metrics: MetricsRecord) -> None:
        for name, value in metrics.values.items():
            self._data.add_metric(name, metrics.step, value)
            if name in self._monitors:
                self._data.monitors[name] = self._monitors[name]

    def _write_metrics(self, metrics: MetricsRecord) -> None:
        if self._writer is not None and metrics.values:
            monitors = {name: mode for name, mode in self._monitors.items() if name in metrics.values}
            self._writer.write_metrics(metrics, monitors)

    def _resolve_boundary(self, step: int, names: Collection[str]) -> None:
        """Drop the boundary metrics that `names`, which arrive after `step` steps, replace."""
        if not self._boundary_metrics:
            return
        has_advanced = step > self._boundary_metrics[0].step
        for metrics in self._boundary_metrics:
            # An epoch that the run continues will report its complete means.
            for name in list(metrics.values):
                if metrics.is_partial if has_advanced else name in names:
                    del metrics.values[name]
                    self._data.remove_last_metric(name)
        if has_advanced:
            self._write_boundary_metrics()

    def _write_boundary_metrics(self) -> None:
        for metrics in self._boundary_metrics:
            self._write_metrics(metrics)
        self._boundary_metrics = []
