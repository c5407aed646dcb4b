"""The `CheckpointIO` for torch. It imports `distributed` lazily: that is slow, and some builds lack it."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import Any

from ....distributed.communicator import Communicator
from ...interfaces.checkpoint_io import CaptureOptions, CheckpointIO
from ...interfaces.checkpoint_write import CheckpointWrite
from ...interfaces.model import ModelBackend
from ...interfaces.optimizer import OptimizerBackend
from .. import sharding
from . import added_groups, single_file


class TorchCheckpointIO(CheckpointIO):
    """Also restores the parameter groups that the saved run had added."""

    def __init__(self, model: ModelBackend, optimizer: OptimizerBackend, communicator: Communicator) -> None:
        super().__init__(model, optimizer, communicator)
        self.suffix = ".dcp" if model.sharded else ".pt"
        self._initial_group_count = len(optimizer.get_param_groups())

    def capture(self, entries: Mapping[str, Any], options: CaptureOptions) -> CheckpointWrite:
        model = self._model_backend
        optimizer = self._optimizer_backend
        groups = optimizer.get_param_groups()[self._initial_group_count :]
        entries = {**entries, "added_groups": added_groups.describe_groups(groups, model)}
        if model.sharded:
            from . import distributed

            return distributed.capture(
                model.model, optimizer.optimizers, entries, options, self._communicator
            )
        optimizer_entries = optimizer.get_checkpoint_entries()
        if self._communicator.rank != 0:
            return CheckpointWrite(None, options.stage(None)[1])
        weights = {
            "model": options.select_weights(model.get_weights()),
            "other_parameters": model.get_other_parameters(),
        }
        contents, is_copy = options.stage({**weights, **optimizer_entries, **entries})
        return CheckpointWrite(partial(single_file.write_file, contents=contents), is_copy)

    def read(self, path: Path) -> dict[str, Any]:
        if not path.is_dir():
            return single_file.read_file(path)
        from . import distributed

        return distributed.read_directory(path)

    def load(self, saved: Mapping[str, Any]) -> None:
        model = self._model_backend
        optimizer = self._optimizer_backend
        if model.sharded and "sharded" not in saved:
            raise ValueError("it was saved from an unsharded model, and this model is sharded")
        missing_count = optimizer.count_missing_groups(saved)
        if 0 < missing_count <= len(saved["added_groups"]) and model.model is not None:
            added_groups.restore_groups(
                optimizer.optimizers[-1], model, saved["added_groups"][-missing_count:]
            )
        if "sharded" in saved:
            from . import distributed

            distributed.load(model.model, optimizer.optimizers, saved)
            return
        model.load_weights(saved["model"])
        model.assign(model.get_other_parameters(), saved.get("other_parameters", ()))
        optimizer.load_checkpoint_entries(saved)

    def fetch_entry(self, saved: Mapping[str, Any], key: str, get_template: Callable[[], Any]) -> Any:
        if "sharded" not in saved or not saved[key]:
            return saved[key]
        from . import distributed

        return distributed.fetch_tensors(saved[key], get_template())

    def get_layout(self) -> list[Any]:
        return sharding.get_shapes(self._model_backend.model, self._optimizer_backend.get_parameters())

    def get_save_restriction(self) -> str | None:
        return sharding.get_save_restriction(
            self._model_backend.model, self._optimizer_backend.get_parameters(), self._communicator.size
        )
