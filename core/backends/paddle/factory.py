"""Assembles the paddle backend."""

from __future__ import annotations

from typing import Any

from ..interfaces.backend import Backend
from ..interfaces.optimizer import OptimizerBackend
from .checkpoint_io import PaddleCheckpointIO
from .communicator import PaddleCommunicator
from .data import PaddleDataBackend
from .model import PaddleModelBackend


def assemble_backend(optimizer_backend: OptimizerBackend, model: Any) -> Backend:
    """Return the backend around `optimizer_backend`."""
    model_backend = PaddleModelBackend(model, optimizer_backend)
    communicator = PaddleCommunicator()
    checkpoint_io = PaddleCheckpointIO(model_backend, optimizer_backend, communicator)
    return Backend(optimizer_backend, model_backend, PaddleDataBackend(), checkpoint_io, communicator)
