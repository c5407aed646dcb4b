"""Segments, which place a shape on a run's clocks, and their concatenation and product."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import lru_cache, reduce
from itertools import accumulate
from math import inf
from operator import attrgetter
from typing import NamedTuple

from ...units.epoch_ranges import StepScale
from ..base import Curve, Run
from . import shapes
from .boundaries import Boundary
from .shapes import Shape

type ShapeFactory = Callable[[float, float], Shape]
"""Creates the shape between two readings of a clock."""


class Tail(NamedTuple):
    """One factor of a curve, and the boundary from which it is constant."""

    start: Boundary
    factor: Segment


@dataclass(frozen=True)
class Segment:
    """A part of a curve.

    Attributes:
        shape: The factor as a function of the reading of `clock`.
        end: The boundary at which a following phase starts, or `None` if the segment fills the run.
        live_clocks: The clocks that `shape` reads from the run's `Progress` itself.
        params: The shapes of other hyperparameters.
        phases: The start and the name of each phase.
        tails: The factors of `shape` that become constant.
    """

    shape: Shape
    clock: str = "steps"
    end: Boundary | None = None
    live_clocks: frozenset[str] = frozenset()
    params: Mapping[str, Shape] = field(default_factory=dict)
    phases: tuple[tuple[Boundary, str], ...] = ()
    tails: tuple[Tail, ...] = ()

    def map_shapes(self, transform: Callable[[Shape], Shape]) -> Segment:
        """Return a copy with `transform` applied to `shape` and to each of `params`."""
        params = {name: transform(shape) for name, shape in self.params.items()}
        return replace(self, shape=transform(self.shape), params=params)

    def with_tail(self, start: Boundary) -> Segment:
        """Return a copy that is marked as constant from `start` on."""
        return replace(self, tails=(*self.tails, Tail(start, self)))

    def to_step_clock(self, run: Run) -> Segment:
        """Return the segment as a function of the step, which reads its own clock from `run.progress`."""
        if self.clock == "steps":
            return self
        read_clock = attrgetter(self.clock)
        progress = run.progress
        live = self.map_shapes(lambda shape: lambda step: shape(read_clock(progress)))
        return replace(live, clock="steps", live_clocks=self.live_clocks | {self.clock})

    def find_first_zero(self, clock: str) -> float | None:
        """Return the reading of `clock` from which the segment is 0, if that is known before the run."""
        readings = []
        for start, factor in self.tails:
            reading = start.get_static_reading(clock)
            if reading is not None and factor.clock == clock and not factor.live_clocks:
                with suppress(ValueError):  # an invalid factor is reported at the step that has it
                    if not factor.shape(reading):
                        readings.append(reading)
        return min(readings, default=None)

    def to_curve(self, run: Run) -> Curve:
        """Return the segment as a complete curve."""
        segment = self.to_step_clock(run)
        starts = [(start.get_static_reading("steps"), name) for start, name in self.phases]
        phases = {int(step): name for step, name in starts if step is not None}  # drops empty phases
        tails = [(start, factor.to_step_clock(run).shape) for start, factor in self.tails]

        def stays_zero(step: int) -> bool:
            has_ended = any(
                start.is_reached(step, run.progress) and not shape(step) for start, shape in tails
            )
            return has_ended and not segment.shape(step)

        first_zero = self.find_first_zero("steps")
        return Curve(
            at=segment.shape,
            clocks=segment.live_clocks - {"steps"},
            params=segment.params,
            phases=tuple(phases.items()),
            stays_zero=stays_zero,
            zero_from=None if first_zero is None else int(first_zero),
        )


type SegmentFactory = Callable[[Run, Boundary], Segment]
"""Creates the segment of a schedule that starts at a boundary of a run."""


def create_segment(
    run: Run, clock: str, start: Boundary, end: Boundary | None, create_shape: ShapeFactory
) -> Segment:
    """Return the segment whose shape is `create_shape` of the readings of `clock` at `start` and `end`."""
    static_begin = start.get_static_reading(clock)
    static_end = inf if end is None else end.get_static_reading(clock)
    if static_begin is not None and static_end is not None:
        return Segment(create_shape(static_begin, static_end), clock)
    progress = run.progress
    get_shape = lru_cache(maxsize=1)(create_shape)

    def evaluate(reading: float) -> float:
        begin = start.get_reading(clock, progress)
        begin = reading if begin is None else begin
        stop = None if end is None else end.get_reading(clock, progress)
        return get_shape(begin, inf if stop is None else stop)(max(reading, begin))

    return Segment(evaluate, clock, live_clocks=frozenset({start.clock, (end or start).clock}))


def apply_scale(create_shape: ShapeFactory, scale: StepScale | None) -> ShapeFactory:
    """Return a factory whose shapes are evaluated at the reference steps of `scale`, if there is one."""
    if scale is None:
        return create_shape
    convert = scale.to_reference
    return lambda begin, end: shapes.composed(create_shape(convert(begin), convert(end)), convert)


def chain_segments(run: Run, segments: Sequence[Segment]) -> Segment:
    """Concatenate `segments`: each applies until its end. Only the last may have no end."""
    ends = [segment.end for segment in segments[:-1] if segment.end is not None]
    clock = segments[0].clock if len({segment.clock for segment in segments}) == 1 else "steps"
    if any(end.get_static_reading(clock) is None for end in ends):
        clock = "steps"
    segments = [segment if segment.clock == clock else segment.to_step_clock(run) for segment in segments]
    readings = [end.get_static_reading(clock) for end in ends]
    edges = list(accumulate((reading for reading in readings if reading is not None), max))
    is_static = len(edges) == len(ends)
    live_clocks = frozenset[str]().union(*(segment.live_clocks for segment in segments))
    progress = run.progress

    def concatenate(parts: list[Shape]) -> Shape:
        if is_static:
            return shapes.switch(edges, parts)
        bounded_parts = list(zip(ends, parts, strict=False))
        last_part = parts[-1]

        def evaluate(step: int) -> float:
            for end, part in bounded_parts:
                if not end.is_reached(step, progress):
                    return part(step)
            return last_part(step)

        return evaluate

    names = {name: None for segment in segments for name in segment.params}
    return Segment(
        shape=concatenate([segment.shape for segment in segments]),
        clock=clock,
        end=segments[-1].end,
        live_clocks=live_clocks if is_static else live_clocks | {end.clock for end in ends},
        params={
            name: concatenate(_fill_param(name, segments, edges if is_static else None)) for name in names
        },
        phases=tuple(phase for segment in segments for phase in segment.phases),
        tails=segments[-1].tails,
    )


def _fill_param(name: str, segments: Sequence[Segment], edges: list[float] | None) -> list[Shape]:
    """Return the shape of hyperparameter `name` in each segment. One without it holds the nearest value."""
    owner = next(index for index, segment in enumerate(segments) if name in segment.params)
    filled = []
    for index, segment in enumerate(segments):
        if name in segment.params:
            owner = index
            filled.append(segment.params[name])
        elif edges is None or segments[owner].live_clocks:
            raise ValueError(
                f"Only some phases set {name}, and they are in different units. "
                f"Use one unit, or schedule {name} on its own with ParamScheduler."
            )
        else:
            nearest_edge = edges[owner - 1] if index < owner else edges[owner]
            filled.append(shapes.flat(segments[owner].params[name](nearest_edge)))
    return filled


def multiply_segments(run: Run, segments: Sequence[Segment]) -> Segment:
    """Return the product of segments that start together. It ends with the last of them."""
    if len({segment.clock for segment in segments}) > 1:
        segments = [segment.to_step_clock(run) for segment in segments]
    params: dict[str, Shape] = {}
    for segment in segments:
        for name in params.keys() & segment.params:
            raise ValueError(f"Two schedules of a product both set {name}. Turn it off in one of them.")
        params.update(segment.params)
    ends = [segment.end for segment in segments if segment.end is not None]
    comparable = len(ends) == len(segments) and len({(end.clock, end.base) for end in ends}) == 1
    return Segment(
        shape=reduce(shapes.multiplied, [segment.shape for segment in segments]),
        clock=segments[0].clock,
        end=max(ends, key=attrgetter("amount")) if comparable else None,
        live_clocks=frozenset[str]().union(*(segment.live_clocks for segment in segments)),
        params=params,
        phases=max((segment.phases for segment in segments), key=len),
        tails=tuple(tail for segment in segments for tail in segment.tails),
    )
