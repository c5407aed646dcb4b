"""Analyzes the losses of a learning-rate sweep. No rule depends on the scale or sign of the loss."""

from __future__ import annotations

import math
from dataclasses import dataclass, field
from itertools import pairwise
from statistics import fmean, median

_MIN_LOSSES_FOR_DIVERGENCE = 6
_MIN_LOSSES_FOR_SUGGESTION = 12
_HALF_PRECISION_ERROR = 0.005
_MAX_RATIO_TO_HALF_DECREASE = 100
_MIN_DEPTH_TO_NOISE = 1.5
_MAX_VALLEY_RATIO = 40
_STATELESS_MARGIN = 2.3
_STATEFUL_MARGIN = 5.6


class NoSuggestionError(Exception):
    """The losses do not indicate a learning rate. The message gives the reason."""


@dataclass
class Sweep:
    """The finite losses of one sweep, each with the rate of the update that followed it."""

    rates: list[float] = field(default_factory=list)
    losses: list[float] = field(default_factory=list)
    initial_loss: float | None = None
    """The loss at the initial weights, if an earlier sweep has measured it."""

    def get_early_losses(self) -> list[float]:
        """The first half of the losses. In the coarse sweep their rates are too low to move the weights."""
        return self.losses[: (len(self.losses) - self.count_diverged_losses()) // 2 + 1]

    def count_diverged_losses(self) -> int:
        """The number of trailing losses that have diverged: 0, 1 or 2.

        Two must exceed all earlier losses by twice their range. A single one must exceed them by 20 times
        the range; it counts because a network with dead units returns to its initial loss afterwards.
        """
        for count, range_multiplier in ((2, 2), (1, 20)):
            if len(earlier := self.losses[:-count]) >= _MIN_LOSSES_FOR_DIVERGENCE:
                highest = max(earlier)
                spread = max(highest - min(earlier), _HALF_PRECISION_ERROR * abs(highest))
                if min(self.losses[-count:]) - highest > range_multiplier * spread:
                    return count
        return 0

    def find_upper_bound(self, has_diverged: bool) -> float:
        """From the coarse sweep: the highest rate for the fine sweep.

        It is the rate at which the loss diverged. A bounded loss may diverge late or never, so the result is
        also at most 100 times the rate at which the loss had made half of its decrease.
        """
        count = len(self.rates) - self.count_diverged_losses()
        losses = self.losses[:count]
        early = self.get_early_losses()
        upper_bound = self.rates[count - 1]
        filtered = [median(losses[max(0, index - 1) : index + 2]) for index in range(count)]
        decrease = median(early) - min(filtered)
        if decrease > (2 * (max(early) - min(early)) if has_diverged else 0):
            index = filtered.index(min(filtered))
            while index and filtered[index - 1] <= median(early) - decrease / 2:
                index -= 1
            upper_bound = min(upper_bound, self.rates[index] * _MAX_RATIO_TO_HALF_DECREASE)
        return upper_bound

    def smooth_losses(self) -> list[float]:
        """The interquartile mean of a centred window around each loss."""
        radius = self._get_smoothing_radius()
        return [
            _compute_interquartile_mean(self.losses[max(0, index - radius) : index + radius + 1])
            for index in range(len(self.losses))
        ]

    def suggest_rate(self, has_optimizer_state: bool) -> float:
        """A peak rate, from the valley of the loss over the logarithm of the rate.

        The result is the upper edge of the valley at half its depth, divided by a margin. The loss responds
        with a lag under an optimizer with state, so that margin is larger. A saturated network keeps its loss
        at any rate, so the upper edge is at most `_MAX_VALLEY_RATIO` times the lower one.
        """
        if len(self.losses) < _MIN_LOSSES_FOR_SUGGESTION:
            raise NoSuggestionError(
                f"the sweep gave {len(self.losses)} finite losses, and {_MIN_LOSSES_FOR_SUGGESTION} are "
                "required. If it diverged, lower min_lr; if the run ended first, give it more steps"
            )
        smoothed = self.smooth_losses()
        radius = self._get_smoothing_radius()
        initial_loss = smoothed[radius] if self.initial_loss is None else self.initial_loss
        depths = [0.0] * radius + [max(0.0, initial_loss - loss) for loss in smoothed[radius:]]
        max_depth = max(depths)
        index = depths.index(max_depth)
        descent = self.losses[: max(index, _MIN_LOSSES_FOR_SUGGESTION)]
        noise = median(abs(after - before) for before, after in pairwise(descent))
        if max_depth <= _MIN_DEPTH_TO_NOISE * noise:
            raise NoSuggestionError(
                f"the loss did not fall by more than its noise at any rate from {self.rates[0]:.2g} to "
                f"{self.rates[-1]:.2g}. Check that the model can learn from this loss, or use larger batches"
            )
        is_in_valley = [depth >= max_depth / 2 for depth in depths]
        while index + 1 < len(is_in_valley) and is_in_valley[index + 1]:
            index += 1
        upper_edge = min(self.rates[index], self.rates[is_in_valley.index(True)] * _MAX_VALLEY_RATIO)
        return upper_edge / (_STATEFUL_MARGIN if has_optimizer_state else _STATELESS_MARGIN)

    def _get_smoothing_radius(self) -> int:
        return max(2, round(len(self.losses) / 14))


def create_geometric_rates(low: float, high: float, count: int) -> list[float]:
    """`count` rates from `low` to `high`, evenly spaced in their logarithm."""
    span = math.log(high) - math.log(low)
    return [math.exp(math.log(low) + span * index / max(1, count - 1)) for index in range(count)]


def _compute_interquartile_mean(values: list[float]) -> float:
    quarter = len(values) // 4
    middle = sorted(values)[quarter : len(values) - quarter]
    return middle[0] + fmean(value - middle[0] for value in middle)  # exact for equal values
