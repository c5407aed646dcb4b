"""Looks up builders by name, and registers users' own. Other libraries' names load on first use."""

from __future__ import annotations

from collections.abc import Callable
from inspect import Signature
from typing import Any, NamedTuple

from ..utils.errors import format_suggestion
from .builder import BUILDERS, SOURCE_MODULES, USER_SOURCE, Builder, add_builder, load_builders

RECIPE_SOURCES = ("paddleocr", "paddleclas", "transformers", "mmengine")
"""The projects whose scheduler blocks `schedules.convert` reads. Each is also the prefix of its names."""
_METRIC_DRIVEN_NAMES = (
    "ReduceLROnPlateau",
    "ReduceOnPlateau",
    "ReduceOnPlateauLR",
    "reduce_lr_on_plateau",
    "greedy",
    "GreedyLR",
)


class Description(NamedTuple):
    """A schedule's name, the library that it comes from, its parameters as text, and a one-line summary."""

    name: str
    source: str
    signature: str
    summary: str


def find_builder(name: object) -> Builder:
    """Return the builder of `name`, or raise `ValueError` that suggests the nearest name."""
    if not isinstance(name, str):
        raise ValueError(f'The type of a schedule is a name such as "cosine"; got {name!r:.80}.')
    if builder := BUILDERS.get(name) or load_builders().get(name):
        return builder
    stem = name.rpartition(".")[2]
    if stem in _METRIC_DRIVEN_NAMES:
        raise ValueError(
            f"{name} follows a metric, not the step, so it is not a schedule. Use the callback "
            'ReduceOnPlateau("val_loss", factor=..., patience=...), alone or beside a schedule.'
        )
    raise ValueError(f"Unknown schedule {name!r:.80}.{_format_hint(name, stem)}")


def _format_hint(name: str, stem: str) -> str:
    if stem.startswith("get_"):  # a function of transformers, whose name resembles its scheduler type
        kind = stem[4:].replace("_schedule", "").replace("wsd", "warmup_stable_decay")
        kind = kind if kind.startswith("constant") else kind.removesuffix("_with_warmup")
        return format_suggestion(f"transformers.{kind}", BUILDERS)
    matches = [known for known in BUILDERS if stem and known.rpartition(".")[2] == stem]
    sources = [source for source in RECIPE_SOURCES if f"{source}.{stem}" in matches]
    exact = [known for known in matches if known.partition(".")[0] not in sources]
    hint = f" Did you mean {exact[0]!r}?" if exact else ""
    if sources:
        calls = " or ".join(f'schedules.convert("{source}", block)' for source in sources)
        return f"{hint} For a block from another project's config, with that project's values, use {calls}."
    return f"{hint or format_suggestion(name, BUILDERS)} schedules.names() lists them all."


def is_registered(name: object) -> bool:
    """Return whether a schedule can be built by `name`."""
    return isinstance(name, str) and name in load_builders()


def names() -> list[str]:
    """Return every name that `get` takes: this package's, each other library's, then users' own."""
    order = [*SOURCE_MODULES, USER_SOURCE]
    return sorted(load_builders(), key=lambda name: order.index(BUILDERS[name].source))


def describe(name: str) -> Description:
    """Return the source, the parameters and the summary of `name`."""
    builder = find_builder(name)
    parameters = [p.replace(annotation=p.empty) for p in builder.signature.parameters.values()]
    summary = (builder.function.__doc__ or "").strip().partition("\n")[0]
    return Description(name, builder.source, str(Signature(parameters)), summary)


def register(name: str) -> Callable[[Any], Any]:
    """Decorate a function, or a `Schedule` subclass, so that `get` and configs can build it by `name`.

    The function takes any arguments, and returns a schedule or a function of the step.

    Raises:
        TypeError: `name` is not a string.
        ValueError: Another function has `name`, or the function has a parameter called `type`.
    """
    if not isinstance(name, str):
        raise TypeError(f'register needs a name, as in @schedules.register("mine"); got {name!r:.80}.')

    def decorate(function: Any) -> Any:
        builder = Builder(name, function, USER_SOURCE)
        existing = load_builders().get(name)
        # A notebook cell may run again and register the same function.
        if existing is not None and _get_origin(existing) != _get_origin(builder):
            raise ValueError(
                f"The schedule name {name!r} is taken by {_get_origin(existing)}. Choose another."
            )
        if "type" in builder.signature.parameters:
            raise ValueError(f"{name} cannot have an argument called type, which names it in a config.")
        build = add_builder(builder)
        return function if isinstance(function, type) else build

    return decorate


def _get_origin(builder: Builder) -> str:
    if builder.is_builtin:
        return builder.source
    function = builder.function
    return f"{function.__module__}.{getattr(function, '__qualname__', type(function).__name__)}"
