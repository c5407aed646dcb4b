"""Evaluates a schedule without an optimizer, in a simulated run of equal steps."""

from __future__ import annotations

from contextlib import suppress
from dataclasses import replace
from math import ceil

from ..durations import DurationLike, parse_duration
from ..units.run_length import RunLength
from ..utils.errors import InvalidArgumentError
from ..utils.validation import validate_integer, validate_nonnegative
from .base import Run, Schedule
from .builder import create_schedule_segment
from .curves.boundaries import START

_SAMPLE_RUNS = ((10, 100), (100, 100), (100, 10**4), (1000, 10**5))
"""The pairs of epochs and steps per epoch that `render_png` tries."""
_PLOT_POINT_COUNT = 1000


class ScheduleEvaluator:
    """A schedule bound to a simulated run. `Schedule.values` describes the arguments."""

    def __init__(
        self,
        schedule: Schedule,
        steps: int | None = None,
        *,
        epochs: int | None = None,
        steps_per_epoch: int | None = None,
        length: DurationLike | None = None,
        samples_per_step: float | None = None,
        tokens_per_step: float | None = None,
        seconds_per_step: float | None = None,
        lr: float | None = None,
    ) -> None:
        counts = {"steps": steps, "epochs": epochs, "steps_per_epoch": steps_per_epoch}
        run_length = RunLength.from_epoch_size(
            **{key: validate_integer(count, key, 1) for key, count in counts.items() if count is not None}
        )
        if length is not None:
            run_length = _limit_length(run_length, length)
        self._rate = schedule.rate
        if self._rate is None and lr is not None:
            self._rate = validate_nonnegative(lr, "lr")
        self._run = Run(run_length, lr=self._rate)
        self._segment = create_schedule_segment(schedule, self._run, START)
        self._curve = self._segment.to_curve(self._run)
        increments = {"samples": samples_per_step, "tokens": tokens_per_step, "seconds": seconds_per_step}
        self._increments = {
            clock: validate_nonnegative(value, f"{clock}_per_step")
            for clock, value in increments.items()
            if value
        }
        self._steps_per_epoch = steps_per_epoch
        required = self._curve.clocks | ({run_length.duration.unit} if run_length.duration else set())
        for clock in required - self._increments.keys() - ({"epochs"} if steps_per_epoch else set()):
            argument = "steps_per_epoch" if clock == "epochs" else f"{clock}_per_step"
            raise ValueError(f"{schedule!r} counts {clock}. To evaluate it on its own, give {argument}=.")

    def count_steps(self) -> int:
        """Return the run's step count or, if no length was given, the schedule's."""
        length = self._run.length
        end = self._segment.end
        if length.duration is not None:
            count = ceil(length.duration.amount / self._increments[length.duration.unit])
            return min(count, length.steps or count)
        if length.steps is not None:
            return length.steps
        if end is None or end.base is not None:
            raise ValueError("The run's length is unknown. Give steps=, or epochs= and steps_per_epoch=.")
        return ceil(end.amount / self._increments.get(end.clock, 1))

    def evaluate(self, step: int) -> float:
        """Return the rate at `step`, or the factor if there is no rate."""
        progress = self._run.progress
        progress.steps = validate_integer(step, "step")
        progress.epochs = step // self._steps_per_epoch if self._steps_per_epoch else 0
        for clock, increment in self._increments.items():
            setattr(progress, clock, step * increment)
        return self._curve.at(step) * (1.0 if self._rate is None else self._rate)


def _limit_length(run_length: RunLength, length: DurationLike) -> RunLength:
    duration = parse_duration(length, "length")
    if duration.unit == "%" or not duration.amount:
        raise InvalidArgumentError("length", f"length must be an absolute duration above 0; got {length!r}.")
    if duration.unit not in ("steps", "epochs"):
        return replace(run_length, duration=duration)
    steps = run_length.to_steps(duration)
    return replace(run_length, steps=min(steps, run_length.steps or steps))


def render_png(schedule: Schedule) -> bytes | None:
    """Plot `schedule` over its own length, or else over the shortest sample run that it fits."""
    from ..utils.plotting import create_figure, render_png

    for epochs, steps_per_epoch in ((None, None), *_SAMPLE_RUNS):
        with suppress(ValueError):
            evaluator = ScheduleEvaluator(schedule, epochs=epochs, steps_per_epoch=steps_per_epoch)
            count = evaluator.count_steps()
            steps = sorted({count * index // _PLOT_POINT_COUNT for index in range(_PLOT_POINT_COUNT)})
            values = [evaluator.evaluate(step) for step in steps]
            x_label = "step" if epochs is None else f"step, in a run of {epochs} epochs of {steps_per_epoch}"
            drawing, axes = create_figure(x_label, "factor" if schedule.rate is None else "learning rate")
            axes.plot(steps, values)
            axes.set_ylim(bottom=0)
            return render_png(drawing)
    return None
