"""Assembles the torch backend."""

from __future__ import annotations

from typing import Any

from ..interfaces.backend import Backend
from ..interfaces.optimizer import OptimizerBackend
from .checkpoint_io import TorchCheckpointIO
from .communicator import TorchCommunicator
from .data import TorchDataBackend
from .model import TorchModelBackend


def assemble_backend(optimizer_backend: OptimizerBackend, model: Any) -> Backend:
    """Return the backend around `optimizer_backend`."""
    model_backend = TorchModelBackend(model, optimizer_backend)
    communicator = TorchCommunicator()
    checkpoint_io = TorchCheckpointIO(model_backend, optimizer_backend, communicator)
    return Backend(
        optimizer_backend, model_backend, TorchDataBackend(optimizer_backend), checkpoint_io, communicator
    )
