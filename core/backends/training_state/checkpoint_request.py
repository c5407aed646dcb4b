"""What one checkpoint contains, and the buffers that it is copied into."""

from __future__ import annotations

import os
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any

from ..interfaces.backend import Backend
from ..interfaces.model import WeightKey
from ..staging import fits_in_host_memory
from .weights import get_entries, omit_entries, replace_entries


class CheckpointStagingArea:
    """One copy of a checkpoint in host memory. Each checkpoint overwrites the previous one's buffers."""

    def __init__(self, backend: Backend) -> None:
        self._model = backend.model
        self._communicator = backend.communicator
        self._staged: Any = None

    def try_copy(self, tree: Any) -> Any:
        """On every rank: return a complete copy of `tree`, or `None` if some rank lacks the memory."""
        model = self._model
        byte_count = model.count_bytes(tree) - model.count_bytes(self._staged)
        if model.sharded:  # the ranks on this machine allocate at the same time
            byte_count *= int(os.environ.get("LOCAL_WORLD_SIZE", min(self._communicator.size, 8)))
        if self._communicator.sum([float(not fits_in_host_memory(byte_count))])[0]:
            return None
        self._staged = model.stage(tree, self._staged)
        model.wait_for_copies()
        return self._staged

    def release_buffers(self) -> None:
        """Free the buffers, once a pending write no longer refers to them."""
        self._staged = None


@dataclass(frozen=True)
class CheckpointRequest:
    """The argument of `CheckpointWriter.capture`."""

    backend: Backend
    staging_area: CheckpointStagingArea | None
    """`None` if no copy is requested."""
    scored_weights: Mapping[WeightKey, Any]
    """Replacements for entries of the model's state dict."""
    omitted_keys: Collection[WeightKey]
    entries: dict[str, Any]
    """To be saved with `Session.export_snapshots()`. A resume needs them to undo `select_weights`."""

    def select_weights(self, weights: Any) -> Any:
        """Return the weights to store as the model's, given its state dict."""
        if not (self.scored_weights or self.omitted_keys):
            return weights
        if not isinstance(weights, list | Mapping):
            return weights
        keys = {self.backend.model.normalize_key(key): key for key in get_entries(weights)}
        replacements = {keys[key]: each for key, each in self.scored_weights.items() if key in keys}
        omitted_keys = {keys[key] for key in self.omitted_keys if key in keys}
        return omit_entries(replace_entries(weights, replacements), omitted_keys)

    def stage(self, tree: Any) -> tuple[Any, bool]:
        """On every rank, once: return `tree` or a copy of it in host memory, and whether it is a copy."""
        staged = None if self.staging_area is None else self.staging_area.try_copy([tree])
        return (tree, False) if staged is None else (staged[0], True)
