"""The interface to what decides the order of the data: random-number generators and loaders."""

from __future__ import annotations

import random
import sys
from collections.abc import Callable, Collection, Iterator, Mapping
from itertools import islice
from typing import Any, TypedDict

from .order_variables import NumpyRandomState, OrderVariable, PythonGenerator, create_generator_variable

type RandomState = dict[str, Any]
"""The states of the global generators as plain data, by library or device type."""


class SkipPoint(TypedDict):
    """A batch index at which a pass can be reopened without loading the batches before it."""

    index: int
    workers: Any
    """The state of the worker processes before that batch."""


class LoaderLog:
    """What a reader has recorded of one pass. It refers to neither the loader nor its iterator."""

    def __init__(self, *, can_skip: bool = False) -> None:
        self._can_skip = can_skip

    def get_start_state(self) -> Any:
        """Return the state of the worker processes at the start of the pass, as plain data."""
        return None

    def get_skip_point(self, max_index: int) -> SkipPoint | None:
        """Return the last skip point up to `max_index`, if there is one."""
        return SkipPoint(index=max_index, workers=None) if self._can_skip else None

    def has_worker_state(self) -> bool:
        """Return whether the state of the worker processes may have changed since they started."""
        return True


class LoaderReader:
    """Opens one pass over an iterable. `create_iterator` is the iterable's own `__iter__`."""

    is_persistent = False
    """Whether worker processes outlive the pass, so that the next pass depends on it."""
    is_transparent = False
    """Whether the iterable yields another loader's batches without reading them."""

    def __init__(self, data: Any, create_iterator: Callable[[], Iterator[Any]]) -> None:
        self._data = data
        self._create_iterator = create_iterator
        self.log = LoaderLog(can_skip=type(data) in (list, tuple, range))

    def open(self) -> Iterator[Any]:
        """Start a new pass."""
        return self._create_iterator()

    def reopen(self, workers: Any, skip_point: SkipPoint | None, rewind: Callable[[], None]) -> Iterator[Any]:
        """Start a saved pass again.

        Args:
            workers: From the saved log's `get_start_state`.
            skip_point: From its `get_skip_point`; or `None`, to start at the first batch.
            rewind: Loads the generators and variables with which the saved pass started.
        """
        rewind()
        iterator = self._create_iterator()
        return iterator if skip_point is None else islice(iterator, skip_point["index"], None)

    def can_skip(self) -> bool:
        """After `reopen` and some batches: return whether a skip point gives the same batches as reading."""
        return self.log.get_skip_point(0) is not None

    def get_background_generators(self) -> Collection[str]:
        """After `reopen` and a batch: return the keys of the `RandomState` that a thread is drawing from."""
        return ()


class DataBackend:
    """Python's and NumPy's generators. A framework adds its own, and its loaders."""

    def get_random_state(self) -> RandomState:
        """Return the state of the global generators."""
        state = {"python": PythonGenerator(random).get()}
        if numpy := sys.modules.get("numpy.random"):
            state["numpy"] = NumpyRandomState(numpy).get()
        return state

    def load_random_state(self, state: Mapping[str, Any]) -> None:
        """Load what `get_random_state` returned, or any of its keys."""
        if "python" in state:
            PythonGenerator(random).set(state["python"])
        if "numpy" in state:
            import numpy

            NumpyRandomState(numpy.random).set(state["numpy"])

    def create_generator_variable(self, value: Any) -> OrderVariable | None:
        """Return the variable for `value` if it is a random-number generator."""
        return create_generator_variable(value)

    def get_loader_types(self) -> list[type]:
        """Return the classes whose passes are tracked wherever the training loop starts them."""
        return []

    def create_reader(self, loader: Any, create_iterator: Callable[[], Iterator[Any]]) -> LoaderReader:
        """Return the reader for one pass over an instance of one of `get_loader_types`."""
        return LoaderReader(loader, create_iterator)

    def create_saved_iterator(self, loader: Any) -> None:
        """Make a stateful loader whose state was just loaded draw now whatever its next pass would draw."""

    def has_unread_iterator(self) -> bool:
        """Return whether some loader's iterator exists that has yielded nothing. It may be slow."""
        return False

    def sample_tensor(self, value: Any, count: int) -> Any:
        """Return a tensor's shape and about `count` elements, without waiting for a device; else `None`."""
        return None

    def load_loader_order(self, data: Any, order: Any) -> None:
        """Load the `order` of a checkpoint that has no record of passes, as those of version 0.1.0."""
