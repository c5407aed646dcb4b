"""torch's random-number generators as plain data."""

from __future__ import annotations

from typing import Any

import torch

from ..interfaces.order_variables import OrderVariable, create_generator_variable, decode_array, encode_bytes

_MAX_WRITTEN_SEED = 2**32


class TorchGenerator(OrderVariable):
    """A `torch.Generator`."""

    is_generator = True

    def get(self) -> Any:
        return encode_state(self.target.get_state())

    def set(self, value: Any) -> None:
        self.target.set_state(decode_state(value))

    def get_seed(self) -> int | None:
        seed: int = self.target.initial_seed()
        return seed if seed < _MAX_WRITTEN_SEED else None  # a larger seed was drawn from another generator


def create_variable(value: Any) -> OrderVariable | None:
    """Return the variable for a generator of torch, NumPy or Python, or `None` for any other object."""
    return TorchGenerator(value) if type(value) is torch.Generator else create_generator_variable(value)


def encode_state(state: Any) -> str:
    """Return a generator's state tensor as text."""
    try:
        return encode_bytes(state.numpy())
    except RuntimeError:  # NumPy is not installed
        return encode_bytes(bytes(state.tolist()))


def decode_state(state: Any) -> Any:
    """Return the tensor for what `encode_state` returned. Version 0.1.0 saved the tensor itself."""
    return torch.frombuffer(decode_array("B", state), dtype=torch.uint8) if type(state) is str else state
