"""Converts between steps and epochs in a run whose epochs differ in size."""

from __future__ import annotations

from bisect import bisect_right
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple


class EpochRange(NamedTuple):
    """From `epoch`, which starts at `step`, each epoch has `steps_per_epoch` steps.

    `epoch` and `steps_per_epoch` are fractional only where the epoch size changed inside an epoch.
    """

    epoch: float
    step: int
    steps_per_epoch: float

    def get_step(self, epoch: float) -> float:
        """Return the step count after `epoch` epochs, extrapolated from this range."""
        return self.step + (epoch - self.epoch) * self.steps_per_epoch

    def get_epoch(self, step: float) -> float:
        """Return the epoch count after `step` steps, extrapolated from this range."""
        return self.epoch + (step - self.step) / self.steps_per_epoch


type EpochRanges = tuple[EpochRange, ...]


class Resize(NamedTuple):
    """A resume at `step` with another epoch size, and the last range of the plan that it replaced."""

    step: int
    replaced_range: EpochRange


def find_range_by_epoch(ranges: EpochRanges, epoch: float) -> EpochRange:
    """Return the last range that starts at or before `epoch`."""
    return next(item for item in reversed(ranges) if item.epoch <= epoch)


def find_range_by_step(ranges: EpochRanges, step: float) -> EpochRange:
    """Return the last range that starts at or before `step`."""
    return next(item for item in reversed(ranges) if item.step <= step)


def _convert_step(step: float, source: EpochRanges, target: EpochRanges) -> float:
    epoch = find_range_by_step(source, step).get_epoch(step)
    return round(find_range_by_epoch(target, epoch).get_step(epoch), 9)


@dataclass(frozen=True)
class StepScale:
    """Maps each real step to the step with the same epoch position in the `reference` plan.

    The reference is the plan before the first resize. A curve that is evaluated at reference steps
    therefore keeps its position when the epoch size changes.
    """

    actual: EpochRanges
    reference: EpochRanges

    def to_real(self, reference_step: float) -> float:
        """Return the real step, possibly fractional, of a reference step."""
        return _convert_step(reference_step, self.reference, self.actual)

    @cached_property
    def to_reference(self) -> Callable[[float], float]:
        """The function from a real step to its reference step. It runs at every step, so it uses a table."""
        starts = sorted({item.step for item in self.actual} | {self.to_real(r.step) for r in self.reference})
        rows = []
        for start, end in zip(starts, [*starts[1:], starts[-1] + 1], strict=True):
            midpoint = (start + end) / 2
            actual = find_range_by_step(self.actual, midpoint)
            reference = find_range_by_epoch(self.reference, actual.get_epoch(midpoint))
            offset = _convert_step(start, self.actual, self.reference)
            rows.append((start, offset, reference.steps_per_epoch, actual.steps_per_epoch))
        edges = starts[1:]

        def to_reference(step: float) -> float:
            start, offset, reference_size, actual_size = rows[bisect_right(edges, step)]
            return offset + (step - start) * reference_size / actual_size

        return to_reference
