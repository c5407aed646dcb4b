"""The callbacks and rules that a config may name. Nothing else can be built from one."""

from __future__ import annotations

from collections.abc import Callable
from importlib import import_module
from typing import Any, Literal

from ...core import Callback, schedules
from ...core.utils.errors import format_suggestion

type Kind = Literal["callback", "rule"]

_BUILT_IN: dict[Kind, tuple[str, ...]] = {
    "callback": (
        *("LRScheduler", "ParamScheduler", "ReduceOnPlateau", "EarlyStopping", "Checkpoint", "History"),
        *("LossMonitor", "AccuracyMonitor", "StopOnNaN", "GradientGuard", "Rollback", "LRFinder"),
        *("Preemption", "TimeBudget", "Steering", "EMA"),
    ),
    "rule": ("MultiplicativeLRLambda", "StepLRLambda"),
}
_REGISTERED: dict[Kind, dict[str, type]] = {"callback": {}, "rule": {}}


def register[Class: type](name: str) -> Callable[[Class], Class]:
    """Decorate a `Callback` subclass, or the class of a rule, so that a config can build it by `name`.

    Its constructor's arguments are the entry's keys, and are validated against their annotations.
    """
    if not isinstance(name, str) or not name:
        raise TypeError(f'register needs a name, as in @register("Mine"); got {name!r:.80}.')

    def decorate(cls: Class) -> Class:
        if not isinstance(cls, type) or not (issubclass(cls, Callback) or "__call__" in dir(cls)):
            raise TypeError(
                f"register takes a Callback subclass, or a class whose instances are rules; got {cls!r:.80}. "
                "For a schedule use schedules.register."
            )
        kind: Kind = "callback" if issubclass(cls, Callback) else "rule"
        if name in get_names(kind):
            existing = _get_qualified_name(find_class(name, kind))
            if existing != _get_qualified_name(cls):  # a notebook cell may run again
                raise ValueError(f"The name {name!r} is taken by {existing}. Choose another.")
        _REGISTERED[kind][name] = cls
        return cls

    return decorate


def get_names(kind: Kind) -> list[str]:
    """Return the built-in names, then the registered ones."""
    return list(dict.fromkeys([*_BUILT_IN[kind], *_REGISTERED[kind]]))


def find_class(name: object, kind: Kind) -> Any:
    """Return the class called `name`, or raise `ValueError` with the most similar name."""
    if isinstance(name, str) and name in get_names(kind):
        return _REGISTERED[kind].get(name) or getattr(import_module("..", __package__), name)
    if name in schedules.names():
        hint = f"It is a schedule: write {{type: LRScheduler, schedule: {{type: {name}}}}}."
    elif name in get_names("rule"):
        hint = f"It is a rule: write {{type: LRScheduler, rule: {{type: {name}}}}}."
    else:
        known = f"There are {', '.join(get_names(kind))}; add your own with config.register."
        hint = f"{format_suggestion(name, get_names(kind))} {known}".strip()
    raise ValueError(f"Unknown {kind} {name!r:.80}. {hint}")


def get_registered_name(cls: type) -> str | None:
    """Return the name by which a config builds exactly `cls`, if there is one."""
    for kind, built_in in _BUILT_IN.items():
        if cls.__name__ in built_in and find_class(cls.__name__, kind) is cls:
            return str(cls.__name__)
        for name, registered in _REGISTERED[kind].items():
            if _get_qualified_name(registered) == _get_qualified_name(cls):
                return name
    return None


def _get_qualified_name(cls: type) -> str:
    return f"{cls.__module__}.{cls.__qualname__}"
