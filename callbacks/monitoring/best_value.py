"""Decides whether a metric has improved."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any

from ...core.utils.errors import InvalidArgumentError
from ...core.utils.serialization import encode_float
from ...core.utils.validation import validate_nonnegative


class BestValueTracker:
    """Tracks a metric's best value, and counts the consecutive values that did not improve on it.

    Args:
        monitor: The metric's name.
        mode: "min" or "max". It defaults to "min" if `monitor` ends in "loss".
        threshold: The margin by which a value must improve on the best.
        threshold_mode: "rel" if `threshold` is a fraction of the best's magnitude, "abs" if it is absolute.

    Raises:
        InvalidArgumentError: An argument is invalid, or `mode` is required and missing.
    """

    def __init__(
        self, monitor: str, mode: str | None, threshold: float = 0.0, threshold_mode: str = "rel"
    ) -> None:
        if not isinstance(monitor, str) or not monitor:
            raise InvalidArgumentError(
                "monitor", f'monitor must name a metric, such as "val_loss"; got {monitor!r}.'
            )
        if mode is None and monitor.lower().endswith("loss"):
            mode = "min"
        if mode not in ("min", "max"):
            raise InvalidArgumentError(
                "mode",
                f'monitor={monitor!r} needs mode="min" if lower is better, or mode="max" if higher is; '
                f"got mode={mode!r}.",
            )
        if threshold_mode not in ("rel", "abs"):
            raise InvalidArgumentError(
                "threshold_mode", f'threshold_mode must be "rel" or "abs"; got {threshold_mode!r}.'
            )
        self.mode = mode
        self.threshold = validate_nonnegative(threshold, "threshold")
        self.threshold_mode = threshold_mode
        self.best: float | None = None
        self.bad_value_count = 0

    def observe(self, value: float) -> bool:
        """Process a new value. Returns whether it is the new best, which NaN never is."""
        if self._is_improvement(value):
            self.reset(value)
            return True
        self.bad_value_count += 1
        return False

    def reset(self, best: float | None = None) -> None:
        """Set the best value to `best`, and `bad_value_count` to 0."""
        self.best = best
        self.bad_value_count = 0

    def state_dict(self) -> dict[str, Any]:
        """The best value, the count, and the mode that they are valid for."""
        return {
            "best": None if self.best is None else encode_float(self.best),
            "bad": self.bad_value_count,
            "mode": self.mode,
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Load the result of `state_dict`. A state of the other mode resets the tracker."""
        self.reset()
        if state["mode"] == self.mode:
            self.best = None if state["best"] is None else float(state["best"])
            self.bad_value_count = state["bad"]

    def _is_improvement(self, value: float) -> bool:
        best = self.best
        if best is None:
            return not math.isnan(value)
        scale = abs(best) if self.threshold_mode == "rel" and math.isfinite(best) else 1.0
        gain = best - value if self.mode == "min" else value - best
        return gain > self.threshold * scale
