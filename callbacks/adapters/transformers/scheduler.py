"""Takes over the `LambdaLR` that `Trainer` always builds."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from torch.optim.lr_scheduler import LambdaLR

from ....core import Callback, Context
from ....core.backends.interfaces.optimizer import OptimizerBackend
from ....core.schedules.base import Curve, Run, Schedule
from ....core.utils.patching import PatchSet

_REPLACEABLE_TYPES = ("linear", "constant")
_SCHEDULER_MARK = "_wrapped_by_lr_sched"


class _PassiveLambdaLR(LambdaLR):  # type: ignore[misc]
    """Writes no rate. It still counts steps, so that a checkpoint also resumes without the adapter."""

    is_passive = True

    def step(self, epoch: int | None = None) -> None:
        self.last_epoch += 1

    def get_last_lr(self) -> list[Any]:
        return [group["lr"] for group in self.optimizer.param_groups]


class _LambdaSchedule(Schedule):
    """A function of a `LambdaLR`, as a schedule."""

    def __init__(self, get_factor: Callable[[int], float], step_offset: int, description: str) -> None:
        self._get_factor = (lambda step: get_factor(step + step_offset)) if step_offset else get_factor
        self._description = description

    def bind(self, run: Run) -> Curve:
        return Curve(self._get_factor)

    def __repr__(self) -> str:
        return self._description


class TrainerSchedule(Callback):
    """The last callback of a run. It applies the trainer's curve, unless another callback added a schedule.

    A scheduler that is not a `LambdaLR`, such as a plateau scheduler, keeps control of the rate.

    Args:
        trainer: The trainer, once it has built its scheduler.
        optimizer: The backend of its optimizer.
        step_offset: Is added to the step for which the trainer's curve is evaluated.
        patches: Undoes the changes to the scheduler.
    """

    def __init__(
        self, trainer: Any, optimizer: OptimizerBackend, step_offset: int, patches: PatchSet
    ) -> None:
        self._step_offset = step_offset
        # accelerate and DeepSpeed wrap the scheduler
        self._scheduler = getattr(trainer.lr_scheduler, "scheduler", trainer.lr_scheduler)
        args = trainer.args
        kind = getattr(args.lr_scheduler_type, "value", args.lr_scheduler_type)
        has_warmup = args.get_warmup_steps(trainer.state.max_steps) > 0
        is_from_arguments = trainer._created_lr_scheduler or trainer.is_deepspeed_enabled
        self._is_replaceable = is_from_arguments and kind in _REPLACEABLE_TYPES and not has_warmup
        if is_from_arguments:
            warmup = f" with warmup_steps={args.warmup_steps}" if has_warmup else ""
            self.description = f"Trainer's lr_scheduler_type={kind!r}{warmup}"
            self._fix = "Remove lr_scheduler_type and warmup_steps from the TrainingArguments"
        else:
            self.description = f"The {type(self._scheduler).__name__} that the Trainer was given"
            self._fix = "Pass optimizers=(optimizer, None) to the Trainer"
        self.is_adopted = type(self._scheduler) is LambdaLR and self._adopt(optimizer, patches)
        """Whether the run, and not the scheduler, writes the rate."""

    def prepare(self, ctx: Context) -> None:
        if schedules := ctx.session.lr_controller.schedules.schedules:
            if not (self._is_replaceable and self.is_adopted):
                raise ValueError(
                    f"{self.description} and LRScheduler({schedules[0][0]!r}) are two schedules for one "
                    f"optimizer. {self._fix} and give the warm-up to the schedule as warmup=, or remove the "
                    "LRScheduler to keep the Trainer's curve."
                )
        elif self.is_adopted:
            functions = self._scheduler.lr_lambdas
            is_shared = all(function is functions[0] for function in functions)
            for index, function in enumerate(functions[:1] if is_shared else functions):
                schedule = _LambdaSchedule(function, self._step_offset, self.description)
                ctx.session.add_lr_schedule(schedule, None if is_shared else [index])

    def _adopt(self, optimizer: OptimizerBackend, patches: PatchSet) -> bool:
        """Make the scheduler passive. Returns `False` if the optimizer does not let a run set its rate."""
        changes = PatchSet()
        # An instance attribute would go into the scheduler's state_dict, so the class is replaced.
        self._scheduler.__class__ = _PassiveLambdaLR
        changes.add_cleanup(self._reactivate)
        attributes = getattr(self._scheduler.optimizer.step, "__dict__", {})
        if attributes.pop(_SCHEDULER_MARK, False):
            changes.add_cleanup(lambda: attributes.update({_SCHEDULER_MARK: True}))
        if optimizer.get_lr_restriction():
            changes.undo()
            return False
        patches.add_cleanup(changes.undo)
        return True

    def _reactivate(self) -> None:
        self._scheduler._last_lr = self._scheduler.get_last_lr()
        self._scheduler.__class__ = LambdaLR
