"""The backend of an optimizer over NumPy arrays."""

from __future__ import annotations

import copy
import sys
import zlib
from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from ..distributed.communicator import Communicator
from ..utils.serialization import load_object_state
from .interfaces.backend import Backend
from .interfaces.checkpoint_io import CaptureOptions, CheckpointIO
from .interfaces.checkpoint_write import CheckpointWrite
from .interfaces.data import DataBackend
from .interfaces.model import ModelBackend, WeightKey, require_equal_shapes
from .interfaces.optimizer import OptimizerBackend
from .param_groups import ParamGroupBackend
from .staging import BufferPool, copy_tree, get_leaves


class NumpyModelBackend(ModelBackend):
    """Weights that are NumPy arrays. NumPy is imported only once there is an array, which a preview lacks."""

    def get_weights(self) -> Any:
        return list(self.get_named_parameters().values()) if self.model is None else self.model.state_dict()

    def load_weights(self, weights: Any) -> None:
        if self.model is None:
            self.assign(self.get_weights(), weights)
        else:
            self.load_object(self.model, weights)

    def get_named_parameters(self) -> dict[WeightKey, Any]:
        return {index: each.data for index, each in enumerate(self._optimizer_backend.get_parameters())}

    def get_local_state(self, target: Any) -> Any:
        return target.state_dict()

    def load_object(self, target: Any, state: Any) -> None:
        load_object_state(target, copy.deepcopy(state))

    def is_tensor(self, value: Any) -> bool:
        return _is_array(value)

    def is_floating(self, value: Any) -> bool:
        return _is_array(value) and value.dtype.kind in "fc"

    def stage(self, tree: Any, reuse: Any = None) -> Any:
        pool = BufferPool(filter(_is_array, get_leaves(reuse)), _get_layout)

        def copy_leaf(value: Any) -> Any:
            if not self.is_tensor(value):
                return copy.deepcopy(value)
            array = self._to_array(value)
            buffer = pool.take_buffer(_get_layout(array))
            if buffer is None:
                return array.copy()
            buffer[...] = array
            return buffer

        return copy_tree(tree, copy_leaf)

    def count_bytes(self, tree: Any) -> int:
        return sum(each.size * each.itemsize for each in get_leaves(tree) if self.is_tensor(each))

    def assign(self, targets: Sequence[Any], sources: Sequence[Any]) -> None:
        for target, source in zip(targets, sources, strict=False):
            require_equal_shapes(target, source)
            target[...] = source

    def are_finite(self, tensors: Sequence[Any], unbounded_tensors: Sequence[Any] = ()) -> bool:
        if not (tensors or unbounded_tensors):
            return True
        import numpy as np

        return all(np.isfinite(each).all() for each in tensors) and not any(
            np.isnan(each).any() for each in unbounded_tensors
        )

    def compute_fingerprints(self, tensors: Sequence[Any], whole: bool = False) -> list[int]:
        return [zlib.crc32(self._to_array(each).ravel()) for each in tensors]

    def create_average(self, tensor: Any) -> Any:
        return tensor.astype("float32") if tensor.itemsize < 4 else tensor.copy()

    def update_averages(self, averages: Sequence[Any], tensors: Sequence[Any], weight: float) -> None:
        for average, tensor in zip(averages, tensors, strict=True):
            average += weight * (tensor - average)

    def _to_array(self, tensor: Any) -> Any:
        """Return `tensor` as a NumPy array, which may share its memory."""
        return tensor


class NumpyCheckpointIO(CheckpointIO):
    """Checkpoints are `.npz` files."""

    suffix = ".npz"

    def capture(self, entries: Mapping[str, Any], options: CaptureOptions) -> CheckpointWrite:
        from .archive import write_archive

        weights = options.select_weights(self._model_backend.get_weights())
        optimizer_entries = self._optimizer_backend.get_checkpoint_entries()
        contents, is_copy = options.stage({"model": weights, **optimizer_entries, **entries})
        return CheckpointWrite(partial(write_archive, tree=contents), is_copy)

    def read(self, path: Path) -> dict[str, Any]:
        from .archive import read_archive

        return dict(read_archive(path))


def create_backend(optimizer: Any, wrapper: Any, model: Any) -> Backend:
    """Return the backend for `optimizers.SGD`, or for any other object with `param_groups`."""
    return assemble_backend(ParamGroupBackend(optimizer, wrapper), model)


def assemble_backend(optimizer_backend: OptimizerBackend, model: Any) -> Backend:
    """Return the backend around `optimizer_backend`."""
    model_backend = NumpyModelBackend(model, optimizer_backend)
    communicator = Communicator()
    checkpoint_io = NumpyCheckpointIO(model_backend, optimizer_backend, communicator)
    return Backend(optimizer_backend, model_backend, DataBackend(), checkpoint_io, communicator)


def _is_array(value: Any) -> bool:
    numpy = sys.modules.get("numpy")
    return numpy is not None and isinstance(value, numpy.ndarray) and not value.dtype.hasobject


def _get_layout(array: Any) -> tuple[Any, ...]:
    return array.shape, array.dtype
