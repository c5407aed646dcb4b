"""What other libraries' schedulers share: a counter of steps or epochs, `last_epoch`, and absolute rates."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from inspect import Parameter
from math import ceil, inf
from typing import Any, Literal

from ...durations import Duration
from ...units.epoch_ranges import StepScale
from ...utils.errors import logger
from ..argument_types import LastEpoch, is_per_group
from ..base import Run, Schedule
from ..builder import Builder, BuildResult, GroupDependence, add_builder, create_schedule_segment
from ..curves import shapes
from ..curves.boundaries import Boundary
from ..curves.preset_support import to_factor
from ..curves.segments import Segment, create_segment
from ..curves.shapes import Shape
from ..errors import ScheduleConfigError
from .formulas import running_product

type Counter = Literal["steps", "epochs"]


def create_parameter(name: str, annotation: object, default: object = Parameter.empty) -> Parameter:
    """Return a keyword-only parameter that several builders share."""
    return Parameter(name, Parameter.KEYWORD_ONLY, default=default, annotation=annotation)


LAST_EPOCH = create_parameter("last_epoch", LastEpoch, -1)
VERBOSE = create_parameter("verbose", bool, False)
INTERVAL = create_parameter("interval", Literal["step", "epoch"])
STEP_INTERVAL = create_parameter("interval", Literal["step"], "step")
BY_EPOCH = create_parameter("by_epoch", bool, False)


@dataclass(frozen=True)
class Formula:
    """A scheduler's factor as a function of its own counter.

    Attributes:
        length: The count at which a following phase of a sequence starts.
        params: The shapes of other hyperparameters.
        constant_from: The count from which `shape` is constant, if there is one.
    """

    shape: Shape
    length: float | None = None
    params: Mapping[str, Shape] = field(default_factory=dict)
    constant_from: float | None = None

    @classmethod
    def create_bounded(cls, shape: Shape, length: float) -> Formula:
        """Return a formula that is constant after its `length`."""
        return cls(shape, length, constant_from=length)

    @classmethod
    def from_segment(cls, segment: Segment) -> Formula:
        """Return the formula of a segment whose clock is the counter."""
        return cls(segment.shape, params=segment.params, constant_from=segment.find_first_zero(segment.clock))


@dataclass(frozen=True)
class FormulaContext:
    """The run, in terms of a scheduler's counter.

    Attributes:
        name: The scheduler's name in errors.
        clock: What the counter counts.
        start: The reading of `clock` at which the scheduler starts.
        offset: The counter's value at `start`, which is `last_epoch` + 1.
    """

    name: str
    run: Run
    clock: Counter
    start: float = 0
    offset: int = 0

    @property
    def final_count(self) -> float:
        """The counter's value at the end of the run, or infinity if that is unknown."""
        length = self.run.length
        end = None if length.duration else getattr(length, self.clock)
        return inf if end is None else max(0, end - int(self.start) + self.offset)

    def require_final_count(self, argument: str) -> int:
        """Return `final_count` as the default of `argument`, or raise `ValueError` if it is unknown."""
        if self.final_count < inf:
            return int(self.final_count)
        length = self.run.length
        requester = f"{self.name} with no {argument}="
        steps = length.require_steps(requester)
        length.require_epoch_size(requester)
        return max(0, ceil(length.step_to_epoch(steps)) - int(self.start) + self.offset)

    def to_factor(self, rate: float, argument: str) -> float:
        """Convert the absolute `rate` to a factor on the rate of the curve's parameter group."""
        group = self.run.group
        return to_factor(rate, argument, self.run.lr if group is None else group.lr)

    def create_inner_segment(self, schedule: Schedule, start: float = 0) -> Segment:
        """Return the segment of a nested schedule on the same counter, from the count `start`."""
        final_count = None if self.final_count == inf else int(self.final_count)
        length = replace(self.run.length, start_step=0)
        length = (
            replace(length, steps=final_count)
            if self.clock == "steps"
            else replace(length, epochs=final_count)
        )
        segment = create_schedule_segment(
            schedule, replace(self.run, length=length), Boundary(self.clock, start)
        )
        if segment.clock != self.clock or segment.live_clocks:
            raise ValueError(
                f"{self.name} counts {self.clock}, and {schedule!r} does not. Give both the same interval=."
            )
        return segment

    # After a resize, a formula whose counts derive from epochs is evaluated at reference steps.

    def to_reference_count(self, count: float, scale: StepScale | None) -> float:
        """Convert a count of real steps to the reference steps of `scale`, if there is one."""
        if scale is None or self.clock != "steps":
            return count
        origin = self.start - self.offset
        return scale.to_reference(origin + count) - scale.to_reference(origin)

    def to_real_count(self, count: float, scale: StepScale | None) -> float:
        """Convert a count of reference steps to the first real count that reaches it."""
        if scale is None or self.clock != "steps" or count == inf:
            return count
        origin = self.start - self.offset
        return ceil(scale.to_real(max(0, scale.to_reference(origin) + count)) - origin)

    def rescale(self, formula: Formula, scale: StepScale | None, real_warmup: float = 0) -> Formula:
        """Convert a formula of reference steps to one of real steps. `real_warmup` counts real steps."""
        if scale is None or self.clock != "steps":
            return formula
        reference_warmup = self.to_reference_count(real_warmup, scale)

        def convert(count: float) -> float:
            if count < real_warmup:
                return count * reference_warmup / real_warmup
            return self.to_reference_count(count, scale)

        return Formula(
            shape=shapes.composed(formula.shape, convert),
            length=formula.length and self.to_real_count(formula.length, scale),
            params={name: shapes.composed(shape, convert) for name, shape in formula.params.items()},
            constant_from=formula.constant_from and self.to_real_count(formula.constant_from, scale),
        )

    def create_spanning(
        self, total: int | None, argument: str, create: Callable[[int, float], Formula], warmup: float = 0
    ) -> Formula:
        """Return `create(total, warmup)`. If `argument` left `total` out, the formula spans the run."""
        if total is not None:
            return create(total, warmup)
        scale = self.run.length.run_scale
        total = round(self.to_reference_count(self.require_final_count(argument), scale))
        return self.rescale(create(total, self.to_reference_count(warmup, scale)), scale, warmup)

    def convert_epochs(self, epochs: float) -> float:
        """Return `epochs` in reference steps."""
        length = self.run.length
        if not epochs:
            return 0
        length.require_epoch_size(self.name)
        step = length.epoch_to_step(epochs)
        return step if length.epoch_scale is None else round(length.epoch_scale.to_reference(step), 9)

    def count_run_steps(self) -> int:
        """Return the reference steps from `start` to the end of the run."""
        length = self.run.length
        end: float = length.require_steps(self.name)
        start = self.start if self.clock == "steps" else 0
        if length.epoch_scale is not None:
            start = length.epoch_scale.to_reference(start)
            end = length.epoch_scale.to_reference(end)
        return max(0, round(end - start))


type FormulaSpec = Formula | Callable[[FormulaContext], Formula]
"""A formula, or the function that creates it once the run is known."""


def register_formula[F: Callable[..., FormulaSpec]](
    name: str,
    *,
    source: str,
    shared: tuple[Parameter, ...],
    rate: str | Callable[[Mapping[str, Any]], float | None] | None = None,
    floor: str | None = None,
    resumable_offset: bool = False,
) -> Callable[[F], F]:
    """Register a function of a scheduler's own arguments as a builder.

    Args:
        name: The name of the builder.
        source: The library that it comes from.
        shared: The parameters that are handled here and not passed to the function.
        rate: The argument that replaces the optimizer's rate, or a function that finds it in the arguments.
            An argument of the type `PerGroup` is absolute for each group. Otherwise groups keep their ratios.
        floor: An argument that is the same absolute rate for every group.
        resumable_offset: Whether `last_epoch` is part of the recipe, and not the source's way to resume.
    """

    def decorate(function: F) -> F:
        def invoke(**given: Any) -> BuildResult:
            parameters = builder.signature.parameters
            options = {p.name: given.pop(p.name, p.default) for p in shared}
            if options.get("verbose"):
                logger.warning("verbose=True of %s prints nothing here. History records every rate.", name)
            clock: Counter = (
                "epochs" if options.get("by_epoch") or options.get("interval") == "epoch" else "steps"
            )
            offset = options.get("last_epoch", -1) + 1
            variants = _split_groups(name, given, parameters)
            specs = [function(**arguments) for arguments in variants]
            defaults = {key: parameter.default for key, parameter in parameters.items()}
            rates = [_get_rate(rate, defaults | options | arguments) for arguments in variants]
            leading = max(range(len(rates)), key=lambda index: rates[index] or 0)

            def create(run: Run, start: Boundary) -> Segment:
                if offset and run.resumed and not resumable_offset:
                    raise ValueError(
                        f"last_epoch={offset - 1} of {name} would count twice: a resumed run already knows "
                        "its step. Leave last_epoch out."
                    )
                index = leading if run.group is None or len(specs) == 1 else run.group.position
                return create_formula_segment(name, specs[index], clock, run, start, offset)

            is_absolute = isinstance(rate, str) and is_per_group(parameters[rate])
            result = BuildResult(create, rates[leading], tuple(filter(None, rates)) if is_absolute else ())
            if len(specs) > 1:
                return result._replace(
                    dependence=GroupDependence.POSITION, group_counts=frozenset({len(specs)})
                )
            return result._replace(dependence=GroupDependence.RATE) if floor and given.get(floor) else result

        builder = Builder(name, function, source, shared, invoke)
        add_builder(builder)
        return function

    return decorate


def _get_rate(
    rate: str | Callable[[Mapping[str, Any]], float | None] | None, arguments: Mapping[str, Any]
) -> float | None:
    if isinstance(rate, str):
        return None if arguments[rate] is None else float(arguments[rate])
    return None if rate is None else rate(arguments)


def _split_groups(
    name: str, given: dict[str, Any], parameters: Mapping[str, Parameter]
) -> list[dict[str, Any]]:
    """Return the arguments of each parameter group, or one entry if no argument is a list for groups."""
    lists = {
        key: value for key, value in given.items() if is_per_group(parameters[key]) and type(value) is tuple
    }
    counts = {key: len(values) for key, values in lists.items()}
    if len(set(counts.values())) > 1:
        raise ScheduleConfigError(
            f"The lists of {name} must each have one value for each parameter group; got the lengths "
            f"{counts}.",
            list(counts)[-1],
        )
    group_count = max(counts.values(), default=1)
    return [given | {key: values[index] for key, values in lists.items()} for index in range(group_count)]


def create_formula_segment(
    name: str, spec: FormulaSpec, clock: Counter, run: Run, start: Boundary, offset: int = 0
) -> Segment:
    """Return the segment of a formula whose counter counts `clock` and reads `offset` at `start`."""
    origin = start
    if clock == "epochs":
        if (epoch := start.get_epoch(run.length)) is None:
            raise ValueError(
                f"{name} counts epochs, so it must start with one; it starts at {start}. "
                "Make the phases before it last whole epochs."
            )
        origin = Boundary("epochs", epoch)
    context = FormulaContext(name, run, clock, origin.get_static_reading(clock) or 0, offset)
    formula = spec if isinstance(spec, Formula) else spec(context)

    def shift(shape: Shape) -> Segment:
        return create_segment(
            run, clock, origin, None, lambda begin, _: shapes.shifted(shape, begin - offset)
        )

    segment = replace(
        shift(formula.shape),
        params={key: shift(shape).shape for key, shape in formula.params.items()},
        phases=((start, name or "constant"),),
    )
    if formula.constant_from is not None:
        segment = segment.with_tail(origin.advance(clock, max(0, ceil(formula.constant_from) - offset)))
    if formula.length is None:
        return segment
    duration = Duration(max(0, int(formula.length) - offset), clock)
    return replace(segment, end=start.add_duration(duration, run, count_epochs=True))


def create_lambda_spec(function: Callable[[int], float]) -> FormulaSpec:
    """Return the formula of the user's `lr_lambda`."""
    return lambda context: Formula(shapes.validated(function, "lr_lambda", context.final_count))


def create_product_spec(function: Callable[[int], float]) -> FormulaSpec:
    """Return the formula of the running product of the user's `lr_lambda`."""
    return lambda context: Formula(
        shapes.validated(running_product(function, "lr_lambda"), "lr_lambda", context.final_count)
    )
