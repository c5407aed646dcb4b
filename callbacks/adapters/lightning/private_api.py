"""The private names of Lightning's loops that the adapter uses."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from ....core.utils.patching import require_attributes, run_at_next_call

_REQUIRED_ATTRIBUTES = (
    "_logger_connector.on_batch_start",
    "_logger_connector.on_epoch_end",
    "_logger_connector.update_train_epoch_metrics",
    "_logger_connector.update_train_step_metrics",
    "fit_loop._can_stop_early",
    "fit_loop._combined_loader",
    "fit_loop._data_fetcher",
    "fit_loop._last_train_dl_reload_epoch",
    "fit_loop._restarting",
    "fit_loop._should_reload_train_dl",
    "fit_loop.on_iteration_done",
    "fit_loop.epoch_loop._batches_that_stepped",
    "fit_loop.epoch_loop._num_ready_batches_reached",
    "fit_loop.epoch_loop._results.metrics",
    "fit_loop.epoch_loop._should_accumulate",
    "fit_loop.epoch_loop._should_check_val_fx",
    "fit_loop.epoch_loop.automatic_optimization.optim_progress.optimizer.step.total",
    "fit_loop.epoch_loop.update_lr_schedulers",
    "fit_loop.epoch_loop.val_loop._has_run",
    "fit_loop.epoch_loop.val_loop._results.dataloader_idx",
)


class LoopInternals:
    """The state of Lightning's loops that the `Trainer` does not publish.

    Raises:
        RuntimeError: This version of Lightning lacks one of the names.
    """

    def __init__(self, trainer: Any) -> None:
        require_attributes(trainer, _REQUIRED_ATTRIBUTES, "Lightning", "lightning")
        self._trainer = trainer
        self._fit_loop = trainer.fit_loop
        self.epoch_loop = trainer.fit_loop.epoch_loop
        self.update_progress = self.epoch_loop.automatic_optimization.optim_progress.optimizer.step.total
        """Its `completed` counts the updates of automatic optimization, including skipped ones."""
        self.batch_progress = self.epoch_loop.batch_progress
        self.is_accumulating = self.epoch_loop._should_accumulate
        self.is_at_last_batch = self.epoch_loop._num_ready_batches_reached
        self.state_dict = self._fit_loop.state_dict
        self.load_state_dict: Callable[[Mapping[str, Any]], None] = self._fit_loop.load_state_dict

    # Stopping

    def can_stop(self) -> bool:
        """Return whether `min_epochs` and `min_steps` are met."""
        return bool(self._fit_loop._can_stop_early)

    def remove_minimum_length(self) -> None:
        """Make Lightning obey `should_stop`."""
        self._fit_loop.min_epochs = 0
        self.epoch_loop.min_steps = None

    def is_stopping(self) -> bool:
        """Return whether a stop was requested that Lightning will obey."""
        return bool(self._trainer.should_stop) and self.can_stop()

    def is_ending(self) -> bool:
        """Return whether a stop or `max_steps` rules out any further update."""
        return self.is_stopping() or bool(0 <= self._trainer.max_steps <= self._trainer.global_step)

    # Validating and logging

    def is_validation_due(self) -> bool:
        """Return whether the validation interval, and not a stop, calls for a validation after this batch."""
        should_stop = self._trainer.should_stop
        self._trainer.should_stop = False
        try:
            return bool(self.epoch_loop._should_check_val_fx(self._fit_loop._data_fetcher))
        finally:
            self._trainer.should_stop = should_stop

    def run_validation(self) -> None:
        """Run a validation as the training loop would."""
        self._trainer.validating = True
        self.epoch_loop.val_loop.restarting = False
        self.epoch_loop.val_loop.run()
        self._trainer.training = True

    def read_metrics(self, *, is_validation: bool) -> dict[str, Any]:
        """Return what this validation or training epoch logged. `callback_metrics` has older values too."""
        loop = self.epoch_loop.val_loop if is_validation else self.epoch_loop
        results = loop._results
        metrics: dict[str, Any] = {}
        # It returns one loader's values at a time, and must be left at None.
        for results.dataloader_idx in (*range(loop.num_dataloaders if is_validation else 0), None):
            metrics |= results.metrics(False)["callback"]
        return {name: value for name, value in metrics.items() if value.numel() == 1}

    def get_logged_step(self) -> int:
        """Return the step under which Lightning's loggers record a value."""
        return int(self.epoch_loop._batches_that_stepped)

    def set_logged_step(self, step: int) -> None:
        """Set that step."""
        self.epoch_loop._batches_that_stepped = step

    def read_plateau_metrics(self) -> dict[str, Any]:
        """Return the logged values that Lightning's plateau schedulers monitor."""
        monitors = self._get_plateau_monitors()
        logged = self._trainer.callback_metrics if monitors else {}
        return {name: logged[name] for name in monitors if name in logged}

    def step_plateau_schedulers(self, metrics: Mapping[str, float]) -> None:
        """Make their step at an epoch's end. `metrics` has the values that were logged before a resume."""
        logged = self._trainer.callback_metrics
        if not self.is_at_last_batch():
            return
        for monitor in self._get_plateau_monitors():
            if monitor not in logged and monitor in metrics:
                logged[monitor] = sys.modules["torch"].tensor(metrics[monitor])
            elif monitor not in logged and self._fit_loop.restarting:
                return
        self.epoch_loop.update_lr_schedulers("epoch", update_plateau_schedulers=True)

    def skip_plateau_step(self) -> None:
        """Make Lightning omit its own step of them, which would follow `ModelCheckpoint`'s save."""
        if self._get_plateau_monitors():
            self._fit_loop._restarting = True  # Lightning clears it before the next epoch

    def _get_plateau_monitors(self) -> list[str]:
        configs = self._trainer.lr_scheduler_configs
        return [each.monitor for each in configs if each.reduce_on_plateau and each.interval == "epoch"]

    # Resuming

    def clear_restart(self) -> None:
        """Start the next epoch as an uninterrupted run would."""
        self._fit_loop.on_iteration_done()
        self._clear_epoch_restart()

    def end_epoch_with_hooks(self) -> None:
        """Make Lightning end the resumed epoch, which has no batch left."""
        self.epoch_loop.val_loop._has_run = True
        # Only a batch clears the restart flag, and while it is set every epoch is empty.
        run_at_next_call(self.epoch_loop, "run", self._clear_epoch_restart)

    def end_epoch_without_hooks(self, close_epoch: Callable[[], None]) -> None:
        """Count the resumed epoch, which has no batch left, as finished. `close_epoch` is its only hook."""
        self._fit_loop.epoch_progress.increment_processed()
        close_epoch()
        self._fit_loop.epoch_progress.increment_completed()
        self.batch_progress.reset_on_run()
        self.clear_restart()

    def _clear_epoch_restart(self) -> None:
        self.epoch_loop.on_iteration_done()
        self.epoch_loop.val_loop.on_iteration_done()

    # The training data

    def get_combined_loader_type(self) -> type:
        """Return `CombinedLoader` of the trainer's package."""
        base = next(each for each in type(self._fit_loop).__mro__ if each.__name__ == "_FitLoop")
        kind: type = sys.modules[base.__module__].CombinedLoader
        return kind

    def get_combined_loader(self) -> Any:
        """Return the `CombinedLoader` that holds the training loaders."""
        return self._fit_loop._combined_loader

    def iterate_with_loaders(self, loaders: list[Any], create_iterator: Callable[[], Any]) -> Iterator[Any]:
        """Start a pass of the combined loader that reads `loaders` in place of its own."""
        combined = self._fit_loop._combined_loader
        own_loaders = combined._flattened
        combined._flattened = loaders
        try:
            iterator: Iterator[Any] = create_iterator()
        finally:
            combined._flattened = own_loaders
        return iterator

    def restart_fetcher(self) -> None:
        """Start the epoch's pass, whose earlier batches the loaders skip."""
        fetcher = self._fit_loop._data_fetcher
        iter(fetcher)
        fetcher.fetched += self.batch_progress.current.ready

    def get_prefetched_count(self) -> int:
        """Return the number of batches that Lightning has fetched ahead, to detect the end of a pass."""
        return len(getattr(self._fit_loop._data_fetcher, "batches", ()))

    def will_load_data(self) -> bool:
        """Return whether the next `setup_data` calls `train_dataloader`."""
        return self._fit_loop._combined_loader is None or bool(self._fit_loop._should_reload_train_dl)

    def will_reload_data(self, epoch: int) -> bool:
        """Return whether `train_dataloader` is called again at the start of `epoch`."""
        return bool(0 < self._trainer.reload_dataloaders_every_n_epochs <= epoch - self.get_load_epoch())

    def get_load_epoch(self) -> int:
        """Return the epoch in which `train_dataloader` was last called."""
        return int(max(0, self._fit_loop._last_train_dl_reload_epoch))

    def set_load_epoch(self, epoch: int) -> None:
        """Set that epoch, from which `reload_dataloaders_every_n_epochs` counts."""
        self._fit_loop._last_train_dl_reload_epoch = epoch


class HookInjector:
    """Runs an action once, at a point of the fit for which Lightning has no hook."""

    def __init__(self, trainer: Any) -> None:
        self._trainer = trainer
        self._cancellations: dict[str, Callable[[], None]] = {}

    def run_after_optimizers(self, action: Callable[[], object]) -> None:
        """Run it before `on_fit_start`, where a fine-tuning callback may put saved rates in the optimizer."""
        self._inject(self._trainer.strategy, "setup_optimizers", action)

    def run_after_train_start(self, action: Callable[[], object]) -> None:
        """Run it once every callback and the module have had `on_train_start`."""
        self._inject(self._trainer.strategy, "on_train_start", action)

    def run_after_batch(self, action: Callable[[], object]) -> None:
        """Run it once all have had `on_train_batch_end`, and the loggers have the batch's values."""
        self._inject(self._trainer._logger_connector, "update_train_step_metrics", action)

    def run_after_validation(self, action: Callable[[], object]) -> None:
        """Run it once all have had `on_validation_end`."""
        self._inject(self._trainer.strategy, "on_validation_end", action)

    def run_before_monitors(self, action: Callable[[], object]) -> None:
        """Run it after the module's `on_train_epoch_end`, which may log, and before `ModelCheckpoint`'s."""
        trainer = self._trainer
        monitors = trainer.early_stopping_callbacks + trainer.checkpoint_callbacks
        if first := next((each for each in trainer.callbacks if each in monitors), None):
            self._inject(first, "on_train_epoch_end", action, before=True)
        else:
            self._inject(trainer._logger_connector, "on_epoch_end", action, before=True)

    def run_after_epoch(self, action: Callable[[], object]) -> None:
        """Run it once all have had `on_train_epoch_end`, and the loggers have the epoch's values."""
        self._inject(self._trainer._logger_connector, "update_train_epoch_metrics", action)

    def close(self) -> None:
        """Cancel the actions that have not run."""
        while self._cancellations:
            self._cancellations.popitem()[1]()

    def _inject(self, target: Any, name: str, action: Callable[[], object], *, before: bool = False) -> None:
        self._cancellations[name] = run_at_next_call(target, name, action, before=before)
