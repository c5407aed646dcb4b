"""The structure that presets share: a warm-up, then a body that either fills a length or is periodic."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from math import inf
from typing import NamedTuple

from ...durations import Duration, DurationLike, get_clock_name, parse_duration
from ..base import Run
from ..errors import ScheduleConfigError
from . import shapes
from .boundaries import Boundary, is_whole_epochs
from .segments import Segment, SegmentFactory, ShapeFactory, apply_scale, chain_segments, create_segment
from .shapes import Ease, Shape


class PresetBounds(NamedTuple):
    """The position of a preset in `run`: its `origin`, the `start` of its body, and its `end`."""

    run: Run
    origin: Boundary
    start: Boundary
    end: Boundary | None


def create_preset(
    name: str,
    create_body: Callable[[PresetBounds], Segment],
    warmup: DurationLike | None,
    length: DurationLike | None,
    *,
    warmup_values: tuple[float, float] = (0.0, 1.0),
    open_ended: bool = False,
    count_epochs: bool = False,
) -> SegmentFactory:
    """Return the factory of a preset.

    Args:
        name: The preset's name in errors and phases.
        create_body: Creates the segment after the warm-up.
        warmup: The duration of the warm-up, if any.
        length: The total duration, or `None` for the rest of the run.
        warmup_values: The first and the last value of the warm-up.
        open_ended: Whether the body needs no end.
        count_epochs: Whether `length` may be whole epochs of unknown size.
    """
    rise = None if warmup is None else parse_duration(warmup)
    total = None if length is None else parse_duration(length)
    if rise and total and rise.unit == total.unit and rise.amount > total.amount:
        raise ScheduleConfigError(
            f"The warm-up of {name}, {rise!r}, is longer than its length, {total!r}, which includes it. "
            "Shorten warmup= or raise length=.",
            "warmup",
        )

    def create(run: Run, origin: Boundary) -> Segment:
        start = origin.add_duration(rise, run) if rise else origin
        if total:
            end: Boundary | None = origin.add_duration(total, run, count_epochs=count_epochs)
        else:
            end = _get_run_end(run, None if open_ended else f"{name} with no length=")
        if end is not None and start.is_after(end):
            subject = f"The warm-up of {name}, {rise!r}, ends" if rise else f"The phases before {name} end"
            raise ValueError(
                f"{subject} at {start}, which is longer than {'its length' if total else 'the run'} ({end}). "
                'Shorten it, or write it as a percentage such as "5%".'
            )
        ends_with_run = open_ended and not total
        if ends_with_run and run.length.duration is not None:
            end = None  # the body then need not read that clock
        body = create_body(PresetBounds(run, origin, start, end))
        if end is not None and not ends_with_run:
            body = body.with_tail(end)
        body = replace(body, end=end if total else None, phases=body.phases or ((start, name),))
        if start == origin:
            return body
        return chain_segments(run, [_create_warmup(run, origin, start, *warmup_values), body])

    return create


def _get_run_end(run: Run, requester: str | None) -> Boundary | None:
    """Return the end of the run. If it is unknown, raise an error that names `requester`, if there is one."""
    length = run.length
    if length.duration is not None:
        return Boundary(length.duration.unit, length.duration.amount)
    steps = length.steps if requester is None else length.require_steps(requester)
    return None if steps is None else Boundary("steps", steps, scale=length.run_scale)


def _create_warmup(run: Run, start: Boundary, end: Boundary, first: float, peak: float) -> Segment:
    lead = 1 if end.clock == "steps" else 0  # a step counts itself, so that no update has the rate 0

    def create_shape(begin: float, stop: float) -> Shape:
        if end.scale is None:
            return shapes.eased(first, peak, "linear", begin - lead, stop - lead)
        convert = end.scale.to_reference
        line = shapes.eased(first, peak, "linear", convert(begin), convert(stop))
        return lambda step: line(convert(step + lead))

    segment = create_segment(run, end.clock, start, end, create_shape)
    return replace(segment, end=end, phases=((start, "warm-up"),))


def create_function_factory(
    function: Callable[[int], float], name: str, length: DurationLike | None = None
) -> SegmentFactory:
    """Return the factory for a user's function of the steps since its start."""

    def create_shape(begin: float, end: float) -> Shape:
        return shapes.shifted(shapes.validated(function, name, end - begin), begin)

    def create_body(bounds: PresetBounds) -> Segment:
        return create_segment(bounds.run, "steps", bounds.start, bounds.end, create_shape)

    return create_preset(name, create_body, None, length, open_ended=True)


def create_filling_body(bounds: PresetBounds, create_shape: ShapeFactory) -> Segment:
    """Return a shape that spans `bounds`, in the unit of their end."""
    end = bounds.end
    assert end is not None
    return create_segment(bounds.run, end.clock, bounds.start, end, apply_scale(create_shape, end.scale))


def create_ramp_body(bounds: PresetBounds, first: float, last: float, ease: Ease | float) -> Segment:
    """Return an eased ramp that spans `bounds`."""
    return create_filling_body(bounds, lambda begin, end: shapes.eased(first, last, ease, begin, end))


def create_constant_body(bounds: PresetBounds, value: float) -> Segment:
    """Return the constant `value` over `bounds`."""
    return Segment(shapes.flat(value), (bounds.end or bounds.start).clock).with_tail(bounds.start)


def create_periodic_body(
    bounds: PresetBounds, period: Duration, create_shape: Callable[[float, float, float], Shape]
) -> Segment:
    """Return `create_shape(begin, end, period)`, in the unit of `period`."""
    run, _, start, end = bounds
    length = run.length
    period = length.resolve(period)
    clock = get_clock_name(period)
    first = start.get_static_reading("steps")
    last = inf if end is None else end.get_static_reading("steps")
    scale = length.get_scale(period)
    if period.unit == "epochs" and len(length.epoch_ranges) > 1 and first is not None and last is not None:
        shape = create_shape(length.step_to_epoch(first), length.step_to_epoch(last), period.amount)
        return Segment(shapes.composed(shape, length.step_to_epoch))
    size = period.amount
    if scale is not None:
        reference_steps = length.steps and round(scale.to_reference(length.steps))
        reference = replace(length, steps=reference_steps, epoch_ranges=scale.reference, run_scale=None)
        size = reference.to_steps(period)
    elif clock == "steps":
        size = length.to_steps(period, int(first or 0))
    return create_segment(
        run, clock, start, end, apply_scale(lambda begin, stop: create_shape(begin, stop, size), scale)
    )


def get_epoch_interval(bounds: PresetBounds, *durations: Duration) -> tuple[int, float] | None:
    """Return the first and the last epoch of `bounds`, if they and `durations` are all whole epochs."""
    length = bounds.run.length
    first = bounds.origin.get_epoch(length)
    last = inf if bounds.end is None else bounds.end.get_epoch(length)
    if last is None and bounds.end == Boundary("steps", length.steps or 0):
        last = inf
    if first is None or last is None or not all(map(is_whole_epochs, durations)):
        return None
    return first, last


def validate_period(value: DurationLike, parameter: str, preset_name: str) -> Duration:
    """Parse a duration that must be above 0."""
    period = parse_duration(value)
    if period.amount < 1e-9:
        raise ScheduleConfigError(
            f'{parameter} of {preset_name} must be more than 0, such as "1000 steps"; got {period!r}.',
            parameter,
        )
    return period


def create_floor_resolver(
    final: float | None, min_lr: float | None, default: float = 0.0
) -> Callable[[Run], float]:
    """Return the function that gives the last factor of a decay, from `final` or from the rate `min_lr`."""
    if final is not None and min_lr is not None:
        raise ScheduleConfigError(
            f"Give the last factor ({final!r}) or min_lr ({min_lr!r}), not both.", "min_lr"
        )

    def resolve_floor(run: Run) -> float:
        if min_lr is None:
            return default if final is None else final
        if run.lr is not None and min_lr > run.lr:
            raise ValueError(f"min_lr={min_lr!r} is above the learning rate, {run.lr!r}. Lower it.")
        return to_factor(min_lr, "min_lr", run.lr)

    return resolve_floor


def to_factor(rate: float, name: str, lr: float | None) -> float:
    """Convert the absolute `rate`, which errors call `name`, to a factor on the learning rate `lr`."""
    if not rate:
        return 0.0
    if not lr or rate / lr == inf:
        raise ValueError(
            f"{name}={rate!r} is a rate, so it needs a learning rate above 0 to be a factor of; got "
            f"{lr!r}. Give lr=, or use a factor such as final=0.1."
        )
    return rate / lr
