"""torch's generators and loaders."""

from __future__ import annotations

import gc
import sys
from collections.abc import Callable, Iterator, Mapping
from itertools import chain, islice
from typing import Any

import torch
from torch.utils.data import DataLoader, IterableDataset
from torch.utils.data.dataloader import _MultiProcessingDataLoaderIter, _SingleProcessDataLoaderIter

from ..interfaces.data import DataBackend, LoaderLog, LoaderReader, RandomState, SkipPoint
from ..interfaces.optimizer import OptimizerBackend
from ..interfaces.order_variables import OrderVariable
from .generators import create_variable, decode_state, encode_state
from .loader_workers import WorkerReader

_OTHER_LOADERS = (
    ("accelerate.data_loader", "DataLoaderShard"),
    ("accelerate.data_loader", "DataLoaderDispatcher"),
    ("torchdata.stateful_dataloader", "StatefulDataLoader"),
)


class TorchDataBackend(DataBackend):
    """Also covers the generator of the device that holds the optimizer's parameters."""

    def __init__(self, optimizer_backend: OptimizerBackend) -> None:
        self._optimizer_backend = optimizer_backend
        self._parameters: list[Any] = []

    def get_random_state(self) -> RandomState:
        state = {**super().get_random_state(), "torch": encode_state(torch.get_rng_state())}
        if (device := self._get_accelerator()) is not None:
            state[device.type] = encode_state(torch.get_device_module(device).get_rng_state(device))
        return state

    def load_random_state(self, state: Mapping[str, Any]) -> None:
        super().load_random_state(state)
        if "torch" in state:
            torch.set_rng_state(decode_state(state["torch"]))
        if (device := self._get_accelerator()) is not None and device.type in state:
            torch.get_device_module(device).set_rng_state(decode_state(state[device.type]), device)

    def create_generator_variable(self, value: Any) -> OrderVariable | None:
        return create_variable(value)

    def get_loader_types(self) -> list[type]:
        imported = (getattr(sys.modules.get(module), name, None) for module, name in _OTHER_LOADERS)
        return [DataLoader, *filter(None, imported)]

    def create_reader(self, loader: Any, create_iterator: Callable[[], Iterator[Any]]) -> LoaderReader:
        if not issubclass(type(loader), DataLoader):
            is_shard = type(loader).__name__ == "DataLoaderShard"
            return (_ShardReader if is_shard else LoaderReader)(loader, create_iterator)
        if type(loader)._get_iterator is not DataLoader._get_iterator:
            return LoaderReader(loader, create_iterator)
        return (WorkerReader if loader.num_workers else _InProcessReader)(loader, create_iterator)

    def create_saved_iterator(self, loader: Any) -> None:
        loader = getattr(loader, "base_dataloader", loader)
        loader.state_dict()  # torchdata's loader creates its iterator here
        iterator: Any = getattr(loader, "_iterator", None)
        if type(indices := getattr(iterator, "_sampler_iter", None)) is islice:  # it would shuffle lazily
            iterator._sampler_iter = chain(list(islice(indices, 1)), indices)

    def has_unread_iterator(self) -> bool:
        kinds = (_SingleProcessDataLoaderIter, _MultiProcessingDataLoaderIter)
        iterators = [each for each in gc.get_referrers(*kinds) if type(each) in kinds]
        return any(getattr(each, "_num_yielded", None) == 0 for each in iterators)

    def sample_tensor(self, value: Any, count: int) -> Any:
        if type(value) is not torch.Tensor or value.layout != torch.strided or value.is_nested:
            return None
        if not value.is_cpu or value.is_quantized:
            return tuple(value.shape)
        return tuple(value.shape), value.detach().reshape(-1)[:: value.numel() // count + 1].tolist()

    def load_loader_order(self, data: Any, order: Any) -> None:
        batch_sampler = getattr(data, "batch_sampler", None)
        owners = (data, getattr(data, "sampler", None), getattr(batch_sampler, "sampler", None))
        candidates = [getattr(owner, "generator", None) for owner in owners]
        generators = [each for each in candidates if isinstance(each, torch.Generator)]
        for generator, state in zip(generators, order, strict=False):
            generator.set_state(state)

    def _get_accelerator(self) -> Any:
        self._parameters = self._parameters or self._optimizer_backend.get_parameters()[:1]
        devices = (parameter.device for parameter in self._parameters)
        return next((device for device in devices if device.type in ("cuda", "xpu", "mps")), None)


class _ShardReader(LoaderReader):
    """accelerate's loader only moves the batches of a `DataLoader` to the device."""

    is_transparent = True


class _InProcessReader(LoaderReader):
    """A `DataLoader` without workers. It skips a map-style dataset's batches by advancing the sampler."""

    def __init__(self, data: Any, create_iterator: Callable[[], Iterator[Any]]) -> None:
        super().__init__(data, create_iterator)
        self.log = LoaderLog(can_skip=not isinstance(data.dataset, IterableDataset))

    def reopen(self, workers: Any, skip_point: SkipPoint | None, rewind: Callable[[], None]) -> Iterator[Any]:
        rewind()
        iterator: Any = self._create_iterator()
        if skip_point is not None:
            iterator._sampler_iter = islice(iterator._sampler_iter, skip_point["index"], None)
        return iterator  # type: ignore[no-any-return]
