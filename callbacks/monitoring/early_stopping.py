"""Stops the run when a metric stops improving."""

from __future__ import annotations

from ...core import STOP_TRAINING, Context, Signal
from ...core.durations import DurationLike
from ...core.utils.errors import logger
from ...core.utils.validation import validate_integer
from .metric_monitor import MetricMonitor


class EarlyStopping(MetricMonitor):
    """Stops the run at the `patience`-th consecutive value of `monitor` that is no improvement.

    Args:
        monitor: A validation metric, or "loss" for the mean training loss of an epoch.
        patience: The number of consecutive values without improvement that stops the run.
        mode: "min" or "max". It defaults to "min" if `monitor` ends in "loss".
        threshold: The margin by which a value must improve on the best.
        threshold_mode: "rel" if `threshold` is a fraction of the best's magnitude, "abs" if it is absolute.
        start: A duration, such as "5%". Values that arrive before it has elapsed are ignored.
        restore_best_weights: Keep the weights that gave the best value in host memory, and restore them
            when the run ends. The last checkpoint keeps the last weights, so that a resume is exact.
        name: Distinguishes two callbacks of this class with one monitor.

    Raises:
        InvalidArgumentError: An argument is invalid, or `mode` is required and missing.
    """

    setting_names = (
        "monitor",
        "patience",
        "mode",
        "threshold",
        "threshold_mode",
        "start",
        "restore_best_weights",
    )

    def __init__(
        self,
        monitor: str,
        patience: int = 3,
        *,
        mode: str | None = None,
        threshold: float = 0.0,
        threshold_mode: str = "rel",
        start: DurationLike | None = None,
        restore_best_weights: bool = False,
        name: str | None = None,
    ) -> None:
        super().__init__(monitor, mode, threshold, threshold_mode, name, start=start)
        self.patience = validate_integer(patience, "patience", 1)
        self.restore_best_weights = restore_best_weights

    def prepare(self, ctx: Context) -> None:
        if self.restore_best_weights:
            ctx.session.require_snapshots("restore_best_weights=True")
        super().prepare(ctx)

    def begin(self, ctx: Context) -> Signal | None:
        return self._get_signal()

    def observe(self, ctx: Context, improved: bool) -> Signal | None:
        if improved:
            snapshots = ctx.session.persistent_snapshots
            previous = snapshots.pop(self.state_key, None)
            if self.restore_best_weights:
                snapshots[self.state_key] = ctx.session.snapshot_scored_weights(reuse=previous)
        return self._get_signal()

    def epoch_end(self, ctx: Context) -> Signal | None:
        signal = super().epoch_end(ctx)
        # A host ignores a stop before its minimum number of epochs, so the request is repeated.
        return signal or (self._get_signal() if ctx.host.can_stop() else None)

    def end(self, ctx: Context) -> Signal | None:
        if self.restore_best_weights and self.tracker.best is not None:
            snapshot = ctx.session.persistent_snapshots.get(self.state_key)
            if snapshot is not None:
                ctx.session.restore(snapshot)
            elif ctx.rank == 0:
                logger.warning(
                    "%s keeps the last weights: the best weights precede this resume, and the loaded state "
                    "does not contain them. Checkpoint files contain them; state_dict() does not.",
                    self.state_key,
                )
        return super().end(ctx)

    def _get_signal(self) -> Signal | None:
        return STOP_TRAINING if self.tracker.bad_value_count >= self.patience else None
