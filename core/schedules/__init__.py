"""Curves for the learning rate and other hyperparameters."""

from typing import TYPE_CHECKING, Any

from ..utils.lazy_exports import create_lazy_getattr
from .base import Curve, Run, Schedule

if TYPE_CHECKING:
    from .builder import restore_schedule
    from .compat.deepxde import from_decay
    from .compat.recipes import convert
    from .config import from_config, get
    from .presets import (
        constant,
        cosine,
        cyclic,
        exponential,
        inverse_sqrt,
        inverse_time,
        linear,
        multistep,
        one_cycle,
        polynomial,
        restarts,
        step,
        wsd,
    )
    from .primitives import from_function, product, ramp, repeat, sequence
    from .registry import describe, names, register

__all__ = [
    "Curve",
    "Run",
    "Schedule",
    "constant",
    "convert",
    "cosine",
    "cyclic",
    "describe",
    "exponential",
    "from_config",
    "from_decay",
    "from_function",
    "get",
    "inverse_sqrt",
    "inverse_time",
    "linear",
    "multistep",
    "names",
    "one_cycle",
    "polynomial",
    "product",
    "ramp",
    "register",
    "repeat",
    "restarts",
    "restore_schedule",
    "sequence",
    "step",
    "wsd",
]

_MODULES = {
    **dict.fromkeys((name for name in __all__ if name not in globals()), "presets"),
    **dict.fromkeys(("from_function", "product", "ramp", "repeat", "sequence"), "primitives"),
    **dict.fromkeys(("describe", "names", "register"), "registry"),
    **dict.fromkeys(("from_config", "get"), "config"),
    "convert": "compat.recipes",
    "from_decay": "compat.deepxde",
    "restore_schedule": "builder",
}
_load_export = create_lazy_getattr(__name__, _MODULES)


def __getattr__(name: str) -> Any:
    value = _load_export(name)
    # A schedule's repr may call any other export, so `vars(schedules)` is complete after the first use.
    for other in _MODULES:
        _load_export(other)
    return value


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
