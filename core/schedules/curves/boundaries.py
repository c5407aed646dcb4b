"""Points in a run at which a segment starts or ends, on any clock."""

from __future__ import annotations

from dataclasses import dataclass, field
from math import ceil, floor

from ...durations import Duration, get_clock_name
from ...units.epoch_ranges import StepScale
from ...units.progress import Progress
from ...units.run_length import RunLength
from ..base import Run

MAX_UNIT_CHANGES = 32


def is_whole_epochs(duration: Duration) -> bool:
    """Return whether `duration` can be measured by counting epochs."""
    return duration.unit == "epochs" and isinstance(duration.amount, int)


@dataclass(frozen=True)
class Boundary:
    """The point at which `clock` reads `amount` more than it did at `base`.

    Attributes:
        base: An earlier boundary on another clock, or `None` for the run's start.
        rounding: The largest number of steps by which rounding can have delayed the boundary.
        depth: The number of bases.
        scale: After a resize, the scale of the duration that ends here, unless it counts real steps.
    """

    clock: str = "steps"
    amount: float = 0
    base: Boundary | None = None
    rounding: int = 0
    depth: int = 0
    scale: StepScale | None = field(default=None, compare=False)

    def __str__(self) -> str:
        return f"{self.amount} {self.clock}"

    def add_duration(self, duration: Duration, run: Run, *, count_epochs: bool = False) -> Boundary:
        """Return the boundary `duration` later. `count_epochs` allows whole epochs of unknown size."""
        if not duration.amount:
            return self
        length = run.length
        duration = length.resolve(duration)
        clock = get_clock_name(duration)
        if clock != "steps":
            return self.advance(clock, duration.amount)
        start = self.estimate_step(run)
        epoch = self.get_epoch(length)
        if is_whole_epochs(duration) and epoch is not None:
            if length.epoch_ranges:
                size = round(length.epoch_to_step(epoch + duration.amount)) - start
                return self.advance(clock, size, scale=length.epoch_scale)
            if count_epochs:
                return Boundary("epochs", epoch + duration.amount)
        rounding = duration.unit != "steps" and not is_whole_epochs(duration)
        return self.advance(clock, length.to_steps(duration, start), rounding, length.get_scale(duration))

    def advance(
        self, clock: str, amount: float, rounding: int = 0, scale: StepScale | None = None
    ) -> Boundary:
        """Return the boundary at which `clock` has advanced by `amount` from this one."""
        rounding += self.rounding
        if clock == self.clock or self == START:
            return Boundary(clock, self.amount + amount, self.base, rounding, self.depth, scale)
        if self.depth >= MAX_UNIT_CHANGES:
            raise ValueError(
                f"A schedule may change its unit at most {MAX_UNIT_CHANGES} times. Use one unit."
            )
        return Boundary(clock, amount, self, rounding, self.depth + 1, scale)

    def get_static_reading(self, clock: str) -> float | None:
        """Return the reading of `clock` at this boundary, if that is known before the run."""
        return self.amount if self.base is None and (clock == self.clock or not self.amount) else None

    def estimate_step(self, run: Run) -> int:
        """Return the step from which to convert a duration in epochs that starts at this boundary."""
        step = self.get_static_reading("steps")
        if step is None and run.length.resizes:
            step = self.get_reading("steps", run.progress) or run.length.epoch_ranges[-1].step
        return int(step or 0)

    def get_epoch(self, length: RunLength) -> int | None:
        """Return the epoch that starts at this boundary, if one is known to.

        A schedule with a delayed start counts the epoch in which it starts.
        """
        epoch = self.get_static_reading("epochs")
        step = self.get_static_reading("steps")
        if step and step == length.start_step:
            return floor(length.step_to_epoch(step)) if length.epoch_ranges else 0
        if epoch is None and step is not None and length.epoch_ranges:
            epoch = length.step_to_epoch(step)
        return int(epoch) if epoch is not None and epoch == int(epoch) else None

    def get_reading(self, clock: str, progress: Progress) -> float | None:
        """Return the reading of `clock` at this boundary, or `None` if it is not determined yet."""
        base_reading = 0 if self.base is None else self.base.get_reading(self.clock, progress)
        if base_reading is None:
            return None
        target = base_reading + self.amount
        if clock == self.clock or not target:
            return target
        if getattr(progress, self.clock) < target:
            return None
        reading = progress.get_reading_at(clock, self.clock, target)
        return ceil(round(reading, 6)) if clock == "steps" else reading

    def is_reached(self, step: int, progress: Progress) -> bool:
        """Return whether `step` is at or after this boundary."""
        target = self.get_reading(self.clock, progress)
        current = step if self.clock == "steps" else getattr(progress, self.clock)
        return target is not None and target <= current

    def is_after(self, other: Boundary) -> bool:
        """Return whether this boundary is certain to follow `other`, by more than its rounding."""
        comparable = (self.clock == other.clock and self.base == other.base) or other == START
        return comparable and self.amount - (self.rounding if self.clock == "steps" else 0) > other.amount


START = Boundary()
