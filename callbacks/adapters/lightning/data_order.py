"""Saves and restores what Lightning's checkpoints lack: random state, data position and partial gradients."""

from __future__ import annotations

import copy
import warnings
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any, TypedDict

from ....core.backends.interfaces.data import RandomState
from ....core.runtime.data_order import interception
from ....core.runtime.data_order.data_pass import DataPass
from ....core.runtime.data_order.record import SavedPass, create_saved_pass
from ....core.runtime.data_order.source import SavedSource
from ....core.runtime.data_order.tracker import LoaderTracker
from ....core.runtime.data_order.wrappers import get_batch_count, is_stateful_loader
from ....core.state.phases import RunPhase
from ....core.utils.patching import PatchSet, run_at_next_call
from . import trainer_config
from .driver import LightningDriver
from .position import FitPosition, SavedRun

_MAX_UNUSED_COUNT = 2
"""Lightning may have fetched the batch that it is training on, and one more."""


class _RankState(TypedDict):
    random: RandomState
    random_at_load: RandomState
    """Before `train_dataloader`, which may draw a split."""
    load_epoch: int
    """The epoch in which Lightning called `train_dataloader`."""
    pass_epoch: int
    passes: list[SavedPass]
    """That epoch's pass over each training loader."""
    sources: dict[str, SavedSource]
    loader_states: list[Any]
    """The state of each stateful training loader after the last batch that was trained on."""


class SavedDataOrder(TypedDict):
    """A checkpoint's entry."""

    ranks: list[_RankState | None]
    gradients: dict[str, Any]
    """Those of an unfinished accumulation, by parameter name."""


class TrainingData:
    """Intercepts the passes over the trainer's `CombinedLoader`.

    Lightning starts a resumed run's first pass before any hook, so that pass is left empty, and the real one
    starts where an uninterrupted run starts it.
    """

    def __init__(self, driver: LightningDriver, get_saved: Callable[[], SavedRun | None]) -> None:
        self._trainer = driver.trainer
        self._loops = driver.loops
        self._state = driver.state
        self._communicator = driver.session.communicator
        self._is_sharded = driver.session.backend.model.sharded
        self._backend = driver.session.backend.data
        self._get_saved = get_saved
        self._tracker = LoaderTracker(self._backend, driver.state, self._communicator.rank)
        self._loaders: list[_TrainingLoader] = []
        self._has_begun = False
        self._pass_epoch = -1
        self._random_at_load: RandomState = {}
        self._random_at_batch: RandomState | None = None
        self._saved_passes: list[SavedPass] = []
        self._snapshot: tuple[int, _RankState] | None = None
        self._final_state: _RankState | None = None
        self._saves_on_error = trainer_config.saves_on_exception(self._trainer)
        self._patches = PatchSet()
        self._patches.patch(self._trainer.fit_loop, "setup_data", self._set_up_data)
        self._patches.patch(self._loops.epoch_loop.val_loop, "run", self._validate)
        if self._saves_on_error:
            self._patches.patch(self._trainer._logger_connector, "on_batch_start", self._note_batch_start)
        self._tracker.start()
        self._patches.add_cleanup(self._tracker.stop)
        interception.add_handler(self, [self._loops.get_combined_loader_type()])
        self._patches.add_cleanup(lambda: interception.remove_handler(self))

    def begin(self) -> None:
        """After every `on_train_start`: restore the saved state, if there is one."""
        self._has_begun = True
        self._tracker.forget_open_passes()  # those of the sanity check
        if (saved := self._get_saved()) is None:
            self._iterate()
            return
        position: FitPosition = saved.state["lightning"]
        state = self._get_rank_state()
        if state is None:
            self._restore_position(position)
        else:
            self._restore(state, position)
            self._load_gradients(saved.data_order["gradients"])
        self._patches.patch(self._loops.epoch_loop, "reset", _ignore_resume_warning)
        if not position["last_batch"]:
            self._patches.add_cleanup(run_at_next_call(self._loops.epoch_loop, "on_run_start", self._iterate))

    def start_pass(self, loader: Any, create_iterator: Callable[[], Iterator[Any]]) -> Iterator[Any] | None:
        """Handle `iter` of a `CombinedLoader`."""
        if loader is not self._loops.get_combined_loader():
            return None
        self._tracker.set_stateful_loaders(filter(is_stateful_loader, loader.flattened))
        self._tracker.start()
        if not self._has_begun and self._get_saved() is not None:
            replacements: list[Any] = [_EmptyLoader(each) for each in loader.flattened]
            return self._loops.iterate_with_loaders(replacements, create_iterator)
        saved = self._saved_passes if len(self._saved_passes) == len(loader.flattened) else []
        self._saved_passes = []
        self._pass_epoch = self._trainer.current_epoch
        self._loaders = [
            _TrainingLoader(each, self._tracker, saved[index] if saved else None, self._saves_on_error)
            for index, each in enumerate(loader.flattened)
        ]
        return self._loops.iterate_with_loaders(self._loaders, create_iterator)

    def take_snapshot(self) -> None:
        """Keep the present state for any save inside this epoch and before the next batch."""
        batch_count = self._loops.batch_progress.total.ready
        if self._snapshot is None or self._snapshot[0] != batch_count:
            self._snapshot = (batch_count, self._capture())

    def drop_snapshot(self) -> None:
        """What followed the snapshot will not be repeated."""
        self._snapshot = None

    def export(self, position: FitPosition) -> SavedDataOrder | None:
        """On every rank: return a checkpoint's entry."""
        saved = self._get_saved()
        if not self._has_begun:
            return saved.data_order if saved else None
        snapshot = self._snapshot
        if snapshot and snapshot[0] == self._loops.batch_progress.total.ready and position["batches"]:
            state = snapshot[1]
        else:
            state = self._final_state or self._capture()
        communicator = self._communicator
        if communicator.size > 1 and self._state.phase not in (RunPhase.RUNNING, RunPhase.FINISHED):
            ranks = [state if rank == communicator.rank else None for rank in range(communicator.size)]
            return SavedDataOrder(ranks=ranks, gradients={})  # after an error the others may not answer
        communicator.set_position("a checkpoint", self._state.progress.steps)
        return SavedDataOrder(ranks=communicator.gather(state), gradients=self._export_gradients(position))

    def close(self) -> None:
        """Undo the patches, and keep the state for a later save or a second fit."""
        if self._has_begun and self._final_state is None:
            self._final_state = self._capture()
        self._loaders = []
        self._patches.undo()

    def _get_rank_state(self) -> _RankState | None:
        saved = self._get_saved()
        ranks = saved.data_order["ranks"] if saved and saved.data_order else []
        return ranks[self._communicator.rank] if len(ranks) > self._communicator.rank else None

    def _set_up_data(self, original: Callable[[], None]) -> None:
        if self._loops.will_load_data():
            if not self._has_begun and (state := self._get_rank_state()):
                self._backend.load_random_state(state["random_at_load"])
            self._random_at_load = self._backend.get_random_state()
        original()

    def _validate(self, original: Callable[[], Any]) -> Any:
        """A resume repeats a validation that the run has not seen, so it needs the state before it."""
        if self._has_begun:
            self.take_snapshot()
        return original()

    def _note_batch_start(self, original: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        if self._trainer.training:
            self._random_at_batch = self._backend.get_random_state()
        original(*args, **kwargs)

    def _iterate(self) -> None:
        if not self._loaders:
            self._loops.restart_fetcher()

    def _capture(self) -> _RankState:
        if not self._loaders and (state := self._get_rank_state()):  # the resumed run has started no pass
            sources = self._tracker.state_dict([])
            return {**state, "random": self._backend.get_random_state(), "sources": sources}
        progress = self._loops.batch_progress.current
        is_in_batch = progress.ready > progress.processed
        unused_count = self._loops.get_prefetched_count() + is_in_batch
        return _RankState(
            random=(is_in_batch and self._random_at_batch) or self._backend.get_random_state(),
            random_at_load=self._random_at_load,
            load_epoch=self._loops.get_load_epoch(),
            pass_epoch=self._pass_epoch,
            passes=[each.save_pass(unused_count) for each in self._loaders],
            sources=self._tracker.state_dict(each.root.record for each in self._loaders),
            loader_states=[each.save_state(unused_count) for each in self._loaders],
        )

    def _restore(self, state: _RankState, position: FitPosition) -> None:
        loaders = self._loops.get_combined_loader().flattened
        for loader, loader_state in zip(loaders, state["loader_states"], strict=False):
            if loader_state is not None and is_stateful_loader(loader):
                loader.load_state_dict(loader_state)
        self._tracker.load_state_dict(state["sources"])
        self._loops.set_load_epoch(state["load_epoch"])
        if state["pass_epoch"] == position["epoch"] and not position["last_batch"]:
            self._saved_passes = state["passes"]
        elif self._loops.will_reload_data(position["epoch"] + position["last_batch"]):
            for loader in loaders:
                self._tracker.restore_outdated(loader)
        self._backend.load_random_state(state["random"])

    def _restore_position(self, position: FitPosition) -> None:
        """Skip as many batches as were done. Files of version 0.1.0 have no record of their order."""
        loaders = self._loops.get_combined_loader().flattened
        if position["batches"] and not position["last_batch"]:
            for loader in loaders:
                size = get_batch_count(loader)
                count = position["batches"] % size if size else position["batches"]
                self._saved_passes.append(
                    create_saved_pass(count, size, is_stateful=is_stateful_loader(loader))
                )
        else:
            for loader in filter(is_stateful_loader, loaders):
                iter(loader)  # consumes the state of the finished pass

    def _export_gradients(self, position: FitPosition) -> dict[str, Any]:
        """Under DDP each rank has its own, and the update would use their mean."""
        trainer = self._trainer
        is_accumulating = position["batches"] % trainer.accumulate_grad_batches and not position["last_batch"]
        if not is_accumulating or self._is_sharded or trainer.strategy.handles_gradient_accumulation:
            return {}
        parameters = trainer.lightning_module.named_parameters()
        gradients = {
            name: each.grad.detach().cpu().clone() for name, each in parameters if each.grad is not None
        }
        ranks = self._communicator.gather(gradients)
        names = {name for each in ranks for name in each}
        return {name: sum(each[name] / len(ranks) for each in ranks if name in each) for name in names}

    def _load_gradients(self, gradients: dict[str, Any]) -> None:
        for name, parameter in self._trainer.lightning_module.named_parameters():
            if name in gradients:
                parameter.grad = gradients[name].to(parameter, copy=True)


class _EmptyLoader:
    """It has the length of `loader`, and no batches."""

    def __init__(self, loader: Any) -> None:
        self._loader = loader

    def __len__(self) -> int:
        return len(self._loader)

    def __iter__(self) -> Iterator[Any]:
        return iter(())


class _TrainingLoader(_EmptyLoader):
    """Gives Lightning recorded passes over `loader`. The first continues `saved`."""

    root: DataPass

    def __init__(
        self, loader: Any, tracker: LoaderTracker, saved: SavedPass | None, saves_on_error: bool
    ) -> None:
        super().__init__(loader)
        self._tracker = tracker
        self._saved = saved
        self._is_stateful = is_stateful_loader(loader)
        self._keeps_states = self._is_stateful and (saves_on_error or get_batch_count(loader) is None)
        self._states: deque[Any] = deque(maxlen=_MAX_UNUSED_COUNT)

    def __iter__(self) -> Iterator[Any]:
        self.root = self._tracker.create_root(self._loader)
        if self._saved is None:
            self._tracker.open_root(self.root)
        else:
            self._tracker.resume_root(self.root, self._saved)
            self._saved = None
        self._states.clear()
        return (
            _iterate_with_states(self.root, self._loader, self._states) if self._keeps_states else self.root
        )

    def save_pass(self, unused_count: int) -> SavedPass:
        """Return the pass, without the last `unused_count` batches."""
        return self.root.record.to_dict(max(0, self.root.position - unused_count))

    def save_state(self, unused_count: int) -> Any:
        """Return a stateful loader's state before the last `unused_count` batches."""
        if 0 < unused_count <= len(self._states):
            return self._states[-unused_count]
        return copy.deepcopy(self._loader.state_dict()) if self._is_stateful else None


def _ignore_resume_warning(reset: Callable[[], None]) -> None:
    """Lightning warns that an ordinary loader cannot resume inside an epoch, which is no longer true."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "You're resuming from a checkpoint that ended before the epoch")
        reset()


def _iterate_with_states(root: DataPass, loader: Any, states: deque[Any]) -> Iterator[Any]:
    state = copy.deepcopy(loader.state_dict())
    for batch in root:
        states.append(state)
        yield batch
        state = copy.deepcopy(loader.state_dict())
