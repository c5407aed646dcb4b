"""The objects besides the model and the optimizer that belong to the training state."""

from __future__ import annotations

import math
from collections.abc import Mapping
from enum import Enum, auto
from typing import Any

from ...utils.introspection import get_class_names, get_package_names
from ...utils.serialization import is_stateful
from ..interfaces.model import ModelBackend
from ..staging import get_leaves


class ObjectRole(Enum):
    """Which snapshots contain an object."""

    WEIGHTS = auto()
    """All. It is learned together with the weights, as a moving average or a second model is."""
    OPTIMIZER = auto()
    """Those that contain the optimizer."""
    TRIAL = auto()
    """Those that undo a trial. A gradient scaler keeps its reduced scale after a rollback."""
    POSITION = auto()
    """None. It follows the data or the step count, which a rollback does not rewind."""


class StateObjects:
    """Objects with a `state_dict`, by name."""

    def __init__(self, model: ModelBackend) -> None:
        self._model = model
        self._objects: dict[str, tuple[Any, ObjectRole]] = {}
        self._unchecked_names: set[str] = set()

    def add_objects(self, objects: Mapping[str, Any], role: ObjectRole | None = None) -> None:
        """Include `objects`, with `role` or the role that their type implies.

        Raises:
            TypeError: An object cannot be saved and loaded.
        """
        for name, target in objects.items():
            if not is_stateful(target):
                raise TypeError(
                    f"state[{name!r}] must have state_dict() and load_state_dict(); got {target!r:.100}. "
                    "Wrap plain values in a small class that has them."
                )
            self._objects[name] = (target, role or _infer_role(target))
            if self._is_learned(name) and self._contains_nan(self._model.get_local_state(target)):
                self._unchecked_names.add(name)  # it uses NaN as a placeholder

    def get_states(self, *roles: ObjectRole) -> dict[str, Any]:
        """Return the state dict of each object that has one of `roles`."""
        return {name: each.state_dict() for name, (each, role) in self._objects.items() if role in roles}

    def get_local_states(self) -> list[Any]:
        """Return the values in which NaN is a fault, with no collective call."""
        return [
            self._model.get_local_state(target)
            for name, (target, _) in self._objects.items()
            if self._is_learned(name) and name not in self._unchecked_names
        ]

    def restore_states(self, states: Mapping[str, Any]) -> None:
        """Load staged copies of what `get_states` returned."""
        for name in (name for name in states if name in self._objects):
            target, role = self._objects[name]
            state = states[name]
            if role is ObjectRole.OPTIMIZER and "param_groups" in state:
                state = _keep_current_rates(state, target.state_dict()["param_groups"])
            # An object with integers only is a counter or a position in the data.
            if (
                role is not ObjectRole.WEIGHTS
                or self._has_floats(state)
                or self._has_floats(target.state_dict())
            ):
                self._model.load_object(target, state)

    def _is_learned(self, name: str) -> bool:
        return self._objects[name][1] in (ObjectRole.WEIGHTS, ObjectRole.OPTIMIZER)

    def _has_floats(self, state: Any) -> bool:
        return any(_is_host_float(each) or self._model.is_floating(each) for each in get_leaves(state))

    def _contains_nan(self, state: Any) -> bool:
        leaves = get_leaves(state)
        return has_nan_number(leaves) or not self._model.are_finite(
            [], list(filter(self._model.is_floating, leaves))
        )


def has_nan_number(values: list[Any]) -> bool:
    """Return whether one of `values` is a Python float or a NumPy value with NaN."""
    return any(
        math.isnan(each) if isinstance(each, float) else (each != each).any()
        for each in filter(_is_host_float, values)
    )


def is_loader(target: Any) -> bool:
    """Return whether `target` is a loader or a sampler, whose state differs between ranks."""
    return hasattr(target, "__iter__") and not hasattr(target, "parameters")


def _is_host_float(value: Any) -> bool:
    """An object may keep NumPy arrays in a run of any framework."""
    return isinstance(value, float) or getattr(getattr(value, "dtype", None), "kind", None) == "f"


def _infer_role(target: Any) -> ObjectRole:
    class_names = get_class_names(target)
    if hasattr(target, "parameters"):
        return ObjectRole.WEIGHTS
    if hasattr(target, "param_groups") or "Optimizer" in class_names:
        return ObjectRole.OPTIMIZER
    if any(name.endswith("Scaler") for name in class_names):
        return ObjectRole.TRIAL
    is_scheduler = any(name.endswith("Scheduler") for name in class_names)
    if is_scheduler or is_loader(target) or "epochend" in get_package_names(target):
        return ObjectRole.POSITION
    return ObjectRole.WEIGHTS


def _keep_current_rates(state: Mapping[str, Any], groups: list[dict[str, Any]]) -> dict[str, Any]:
    """Return an optimizer's saved state with its current learning rates and its added groups."""
    saved = state["param_groups"]
    merged = [{**old, "lr": new.get("lr")} for old, new in zip(saved, groups, strict=False)]
    return {**state, "param_groups": merged + groups[len(saved) :]}
