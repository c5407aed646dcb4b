"""One `Model.fit`.

hapi has no public way to start at a later epoch, skip batches, stop before a batch or see an error. So for
the duration of the fit the driver intercepts the model's passes and the events of its callback list.
"""

from __future__ import annotations

import math
import os
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from functools import partial
from numbers import Real
from typing import Any, Protocol

import paddle

from ....core.runtime.batch_iterator import BatchIterator, get_batch_count
from ....core.runtime.checkpointer import Checkpointer
from ....core.session import create_session
from ....core.state.length_planner import DeclaredLength
from ....core.utils.patching import patch_method
from ..base import FitDriver, require_single_adapter
from ..length_check import LengthCheck
from ..options import AdapterOptions
from .private_api import ModelInternals

_SCALER_KEY = "hapi's scaler"
_SILENT_CALLBACKS = (paddle.callbacks.LRScheduler, paddle.callbacks.ModelCheckpoint)
"""hapi adds these to every fit, and they read no logs."""


class HapiCallback(Protocol):
    """The adapter, as hapi has set it up."""

    model: Any
    params: dict[str, Any]


class PaddleDriver(FitDriver):
    """Translates one fit for the runner.

    Args:
        adapter: The entry of hapi's callback list.
        options: The adapter's arguments.
        objects: The adapter's `state=`.
        on_begin: Called once the run has begun.
    """

    def __init__(
        self,
        adapter: HapiCallback,
        options: AdapterOptions,
        objects: Mapping[str, Any],
        on_begin: Callable[[], None],
    ) -> None:
        model = adapter.model
        self._internals = ModelInternals(model)
        self._adapter = adapter
        self._model = model
        self._on_begin = on_begin
        self._accumulation = self._internals.accumulation
        self._metric_names = list(adapter.params["metrics"])
        validation_names = [f"val_{name}" for name in self._metric_names if self._internals.validates]
        host = options.create_host(
            validates=self._internals.validates,
            metric_names=frozenset(self._metric_names + validation_names),
            shows_progress=bool(adapter.params["verbose"]),
            runs_deferred_actions=True,
        )
        super().__init__(options, create_session(self._internals.optimizer, model.network), host)
        self._batches = BatchIterator(self.runner)
        scaler = self._internals.create_scaler()
        own_objects = {} if scaler is None else {_SCALER_KEY: scaler}
        self._checkpointer = Checkpointer(self.runner, self._batches, {**own_objects, **objects})
        self._length_check = LengthCheck(options, self.state, "epochs= or num_iters= of Model.fit")
        self._logs_lr = False
        self._callback_list: Any = None
        self._last_batch_index = 0
        self._is_epoch_active = False
        """False while hapi goes through epochs that precede the resumed one, or follow a stop."""
        self._is_batch_a_step = False
        """Whether every batch is a step of which nothing is collected."""
        self._logs: dict[str, Any] = {}
        """Where hapi puts the training epoch's values so far."""
        self._loss_total = 0.0
        self._sample_count: int | None = None
        """The number of samples that the fit's own validation has seen; `None` outside one."""
        # hapi never resets a stop, and counts validation batches towards num_iters.
        self._max_batch_count = model.num_iters
        model.num_iters = None
        model.stop_training = False
        self.patches.add_cleanup(partial(setattr, model, "stop_training", False))
        self._internals.patch_epochs(self.patches, self._run_pass)

    def load(self, path: str | os.PathLike[str] | None, saved: Mapping[str, Any] | None) -> None:
        """Continue from the checkpoint at `path`, or else from `saved`, if either is given."""
        if path is not None:
            self._checkpointer.resume(path)
        elif saved is not None:
            self._batches.load_user_state(saved)

    def end_train_batch(self, step: int, logs: dict[str, Any]) -> None:
        """Collect a batch's loss, and end the step if the batch made the update."""
        if self._logs_lr:
            logs["lr"] = self.session.lr_controller.get_applied_lr()
        if self._is_batch_a_step:
            self.runner.step_end()
            return
        if self.runner.step_plan.needs_loss:
            self.accumulator.add_loss(sum(logs["loss"]))
        if (step + 1) % self._accumulation == 0 or step == self._last_batch_index:
            self.accumulator.end_step()

    def end_eval_batch(self, step: int, logs: Mapping[str, Any]) -> None:
        """Sum the loss over samples. hapi reports only the last batch's."""
        if self._sample_count is not None and "loss" in logs:
            self._loss_total += sum(logs["loss"]) * logs["batch_size"]
            self._sample_count += logs["batch_size"]

    def state_dict(self) -> dict[str, Any]:
        """Return the run's state."""
        if self.state.is_in_epoch:
            self.runner.add_training_metrics(self._select_scalars(self._logs))
        return self._batches.get_user_state()

    def _run_pass(
        self, original: Callable[..., Any], loader: Any, callbacks: Any, mode: str, *logs: Any
    ) -> Any:
        with self.closing_on_error:
            if self._callback_list is None and mode == "train" and self._adapter in callbacks.callbacks:
                self._begin(loader, callbacks)
            if callbacks is not self._callback_list:  # a callback's own evaluate() or predict()
                return original(loader, callbacks, mode, *logs)
            if not self._is_epoch_active:
                return self._logs
            return (self._train if mode == "train" else self._evaluate)(original, loader)

    def _begin(self, loader: Any, callbacks: Any) -> None:
        runner = self.runner
        adapter = self._adapter
        self._callback_list = callbacks
        adapters = (each for each in callbacks.callbacks if isinstance(each, type(adapter)))
        require_single_adapter(adapters, "PaddleCallback")
        callbacks.callbacks.sort(key=lambda each: each is not adapter)  # the others may save its state
        for event in ("on_begin", "on_end", "on_epoch_begin", "on_epoch_end"):
            patch_method(callbacks, event, partial(self._forward_event, event))
        if "lr" not in self._metric_names:
            adapter.params["metrics"].append("lr")  # the progress bar and the loggers share this list
            self._logs_lr = any(type(each) not in _SILENT_CALLBACKS for each in callbacks.callbacks[1:])
        runner.update_host(length=self._get_length(get_batch_count(loader)))
        runner.begin()
        self._on_begin()
        self._length_check.check_plan()
        if self.session.lr_controller.schedules.schedules:  # then the optimizer has no scheduler to step
            self._remove_scheduler_callback()
        if runner.step_plan.needs_predictions:
            self._internals.patch_loss(self.patches, self._collect_predictions)
        if runner.ctx.resumed and not self._batches.is_resumed_from_file:
            # hapi's sampler shuffles by its own count of epochs.
            self.session.backend.data.load_loader_order(loader, self.state.position.epoch)
        self._enter_epoch(0)

    def _forward_event(self, event: str, original: Callable[..., None], first: Any, logs: Any = None) -> None:
        """Act on an event, then pass it to the callbacks, unless it belongs to an epoch that is skipped."""
        with self.closing_on_error:
            is_fit_end = event == "on_end" and first == "train"
            if event == "on_epoch_begin":
                self._end_epoch()
                self.runner.run_deferred_actions()
                self._enter_epoch(first)
            elif is_fit_end:
                self._end()
            elif event == "on_end" or (event == "on_epoch_end" and not self._internals.validates):
                self._end_epoch()
            elif event == "on_begin":
                self._is_epoch_active &= not self.state.is_stopping  # no validation follows a stop
            has_no_batch = event == "on_epoch_end" and not self._logs  # callbacks expect a batch's values
            if is_fit_end or (self._is_epoch_active and not has_no_batch):
                original(first, logs)
            if not self.state.is_in_epoch:  # only now, so that a checkpoint has what hapi's callbacks did
                self.runner.run_deferred_actions()

    def _enter_epoch(self, epoch: int) -> None:
        is_over = not self.state.has_epoch_to_run
        self._is_epoch_active = epoch >= self.state.position.epoch and not is_over
        self._model.stop_training |= is_over
        if self._is_epoch_active:
            self._logs = {}

    def _train(self, run_pass: Callable[..., Any], loader: Any) -> Any:
        self.session.lr_controller.sync()  # hapi's plateau callback writes a rate, but does not apply it
        size = get_batch_count(loader)
        count = None if size is None else max(0, size - self.state.batch_cursor.skip_count)
        self._last_batch_index = (count or 0) - 1
        collects_values = self.runner.step_plan.needs_loss or self.accumulator.counters
        self._is_batch_a_step = self._accumulation == 1 and not collects_values
        self._batches.mark_epoch_start()
        batches = self._batches.iterate(loader)
        counted = map(self.accumulator.count_batch, batches) if self.accumulator.counters else batches
        logs = run_pass(_RemainingBatches(counted, count), self._callback_list, "train", self._logs)
        self.runner.add_training_metrics(self._select_scalars(logs))
        if not self.state.position.data_done:  # the resume that finishes this epoch steps the scheduler
            self._remove_scheduler_callback()
        return logs

    def _evaluate(self, run_pass: Callable[..., Any], loader: Any) -> Any:
        self._loss_total = 0.0
        self._sample_count = 0
        with self.session.evaluation():
            logs = run_pass(loader, self._callback_list, "eval", {})
        metrics = self._select_scalars(logs)
        if self._sample_count:
            metrics["loss"] = self._loss_total / self._sample_count
        self._sample_count = None
        self.runner.eval_end({f"val_{name}": value for name, value in metrics.items()})
        return logs

    def _end_epoch(self) -> None:
        self.runner.epoch_end(interrupted=self._model.stop_training)
        self._model.stop_training |= not self.state.has_epoch_to_run

    def _end(self) -> None:
        self._end_epoch()
        self._length_check.check_end()
        self.runner.end()
        self.close()

    def _remove_scheduler_callback(self) -> None:
        """Remove hapi's callback that steps the optimizer's own scheduler."""
        callbacks = self._callback_list.callbacks
        callbacks[:] = [each for each in callbacks if type(each) is not paddle.callbacks.LRScheduler]

    def _select_scalars(self, logs: Mapping[str, Any]) -> dict[str, Any]:
        """Return the metrics that are single numbers. hapi's `loss` is a list."""
        values = ((name, logs.get(name)) for name in self._metric_names)
        return {name: v for name, v in values if isinstance(v, Real) or getattr(v, "size", None) == 1}

    def _get_length(self, batch_count: int | None) -> DeclaredLength:
        epochs = self._adapter.params["epochs"]
        limit = self._max_batch_count
        if not batch_count:
            return self.options.get_length(epochs, limit)
        size = math.ceil(batch_count / self._accumulation)
        if limit is not None:
            epochs = None
            limit = limit // batch_count * size + limit % batch_count // self._accumulation
        length = self.options.get_length(epochs, limit, ((0, size),))
        if skip_count := self.state.batch_cursor.skip_count:
            remaining_steps = math.ceil(max(0, batch_count - skip_count) / self._accumulation)
            return replace(length, remaining_steps=remaining_steps)
        return length

    def _collect_predictions(self, compute_loss: Callable[..., Any], *outputs_and_labels: Any) -> Any:
        if self._model.mode == "train":
            self.runner.add_predictions(outputs_and_labels[0].detach(), outputs_and_labels[-1])
        return compute_loss(*outputs_and_labels)


class _RemainingBatches:
    """The batches that an epoch has left. hapi updates on the last one, which it finds by `len`."""

    def __init__(self, batches: Iterator[Any], count: int | None) -> None:
        self._batches = batches
        self._count = count

    def __iter__(self) -> Iterator[Any]:
        return self._batches

    def __len__(self) -> int:
        if self._count is None:
            raise TypeError("hapi can accumulate gradients only over a loader that has a length.")
        return self._count
