"""The base class of callbacks that monitor one metric."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from enum import StrEnum
from functools import partial
from typing import Any

from ...core import Callback, Context, Signal
from ...core.durations import Duration, DurationLike, parse_duration
from ...core.utils.errors import format_suggestion
from .best_value import BestValueTracker

_EPOCH_LOSS_HINT = " It is the mean of an epoch, so it needs a run with epochs and a loss from each step."


class MetricSource(StrEnum):
    """The event from which a monitor takes its values."""

    VALIDATION = "validation"
    EPOCH = "epoch"


def get_metric_alias(monitor: str) -> str:
    """The name "val_x" for transformers' name "eval_x". Any other name is returned unchanged."""
    return f"val_{monitor.removeprefix('eval_')}" if monitor.startswith("eval_") else monitor


class MetricMonitor(Callback):
    """Passes each new value of `monitor` to `observe` once, and raises if the run does not produce it.

    A metric that validations report is taken from validations only, and any other from complete epochs.
    A monitor named "eval_x" reads "val_x" if the run produces no "eval_x".

    Args:
        monitor: The metric's name.
        mode: See `BestValueTracker`.
        threshold: See `BestValueTracker`.
        threshold_mode: See `BestValueTracker`.
        name: Distinguishes two callbacks of one class and monitor.
        owner: The callback that error messages name. The default is the class name.
        start: Values that arrive before this duration has elapsed are ignored.

    Raises:
        InvalidArgumentError: An argument is invalid.
    """

    sits_out_trials = True
    metric_lockstep = True
    monitor: str

    def __init__(
        self,
        monitor: str,
        mode: str | None,
        threshold: float,
        threshold_mode: str,
        name: str | None,
        owner: str = "",
        *,
        start: DurationLike | None = None,
    ) -> None:
        self.tracker = BestValueTracker(monitor, mode, threshold, threshold_mode)
        self.monitor = monitor
        self.mode = self.tracker.mode
        self.threshold = self.tracker.threshold
        self.threshold_mode = threshold_mode
        self.name = name
        self.start = None if start is None else parse_duration(start, "start")
        self._owner = owner or type(self).__name__
        self._alias = get_metric_alias(monitor)
        self._metric_name: str | None = None
        """`monitor` or its alias, once the run has produced a value under that name."""
        self._source: MetricSource | None = None
        self._seen_names: set[str] = set()
        self._pending_start: Duration | None = None
        """`start` in the unit of a counter of `Progress`, until it is reached."""
        self._is_sweeping = False
        self._sweep_epoch: int | None = None
        """The epoch in which a learning-rate sweep ended. Its means include the sweep's steps."""

    @property
    def reads_epoch_loss(self) -> bool:
        return self.monitor == "loss"

    def observe(self, ctx: Context, improved: bool) -> Signal | None:
        """React to a value that `tracker` has just processed."""

    def prepare(self, ctx: Context) -> None:
        was_sweeping = self._is_sweeping
        self._is_sweeping = any(each.suspends_callbacks for each in ctx.callbacks)
        if was_sweeping and not self._is_sweeping:
            self._sweep_epoch = ctx.epoch
        self._seen_names = set()
        self._pending_start = None if self.start is None else _resolve_start(self.start, ctx)
        declared_names = ctx.host.metric_names
        if declared_names is None or any(each.listens_to("epoch_metrics") for each in ctx.callbacks):
            return
        if self._find_metric_name(declared_names) is None:
            self._require_metric(declared_names)

    def eval_end(self, ctx: Context) -> Signal | None:
        if metric_name := self._find_metric_name(ctx.metrics):
            return self._process_value(ctx, metric_name, MetricSource.VALIDATION)
        self._seen_names.update(ctx.metrics)
        # Another validation at this step may still report it, so the check is deferred.
        if self._source is None and ctx.metrics and (not ctx.host.has_epochs or self._is_misspelled()):
            ctx.defer(partial(self._require_metric, self._seen_names))
        return None

    def epoch_end(self, ctx: Context) -> Signal | None:
        if ctx.cut_short or self._source is MetricSource.VALIDATION:
            return None
        if metric_name := self._find_metric_name(ctx.metrics):
            return self._process_value(ctx, metric_name, MetricSource.EPOCH)
        self._seen_names.update(ctx.metrics)
        has_seen_all_names = bool(ctx.from_validation) or ctx.host.validates is False
        may_arrive_later = "val" in self.monitor.lower()  # "val_accuracy" is not a misspelled "accuracy"
        if has_seen_all_names or (not may_arrive_later and self._is_misspelled()):
            self._require_metric(self._seen_names)
        return None

    def end(self, ctx: Context) -> Signal | None:
        was_never_validated = ctx.host.validates is None and not ctx.resumed
        could_validate = ctx.epoch > 0 or (not ctx.host.has_epochs and 0 < ctx.step == ctx.length.steps)
        if was_never_validated and could_validate and ctx.stop_cause is None:
            self._require_metric(self._seen_names)
        return None

    def state_dict(self) -> dict[str, Any]:
        source = None if self._source is None else self._source.value
        return {
            **self.tracker.state_dict(),
            "source": source,
            "metric": self._metric_name,
            "sweep_epoch": self._sweep_epoch,
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.tracker.load_state_dict(state)
        self._source = None if state["source"] is None else MetricSource(state["source"])
        self._metric_name = state.get("metric", None if self._source is None else self.monitor)
        self._is_sweeping = False
        self._sweep_epoch = state.get("sweep_epoch")

    def _find_metric_name(self, names: Collection[str]) -> str | None:
        if self.monitor in names:
            return self.monitor
        return self._alias if self._alias in names and self._metric_name != self.monitor else None

    def _process_value(self, ctx: Context, metric_name: str, source: MetricSource) -> Signal | None:
        if metric_name != self._metric_name and self._metric_name is not None:
            self.tracker.reset()  # the run does produce `monitor`, so the alias was another metric
        self._metric_name = metric_name
        self._source = source
        if source is MetricSource.EPOCH and ctx.epoch == self._sweep_epoch:
            return None
        if self._pending_start is not None:
            if not _has_elapsed(self._pending_start, ctx):
                return None
            self._pending_start = None
        return self.observe(ctx, self.tracker.observe(ctx.metrics[metric_name]))

    def _is_misspelled(self) -> bool:
        return bool(format_suggestion(self.monitor, self._seen_names, min_similarity=0.8))

    def _require_metric(self, produced_names: Collection[str]) -> None:
        """Raise, unless a value of the metric has been seen."""
        if self._source is not None:
            return
        listed_names = ", ".join(sorted({*produced_names, "loss"} - {self.monitor})) or "nothing"
        hint = _EPOCH_LOSS_HINT if self.monitor == "loss" else format_suggestion(self.monitor, produced_names)
        raise ValueError(
            f"{self._owner} monitors {self.monitor!r}, which this run does not produce.{hint} "
            f"It produces: {listed_names}."
        )


def _resolve_start(start: Duration, ctx: Context) -> Duration:
    """Convert `start` to steps, unless it is in a clock's unit or in whole epochs of unknown length."""
    start = ctx.length.resolve(start)
    if start.unit in ("samples", "tokens", "seconds"):
        ctx.use_clock(start.unit, exact=False)
        return start
    is_whole_epochs = start.unit == "epochs" and isinstance(start.amount, int)
    if is_whole_epochs and ctx.host.has_epochs and ctx.length.get_epoch_size(0) is None:
        return start
    return Duration(ctx.length.to_steps(start), "steps")


def _has_elapsed(duration: Duration, ctx: Context) -> bool:
    progress = ctx.progress if duration.unit in ("steps", "epochs") else ctx.read_clocks()
    return bool(getattr(progress, duration.unit) >= duration.amount)
