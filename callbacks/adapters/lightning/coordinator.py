"""What a fit does once for all of its adapters: resume an epoch, close one, and run deferred actions."""

from __future__ import annotations

from collections.abc import Callable

from . import trainer_config
from .data_order import SavedDataOrder, TrainingData
from .driver import LightningDriver
from .position import FitPosition, SavedRun
from .private_api import HookInjector


class FitCoordinator:
    """It belongs to the trainer's last adapter.

    Args:
        driver: That adapter's driver.
        injector: That adapter's injector.
        get_saved: Returns what that adapter has loaded, if anything.
    """

    def __init__(
        self, driver: LightningDriver, injector: HookInjector, get_saved: Callable[[], SavedRun | None]
    ) -> None:
        self.has_other_drivers = False
        self._trainer = driver.trainer
        self._loops = driver.loops
        self._injector = injector
        self._drivers = [driver]
        self._data = TrainingData(driver, get_saved)

    def begin(self, drivers: list[LightningDriver]) -> None:
        """Every adapter has begun its run."""
        self._drivers = drivers
        self.has_other_drivers = len(drivers) > 1
        self._injector.run_after_train_start(self._resume)

    def end_batch(self) -> None:
        """Run deferred actions once Lightning's callbacks have acted, unless a validation follows."""
        if any(driver.runner.has_deferred_actions for driver in self._drivers):
            self._injector.run_after_batch(self._run_after_batch)

    def end_validation(self, *, is_reported: bool) -> None:
        """Run deferred actions once Lightning's callbacks have acted."""
        if is_reported:
            self._data.drop_snapshot()
            runner = self._drivers[-1].runner
            if not runner.step_plan.needs_metrics:  # otherwise the saved state has all metrics
                runner.add_training_metrics(self._loops.read_plateau_metrics())
        self._injector.run_after_validation(self._run_in_epoch)

    def end_epoch(self) -> None:
        """Close the epoch before `ModelCheckpoint` saves, and run deferred actions after it."""
        if self._loops.is_ending():
            self._data.take_snapshot()
        self._injector.run_before_monitors(self._close_epoch)
        self._injector.run_after_epoch(self._run_deferred_actions)

    def export_data_order(self, position: FitPosition) -> SavedDataOrder | None:
        """On every rank: return the random state and the data position of all ranks."""
        return self._data.export(position)

    def close(self) -> None:
        """The fit is over."""
        self._data.close()

    def _resume(self) -> None:
        """Do what the saved run had left to do before its next batch."""
        self._data.begin()
        position = self._drivers[-1].resumed_position
        if position is None or self._loops.is_stopping():
            return
        trainer_config.restore_accumulation(self._trainer)
        for driver in self._drivers:
            if driver.resumed_position and driver.resumed_position["step_owed"]:
                driver.steps.end_step()
                driver.forward_stop()
        if not position["batches"]:
            self._loops.clear_restart()
            return
        if position["validation_owed"] and not self._drivers[-1].state.is_stopping:
            self._loops.run_validation()
        if position["last_batch"]:
            self._finish_saved_epoch(position)

    def _finish_saved_epoch(self, position: FitPosition) -> None:
        # Lightning itself fires its epoch end only after a validation's checkpoint. A module may fail in an
        # epoch of no batches, so elsewhere it is fired only if a monitored metric may be logged in it.
        progress = self._drivers[-1].state.position
        callbacks = [each for driver in self._drivers for each in driver.runner.ctx.callbacks]
        monitors = {each.monitor for each in callbacks if each.monitor}
        missing = monitors - {"loss", *progress.validation_metrics, *progress.training_metrics}
        needs_hooks = position["validated"] or any(not name.startswith("val") for name in missing)
        for driver in self._drivers:
            driver.runner.epoch_begin()
        if needs_hooks and not self._loops.is_stopping():
            self._loops.end_epoch_with_hooks()
        else:
            self._loops.end_epoch_without_hooks(self._close_epoch)
            self._run_deferred_actions()

    def _close_epoch(self) -> None:
        """Lightning's plateau schedulers step here, so that a checkpoint has both the step and the end."""
        state = self._drivers[-1].state
        position = state.position
        for driver in self._drivers:
            driver.end_epoch()
        if state.position is not position:  # an epoch that was cut short ends after the resume
            self._loops.step_plateau_schedulers(position.validation_metrics | position.training_metrics)
        self._loops.skip_plateau_step()

    def _run_after_batch(self) -> None:
        if not self._loops.is_validation_due():
            self._run_in_epoch()

    def _run_in_epoch(self) -> None:
        if not (self._loops.is_ending() or self._loops.is_at_last_batch()):
            self._run_deferred_actions()

    def _run_deferred_actions(self) -> None:
        for driver in self._drivers:
            driver.runner.run_deferred_actions()
            driver.forward_stop()
