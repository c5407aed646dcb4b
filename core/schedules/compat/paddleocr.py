"""PaddleOCR's schedulers, as "paddleocr." and their class names, and the name `Polynomial`.

The number of epochs and their size come from the run. A warm-up delays the curve and does not shorten it.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial

from ...utils.errors import logger
from ..argument_types import Count, Fraction, Positive
from ..curves import shapes
from ..curves.shapes import Shape
from . import formulas
from .base import LAST_EPOCH, STEP_INTERVAL, VERBOSE, Formula, FormulaContext, FormulaSpec, register_formula
from .formulas import AnnealStrategy

_TWO_STEP_EPOCHS = 200

_register = partial(
    register_formula,
    source="PaddleOCR",
    shared=(LAST_EPOCH, VERBOSE),
    rate="learning_rate",
    resumable_offset=True,
)


def _create_spec(
    warmup_epoch: float, create_body: Callable[[FormulaContext, int], Shape], peak: float = 1.0
) -> FormulaSpec:
    """Return a warm-up from 0 to `peak` followed by `create_body(context, warmup_steps)`."""

    def create(context: FormulaContext) -> Formula:
        warmup = round(context.convert_epochs(warmup_epoch))
        shape = formulas.prefixed_warmup(warmup, create_body(context, warmup), peak=peak)
        return context.rescale(Formula(shape), context.run.length.epoch_scale)

    return create


def _create_cosine(context: FormulaContext, warmup: float, low: float = 0.0) -> Shape:
    return formulas.recursive_cosine(low, max(1, context.count_run_steps()), 0 if warmup else context.offset)


@_register("paddleocr.Const")
def _build_constant(learning_rate: Positive, warmup_epoch: float = 0.0) -> FormulaSpec:
    """The constant rate learning_rate."""
    return _create_spec(warmup_epoch, lambda *_: shapes.flat(1.0))


@_register("paddleocr.Linear")
def _build_linear(
    learning_rate: Positive, end_lr: float = 0.0, power: Positive = 1.0, warmup_epoch: float = 0.0
) -> FormulaSpec:
    """Down to the rate end_lr as (1 - u)^power over the length of the run."""
    low = end_lr / learning_rate
    return _create_spec(
        warmup_epoch, lambda context, _: shapes.eased(1.0, low, power, 0, context.count_run_steps())
    )


@_register("paddleocr.Cosine")
def _build_cosine(learning_rate: Positive, warmup_epoch: float = 0.0) -> FormulaSpec:
    """Half a cosine down to 0 over the length of the run."""
    return _create_spec(warmup_epoch, _create_cosine)


@_register("paddleocr.LinearWarmupCosine")
def _build_linear_warmup_cosine(
    learning_rate: Positive, warmup_steps: int = 5000, start_lr: float = 1e-5, min_lr: float = 1e-8
) -> FormulaSpec:
    """From the rate start_lr over warmup_steps, then half a cosine down to the rate min_lr."""

    def create(context: FormulaContext) -> Formula:
        scale = context.run.length.epoch_scale
        warmup = context.to_reference_count(warmup_steps, scale)
        decay = _create_cosine(context, warmup, min_lr / learning_rate)
        shape = formulas.prefixed_warmup(warmup, decay, start_lr / learning_rate)
        return context.rescale(Formula(shape), scale, warmup_steps)

    return create


@_register("paddleocr.Step")
def _build_step(
    learning_rate: Positive, step_size: Positive, gamma: Fraction, warmup_epoch: float = 0.0
) -> FormulaSpec:
    """Multiplies by gamma every step_size epochs."""
    return _create_spec(
        warmup_epoch,
        lambda context, _: shapes.geometric(gamma, True, period=context.convert_epochs(step_size)),
    )


@_register("paddleocr.MultiStepDecay")
def _build_multistep(
    learning_rate: Positive, milestones: Sequence[float], gamma: Fraction, warmup_epoch: float = 0.0
) -> FormulaSpec:
    """Multiplies by gamma at each of the epochs in milestones."""
    formulas.validate_milestones("paddleocr.MultiStepDecay", milestones)
    return _create_spec(
        warmup_epoch,
        lambda context, _: formulas.multistep(list(map(context.convert_epochs, milestones)), gamma),
    )


@_register("paddleocr.Piecewise", rate=lambda arguments: max(arguments["values"]))
def _build_piecewise(
    decay_epochs: Sequence[float],
    values: Sequence[float],
    warmup_epoch: float = 0.0,
    learning_rate: float | None = None,
) -> FormulaSpec:
    """The rate values[i] until decay_epochs[i]. PaddleOCR's own configs add learning_rate, with no effect."""
    formulas.validate_piecewise("paddleocr.Piecewise", decay_epochs, values)
    if learning_rate not in (None, values[0]):
        logger.warning(
            "learning_rate=%g of paddleocr.Piecewise has no effect, as in PaddleOCR. The first rate is %g.",
            learning_rate,
            values[0],
        )
    return _create_spec(
        warmup_epoch,
        lambda context, _: formulas.piecewise(list(map(context.convert_epochs, decay_epochs)), values),
        values[0] / max(values),
    )


@_register("paddleocr.CyclicalCosine")
def _build_cyclical_cosine(
    learning_rate: Positive, cycle: Positive, warmup_epoch: float = 0.0
) -> FormulaSpec:
    """Half a cosine down to 0, restarted every cycle epochs."""

    def create_body(context: FormulaContext, _: int) -> Shape:
        return shapes.half_cosines(0.0, 1, 1.0, period=max(1, round(context.convert_epochs(cycle))))

    return _create_spec(warmup_epoch, create_body)


@_register("paddleocr.OneCycle", rate="max_lr")
def _build_one_cycle(
    max_lr: Positive,
    anneal_strategy: AnnealStrategy = "cos",
    three_phase: bool = False,
    warmup_epoch: float = 0.0,
) -> FormulaSpec:
    """From max_lr / 25 up to max_lr over 30% of the run, then down to max_lr / 250,000."""
    factors = formulas.get_one_cycle_values(1 / 25, 1.0, 1 / 25 / 1e4, three_phase)
    ease = formulas.EASES[anneal_strategy]
    return _create_spec(
        warmup_epoch,
        lambda context, _: formulas.one_cycle(max(1, context.count_run_steps()), 0.3, factors, ease),
    )


@_register("paddleocr.DecayLearningRate", shared=(VERBOSE,))
def _build_decay(learning_rate: Positive, factor: Positive = 0.9, end_lr: float = 0.0) -> FormulaSpec:
    """(1 - u)^factor over the length of the run. PaddleOCR's own configs add end_lr, with no effect."""
    if end_lr:
        logger.warning(
            "end_lr=%g of paddleocr.DecayLearningRate has no effect, as in PaddleOCR: the rate decays to 0. "
            "The name Linear, with power=, applies it.",
            end_lr,
        )
    return _create_spec(0, lambda context, _: shapes.eased(1.0, 0.0, factor, 0, context.count_run_steps()))


@_register("paddleocr.TwoStepCosine")
def _build_two_step_cosine(learning_rate: Positive, warmup_epoch: float = 0.0) -> FormulaSpec:
    """Half a cosine over 200 epochs, then the remainder of half a cosine over the length of the run."""

    def create_body(context: FormulaContext, warmup: int) -> Shape:
        first_length = context.convert_epochs(_TWO_STEP_EPOCHS)
        first = formulas.recursive_cosine(0.0, first_length, 0 if warmup else context.offset)
        # Without a warm-up PaddleOCR uses a recursion, which stays at the 0 that the first cosine reaches.
        second = _create_cosine(context, warmup) if warmup else shapes.flat(0.0)
        return lambda t: first(t) if t <= first_length else second(t)

    return _create_spec(warmup_epoch, create_body)


@register_formula("Polynomial", source="PaddleOCR", shared=(LAST_EPOCH, STEP_INTERVAL), rate="learning_rate")
def _build_polynomial(
    learning_rate: Positive,
    epochs: int | None = None,
    step_each_epoch: Count | None = None,
    end_lr: float = 0.0,
    power: Positive = 1.0,
    warmup_epoch: float = 0.0,
    warmup_start_lr: float = 0.0,
    by_epoch: bool = True,
) -> FormulaSpec:
    """A linear warm-up, then down to the rate end_lr as (1 - u)^power over all of epochs."""
    if epochs is not None and warmup_epoch >= epochs and warmup_epoch:
        _warn_of_long_warmup(warmup_epoch)
    epoch_size = step_each_epoch if by_epoch else 1

    def create(context: FormulaContext) -> Formula:
        length = context.run.length
        scale = None if epoch_size else length.epoch_scale

        def count_steps(epoch_count: float) -> int:
            return int(epoch_count * epoch_size if epoch_size else context.convert_epochs(epoch_count))

        if epochs is not None:
            decay = count_steps(epochs)
        elif by_epoch and step_each_epoch and length.epochs is not None:
            decay = count_steps(length.epochs)
        else:
            scale = length.run_scale if epoch_size else scale
            total = length.require_steps("Polynomial with no epochs=")
            decay = total if scale is None else round(scale.to_reference(total))
        warmup: float = min(count_steps(warmup_epoch), decay)
        if epochs is None and 0 < warmup == decay:
            _warn_of_long_warmup(warmup_epoch)
        real_warmup = warmup if epoch_size else 0
        if real_warmup:
            warmup = context.to_reference_count(real_warmup, scale)
        fall = shapes.eased(1.0, end_lr / learning_rate if decay else 1.0, power, warmup, warmup + decay)
        shape = formulas.linear_warmup(warmup, fall, warmup_start_lr / learning_rate)
        return context.rescale(Formula.create_bounded(shape, warmup + decay), scale, real_warmup)

    return create


def _warn_of_long_warmup(warmup_epoch: float) -> None:
    logger.warning(
        "warmup_epoch=%g of Polynomial is not less than epochs, so it is cut to epochs and the whole run "
        "is warm-up.",
        warmup_epoch,
    )
