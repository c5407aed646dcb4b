"""An iterator that records its pass, or replays a recorded one up to its saved position."""

from __future__ import annotations

import threading
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from itertools import chain, islice, repeat
from typing import Any

from ...backends.interfaces.data import LoaderReader, RandomState, SkipPoint
from .fingerprint import compute_fingerprint
from .record import Mark, PassRecord, SavedPass, has_skip_point, has_stateful_loader
from .replay import ReplayContext
from .source import DataSource, get_description
from .wrappers import is_cached_by_cycle

_PROBE_COUNT = 4
"""The number of first batches that get a fingerprint, and that a replay always loads."""
_MIN_SKIP_COUNT = 32
"""Skipping by index reopens the loader, which costs more than loading fewer batches than this."""


class DataPass(Iterator[Any]):
    """One pass over a loader or any other iterable.

    A pass that is fetched from during another's fetch is that one's child. Replaying the parent replays its
    children, so every wrapper between them regains its state.

    Args:
        context: What the run's passes share.
        source: The iterable's variables.
        reader: Opens the iterable.
        record: An empty record.
        is_transparent: Whether the iterable yields its children's batches without reading them.
    """

    def __init__(
        self,
        context: ReplayContext,
        source: DataSource,
        reader: LoaderReader,
        record: PassRecord,
        *,
        is_transparent: bool,
    ) -> None:
        self.record = record
        self.parent_record: PassRecord | None = None
        self.is_foreign = False
        """Whether another thread fetches from it, so that its count is not the training loop's position."""
        self._context = context
        self._stack = context.stack
        self._source = source
        self._reader = reader
        self._is_transparent = is_transparent
        self._iterator: Any = None
        self._fetch: Callable[[DataPass], Any] = DataPass._fetch_first
        self._buffer: deque[Any] = deque()
        self._replay: Iterator[Any] = iter(())
        self._replay_count = 0
        self._saved_children: Mapping[str, SavedPass] = {}
        self._accepts_placeholders = False
        self._replays_children = True
        self._state_after_open: RandomState = {}
        self._draws = False
        """Whether a fetch draws random numbers in this process."""
        self._resumed_pass: SavedPass | None = None

    def __len__(self) -> int:
        if self.record.size is None:
            raise TypeError("The iterable has no length.")
        return self.record.size

    def __bool__(self) -> bool:
        return True

    def __getattr__(self, name: str) -> Any:
        return getattr(vars(self).get("_iterator"), name)

    def __next__(self) -> Any:
        stack = self._stack
        parent = stack.current
        if parent is None:
            self._count_direct_fetch()
        elif parent.record is not self.parent_record:
            self._attach_to(parent)
        stack.current = self
        try:
            return self._fetch(self)
        except StopIteration:
            self._end()
            raise
        finally:
            stack.current = parent

    @property
    def position(self) -> int:
        """The number of batches that the consumer has received."""
        return self.record.count - len(self._buffer)

    def open(self) -> None:
        """Start a new pass."""
        record = self.record
        record.random = self._context.backend.get_random_state()
        record.variables = self._source.get_values()
        self._source.start_pass(record)
        self._iterator = self._call_as_current(self._reader.open)
        record.log = self._reader.log
        self._fetch = DataPass._fetch_with_probe
        self._state_after_open = self._context.backend.get_random_state()

    def resume(self, saved: SavedPass, final_state: RandomState | None = None) -> None:
        """Replay `saved` at once, so that the next batch is the one at its `start_index`.

        Afterwards the global generators are in `final_state`, or as they were.
        """
        context = self._context
        is_stateful = has_stateful_loader(saved)
        is_cached = not (is_stateful or isinstance(self, RootPass)) and is_cached_by_cycle(self)
        with context.isolate(final_state):
            self._start_replay(saved, 0, accepts_placeholders=not is_cached)
            is_slow = not (is_stateful or (has_skip_point(saved) and self._may_skip()))
            batches = context.report_progress(self._replay, saved["count"], is_slow)
            start_index = saved["count"] if is_stateful else saved["start_index"]
            self._call_as_current(lambda: self._hide(batches, start_index, is_cached=is_cached))
            self._buffer = self._call_as_current(lambda: deque(batches))
        self._count_replayed(saved["count"])
        self._fetch = DataPass._fetch_replayed

    # Fetching. `_fetch` is one of these functions; as a bound method it would form a reference cycle.

    def _fetch_first(self) -> Any:
        self.open()
        return self._fetch(self)

    def _fetch_directly(self) -> Any:
        batch = next(self._iterator)
        self.record.count += 1
        return batch

    def _fetch_with_mark(self) -> Any:
        mark = self._create_mark()
        batch = self._fetch_directly()
        self.record.latest_marks.append(mark)
        return batch

    def _fetch_with_probe(self) -> Any:
        """Take fingerprints of the first batches, and find out whether a fetch draws random numbers."""
        record = self.record
        before = self._create_mark()
        batch = self._fetch_directly()
        if before["index"] == 0:
            changes = {k: v for k, v in before["random"].items() if v != self._state_after_open.get(k)}
            record.first_mark = Mark(index=0, random=changes, variables={})
        elif {**self._create_mark(), "index": before["index"]} != before:
            self._draws = True
            record.latest_marks.append(before)
        if not self._draws and len(record.fingerprints) == before["index"]:
            record.fingerprints.append(compute_fingerprint(batch, self._context.backend))
        self._select_fetch()
        return batch

    def _fetch_replayed(self) -> Any:
        if self._buffer:
            return self._buffer.popleft()
        for batch in self._replay:
            self._count_replayed(1)
            return batch
        self._select_fetch()
        return self._fetch(self)

    def _fetch_or_restart(self) -> Any:
        """The loop may have called `iter` for a new pass, and may not expect `StopIteration`."""
        try:
            return self._fetch_replayed()
        except StopIteration:
            self._end()
            self._saved_children = {}
            step = self.record.step
            self.record = PassRecord(self.record.source, self.record.size, self.record.is_stateful)
            self.record.step = step
            self.record.step_fetch_count = 1
            self._resumed_pass = None
            return self._fetch_first()

    def _count_replayed(self, count: int) -> None:
        self._replay_count -= count
        if self._replay_count <= 0:
            self._replay = iter(())  # the generator refers to this pass, and would keep its workers alive

    def _select_fetch(self) -> None:
        if self._draws:
            self._fetch = DataPass._fetch_with_mark
        elif self.record.count < _PROBE_COUNT:
            self._fetch = DataPass._fetch_with_probe
        else:
            self._fetch = DataPass._fetch_directly

    def _create_mark(self) -> Mark:
        return Mark(
            index=self.record.count,
            random=self._context.backend.get_random_state(),
            variables=self._source.get_values(generators_only=True),
        )

    def _call_as_current[Result](self, action: Callable[[], Result]) -> Result:
        parent = self._stack.current
        self._stack.current = self
        try:
            return action()
        finally:
            self._stack.current = parent

    def _end(self) -> None:
        if not self.record.is_exhausted:
            self.record.is_exhausted = True
            self._source.end_pass()

    # Consumers

    def _attach_to(self, parent: DataPass) -> None:
        """Become a child of `parent`, and take this pass's part in its replay."""
        self.parent_record = parent.record
        saved = parent._saved_children.get(str(parent.record.child_count))
        if saved is None or get_description(saved["source"]) != get_description(self.record.source):
            self._resume_open_pass()
            parent.record.add_child(self.record, self.position)
            return
        if (saved_source := self._context.saved_sources.pop(saved["source"], None)) is not None:
            self._source.replace_pending(saved_source)
        if parent._replays_children:
            is_cached = saved["start_index"] > 0 and is_cached_by_cycle(self)
            self._start_replay(saved, 0 if is_cached else saved["start_index"], parent._accepts_placeholders)
            if hidden_count := saved["start_index"]:  # these were fetched before the parent's pass
                state = self._context.backend.get_random_state()
                self._call_as_current(lambda: self._hide(self._replay, hidden_count, is_cached=is_cached))
                self._count_replayed(hidden_count)
                self._context.load_random_state(state)
            self._fetch = DataPass._fetch_replayed
        else:
            self.resume({**saved, "start_index": saved["count"]})
        parent.record.add_child(self.record, saved["start_index"])

    def _count_direct_fetch(self) -> None:
        """Count the fetches of each step, since those of an unfinished step are repeated after a resume."""
        if self.record.step == (step := self._context.state.progress.steps):
            self.record.step_fetch_count += 1
            saved = self._resumed_pass
            if saved is not None and self.record.step_fetch_count > max(1, saved["max_step_fetch_count"]):
                self._undo_resume(saved)
            return
        self._resumed_pass = None
        if self.record.step < 0:
            self.is_foreign = threading.get_ident() != self._context.thread
            if not self.is_foreign:
                self._resumed_pass = self._resume_open_pass()
        else:
            self._source.note_second_step()
        record = self.record
        record.max_step_fetch_count = max(record.max_step_fetch_count, record.step_fetch_count)
        record.step = step
        record.step_fetch_count = 1

    def _resume_open_pass(self) -> SavedPass | None:
        pending = self._source.pending
        if self._iterator is not None or pending is None or (saved := pending["open_pass"]) is None:
            return None
        self.resume(saved)
        self._source.note_second_step()
        is_at_end = saved["start_index"] == saved["size"] and not self._source.was_exhausted
        if is_at_end and self._context.state.position.is_step_open:
            self._fetch = DataPass._fetch_or_restart
        return saved

    def _undo_resume(self, saved: SavedPass) -> None:
        """The loop discards batches to find its position by itself, so it must start from the first."""
        self._resumed_pass = None
        if not has_stateful_loader(saved):
            count = self.record.step_fetch_count - 1
            self.resume({**saved, "count": count, "start_index": count, "skip_point": None, "children": {}})

    # Replaying

    def _hide(self, batches: Iterator[Any], count: int, *, is_cached: bool) -> None:
        """Drop `count` batches. `itertools.cycle` repeats only what it has seen, so it gets them last."""
        hidden = deque(islice(batches, count), maxlen=None if is_cached else 0)
        if hidden:
            self._iterator = chain(self._iterator, hidden)

    def _may_skip(self) -> bool:
        return self._is_transparent or self._reader.can_skip()

    def _start_replay(self, saved: SavedPass, start_index: int, accepts_placeholders: bool) -> None:
        context = self._context
        source = self._source
        record = self.record
        record.count = 0
        record.random = saved["random"]
        record.variables = source.select_values(saved["variables"], all_generators=True)
        record.fingerprints = list(saved["fingerprints"])
        record.max_step_fetch_count = saved["max_step_fetch_count"]
        record.children = {}
        record.child_count = 0
        source.start_pass(record)
        context.restore_generators(source)
        source.take_pending()
        if saved["random"]:
            context.preserve_generators(source)
        self._state_after_open = {}
        self._saved_children = saved["children"]
        self._replay_count = saved["count"]
        self._accepts_placeholders = accepts_placeholders and self._is_transparent
        self._replays_children = self._accepts_placeholders or not has_stateful_loader(saved)
        if saved["is_stateful"] or not self._replays_children:
            self._replay = self._skip_without_reading(saved)
        else:
            max_skip = saved["first_needed_index"] if accepts_placeholders else start_index
            self._replay = self._read_again(saved, max_skip)

    def _skip_without_reading(self, saved: SavedPass) -> Iterator[None]:
        self._iterator = self._reader.open()
        self.record.count = saved["count"]
        yield from repeat(None, saved["count"])

    def _read_again(self, saved: SavedPass, max_skip: int) -> Iterator[Any]:
        """Yield the saved pass's batches, with `None` for each one that is skipped by index."""
        context = self._context
        record = self.record
        marks = {mark["index"]: mark for mark in saved["marks"]}
        record.first_mark = marks.get(0)
        record.latest_marks.extend(mark for index, mark in marks.items() if index)
        self._draws = bool(record.latest_marks)
        is_comparable = saved["size"] == record.size and not has_stateful_loader(saved)
        skip_point = saved["skip_point"]
        if skip_point is not None and not _MIN_SKIP_COUNT <= skip_point["index"] <= max_skip:
            skip_point = None
        self._reopen(saved, None)
        while (index := record.count) < saved["count"]:
            if index == _PROBE_COUNT and skip_point and is_comparable and self._reader.can_skip():
                yield from repeat(None, skip_point["index"] - index)
                self._reopen(saved, skip_point)
                record.count = skip_point["index"]
                index = 0
            if index in marks:
                context.load_random_state(marks[index]["random"])
                self._source.load_values(marks[index]["variables"])
            try:
                batch = self._fetch_directly()
            except StopIteration:
                if is_comparable and saved["fingerprints"]:
                    context.warn_of_changed_order()
                return
            context.add_background_generators(self._reader.get_background_generators())
            expected = saved["fingerprints"][record.count - 1 : record.count]
            if is_comparable and expected and expected != [compute_fingerprint(batch, context.backend)]:
                context.warn_of_changed_order()
            yield batch

    def _reopen(self, saved: SavedPass, skip_point: SkipPoint | None) -> None:
        def rewind() -> None:
            self._context.load_random_state(saved["random"])
            self._source.load_values(self.record.variables)

        self._iterator = None
        self._iterator = self._reader.reopen(saved["workers"], skip_point, rewind)
        self.record.log = self._reader.log


class RootPass(DataPass):
    """A pass whose consumer saves its position, so that a fetch needs no accounting."""

    def __next__(self) -> Any:
        stack = self._stack
        parent = stack.current
        stack.current = self
        try:
            if self._fetch is not _fetch_directly:
                return self._fetch(self)
            batch = next(self._iterator)  # inlined, since it runs in every step
            self.record.count += 1
            return batch
        except StopIteration:
            self._end()
            raise
        finally:
            stack.current = parent


_fetch_directly = DataPass._fetch_directly
