"""The primitives and combinators from which users compose schedules."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from math import inf
from typing import NamedTuple

from ..durations import DurationLike
from ..units.progress import Progress
from .argument_types import Count, Function
from .base import Run, Schedule
from .builder import BuildResult, NamedSchedule, create_schedule_segment, export_builder, get_build_result
from .curves.boundaries import START, Boundary
from .curves.preset_support import create_function_factory, create_preset, create_ramp_body
from .curves.segments import Segment, SegmentFactory, chain_segments, create_segment, multiply_segments
from .curves.shapes import Ease, Shape
from .presets import constant

_MAX_FACTORS = 32


@export_builder
def ramp(
    start: float, end: float, length: DurationLike | None = None, *, ease: Ease = "linear"
) -> SegmentFactory:
    """From `start` to `end`: start + (end - start) t / length, or along a cosine or 1-sqrt ease."""
    return create_preset("ramp", lambda bounds: create_ramp_body(bounds, start, end, ease), None, length)


@export_builder
def from_function(function: Function, length: DurationLike | None = None) -> SegmentFactory:
    """The factor `function(t)` at step t. It may be called for any step of the run, more than once."""
    return create_function_factory(function, getattr(function, "__name__", "from_function"), length)


@export_builder
def sequence(*phases: Schedule) -> BuildResult:
    """One schedule after another, each on its own clock. All but the last need a length."""
    if not phases:
        raise ValueError("sequence needs at least one schedule.")

    def create(run: Run, start: Boundary) -> Segment:
        segments = []
        for phase in phases[:-1]:
            segments.append(create_schedule_segment(phase, run, start))
            start = _require_end(segments[-1], phase, "the phases after it would never start")
        return chain_segments(run, [*segments, create_schedule_segment(phases[-1], run, start)])

    return _inherit_rate(create, phases)


@export_builder
def repeat(schedule: Schedule, times: Count | None = None) -> BuildResult:
    """`schedule`, which needs a length, `times` times or for the rest of the run."""

    def create(run: Run, start: Boundary) -> Segment:
        phases = ((start, "repeat"),)
        remaining = inf if times is None else times
        segments = []
        while remaining:
            cycle = _create_cycle(schedule, run, start)
            if not cycle.period and times is None:
                raise ValueError(f"{schedule!r} has the length 0, so it cannot fill the run. Lengthen it.")
            count = min(remaining, _count_equal_cycles(cycle, run, start))
            segments.append(_repeat_cycle(cycle, run, start, count))
            if (end := segments[-1].end) is None:
                break
            start = end
            remaining -= count
        segment = replace(chain_segments(run, segments), phases=phases)
        return segment if segment.end is None else segment.with_tail(segment.end)

    return _inherit_rate(create, [schedule])


class _Cycle(NamedTuple):
    """One repetition as a function of a single clock, with that clock's first reading and the length."""

    segment: Segment
    origin: float
    period: float


def _create_cycle(schedule: Schedule, run: Run, start: Boundary) -> _Cycle:
    length = run.length
    isolated_run = replace(run, progress=Progress())
    origin = start.estimate_step(run)  # the epoch size depends on where the cycle starts
    segment = create_schedule_segment(schedule, isolated_run, Boundary("steps", origin))
    if origin and (segment.end or start).clock != "steps":
        origin = 0
        segment = create_schedule_segment(schedule, isolated_run, START)
    end = _require_end(segment, schedule, "it would never repeat")
    if length.epoch_ranges and segment.to_step_clock(isolated_run).live_clocks == {"epochs"}:

        def derive_epochs(shape: Shape) -> Shape:
            def evaluate(step: float) -> float:
                isolated_run.progress.epochs = int(length.step_to_epoch(step))
                return shape(step)

            return evaluate

        segment = replace(
            segment.to_step_clock(isolated_run).map_shapes(derive_epochs), live_clocks=frozenset()
        )
    if segment.live_clocks or end.base is not None or segment.clock != end.clock:
        raise ValueError(
            f"repeat needs a schedule on one clock, and {schedule!r} uses several. Write all its "
            "durations in steps, or all in one other unit."
        )
    return _Cycle(segment, origin, end.amount - origin)


def _count_equal_cycles(cycle: _Cycle, run: Run, start: Boundary) -> float:
    """Return the number of cycles from `start` that are complete before a resize changes their length."""
    resizes = run.length.resizes
    step = start.get_static_reading("steps")
    if not resizes or step is None or cycle.segment.clock != "steps" or not cycle.period:
        return inf
    changes = [item.step for item in run.length.epoch_ranges if item.step > max(step, resizes[0].step - 2)]
    return max(1, int((changes[0] - step) // cycle.period)) if changes else inf


def _repeat_cycle(cycle: _Cycle, run: Run, start: Boundary, count: float) -> Segment:
    segment, origin, period = cycle
    total = period * count if count < inf else inf

    def loop(shape: Shape) -> Segment:
        def create_shape(begin: float, _: float) -> Shape:
            return lambda t: shape(origin + (period if t - begin >= total else (t - begin) % period))

        return create_segment(run, segment.clock, start, None, create_shape)

    return replace(
        loop(segment.shape),
        end=start.advance(segment.clock, total) if count < inf else None,
        params={name: loop(shape).shape for name, shape in segment.params.items()},
    )


@export_builder
def product(*factors: Schedule) -> BuildResult:
    """The product of schedules, also written `a * b`."""
    with_rate = [factor for factor in factors if factor.rate is not None]
    if len(with_rate) > 1:
        raise _create_rate_conflict_error(*with_rate[:2])
    if not 0 < len(factors) <= _MAX_FACTORS:
        raise ValueError(f"A product takes from 1 to {_MAX_FACTORS} schedules; got {len(factors)}.")

    def create(run: Run, start: Boundary) -> Segment:
        return multiply_segments(run, [create_schedule_segment(factor, run, start) for factor in factors])

    return _inherit_rate(create, factors)


def multiply_schedules(left: Schedule, right: Schedule | float) -> Schedule:
    """Return `left * right` as one flat product. A number is a constant factor."""
    factors: list[Schedule] = []
    for operand in (left, right if isinstance(right, Schedule) else constant(right)):
        if isinstance(operand, NamedSchedule) and operand.builder.name == "product":
            factors += operand.arguments["factors"]
        else:
            factors.append(operand)
    return product(*factors)


def _inherit_rate(factory: SegmentFactory, parts: Sequence[Schedule]) -> BuildResult:
    """Return `factory` with the absolute rate that any of `parts` specify. They must all agree."""
    by_rate: dict[tuple[float, ...], Schedule] = {}
    for part in parts:
        if part.rate is not None:
            by_rate.setdefault(get_build_result(part).group_rates or (part.rate,), part)
    if len(by_rate) > 1:
        raise _create_rate_conflict_error(*list(by_rate.values())[:2])
    for part in by_rate.values():
        return BuildResult(factory, part.rate, get_build_result(part).group_rates)
    return BuildResult(factory)


def _create_rate_conflict_error(first: Schedule, second: Schedule) -> ValueError:
    return ValueError(
        f"{first!r} and {second!r} both name an absolute rate, and only one can replace the optimizer's. "
        "Make one of them a schedule of factors."
    )


def _require_end(segment: Segment, schedule: Schedule, consequence: str) -> Boundary:
    if segment.end is None:
        raise ValueError(f"{schedule!r} takes the rest of the run, so {consequence}. Give it length=.")
    return segment.end
