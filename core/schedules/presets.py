"""Predefined schedules.

Each takes `warmup=` and `length=`, which includes the warm-up and defaults to the rest of the run. With
W warm-up steps of T, step t < W has the factor (t + 1) / W. After that, u = (t - W) / (T - W).
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from itertools import pairwise
from math import nextafter

from ..durations import Duration, DurationLike, get_clock_name, parse_duration
from .argument_types import Fraction, Positive
from .base import Run
from .builder import export_builder
from .curves import shapes
from .curves.boundaries import Boundary
from .curves.preset_support import (
    PresetBounds,
    create_constant_body,
    create_filling_body,
    create_floor_resolver,
    create_periodic_body,
    create_preset,
    create_ramp_body,
    get_epoch_interval,
    validate_period,
)
from .curves.segments import Segment, SegmentFactory, chain_segments, create_segment
from .curves.shapes import Ease, Shape
from .errors import ScheduleConfigError


@export_builder
def constant(
    factor: float = 1.0, *, warmup: DurationLike | None = None, length: DurationLike | None = None
) -> SegmentFactory:
    """Always `factor`, after any warm-up to it."""
    create_body = partial(create_constant_body, value=factor)
    return create_preset(
        "constant",
        create_body,
        warmup,
        length,
        warmup_values=(0.0, factor),
        open_ended=True,
        count_epochs=True,
    )


def _create_decay(
    name: str,
    ease: Ease | float,
    warmup: DurationLike | None,
    length: DurationLike | None,
    final: float | None,
    min_lr: float | None,
) -> SegmentFactory:
    resolve_floor = create_floor_resolver(final, min_lr)
    return create_preset(
        name, lambda bounds: create_ramp_body(bounds, 1.0, resolve_floor(bounds.run), ease), warmup, length
    )


@export_builder
def linear(
    *,
    warmup: DurationLike | None = None,
    length: DurationLike | None = None,
    final: float | None = None,
    min_lr: float | None = None,
) -> SegmentFactory:
    """Linear from 1 to `final`: final + (1 - final)(1 - u)."""
    return _create_decay("linear", "linear", warmup, length, final, min_lr)


@export_builder
def cosine(
    *,
    warmup: DurationLike | None = None,
    length: DurationLike | None = None,
    final: float | None = None,
    min_lr: float | None = None,
) -> SegmentFactory:
    """Half a cosine from 1 to `final`: final + (1 - final)(1 + cos(pi u)) / 2."""
    return _create_decay("cosine", "cosine", warmup, length, final, min_lr)


@export_builder
def polynomial(
    power: Positive = 1.0,
    *,
    warmup: DurationLike | None = None,
    length: DurationLike | None = None,
    final: float | None = None,
    min_lr: float | None = None,
) -> SegmentFactory:
    """From 1 to `final`: final + (1 - final)(1 - u)^power."""
    return _create_decay("polynomial", power, warmup, length, final, min_lr)


@export_builder
def wsd(
    *,
    decay: DurationLike = "10%",
    ease: Ease = "linear",
    warmup: DurationLike | None = None,
    length: DurationLike | None = None,
    final: float | None = None,
    min_lr: float | None = None,
) -> SegmentFactory:
    """Warm-up, stable at 1, then down to `final` over the last `decay`: linear, cosine or 1-sqrt."""
    resolve_floor = create_floor_resolver(final, min_lr)
    decay_length = parse_duration(decay)

    def create_body(bounds: PresetBounds) -> Segment:
        assert bounds.end is not None
        length = bounds.run.length
        decay_start = _find_decay_start(bounds, length.resolve(decay_length))
        end = bounds.end
        if decay_length.unit == "steps" and length.resizes and decay_start.amount >= length.resizes[-1].step:
            end = replace(end, scale=None)  # no resize interrupts the decay, so it counts real steps
        stable = replace(create_constant_body(bounds, 1.0), end=decay_start)
        decaying = create_ramp_body(
            bounds._replace(start=decay_start, end=end), 1.0, resolve_floor(bounds.run), ease
        )
        phases = ((bounds.start, "stable"), (decay_start, "decay"))
        return replace(chain_segments(bounds.run, [stable, decaying]), phases=phases)

    return create_preset("wsd", create_body, warmup, length)


def _find_decay_start(bounds: PresetBounds, decay: Duration) -> Boundary:
    """Return the boundary that is `decay` before the end of `bounds`."""
    run, _, start, end = bounds
    assert end is not None
    if decay.amount and get_clock_name(decay) != end.clock:
        raise ValueError(
            f"The decay of wsd, {decay!r}, cannot be counted back from an end in {end.clock}. "
            "Give decay= and length= in the same unit."
        )
    length = run.length
    origin = 0
    if decay.unit == "epochs" and length.epoch_ranges:  # the last epochs may differ in size from the first
        origin = int(length.epoch_to_step(max(0, length.step_to_epoch(end.amount) - decay.amount)))
    decay_end = Boundary("steps", origin).add_duration(decay, run)
    boundary = replace(end, amount=end.amount - (decay_end.amount - origin))
    if decay.amount and end.base is None and (end.scale or length.get_scale(decay)):
        # The decay was validated before the resize. It may now have fewer steps left than it specifies.
        boundary = replace(end, amount=length.count_back(decay, int(end.amount)))
    elif boundary.amount + decay_end.rounding < 0 or start.is_after(
        replace(boundary, amount=boundary.amount + decay_end.rounding)
    ):
        raise ValueError(
            f"The decay of wsd, {decay!r}, does not fit between the warm-up's end ({start}) and the "
            f"schedule's ({end}). Shorten decay= or warmup=."
        )
    return start if boundary.amount < 0 or replace(start, rounding=0).is_after(boundary) else boundary


@export_builder
def one_cycle(
    *,
    rise: Fraction = 0.3,
    initial: float = 0.04,
    ease: Ease = "cosine",
    momentum: Sequence[Fraction] | None = None,
    warmup: DurationLike | None = None,
    length: DurationLike | None = None,
    final: float | None = None,
    min_lr: float | None = None,
) -> SegmentFactory:
    """Up from `initial` to 1 over the fraction `rise` of its length, then down to `final`.

    A `warmup` replaces that rise. `momentum=(0.95, 0.85)` moves momentum the other way: the
    first value at both ends and the second at the peak.
    """
    resolve_floor = create_floor_resolver(final, min_lr)
    if momentum is not None and len(momentum) != 2:
        raise ScheduleConfigError(
            f"momentum of one_cycle must be a pair, such as (0.95, 0.85); got {momentum!r}.", "momentum"
        )

    def create_shape(first: float, peak: float, last: float, begin: float, end: float) -> Shape:
        peak_time = begin + rise * (end - begin)
        if rise:  # rounding must not remove a very short rise
            peak_time = max(peak_time, nextafter(begin, end))
        rising = shapes.eased(first, peak, ease, begin, peak_time)
        return shapes.switch([peak_time], [rising, shapes.eased(peak, last, ease, peak_time, end)])

    def create_cycle(
        warmup_start: float, first: float, peak: float, get_last: Callable[[Run], float]
    ) -> SegmentFactory:
        def create_body(bounds: PresetBounds) -> Segment:
            if bounds.start == bounds.origin:
                return create_filling_body(bounds, partial(create_shape, first, peak, get_last(bounds.run)))
            return create_ramp_body(bounds, peak, get_last(bounds.run), ease)

        return create_preset("one_cycle", create_body, warmup, length, warmup_values=(warmup_start, peak))

    create_rate = create_cycle(0.0, initial, 1.0, resolve_floor)
    if momentum is None:
        return create_rate
    high, low = momentum
    create_momentum = create_cycle(high, high, low, lambda _: high)
    return lambda run, start: replace(
        create_rate(run, start), params={"momentum": create_momentum(run, start).shape}
    )


@export_builder
def restarts(
    period: DurationLike,
    *,
    growth: float = 1.0,
    gamma: Fraction = 1.0,
    warmup: DurationLike | None = None,
    length: DurationLike | None = None,
    final: float | None = None,
    min_lr: float | None = None,
) -> SegmentFactory:
    """A cosine to `final`, repeatedly. Each is `growth` times as long and `gamma` times as high."""
    resolve_floor = create_floor_resolver(final, min_lr)
    cycle_length = validate_period(period, "period", "restarts")
    if growth < 1:
        raise ScheduleConfigError(f"growth of restarts must be 1 or more; got {growth!r}.", "growth")

    def create_body(bounds: PresetBounds) -> Segment:
        create_shape = partial(shapes.half_cosines, resolve_floor(bounds.run), growth, gamma)
        return create_periodic_body(bounds, cycle_length, create_shape)

    return create_preset("restarts", create_body, warmup, length, open_ended=True)


@export_builder
def cyclic(
    period: DurationLike,
    *,
    low: float | None = None,
    gamma: Fraction = 1.0,
    warmup: DurationLike | None = None,
    length: DurationLike | None = None,
    min_lr: float | None = None,
) -> SegmentFactory:
    """Triangles from `low` (default 0.1) to 1 and back, each `gamma` times as high as the one before.

    A `warmup` replaces the first rise.
    """
    resolve_floor = create_floor_resolver(low, min_lr, 0.1)
    cycle_length = validate_period(period, "period", "cyclic")

    def create_body(bounds: PresetBounds) -> Segment:
        floor = resolve_floor(bounds.run)
        has_warmup = bounds.start != bounds.origin

        def create_shape(begin: float, end: float, size: float) -> Shape:
            return shapes.triangles(floor, 1.0, size / 2, gamma, begin - has_warmup * size / 2, end, size)

        return create_periodic_body(bounds, cycle_length, create_shape)

    return create_preset("cyclic", create_body, warmup, length, open_ended=True)


@export_builder
def step(
    every: DurationLike,
    gamma: float = 0.1,
    *,
    warmup: DurationLike | None = None,
    length: DurationLike | None = None,
) -> SegmentFactory:
    """A staircase: gamma^floor(t / every), with t counted from the start, warm-up included."""
    period = validate_period(every, "every", "step")
    create_shape = partial(shapes.geometric, gamma, True)

    def create_body(bounds: PresetBounds) -> Segment:
        if interval := get_epoch_interval(bounds, period):
            return Segment(create_shape(*interval, period.amount), "epochs")
        return create_periodic_body(bounds._replace(start=bounds.origin), period, create_shape)

    return create_preset("step", create_body, warmup, length, open_ended=True, count_epochs=True)


@export_builder
def multistep(
    milestones: Sequence[DurationLike],
    gamma: float = 0.1,
    *,
    warmup: DurationLike | None = None,
    length: DurationLike | None = None,
) -> SegmentFactory:
    """Multiplies by `gamma` at each of the `milestones`, which count from the start, warm-up included."""
    durations = [parse_duration(value) for value in milestones]
    factors = shapes.compute_powers(gamma, len(durations))
    order_message = f"The milestones of multistep must be in rising order; got {durations!r:.200}. Sort them."
    clock_message = f"The milestones of multistep must be on one clock; got {durations!r:.200}. Use one unit."
    if any(a.unit == b.unit and a.amount > b.amount for a, b in pairwise(durations)):
        raise ScheduleConfigError(order_message, "milestones")
    if len({get_clock_name(duration) for duration in durations if duration.unit != "%"}) > 1:
        raise ScheduleConfigError(clock_message, "milestones")

    def create_shape(offsets: list[float], begin: float, end: float) -> Shape:
        return shapes.piecewise_constant(
            [begin + offset for offset in offsets if begin + offset < end], factors
        )

    def create_body(bounds: PresetBounds) -> Segment:
        if interval := get_epoch_interval(bounds, *durations):
            shape = create_shape([duration.amount for duration in durations], *interval)
            return Segment(shape, "epochs" if durations else "steps")
        run = bounds.run
        resolved = [run.length.resolve(duration) for duration in durations]
        clock, *other_clocks = set(map(get_clock_name, resolved)) or {"steps"}
        if other_clocks:
            raise ValueError(clock_message)
        origin = bounds.origin.estimate_step(run)
        offsets = [run.length.to_steps(d, origin) if clock == "steps" else d.amount for d in resolved]
        if offsets != sorted(offsets):
            if not run.length.resizes:  # a resize may move milestones in steps past those in epochs
                raise ValueError(order_message)
            offsets.sort()
        return create_segment(run, clock, bounds.origin, bounds.end, partial(create_shape, offsets))

    return create_preset("multistep", create_body, warmup, length, open_ended=True, count_epochs=True)


@export_builder
def exponential(
    gamma: float,
    every: DurationLike,
    *,
    warmup: DurationLike | None = None,
    length: DurationLike | None = None,
) -> SegmentFactory:
    """Falls smoothly by `gamma` in each `every`: gamma^((t - W) / every)."""
    period = validate_period(every, "every", "exponential")
    return _create_periodic("exponential", period, partial(shapes.geometric, gamma, False), warmup, length)


@export_builder
def inverse_time(
    gamma: float,
    every: DurationLike,
    *,
    warmup: DurationLike | None = None,
    length: DurationLike | None = None,
) -> SegmentFactory:
    """1 / (1 + gamma (t - W) / every)."""
    period = validate_period(every, "every", "inverse_time")
    return _create_periodic("inverse_time", period, partial(shapes.power_law, gamma, 1.0), warmup, length)


@export_builder
def inverse_sqrt(
    timescale: DurationLike | None = None,
    *,
    warmup: DurationLike | None = None,
    length: DurationLike | None = None,
) -> SegmentFactory:
    """1 / sqrt(1 + (t - W) / timescale). The timescale defaults to the warm-up, which gives sqrt(W / t)."""
    if (scale := timescale or warmup) is None:
        raise ValueError(
            'inverse_sqrt needs warmup= or timescale=, such as "4000 steps", to set its timescale.'
        )
    period = validate_period(scale, "timescale", "inverse_sqrt")
    return _create_periodic("inverse_sqrt", period, partial(shapes.power_law, 1.0, 0.5), warmup, length)


def _create_periodic(
    name: str,
    period: Duration,
    create_shape: Callable[[float, float, float], Shape],
    warmup: DurationLike | None,
    length: DurationLike | None,
) -> SegmentFactory:
    create_body = partial(create_periodic_body, period=period, create_shape=create_shape)
    return create_preset(name, create_body, warmup, length, open_ended=True)
