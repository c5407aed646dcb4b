"""DeepXDE's optimizers by name, for torch or paddle parameters."""

from __future__ import annotations

import sys
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from .. import schedules
from ..schedules import Schedule
from ..utils.errors import format_suggestion, logger
from ..utils.validation import validate_integer, validate_nonnegative

_EXTERNAL = ("L-BFGS", "L-BFGS-B")
_CLASSES = {
    "torch": {"adam": "Adam", "sgd": "SGD", "rmsprop": "RMSprop", "adamw": "AdamW"},
    "paddle": {"adam": "Adam", "sgd": "SGD", "rmsprop": "RMSProp", "adamw": "AdamW"},
}
_LBFGS_DEFAULTS = {"maxcor": 100, "ftol": 0.0, "gtol": 1e-8, "maxiter": 1000, "maxfun": None, "maxls": 50}


def is_external_optimizer(name: object) -> bool:
    """Return whether `name` is L-BFGS, which runs many iterations in each `step(closure)`."""
    return isinstance(name, str) and name.upper() in _EXTERNAL


def get(
    params: Any,
    name: Any,
    learning_rate: float | None = None,
    decay: Sequence[Any] | Schedule | None = None,
    weight_decay: Any = None,
    *,
    options: Mapping[str, Any] | None = None,
) -> tuple[Any, Schedule]:
    """Build "adam", "sgd", "rmsprop", "adamw" or "L-BFGS", and return it with the schedule of `decay`.

    Args:
        params: torch or paddle parameters, or groups of them.
        name: The optimizer's name. An optimizer instance is passed through.
        learning_rate: Required, except for L-BFGS.
        decay: One of DeepXDE's decay tuples, or a schedule.
        weight_decay: An L2 factor, `("l2", factor)` or one of paddle's regularizers.
        options: For L-BFGS, under DeepXDE's names: maxcor, ftol, gtol, maxls, and for each step maxiter
            and maxfun.

    Raises:
        ValueError: A name or option is unknown, or the optimizer does not support an argument.
        TypeError: `name` is neither a string nor an optimizer.
    """
    if options and not is_external_optimizer(name):
        raise ValueError(f"options= is for L-BFGS; got it with {name!r:.80}. Build that optimizer yourself.")
    if not isinstance(name, str):
        if isinstance(name, type) or not callable(getattr(name, "step", None)):
            raise TypeError(f'Give an optimizer, or a name such as "adam"; got {name!r:.80}.')
        if learning_rate is not None or weight_decay:
            logger.warning("An optimizer instance keeps its own learning rate and weight decay.")
        return name, schedules.from_decay(decay)
    known = [*_CLASSES["torch"], *_EXTERNAL]
    if name.lower() not in map(str.lower, known):
        raise ValueError(
            f"Unknown optimizer {name!r:.80}.{format_suggestion(name, known)} The names: {', '.join(known)}."
        )
    params, framework = _collect_parameters(params)
    penalty = _parse_weight_decay(weight_decay, framework)
    if is_external_optimizer(name):
        if penalty:
            raise ValueError(
                f"L-BFGS takes no weight decay; got {weight_decay!r}. Add the penalty to the loss."
            )
        if learning_rate is not None or decay is not None:
            logger.warning("%s runs at rate 1: the learning rate and decay are ignored.", name)
        return _create_lbfgs(params, framework, options or {}), schedules.constant()
    if learning_rate is None:
        raise ValueError(f"{name} needs a learning rate. Give learning_rate=, such as 1e-3.")
    rate = validate_nonnegative(learning_rate, "learning_rate")
    schedule = schedules.from_decay(decay)
    if name.lower() == "adamw" and not (isinstance(penalty, float) and penalty):
        raise ValueError(
            f'adamw needs an L2 weight decay above 0; got {weight_decay!r}. Give one, or use "adam".'
        )
    class_name = _CLASSES[framework][name.lower()]
    module = sys.modules[framework]
    if framework == "torch":
        return getattr(module.optim, class_name)(params, lr=rate, weight_decay=penalty), schedule
    return getattr(module.optimizer, class_name)(
        rate, parameters=params, weight_decay=penalty or None
    ), schedule


def _collect_parameters(params: Any) -> tuple[list[Any], str]:
    """Return the parameters or groups as a list, and the name of their framework."""
    params = params if isinstance(params, Iterable) else [params]
    entries = [{**p, "params": list(p["params"])} if isinstance(p, Mapping) else p for p in params]
    first = next(
        (p for entry in entries for p in (entry["params"] if isinstance(entry, dict) else [entry])), None
    )
    for framework in _CLASSES:
        if framework in sys.modules and isinstance(first, sys.modules[framework].Tensor):
            return entries, framework
    raise ValueError(
        f"optimizers.get needs torch or paddle parameters, such as net.parameters(); got "
        f"{'none' if first is None else type(first).__name__}. For arrays use optimizers.SGD."
    )


def _parse_weight_decay(value: Any, framework: str) -> Any:
    """Return an L2 factor as a float, or paddle's L1 regularizer."""
    if framework == "paddle":
        regularizer = sys.modules["paddle"].regularizer
        if isinstance(value, regularizer.L1Decay):
            return value
        if isinstance(value, regularizer.L2Decay):
            value = value._coeff
    if isinstance(value, list | tuple) and len(value) == 2:
        kind = str(value[0]).lower()
        factor = validate_nonnegative(value[1], "weight_decay")
        if (kind, framework) == ("l1", "paddle"):
            return regularizer.L1Decay(factor)
        if kind != "l2":
            raise ValueError(
                f'{framework} has no {value[0]!r} weight decay. Use "l2", or add it to the loss.'
            )
        return factor
    return 0.0 if value is None else validate_nonnegative(value, "weight_decay")


def _create_lbfgs(params: list[Any], framework: str, options: Mapping[str, Any]) -> Any:
    for key in options:
        if key not in _LBFGS_DEFAULTS:
            raise ValueError(
                f"L-BFGS has no option {key!r}.{format_suggestion(key, _LBFGS_DEFAULTS)} "
                f"It takes: {', '.join(_LBFGS_DEFAULTS)}."
            )
    values = {**_LBFGS_DEFAULTS, **options}
    iterations = validate_integer(values["maxiter"], "maxiter", 1)
    settings = {
        "max_iter": iterations,
        "max_eval": iterations * 5 // 4
        if values["maxfun"] is None
        else validate_integer(values["maxfun"], "maxfun", 1),
        "tolerance_grad": validate_nonnegative(values["gtol"], "gtol"),
        "tolerance_change": validate_nonnegative(values["ftol"], "ftol"),
        "history_size": validate_integer(values["maxcor"], "maxcor", 1),
        "line_search_fn": "strong_wolfe" if validate_integer(values["maxls"], "maxls") else None,
    }
    if framework == "torch":
        return sys.modules["torch"].optim.LBFGS(params, lr=1.0, **settings)
    return sys.modules["paddle"].optimizer.LBFGS(1.0, parameters=params, **settings)
