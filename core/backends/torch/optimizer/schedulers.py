"""Finds the schedulers of torch and timm that act on an optimizer."""

from __future__ import annotations

import gc
import sys
from collections.abc import Iterable, Iterator
from typing import Any

from torch.optim.lr_scheduler import LRScheduler, ReduceLROnPlateau

from ...wrappers import OptimizerStack

_RELATIVE_SCHEDULERS = {
    "ChainedScheduler",
    "ConstantLR",
    "CosineAnnealingLR",
    "ExponentialLR",
    "LinearLR",
    "MultiStepLR",
    "MultiplicativeLR",
    "PolynomialLR",
    "ReduceLROnPlateau",
    "StepLR",
}
"""These compute the next rate from the current one, so a cut persists. Any other overwrites it."""
_MAX_NESTING_DEPTH = 5


class SchedulerFinder:
    """An optimizer has no reference to its schedulers, so they are searched among all objects.

    That takes tens of milliseconds, and is done only if the optimizer shows a trace of one.

    Args:
        stack: The optimizer and its wrappers.
    """

    def __init__(self, stack: OptimizerStack) -> None:
        self._stack = stack
        self._declared: list[Any] = []
        self._found: dict[tuple[type, ...], list[Any]] = {}

    def clear_cache(self) -> None:
        """Search again at the next call."""
        self._found.clear()

    def add_scheduler(self, scheduler: Any) -> None:
        """Declare a scheduler, or the name of one that does not exist yet."""
        if not _is_passive(scheduler):
            self._declared.append(scheduler)

    def describe_conflict(self) -> str | None:
        """Return the description of a scheduler that acts on the optimizer."""
        found = self._find_by_traces()
        if active := next((each for each in found if not _is_passive(each)), None):
            return f"The {type(active).__name__} that was built on it"
        return "The torch scheduler that was built on it" if self._has_step_marker() and not found else None

    def find_overwriting(self) -> str | None:
        """Return the name of a scheduler that would undo a change of the rate."""
        schedulers = [*self._declared, *self._find_by_traces()]
        names = (_get_name(each) for each in schedulers if not _is_passive(each))
        return next((name for name in names if name not in _RELATIVE_SCHEDULERS), None)

    def find_unlisted(self, objects: Iterable[Any]) -> str | None:
        """Return the name of a scheduler that is not one of `objects` and is not contained in one."""
        listed = {id(each) for each in _iterate_contents(list(objects), _MAX_NESTING_DEPTH)}

        def search() -> list[Any]:
            found = self._search((ReduceLROnPlateau, *self._get_traced_classes()))
            return [each for each in found if id(each) not in listed and not _is_passive(each)]

        if not search():
            return None
        gc.collect()  # a discarded scheduler may be in a reference cycle
        unlisted = search()
        nested = {id(inner) for each in unlisted for inner in _iterate_contents(_get_children(each), 2)}
        return next((_get_name(each) for each in unlisted if id(each) not in nested), None)

    def _has_step_marker(self) -> bool:
        steps = (getattr(layer, "step", None) for layer in self._stack.layers)
        return any(hasattr(step, "_wrapped_by_lr_sched") for step in steps)

    def _get_traced_classes(self) -> tuple[type, ...]:
        """torch's schedulers mark `step`, and timm's add `initial_lr`. `ReduceLROnPlateau` does neither."""
        classes = [LRScheduler] if self._has_step_marker() else []
        timm_module = sys.modules.get("timm.scheduler.scheduler")
        if timm_module is not None and "initial_lr" in self._stack.updater.param_groups[0]:
            classes.append(timm_module.Scheduler)
        return tuple(classes)

    def _find_by_traces(self) -> list[Any]:
        classes = self._get_traced_classes()
        if classes not in self._found:
            self._found[classes] = self._search(classes)
        return self._found[classes]

    def _search(self, classes: tuple[type, ...]) -> list[Any]:
        if not classes:
            return []
        subclasses = set(_iterate_subclasses(classes))
        layers = set(map(id, self._stack.layers))
        instances = [each for each in gc.get_objects() if type(each) in subclasses]
        return [each for each in instances if id(getattr(each, "optimizer", None)) in layers]


def _is_passive(scheduler: Any) -> bool:
    """Return whether `scheduler` is an adapter's own, or one that an adapter has disabled."""
    return bool(getattr(scheduler, "is_epochend_scheduler", False) or getattr(scheduler, "is_passive", False))


def _get_name(scheduler: Any) -> str:
    return scheduler if isinstance(scheduler, str) else type(scheduler).__name__


def _iterate_subclasses(classes: Iterable[type]) -> Iterator[type]:
    for base in classes:
        yield base
        yield from _iterate_subclasses(base.__subclasses__())


def _iterate_contents(values: list[Any], depth: int) -> Iterator[Any]:
    """Yield `values` and the objects with a `state_dict` inside them, as in `SequentialLR`."""
    for value in values:
        yield value
        if depth:
            yield from _iterate_contents(_get_children(value), depth - 1)


def _get_children(value: Any) -> list[Any]:
    if isinstance(value, list | tuple):
        return list(value[:64])  # a long list holds data, not schedulers
    if isinstance(value, dict):
        return list(value.values())[:64]
    is_container = hasattr(value, "state_dict") and not hasattr(value, "parameters")
    return list(getattr(value, "__dict__", {}).values()) if is_container else []
