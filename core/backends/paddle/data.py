"""paddle's generators and loaders."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Collection, Iterator, Mapping
from itertools import islice
from typing import Any

import numpy as np
import paddle

from ..interfaces.data import DataBackend, LoaderLog, LoaderReader, RandomState, SkipPoint
from ..interfaces.order_variables import decode_array, encode_bytes


class PaddleDataBackend(DataBackend):
    """Covers the generators of all of paddle's devices."""

    def get_random_state(self) -> RandomState:
        generators = [
            [encode_bytes(bytes(part)) if isinstance(part, list) else part for part in each.__getstate__()]
            for each in paddle.get_rng_state()
        ]
        return {**super().get_random_state(), "paddle": generators}

    def load_random_state(self, state: Mapping[str, Any]) -> None:
        super().load_random_state(state)
        if "paddle" not in state:
            return
        generators = paddle.get_rng_state()
        for index, (live, saved) in enumerate(zip(generators, state["paddle"], strict=False)):
            kind: Any = type(live)
            generators[index] = kind.__new__(kind)
            generators[index].__setstate__(tuple(map(_decode_part, saved)))
        paddle.set_rng_state(generators)

    def get_loader_types(self) -> list[type]:
        return [paddle.io.DataLoader]

    def create_reader(self, loader: Any, create_iterator: Callable[[], Iterator[Any]]) -> LoaderReader:
        if loader.num_workers:
            return _WorkerReader(loader, create_iterator)
        return _ThreadReader(loader, create_iterator, self.get_random_state)

    def sample_tensor(self, value: Any, count: int) -> Any:
        if not isinstance(value, paddle.Tensor):
            return None
        if not value.place.is_cpu_place():
            return tuple(value.shape)
        elements = value.numpy().reshape(-1)
        return tuple(value.shape), elements[:: elements.size // count + 1].tolist()

    def load_loader_order(self, data: Any, order: Any) -> None:
        if order is not None and hasattr(getattr(data, "batch_sampler", None), "epoch"):
            data.batch_sampler.epoch = order


def _decode_part(part: Any) -> Any:
    """Version 0.1.0 saved the engine's bytes as an array."""
    if isinstance(part, str):
        return decode_array("B", part).tolist()
    return part.tolist() if isinstance(part, np.ndarray) else part


class _WorkerReader(LoaderReader):
    """A loader with worker processes, whose random state is restored by loading the batches again."""

    def __init__(self, data: Any, create_iterator: Callable[[], Iterator[Any]]) -> None:
        super().__init__(data, create_iterator)
        self.is_persistent = data._persistent_workers
        self.log = _ReuseLog(self.is_persistent and data._iterator is not None)

    def reopen(self, workers: Any, skip_point: SkipPoint | None, rewind: Callable[[], None]) -> Iterator[Any]:
        self.log = _ReuseLog(bool(workers))
        if workers and self.is_persistent and self._data._iterator is None:
            deque(self._create_iterator(), maxlen=0)  # only a first pass draws the workers' seed
        return super().reopen(workers, skip_point, rewind)


class _ReuseLog(LoaderLog):
    def __init__(self, is_reused: bool) -> None:
        super().__init__()
        self._is_reused = is_reused

    def get_start_state(self) -> Any:
        return self._is_reused


class _ThreadReader(LoaderReader):
    """A loader without workers prefetches in a thread, which draws from the global generators."""

    def __init__(
        self, data: Any, create_iterator: Callable[[], Iterator[Any]], get_state: Callable[[], RandomState]
    ) -> None:
        super().__init__(data, create_iterator)
        self._get_state = get_state
        self._iterator: Any = None
        self._state_after_shuffle: RandomState = {}
        self._background_generators: list[str] | None = None
        is_indexed = data.auto_collate_batch and not isinstance(data.dataset, paddle.io.IterableDataset)
        self.log = LoaderLog(can_skip=is_indexed)

    def reopen(self, workers: Any, skip_point: SkipPoint | None, rewind: Callable[[], None]) -> Iterator[Any]:
        loader = self._data
        if self._iterator is not None:
            self._iterator._try_shutdown_all()
        rewind()
        self._state_after_shuffle = self._get_state()
        sampler = loader.batch_sampler
        if sampler is not None:
            loader.batch_sampler = _SamplerView(sampler, skip_point["index"] if skip_point else 0, self._note)
        try:
            self._iterator = self._create_iterator()
        finally:
            loader.batch_sampler = sampler
        return self._iterator  # type: ignore[no-any-return]

    def can_skip(self) -> bool:
        return super().can_skip() and not self.get_background_generators()

    def get_background_generators(self) -> Collection[str]:
        if self._background_generators is None:
            state = self._get_state()
            before = self._state_after_shuffle
            self._background_generators = [key for key in before if before[key] != state[key]]
        return self._background_generators

    def _note(self) -> None:
        self._state_after_shuffle = self._get_state()


class _SamplerView:
    """A batch sampler without its first `skip_count` batches. It calls `on_shuffled` before it yields any."""

    def __init__(self, sampler: Any, skip_count: int, on_shuffled: Callable[[], None]) -> None:
        self._sampler = sampler
        self._skip_count = skip_count
        self._on_shuffled: Callable[[], None] | None = on_shuffled

    def __len__(self) -> int:
        return len(self._sampler)

    def __iter__(self) -> Iterator[Any]:
        for indices in islice(self._sampler, self._skip_count, None):
            if self._on_shuffled is not None:
                self._on_shuffled()
                self._on_shuffled = None  # a reference cycle would delay the end of the loader's thread
            yield indices
