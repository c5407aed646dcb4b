"""Distinguishes a diverging loss from a noisy one, at any scale and sign."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import Enum
from statistics import median_high
from typing import Any, NamedTuple

WINDOW_SIZE = 50
_INITIAL_LOSS_COUNT = 5
_INITIAL_CHECK_COUNT = 8
_INITIAL_OUTLIER_RATIO = 30
_MIN_RELAPSE_FRACTION = 0.6
"""The fraction of the total decrease that a relapse must undo."""
_MAX_STALL_NOISE = 0.25
"""The largest ratio of noise to level at which a stall is detected."""


class Anomaly(Enum):
    """What is wrong with a step. The value is a description, to be formatted with the loss."""

    NONFINITE_LOSS = "a loss of {}"
    NONFINITE_STATE = "a training state that is not finite"
    LEAP = "a leap of the loss to {:.4g}"
    SPIKE = "a loss spike to {:.4g}"
    RELAPSE = "a relapse of the loss to {:.4g}"
    STALL = "a stall after an early loss spike"
    INITIAL_OUTLIER = "an outlier among the first losses"


class Threshold(NamedTuple):
    """An anomaly is `steps` consecutive losses that deviate by these multiples of the noise and the scale."""

    steps: int
    noise_multiple: float
    scale_multiple: float

    def compute_height(self, noise: float, scale: float) -> float:
        """The deviation that a loss must exceed."""
        return max(self.noise_multiple * noise, self.scale_multiple * scale)


_LEAP = Threshold(1, 20, 3)
_SPIKE = Threshold(3, 4, 0.5)
_RELAPSE = Threshold(10, 1, 0.1)
_STALL = Threshold(20, 8, 0.25)


@dataclass
class SpikeDetector:
    """Compares each finite loss with the preceding ones. `tolerance` multiplies every threshold.

    The *level* is the median of the recent losses, and the *noise* is the distance from there to their ninth
    decile. The *scale* is the magnitude of the initial level, or the decrease since then if that is larger.
    """

    recent_losses: list[float] = field(default_factory=list)
    elevated_losses: list[float] = field(default_factory=list)
    """The latest losses while they may be the start of an anomaly. They do not count as noise yet."""
    spike_count: int = 0
    relapse_count: int = 0
    initial_losses: list[float] = field(default_factory=list)
    initial_level: float = 0.0
    best_level: float = 0.0
    has_checked_start: bool = False
    """Whether the checks that look back at the start of the run are over."""

    def is_typical(self, loss: float, tolerance: float = 1.0) -> bool:
        """Whether `loss` is so near the best level that it is within every threshold, at any noise."""
        margin = tolerance * max(abs(self.initial_level), self.initial_level - self.best_level)
        return -_LEAP.scale_multiple * margin <= loss - self.best_level <= _RELAPSE.scale_multiple * margin

    def is_leap(self, loss: float, tolerance: float = 1.0) -> bool:
        """Whether `loss` alone is an anomaly."""
        if not self.recent_losses:
            return False
        level, noise = _compute_level_and_noise(self.recent_losses)
        scale = max(abs(self.initial_level), self.initial_level - min(self.best_level, level))
        # In both directions, since a negative loss that is multiplied decreases.
        return abs(loss - level) > tolerance * _LEAP.compute_height(noise, scale) > 0

    def add_loss(self, loss: float, tolerance: float = 1.0) -> Anomaly | None:
        """Returns the anomaly that `loss` completes, or else adds it to the statistics."""
        if self.recent_losses and (anomaly := self._classify_loss(loss, tolerance)):
            return anomaly
        self.elevated_losses.append(loss)
        if self.spike_count or self.relapse_count:
            return None
        self.recent_losses += self.elevated_losses
        del self.recent_losses[:-WINDOW_SIZE]
        self.elevated_losses = []
        if len(self.initial_losses) < _INITIAL_LOSS_COUNT:
            self._set_initial_losses(self.recent_losses)
            self.best_level = self.initial_level
        if self.has_checked_start:
            return None
        if len(self.recent_losses) == _INITIAL_CHECK_COUNT:
            return self._check_initial_losses(tolerance)
        return self._check_stall(tolerance) if len(self.recent_losses) == WINDOW_SIZE else None

    def create_restored(self, earlier: SpikeDetector) -> SpikeDetector:
        """The detector for a run that was restored to the weights at which `earlier` was copied."""
        losses = earlier.recent_losses or self.initial_losses
        return SpikeDetector(
            recent_losses=list(losses),
            initial_losses=self.initial_losses,
            initial_level=self.initial_level,
            best_level=median_high(losses or [0.0]),
            has_checked_start=self.has_checked_start,
        )

    def is_level_shift(self, loss: float) -> bool:
        """Whether the loss rose to `loss` at once, as it does on harder data, and not progressively."""
        level = _compute_level_and_noise(self.recent_losses)[0]
        return bool(self.elevated_losses) and loss - level < 4 * (self.elevated_losses[0] - level)

    def state_dict(self) -> dict[str, Any]:
        """The statistics as plain data."""
        return {
            "recent": list(self.recent_losses),
            "suspects": list(self.elevated_losses),
            "spiked": self.spike_count,
            "relapsed": self.relapse_count,
            "opening": list(self.initial_losses),
            "first": self.initial_level,
            "best": self.best_level,
            "looked_back": self.has_checked_start,
        }

    @classmethod
    def from_state_dict(cls, state: Mapping[str, Any]) -> SpikeDetector:
        """The detector that `state_dict` described."""
        return cls(
            recent_losses=list(state["recent"]),
            elevated_losses=list(state["suspects"]),
            spike_count=state["spiked"],
            relapse_count=state["relapsed"],
            initial_losses=list(state["opening"]),
            initial_level=state["first"],
            best_level=state["best"],
            has_checked_start=state["looked_back"],
        )

    def _set_initial_losses(self, losses: list[float]) -> None:
        self.initial_losses = losses[:_INITIAL_LOSS_COUNT]
        self.initial_level = median_high(self.initial_losses or [0.0])

    def _classify_loss(self, loss: float, tolerance: float) -> Anomaly | None:
        level, noise = _compute_level_and_noise(self.recent_losses)
        self.best_level = min(self.best_level, level)
        decrease = self.initial_level - self.best_level
        scale = max(abs(self.initial_level), decrease)
        if not (scale or noise):
            return None
        margin = tolerance * scale
        if (
            level - _LEAP.scale_multiple * margin
            <= loss
            <= self.best_level + _RELAPSE.scale_multiple * margin
        ):
            self.spike_count = 0  # the common case, which is within every threshold
            self.relapse_count = 0
            return None
        if self.is_leap(loss, tolerance):
            return Anomaly.LEAP
        is_spike = loss - level > tolerance * _SPIKE.compute_height(noise, scale)
        relapse_height = max(_RELAPSE.compute_height(noise, scale), _MIN_RELAPSE_FRACTION * decrease)
        is_relapse = loss - self.best_level > tolerance * relapse_height
        self.spike_count = self.spike_count + 1 if is_spike else 0
        self.relapse_count = self.relapse_count + 1 if is_relapse else 0
        if self.spike_count >= _SPIKE.steps:
            return Anomaly.SPIKE
        return Anomaly.RELAPSE if self.relapse_count >= _RELAPSE.steps else None

    def _check_initial_losses(self, tolerance: float) -> Anomaly | None:
        """The first losses have no predecessors, so they are compared with their two successors."""
        magnitudes = [abs(loss) for loss in self.recent_losses]
        for count in range(1, _INITIAL_LOSS_COUNT + 1):
            successor = max(magnitudes[count : count + 2])
            if magnitudes[count - 1] > tolerance * _INITIAL_OUTLIER_RATIO * successor > 0:
                self.elevated_losses = self.recent_losses[:-1]
                self._set_initial_losses([])
                self.has_checked_start = True
                return Anomaly.INITIAL_OUTLIER
        return None

    def _check_stall(self, tolerance: float) -> Anomaly | None:
        """Once the noise is known: detect an early spike after which the loss is no lower than at first."""
        self.has_checked_start = True
        early = self.recent_losses[: -_STALL.steps]
        late = self.recent_losses[-_STALL.steps :]
        level, noise = _compute_level_and_noise(late)
        limit = max(level, early[0]) + tolerance * _STALL.compute_height(noise, abs(level))
        if max(early) <= limit or level < early[0] - noise or noise > _MAX_STALL_NOISE * abs(level):
            return None
        spike_index = next(index for index, loss in enumerate(early) if loss > limit)
        self.elevated_losses = self.recent_losses[spike_index:-1]
        self._set_initial_losses(late)  # the real ones contain the spike, and these have the same level
        return Anomaly.STALL


def _compute_level_and_noise(losses: list[float]) -> tuple[float, float]:
    """With few losses, the noise is their largest magnitude."""
    ordered = sorted(losses)
    count = len(ordered)
    level = ordered[count // 2]
    if count < _INITIAL_LOSS_COUNT:
        return level, max(map(abs, ordered))
    return level, ordered[count * 9 // 10] - level
