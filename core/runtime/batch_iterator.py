"""Yields an epoch's batches: opens steps, ends at a stop, and continues a resumed run's data order."""

from __future__ import annotations

from collections import deque
from collections.abc import Iterable, Iterator, Mapping
from itertools import islice
from typing import Any, NamedTuple, TypedDict

from ..backends.interfaces.data import RandomState
from ..backends.interfaces.order_variables import (
    OrderVariable,
    Values,
    find_sequence_variables,
    find_variables,
    get_sequence_variable_type,
    iterate_reachable,
)
from ..state.position import Position
from ..utils.errors import logger
from .data_order.batch_counts import require_equal_batch_counts
from .data_order.data_pass import DataPass
from .data_order.fingerprint import compute_fingerprint
from .data_order.record import PassRecord, SavedPass, create_saved_pass, has_stateful_loader
from .data_order.source import SavedSource
from .data_order.tracker import LoaderTracker
from .data_order.wrappers import find_batch_count, is_stateful_loader
from .data_order.wrappers import get_batch_count as get_batch_count
from .runner import Runner

_LOOP_PATH = "<loop>"


class Anchor(TypedDict):
    """The global generators and those of `state=`, at a point from which the loop's code runs again."""

    random: RandomState
    variables: Values


class SavedEpoch(TypedDict):
    """The passes of an unfinished epoch."""

    start: Anchor
    finished_counts: list[int]
    """The number of batches of each pass before the last."""
    before_last_pass: Anchor
    last_pass: SavedPass


class DataState(TypedDict):
    """One rank's data order."""

    now: Anchor
    epoch: SavedEpoch | None
    sources: dict[str, SavedSource]
    draws_before_pass: bool
    """Whether the loop's code drew random numbers before the latest pass, as for a permutation."""


class _Snapshot(NamedTuple):
    """The state at a point where the loop's own code takes over. A resume runs that code again."""

    epoch: int
    step: int
    state: DataState


class BatchIterator:
    """Counts batches over all passes of an epoch, and records their order if the run saves checkpoints."""

    def __init__(self, runner: Runner) -> None:
        self._runner = runner
        self._state = runner.state
        self._session = runner.session
        self._backend = runner.session.backend.data
        self._cursor = runner.state.batch_cursor
        self._tracker = LoaderTracker(self._backend, runner.state, runner.session.communicator.rank)
        self._variables: dict[str, OrderVariable] = {}
        self._pass_offset = 0
        """The number of the epoch's batches that precede the present pass."""
        self._position: Position | None = None
        """The position whose epoch the next three fields describe."""
        self._finished_counts: list[int] = []
        self._record: PassRecord | None = None
        self._before_pass: Anchor | None = None
        self._epoch_start: Anchor | None = None
        self._draws_before_pass = True
        self._snapshots: list[_Snapshot] = []
        self._saved: DataState | None = None
        """The loaded state, until the loop has reached its position."""
        self._saved_step = 0
        self._old_state: Mapping[str, Any] | None = None
        """The loaded state of version 0.1.0, which has no record of passes."""
        self._first_fingerprint: int | None = None
        """That of the open epoch's first batch."""
        self.is_resumed_from_file = False
        self._is_starting_pass = False
        runner.add_begin_action(self._begin)
        runner.add_close_action(self._tracker.stop)

    @property
    def batch_index(self) -> int:
        """The index, in the present pass, of the batch that was yielded last."""
        return self._cursor.batch_count - self._pass_offset - 1

    # Saving and loading

    def adopt(self, objects: Mapping[str, Any]) -> dict[str, Any]:
        """Take the generators and index lists of `state=`, and return the objects that the caller saves."""
        for name, value in objects.items():
            kind = get_sequence_variable_type(value)
            if variable := kind(value) if kind else self._backend.create_generator_variable(value):
                self._variables[name] = variable
        others = {
            name: value
            for name, value in objects.items()
            if name not in self._variables and getattr(value, "use_stateful_dataloader", True)
        }
        self._tracker.set_stateful_loaders(filter(is_stateful_loader, others.values()))
        return others

    def adopt_loop_variables(self, namespace: Mapping[str, Any]) -> None:
        """Track the generators and the shuffled sequences among the training loop's own variables."""
        if not (self._session.saves_checkpoints or self.is_resumed_from_file):
            return
        public = {name: value for name, value in namespace.items() if not str(name).startswith("_")}
        found = find_sequence_variables(public, _LOOP_PATH, self._variables)
        for name, value in public.items():
            if variable := self._backend.create_generator_variable(value):
                found[f"{_LOOP_PATH}.{name}"] = variable
        tracked = {id(each.target) for each in self._variables.values()}
        self._variables |= {key: each for key, each in found.items() if id(each.target) not in tracked}
        self._release_sequences_of(value for value in public.values() if hasattr(type(value), "__iter__"))

    def _release_sequences_of(self, iterables: Iterable[Any]) -> None:
        """A sequence that a sampler holds is restored with its loader, and must not be reordered twice."""
        keys = {
            id(each.target): key
            for key, each in self._variables.items()
            if key.startswith(_LOOP_PATH) and not each.is_generator
        }
        for data in iterables if keys else ():
            for variable in find_variables(data, lambda value: None, lambda value: False, {}).values():
                if id(variable.target) in keys:
                    del self._variables[keys.pop(id(variable.target))]

    def state_dict(self) -> DataState:
        """Return this rank's data order as plain data."""
        step = self._state.progress.steps
        if self._saved is not None and step == self._saved_step:
            return self._saved
        for snapshot in self._snapshots:
            if (snapshot.epoch, snapshot.step) == (self._state.position.epoch, step):
                return snapshot.state
        return self._capture()

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Continue with a saved data order. Call it once the runner has loaded its state."""
        self.is_resumed_from_file = True
        self._saved_step = self._state.progress.steps
        if "sources" not in state:
            self._old_state = state
            now = Anchor(random=state["now"]["random"], variables={})
            state = DataState(now=now, epoch=None, sources={}, draws_before_pass=False)
        self._saved = DataState(
            now=state["now"],
            epoch=state["epoch"],
            sources=state["sources"],
            draws_before_pass=state["draws_before_pass"],
        )
        if state["epoch"] is None and self._saved_step and self._backend.has_unread_iterator():
            logger.warning(
                "iter() was called on a DataLoader before the hook was created, so that iterator cannot be "
                "moved to its position at step %d and starts at its first batch. Create the hook first.",
                self._saved_step,
            )
        self._tracker.load_state_dict(state["sources"])
        self._tracker.defer_passes(self._saved_step if state["epoch"] else None)
        self._tracker.start()

    def get_user_state(self) -> dict[str, Any]:
        """Return the state for a user's own checkpoint. It has a fingerprint, but no random state."""
        state = self._runner.get_user_state()
        if self._first_fingerprint is None or not state["position"]["batches"]:
            return state
        rank = self._session.communicator.rank
        return state | {"first_batch": {"rank": rank, "fingerprint": self._first_fingerprint}}

    def load_user_state(self, state: Mapping[str, Any]) -> None:
        """Load what `get_user_state` returned, on this rank or another."""
        self._runner.load_state_dict(state)
        first_batch = state.get("first_batch") or {}
        is_own = first_batch.get("rank") == self._session.communicator.rank
        self._first_fingerprint = first_batch.get("fingerprint") if is_own else None

    # The points at which the loop's own code takes over

    def mark_epoch_start(self) -> None:
        """The loop is about to run an epoch's body, which may draw a permutation before it starts a pass."""
        if self._session.saves_checkpoints:
            self._tracker.start()
        if self._tracker.is_active:
            if not self._state.has_begun or (self._saved is not None and self._saved["epoch"]):
                self._load_start()
            elif self._saved is not None:
                self._saved = None
            self._take_snapshot()
            self._epoch_start = self._snapshots[0].state["now"]

    def mark_validation_end(self) -> None:
        """In a loop that leaves its epochs open: the code that follows belongs to the next epoch."""
        if self._snapshots:
            next_epoch = self._state.position.epoch + 1
            self._snapshots[1:] = [_Snapshot(next_epoch, self._state.progress.steps, self._capture())]

    def end_previous_epoch(self) -> None:
        """Close the epoch whose pass has ended. The loop has already run the start of the next one's body."""
        if self._snapshots:
            snapshot = self._snapshots[-1]
            state: DataState = {**snapshot.state, "epoch": None}
            self._snapshots[1:] = [_Snapshot(self._state.position.epoch + 1, snapshot.step, state)]
            self._epoch_start = state["now"]
        if self._state.must_reenter_epoch:
            self._runner.epoch_begin()
        self._runner.epoch_end()

    # Iterating

    def iterate[Batch](self, data: Iterable[Batch]) -> Iterator[Batch]:
        """Yield the batches of one pass over `data` that the run has not trained on."""
        runner = self._runner
        cursor = self._cursor
        if not self._enter_epoch():
            return
        require_equal_batch_counts(self._session.communicator, self._state, find_batch_count(data))
        size = get_batch_count(data)
        skip_count = cursor.skip_count
        self._pass_offset = cursor.batch_count - skip_count
        saved = self._get_saved_pass(data, size)
        if isinstance(saved, int):
            self._skip_pass(data, saved)
            return
        if not skip_count and not runner.should_continue(run_actions=True):
            return
        last = -1 if size is None else self._pass_offset + size
        batches = self._open(data, saved)
        try:
            if cursor.skip_count or (skip_count and cursor.batch_count >= last >= 0):
                deque(islice(batches, 1), maxlen=0)
                runner.set_data_done()
                return
            if skip_count and not runner.should_continue(run_actions=True):
                return
            stop_count = last if saved and has_stateful_loader(saved) else -1  # it may not have been loaded
            is_first = True
            for batch in batches:
                if is_first:
                    runner.set_data_done(False)
                    is_first = False
                    if not cursor.batch_count:
                        self._first_fingerprint = compute_fingerprint(batch, self._backend)
                if not runner.step_begin():
                    return
                cursor.batch_count = count = cursor.batch_count + 1
                yield batch
                if count == stop_count or (
                    not runner.fast_path and not runner.should_continue(run_actions=count != last)
                ):
                    if count != last:
                        return
                    next(batches, None)  # lets the loader finish its pass
                    break
            runner.set_data_done()
        finally:
            del batches, data  # a loader's pass that nothing else refers to is over
            if self._record is not None:
                self._take_snapshot()

    def _enter_epoch(self) -> bool:
        self._is_starting_pass = True
        try:
            if not self._runner.epoch_begin():
                return False
        finally:
            self._is_starting_pass = False
        if self._position is not self._state.position:
            self._position = self._state.position
            self._finished_counts = []
        elif self._record is not None:
            self._finished_counts.append(
                self._cursor.batch_count - self._cursor.skip_count - self._pass_offset
            )
        self._record = None
        if self._state.progress.steps != self._saved_step:
            self._saved = None
            self._old_state = None
        return True

    def _get_saved_pass(self, data: Any, size: int | None) -> SavedPass | int | None:
        """Return the pass to replay, or its number of batches if the saved run had finished it."""
        skip_count = self._cursor.skip_count
        epoch = self._saved["epoch"] if self._saved else None
        if epoch is not None:
            index = len(self._finished_counts)
            saved = epoch["last_pass"]
            if index >= len(epoch["finished_counts"]):
                return skip_count if saved["is_exhausted"] and skip_count >= saved["count"] else saved
            if skip_count >= epoch["finished_counts"][index]:
                return epoch["finished_counts"][index]
        if not skip_count:
            return None
        if self.is_resumed_from_file:
            is_stateful = self._tracker.wraps_stateful_loader(data)
        else:
            is_stateful = any(is_stateful_loader(each) for _, each in iterate_reachable(data))
        is_done = self._state.position.data_done
        if size is None:
            is_finished = is_stateful and is_done
        else:
            is_finished = skip_count > size or (skip_count == size and (is_done or not is_stateful))
        if is_finished:
            return size or skip_count
        saved = create_saved_pass(skip_count, size, is_stateful=is_stateful)
        if self._first_fingerprint is not None and not self._pass_offset:
            saved["fingerprints"] = [self._first_fingerprint]
        return saved

    def _skip_pass(self, data: Any, count: int) -> None:
        self._cursor.skip_count -= count
        self._finished_counts.append(count)
        self._runner.set_data_done()
        if self._saved is None or (epoch := self._saved["epoch"]) is None:
            return
        if len(self._finished_counts) == len(epoch["finished_counts"]):
            self._load_anchor(epoch["before_last_pass"])
        elif len(self._finished_counts) > len(epoch["finished_counts"]):
            self._tracker.skip_root(data)
            self._load_anchor(self._saved["now"])
            self._snapshots = [_Snapshot(self._state.position.epoch, self._saved_step, self._saved)]
            self._saved = None
            self._tracker.defer_passes(None)

    def _open[Batch](self, data: Iterable[Batch], saved: SavedPass | None) -> Iterator[Batch]:
        tracker = self._tracker
        if self._session.saves_checkpoints:
            tracker.start()
        if saved is None and not tracker.is_active:
            return iter(data)
        state = self._saved
        epoch = state["epoch"] if state else None
        self._load_old_order(data, saved)
        self._release_sequences_of([data])
        root = tracker.create_root(data)
        if saved is None:
            now = self._get_anchor()
            self._before_pass = self._snapshots[-1].state["now"] if self._snapshots else now
            self._draws_before_pass = now != self._before_pass
            tracker.open_root(root)
        else:
            self._before_pass = epoch["before_last_pass"] if epoch else self._get_anchor()
            self._resume(root, saved, state)
        self._saved = None
        self._snapshots = []
        tracker.defer_passes(None)
        self._record = root.record if tracker.is_active else None
        return root

    def _resume(self, root: DataPass, saved: SavedPass, state: DataState | None) -> None:
        cursor = self._cursor
        start_index = min(cursor.skip_count, saved["count"])
        final_state = state["now"]["random"] if state else None
        self._tracker.resume_root(root, {**saved, "start_index": start_index}, final_state)
        if state is not None:
            self._load_variables(state["now"])
            self._draws_before_pass = state["draws_before_pass"]
        cursor.skip_count = 0 if saved["source"] else max(0, cursor.skip_count - root.position)

    def _load_old_order(self, data: Any, saved: SavedPass | None) -> None:
        if (state := self._old_state) is not None:
            start = state["pass"] if saved is not None and not saved["is_stateful"] else None
            if state["now"]["order"] is not None:
                self._backend.load_loader_order(data, (start or state["now"])["order"])
            if saved is not None and start is not None:
                saved["random"] = start["random"]
            self._old_state = None

    # Snapshots

    def _begin(self) -> None:
        if self._saved is not None and not (self._is_starting_pass and self._saved["draws_before_pass"]):
            self._load_start()

    def _load_start(self) -> None:
        if (state := self._saved) is not None:
            self._load_anchor(state["epoch"]["start"] if state["epoch"] else state["now"])

    def _get_anchor(self) -> Anchor:
        variables = {name: variable.get() for name, variable in self._variables.items()}
        return Anchor(random=self._backend.get_random_state(), variables=variables)

    def _load_anchor(self, anchor: Anchor) -> None:
        self._backend.load_random_state(anchor["random"])
        self._load_variables(anchor)

    def _load_variables(self, anchor: Anchor) -> None:
        for name in anchor["variables"].keys() & self._variables.keys():
            if (value := anchor["variables"][name]) is not None:  # a sequence that was not shuffled has None
                self._variables[name].set(value)

    def _take_snapshot(self) -> None:
        self._snapshots = [_Snapshot(self._state.position.epoch, self._state.progress.steps, self._capture())]

    def _capture(self) -> DataState:
        position = self._state.position
        record = self._record if self._position is position else None
        epoch = None
        if record is not None and self._before_pass is not None:
            epoch = SavedEpoch(
                start=self._epoch_start or self._before_pass,
                finished_counts=list(self._finished_counts),
                before_last_pass=self._before_pass,
                last_pass=record.to_dict(max(0, position.batch_count - self._pass_offset)),
            )
        return DataState(
            now=self._get_anchor(),
            epoch=epoch,
            sources=self._tracker.state_dict([record] if record and not record.is_exhausted else []),
            draws_before_pass=self._draws_before_pass,
        )
