"""The state that all passes of a run share while they are fetched and replayed."""

from __future__ import annotations

import threading
import time
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from ...backends.interfaces.data import DataBackend
from ...backends.interfaces.order_variables import Values
from ...state.run_state import RunState
from ...utils.errors import logger
from .source import DataSource, SavedSource

_PROGRESS_SECONDS = 10.0
_LONG_REPLAY_COUNT = 10_000


class FetchStack(threading.local):
    """`current` is the innermost pass that is being opened or fetched from in this thread."""

    current: Any = None


class ReplayContext:
    """Keeps a replay from changing the generators that training continues with."""

    def __init__(self, backend: DataBackend, state: RunState, rank: int) -> None:
        self.backend = backend
        self.state = state
        self.stack = FetchStack()
        self.thread = threading.get_ident()
        self.saved_sources: dict[str, SavedSource] = {}
        """The loaded state of each iterable that the run has not used yet."""
        self._rank = rank
        self._restored_generators: dict[int, Any] = {}
        self._background_generators: set[str] = set()
        self._cleanups: list[Callable[[], None]] | None = None
        self._has_warned = False

    def load_random_state(self, state: Mapping[str, Any]) -> None:
        """Load the global generators, except those that a loader's thread is drawing from."""
        keys = state.keys() - self._background_generators
        self.backend.load_random_state({key: state[key] for key in keys})

    def add_background_generators(self, keys: Collection[str]) -> None:
        """Leave these global generators to a loader's thread for the rest of the replay."""
        self._background_generators.update(keys)

    def restore_values(self, source: DataSource, values: Values) -> None:
        """Load saved values. A generator that several iterables share is loaded only once."""
        for path, value in values.items():
            variable = source.variables[path]
            if variable.is_generator:
                if id(variable.target) in self._restored_generators:
                    continue
                self._restored_generators[id(variable.target)] = variable.target
            variable.set(value)

    def restore_generators(self, source: DataSource) -> None:
        """Load the saved generators of a source whose pass was under way, whatever seeds they have now."""
        saved = source.pending["values"] if source.pending else {}
        paths = [path for path, each in source.variables.items() if each.is_generator and path in saved]
        self.restore_values(source, {path: saved[path] for path in paths})

    @contextmanager
    def isolate(self, final_state: Mapping[str, Any] | None = None) -> Iterator[None]:
        """Surround a replay. Afterwards the global generators are in `final_state`, or as they were."""
        if self._cleanups is not None:
            yield
            return
        state = final_state or self.backend.get_random_state()
        self._cleanups = []
        try:
            yield
        finally:
            while self._cleanups:
                self._cleanups.pop()()
            self._cleanups = None
            self.load_random_state(state)
            self._background_generators.clear()

    def preserve_generators(self, source: DataSource) -> None:
        """Inside `isolate`: return the generators of `source` to their present state at the end."""
        values = source.get_values(generators_only=True)
        if self._cleanups is not None:
            self._cleanups.append(lambda: source.load_values(values))

    def report_progress[Batch](self, batches: Iterable[Batch], count: int, is_slow: bool) -> Iterator[Batch]:
        """Yield `batches`, and log the progress of a replay that takes long or, if `is_slow`, is large."""
        deadline = time.monotonic() + (0 if is_slow and count >= _LONG_REPLAY_COUNT else _PROGRESS_SECONDS)
        for index, batch in enumerate(batches, 1):
            if time.monotonic() >= deadline and self._rank == 0:
                logger.warning(
                    "Resuming: read %d of the %d batches that precede the saved position. A loader with "
                    "state_dict(), or a DataLoader over a map-style dataset, resumes without reading them.",
                    index,
                    count,
                )
                deadline = time.monotonic() + _PROGRESS_SECONDS
            yield batch

    def warn_of_changed_order(self) -> None:
        """Log once that the replayed batches are not the saved run's."""
        if not self._has_warned:
            self._has_warned = True
            logger.warning(
                "The data order could not be restored at step %d: the replayed batches differ from the saved "
                "run's, so this epoch may repeat some samples and omit others. Seed the data's randomness, "
                "or put its generator or its shuffled list in state=, or use a loader with state_dict(). "
                "hook.state_dict() holds no random state; the files of Checkpoint do.",
                self.state.progress.steps,
            )
