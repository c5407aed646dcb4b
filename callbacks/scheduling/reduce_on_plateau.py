"""Reduces the learning rate when a metric stops improving."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from ...core import Context
from ...core.durations import DurationLike
from ...core.utils.errors import InvalidArgumentError
from ...core.utils.validation import validate_integer, validate_nonnegative
from ..monitoring.metric_monitor import MetricMonitor


class ReduceOnPlateau(MetricMonitor):
    """Multiplies the learning rate by `factor` at the `patience`-th consecutive value that is no improvement.

    The next `cooldown` values do not count. Under a schedule the reduction applies to the curve's peak.

    Args:
        monitor: A validation metric, or "loss" for the mean training loss of an epoch.
        factor: The multiplier, above 0 and below 1.
        patience: The number of consecutive values without improvement that triggers a reduction.
        cooldown: The number of values after a reduction that do not count.
        min_lr: The lowest learning rate that a reduction sets.
        mode: "min" or "max". It defaults to "min" if `monitor` ends in "loss".
        threshold: The margin by which a value must improve on the best.
        threshold_mode: "rel" if `threshold` is a fraction of the best's magnitude, "abs" if it is absolute.
        start: A duration, such as "5%". Values that arrive before it has elapsed are ignored.
        name: Distinguishes two callbacks of this class with one monitor.

    Raises:
        InvalidArgumentError: An argument is invalid, or `mode` is required and missing.
    """

    setting_names = (
        "monitor",
        "factor",
        "patience",
        "cooldown",
        "min_lr",
        "mode",
        "threshold",
        "threshold_mode",
        "start",
    )

    def __init__(
        self,
        monitor: str,
        factor: float = 0.1,
        patience: int = 10,
        *,
        cooldown: int = 0,
        min_lr: float = 0.0,
        mode: str | None = None,
        threshold: float = 0.0,
        threshold_mode: str = "rel",
        start: DurationLike | None = None,
        name: str | None = None,
    ) -> None:
        super().__init__(monitor, mode, threshold, threshold_mode, name, start=start)
        self.factor = validate_nonnegative(factor, "factor")
        if not 0 < self.factor < 1:
            raise InvalidArgumentError(
                "factor", f"factor must be above 0 and below 1, such as 0.5; got {factor!r}."
            )
        self.patience = validate_integer(patience, "patience", 1)
        self.cooldown = validate_integer(cooldown, "cooldown")
        self.min_lr = validate_nonnegative(min_lr, "min_lr")
        self._values_since_reduction: int | None = None

    def prepare(self, ctx: Context) -> None:
        ctx.session.require_lr_control(type(self).__name__)
        super().prepare(ctx)

    def observe(self, ctx: Context, improved: bool) -> None:
        tracker = self.tracker
        if self._values_since_reduction is not None:
            self._values_since_reduction += 1
            if self._values_since_reduction <= self.cooldown:
                tracker.reset(tracker.best)
        if tracker.bad_value_count >= self.patience:
            tracker.reset(tracker.best)
            self._values_since_reduction = 0
            if (lr := ctx.session.get_learning_rate()) > self.min_lr:
                ctx.session.set_learning_rate(max(lr * self.factor, self.min_lr))

    def state_dict(self) -> dict[str, Any]:
        return {**super().state_dict(), "since_cut": self._values_since_reduction}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        super().load_state_dict(state)
        self._values_since_reduction = state["since_cut"]
