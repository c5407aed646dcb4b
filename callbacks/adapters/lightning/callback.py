"""The adapter for Lightning's `Trainer`."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from importlib import import_module
from importlib.util import find_spec
from typing import Any

from ....core import Callback
from ....core.durations import DurationLike
from ....core.state import schema
from ....core.state.host_info import NewGroups
from ....core.state.length_planner import DeclaredLength
from ....core.utils.errors import create_import_error
from ..base import require_single_adapter
from ..options import AdapterOptions
from . import trainer_config
from .checkpoint_io import accept_partial_checkpoints, read_snapshots
from .coordinator import FitCoordinator
from .driver import LightningDriver
from .position import SavedRun, move_fit_loop
from .private_api import HookInjector, LoopInternals
from .spawn_results import ResultChannel

# The two packages have separate Callback classes, and a Trainer accepts only its own.
_PACKAGES = ("lightning.pytorch", "pytorch_lightning")
_BASES = [import_module(name).Callback for name in _PACKAGES if find_spec(name.partition(".")[0])]
_DATA_ORDER_KEY = "epochend data order"


class LightningCallback(*_BASES):  # type: ignore[misc]
    """Runs callbacks under `Trainer.fit`, and keeps their state in Lightning's checkpoints.

    Args:
        callbacks: Callbacks and config entries.
        steps: The run's updates, where Lightning cannot know them.
        steps_per_epoch: An epoch's updates, where Lightning cannot know them.
        length: The whole run's length as a duration, such as "10B tokens" or "8 h".
        lr: The learning rate, for when the optimizer's may come from a checkpoint.
        optimizer: The index of one of several optimizers, or the indices of some that step together.
        new_groups: Whether the rate of a group added mid-run is its "peak" or its "current" rate.
        samples: Returns a batch's number of samples.
        tokens: Returns a batch's number of tokens.

    Raises:
        ValueError: An argument is out of range.
        TypeError: An entry of `callbacks` or a counting function has the wrong type.
        ImportError: Lightning is not installed.
    """

    state_key = "epochend"

    def __init__(
        self,
        callbacks: Sequence[Callback | dict[str, Any]] | Callback = (),
        *,
        steps: int | None = None,
        steps_per_epoch: int | None = None,
        length: DurationLike | None = None,
        lr: float | None = None,
        optimizer: int | Sequence[int] | None = None,
        new_groups: NewGroups | None = None,
        samples: Callable[[Any], Any] | None = None,
        tokens: Callable[[Any], Any] | None = None,
    ) -> None:
        if not _BASES:
            raise create_import_error("lightning", "lightning")
        declared = DeclaredLength(steps=steps, steps_per_epoch=steps_per_epoch)
        self.options = AdapterOptions(
            callbacks, declared, length=length, lr=lr, new_groups=new_groups, samples=samples, tokens=tokens
        )
        self.callbacks = self.options.callbacks
        self._indices = trainer_config.parse_optimizer_indices(optimizer)
        first_index = min(self._indices or [0])
        self.state_key = "epochend" + (f"[optimizer={first_index}]" if first_index else "")
        self._channel = ResultChannel(self.callbacks)
        self._driver: Any = None
        self._injector: Any = None
        self._coordinator: FitCoordinator | None = None
        """Only the trainer's last adapter has one, since it acts once all adapters have."""
        self._saved: SavedRun | None = None

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_driver": None, "_injector": None, "_coordinator": None}

    # Saving and loading

    def state_dict(self) -> dict[str, Any]:
        if self._has_begun():
            return dict(self._driver.state_dict())
        return dict(self._saved.state) if self._saved else {}

    def on_save_checkpoint(self, trainer: Any, pl_module: Any, checkpoint: dict[str, Any]) -> None:
        saved = self._export_run(checkpoint["callbacks"].get(self.state_key))
        if saved is not None and saved.snapshots:
            checkpoint[f"{self.state_key} kept"] = saved.snapshots
        if saved is not None and saved.data_order is not None:
            checkpoint[_DATA_ORDER_KEY] = saved.data_order

    def on_load_checkpoint(self, trainer: Any, pl_module: Any, checkpoint: dict[str, Any]) -> None:
        if self._driver and self._driver.state.is_running:  # a tuner is undoing its trial in mid-run
            self._driver.session.lr_controller.reloaded()
            return
        state = checkpoint["callbacks"].get(self.state_key)
        if trainer.state.fn != "fit" or (state is None and not checkpoint["global_step"]):
            return
        schema.check(state if state and "lightning" in state else None, f"The checkpoint {trainer.ckpt_path}")
        snapshots = read_snapshots(checkpoint, f"{self.state_key} kept")
        self._saved = SavedRun(state, snapshots, checkpoint.get(_DATA_ORDER_KEY))
        checkpoint["loops"]["fit_loop"] = move_fit_loop(checkpoint["loops"]["fit_loop"], state["lightning"])

    # The run

    def setup(self, trainer: Any, pl_module: Any, stage: str) -> None:
        accept_partial_checkpoints(trainer)
        if stage != "fit":
            return
        is_second_fit = self._has_begun() and self._driver.trainer is trainer
        self._saved = self._export_run(self.state_dict()) if is_second_fit else None
        self._driver = None
        self._coordinator = None
        if self._saved is not None:  # Lightning keeps its counters, so the run continues
            loops = LoopInternals(trainer)
            loops.load_state_dict(move_fit_loop(loops.state_dict(), self._saved.state["lightning"]))
        self._channel.connect(trainer)
        self._injector = HookInjector(trainer)
        self._injector.run_after_optimizers(lambda: self._attach_early(trainer))

    def on_fit_start(self, trainer: Any, pl_module: Any) -> None:
        self._attach(trainer)
        indices = set(self._indices or [0])
        rivals = (each for each in _find_adapters(trainer) if indices.intersection(each._indices or [0]))
        require_single_adapter(rivals, "LightningCallback")

    def on_train_start(self, trainer: Any, pl_module: Any) -> None:
        if self._saved is None and trainer.global_step:
            raise ValueError(
                f"The trainer is at step {trainer.global_step}, but this LightningCallback has not seen "
                "those steps. Resume from a checkpoint that was saved with it, or make a new Trainer."
            )
        self._begin(trainer)
        if self._coordinator is not None:
            self._coordinator.begin([each._driver for each in _find_adapters(trainer)])

    def on_train_batch_start(self, trainer: Any, pl_module: Any, batch: Any, batch_idx: int) -> None:
        driver = self._driver
        if driver.runner.fast_path and driver.steps.opens_at_first_batch:
            driver.runner.step_begin()
        else:
            driver.begin_batch()

    # Lightning skips a hook that is not callable, which saves more time than a schedule costs.
    on_before_zero_grad = on_before_backward = on_after_backward = on_before_optimizer_step = None

    def on_train_batch_end(
        self, trainer: Any, pl_module: Any, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        driver = self._driver
        driver.steps.end_batch(outputs, batch)
        coordinator = self._coordinator
        if not driver.runner.fast_path or (coordinator is not None and coordinator.has_other_drivers):
            driver.forward_stop()
            if coordinator is not None:
                coordinator.end_batch()

    def on_validation_start(self, trainer: Any, pl_module: Any) -> None:
        if _is_fit_validation(trainer):
            self._driver.begin_validation()

    def on_validation_end(self, trainer: Any, pl_module: Any) -> None:
        if _is_fit_validation(trainer):
            is_reported = self._driver.end_validation()
            if self._coordinator is not None:
                self._coordinator.end_validation(is_reported=is_reported)

    def on_train_epoch_end(self, trainer: Any, pl_module: Any) -> None:
        if self._coordinator is not None:
            self._coordinator.end_epoch()

    def on_train_end(self, trainer: Any, pl_module: Any) -> None:
        self._driver.end()
        self._close()

    def on_fit_end(self, trainer: Any, pl_module: Any) -> None:
        if self._saved is not None and not self._has_begun():  # Lightning skips a finished run's hooks
            self._begin(trainer)
            self.on_train_end(trainer, pl_module)

    def on_exception(self, trainer: Any, pl_module: Any, exception: BaseException) -> None:
        self._close(exception)

    def teardown(self, trainer: Any, pl_module: Any, stage: str) -> None:
        if stage == "fit":
            self._close()

    def _has_begun(self) -> bool:
        return self._driver is not None and self._driver.state.has_begun

    def _export_run(self, state: Any) -> SavedRun | None:
        if not self._has_begun():
            return self._saved
        data_order = self._coordinator.export_data_order(state["lightning"]) if self._coordinator else None
        return SavedRun(state, self._driver.session.export_snapshots(), data_order)

    def _attach_early(self, trainer: Any) -> None:
        if trainer.optimizers:  # the deepspeed strategy creates its optimizer later
            self._attach(trainer)

    def _attach(self, trainer: Any) -> None:
        optimizers = trainer_config.select_optimizers(trainer, self._indices)
        if self._driver is not None and self._driver.optimizers == optimizers:
            return
        self._close_driver()  # a finder replaces the optimizer
        self._driver = LightningDriver(trainer, self.options, optimizers)
        if _find_adapters(trainer)[-1] is self:
            self._coordinator = FitCoordinator(self._driver, self._injector, lambda: self._saved)

    def _begin(self, trainer: Any) -> None:
        self._attach(trainer)
        self._driver.begin(self._saved)

    def _close(self, error: BaseException | None = None) -> None:
        if self._injector is not None:
            self._injector.close()
        self._close_driver(error)

    def _close_driver(self, error: BaseException | None = None) -> None:
        if self._coordinator is not None:
            self._coordinator.close()
        if self._driver is not None:
            self._driver.close(error)


def _find_adapters(trainer: Any) -> list[LightningCallback]:
    return [each for each in trainer.callbacks if isinstance(each, LightningCallback)]


def _is_fit_validation(trainer: Any) -> bool:
    return trainer.state.fn == "fit" and not trainer.sanity_checking
