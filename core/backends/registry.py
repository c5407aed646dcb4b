"""Selects the backend for an optimizer, or for several that step together."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from importlib import import_module
from typing import Any, NamedTuple

from ..utils.introspection import get_package_names
from .interfaces.backend import Backend
from .interfaces.optimizer import OptimizerBackend
from .joint import JointOptimizerBackend
from .wrappers import OptimizerStack, unwrap_optimizer


class _Framework(NamedTuple):
    """Modules are given by name, so that only the framework in use is imported."""

    name: str
    accepts: Callable[[OptimizerStack], bool]
    optimizer_module: str
    optimizer_class: str
    factory_module: str
    """Has `assemble_backend(optimizer_backend, model)`."""


def _has_param_groups(stack: OptimizerStack) -> bool:
    groups = getattr(stack.rate_holder, "param_groups", ())
    return bool(groups) and all("lr" in group for group in groups)


def _is_paddle(stack: OptimizerStack) -> bool:
    return "paddle" in get_package_names(stack.base) and hasattr(stack.base, "set_lr")


def _is_torch(stack: OptimizerStack) -> bool:
    return "torch" in get_package_names(stack.updater, stack.base) and _has_param_groups(stack)


_FRAMEWORKS = (
    _Framework("paddle", _is_paddle, "paddle.optimizer", "PaddleOptimizerBackend", "paddle.factory"),
    _Framework("torch", _is_torch, "torch.optimizer", "TorchOptimizerBackend", "torch.factory"),
    _Framework("NumPy", _has_param_groups, "param_groups", "ParamGroupBackend", "numpy"),
)
"""The first that accepts an optimizer is used."""


def create_backend(optimizer: Any, model: Any = None) -> Backend:
    """Return the backend for a torch or paddle optimizer, a wrapper of one, `optimizers.SGD`, or a list.

    Raises:
        TypeError: `optimizer` is none of these, or a list mixes frameworks.
        ValueError: Two optimizers of a list share a parameter.
    """
    is_list = isinstance(optimizer, list | tuple) and bool(optimizer)
    stacks = [unwrap_optimizer(each) for each in (optimizer if is_list else [optimizer])]
    framework = _select_framework(stacks)
    backend_class = getattr(_import(framework.optimizer_module), framework.optimizer_class)
    members: list[OptimizerBackend] = [backend_class(stack.rate_holder, stack.wrapper) for stack in stacks]
    optimizer_backend = members[0] if len(members) == 1 else JointOptimizerBackend(members)
    optimizer_backend.updates.set_model(model)
    backend: Backend = _import(framework.factory_module).assemble_backend(optimizer_backend, model)
    return backend


def _select_framework(stacks: Sequence[OptimizerStack]) -> _Framework:
    frameworks = []
    for stack in stacks:
        framework = next((each for each in _FRAMEWORKS if each.accepts(stack)), None)
        if framework is None:
            raise TypeError(
                "The optimizer must be torch's, paddle's, a wrapper of one, epochend's optimizers.SGD, or a "
                f"list of these; got {stack.wrapper!r:.100}. It comes first, before the callbacks."
            )
        frameworks.append(framework)
    if len(set(frameworks)) > 1:
        raise TypeError(
            "Optimizers that step together must be of one framework; got "
            f"{[each.name for each in frameworks]}. Use one hook for each framework."
        )
    return frameworks[0]


def _import(module: str) -> Any:
    return import_module(f".{module}", __package__)
