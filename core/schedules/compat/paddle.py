"""paddle's schedulers, as "paddle." and their class names, with their arguments."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import partial
from math import exp
from typing import Any

from ..argument_types import Count, Fraction, Function, Positive, RateOrSchedule
from ..base import Schedule
from ..curves import shapes
from ..errors import ScheduleConfigError
from . import formulas
from .base import (
    INTERVAL,
    LAST_EPOCH,
    VERBOSE,
    Formula,
    FormulaContext,
    FormulaSpec,
    create_lambda_spec,
    create_product_spec,
    register_formula,
)
from .formulas import AnnealStrategy, CyclicMode, ScaleMode

_register = partial(
    register_formula, source="paddle", shared=(LAST_EPOCH, VERBOSE, INTERVAL), rate="learning_rate"
)


@_register("paddle.NoamDecay")
def _build_noam(d_model: Positive, warmup_steps: Count, learning_rate: Positive = 1.0) -> FormulaSpec:
    """d_model^-0.5 min(t^-0.5, t warmup_steps^-1.5)."""
    return Formula(formulas.noam(d_model**-0.5, warmup_steps, 0.0))


@_register("paddle.PiecewiseDecay", rate=lambda given: max(given["values"]))
def _build_piecewise(boundaries: Sequence[float], values: Sequence[float]) -> FormulaSpec:
    """The rate values[i] until boundaries[i], and the last of values after them."""
    formulas.validate_piecewise("paddle.PiecewiseDecay", boundaries, values)
    return Formula(formulas.piecewise(boundaries, values), constant_from=max(boundaries))


@_register("paddle.NaturalExpDecay")
def _build_natural(learning_rate: Positive, gamma: Positive) -> FormulaSpec:
    """exp(-gamma t)."""
    return Formula(lambda t: exp(-gamma * t))


@_register("paddle.InverseTimeDecay")
def _build_inverse_time(learning_rate: Positive, gamma: float) -> FormulaSpec:
    """1 / (1 + gamma t)."""
    return Formula(lambda t: 1.0 / (1.0 + gamma * t))


@_register("paddle.PolynomialDecay")
def _build_polynomial(
    learning_rate: Positive,
    decay_steps: Count,
    end_lr: float = 0.0001,
    power: Positive = 1.0,
    cycle: bool = False,
) -> FormulaSpec:
    """Down to the rate end_lr as (1 - t / decay_steps)^power. With cycle, to the next multiple of them."""
    low = end_lr / learning_rate
    if cycle:
        return Formula(formulas.cyclic_polynomial(low, power, decay_steps))
    return Formula.create_bounded(shapes.eased(1.0, low, power, 0, decay_steps), decay_steps)


def _get_warmup_rate(given: Mapping[str, Any]) -> float:
    after = given["learning_rate"]
    return float((after.rate if isinstance(after, Schedule) else after) or given["end_lr"])


@_register("paddle.LinearWarmup", rate=_get_warmup_rate)
def _build_warmup(
    learning_rate: RateOrSchedule, warmup_steps: Count, start_lr: float, end_lr: Positive
) -> FormulaSpec:
    """Linear between two rates, then learning_rate: a rate, or a schedule from its beginning."""
    peak = _get_warmup_rate({"learning_rate": learning_rate, "end_lr": end_lr})
    add_warmup = partial(formulas.linear_warmup, warmup_steps, first=start_lr / peak, peak=end_lr / peak)

    def create(context: FormulaContext) -> Formula:
        if not isinstance(learning_rate, Schedule):
            return Formula(add_warmup(shapes.flat(1.0)), warmup_steps)
        after = context.create_inner_segment(learning_rate, warmup_steps)
        params = {
            name: shapes.switch([warmup_steps], [shapes.flat(shape(warmup_steps)), shape])
            for name, shape in after.params.items()
        }
        return Formula(
            add_warmup(after.shape), params=params, constant_from=after.find_first_zero(context.clock)
        )

    return create


@_register("paddle.ExponentialDecay")
def _build_exponential(learning_rate: Positive, gamma: Fraction) -> FormulaSpec:
    """gamma^t."""
    return Formula(shapes.geometric(gamma, False))


@_register("paddle.MultiStepDecay")
def _build_multistep(
    learning_rate: Positive, milestones: Sequence[float], gamma: Fraction = 0.1
) -> FormulaSpec:
    """Multiplies by gamma at each milestone."""
    formulas.validate_milestones("paddle.MultiStepDecay", milestones)
    return Formula(formulas.multistep(milestones, gamma))


@_register("paddle.StepDecay")
def _build_step(learning_rate: Positive, step_size: Count, gamma: Fraction = 0.1) -> FormulaSpec:
    """gamma^floor(t / step_size)."""
    return Formula(shapes.geometric(gamma, True, period=step_size))


@_register("paddle.LambdaDecay")
def _build_lambda(learning_rate: Positive, lr_lambda: Function) -> FormulaSpec:
    """lr_lambda(t)."""
    return create_lambda_spec(lr_lambda)


@_register("paddle.MultiplicativeDecay")
def _build_multiplicative(learning_rate: Positive, lr_lambda: Function) -> FormulaSpec:
    """The product of lr_lambda(1) to lr_lambda(t)."""
    return create_product_spec(lr_lambda)


@_register("paddle.CosineAnnealingDecay")
def _build_cosine(learning_rate: Positive, T_max: Count, eta_min: float = 0.0) -> FormulaSpec:
    """Half a cosine down to the rate eta_min at T_max, periodic after it."""
    return Formula(formulas.cosine_wave(eta_min / learning_rate, 0, T_max), T_max)


@_register("paddle.CosineAnnealingWarmRestarts")
def _build_restarts(
    learning_rate: Positive, T_0: Count, T_mult: Count = 1, eta_min: float = 0.0
) -> FormulaSpec:
    """Cosines down to the rate eta_min. The first lasts T_0, and each next one T_mult times as long."""
    return Formula(shapes.half_cosines(eta_min / learning_rate, T_mult, 1.0, period=T_0))


@_register("paddle.LinearLR")
def _build_linear(
    learning_rate: Positive, total_steps: Count, start_factor: Fraction = 1 / 3, end_factor: Fraction = 1.0
) -> FormulaSpec:
    """Linear from start_factor to end_factor over total_steps."""
    return Formula.create_bounded(
        shapes.eased(start_factor, end_factor, "linear", 0, total_steps), total_steps
    )


@_register("paddle.OneCycleLR", rate="max_learning_rate")
def _build_one_cycle(
    max_learning_rate: Positive,
    total_steps: Count | None = None,
    divide_factor: Positive = 25.0,
    end_learning_rate: float = 0.0001,
    phase_pct: Fraction = 0.3,
    anneal_strategy: AnnealStrategy = "cos",
    three_phase: bool = False,
) -> FormulaSpec:
    """Up to max_learning_rate, and down to end_learning_rate."""
    check_phase_pct("paddle.OneCycleLR", phase_pct, three_phase)
    factors = formulas.get_one_cycle_values(
        1 / divide_factor, 1.0, end_learning_rate / max_learning_rate, three_phase
    )

    def create(total: int, _: float) -> Formula:
        total = max(1, total)
        return Formula(formulas.one_cycle(total, phase_pct, factors, formulas.EASES[anneal_strategy]), total)

    return lambda context: context.create_spanning(total_steps, "total_steps", create)


def check_phase_pct(name: str, phase_pct: float, three_phase: bool) -> None:
    """Raise if the first two of three phases would fill the whole cycle."""
    if three_phase and phase_pct >= 0.5:
        raise ScheduleConfigError(
            f"With three_phase, phase_pct of {name} must be below 0.5; got {phase_pct}.", "phase_pct"
        )


@_register("paddle.CyclicLR", rate="max_learning_rate")
def _build_cyclic(
    base_learning_rate: float,
    max_learning_rate: Positive,
    step_size_up: Count,
    step_size_down: Count | None = None,
    mode: CyclicMode = "triangular",
    exp_gamma: float = 1.0,
    scale_fn: Function | None = None,
    scale_mode: ScaleMode = "cycle",
) -> FormulaSpec:
    """Triangles between base_learning_rate and max_learning_rate."""
    low = base_learning_rate / max_learning_rate
    down = step_size_down or step_size_up
    return Formula(formulas.cyclic(low, 1.0, step_size_up, down, mode, exp_gamma, scale_fn, scale_mode))
