"""Derives a clipping threshold from recent gradient norms."""

from __future__ import annotations

import math
from dataclasses import dataclass, field
from typing import Any

from ...core.utils.errors import InvalidArgumentError
from ...core.utils.validation import validate_nonnegative

_WINDOW_SIZE = 50
_QUANTILE = 0.9
_MULTIPLIER = 2.0


@dataclass
class ClipThreshold:
    """A multiple of the ninth decile of the last 50 norms. It is infinite until there is a norm."""

    value: float = math.inf
    decile: float = 0.0
    norms: list[float] = field(default_factory=list)

    def add_norm(self, norm: float) -> None:
        """Add `norm`, limited to `value` so that an outlier cannot raise the threshold to its own level.

        Zero and non-finite norms are ignored: a threshold of 0 or NaN would never recover.
        """
        if 0 < norm < math.inf:
            self.norms.append(min(norm, self.value))
            del self.norms[:-_WINDOW_SIZE]

    def update(self, tolerance: float) -> None:
        """Recompute `value`. The multiplier is up to twice as large while the window has few norms."""
        if count := len(self.norms):
            self.decile = sorted(self.norms)[int((count - 1) * _QUANTILE)]
            self.value = tolerance * _MULTIPLIER * (1 + 1 / count) * self.decile

    def compute_factor(self, norm: Any) -> Any:
        """The gradient's multiplier for `norm`, a float or a tensor on a device.

        Above the threshold the clipped norm is `max(value**2 / norm, decile)`. It is continuous at the
        threshold, and a large outlier gets a typical norm, which a run at its highest stable rate needs.
        """
        if self.value == math.inf:
            return 1.0
        floor = min(1.0, self.decile / self.value)
        if type(norm) is float:
            ratio = self.value / norm if norm > self.value else 1.0
            return ratio * max(ratio, floor)
        ratio = (self.value / norm).clip(max=1.0)
        return ratio * ratio.clip(min=floor)


def validate_tolerance(value: Any) -> float:
    """`value` as a multiplier of a guard's thresholds: positive, and possibly infinite."""
    tolerance = math.inf if value == math.inf else validate_nonnegative(value, "tolerance")
    if not tolerance:
        raise InvalidArgumentError(
            "tolerance", "tolerance must be above 0; got 0. The default is 1, and more raises the thresholds."
        )
    return tolerance
