"""Named builders, and the schedule that records the call of one in order to print, compare and pickle."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from enum import IntEnum
from functools import cached_property, wraps
from importlib import import_module
from inspect import Parameter, Signature
from typing import Any, NamedTuple, NoReturn, get_type_hints

from ..durations import Duration
from ..utils.errors import InvalidArgumentError
from ..utils.introspection import get_signature
from .argument_types import MAX_DEPTH, MAX_ITEMS, bind_arguments
from .base import Curve, Run, Schedule
from .curves import shapes
from .curves.boundaries import START, Boundary
from .curves.preset_support import create_function_factory
from .curves.segments import Segment, SegmentFactory, create_segment
from .errors import ScheduleConfigError, prefix_key_path

OWN_SOURCE = "epochend"
USER_SOURCE = "registered"
SOURCE_MODULES = {
    OWN_SOURCE: "primitives",
    "FederatedScope": "compat.federatedscope",
    "PaddleOCR": "compat.paddleocr",
    "PaddleClas": "compat.paddleclas",
    "torch": "compat.torch",
    "paddle": "compat.paddle",
    "transformers": "compat.transformers",
    "mmengine": "compat.mmengine",
}
"""The module that registers the builders of each source when it is imported."""


class GroupDependence(IntEnum):
    """How the factors of a schedule differ between parameter groups."""

    NONE = 0
    RATE = 1
    """By the group's rate, because an argument such as `eta_min` is absolute."""
    POSITION = 2
    """By the group's position, because an argument is a list with a value for each group."""


class BuildResult(NamedTuple):
    """What a builder returns.

    Attributes:
        factory: Creates the segment for a run.
        rate: The absolute rate that the factors multiply, if any. With several groups, the largest.
        group_rates: The absolute rate of each group, or one for all. If empty, the groups keep their ratios.
        dependence: How the factors differ between groups.
        group_counts: The lengths of the arguments that have a value for each group.
    """

    factory: SegmentFactory
    rate: float | None = None
    group_rates: tuple[float, ...] = ()
    dependence: GroupDependence = GroupDependence.NONE
    group_counts: frozenset[int] = frozenset()


@dataclass(frozen=True)
class Builder:
    """A function that creates schedules, under a name.

    Attributes:
        name: The `type` of its configs.
        function: Supplies the parameters and the docstring, and is called unless `invoke` is set.
        source: The library that the name comes from.
        extra_parameters: Parameters that `invoke` accepts in addition.
        invoke: Is called in place of `function`.
    """

    name: str
    function: Callable[..., Any]
    source: str = OWN_SOURCE
    extra_parameters: tuple[Parameter, ...] = ()
    invoke: Callable[..., BuildResult] | None = None

    @property
    def is_exported(self) -> bool:
        """Whether the builder is an attribute of `schedules`."""
        return self.source == OWN_SOURCE

    @property
    def is_builtin(self) -> bool:
        """Whether the builder is part of this package."""
        return self.source != USER_SOURCE

    @cached_property
    def signature(self) -> Signature:
        """The parameters. The annotations of a built-in builder are evaluated."""
        signature = get_signature(self.function)
        if not self.is_builtin:
            return signature
        hints = get_type_hints(self.function, include_extras=True)
        parameters = [p.replace(annotation=hints[p.name]) for p in signature.parameters.values()]
        return Signature([*parameters, *self.extra_parameters])

    def build(self, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> NamedSchedule:
        """Validate a call and create its schedule. An error has the attribute `key_path`."""
        with prefix_key_path():
            arguments = bind_arguments(self.name, self.signature, args, kwargs, typed=self.is_builtin)
            try:
                return NamedSchedule(self, arguments)
            except InvalidArgumentError as error:
                if error.parameter not in arguments:
                    raise
                raise ScheduleConfigError(str(error), error.parameter) from error
            except ScheduleConfigError as error:
                if error.key_path and error.key_path[0] not in arguments:  # the key of a nested call
                    error.key_path = ()
                raise

    def call(self, arguments: Mapping[str, Any]) -> BuildResult:
        """Call the function with validated arguments."""
        kwargs = dict(arguments)
        variadic = next((p.name for p in self.signature.parameters.values() if _is_variadic(p)), "")
        result = (self.invoke or self.function)(*kwargs.pop(variadic, ()), **kwargs)
        if isinstance(result, Schedule):
            return get_build_result(result)
        if self.is_builtin:
            return result if isinstance(result, BuildResult) else BuildResult(result)
        if not callable(result):
            raise TypeError(
                f"{self.name} must return a schedule or a function of the step; got {result!r:.80}."
            )
        return BuildResult(create_function_factory(result, self.name))


BUILDERS: dict[str, Builder] = {}


def load_builders() -> dict[str, Builder]:
    """Import every source's module, and return all builders by name."""
    for module in SOURCE_MODULES.values():
        import_module(f".{module}", __package__)
    return BUILDERS


def add_builder(builder: Builder) -> Callable[..., Schedule]:
    """Register `builder` under its name, and return the function that users call."""
    BUILDERS[builder.name] = builder

    @wraps(builder.function)
    def build(*args: Any, **kwargs: Any) -> Schedule:
        return builder.build(args, kwargs)

    return build


def export_builder[**P](function: Callable[P, SegmentFactory | BuildResult]) -> Callable[P, Schedule]:
    """Register one of this package's own builders under the name of its function."""
    return add_builder(Builder(function.__name__, function))


class NamedSchedule(Schedule):
    """The schedule that `builder` creates from validated `arguments`."""

    builder: Builder
    arguments: Mapping[str, Any]
    result: BuildResult
    depth: int
    size: int

    def __init__(self, builder: Builder, arguments: dict[str, Any]) -> None:
        children = list(_iterate_children(tuple(arguments.values())))
        depth = 1 + max((child.depth for child in children), default=0)
        size = 1 + sum(child.size for child in children)
        if depth > MAX_DEPTH or size > MAX_ITEMS:
            raise ScheduleConfigError(
                f"A schedule may hold at most {MAX_ITEMS} others, nested {MAX_DEPTH} deep. "
                "Put the phases in one sequence, or use repeat."
            )
        result = builder.call(arguments)
        parts = [result, *(child.result for child in children)]
        result = result._replace(
            dependence=max(part.dependence for part in parts),
            group_counts=frozenset[int]().union(*(part.group_counts for part in parts)),
        )
        vars(self).update(builder=builder, arguments=arguments, result=result, depth=depth, size=size)

    @property
    def rate(self) -> float | None:
        """The absolute rate that replaces the optimizer's declared one, if the schedule specifies one."""
        return self.result.rate

    def bind(self, run: Run) -> Curve:
        """Resolve every duration for `run`, or raise `ValueError` if the run cannot supply one."""
        return self.result.factory(run, START).to_curve(run)

    def __setattr__(self, name: str, value: object = None) -> NoReturn:
        raise AttributeError(f"A schedule is immutable, so {name} cannot be changed. Create a new one.")

    __delattr__ = __setattr__

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, NamedSchedule):
            return NotImplemented
        return (self.builder.name, self.arguments) == (other.builder.name, other.arguments)

    def __hash__(self) -> int:
        return hash((self.builder.name, tuple(self.arguments)))

    def __repr__(self) -> str:
        name = self.builder.name
        if name == "product":
            return " * ".join(map(repr, self.arguments["factors"]))
        parameters = self.builder.signature.parameters
        exported = self.builder.is_exported
        parts = [] if exported else [repr(name)]
        positional = exported
        for (key, value), expected in zip(
            self.arguments.items(), [*parameters, *self.arguments], strict=False
        ):
            positional = positional and key == expected and parameters[key].kind is not Parameter.KEYWORD_ONLY
            if positional and _is_variadic(parameters[key]):
                parts += map(_format_value, value)
            elif positional and parameters[key].default is Parameter.empty:
                parts.append(_format_value(value))
            else:
                parts.append(f"{key}={_format_value(value)}")
        return f"{name if exported else 'get'}({', '.join(parts)})"

    def __deepcopy__(self, memo: object) -> NamedSchedule:
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        if not self.builder.is_builtin:
            return restore_schedule, (
                self.builder.function.__module__,
                self.builder.name,
                dict(self.arguments),
            )
        arguments = {key: _encode_durations(value) for key, value in self.arguments.items()}
        return restore_schedule, (__package__, self.builder.name, arguments)


def restore_schedule(module: str, name: str, arguments: dict[str, Any]) -> Schedule:
    """Rebuild a pickled schedule. `module` is imported only if `name` is not registered yet."""
    if name not in BUILDERS and name not in load_builders():
        import_module(module)
    if name not in BUILDERS:
        raise ValueError(f"The schedule {name!r} is not registered here. Register it at the top of a module.")
    return BUILDERS[name].build((), arguments)


restore_schedule.__module__ = str(__package__)  # pickles then refer to the public name


def get_build_result(schedule: Schedule) -> BuildResult:
    """Return the factory and the rates of any schedule, including a user's subclass of `Schedule`."""
    if isinstance(schedule, NamedSchedule):
        return schedule.result

    def create(run: Run, start: Boundary) -> Segment:
        curve = schedule.bind(run)

        def shift(shape: shapes.Shape) -> Segment:
            return create_segment(run, "steps", start, None, lambda begin, _: shapes.shifted(shape, begin))

        segment = shift(curve.at)
        params = {name: shift(shape).shape for name, shape in curve.params.items()}
        return replace(segment, live_clocks=segment.live_clocks | curve.clocks, params=params)

    return BuildResult(create, schedule.rate)


def create_schedule_segment(schedule: Schedule, run: Run, start: Boundary) -> Segment:
    """Return the segment of `schedule` in `run` when it begins at `start`."""
    return get_build_result(schedule).factory(run, start)


def _is_variadic(parameter: Parameter) -> bool:
    return parameter.kind is parameter.VAR_POSITIONAL


def _iterate_children(value: object) -> Iterator[NamedSchedule]:
    if isinstance(value, NamedSchedule):
        yield value
    elif isinstance(value, tuple):
        for item in value:
            yield from _iterate_children(item)


def _encode_durations(value: object) -> object:
    if isinstance(value, tuple):
        return tuple(map(_encode_durations, value))
    return str(value) if isinstance(value, Duration) else value


def _format_value(value: object) -> str:
    """Return a repr that has no memory address."""
    if isinstance(value, tuple):
        return f"[{', '.join(map(_format_value, value))}]"
    if callable(value) or type(value).__repr__ is object.__repr__:
        return getattr(value, "__name__", type(value).__name__)
    return repr(value)
