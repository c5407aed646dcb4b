"""The hyperparameters of paddle's optimizers, none of which has a public setter."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from paddle.regularizer import L2Decay

from ..hyperparameters import Group, GroupSetter, create_unknown_name_error
from ..interfaces.optimizer import Setter

_SCALAR_NAMES = ("momentum", "beta1", "beta2", "epsilon", "rho")
_WEIGHT_DECAY_KEYS = ("regularization_coeff", "weight_decay", "lamb_weight_decay")


def get_hyperparameter_keys(optimizer: Any) -> dict[str, str]:
    """Return paddle's key for each hyperparameter that can be set."""
    attributes = vars(optimizer)
    if attributes.get("_use_multi_tensor"):  # it copies them at its first step
        return {}
    keys = {name: name for name in _SCALAR_NAMES if isinstance(attributes.get(f"_{name}"), int | float)}
    if "beta1" in keys:
        keys["momentum"] = "beta1"
    if key := next((each for each in _WEIGHT_DECAY_KEYS if f"_{each}" in attributes), None):
        keys["weight_decay"] = key
    elif isinstance(attributes.get("regularization", False), L2Decay | None):
        keys["weight_decay"] = "regularization"
    return keys


class Hyperparameter:
    """An attribute of the optimizer, which a parameter group may override.

    Args:
        optimizer: A paddle optimizer.
        name: The hyperparameter's name, as in torch.

    Raises:
        ValueError: The optimizer has no such hyperparameter.
    """

    def __init__(self, optimizer: Any, name: str) -> None:
        keys = get_hyperparameter_keys(optimizer)
        if name not in keys:
            raise create_unknown_name_error(name, keys, optimizer)
        self._optimizer = optimizer
        self._name = name
        self._key = keys[name]
        self._has_groups = isinstance(optimizer._param_groups[0], dict)
        self._groups: Sequence[Group] = optimizer._param_groups if self._has_groups else [{}]

    def read_values(self) -> list[float]:
        """Return its value in each group."""
        return [float(getattr(value, "_coeff", value) or 0.0) for value in self._get_raw_values()]

    def is_constant(self) -> bool:
        """Return whether each value is a Python number or an L2 decay, and so not a tensor or an L1 decay."""
        return all(isinstance(value, int | float | L2Decay | None) for value in self._get_raw_values())

    def write_value(self, index: int, value: float) -> None:
        """Set it in one group."""
        self._write(index, self._groups[index], value)

    def create_setter(self, spare_zeros: bool) -> Setter:
        """Return the function that sets it in all groups."""
        return GroupSetter(self._name, lambda: self._groups, self.read_values, self._write, None, spare_zeros)

    def _get_raw_values(self) -> list[Any]:
        is_regularizer = self._key == "regularization"
        if not self._has_groups:
            return [getattr(self._optimizer, self._key if is_regularizer else f"_{self._key}")]
        key = "weight_decay" if is_regularizer else self._key
        return [group.get(key, self._optimizer._default_dict.get(key)) for group in self._groups]

    def _write(self, index: int, group: Group, value: float) -> None:
        optimizer = self._optimizer
        if self._key == "regularization":
            decay = L2Decay(value)
            group["weight_decay"] = decay
            for parameter in group.get("params", ()):
                parameter.regularizer = decay
            if not self._has_groups:
                optimizer.regularization = decay
            return
        group[self._key] = value
        setattr(optimizer, f"_{self._key}", value)
        if self._key == "regularization_coeff":
            group["regularization_method"] = "l2_decay"
            optimizer._regularization_method = "l2_decay"
