"""Tracks every loader that a run iterates over: the training data, other loaders and those of validation."""

from __future__ import annotations

import weakref
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

from ...backends.interfaces.data import DataBackend, LoaderReader, RandomState
from ...backends.interfaces.order_variables import OrderVariable, find_variables, iterate_reachable
from ...state.run_state import RunState
from . import interception
from .data_pass import DataPass, RootPass
from .record import PassRecord, SavedPass
from .replay import ReplayContext
from .source import DataSource, SavedSource, get_description
from .wrappers import get_batch_count, is_transparent

_MAX_SOURCE_COUNT = 64
_HEAP_TYPE_FLAG = 1 << 9


@dataclass(slots=True)
class _Loader:
    """A loader that has had a pass."""

    source: DataSource
    get_loader: Callable[[], Any]
    get_pass: Callable[[], DataPass | None] = lambda: None
    opening_epoch: int | None = None
    """The epoch whose body started the latest pass outside any step. The next epoch's starts another."""
    is_persistent: bool = False
    is_reused: bool = True
    """False once the loop has replaced the loader with a new one."""


class LoaderTracker:
    """Gives each pass a `DataPass`, and restores each loader when the resumed run first uses it.

    Args:
        backend: The framework's generators and loaders.
        state: The run's state, for its step and epoch.
        rank: This process's rank.
    """

    def __init__(self, backend: DataBackend, state: RunState, rank: int) -> None:
        self.context = ReplayContext(backend, state, rank)
        self.is_active = False
        self._backend = backend
        self._state = state
        self._stateful_loaders: list[Any] = []
        self._loaders: dict[str, _Loader] = {}
        self._roots: dict[str, DataSource] = {}
        self._saved = self.context.saved_sources
        self._deferring_step: int | None = None

    def set_stateful_loaders(self, loaders: Iterable[Any]) -> None:
        """Name the loaders whose own state is saved and loaded. Call `start` afterwards."""
        self._stateful_loaders = list(loaders)

    def start(self) -> None:
        """Begin to intercept passes, or take them over from another run's tracker."""
        stateful_types = [type(each) for each in self._stateful_loaders]
        patchable_types = [kind for kind in stateful_types if kind.__flags__ & _HEAP_TYPE_FLAG]
        interception.add_handler(self, [*self._backend.get_loader_types(), *patchable_types])
        self.is_active = True

    def stop(self) -> None:
        """Stop intercepting passes."""
        interception.remove_handler(self)
        self.is_active = False

    def defer_passes(self, step: int | None) -> None:
        """While `step` steps are done, open a pass only at its first fetch: it may belong to a replay."""
        self._deferring_step = step

    def create_root(self, data: Any) -> DataPass:
        """Return an unopened pass over any iterable, whose position the caller saves."""
        paths = sorted(find_variables(data, self._backend.create_generator_variable, self._is_tracked))
        key = f"{type(data).__name__} {zlib.crc32(repr(paths).encode()):08x}"
        source = self._roots.pop(key, None) or DataSource(key, self._saved.pop(key, None))
        self._roots[key] = source
        if len(self._roots) > _MAX_SOURCE_COUNT:
            del self._roots[next(iter(self._roots))]
        source.set_variables(self._find_variables(data, source, self._is_tracked))
        return RootPass(
            self.context,
            source,
            LoaderReader(data, partial(iter, data)),
            PassRecord(key, get_batch_count(data), is_stateful=False),
            is_transparent=is_transparent(data, self._is_tracked),
        )

    def open_root(self, root: DataPass) -> None:
        """Start a pass that `create_root` returned at its first batch."""
        self._restore_variables(self._roots[root.record.source])
        root.open()

    def resume_root(self, root: DataPass, saved: SavedPass, final_state: RandomState | None = None) -> None:
        """Replay such a pass to its saved position. See `DataPass.resume`."""
        self.defer_passes(self._state.progress.steps)
        try:
            root.resume(saved, final_state)
        finally:
            self.defer_passes(None)

    def forget_open_passes(self) -> None:
        """None of the passes so far is one that the training loop fetches from directly."""
        for entry in self._loaders.values():
            entry.get_pass = lambda: None
            entry.opening_epoch = -1

    def skip_root(self, data: Any) -> None:
        """The saved run had finished its pass over `data`, whose generators other loaders may share."""
        for _, value in iterate_reachable(data):
            if interception.is_intercepted(value):
                self._prepare_entry(value)
        for entry in self._loaders.values():
            self.context.restore_generators(entry.source)

    def restore_outdated(self, data: Any) -> None:
        """Restore `data` at once. A new iterable will replace it, and gets only what the two share."""
        sources = [self._roots[self.create_root(data).record.source]]
        loaders = [value for _, value in iterate_reachable(data) if interception.is_intercepted(value)]
        for source in [*sources, *(self._prepare_entry(loader).source for loader in loaders)]:
            self._restore_variables(source)
            for key in [key for key in self._saved if get_description(key) == get_description(source.key)]:
                del self._saved[key]

    def wraps_stateful_loader(self, data: Any) -> bool:
        """Return whether `data` is, or refers to, one of the stateful loaders."""
        return any(self._is_stateful(value) for _, value in iterate_reachable(data))

    def start_pass(self, loader: Any, create_iterator: Callable[[], Iterator[Any]]) -> Iterator[Any] | None:
        """Return the iterator for an intercepted `iter(loader)`, unless this run does not track it."""
        parent = self.context.stack.current
        is_known_type = issubclass(type(loader), tuple(self._backend.get_loader_types()))
        if not (self._is_stateful(loader) or is_known_type):
            return None
        if parent is not None and parent.record.is_stateful:
            return create_iterator()
        entry = self._prepare_entry(loader)
        source = entry.source
        create_pass = partial(self._create_pass, entry, loader, create_iterator)
        data_pass = create_pass()
        is_deferred = self._deferring_step == self._state.progress.steps
        if not (is_deferred or (source.pending and source.pending["open_pass"])):
            self._restore_loader(source, create_pass)
            data_pass = create_pass()
            data_pass.open()
        position = self._state.position
        is_in_epoch_body = position.is_epoch_open and not position.is_step_open and parent is None
        entry.opening_epoch = position.epoch if is_in_epoch_body else None
        entry.get_pass = weakref.ref(data_pass)
        return data_pass

    def state_dict(self, root_records: Iterable[PassRecord]) -> dict[str, SavedSource]:
        """Return every source's state. The caller saves `root_records`, with the passes below them."""
        covered = set()
        pending = list(root_records)
        while pending:
            record = pending.pop()
            covered.add(id(record))
            pending += [child for child, _ in record.children.values()]
        open_passes = {key: each.get_pass() for key, each in self._loaders.items()}
        for data_pass in open_passes.values():
            if data_pass is not None and data_pass.parent_record is None:
                covered.update(id(child) for child, _ in data_pass.record.children.values())
        states = self._saved | {key: source.to_dict(None, None) for key, source in self._roots.items()}
        for key, entry in self._loaders.items():
            data_pass = open_passes[key]
            if data_pass is None:
                open_pass = self._save_interrupted_pass(entry)
            else:
                open_pass = (
                    None if id(data_pass.record) in covered else self._save_open_pass(entry, data_pass)
                )
            states[key] = entry.source.to_dict(open_pass, self._save_last_pass(entry))
        return states

    def load_state_dict(self, states: Mapping[str, SavedSource]) -> None:
        """Restore each source from `states` when it is next used."""
        self._saved.clear()
        self._saved.update(states)
        self._loaders = {}
        self._roots = {}
        for loader in self._stateful_loaders:
            self._create_saved_iterator(loader)

    def _create_saved_iterator(self, loader: Any) -> None:
        """A loader's own state may omit its sampler's seed, so the sampler draws it as the saved pass did."""
        source = self._prepare_entry(loader).source
        with self.context.isolate():
            if source.pending and (saved := source.pending["last_pass"]):
                self.context.load_random_state(saved["random"])
                source.load_values(source.select_values(saved["variables"], all_generators=True))
            self._backend.create_saved_iterator(loader)
        if source.pending:
            source.load_values(source.pending["values"])

    def _is_stateful(self, value: Any) -> bool:
        return any(value is each for each in self._stateful_loaders)

    def _is_tracked(self, value: Any) -> bool:
        return type(value) is DataPass or interception.is_intercepted(value)

    def _is_other_tracked(self, loader: Any, value: Any) -> bool:
        return value is not loader and self._is_tracked(value)

    def _find_variables(
        self, data: Any, source: DataSource, is_boundary: Callable[[Any], bool]
    ) -> dict[str, OrderVariable]:
        return find_variables(data, self._backend.create_generator_variable, is_boundary, source.variables)

    def _prepare_entry(self, loader: Any) -> _Loader:
        entry = self._get_entry(loader)
        if self._is_stateful(loader):
            found = find_variables(loader, self._backend.create_generator_variable, lambda value: False)
            variables = {
                path: each for path, each in found.items() if each.is_generator or each.is_epoch_setting
            }
        else:
            variables = self._find_variables(loader, entry.source, partial(self._is_other_tracked, loader))
        entry.source.set_variables(variables)
        return entry

    def _get_entry(self, loader: Any) -> _Loader:
        """A loader's key is its description and its index among the live loaders with that description."""
        for entry in self._loaders.values():
            if entry.get_loader() is loader:
                return entry
        parts = [loader, *(getattr(loader, name, None) for name in ("dataset", "sampler", "batch_sampler"))]
        description = " ".join([*(type(each).__name__ for each in parts), str(get_batch_count(loader))])
        index = 0
        while (old := self._loaders.get(key := f"{description}#{index}")) and old.get_loader() is not None:
            index += 1
        source = old.source if old else DataSource(key, self._saved.pop(key, None))
        entry = _Loader(source, lambda: loader, is_reused=old is None)
        with suppress(TypeError):  # a class with __slots__ may not support weak references
            entry.get_loader = weakref.ref(loader, lambda _: source.release_data())
        if len(self._loaders) >= _MAX_SOURCE_COUNT:
            self._loaders = {k: v for k, v in self._loaders.items() if v.get_loader() is not None}
        self._loaders[key] = entry
        return entry

    def _create_pass(
        self, entry: _Loader, loader: Any, create_iterator: Callable[[], Iterator[Any]]
    ) -> DataPass:
        is_stateful = self._is_stateful(loader)
        reader = (LoaderReader if is_stateful else self._backend.create_reader)(loader, create_iterator)
        entry.is_persistent = reader.is_persistent
        record = PassRecord(entry.source.key, get_batch_count(loader), is_stateful)
        return DataPass(self.context, entry.source, reader, record, is_transparent=reader.is_transparent)

    def _restore_variables(self, source: DataSource) -> None:
        if (saved := source.take_pending()) is not None:
            self.context.restore_values(source, source.select_values(saved["values"], all_generators=False))

    def _restore_loader(self, source: DataSource, create_pass: Callable[[], DataPass]) -> None:
        """Put a loader that was saved between two passes in the state in which its last pass left it."""
        last_pass = source.pending["last_pass"] if source.pending else None
        self._restore_variables(source)
        if last_pass is not None:
            values = source.get_values()
            source.load_values(last_pass["variables"])
            create_pass().resume(last_pass)
            source.load_values(values)

    def _save_open_pass(self, entry: _Loader, data_pass: DataPass) -> SavedPass | None:
        """Return the pass if the training loop will fetch from it again."""
        record = data_pass.record
        step = self._state.progress.steps
        is_restarted_each_epoch = entry.opening_epoch not in (None, self._state.position.epoch)
        if record.is_exhausted or data_pass.is_foreign or is_restarted_each_epoch or not record.count:
            return None
        if data_pass.parent_record is not None:
            return record.to_dict(data_pass.position) if entry.opening_epoch is None else None
        if not (entry.source.spans_steps or (record.step == 0 and step <= 1)):
            return None  # each of its passes has served a single step, as a validation's does
        if record.step < step:
            record.max_step_fetch_count = max(record.max_step_fetch_count, record.step_fetch_count)
            return record.to_dict(data_pass.position)
        return record.to_dict(data_pass.position - record.step_fetch_count)

    def _save_interrupted_pass(self, entry: _Loader) -> SavedPass | None:
        """Return the pass that the loop has left with `break` because the run is ending."""
        record = entry.source.last_record
        state = self._state
        if record is None or record.is_exhausted or not state.is_finished or record.step < 0:
            return None
        is_in_epoch = entry.opening_epoch in (None, state.position.epoch)
        is_training_data = entry.source.spans_steps or record.step == 0
        if not (is_in_epoch and is_training_data and record.step == state.progress.steps - 1):
            return None
        record.max_step_fetch_count = max(record.max_step_fetch_count, record.step_fetch_count)
        return record.to_dict(record.count)

    def _save_last_pass(self, entry: _Loader) -> SavedPass | None:
        record = entry.source.last_record
        if record is None:
            return None
        is_unfinished = record.is_stateful and not record.is_exhausted
        if not (is_unfinished or (entry.is_persistent and entry.is_reused)):
            return None
        saved = record.to_dict(record.count)
        if not record.log.has_worker_state():
            saved.update({"count": 0, "start_index": 0})
        return saved
