"""transformers' scheduler types, as "transformers." and the type, with the arguments of its functions.

Every type also takes `warmup_ratio` and `learning_rate`, as `TrainingArguments` does.
`num_training_steps` defaults to the run's.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from math import ceil, cos, pi, sqrt
from typing import NamedTuple

from ...durations import Duration
from ..argument_types import Fraction, Positive
from ..curves import shapes
from ..curves.preset_support import create_floor_resolver, to_factor
from ..curves.shapes import Ease, Shape
from ..errors import ScheduleConfigError
from . import formulas
from .base import (
    LAST_EPOCH,
    STEP_INTERVAL,
    Formula,
    FormulaContext,
    FormulaSpec,
    create_parameter,
    register_formula,
)

_LEARNING_RATE = create_parameter("learning_rate", Positive | None, None)
_register = partial(
    register_formula,
    source="transformers",
    shared=(_LEARNING_RATE, LAST_EPOCH, STEP_INTERVAL),
    rate="learning_rate",
)


class _Lengths(NamedTuple):
    """The arguments that set the warm-up and the total length."""

    num_warmup_steps: int
    num_training_steps: int | None
    warmup_ratio: float


def _create_spec(
    lengths: _Lengths,
    create_shape: Callable[[FormulaContext, float, int], Shape],
    *,
    ends_constant: bool = False,
) -> FormulaSpec:
    """Return the spec of `create_shape(context, warmup, total)`."""
    if lengths.num_warmup_steps and lengths.warmup_ratio:
        raise ScheduleConfigError(
            f"Give the warm-up in steps ({lengths.num_warmup_steps}) or as warmup_ratio "
            f"({lengths.warmup_ratio}), not both: transformers would ignore the ratio.",
            "warmup_ratio",
        )

    def create(context: FormulaContext, total: int, warmup: float) -> Formula:
        warmup = warmup or ceil(total * lengths.warmup_ratio)
        constant_from = max(total, warmup) if ends_constant else None
        return Formula(create_shape(context, warmup, total), total, constant_from=constant_from)

    return lambda context: context.create_spanning(
        lengths.num_training_steps, "num_training_steps", partial(create, context), lengths.num_warmup_steps
    )


def _create_open_ended_spec(lengths: _Lengths, create_shape: Callable[[float], Shape]) -> FormulaSpec:
    """Return the spec of `create_shape(warmup)`, which needs the total only for `warmup_ratio`."""
    if lengths.warmup_ratio:
        return _create_spec(lengths, lambda _, warmup, __: create_shape(warmup))
    return Formula(create_shape(lengths.num_warmup_steps), lengths.num_training_steps)


def _create_wave(warmup: float, total: int, cycles: float, low: float = 0.0, lead: int = 0) -> Shape:
    return formulas.cosine_wave(low, warmup - lead, max(1, total - warmup), cycles)


def _create_floor_resolver(
    min_lr: float | None, min_lr_rate: float | None
) -> Callable[[FormulaContext], float]:
    if min_lr is None and min_lr_rate is None:
        raise ValueError("This schedule needs its floor. Give min_lr (a rate) or min_lr_rate (a factor).")
    resolve_floor = create_floor_resolver(min_lr_rate, min_lr)
    return lambda context: resolve_floor(context.run)


@_register("transformers.constant")
def _build_constant(
    num_warmup_steps: int = 0, num_training_steps: int | None = None, warmup_ratio: Fraction = 0.0
) -> FormulaSpec:
    """Always 1."""
    if num_warmup_steps or warmup_ratio:
        key = "num_warmup_steps" if num_warmup_steps else "warmup_ratio"
        raise ScheduleConfigError(
            f"transformers.constant has no warm-up; got {key}={num_warmup_steps or warmup_ratio}, which "
            "transformers ignores. Leave it out, or use transformers.constant_with_warmup.",
            key,
        )
    return Formula(shapes.flat(1.0), num_training_steps)


@_register("transformers.constant_with_warmup")
def _build_warmup(
    num_warmup_steps: int = 0, num_training_steps: int | None = None, warmup_ratio: Fraction = 0.0
) -> FormulaSpec:
    """From 0 to 1, then constant."""
    lengths = _Lengths(num_warmup_steps, num_training_steps, warmup_ratio)
    return _create_open_ended_spec(lengths, partial(shapes.eased, 0.0, 1.0, "linear", 0))


@_register("transformers.linear")
def _build_linear(
    num_warmup_steps: int = 0, num_training_steps: int | None = None, warmup_ratio: Fraction = 0.0
) -> FormulaSpec:
    """From 0 to 1, then linearly to 0."""
    lengths = _Lengths(num_warmup_steps, num_training_steps, warmup_ratio)
    return _create_spec(
        lengths, lambda _, warmup, total: formulas.triangle(warmup, total), ends_constant=True
    )


@_register("transformers.cosine")
def _build_cosine(
    num_warmup_steps: int = 0,
    num_training_steps: int | None = None,
    num_cycles: float = 0.5,
    warmup_ratio: Fraction = 0.0,
) -> FormulaSpec:
    """From 0 to 1, then num_cycles periods of a cosine."""

    def create_shape(_: FormulaContext, warmup: float, total: int) -> Shape:
        return formulas.linear_warmup(warmup, _create_wave(warmup, total, num_cycles))

    return _create_spec(_Lengths(num_warmup_steps, num_training_steps, warmup_ratio), create_shape)


@_register("transformers.cosine_with_restarts")
def _build_restarts(
    num_warmup_steps: int = 0,
    num_training_steps: int | None = None,
    num_cycles: float = 1.0,
    warmup_ratio: Fraction = 0.0,
) -> FormulaSpec:
    """From 0 to 1, then num_cycles cosines that each fall from 1 to 0."""

    def create_shape(_: FormulaContext, warmup: float, total: int) -> Shape:
        length = max(1, total - warmup)

        def evaluate_decay(t: float) -> float:
            # The order of operations is that of transformers, so that rounding gives the same restart steps.
            fraction = (t - warmup) / length
            return 0.0 if fraction >= 1 else (1.0 + cos(pi * (num_cycles * fraction % 1.0))) / 2

        return formulas.linear_warmup(warmup, evaluate_decay)

    lengths = _Lengths(num_warmup_steps, num_training_steps, warmup_ratio)
    return _create_spec(lengths, create_shape, ends_constant=True)


@_register("transformers.polynomial")
def _build_polynomial(
    num_warmup_steps: int = 0,
    num_training_steps: int | None = None,
    lr_end: float = 1e-7,
    power: Positive = 1.0,
    warmup_ratio: Fraction = 0.0,
) -> FormulaSpec:
    """From 0 to 1, then down to the rate lr_end as (1 - u)^power."""

    def create_shape(context: FormulaContext, warmup: float, total: int) -> Shape:
        lr = context.run.lr
        if (low := to_factor(lr_end, "lr_end", lr)) >= 1:
            raise ValueError(f"lr_end={lr_end!r} must be below the learning rate, {lr!r}. Lower it.")
        return formulas.linear_warmup(warmup, shapes.eased(1.0, low, power, warmup, total))

    lengths = _Lengths(num_warmup_steps, num_training_steps, warmup_ratio)
    return _create_spec(lengths, create_shape, ends_constant=True)


@_register("transformers.inverse_sqrt")
def _build_inverse_sqrt(
    num_warmup_steps: int = 0,
    num_training_steps: int | None = None,
    timescale: Positive | None = None,
    warmup_ratio: Fraction = 0.0,
) -> FormulaSpec:
    """From 0 to 1, then 1 / sqrt(1 + (t - num_warmup_steps) / timescale)."""

    def create_shape(warmup: float) -> Shape:
        decay = shapes.power_law(1.0, 0.5, warmup, period=timescale or warmup or 10_000)
        return formulas.linear_warmup(warmup, decay)

    return _create_open_ended_spec(_Lengths(num_warmup_steps, num_training_steps, warmup_ratio), create_shape)


@_register("transformers.cosine_with_min_lr")
def _build_cosine_with_min_lr(
    num_warmup_steps: int = 0,
    num_training_steps: int | None = None,
    num_cycles: float = 0.5,
    min_lr: float | None = None,
    min_lr_rate: float | None = None,
    warmup_ratio: Fraction = 0.0,
) -> FormulaSpec:
    """From 0 to 1, then a cosine down to the rate min_lr or the factor min_lr_rate."""
    resolve_floor = _create_floor_resolver(min_lr, min_lr_rate)

    def create_shape(context: FormulaContext, warmup: float, total: int) -> Shape:
        return formulas.linear_warmup(warmup, _create_wave(warmup, total, num_cycles, resolve_floor(context)))

    return _create_spec(_Lengths(num_warmup_steps, num_training_steps, warmup_ratio), create_shape)


@_register("transformers.cosine_warmup_with_min_lr")
def _build_cosine_warmup_with_min_lr(
    num_warmup_steps: int = 0,
    num_training_steps: int | None = None,
    num_cycles: float = 0.5,
    min_lr: float | None = None,
    min_lr_rate: float | None = None,
    warmup_lr_rate: float | None = None,
    warmup_ratio: Fraction = 0.0,
) -> FormulaSpec:
    """As cosine_with_min_lr but one step ahead, and from the factor warmup_lr_rate if that is given."""
    resolve_floor = _create_floor_resolver(min_lr, min_lr_rate)

    def create_shape(context: FormulaContext, warmup: float, total: int) -> Shape:
        rise = shapes.eased(0.0, 1.0, "linear", -1, warmup - 1)
        if warmup_lr_rate is not None:
            rise = shapes.eased(warmup_lr_rate, 1.0, "linear", 0, max(1, warmup - 1))
        return shapes.switch(
            [warmup], [rise, _create_wave(warmup, total, num_cycles, resolve_floor(context), 1)]
        )

    return _create_spec(_Lengths(num_warmup_steps, num_training_steps, warmup_ratio), create_shape)


@_register("transformers.warmup_stable_decay")
def _build_wsd(
    num_decay_steps: int,
    num_warmup_steps: int = 0,
    num_training_steps: int | None = None,
    num_stable_steps: int | None = None,
    warmup_type: Ease = "linear",
    decay_type: Ease = "cosine",
    min_lr_ratio: Fraction = 0.0,
    num_cycles: float = 0.5,
    warmup_ratio: Fraction = 0.0,
) -> FormulaSpec:
    """From min_lr_ratio to 1, stable, and down to min_lr_ratio over num_decay_steps."""
    low = min_lr_ratio

    def create_shape(context: FormulaContext, warmup: float, total: float) -> Shape:
        scale = context.run.length.run_scale
        if num_stable_steps is not None:
            total = warmup + num_stable_steps + num_decay_steps
        decay_start = total - num_decay_steps
        if scale is not None and num_stable_steps is None and num_training_steps is None:
            length = context.run.length
            step = length.count_back(Duration(num_decay_steps, "steps"), length.require_steps(context.name))
            decay_start = context.to_reference_count(step - context.start + context.offset, scale)

        def rise_by_root(t: float) -> float:
            return 1.0 - (1.0 - low) * sqrt(1.0 - t / warmup)

        rise = rise_by_root if warmup_type == "1-sqrt" else shapes.eased(low, 1.0, warmup_type, 0, warmup)
        fall = shapes.eased(1.0, low, decay_type, decay_start, total)
        if decay_type == "cosine":
            fall = formulas.cosine_wave(low, decay_start, (total - decay_start) or 1, num_cycles)
        edges = [warmup, max(warmup, decay_start), max(warmup, total)]
        return shapes.switch(edges, [rise, shapes.flat(1.0), fall, shapes.flat(low)])

    total_steps = num_training_steps
    if num_stable_steps is not None and not warmup_ratio:
        total_steps = num_warmup_steps + num_stable_steps + num_decay_steps
    ends_with_total = num_stable_steps is None or not warmup_ratio
    lengths = _Lengths(num_warmup_steps, total_steps, warmup_ratio)
    return _create_spec(lengths, create_shape, ends_constant=ends_with_total)
