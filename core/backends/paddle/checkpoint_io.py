"""paddle checkpoints: a directory with `model.pdparams` and `run.npz`."""

from __future__ import annotations

import pickle
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ..archive import read_archive, read_pickle, write_archive
from ..interfaces.checkpoint_io import CaptureOptions, CheckpointIO
from ..interfaces.checkpoint_write import CheckpointWrite
from ..staging import copy_tree

_PICKLE_PROTOCOL = 5
"""Earlier protocols keep a copy of every array until the file is complete."""


class PaddleCheckpointIO(CheckpointIO):
    """Rank 0 writes the whole checkpoint."""

    suffix = ".pd"

    def capture(self, entries: Mapping[str, Any], options: CaptureOptions) -> CheckpointWrite:
        other_data = {**self._optimizer_backend.get_checkpoint_entries(), **entries}
        if self._communicator.rank != 0:
            return CheckpointWrite(None, options.stage(None)[1])
        weights = options.select_weights(self._model_backend.get_weights())
        contents, is_copy = options.stage((weights, other_data))

        def write(path: Path) -> None:
            arrays, archive = copy_tree(
                contents, lambda each: each.numpy() if hasattr(each, "numpy") else each
            )
            path.mkdir()
            # This is the format of `paddle.save`, which depends on the calling thread's execution mode.
            with (path / "model.pdparams").open("wb") as file:
                pickle.dump(arrays, file, _PICKLE_PROTOCOL)
            write_archive(path / "run.npz", archive)

        return CheckpointWrite(write, is_copy)

    def read(self, path: Path) -> dict[str, Any]:
        weights = read_pickle(path / "model.pdparams", _is_array_constructor)
        return {**read_archive(path / "run.npz"), "model": weights}

    def get_layout(self) -> list[Any]:
        return [tuple(each.shape) for each in self._optimizer_backend.get_parameters()]

    def get_save_restriction(self) -> str | None:
        parameters = self._optimizer_backend.get_parameters()
        if self._communicator.size > 1 and any(each.is_distributed for each in parameters):
            return "some parameters are split over the ranks. Save with paddle's own call and state_dict()."
        return None


def _is_array_constructor(module: str, name: str) -> bool:
    return module.partition(".")[0] == "numpy" and name in ("_reconstruct", "ndarray", "dtype", "_frombuffer")
