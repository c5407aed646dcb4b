"""Formulas that several libraries have under different names, as shapes of their own counter."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from itertools import accumulate, pairwise
from math import cos, inf, nextafter, pi
from typing import Literal

from ...utils.validation import validate_nonnegative
from ..curves import shapes
from ..curves.shapes import Ease, Shape
from ..errors import ScheduleConfigError

type AnnealStrategy = Literal["cos", "linear"]
type CyclicMode = Literal["triangular", "triangular2", "exp_range"]
type ScaleMode = Literal["cycle", "iterations"]

EASES: dict[str, Ease] = {"cos": "cosine", "linear": "linear"}
_BLOCK_SIZE = 256


def linear_warmup(steps: float, after: Shape, first: float = 0.0, peak: float = 1.0) -> Shape:
    """Linear from `first` towards `peak` for `steps`, and `after` of the same counter from there on."""
    return shapes.switch([steps], [shapes.eased(first, peak, "linear", 0, steps), after])


def prefixed_warmup(steps: float, after: Shape, first: float = 0.0, peak: float = 1.0) -> Shape:
    """paddle's `LinearWarmup`: as `linear_warmup`, but the counter of `after` starts at 0."""
    return linear_warmup(steps, shapes.shifted(after, steps), first, peak)


def triangle(warmup: float, total: float) -> Shape:
    """From 0 to 1 over `warmup`, and back to 0 at `total`."""
    return linear_warmup(warmup, shapes.eased(1.0, 0.0, "linear", warmup, total))


def cosine_wave(low: float, begin: float, length: float, cycles: float = 0.5) -> Shape:
    """A periodic cosine between 1 and `low` that completes `cycles` periods in `length`."""
    amplitude = (1 - low) / 2
    frequency = 2 * pi * cycles / length
    return lambda t: low + amplitude * (1.0 + cos(frequency * (t - begin)))


def recursive_cosine(low: float, length: float, offset: int) -> Shape:
    """paddle's recursive cosine, which takes its base rate as the value at the count `offset` - 1."""
    wave = cosine_wave(low, 0, length)
    if not 1 < offset <= length:
        return wave
    gain = 2 / (1.0 + cos(pi * (offset - 1) / length))
    return shapes.switch([length], [lambda t: low + (wave(t) - low) * gain, wave])


def cyclic_polynomial(low: float, power: float, period: float) -> Shape:
    """A polynomial decay to `low` whose end is the next multiple of `period`."""
    drop = 1 - low
    return lambda t: low + drop * ((remaining := -t % period) / (t + remaining)) ** power if t else 1.0


def noam(scale: float, warmup: float, first: float) -> Shape:
    """scale min(t^-0.5, t warmup^-1.5), and `first` at t = 0."""
    slope = scale * warmup**-1.5
    return lambda t: scale * t**-0.5 if t > warmup else slope * t if t else first


def validate_piecewise(name: str, boundaries: Sequence[float], values: Sequence[float]) -> None:
    """Raise unless paddle's `PiecewiseDecay` accepts these lists and one of `values` is above 0."""
    if not 0 < len(boundaries) < len(values) or not max(values):
        raise ScheduleConfigError(
            f"{name} needs one more value than boundaries, and one of them above 0; got the boundaries "
            f"{list(boundaries)!r:.200} and the values {list(values)!r:.200}.",
            "values",
        )


def piecewise(boundaries: Sequence[float], values: Sequence[float]) -> Shape:
    """values[i] / max(values) until boundaries[i], and the last of `values` after all boundaries."""
    peak = max(values)
    factors = [value / peak for value in (*values[: len(boundaries)], values[-1])]
    return shapes.piecewise_constant(list(accumulate(boundaries, max)), factors)


def validate_milestones(name: str, milestones: Sequence[float]) -> None:
    """Raise unless `milestones` strictly increase, as paddle's `MultiStepDecay` requires."""
    if any(a >= b for a, b in pairwise(milestones)):
        raise ScheduleConfigError(
            f"The milestones of {name} must increase; got {list(milestones)!r:.200}. Sort them.", "milestones"
        )


def multistep(milestones: Sequence[float], gamma: float) -> Shape:
    """gamma to the number of `milestones` reached."""
    return shapes.piecewise_constant(sorted(milestones), shapes.compute_powers(gamma, len(milestones)))


def get_one_cycle_values(first: float, peak: float, last: float, three_phase: bool) -> list[float]:
    """Return the values at the ends of the phases of a one-cycle schedule."""
    return [first, peak, first, last] if three_phase else [first, peak, last]


def one_cycle(total: float, fraction: float, values: Sequence[float], ease: Ease) -> Shape:
    """Through three or four `values`: the second after `fraction` of `total`, the last at `total` - 1.

    The sources extrapolate the last phase by one step and then raise. That step is kept unless it is
    negative. After it, the value at `total` - 1 is held.
    """
    ends = [*[0.0, fraction * total - 1, 2 * fraction * total - 2][: len(values) - 1], total - 1]
    phases = [
        shapes.eased(values[i], values[i + 1], ease, ends[i], ends[i + 1]) for i in range(len(values) - 1)
    ]
    edges = [min(nextafter(end, inf), total) for end in ends[1:-1]]
    last = shapes.switch(edges, phases)(total - 1)
    extrapolated = last
    if ends[-2] < total - 1:
        excess = 1 / (total - 1 - ends[-2])
        extrapolated += (values[-2] - last) * ((1 - cos(pi * excess)) / 2 if ease == "cosine" else -excess)
    tail = shapes.piecewise_constant([total + 1], [extrapolated if extrapolated >= 0 else last, last])
    return shapes.switch([*edges, total], [*phases, tail])


def cyclic(
    low: float,
    high: float,
    up: float,
    down: float,
    mode: str,
    gamma: float,
    scale: Callable[[int], float] | None,
    scale_mode: str,
) -> Shape:
    """Triangles from `low` to `high`, whose height is scaled by `mode` or by the function `scale`."""
    period = up + down
    if scale is None and mode != "exp_range":
        return shapes.triangles(low, high, up, 0.5 if mode == "triangular2" else 1.0, period=period)
    unit = shapes.triangles(0.0, 1.0, up, 1.0, period=period)
    height = high - low
    function = scale or shapes.geometric(gamma, False)
    if scale and scale_mode == "cycle":
        return shapes.validated(lambda t: low + height * unit(t) * function(int(t // period) + 1), "CyclicLR")
    return shapes.validated(lambda t: low + height * unit(t) * function(t), "CyclicLR")


def running_product(function: Callable[[int], float], name: str) -> Shape:
    """function(1) function(2) ... function(t). It caches the latest block and each block's first value."""
    block_values = [1.0]
    window = [1.0]
    window_start = 0

    def evaluate(t: int) -> float:
        nonlocal window, window_start
        if not window_start <= t < window_start + _BLOCK_SIZE:
            block = min(t // _BLOCK_SIZE, len(block_values) - 1)
            if window_start != block * _BLOCK_SIZE:
                window_start = block * _BLOCK_SIZE
                window = [block_values[block]]
        while (count := window_start + len(window)) <= t:
            value = window[-1] * validate_nonnegative(function(count), name)
            if len(window) < _BLOCK_SIZE:
                window.append(value)
            else:
                window_start = count
                window = [value]
                block_values[count // _BLOCK_SIZE : count // _BLOCK_SIZE + 1] = [value]
        return window[t - window_start]

    return evaluate
