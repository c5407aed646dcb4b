"""Hyperparameters that are tensors: filled in place, and never read back from the device."""

from __future__ import annotations

from collections.abc import Hashable
from typing import Any

import torch


def to_shortest_float(value: Any) -> float:
    """Return the shortest decimal number that rounds to `value`: 0.1 for float32's 0.100000001."""
    if not isinstance(value, torch.Tensor):
        return float(value or 0.0)
    exact = float(value.item())
    for digit_count in range(1, 10):
        rounded = float(f"{exact:.{digit_count}g}")
        if torch.tensor(rounded, dtype=value.dtype).item() == exact:
            return rounded
    return exact


class TensorCache:
    """Keeps one tensor for each key for the whole run, so that a compiled or captured step stays valid.

    A tensor's version counter reveals an outside write without a device read.
    """

    def __init__(self) -> None:
        self._tensors: dict[Hashable, Any] = {}
        self._values: dict[int, tuple[int, float]] = {}
        """By tensor id, the version at which its value was last known, and that value."""

    def __len__(self) -> int:
        return len(self._tensors)

    def get_tensor(self, key: Hashable, default: Any = None) -> Any:
        """Return the tensor that is kept for `key`."""
        return self._tensors.get(key, default)

    def set_tensor(self, key: Hashable, tensor: Any) -> Any:
        """Keep `tensor` for `key`, and return it."""
        self._tensors[key] = tensor
        return tensor

    def read_value(self, key: Hashable, current: Any) -> float:
        """Return the value of `current`, which the optimizer holds for `key`."""
        if not isinstance(current, torch.Tensor):
            return float(current or 0.0)
        if self._tensors.setdefault(key, current) is not current:
            return to_shortest_float(current)
        version, value = self._values.get(id(current), (-1, 0.0))
        if version != current._version:
            value = to_shortest_float(current)
            self._values[id(current)] = (current._version, value)
        return value

    def fill_tensor(self, tensor: Any, value: float) -> Any:
        """Write `value` to a kept tensor, unless it already holds it. Returns the tensor."""
        if self._values.get(id(tensor)) != (tensor._version, value):
            tensor.fill_(value)
            self._values[id(tensor)] = (tensor._version, value)
        return tensor
