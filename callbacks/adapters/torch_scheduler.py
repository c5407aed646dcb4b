"""A torch scheduler object that runs a schedule or a list of callbacks."""

from __future__ import annotations

from collections.abc import Mapping
from importlib import import_module
from importlib.util import find_spec
from typing import Any

from ...core.schedules import Schedule
from ...core.utils.errors import create_import_error
from ..config.normalization import CallbackEntries
from ..scheduling.lr_scheduler import LRScheduler
from .loop import LoopHook
from .step_accumulator import create_step_counter

_BASES = [import_module("torch.optim.lr_scheduler").LRScheduler] if find_spec("torch") else []


class _SchedulerHook(LoopHook):
    """The script reports only steps, so an epoch is closed as soon as it has `steps_per_epoch` of them."""

    def follow_accumulation(self, gradient_state: Any) -> None:
        """Count only the calls that follow an update, as accelerate's `gradient_state` reports them."""
        self._count_step = create_step_counter(self._runner, gradient_state)
        self._update_step_function()

    def close_full_epoch(self) -> None:
        state = self._state
        if state.progress.steps >= state.position.epoch_first_step + (state.host.length.steps_per_epoch or 0):
            super().epoch_end()

    def epoch_end(self, metrics: Mapping[str, Any] | None = None) -> None:
        # After `close_full_epoch`, a validation opens the next epoch, which must stay open.
        if self.step > self._state.position.epoch_first_step:
            super().epoch_end(metrics)


class TorchScheduler(*_BASES):  # type: ignore[misc]
    """A `torch.optim.lr_scheduler.LRScheduler` for a script or library that expects one.

    Call `step()` after each update. `hook` is the `LoopHook` behind it.

    Args:
        optimizer: A torch optimizer, or a wrapper of one.
        schedule_or_callbacks: A schedule, or callbacks and config entries.
        **options: The keyword arguments of `LoopHook`, such as `steps=`.

    Raises:
        ImportError: torch is not installed.
        ValueError: As for `LoopHook`.
        TypeError: As for `LoopHook`.
    """

    is_epochend_scheduler = True

    # The base constructor is not called: it would write `initial_lr`, patch the optimizer and make a step.
    def __init__(
        self, optimizer: Any, schedule_or_callbacks: Schedule | CallbackEntries, **options: Any
    ) -> None:
        if not _BASES:
            raise create_import_error("torch", "torch")
        is_schedule = isinstance(schedule_or_callbacks, Schedule)
        callbacks: Any = [LRScheduler(schedule_or_callbacks)] if is_schedule else schedule_or_callbacks  # type: ignore[arg-type]
        self.optimizer = optimizer
        self.hook = _SchedulerHook(optimizer, callbacks, **options)
        self._counts_epochs = options.get("steps_per_epoch") is not None

    def step(self, epoch: None = None, *, loss: Any = None, samples: Any = None, tokens: Any = None) -> None:
        """Count one update, and apply the next step's rate. The keywords are those of `LoopHook.step_end`."""
        if epoch is not None:
            raise TypeError(
                f"TorchScheduler.step takes no epoch or metric; got {epoch!r:.80}. Call step() after each "
                'update, and report a validation with scheduler.hook.eval_end({"val_loss": value}).'
            )
        self.hook.step_end(loss, samples, tokens)
        if self._counts_epochs:
            self.hook.close_full_epoch()

    def get_last_lr(self) -> list[float]:
        """Return each group's rate for the next update."""
        controller = self.hook.ctx.session.lr_controller
        controller.sync()
        return controller.get_applied_rates()

    get_lr = get_last_lr

    @property
    def last_epoch(self) -> int:
        """The number of steps done, under torch's name for it."""
        return self.hook.step

    @property
    def base_lrs(self) -> list[float]:
        """Each group's peak rate, with all cuts."""
        return list(self.hook.ctx.session.lr_controller.peaks)

    def state_dict(self) -> dict[str, Any]:
        """Return the run's state as plain data."""
        return self.hook.state_dict()

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Continue from a saved state. The optimizer may be loaded before or after."""
        self.hook.load_state_dict(state_dict)

    @property
    def _is_accelerate_prepared(self) -> bool:
        """`Accelerator.prepare` reads this, and omits its wrapper, which steps once for each rank."""
        if import_module("accelerate").PartialState._shared_state:
            self.hook.follow_accumulation(import_module("accelerate.state").GradientState())
        return True

    @_is_accelerate_prepared.setter
    def _is_accelerate_prepared(self, value: bool) -> None:
        pass
