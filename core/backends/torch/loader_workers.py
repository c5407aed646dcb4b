"""Records and restores the random state of a `DataLoader`'s worker processes, without changing their output.

A worker attaches its state to each batch, if that state has changed since the worker was seeded.
"""

from __future__ import annotations

import weakref
from collections import deque
from collections.abc import Callable, Iterator
from itertools import islice
from typing import Any, TypedDict

import torch
from torch.utils.data import IterableDataset, _DatasetKind
from torch.utils.data.dataloader import _MultiProcessingDataLoaderIter

from ..interfaces.data import DataBackend, LoaderLog, LoaderReader, SkipPoint
from ..interfaces.order_variables import Values, find_variables
from .generators import TorchGenerator, create_variable

_MAX_ROUNDS = 16
_ENVELOPE_KEY = "epochend worker"

type WorkerState = dict[str, Values] | None
"""A worker's global generators and its dataset's variables; `None` if they are as first seeded."""


class _StartState(TypedDict):
    base_seed: int | None
    is_reused: bool
    """Whether the workers had served an earlier pass."""
    states: list[WorkerState]


class WorkerLog(LoaderLog):
    """The workers' states at the start of a pass, and after the last rounds of one batch from each worker."""

    def __init__(self, start: _StartState, skip_point: SkipPoint | None, *, can_skip: bool) -> None:
        super().__init__(can_skip=can_skip)
        self._start = start
        self._states = list(skip_point["workers"] if skip_point else start["states"])
        self._index = skip_point["index"] if skip_point else 0
        self._rounds = deque([SkipPoint(index=self._index, workers=list(self._states))], _MAX_ROUNDS)

    def get_start_state(self) -> Any:
        return {**self._start, "states": list(self._start["states"])}

    def get_skip_point(self, max_index: int) -> SkipPoint | None:
        points = (point for point in reversed(self._rounds) if point["index"] <= max_index)
        return next(points, None) if self._can_skip else None

    def has_worker_state(self) -> bool:
        return any(self._states)

    def set_start_state(self, worker: int, state: WorkerState) -> None:
        """Record a worker's state at the start of the pass."""
        self._start["states"][worker] = state

    def add_batch(self, worker: int, state: WorkerState) -> None:
        """Record that the next batch came from `worker`, and left it in `state`."""
        self._states[worker] = state
        self._index += 1
        if self._index % len(self._states) == 0:
            self._rounds.append(SkipPoint(index=self._index, workers=list(self._states)))


class WorkerReader(LoaderReader):
    """A `DataLoader` with workers. Batches go to them in turn, so it skips whole rounds."""

    def __init__(self, data: Any, create_iterator: Callable[[], Iterator[Any]]) -> None:
        super().__init__(data, create_iterator)
        self.is_persistent = data.persistent_workers
        self._can_skip = data.in_order and not isinstance(data.dataset, IterableDataset)

    def open(self) -> Iterator[Any]:
        loader = self._data
        is_reused = self.is_persistent and loader._iterator is not None
        if is_reused and not isinstance(loader._iterator, _ReportingIterator):
            return self._create_iterator()  # its workers were started before the run
        iterator: Any = self._create_iterator() if is_reused else self._start_workers()
        start = _StartState(base_seed=iterator._base_seed, is_reused=is_reused, states=list(iterator.states))
        return self._attach_log(iterator, WorkerLog(start, None, can_skip=self._can_skip))

    def reopen(self, workers: Any, skip_point: SkipPoint | None, rewind: Callable[[], None]) -> Iterator[Any]:
        loader = self._data
        if loader._iterator is not None:
            loader._iterator._shutdown_workers()
            loader._iterator = None
        rewind()
        if workers is None or len(workers["states"]) != loader.num_workers:
            iterator = self.open()
            self._can_skip = False
            return iterator
        start = _StartState(
            base_seed=workers["base_seed"],
            is_reused=workers["is_reused"] and self.is_persistent,
            states=list(workers["states"]),
        )
        iterator = self._start_workers(start, skip_point, rewind)
        return self._attach_log(iterator, WorkerLog(start, skip_point, can_skip=self._can_skip))

    def can_skip(self) -> bool:
        return bool(self._can_skip)

    def _start_workers(self, *arguments: Any) -> Any:
        iterator = _ReportingIterator(self._data, *arguments)
        if self.is_persistent:
            self._data._iterator = iterator
        return iterator

    def _attach_log(self, iterator: Any, log: WorkerLog) -> Iterator[Any]:
        self.log = log
        iterator.set_log(log)
        return iterator  # type: ignore[no-any-return]


class _ReportingIterator(_MultiProcessingDataLoaderIter):  # type: ignore[misc]
    """Removes the workers' reports from their batches. It also serves passes after the run has ended."""

    def __init__(
        self,
        loader: Any,
        start: _StartState | None = None,
        skip_point: SkipPoint | None = None,
        rewind: Callable[[], None] = lambda: None,
    ) -> None:
        states = skip_point["workers"] if skip_point else start["states"] if start else None
        self.states: list[WorkerState] = list(states or [None] * loader.num_workers)
        """Each worker's latest report, including those of batches that a pass prefetched and never used."""
        self._get_log: Callable[[], WorkerLog | None] = lambda: None
        self._seed = start["base_seed"] if start else None
        self._skip_count = skip_point["index"] if skip_point else 0
        self._is_paused = bool(start and start["is_reused"])
        user_function = loader.worker_init_fn
        loader.worker_init_fn = _WorkerSetup(user_function, self.states, int(self._is_paused))
        try:
            super().__init__(loader)
        finally:
            loader.worker_init_fn = user_function
        if self._is_paused:  # the saved pass began with a reset, which draws no base seed
            self._is_paused = False
            rewind()
            self._reset(loader)

    @property
    def _base_seed(self) -> int | None:
        return self._seed

    @_base_seed.setter
    def _base_seed(self, seed: int) -> None:
        self._seed = seed if self._seed is None else self._seed

    def set_log(self, log: WorkerLog) -> None:
        """Add this pass's reports to `log`."""
        self._get_log = weakref.ref(log)

    def _reset(self, loader: Any, first_iter: bool = False) -> None:
        self._get_log = lambda: None
        super()._reset(loader, first_iter)

    def _next_index(self) -> Any:
        if self._is_paused:
            raise StopIteration
        if self._skip_count:
            deque(islice(self._sampler_iter, self._skip_count), maxlen=0)
            self._skip_count = 0
        return super()._next_index()

    def _get_data(self) -> Any:
        index, data = super()._get_data()
        if _is_envelope(data):
            worker, state, *start = data[_ENVELOPE_KEY].fields
            self.states[worker] = state
            if start and (log := self._get_log()):
                log.set_start_state(worker, *start)
        return index, data

    def _next_data(self) -> Any:
        data = super()._next_data()
        if log := self._get_log():
            log.add_batch(*data[_ENVELOPE_KEY].fields[:2])
        return data["batch"]


def _is_envelope(data: Any) -> bool:
    return type(data) is dict and _ENVELOPE_KEY in data


class _Report:
    """The worker's index and state. It is not a container, so that `pin_memory` does not traverse it."""

    def __init__(self, *fields: Any) -> None:
        self.fields = fields


class _WorkerSetup:
    """The `worker_init_fn`. It loads a worker's entry of `states` at the start of pass `load_index`."""

    def __init__(self, user_function: Any, states: list[WorkerState], load_index: int) -> None:
        self._user_function = user_function
        self._states = states
        self._load_index = load_index
        self._pass_count = 0
        self._fetcher: Any = None
        self._unreported: list[WorkerState] = []
        """The state at the start of the pass, until the first batch has carried it."""

    def __call__(self, worker: int) -> None:
        if self._user_function is not None:
            self._user_function(worker)
        self._worker = worker
        self._create_fetcher = _DatasetKind.create_fetcher
        _DatasetKind.create_fetcher = self._start_pass  # the change is local to the worker's process

    def fetch(self, index: Any) -> dict[str, Any]:
        """Return a batch with the report of the state after it."""
        batch = self._fetcher.fetch(index)
        report = _Report(self._worker, self._get_state(), *self._unreported)
        self._unreported = []
        return {"batch": batch, _ENVELOPE_KEY: report}

    def _start_pass(self, kind: Any, dataset: Any, auto_collation: bool, collate: Any, *rest: Any) -> Any:
        if not self._pass_count:
            self._variables = find_variables((dataset, collate), create_variable, lambda value: False)
            self._variables["torch"] = TorchGenerator(torch.default_generator)
            self._seeded_state = self._read_state()
        is_loading = self._pass_count == self._load_index
        if is_loading and (state := self._states[self._worker]):
            DataBackend().load_random_state(state["random"])
            for path in state["variables"].keys() & self._variables.keys():
                self._variables[path].set(state["variables"][path])
        self._pass_count += 1
        self._unreported = [] if is_loading else [self._get_state()]
        self._fetcher = self._create_fetcher(kind, dataset, auto_collation, collate, *rest)
        return self

    def _read_state(self) -> dict[str, Values]:
        variables = {path: variable.get() for path, variable in self._variables.items()}
        return {"random": DataBackend().get_random_state(), "variables": variables}

    def _get_state(self) -> WorkerState:
        changes = {
            part: {key: value for key, value in values.items() if value != self._seeded_state[part].get(key)}
            for part, values in self._read_state().items()
        }
        return changes if any(changes.values()) else None
