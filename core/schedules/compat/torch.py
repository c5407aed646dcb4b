"""torch's schedulers, by their class names and arguments."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from math import inf

from ..argument_types import Count, Fraction, Function, PerGroup, Positive
from ..base import Schedule
from ..builder import NamedSchedule
from ..curves import shapes
from ..curves.boundaries import Boundary
from ..curves.segments import chain_segments, multiply_segments
from ..errors import ScheduleConfigError
from . import formulas
from .base import (
    INTERVAL,
    LAST_EPOCH,
    Formula,
    FormulaContext,
    FormulaSpec,
    create_lambda_spec,
    create_product_spec,
    register_formula,
)
from .formulas import AnnealStrategy, CyclicMode, ScaleMode

_MAX_CHAINED = 32
_MULTIPLYING_NAMES = {
    "StepLR",
    "MultiStepLR",
    "ConstantLR",
    "LinearLR",
    "ExponentialLR",
    "PolynomialLR",
    "MultiplicativeLR",
}
"""The schedulers that only multiply the rate that they find in the optimizer."""
_CONTINUING_NAMES = {"MultiplicativeLR", "SWALR", "SequentialLR", "ChainedScheduler"}
"""The schedulers that continue from the rate of the previous phase."""

_register = partial(register_formula, source="torch", shared=(LAST_EPOCH, INTERVAL))


@_register("LambdaLR")
def _build_lambda(lr_lambda: PerGroup[Function]) -> FormulaSpec:
    """lr_lambda(t)."""
    return create_lambda_spec(lr_lambda)


@_register("MultiplicativeLR")
def _build_multiplicative(lr_lambda: PerGroup[Function]) -> FormulaSpec:
    """The product of lr_lambda(1) to lr_lambda(t)."""
    return create_product_spec(lr_lambda)


@_register("StepLR")
def _build_step(step_size: Count, gamma: float = 0.1) -> FormulaSpec:
    """gamma^floor(t / step_size)."""
    return Formula(shapes.geometric(gamma, True, period=step_size))


@_register("MultiStepLR")
def _build_multistep(milestones: Sequence[int], gamma: float = 0.1) -> FormulaSpec:
    """Multiplies by gamma at each milestone."""
    return Formula(formulas.multistep(milestones, gamma))


@_register("ConstantLR")
def _build_constant(factor: Fraction = 1 / 3, total_iters: int = 5) -> FormulaSpec:
    """factor until total_iters, then 1."""
    return Formula(
        shapes.piecewise_constant([total_iters] if total_iters else [], [factor, 1.0]), total_iters
    )


@_register("LinearLR")
def _build_linear(
    start_factor: Fraction = 1 / 3, end_factor: Fraction = 1.0, total_iters: int = 5
) -> FormulaSpec:
    """Linear from start_factor to end_factor over total_iters."""
    last = end_factor if total_iters else start_factor
    return Formula.create_bounded(shapes.eased(start_factor, last, "linear", 0, total_iters), total_iters)


@_register("ExponentialLR")
def _build_exponential(gamma: float) -> FormulaSpec:
    """gamma^t."""
    return Formula(shapes.geometric(gamma, False))


@_register("PolynomialLR")
def _build_polynomial(total_iters: int = 5, power: float = 1.0) -> FormulaSpec:
    """(1 - t / total_iters)^power."""
    return Formula.create_bounded(
        shapes.eased(1.0, 0.0 if total_iters and power else 1.0, power, 0, total_iters), total_iters
    )


@_register("CosineAnnealingLR", floor="eta_min")
def _build_cosine(T_max: Positive, eta_min: float = 0.0) -> FormulaSpec:
    """Half a cosine down to the rate eta_min at T_max, periodic after it."""
    return lambda context: Formula(
        formulas.cosine_wave(context.to_factor(eta_min, "eta_min"), 0, T_max), T_max
    )


@_register("CosineAnnealingWarmRestarts", floor="eta_min")
def _build_restarts(T_0: Count, T_mult: Count = 1, eta_min: float = 0.0) -> FormulaSpec:
    """Cosines down to the rate eta_min. The first lasts T_0, and each next one T_mult times as long."""
    return lambda context: Formula(
        shapes.half_cosines(context.to_factor(eta_min, "eta_min"), T_mult, 1.0, period=T_0)
    )


@_register("SWALR", floor="swa_lr")
def _build_swa(
    swa_lr: PerGroup[float], anneal_epochs: int = 10, anneal_strategy: AnnealStrategy = "cos"
) -> FormulaSpec:
    """Anneals to the rate swa_lr, and stays there."""
    ease = formulas.EASES[anneal_strategy]
    return lambda context: Formula.create_bounded(
        shapes.eased(1.0, context.to_factor(swa_lr, "swa_lr"), ease, 0, anneal_epochs), anneal_epochs
    )


@_register("CyclicLR", rate="max_lr")
def _build_cyclic(
    base_lr: PerGroup[float],
    max_lr: PerGroup[Positive],
    step_size_up: Positive = 2000.0,
    step_size_down: float | None = None,
    mode: CyclicMode = "triangular",
    gamma: float = 1.0,
    scale_fn: Function | None = None,
    scale_mode: ScaleMode = "cycle",
    cycle_momentum: bool = True,
    base_momentum: PerGroup[float] = 0.8,
    max_momentum: PerGroup[float] = 0.9,
) -> FormulaSpec:
    """Triangles between the rates base_lr and max_lr, with momentum moving the other way."""
    down = step_size_up if step_size_down is None else step_size_down
    create_triangles = partial(
        formulas.cyclic,
        up=step_size_up,
        down=down,
        mode=mode,
        gamma=gamma,
        scale=scale_fn,
        scale_mode=scale_mode,
    )
    params = {"momentum": create_triangles(max_momentum, base_momentum)} if cycle_momentum else {}
    return Formula(create_triangles(base_lr / max_lr, 1.0), params=params)


@_register("OneCycleLR", rate="max_lr")
def _build_one_cycle(
    max_lr: PerGroup[Positive],
    total_steps: Count | None = None,
    epochs: Count | None = None,
    steps_per_epoch: Count | None = None,
    pct_start: Fraction = 0.3,
    anneal_strategy: AnnealStrategy = "cos",
    cycle_momentum: bool = True,
    base_momentum: PerGroup[float] = 0.85,
    max_momentum: PerGroup[float] = 0.95,
    div_factor: Positive = 25.0,
    final_div_factor: Positive = 1e4,
    three_phase: bool = False,
) -> FormulaSpec:
    """Up to the rate max_lr and far down again, with momentum moving the other way."""
    if total_steps is None and (epochs is None) != (steps_per_epoch is None):
        raise ScheduleConfigError(
            f"OneCycleLR needs epochs and steps_per_epoch together; got {epochs} and {steps_per_epoch}. "
            "Give both, or total_steps, or none of them to span the run.",
            "steps_per_epoch" if epochs is None else "epochs",
        )
    ease = formulas.EASES[anneal_strategy]
    factors = formulas.get_one_cycle_values(
        1 / div_factor, 1.0, 1 / div_factor / final_div_factor, three_phase
    )
    momenta = formulas.get_one_cycle_values(max_momentum, base_momentum, max_momentum, three_phase)

    def create(total: int, _: float) -> Formula:
        total = max(1, total)
        params = {"momentum": formulas.one_cycle(total, pct_start, momenta, ease)} if cycle_momentum else {}
        return Formula(formulas.one_cycle(total, pct_start, factors, ease), total, params)

    total = total_steps or (epochs * steps_per_epoch if epochs and steps_per_epoch else None)
    return lambda context: context.create_spanning(total, "total_steps", create)


def _get_torch_name(schedule: Schedule) -> str | None:
    """Return the class name of `schedule`, or `None` if it is not one of torch's."""
    if isinstance(schedule, NamedSchedule) and schedule.builder.source == "torch":
        return schedule.builder.name
    return None


@_register("SequentialLR")
def _build_sequential(schedulers: Sequence[Schedule], milestones: Sequence[int]) -> FormulaSpec:
    """Starts the next of schedulers, from its own beginning, at each milestone."""
    if len(milestones) != len(schedulers) - 1 or list(milestones) != sorted(milestones):
        raise ScheduleConfigError(
            "SequentialLR needs one milestone fewer than schedulers, in rising order; got "
            f"{list(milestones)!r:.200} for {len(schedulers)} schedulers.",
            "milestones",
        )
    for index, phase in enumerate(schedulers):
        if phase.rate is not None or (index and _get_torch_name(phase) in _CONTINUING_NAMES):
            raise ScheduleConfigError(
                f"In torch's SequentialLR the rates of {phase!r} and its neighbours depend on each other's "
                "writes to the optimizer. Use schedules.sequence, where each phase has its own formula.",
                "schedulers",
                index,
            )

    def create(context: FormulaContext) -> Formula:
        ends = [*(Boundary(context.clock, milestone) for milestone in milestones), None]
        phases = zip(schedulers, [0, *milestones], ends, strict=True)
        segments = [
            replace(context.create_inner_segment(phase, start), end=end) for phase, start, end in phases
        ]
        return Formula.from_segment(chain_segments(context.run, segments))

    return create


@_register("ChainedScheduler", shared=(INTERVAL,))
def _build_chained(schedulers: Sequence[Schedule]) -> FormulaSpec:
    """The product of schedulers."""
    if not 0 < len(schedulers) <= _MAX_CHAINED:
        raise ScheduleConfigError(
            f"ChainedScheduler takes from 1 to {_MAX_CHAINED} schedulers; got {len(schedulers)}.",
            "schedulers",
        )
    _check_multiplying(schedulers, 0)

    def create(context: FormulaContext) -> Formula:
        _check_multiplying(schedulers, context.final_count if context.final_count < inf else 0)
        segments = [context.create_inner_segment(factor) for factor in schedulers]
        return Formula.from_segment(multiply_segments(context.run, segments))

    return create


def _check_multiplying(schedulers: Sequence[Schedule], final_count: float) -> None:
    """Raise unless each of `schedulers` only multiplies the rate until its counter reads `final_count`."""
    for index, scheduler in enumerate(schedulers):
        name = _get_torch_name(scheduler)
        multiplies = name is None or name in _MULTIPLYING_NAMES
        if name == "CosineAnnealingLR" and isinstance(scheduler, NamedSchedule):
            multiplies = (
                "eta_min" not in scheduler.arguments and final_count <= scheduler.arguments["T_max"] + 1
            )
        if scheduler.rate is not None or not multiplies:
            raise ScheduleConfigError(
                f"In torch's ChainedScheduler {scheduler!r} does not only multiply the rate (a cosine does "
                "so with eta_min=0 and until T_max). For the product of the formulas, write a * b.",
                "schedulers",
                index,
            )
