"""One framework's implementations, for one optimizer and model."""

from __future__ import annotations

from typing import NamedTuple

from ...distributed.communicator import Communicator
from .checkpoint_io import CheckpointIO
from .data import DataBackend
from .model import ModelBackend
from .optimizer import OptimizerBackend


class Backend(NamedTuple):
    """Everything that a `Session` delegates to."""

    optimizer: OptimizerBackend
    model: ModelBackend
    data: DataBackend
    checkpoint_io: CheckpointIO
    communicator: Communicator
