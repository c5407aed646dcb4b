"""Groups Lightning's batches into steps."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

from ....core.runtime.runner import Runner
from ....core.utils.patching import PatchSet
from ..step_accumulator import StepAccumulator
from . import trainer_config
from .private_api import LoopInternals

_OUTPUT_KEYS = ("outputs", "logits", "preds")
_LABEL_KEYS = ("labels", "targets")


class AutomaticSteps:
    """Under automatic optimization a step ends when Lightning's count of updates grows."""

    def __init__(
        self, trainer: Any, loops: LoopInternals, runner: Runner, accumulator: StepAccumulator
    ) -> None:
        self._trainer = trainer
        self._loops = loops
        self._runner = runner
        self._accumulator = accumulator
        self._updates = loops.update_progress
        self._reported_count = self._updates.completed
        self.opens_at_first_batch = False
        """False if a validation may fall inside a step, which then opens at its last batch."""

    @property
    def has_finished_step(self) -> bool:
        """Whether an update was made whose step has not ended, as after an error in another callback."""
        return bool(self._updates.completed != self._reported_count)

    def begin_epoch(self) -> None:
        """An epoch is opened or entered again."""
        self.opens_at_first_batch = not trainer_config.validates_inside_steps(self._trainer)

    def begin_batch(self) -> bool:
        """Open the step if this batch does. Returns whether the batch may run."""
        is_opening = self.opens_at_first_batch or not self._loops.is_accumulating()
        return self._runner.step_begin() if is_opening else True

    def end_batch(self, outputs: Any, batch: Any) -> None:
        """Collect a batch's results, and end the step if the batch made the update."""
        plan = self._runner.step_plan
        if plan.needs_loss and outputs and (loss := outputs.get("loss")) is not None:
            self._accumulator.add_loss(loss)
        if plan.needs_predictions or self._accumulator.counters:
            self._collect(outputs, batch)
        if self._updates.completed != self._reported_count:
            self._reported_count = self._updates.completed
            self.end_step()

    def end_finished_step(self) -> None:
        """End a step whose update was made."""
        if self.has_finished_step:
            self._reported_count = self._updates.completed
            self.end_step()

    def end_step(self) -> None:
        """Report the step. Lightning divides each batch's loss by the accumulation."""
        self._accumulator.end_step(self._trainer.accumulate_grad_batches)

    def _collect(self, outputs: Any, batch: Any) -> None:
        if batch is not None:
            self._accumulator.count_batch(batch)
        if self._runner.step_plan.needs_predictions and isinstance(outputs, Mapping):
            scores = next((outputs[key] for key in _OUTPUT_KEYS if key in outputs), None)
            labels = next((outputs[key] for key in _LABEL_KEYS if key in outputs), None)
            if labels is None and isinstance(batch, list | tuple):
                labels = batch[-1]
            if scores is not None:
                self._runner.add_predictions(scores, labels)


class ManualSteps(AutomaticSteps):
    """Under manual optimization a step is one call of `step` of each of `optimizers`.

    It ends with its batch, which supplies the loss, or else when one of them steps again.
    """

    def __init__(
        self,
        trainer: Any,
        loops: LoopInternals,
        runner: Runner,
        accumulator: StepAccumulator,
        optimizers: list[Any],
    ) -> None:
        super().__init__(trainer, loops, runner, accumulator)
        self._optimizers = optimizers
        self._is_in_update = False
        self._updated: list[Any] = []
        """The optimizers that have made the open step's update."""
        self._backward_losses: list[Any] = []

    @property
    def has_finished_step(self) -> bool:
        progress = self._loops.batch_progress.current
        return bool(self._updated) and progress.processed == progress.ready  # else a resume repeats the batch

    def install(self, patches: PatchSet) -> None:
        """Watch the optimizers, and also the strategy, since a gradient scaler may not call `step`."""
        for optimizer in self._trainer.optimizers:
            patches.patch(optimizer, "step", partial(self._step, optimizer))
        patches.patch(self._trainer.strategy, "backward", self._backward)
        patches.patch(self._trainer.strategy, "optimizer_step", self._step_through_strategy)

    def begin_epoch(self) -> None:
        pass

    def begin_batch(self) -> bool:
        return True

    def end_batch(self, outputs: Any, batch: Any) -> None:
        has_all = len(self._trainer.optimizers) == len(self._optimizers)
        if self._runner.step_plan.needs_loss and has_all and outputs and outputs.get("loss") is not None:
            self._accumulator.add_loss(outputs["loss"])
        self._collect(outputs, batch)
        self.end_finished_step()

    def end_finished_step(self) -> None:
        if self._updated:
            for loss in [] if self._accumulator.losses else self._backward_losses:
                self._accumulator.add_loss(loss)
            self._updated = []
            self._backward_losses = []
            self.end_step()

    def _backward(self, original: Callable[..., Any], loss: Any, *args: Any, **kwargs: Any) -> Any:
        if self._runner.step_plan.needs_loss and (self._is_in_update or not self._updated):
            self._backward_losses.append(loss.detach())
        return original(loss, *args, **kwargs)

    def _step_through_strategy(
        self, original: Callable[..., Any], optimizer: Any, *args: Any, **kwargs: Any
    ) -> Any:
        return self._step(optimizer, original, optimizer, *args, **kwargs)

    def _step(self, optimizer: Any, original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if optimizer not in self._optimizers:
            result = original(*args, **kwargs)
            if not self._updated:  # the losses so far were the other optimizer's
                self._backward_losses = []
            return result
        if self._is_in_update:
            return original(*args, **kwargs)
        if optimizer in self._updated:
            self.end_finished_step()
        if not (self._updated or self._runner.step_begin()):
            return None
        self._is_in_update = True
        try:
            result = original(*args, **kwargs)
        finally:
            self._is_in_update = False
        self._updated.append(optimizer)
        return result
