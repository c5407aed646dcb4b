"""Finds the optimizers inside wrappers."""

from __future__ import annotations

from typing import Any, NamedTuple

_FORWARDING_ATTRIBUTES = ("optimizer", "optim", "_inner_opt")
"""Where the wrappers of hosts keep the optimizer. They may accumulate, unscale or reduce before its step."""
_EXTENDING_ATTRIBUTES = ("inner_optimizer", "_base_optimizer", "base_optimizer", "base")
"""Where wrappers that are part of the algorithm, such as Lookahead, keep it."""
_MAX_DEPTH = 8


class OptimizerStack(NamedTuple):
    """One optimizer as the user passed it, with everything that it wraps."""

    layers: tuple[Any, ...]
    """From the outermost wrapper to the innermost optimizer."""
    updater: Any
    """The layer whose `step` is one whole update and nothing else."""

    @property
    def wrapper(self) -> Any:
        """The object that the user passed."""
        return self.layers[0]

    @property
    def base(self) -> Any:
        """The innermost optimizer, which holds the per-parameter state."""
        return self.layers[-1]

    @property
    def rate_holder(self) -> Any:
        """The layer whose rate the update uses. A paddle wrapper's own rate has another meaning."""
        return self.updater if hasattr(self.updater, "param_groups") else self.base


def unwrap_optimizer(optimizer: Any) -> OptimizerStack:
    """Return the layers of `optimizer`."""
    layers = [optimizer]
    updater = None
    while len(layers) < _MAX_DEPTH:
        outer = layers[-1]
        forwarded = _find_inner(outer, _FORWARDING_ATTRIBUTES)
        inner = forwarded or _find_inner(outer, _EXTENDING_ATTRIBUTES)
        if inner is None:
            break
        if updater is None and (forwarded is None or _changes_update(outer, inner)):
            updater = outer
        layers.append(inner)
    return OptimizerStack(tuple(layers), layers[-1] if updater is None else updater)


def _find_inner(outer: Any, names: tuple[str, ...]) -> Any:
    candidates = (getattr(outer, name, None) for name in names)
    return next((each for each in candidates if _is_optimizer(each)), None)


def _is_optimizer(value: Any) -> bool:
    return not isinstance(value, type) and (hasattr(value, "param_groups") or hasattr(value, "step"))


def _changes_update(outer: Any, inner: Any) -> bool:
    """Return whether `outer` is an optimizer in its own right, as `ZeroRedundancyOptimizer` is."""
    groups = getattr(inner, "param_groups", None)
    return getattr(outer, "param_groups", groups) is not groups or type(outer).__name__ == "Lookahead"
