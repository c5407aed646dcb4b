"""Checkpoints of sharded models: a torch.distributed.checkpoint directory, with other data in `run.pt`."""

from __future__ import annotations

import pickle
import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint import state_dict as distributed_state
from torch.distributed.checkpoint.filesystem import _StorageInfo
from torch.distributed.checkpoint.storage import WriteResult

from ....distributed.communicator import Communicator
from ....utils.introspection import get_class_names
from ....utils.trees import map_with_paths
from ...archive import read_pickle
from ...interfaces.checkpoint_io import CaptureOptions
from ...interfaces.checkpoint_write import CheckpointWrite
from .. import sharding
from . import single_file

_RUN_FILE = "run.pt"
_SHARDED_ENTRIES = ("model", "optimizer", "state", "kept")


@dataclass(frozen=True)
class _StoredTensor:
    """A tensor that has not been read from its directory."""

    reader: _RestrictedReader
    key: str


class _RestrictedReader(dcp.FileSystemReader):  # type: ignore[misc]
    """torch's reader would run any code that the directory's index refers to."""

    def __init__(self, path: Path) -> None:
        super().__init__(path)
        self._index = read_pickle(path / ".metadata", _is_index_class)
        self.tensors: Mapping[str, Any] = self._index.state_dict_metadata
        if not all(isinstance(each, dcp.TensorStorageMetadata) for each in self.tensors.values()):
            raise pickle.UnpicklingError("it contains objects other than tensors")

    def read_metadata(self, *args: Any, **kwargs: Any) -> Any:
        return self._index


class _CapturedData:
    """The part of a `SavePlanner` that a storage writer uses, over data that was resolved earlier."""

    def __init__(self, items: Sequence[Any], data: Sequence[Any]) -> None:
        self._data = {item.index: each for item, each in zip(items, data, strict=True)}

    def resolve_data(self, item: Any) -> Any:
        return self._data[item.index]


def capture(
    model: Any,
    optimizers: Sequence[Any],
    entries: Mapping[str, Any],
    options: CaptureOptions,
    communicator: Communicator,
) -> CheckpointWrite:
    """On every rank: capture a checkpoint. A tensor's key is its path, such as "model.head.weight"."""
    without_state = [each for each in optimizers if not each.state]
    weights, optimizer_state = distributed_state.get_state_dict(model, optimizers)
    for optimizer in without_state:  # torch has initialized its state with an update from zero gradients
        initialized = {id(value) for state in optimizer.state.values() for value in state.values()}
        optimizer.state.clear()
        optimizer_state["state"] = {
            name: state
            for name, state in optimizer_state["state"].items()
            if len(without_state) < len(optimizers) and initialized.isdisjoint(map(id, state.values()))
        }
    if "FullyShardedDataParallel" in get_class_names(model):  # flat moments are valid on one rank only
        kept = {
            name: {**each, "optimizer": []} if each.get("optimizer") else each
            for name, each in entries["kept"].items()
        }
        entries = {**entries, "kept": kept}
    tensors: dict[str, Any] = {}

    def extract_tensor(path: tuple[Any, ...], value: Any) -> Any:
        if path[0] not in _SHARDED_ENTRIES or not isinstance(value, torch.Tensor):
            return value
        tensors[_format_key(path)] = value
        return None

    contents = {"model": options.select_weights(weights), "optimizer": optimizer_state, **entries}
    other_data = {**map_with_paths(extract_tensor, contents), "sharded": True}
    return capture_directory(
        tensors,
        other_data,
        lambda path, data: single_file.write_file(path / _RUN_FILE, data),
        options,
        communicator,
    )


def capture_directory(
    state: Mapping[str, Any],
    other_data: Any,
    write_other_data: Callable[[Path, Any], object],
    options: CaptureOptions,
    communicator: Communicator,
) -> CheckpointWrite:
    """On every rank: do the collective part of `dcp.save(state)`, and return the remaining part.

    Rank 0 also calls `write_other_data(directory, other_data)`.
    """
    is_coordinator = communicator.rank == 0
    planner = dcp.DefaultSavePlanner()
    planner.set_up_planner(state_dict=dict(state), is_coordinator=is_coordinator)
    local_plans = communicator.gather(planner.create_local_plan())
    plans, metadata = communicator.run_on_rank_zero(lambda: planner.create_global_plan(local_plans))
    items = planner.finish_plan(plans[communicator.rank]).items
    contents = ([planner.resolve_data(item) for item in items], other_data if is_coordinator else None)
    (data, staged_data), is_copy = options.stage(contents)

    def create_writer(path: Path) -> Any:
        # The caller syncs the files. Copying ahead would create a CUDA stream in the writing thread.
        writer = dcp.FileSystemWriter(path, sync_files=False, per_thread_copy_ahead=0)
        writer.set_up_storage_writer(is_coordinator)
        return writer

    def write(path: Path) -> Any:
        path.mkdir(exist_ok=True)
        writer = create_writer(path)
        plan = writer.prepare_global_plan(plans)[communicator.rank]
        results = writer.write_data(plan, _CapturedData(items, data)).wait()
        if is_coordinator:
            write_other_data(path, staged_data)
        locations = {result.index: result.storage_data for result in results}
        return [asdict(locations[item.index]) for item in items]

    def write_index(path: Path, locations_by_rank: Sequence[Any]) -> None:
        results = [
            WriteResult(item.index, location["length"], _StorageInfo(**location))
            for plan, locations in zip(plans, locations_by_rank, strict=True)
            for item, location in zip(plan.items, locations, strict=True)
        ]
        create_writer(path).finish(metadata, [results])

    return CheckpointWrite(write, is_copy, write_index)


def read_directory(path: Path) -> dict[str, Any]:
    """Read everything except the tensors, which `fetch_tensors` reads."""
    reader = _RestrictedReader(path)

    def mark_tensor(key_path: tuple[Any, ...], value: Any) -> Any:
        key = _format_key(key_path)
        return _StoredTensor(reader, key) if value is None and key in reader.tensors else value

    return dict(map_with_paths(mark_tensor, single_file.read_file(path / _RUN_FILE)))


def fetch_tensors(saved: Any, template: Any, *, in_place: bool = False) -> Any:
    """Return a part of what `read_directory` returned, with its tensors.

    A tensor is sharded like the one at its path in `template`, and with `in_place` is read into that one.
    """
    counterparts: dict[Any, Any] = {}
    map_with_paths(counterparts.__setitem__, template)
    tensors: dict[str, Any] = {}
    readers = set()

    def allocate_tensor(path: tuple[Any, ...], value: Any) -> Any:
        if not isinstance(value, _StoredTensor):
            return value
        readers.add(value.reader)
        stored = value.reader.tensors[value.key]
        dtype = stored.properties.dtype
        tensor = counterparts.get(path)
        if sharding.is_distributed_tensor(tensor) and not in_place:
            local = torch.empty_like(sharding.get_local_tensor(tensor), device="cpu")
            tensor = sharding.wrap_local_tensor(local, tensor).to(dtype)
        elif not (in_place and isinstance(tensor, torch.Tensor) and sharding.is_sharded(tensor)):
            tensor = torch.empty(stored.size, dtype=dtype, device="cpu")
        tensors[value.key] = tensor
        return tensor

    result = map_with_paths(allocate_tensor, saved)
    for reader in readers:
        try:
            with warnings.catch_warnings(action="ignore", category=UserWarning):  # of `no_dist`
                dcp.load(tensors, storage_reader=reader, no_dist=True)
        except dcp.CheckpointException as error:  # it is not an `Exception`
            raise next(iter(error.failures.values()))[0] from error
    return result


def load(model: Any, optimizers: Sequence[Any], saved: Mapping[str, Any]) -> None:
    """On every rank: load the weights and the optimizers, whatever number of ranks saved them."""
    if model is None:
        raise ValueError("it was saved with model=")
    for optimizer in optimizers:  # with no state and no gradients, torch creates a state of the right layout
        optimizer.state.clear()
        optimizer.zero_grad()
    weights, optimizer_state = distributed_state.get_state_dict(model, optimizers)
    loaded = fetch_tensors(
        {"model": saved["model"], "optimizer": saved["optimizer"]},
        {"model": weights, "optimizer": optimizer_state},
        in_place=True,
    )
    distributed_state.set_model_state_dict(model, loaded["model"])
    options = distributed_state.StateDictOptions(strict=False)  # a parameter with no gradient has no state
    distributed_state.set_optimizer_state_dict(model, optimizers, loaded["optimizer"], options=options)


def _format_key(path: tuple[Any, ...]) -> str:
    return ".".join(map(str, path))


def _is_index_class(module: str, name: str) -> bool:
    if module == "torch":
        return name == "Size" or isinstance(getattr(torch, name, None), torch.dtype)
    if module == "torch.distributed.checkpoint.metadata":
        return getattr(vars(dcp.metadata).get(name), "__module__", None) == module
    return (module.partition("._local")[0], name) in (
        ("torch.distributed.checkpoint.filesystem", "_StorageInfo"),
        ("torch.serialization", "_get_layout"),
        ("pathlib", "PosixPath"),
        ("pathlib", "WindowsPath"),
    )
