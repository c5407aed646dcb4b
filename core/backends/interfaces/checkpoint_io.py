"""The interface to a framework's checkpoint format."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, Protocol

from ...distributed.communicator import Communicator
from .checkpoint_write import CheckpointWrite
from .model import ModelBackend
from .optimizer import OptimizerBackend


class CaptureOptions(Protocol):
    """What a checkpoint contains, and whether it is copied."""

    def select_weights(self, weights: Any) -> Any:
        """Return the weights to store as the model's, given its state dict."""

    def stage(self, tree: Any) -> tuple[Any, bool]:
        """On every rank, once: return `tree` or a copy of it in host memory, and whether it is a copy."""


class CheckpointIO(ABC):
    """Writes and reads checkpoints whose names end in `suffix`."""

    suffix = ""

    def __init__(self, model: ModelBackend, optimizer: OptimizerBackend, communicator: Communicator) -> None:
        self._model_backend = model
        self._optimizer_backend = optimizer
        self._communicator = communicator

    @abstractmethod
    def capture(self, entries: Mapping[str, Any], options: CaptureOptions) -> CheckpointWrite:
        """On every rank: capture the weights, the optimizer and further top-level `entries`."""

    @abstractmethod
    def read(self, path: Path) -> dict[str, Any]:
        """Read a checkpoint, with no side effect and without running code from it."""

    def load(self, saved: Mapping[str, Any]) -> None:
        """Load the weights and the optimizer from what `read` returned."""
        self._model_backend.load_weights(saved["model"])
        self._optimizer_backend.load_checkpoint_entries(saved)

    def fetch_entry(self, saved: Mapping[str, Any], key: str, get_template: Callable[[], Any]) -> Any:
        """Return `saved[key]`. Tensors that `read` left on disk are sharded as in `get_template()`."""
        return saved[key]

    def get_layout(self) -> list[Any]:
        """Return the parameters' shapes. One checkpoint holds the run only if all ranks have the same."""
        return []

    def get_save_restriction(self) -> str | None:
        """Return why a checkpoint would omit some rank's state, with the fix, or `None`."""
        return None
