"""Plans the run's length from its declaration, corrects it after one epoch, and carries it over resumes."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace
from math import ceil, isclose
from typing import Any

from ..durations import Duration, DurationLike, parse_duration
from ..units.epoch_ranges import EpochRange, EpochRanges, Resize, StepScale, find_range_by_epoch
from ..units.run_length import RunLength
from ..utils.errors import InvalidArgumentError, logger
from ..utils.validation import validate_integer

_MAX_HISTORY = 64
"""The limit on past epoch ranges and resizes, which bounds the state when every epoch differs."""

type EpochSizes = tuple[tuple[int, int], ...]


@dataclass(frozen=True)
class DeclaredLength:
    """A run's length as the host and the user declare it.

    Args:
        epochs: The run ends after this many epochs.
        limit: The run ends at this step.
        steps: The user's total where the host cannot compute one. It does not end the run.
        steps_per_epoch: The user's epoch size. It overrides `sizes`.
        sizes: The host's pairs of a first epoch and the steps in each epoch from then on.
        duration: The run ends after this many tokens, samples or seconds.
        remaining_steps: The updates left in an epoch that is resumed with a new size, if the host knows.
        reloads_data: Whether the host may load data of another size at the start of any epoch.

    Raises:
        InvalidArgumentError: A count is not a whole number in its range.
    """

    epochs: int | None = None
    limit: int | None = None
    steps: int | None = None
    steps_per_epoch: int | None = None
    sizes: EpochSizes = ()
    duration: Duration | None = None
    remaining_steps: int | None = None
    reloads_data: bool = False

    def __post_init__(self) -> None:
        for attribute, minimum in (("epochs", 0), ("limit", 0), ("steps", 1), ("steps_per_epoch", 1)):
            if (value := getattr(self, attribute)) is not None:
                name = "steps" if attribute == "limit" else attribute
                object.__setattr__(self, attribute, validate_integer(value, name, minimum))

    def with_length(self, length: DurationLike | None) -> DeclaredLength:
        """Return a copy that also ends at an adapter's `length=`. The earlier of two limits applies.

        Raises:
            InvalidArgumentError: `length` is malformed, 0, a percentage or a fractional number of epochs.
        """
        if length is None:
            return self
        duration = parse_duration(length, "length")
        if duration.unit == "%" or not duration.amount:
            raise InvalidArgumentError(
                "length",
                f'length must be an absolute duration above 0, such as "10B tokens"; got {length!r}.',
            )
        count = int(duration.amount)
        if duration.unit == "steps":
            limit = count if self.limit is None else min(count, self.limit)
            return replace(self, limit=limit, steps=self.steps and min(self.steps, limit))
        if duration.unit != "epochs":
            return replace(self, duration=duration)
        if count != duration.amount:
            raise InvalidArgumentError(
                "length", f"length must be a whole number of epochs; got {length!r}. Give it in steps."
            )
        return replace(self, epochs=count if self.epochs is None else min(count, self.epochs))


@dataclass(frozen=True)
class _EpochPlan:
    """The saved part of the planner.

    Attributes:
        sizes: The declared epoch sizes from which `ranges` were computed.
        trial_epoch: The epoch whose step count has yet to be compared with the plan.
        steps_disproved: Whether an observed epoch contradicted `DeclaredLength.steps`.
        epoch_reference: The ranges before the first resize.
        run_reference: The ranges before the first resize of a run whose length derived from its epochs.
    """

    sizes: EpochSizes = ()
    ranges: EpochRanges = ()
    trial_epoch: int | None = 0
    steps_disproved: bool = False
    resizes: tuple[Resize, ...] = ()
    epoch_reference: EpochRanges = ()
    run_reference: EpochRanges = ()


class LengthPlanner:
    """Computes a `RunLength` from declared lengths. Completed epochs keep their step counts.

    A resume with another epoch size is a resize. The planner records it, so that curves whose length derives
    from epochs keep their position.

    Args:
        saved: The result of `state_dict`, to resume from.
    """

    def __init__(self, saved: Mapping[str, Any] | None = None) -> None:
        self.length = RunLength()
        self._declared = DeclaredLength()
        self._plan = _read_plan(saved) if saved else _EpochPlan()
        # The plan under which the last step ran. A host may declare several times before the next step.
        self._executed_plan = self._plan
        # The length of the saved run, until the resumed run has advanced.
        self._saved_length = RunLength(saved["steps"], saved["epochs"], self._plan.ranges) if saved else None
        self._declared_step: int | None = None

    def declare(self, declared: DeclaredLength, epoch: int, first_step: int, *, step: int) -> bool:
        """Recompute the length from `declared` at `step`, in `epoch`, which began at `first_step`.

        Returns `True` if the length changed.
        """
        if self._declared_step not in (None, step):
            self._commit_plan()
        self._declared_step = step
        self._declared = declared
        self._plan = self._executed_plan
        sizes = ((0, declared.steps_per_epoch),) if declared.steps_per_epoch else declared.sizes
        if sizes != self._plan.sizes:
            self._plan = self._change_sizes(sizes, epoch, first_step, step)
        return self._update_length()

    def observe(self, epoch: int, first_step: int, steps: int) -> bool:
        """Compare a completed epoch of `steps` steps with the plan. Returns `True` if the length changed."""
        plan = self._plan
        if epoch + 1 == plan.trial_epoch:
            # The size changed inside this epoch, so only its end is new information.
            ranges = _extend_ranges(plan.ranges, plan.sizes, epoch + 1, first_step + steps)
            self._plan = replace(plan, ranges=ranges)
            changed = self._update_length()
        else:
            changed = epoch == plan.trial_epoch and steps > 0 and self._check_trial(epoch, first_step, steps)
        self._commit_plan()
        return changed

    def changes(self, saved: Mapping[str, Any]) -> list[str]:
        """Describe how the length differs from the one in `saved`."""
        duration = self._format_duration()
        if saved.get("duration") != duration:
            return [f"the run's length= changed from {saved.get('duration')} to {duration}"]
        for unit in ("steps", "epochs"):
            old = saved[unit]
            new = getattr(self.length, unit)
            if old != new:
                return [f"the run's length changed from {old or 'unknown'} to {new or 'unknown'} {unit}"]
        return []

    def state_dict(self) -> dict[str, Any]:
        """Return the state from which a resumed run computes the same plan."""
        plan = self._plan
        state = {
            "steps": self.length.steps,
            "epochs": self.length.epochs,
            "sizes": [list(pair) for pair in plan.sizes],
            "stretches": [list(item) for item in plan.ranges],
            "trial_epoch": plan.trial_epoch,
            "steps_disproved": plan.steps_disproved,
        }
        optional = {
            "duration": self._format_duration(),
            "resizes": [[resize.step, *resize.replaced_range] for resize in plan.resizes],
            "epoch_reference": [list(item) for item in plan.epoch_reference],
            "run_reference": [list(item) for item in plan.run_reference],
        }
        return state | {key: value for key, value in optional.items() if value}

    def _format_duration(self) -> str | None:
        return None if self.length.duration is None else str(self.length.duration)

    def _commit_plan(self) -> None:
        self._executed_plan = self._plan
        self._saved_length = None

    def _change_sizes(self, sizes: EpochSizes, epoch: int, first_step: int, step: int) -> _EpochPlan:
        old = self._plan
        plan = replace(old, sizes=sizes, trial_epoch=epoch + (step > first_step))
        if not sizes:
            return _EpochPlan(trial_epoch=plan.trial_epoch, steps_disproved=old.steps_disproved)
        saved = self._saved_length
        if (
            saved is None
            or not (step and old.ranges and _differs_from(old.ranges, sizes, epoch))
            # Between epochs the uninterrupted run could have loaded this size too, and both must plan alike.
            or (self._declared.reloads_data and not first_step < step < saved.epoch_to_step(epoch + 1))
        ):
            return replace(plan, ranges=_extend_ranges(old.ranges, sizes, epoch, first_step))
        if step == first_step:
            ranges = _extend_ranges(old.ranges, sizes, epoch, first_step)
        else:
            ranges = _split_epoch(old.ranges, sizes, epoch, step, self._declared.remaining_steps)
        return replace(
            plan,
            ranges=ranges,
            resizes=_limit_history((*old.resizes, Resize(step, old.ranges[-1]))),
            epoch_reference=old.epoch_reference or old.ranges,
            run_reference=(old.run_reference or old.ranges) if saved.is_epoch_bound else (),
        )

    def _check_trial(self, epoch: int, first_step: int, steps: int) -> bool:
        declared = self._declared
        self._plan = replace(self._plan, trial_epoch=None)
        if self._plan.ranges:
            if self.length.get_epoch_size(epoch) == steps:
                return False
            claim = f"steps_per_epoch={self.length.get_epoch_size(epoch)}"
        elif declared.steps and declared.epochs and declared.steps != steps * declared.epochs:
            claim = f"steps={declared.steps} in {declared.epochs} epochs"
        elif declared.limit and declared.epochs and declared.limit > steps * declared.epochs:
            claim = f"steps={declared.limit} in {declared.epochs} epochs"
        else:
            return False
        self._plan = replace(
            self._plan,
            ranges=_extend_ranges(self._plan.ranges, ((0, steps),), epoch, first_step),
            steps_disproved=declared.epochs is not None and declared.limit is None,
        )
        self._update_length()
        logger.warning(
            "The run was planned with %s, but epoch %d had %d steps. The plan is corrected%s. "
            "Give steps_per_epoch=%d (updates, not batches) to have it right from the first step.",
            *(claim, epoch, steps, f" to {self.length.steps} steps" if self.length.steps else "", steps),
        )
        return True

    def _update_length(self) -> bool:
        declared = self._declared
        plan = self._plan
        if declared.steps is not None and not plan.steps_disproved:
            length = RunLength(declared.steps, declared.epochs, plan.ranges)
        else:
            length = RunLength.from_epoch_ranges(declared.limit, declared.epochs, plan.ranges)
        scales_run = plan.run_reference and length.is_epoch_bound
        previous = self.length
        self.length = replace(
            length,
            duration=declared.duration,
            resizes=plan.resizes,
            epoch_scale=StepScale(plan.ranges, plan.epoch_reference) if plan.epoch_reference else None,
            run_scale=StepScale(plan.ranges, plan.run_reference) if scales_run else None,
        )
        return self.length != previous


def _read_plan(saved: Mapping[str, Any]) -> _EpochPlan:
    def read_ranges(key: str) -> EpochRanges:
        return tuple(EpochRange(*row) for row in saved.get(key, ()))

    return _EpochPlan(
        sizes=tuple((epoch, size) for epoch, size in saved["sizes"]),
        ranges=read_ranges("stretches"),
        trial_epoch=saved["trial_epoch"],
        steps_disproved=saved["steps_disproved"],
        resizes=tuple(Resize(step, EpochRange(*row)) for step, *row in saved.get("resizes", ())),
        epoch_reference=read_ranges("epoch_reference"),
        run_reference=read_ranges("run_reference"),
    )


def _get_size(sizes: EpochSizes, epoch: float) -> int:
    return [size for first_epoch, size in sizes if first_epoch <= epoch][-1]


def _differs_from(ranges: EpochRanges, sizes: EpochSizes, epoch: int) -> bool:
    """Return whether `sizes` and `ranges` differ in `epoch` or later."""
    starts = {epoch, *(item.epoch for item in ranges), *(first_epoch for first_epoch, _ in sizes)}
    return any(
        find_range_by_epoch(ranges, start).steps_per_epoch != _get_size(sizes, start)
        for start in starts
        if start >= epoch
    )


def _limit_history[T](items: tuple[T, ...]) -> tuple[T, ...]:
    middle = _MAX_HISTORY // 2
    return items if len(items) <= _MAX_HISTORY else items[:middle] + items[-middle:]


def _extend_ranges(ranges: EpochRanges, sizes: EpochSizes, epoch: int, first_step: int) -> EpochRanges:
    """Keep the ranges before `epoch`, which starts at `first_step`, and continue them with `sizes`."""
    if not sizes:
        return ()
    past = _limit_history(tuple(item for item in ranges if item.epoch < epoch and item.step <= first_step))
    if epoch and not past:
        past = (EpochRange(0, 0, 0),)
    future = [EpochRange(epoch, first_step, _get_size(sizes, epoch))]
    for first_epoch, size in sizes:
        if first_epoch > epoch:
            future.append(EpochRange(first_epoch, round(future[-1].get_step(first_epoch)), size))
    # Each past range is fitted to its successor, so that the conversion of steps to epochs is monotonic.
    fitted = []
    for item, successor in zip(past, [*past[1:], future[0]], strict=False):
        ratio = (successor.step - item.step) / (successor.epoch - item.epoch)
        fitted.append(item._replace(steps_per_epoch=round(ratio) if isclose(ratio, round(ratio)) else ratio))
    return (*fitted, *future)


def _split_epoch(
    ranges: EpochRanges, sizes: EpochSizes, epoch: int, step: int, remaining_steps: int | None
) -> EpochRanges:
    """Change the size at `step`, inside `epoch`: its unfinished fraction spans its remaining steps."""
    old = RunLength(epoch_ranges=ranges)
    position = max(epoch, old.step_to_epoch(step))
    if position > epoch + 1:  # the loop does not close its epochs, so only the plan counts them
        epoch = ceil(position) - 1
        done_steps = None
    else:
        done_steps = step - round(old.epoch_to_step(epoch))
    size = _get_size(sizes, epoch)
    if remaining_steps is None:
        # The host skips either the same fraction of the data or the same number of batches. With the larger
        # estimate the position never moves backwards when the epoch ends.
        remaining_steps = ceil(round((epoch + 1 - position) * size, 6))
        if done_steps is not None:
            remaining_steps = max(remaining_steps, size - done_steps)
    end_step = step + remaining_steps
    if remaining_steps and position == epoch + 1:
        # No fraction is left for the additional steps, so they share that of the last step.
        step -= 1
        position = old.step_to_epoch(step)
    past = tuple(item for item in ranges if item.epoch < position and item.step <= step)
    return _extend_ranges((*past, EpochRange(position, step, size)), sizes, epoch + 1, end_step)
