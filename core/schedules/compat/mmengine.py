"""mmengine's rate schedulers, as "mmengine." and their class names, and its lists of them.

Each scheduler is active from `begin` to `end`, and updates the rate that the others left.
"""

from __future__ import annotations

from bisect import bisect_right
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate
from math import ceil, floor, inf, pi, sin
from typing import Any, NamedTuple

from ..argument_types import Count, Fraction, LastEpoch, Positive
from ..base import Schedule
from ..builder import Builder, BuildResult, GroupDependence, NamedSchedule, add_builder
from ..curves import shapes
from ..errors import ScheduleConfigError
from . import formulas
from .base import VERBOSE, Counter, Formula, FormulaContext, create_formula_segment, create_parameter
from .formulas import AnnealStrategy
from .recurrence import Recurrence, Stage, UpdateRule

LIST_NAME = "mmengine.param_scheduler"
_MAX_SCHEDULERS = 100
_SHARED = (
    create_parameter("begin", float, 0.0),
    create_parameter("end", Positive | None, None),
    create_parameter("by_epoch", bool, True),
    create_parameter("convert_to_iter_based", bool, False),
    create_parameter("last_step", LastEpoch, -1),
    VERBOSE,
)


class _RuleContext(NamedTuple):
    """What a rule needs from the run.

    Attributes:
        span: `end` - `begin`, in the unit of the rule's counter.
        unit: The counts in one unit of the arguments: the epoch size with `convert_to_iter_based`, else 1.
        base: The factor of mmengine's `initial_lr`.
        to_factor: Converts an absolute rate, given with its argument's name.
    """

    span: float
    unit: float
    base: float
    to_factor: Callable[[float, str], float]


@dataclass(frozen=True)
class _RuleSpec:
    """A scheduler's own arguments, as the function that creates its rule.

    Attributes:
        spans_interval: Whether the shape epoch_ranges from `begin` to `end`.
        initial_lr: The rate with which the scheduler replaces `initial_lr` for those after it.
    """

    create: Callable[[_RuleContext], UpdateRule]
    spans_interval: bool = False
    initial_lr: float | None = None


class _Entry(NamedTuple):
    """One scheduler of a list. `end` is `None` for the end of the run."""

    spec: _RuleSpec
    begin: float
    end: float | None
    by_epoch: bool
    converted: bool

    @property
    def counts_epochs(self) -> bool:
        return self.by_epoch and not self.converted


def _read_entry(function: Callable[..., _RuleSpec], arguments: Mapping[str, Any]) -> _Entry:
    own = dict(arguments)
    begin, end, by_epoch, converted, last_step, _ = (own.pop(p.name, p.default) for p in _SHARED)
    if last_step != -1:
        raise ScheduleConfigError(
            f"last_step={last_step} is mmengine's way to resume, and a resumed run knows its step. Remove "
            "it.",
            "last_step",
        )
    if converted and not by_epoch:
        raise ScheduleConfigError(
            "convert_to_iter_based converts epochs, so it needs by_epoch=True.", "convert_to_iter_based"
        )
    if end is not None and end <= begin:
        raise ScheduleConfigError(f"end must be above begin={begin:g}; got {end:g}.", "end")
    for key, value in (("begin", begin), ("end", end)):
        if not converted and value is not None and value != int(value):
            raise ScheduleConfigError(
                f"{key} must be a whole number unless convert_to_iter_based is set; got {value}.", key
            )
    return _Entry(function(**own), begin, end, by_epoch, converted)


def _register[F: Callable[..., _RuleSpec]](name: str) -> Callable[[F], F]:
    def decorate(function: F) -> F:
        def invoke(**arguments: Any) -> BuildResult:
            result = _combine_entries(name, [_read_entry(function, arguments)])
            is_absolute = arguments.get("eta_min") or arguments.get("eta_max")
            return result._replace(dependence=GroupDependence.RATE) if is_absolute else result

        add_builder(Builder(name, function, "mmengine", _SHARED, invoke))
        return function

    return decorate


def _build_list(schedulers: Sequence[Schedule]) -> BuildResult:
    """A list of mmengine's schedulers, which update the rate in this order."""
    if not 0 < len(schedulers) <= _MAX_SCHEDULERS:
        raise ScheduleConfigError(
            f"{LIST_NAME} takes from 1 to {_MAX_SCHEDULERS} schedulers; got {len(schedulers)}.", "schedulers"
        )
    entries = []
    for index, item in enumerate(schedulers):
        if not isinstance(item, NamedSchedule) or item.builder.extra_parameters is not _SHARED:
            raise ScheduleConfigError(
                f"{LIST_NAME} takes only mmengine's schedulers; got {item!r:.80}. To multiply, write a * b.",
                "schedulers",
                index,
            )
        entries.append(_read_entry(item.builder.function, item.arguments))
    return _combine_entries(LIST_NAME, entries)


add_builder(Builder(LIST_NAME, _build_list, "mmengine"))


def _combine_entries(name: str, entries: Sequence[_Entry]) -> BuildResult:
    clock: Counter = "epochs" if all(entry.counts_epochs for entry in entries) else "steps"

    def create(context: FormulaContext) -> Formula:
        stages = []
        base = 1.0
        for entry in entries:
            if entry.spec.initial_lr is not None:
                base = context.to_factor(entry.spec.initial_lr, "eta_max")
            stages.append(_create_stage(entry, context, base))
        last = max(stage.last for stage in stages)
        shape = shapes.validated(Recurrence(stages).evaluate, name)
        return Formula(shape, constant_from=last if last < inf else None)

    return BuildResult(lambda run, start: create_formula_segment(name, create, clock, run, start))


def _create_stage(entry: _Entry, context: FormulaContext, base: float) -> Stage:
    length = context.run.length
    scale = None
    unit = 1.0
    begin = entry.begin
    end = inf if entry.end is None else entry.end
    if entry.converted:
        scale = length.epoch_scale
        unit = context.convert_epochs(1)
        begin = int(context.convert_epochs(begin))
        end = end if entry.end is None else int(context.convert_epochs(end))
    if entry.end is None and entry.spec.spans_interval:
        if entry.counts_epochs:
            end = FormulaContext(context.name, context.run, "epochs").require_final_count("end")
        elif entry.converted:
            end = context.count_run_steps()
        else:
            scale = length.run_scale
            begin = context.to_reference_count(begin, scale)
            end = context.to_reference_count(context.require_final_count("end"), scale)
    if end <= begin:
        raise ValueError(
            f"A scheduler of {context.name} with begin={entry.begin:g} and end={entry.end} has no step in "
            "this run. Lower begin, or lengthen the run."
        )
    rule = entry.spec.create(_RuleContext(end - begin, unit, base, context.to_factor))
    last_count = max(0, end - begin - 1)
    if not entry.counts_epochs or context.clock == "epochs":
        return Stage(
            rule,
            first=context.to_real_count(begin, scale),
            last=context.to_real_count(begin + last_count, scale),
            get_count=lambda time: min(context.to_reference_count(time, scale) - begin, last_count),
        )
    length.require_epoch_size(context.name)
    return Stage(
        rule,
        first=round(length.epoch_to_step(begin)),
        last=inf if end == inf else round(length.epoch_to_step(end - 1)),
        get_count=lambda step: min(floor(length.step_to_epoch(step)) - begin, last_count),
        get_next_update=lambda step: max(
            step + 1, ceil(length.epoch_to_step(floor(length.step_to_epoch(step)) + 1))
        ),
    )


def _compute_cosine(count: float, length: float) -> float:
    """Return (1 + cos(pi count / length)) / 2, in a form that is accurate near 0."""
    return sin(pi * (length - count) / (2 * length)) ** 2


def _check_floor(eta_min: float | None, eta_min_ratio: float | None) -> None:
    if eta_min is not None and eta_min_ratio is not None:
        raise ScheduleConfigError(
            f"Give eta_min ({eta_min}) or eta_min_ratio ({eta_min_ratio}), not both.", "eta_min_ratio"
        )


def _get_floor(context: _RuleContext, eta_min: float | None, eta_min_ratio: float | None) -> float:
    return (
        context.to_factor(eta_min or 0, "eta_min") if eta_min_ratio is None else context.base * eta_min_ratio
    )


@_register("mmengine.ConstantLR")
def _build_constant(factor: Fraction = 1 / 3) -> _RuleSpec:
    """Multiplies by factor at begin, and divides by it again at end - 1."""
    _check_nonzero(factor, "factor")

    def create(context: _RuleContext) -> UpdateRule:
        last = context.span - 1
        return UpdateRule(
            lambda value, _, count: value / factor if count >= last else value, lambda value: value * factor
        )

    return _RuleSpec(create, spans_interval=True)


@_register("mmengine.LinearLR")
def _build_linear(start_factor: Fraction = 1 / 3, end_factor: Fraction = 1.0) -> _RuleSpec:
    """A factor that is linear from start_factor at begin to end_factor at end - 1."""
    _check_nonzero(start_factor, "start_factor")

    def create(context: _RuleContext) -> UpdateRule:
        line = shapes.eased(start_factor, end_factor, "linear", 0, context.span - 1)
        return UpdateRule(
            lambda value, start, count: value * line(count) / line(start), lambda value: value * start_factor
        )

    return _RuleSpec(create, spans_interval=True)


def _check_nonzero(factor: float, name: str) -> None:
    if not factor:
        raise ScheduleConfigError(f"{name} must be above 0, since mmengine divides by it. Use 0.001.", name)


@_register("mmengine.ExponentialLR")
def _build_exponential(gamma: float) -> _RuleSpec:
    """Multiplies by gamma at each count."""
    return _RuleSpec(lambda _: UpdateRule(lambda value, start, count: value * gamma ** (count - start)))


@_register("mmengine.StepLR")
def _build_step(step_size: Count, gamma: float = 0.1) -> _RuleSpec:
    """Multiplies by gamma every step_size."""

    def create(context: _RuleContext) -> UpdateRule:
        period = step_size * context.unit
        return UpdateRule(lambda value, start, count: value * gamma ** (count // period - start // period))

    return _RuleSpec(create)


@_register("mmengine.MultiStepLR")
def _build_multistep(milestones: Sequence[int], gamma: float = 0.1) -> _RuleSpec:
    """Multiplies by gamma at each of milestones, which count from begin."""

    def create(context: _RuleContext) -> UpdateRule:
        edges = sorted(milestone * context.unit for milestone in milestones)

        def advance(value: float, start: float, count: float) -> float:
            return value * gamma ** (bisect_right(edges, count) - bisect_right(edges, start))

        return UpdateRule(advance, lambda value: advance(value, -1, 0))

    return _RuleSpec(create)


@_register("mmengine.PolyLR")
def _build_polynomial(eta_min: float = 0.0, power: Positive = 1.0) -> _RuleSpec:
    """Down to the rate eta_min at end - 1, as (1 - u)^power."""

    def create(context: _RuleContext) -> UpdateRule:
        low = context.to_factor(eta_min, "eta_min")
        last = context.span - 1
        return UpdateRule(
            lambda value, start, count: low + (value - low) * ((last - count) / (last - start)) ** power,
            commutes=not low,
        )

    return _RuleSpec(create, spans_interval=True)


@_register("mmengine.CosineAnnealingLR")
def _build_cosine(
    T_max: float | None = None, eta_min: float | None = None, eta_min_ratio: float | None = None
) -> _RuleSpec:
    """Half a cosine down to the rate eta_min at T_max (default: end - begin), periodic after it."""
    _check_floor(eta_min, eta_min_ratio)

    def create(context: _RuleContext) -> UpdateRule:
        low = _get_floor(context, eta_min, eta_min_ratio)
        length = T_max * context.unit if T_max else context.span

        def advance(value: float, start: float, count: float) -> float:
            weight = _compute_cosine(count, length)
            minimum_count = length * (
                2 * ceil((count - length) / (2 * length)) - 1
            )  # the last before `count`
            if minimum_count < start:
                return low + (value - low) * weight / _compute_cosine(start, length)
            # After a minimum the recursion restarts from `initial_lr`, and carries any offset from the floor.
            offset = (value - low) / _compute_cosine(start + 1, length) if minimum_count == start else 0.0
            return low + (context.base - low + offset) * weight

        return UpdateRule(advance, commutes=False)

    return _RuleSpec(create, spans_interval=not T_max)


@_register("mmengine.CosineRestartLR")
def _build_restarts(
    periods: Sequence[Count],
    restart_weights: Sequence[float] = (1.0,),
    eta_min: float | None = None,
    eta_min_ratio: float | None = None,
) -> _RuleSpec:
    """Half a cosine down to the rate eta_min in each of periods, from restart_weights times the rate."""
    _check_floor(eta_min, eta_min_ratio)
    if len(periods) != len(restart_weights) or not periods:
        raise ScheduleConfigError(
            f"restart_weights must have one value for each of the {len(periods)} periods; got "
            f"{len(restart_weights)}.",
            "restart_weights",
        )

    def create(context: _RuleContext) -> UpdateRule:
        low = _get_floor(context, eta_min, eta_min_ratio)
        starts = list(accumulate((period * context.unit for period in periods), initial=0.0))
        last = starts.pop() - 1

        def advance(value: float, start: float, count: float) -> float:
            count = min(count, last)
            if count <= start:
                return value
            index = bisect_right(starts, count) - 1
            origin = starts[index]
            if origin > start:
                value = context.base * restart_weights[index]
                start = origin
            length = periods[index] * context.unit
            return low + (value - low) * _compute_cosine(count - origin, length) / _compute_cosine(
                start - origin, length
            )

        return UpdateRule(advance, lambda _: context.base * restart_weights[0], commutes=False)

    return _RuleSpec(create)


@_register("mmengine.OneCycleLR")
def _build_one_cycle(
    eta_max: Positive,
    total_steps: Count | None = None,
    pct_start: Fraction = 0.3,
    anneal_strategy: AnnealStrategy = "cos",
    div_factor: Positive = 25.0,
    final_div_factor: Positive = 1e4,
    three_phase: bool = False,
) -> _RuleSpec:
    """Up to the rate eta_max and far down again, over total_steps (default: end - begin)."""

    def create(context: _RuleContext) -> UpdateRule:
        peak = context.to_factor(eta_max, "eta_max")
        first = peak / div_factor
        factors = formulas.get_one_cycle_values(first, peak, first / final_div_factor, three_phase)
        total = total_steps * context.unit if total_steps else context.span
        cycle = formulas.one_cycle(total, pct_start, factors, formulas.EASES[anneal_strategy])
        return UpdateRule(lambda _, __, count: cycle(count), lambda _: cycle(0), commutes=False)

    return _RuleSpec(create, spans_interval=total_steps is None, initial_lr=eta_max / div_factor)
