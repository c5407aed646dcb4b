"""The buffers that the model's state dict omits."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any

from ..interfaces.model import ModelBackend

_MAX_NONPERSISTENT_ELEMENTS = 1 << 20
"""A larger non-persistent buffer is taken to be a mask or a cache, which its module can recreate."""


class UnlistedBuffers:
    """Non-persistent buffers, such as a running loss normalizer, and without a model all buffers."""

    def __init__(self, model: ModelBackend) -> None:
        self._model = model
        self._initial_fingerprints: dict[str, int] | None = None
        if model.model is not None:  # without one, finding the modules is slow and waits until it is needed
            self.record_fingerprints()

    def get_buffers(self) -> dict[str, Any]:
        """Return all of them, without copying."""
        return {**self._get_persistent_buffers(), **self.get_nonpersistent_buffers()}

    def get_nonpersistent_buffers(self) -> dict[str, Any]:
        """Return the non-persistent buffers, except large ones."""
        buffers = {key: get() for key, get in self._model.get_buffer_getters(persistent=False).items()}
        return {
            key: each
            for key, each in buffers.items()
            if self._model.is_tensor(each) and math.prod(each.shape) <= _MAX_NONPERSISTENT_ELEMENTS
        }

    def record_fingerprints(self) -> dict[str, int]:
        """Record, once, the values that the script gives the non-persistent buffers."""
        if self._initial_fingerprints is None:
            self._initial_fingerprints = self._compute_fingerprints(self.get_nonpersistent_buffers())
        return self._initial_fingerprints

    def select_for_checkpoint(self) -> dict[str, Any]:
        """Return those to save. A constant is omitted, so that a resumed script can compute another."""
        initial = self.record_fingerprints()
        buffers = self.get_nonpersistent_buffers()
        current = self._compute_fingerprints(buffers)
        changed = {key: each for key, each in buffers.items() if current[key] != initial.get(key)}
        return {**self._get_persistent_buffers(), **changed}

    def load_buffers(self, saved: Mapping[str, Any]) -> None:
        """Copy in each saved buffer that exists and has the same shape."""
        buffers = self.get_buffers() if saved else {}
        keys = [
            key for key in buffers if key in saved and tuple(buffers[key].shape) == tuple(saved[key].shape)
        ]
        self._model.assign([buffers[key] for key in keys], [saved[key] for key in keys])

    def _get_persistent_buffers(self) -> dict[str, Any]:
        getters = self._model.get_buffer_getters() if self._model.model is None else {}
        return {key: get_buffer() for key, get_buffer in getters.items()}

    def _compute_fingerprints(self, buffers: Mapping[str, Any]) -> dict[str, int]:
        return dict(zip(buffers, self._model.compute_fingerprints(list(buffers.values())), strict=True))
