"""Makes a resumed run read the batches of the uninterrupted one.

`Trainer` restores the RNG state only after it has fetched its first batches, and restores no other generator.
That is not enough for a sampler that uses the global generator, or for a random dataset or collator.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, TypedDict

from transformers import Trainer

from ....core.backends.interfaces.data import DataBackend, RandomState
from ....core.runtime.data_order.record import PassRecord, SavedPass
from ....core.runtime.data_order.source import SavedSource
from ....core.runtime.data_order.tracker import LoaderTracker
from ....core.state.run_state import RunState
from ....core.utils.patching import PatchSet


class _SavedEpoch(TypedDict):
    batch_shape: list[int]
    """The batch size and the number of ranks. A pass with another shape cannot be replayed."""
    offset: int
    """The number of the epoch's batches that the trainer skipped before the pass."""
    last_pass: SavedPass


class RankDataOrder(TypedDict):
    """One rank's data order."""

    epoch: _SavedEpoch | None
    sources: dict[str, SavedSource]


class _LoaderProxy:
    """Stands in for `loader` in `Trainer._run_epoch`, with another `__iter__`."""

    def __init__(self, loader: Any, create_iterator: Callable[[Any], Iterator[Any]]) -> None:
        self._loader = loader
        self._create_iterator = create_iterator

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def __len__(self) -> int:
        return len(self._loader)

    def __iter__(self) -> Iterator[Any]:
        return self._create_iterator(self._loader)


class DataOrder:
    """Records this rank's pass over the training loader, and replays a saved one.

    Args:
        trainer: The trainer.
        backend: The framework's generators and loaders.
        state: The run's state.
        patches: Undoes the changes to the trainer.
    """

    def __init__(self, trainer: Any, backend: DataBackend, state: RunState, patches: PatchSet) -> None:
        self._trainer = trainer
        self._backend = backend
        self._patches = patches
        self._tracker = LoaderTracker(backend, state, trainer.args.process_index)
        self._batch_shape = [trainer._train_batch_size, trainer.args.world_size]
        self._saved_epoch: _SavedEpoch | None = None
        self._offset = 0
        self._record: PassRecord | None = None
        """The latest pass. The trainer does not exhaust it, so the tracker would take it for unfinished."""
        self._is_in_epoch = False
        self._before_fetch: tuple[RandomState, RankDataOrder] | None = None
        self._frozen_state: RankDataOrder | None = None
        patches.add_cleanup(self._tracker.stop)

    def start(self, *, can_cancel_steps: bool) -> None:
        """Start recording. `can_cancel_steps` enables `undo_fetch`."""
        self._tracker.start()
        if can_cancel_steps:
            self._patches.patch(self._trainer, "get_batch_samples", self._fetch_step)

    def state_dict(self) -> RankDataOrder:
        """Return the data order as plain data."""
        if self._frozen_state is not None:
            return self._frozen_state
        record = self._record
        epoch = self._saved_epoch
        if record is not None and self._is_in_epoch:
            last_pass = record.to_dict(record.count)
            epoch = _SavedEpoch(batch_shape=self._batch_shape, offset=self._offset, last_pass=last_pass)
        sources = self._tracker.state_dict([] if record is None else [record])
        return RankDataOrder(epoch=epoch, sources=sources)

    def load_state_dict(self, state: RankDataOrder, loader: Any) -> None:
        """Load what `state_dict` returned. `loader` is the training loader."""
        self._saved_epoch = state["epoch"]
        self._tracker.load_state_dict(state["sources"])
        self._tracker.start()
        self._tracker.skip_root(loader)  # an evaluation that shares its generators may come first

    @contextmanager
    def preserve_random_state(self) -> Iterator[None]:
        """Undo the block's use of the global generators."""
        state = self._backend.get_random_state()
        try:
            yield
        finally:
            self._backend.load_random_state(state)

    def create_epoch_loader(self, loader: Any, skip_count: int) -> Any:
        """Return the loader of the epoch's batches that follow the first `skip_count`."""
        trainer = self._trainer
        saved = self._saved_epoch
        self._saved_epoch = None
        skips_itself = type(trainer).get_resumed_dataloader is not Trainer.get_resumed_dataloader
        saved_pass = None
        self._offset = skip_count
        if saved is not None and not skips_itself and self._can_replay(saved, skip_count):
            saved_pass = saved["last_pass"]
            self._offset = saved["offset"]
        if self._offset:
            loader = type(trainer).get_resumed_dataloader(trainer, loader, self._offset)
        if not self._tracker.is_active:
            return loader
        return _LoaderProxy(loader, lambda each: self._open_pass(each, saved_pass))

    def end_epoch(self) -> None:
        """The epoch is closed, so its pass is not saved any more."""
        self._saved_epoch = None
        self._is_in_epoch = False

    def undo_fetch(self) -> None:
        """The run stops before the step whose batches were just fetched, so a resume fetches them again."""
        if self._before_fetch is not None:
            random_state, self._frozen_state = self._before_fetch
            self._backend.load_random_state(random_state)

    def _can_replay(self, saved: _SavedEpoch, skip_count: int) -> bool:
        last_pass = saved["last_pass"]
        is_at_position = last_pass["is_exhausted"] or saved["offset"] + last_pass["count"] == skip_count
        return is_at_position and saved["batch_shape"] == self._batch_shape

    def _open_pass(self, loader: Any, saved: SavedPass | None) -> Iterator[Any]:
        root = self._tracker.create_root(loader)
        if saved is None:
            self._tracker.open_root(root)
        else:
            self._tracker.resume_root(root, saved)
        self._record = root.record
        self._is_in_epoch = True
        return root

    def _fetch_step(self, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        self._before_fetch = (self._backend.get_random_state(), self.state_dict())
        return original(*args, **kwargs)
