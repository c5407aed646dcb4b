"""Formulas as functions of one clock's reading `t`. They depend on no unit and no optimizer.

Each function is named after the shape that it returns. A shape starts at the reading `begin` and holds its
last value from `end` on. Shapes run at every step, so each does its arithmetic in one call.
"""

from __future__ import annotations

from bisect import bisect_right
from collections.abc import Callable, Sequence
from math import cos, inf, log, log1p, nextafter, pi, pow, sqrt
from typing import Any, Literal

from ...utils.validation import validate_nonnegative

type Shape = Callable[[Any], float]
type Ease = Literal["linear", "cosine", "1-sqrt"]

_UNDERFLOW_EXPONENT = -750
"""exp() of this value is 0.0."""


def flat(value: float) -> Shape:
    """The constant `value`."""
    return lambda t: value


def eased(first: float, last: float, ease: Ease | float, begin: float, end: float) -> Shape:
    """From `first` to `last`. A number as `ease` is the power p of last + (first - last)(1 - u)^p."""
    length = end - begin
    drop = first - last
    amplitude = drop / 2
    frequency = pi / length if length > 0 else 0.0
    power = 1.0 if isinstance(ease, str) else ease

    def linear(t: float) -> float:
        return last if t >= end else first - drop * ((t - begin) / length)

    def cosine(t: float) -> float:
        return last if t >= end else last + amplitude * (1.0 + cos(frequency * (t - begin)))

    def square_root(t: float) -> float:
        return last if t >= end else first - drop * sqrt((t - begin) / length)

    def polynomial(t: float) -> float:
        return last if t >= end else last + drop * (1.0 - (t - begin) / length) ** power

    return {"linear": linear, "cosine": cosine, "1-sqrt": square_root}.get(str(ease), polynomial)


def geometric(gamma: float, staircase: bool, begin: float = 0, end: float = inf, period: float = 1) -> Shape:
    """gamma^(t / period), with the exponent rounded down if `staircase`."""
    last_offset = _get_last_offset(end - begin)

    def evaluate_clamped(t: float) -> float:
        t = min(t - begin, last_offset)
        return pow(gamma, t // period if staircase else t / period)

    if gamma > 1:
        return validated(evaluate_clamped, f"{gamma}^t")
    if 0 < gamma < 1:
        end = min(end, begin + period * (1 + _UNDERFLOW_EXPONENT / log(gamma)))
    final = evaluate_clamped(end)
    if staircase:
        return lambda t: final if t >= end else gamma ** ((t - begin) // period)
    if (begin, period) == (0, 1):
        return lambda t: final if t >= end else gamma**t
    return lambda t: final if t >= end else gamma ** ((t - begin) / period)


def power_law(gamma: float, power: float, begin: float = 0, end: float = inf, period: float = 1) -> Shape:
    """(1 + gamma t / period)^-power."""
    slope = gamma / period
    exponent = -power
    end = max(begin, end)
    return lambda t: (1.0 + slope * ((t if t < end else end) - begin)) ** exponent


def piecewise_constant(edges: Sequence[float], values: Sequence[float]) -> Shape:
    """`values[i]` once i of the sorted `edges` are reached."""
    return lambda t: values[bisect_right(edges, t)]


def compute_powers(gamma: float, count: int) -> list[float]:
    """Return 1, gamma, ..., gamma^count."""
    return list(map(geometric(gamma, True), range(count + 1)))


def half_cosines(
    low: float, growth: float, gamma: float, begin: float = 0, end: float = inf, period: float = 1
) -> Shape:
    """Cosine decays to `low`. Cycle n lasts period growth^n and starts (1 - low) gamma^n above `low`."""
    last_offset = _get_last_offset(end - begin)
    # These four values depend only on the cycle, so those of the latest cycle are cached.
    cycle_start = 0.0
    cycle_end = 0.0
    amplitude = 0.0
    frequency = 0.0

    def evaluate(t: float) -> float:
        nonlocal cycle_start, cycle_end, amplitude, frequency
        t = last_offset if t >= end else t - begin
        if not cycle_start <= t < cycle_end:
            index, cycle_start, cycle_end = _find_cycle(t, period, growth)
            amplitude = (1 - low) / 2 * gamma**index
            frequency = pi / (cycle_end - cycle_start)
        return low + amplitude * (1.0 + cos(frequency * (t - cycle_start)))

    return evaluate


def _find_cycle(t: float, period: float, growth: float) -> tuple[int, float, float]:
    """Return the index, the start and the end of the cycle that contains `t`."""
    if growth == 1:
        index = int(t // period)
        return index, index * period, (index + 1) * period
    estimate = int(log1p(t / period * (growth - 1)) / log(growth))
    starts = [period * (growth**index - 1) / (growth - 1) for index in range(estimate - 1, estimate + 3)]
    offset = min(bisect_right(starts, t), 3) - 1  # the logarithm may be rounded across a restart
    return estimate - 1 + offset, starts[offset], starts[offset + 1]


def triangles(
    low: float, high: float, rise: float, gamma: float, begin: float = 0, end: float = inf, period: float = 1
) -> Shape:
    """Up from `low` for `rise` of each `period`, then down. Peak n is (high - low) gamma^n above `low`."""
    last_offset = _get_last_offset(end - begin)
    height = high - low
    fall = period - rise

    def evaluate(t: float) -> float:
        t = last_offset if t >= end else t - begin
        offset = t % period
        fraction = offset / rise if offset < rise else (period - offset) / fall
        return low + height * gamma ** (t // period) * fraction  # type: ignore[no-any-return]

    return evaluate


def switch(edges: Sequence[float], shapes: Sequence[Shape]) -> Shape:
    """`shapes[i]` once i of the sorted `edges` are reached."""
    if not edges:
        return shapes[0]
    if len(edges) > 1:
        return lambda t: shapes[bisect_right(edges, t)](t)
    edge = edges[0]
    before, after = shapes
    if edge <= 0:
        return after
    return lambda t: before(t) if t < edge else after(t)


def shifted(shape: Shape, offset: float) -> Shape:
    """`shape`, starting at the reading `offset`."""
    return (lambda t: shape(t - offset)) if offset else shape


def clamped(shape: Shape, begin: float) -> Shape:
    """`shape`, with its value at `begin` for all earlier readings."""
    return lambda t: shape(t if t > begin else begin)


def composed(shape: Shape, convert: Callable[[float], float]) -> Shape:
    """`shape` of the reading after `convert`."""
    return lambda t: shape(convert(t))


def multiplied(left: Shape, right: Shape) -> Shape:
    """The product of two shapes."""

    def evaluate(t: float) -> float:
        value = left(t) * right(t)
        return value if value < inf else validate_nonnegative(value, f"The product of two schedules at {t}")

    return evaluate


def validated(function: Callable[[Any], Any], name: str, count: float = inf) -> Shape:
    """`function`, with an error that calls it `name` for a result that is not a finite number, 0 or more.

    Only its first `count` values are requested, since it may be a table with one entry for each step.
    """
    last = max(0, count - 1)

    def evaluate(t: float) -> float:
        try:
            value = function(t if t < last else last)
        except OverflowError:
            value = inf
        if value.__class__ is float and 0.0 <= value < inf:
            return value
        return validate_nonnegative(value, f"The value of {name} at {t}")

    return evaluate


def _get_last_offset(length: float) -> float:
    """Return the offset just below `length`, so that a discontinuity exactly at the end is not applied."""
    return nextafter(max(length, 0), 0)
