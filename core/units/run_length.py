"""The planned length of a run."""

from __future__ import annotations

from dataclasses import dataclass
from math import ceil

from ..durations import Duration
from .epoch_ranges import EpochRange, EpochRanges, Resize, StepScale, find_range_by_epoch, find_range_by_step


@dataclass(frozen=True)
class RunLength:
    """The planned length of a run.

    Attributes:
        steps: The number of updates, or `None` if it is unknown.
        epochs: The number of epochs, or `None` if it is unknown.
        epoch_ranges: The size of each epoch. It is empty if the sizes are unknown.
        duration: The length in tokens, samples or seconds. With it, `steps` and `epochs` are upper bounds.
        resizes: The resumes that changed the epoch size.
        epoch_scale: After a resize, the scale of durations in epochs.
        run_scale: After a resize, the scale of percentages, if the run's length derives from its epochs.
        start_step: The step at which schedules start. Percentages refer to the steps after it.
    """

    steps: int | None = None
    epochs: int | None = None
    epoch_ranges: EpochRanges = ()
    duration: Duration | None = None
    resizes: tuple[Resize, ...] = ()
    epoch_scale: StepScale | None = None
    run_scale: StepScale | None = None
    start_step: int = 0

    @classmethod
    def from_epoch_size(
        cls, steps: int | None = None, epochs: int | None = None, steps_per_epoch: int | None = None
    ) -> RunLength:
        """Create a run with equal epochs that ends at `steps` or after `epochs`, whichever is first."""
        return cls.from_epoch_ranges(
            steps, epochs, (EpochRange(0, 0, steps_per_epoch),) if steps_per_epoch else ()
        )

    @classmethod
    def from_epoch_ranges(cls, steps: int | None, epochs: int | None, epoch_ranges: EpochRanges) -> RunLength:
        """Create a run with these epoch sizes that ends at `steps` or after `epochs`, whichever is first."""
        if epochs is not None and epoch_ranges:
            last_step = round(cls(epoch_ranges=epoch_ranges).epoch_to_step(epochs))
            steps = last_step if steps is None else min(steps, last_step)
        return cls(steps, epochs, epoch_ranges)

    @property
    def is_epoch_bound(self) -> bool:
        """Whether `steps` derives from the number and the size of the epochs."""
        return (
            self.epochs is not None
            and bool(self.epoch_ranges)
            and self.steps == self.epoch_to_step(self.epochs)
        )

    def get_epoch_size(self, epoch: int) -> int | None:
        """Return the planned number of steps of `epoch`, or `None` if it is unknown."""
        return round(self.epoch_to_step(epoch + 1) - self.epoch_to_step(epoch)) if self.epoch_ranges else None

    def epoch_to_step(self, epoch: float) -> float:
        """Return the step count after `epoch` epochs."""
        return find_range_by_epoch(self.epoch_ranges, epoch).get_step(epoch)

    def step_to_epoch(self, step: float) -> float:
        """Return the epoch count after `step` steps."""
        return find_range_by_step(self.epoch_ranges, step).get_epoch(step)

    def resolve(self, duration: Duration) -> Duration:
        """Convert a percentage to the unit of `self.duration`, if that is set. Other values are unchanged."""
        if duration.unit != "%" or self.duration is None:
            return duration
        return Duration(self.duration.amount * duration.amount / 100, self.duration.unit)

    def get_scale(self, duration: Duration) -> StepScale | None:
        """Return the scale on which `duration` is measured, or `None` if it counts real steps."""
        return {"epochs": self.epoch_scale, "%": self.run_scale}.get(duration.unit)

    def require_steps(self, requester: str) -> int:
        """Return `steps`, or raise `ValueError` that names `requester` if the step count is unknown."""
        if self.duration is not None:
            raise ValueError(
                f"{requester} needs the run's length in steps, but the run has length={self.duration!r}. "
                "Give the value in steps explicitly."
            )
        if self.steps is None:
            raise ValueError(
                f"{requester} needs the run's length, which is unknown. Give the adapter steps= (the "
                'updates of the whole run) or steps_per_epoch=, or use durations such as "1000 steps".'
            )
        return self.steps

    def require_epoch_size(self, requester: str) -> None:
        """Raise `ValueError` that names `requester` if the size of an epoch is unknown."""
        if not self.epoch_ranges:
            raise ValueError(
                f"{requester} needs the length of an epoch, which is unknown. Give the adapter "
                "steps_per_epoch= (updates in an epoch), or write the duration in steps."
            )

    def to_steps(self, duration: Duration, start: int = 0) -> int:
        """Convert steps, epochs or a percentage that begins at step `start` to the nearest step count.

        Halves round up, and only a zero duration gives 0.
        """
        if duration.unit == "steps" or not duration.amount:
            return int(duration.amount)
        if self.get_scale(duration) is None and duration.unit == "%":
            exact = self.get_reference_size(duration)
        else:
            exact = self._shift_step(start, duration, 1) - start
        return max(1, int(round(exact, 6) + 0.5))

    def get_reference_size(self, percentage: Duration) -> float:
        """Return a percentage of the run in reference steps, which are real steps until a resize."""
        first: float = self.start_step
        last: float = self.require_steps(f"The duration {percentage!r}")
        if self.run_scale is not None:
            first = self.run_scale.to_reference(first)
            last = self.run_scale.to_reference(last)
        return (last - first) * percentage.amount / 100

    def count_back(self, duration: Duration, end: int) -> int:
        """After a resize: return the step at which `duration` starts so that it ends at step `end`.

        `end` derives from epochs. A duration in steps that began under an earlier plan keeps its start.
        """
        if duration.unit != "steps":
            if self.get_scale(duration) is None:
                return end - self.to_steps(duration)
            return ceil(round(self._shift_step(end, duration, -1), 6) - 0.5)
        earliest = 0
        for resize in self.resizes:
            if resize.step >= end:
                break
            start = round(resize.replaced_range.get_step(self.step_to_epoch(end)) - duration.amount)
            if start < resize.step:
                return max(start, earliest)
            earliest = resize.step
        return max(end - int(duration.amount), earliest)

    def _shift_step(self, step: int, duration: Duration, sign: int) -> float:
        if duration.unit == "%" and (scale := self.run_scale) is not None:
            return scale.to_real(max(0, scale.to_reference(step) + sign * self.get_reference_size(duration)))
        if duration.unit != "epochs":
            raise ValueError(
                f"The duration {duration!r} has no fixed number of steps. Use steps, epochs or %."
            )
        self.require_epoch_size(f"The duration {duration!r}")
        return self.epoch_to_step(max(0, self.step_to_epoch(step) + sign * duration.amount))
