"""PaddleClas's schedulers, as "paddleclas." and their class names.

The number of epochs and their size come from the run. With `by_epoch` the counter counts epochs.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from math import cos, inf, isclose, pi

from ...utils.errors import logger
from ..argument_types import Count, Fraction, Function, Positive
from ..curves import shapes
from ..curves.shapes import Shape
from . import formulas
from .base import BY_EPOCH, LAST_EPOCH, VERBOSE, Formula, FormulaContext, FormulaSpec, register_formula
from .formulas import AnnealStrategy, CyclicMode, ScaleMode
from .paddle import check_phase_pct

_DEFAULT_DECAY_EPOCHS = 30
_DEFAULT_GAMMA = 0.1

_register = partial(
    register_formula,
    source="PaddleClas",
    shared=(BY_EPOCH, LAST_EPOCH, VERBOSE),
    rate="learning_rate",
    resumable_offset=True,
)


def _count_epochs(context: FormulaContext, epochs: float) -> float:
    """Convert `epochs` to the unit of the counter."""
    return epochs if context.clock == "epochs" else context.convert_epochs(epochs)


def _count_run(context: FormulaContext) -> float:
    """Return the length of the run in the unit of the counter."""
    if context.clock == "epochs":
        return context.require_final_count("epochs") - context.offset
    return context.count_run_steps()


def _count_warmup(context: FormulaContext, warmup_epoch: float) -> float:
    """Return the warm-up in the unit of the counter, not rounded, and at most as long as the run."""
    return min(
        _count_epochs(context, warmup_epoch), _count_run(context) if context.final_count < inf else inf
    )


def _create_spec(
    warmup_epoch: float, first: float, create_body: Callable[[FormulaContext], Shape], peak: float = 1.0
) -> FormulaSpec:
    """Return a warm-up from `first` to `peak` followed by `create_body(context)`."""

    def create(context: FormulaContext) -> Formula:
        warmup = _count_warmup(context, warmup_epoch)
        warmup = warmup if context.clock == "epochs" else round(warmup)
        shape = formulas.prefixed_warmup(warmup, create_body(context), first, peak)
        return context.rescale(Formula(shape), context.run.length.epoch_scale)

    return create


@_register("paddleclas.Constant", shared=(LAST_EPOCH, VERBOSE))
def _build_constant(learning_rate: Positive) -> FormulaSpec:
    """The constant rate learning_rate."""
    return Formula(shapes.flat(1.0))


@_register("paddleclas.ConstLR")
def _build_warmup(
    learning_rate: Positive, warmup_epoch: float = 0.0, warmup_start_lr: float = 0.0
) -> FormulaSpec:
    """The constant rate learning_rate, after a warm-up."""
    return _create_spec(warmup_epoch, warmup_start_lr / learning_rate, lambda _: shapes.flat(1.0))


@_register("paddleclas.Linear")
def _build_linear(
    learning_rate: Positive,
    end_lr: float = 0.0,
    power: Positive = 1.0,
    cycle: bool = False,
    warmup_epoch: float = 0.0,
    warmup_start_lr: float = 0.0,
) -> FormulaSpec:
    """Down to the rate end_lr as (1 - u)^power between the warm-up and the end of the run."""
    low = end_lr / learning_rate

    def create(context: FormulaContext) -> Formula:
        warmup = _count_warmup(context, warmup_epoch)
        length = _count_run(context) - warmup
        decay = shapes.flat(1.0)
        if length > 0:
            decay = (
                formulas.cyclic_polynomial(low, power, length)
                if cycle
                else shapes.eased(1.0, low, power, 0, length)
            )
        # PaddleClas converts this warm-up to steps even where the counter counts epochs.
        warmup = round(context.convert_epochs(warmup) if context.clock == "epochs" else warmup)
        shape = formulas.prefixed_warmup(warmup, decay, warmup_start_lr / learning_rate)
        return context.rescale(Formula(shape), context.run.length.epoch_scale)

    return create


@_register("paddleclas.Cosine")
def _build_cosine(
    learning_rate: Positive, eta_min: float = 0.0, warmup_epoch: float = 0.0, warmup_start_lr: float = 0.0
) -> FormulaSpec:
    """Half a cosine down to the rate eta_min between the warm-up and the end of the run."""

    def create_body(context: FormulaContext) -> Shape:
        length = _count_run(context) - _count_warmup(context, warmup_epoch)
        if length <= 0:
            return shapes.flat(1.0)
        return formulas.recursive_cosine(
            eta_min / learning_rate, length, 0 if warmup_epoch else context.offset
        )

    return _create_spec(warmup_epoch, warmup_start_lr / learning_rate, create_body)


@_register("paddleclas.Step")
def _build_step(
    learning_rate: Positive,
    step_size: Positive,
    gamma: Fraction,
    warmup_epoch: float = 0.0,
    warmup_start_lr: float = 0.0,
) -> FormulaSpec:
    """Multiplies by gamma every step_size epochs."""

    def create_body(context: FormulaContext) -> Shape:
        period = step_size if context.clock == "epochs" else max(1, int(context.convert_epochs(step_size)))
        return shapes.geometric(gamma, True, period=period)

    return _create_spec(warmup_epoch, warmup_start_lr / learning_rate, create_body)


@_register("paddleclas.MultiStepDecay")
def _build_multistep(
    learning_rate: Positive,
    milestones: Sequence[float],
    gamma: Fraction = 0.1,
    warmup_epoch: float = 0.0,
    warmup_start_lr: float = 0.0,
) -> FormulaSpec:
    """Multiplies by gamma at each of the epochs in milestones."""
    formulas.validate_milestones("paddleclas.MultiStepDecay", milestones)

    def create_body(context: FormulaContext) -> Shape:
        return formulas.multistep([_count_epochs(context, epoch) for epoch in milestones], gamma)

    return _create_spec(warmup_epoch, warmup_start_lr / learning_rate, create_body)


@_register(
    "paddleclas.Piecewise", rate=lambda arguments: arguments["learning_rate"] or max(arguments["values"])
)
def _build_piecewise(
    decay_epochs: Sequence[float],
    values: Sequence[float],
    warmup_epoch: float = 0.0,
    warmup_start_lr: float = 0.0,
    learning_rate: float | None = None,
) -> FormulaSpec:
    """The rate values[i] until decay_epochs[i]. With learning_rate, a tenth of it every 30 epochs instead."""
    if not learning_rate:
        formulas.validate_piecewise("paddleclas.Piecewise", decay_epochs, values)

        def create_body(context: FormulaContext) -> Shape:
            return formulas.piecewise([_count_epochs(context, epoch) for epoch in decay_epochs], values)

        return _create_spec(warmup_epoch, warmup_start_lr / max(values), create_body, values[0] / max(values))

    same_epochs = all(epoch == _DEFAULT_DECAY_EPOCHS * index for index, epoch in enumerate(decay_epochs, 1))
    same_values = all(
        isclose(value, learning_rate * _DEFAULT_GAMMA**index) for index, value in enumerate(values)
    )
    if not (same_epochs and same_values):
        logger.warning(
            "With learning_rate=%g, PaddleClas's Piecewise ignores decay_epochs and values, and divides the "
            "rate by 10 every 30 epochs. So does this schedule. Remove learning_rate to use the lists.",
            learning_rate,
        )

    def create_default_body(context: FormulaContext) -> Shape:
        period = _count_epochs(context, _DEFAULT_DECAY_EPOCHS)
        return shapes.geometric(_DEFAULT_GAMMA, True, end=_count_run(context), period=period)

    return _create_spec(warmup_epoch, warmup_start_lr / learning_rate, create_default_body)


@_register("paddleclas.Cyclic", rate="max_learning_rate")
def _build_cyclic(
    base_learning_rate: float,
    max_learning_rate: Positive,
    step_size_up: Count,
    step_size_down: Count | None = None,
    mode: CyclicMode = "triangular",
    exp_gamma: float = 1.0,
    scale_fn: Function | None = None,
    scale_mode: ScaleMode = "cycle",
    warmup_epoch: float = 0.0,
    warmup_start_lr: float = 0.0,
) -> FormulaSpec:
    """Triangles between base_learning_rate and max_learning_rate, after a warm-up to the former."""
    low = base_learning_rate / max_learning_rate
    down = step_size_down or step_size_up
    triangles = formulas.cyclic(low, 1.0, step_size_up, down, mode, exp_gamma, scale_fn, scale_mode)

    def create(context: FormulaContext) -> Formula:
        warmup = _count_warmup(context, warmup_epoch)
        if context.clock == "steps":  # the triangles count real steps, so only the warm-up follows a resize
            warmup = context.to_real_count(round(warmup), context.run.length.epoch_scale)
        return Formula(formulas.prefixed_warmup(warmup, triangles, warmup_start_lr / max_learning_rate, low))

    return create


@_register("paddleclas.OneCycleLR", rate="max_learning_rate")
def _build_one_cycle(
    max_learning_rate: Positive,
    divide_factor: Positive = 25.0,
    end_learning_rate: float = 1e-10,
    phase_pct: Fraction = 0.3,
    anneal_strategy: AnnealStrategy = "cos",
    three_phase: bool = False,
    warmup_epoch: float = 0.0,
    warmup_start_lr: float = 0.0,
) -> FormulaSpec:
    """Up to max_learning_rate and down to end_learning_rate, over the steps of the run."""
    check_phase_pct("paddleclas.OneCycleLR", phase_pct, three_phase)
    factors = formulas.get_one_cycle_values(
        1 / divide_factor, 1.0, end_learning_rate / max_learning_rate, three_phase
    )

    def create_body(context: FormulaContext) -> Shape:
        total = max(1, context.count_run_steps())
        return formulas.one_cycle(total, phase_pct, factors, formulas.EASES[anneal_strategy])

    return _create_spec(warmup_epoch, warmup_start_lr / max_learning_rate, create_body)


@_register("paddleclas.CosineFixmatch")
def _build_cosine_fixmatch(
    learning_rate: Positive, num_warmup_steps: int, num_cycles: float = 7 / 16
) -> FormulaSpec:
    """From 0 to 1 over num_warmup_steps, then max(0, cos(pi num_cycles u))."""

    def create(context: FormulaContext) -> Formula:
        scale = context.run.length.epoch_scale
        warmup = context.to_reference_count(num_warmup_steps, scale)
        frequency = pi * num_cycles / max(1, context.count_run_steps() - warmup)
        shape = formulas.prefixed_warmup(warmup, lambda t: max(0.0, cos(frequency * t)))
        return context.rescale(Formula(shape), scale, num_warmup_steps)

    return create
