"""Records and prints each epoch's training accuracy."""

from __future__ import annotations

import math
import sys
from collections.abc import Mapping
from typing import Any

from ...core import Callback, Context
from ...core.utils.introspection import get_package_names
from ...core.utils.validation import to_float
from .loss_monitor import print_epoch_summary

_MAX_BUFFERED_BATCHES = 128
_MAX_BUFFERED_LABELS = 1 << 18


class AccuracyMonitor(Callback):
    """Records each epoch's fraction of correct predictions in `accuracies` and as the metric "accuracy".

    Outputs have one score for each class along their last axis. Labels are one-hot or indices, and negative
    indices are ignored. The counts stay on the device until the epoch ends.

    Args:
        show: If false, nothing is printed.
        name: Distinguishes two callbacks of this class.
    """

    setting_names = ("show",)
    acts_outside = True
    lockstep = True
    metric_lockstep = True
    reads_epoch_loss = False

    def __init__(self, show: bool = True, *, name: str | None = None) -> None:
        self.show = show
        self.name = name
        self.accuracies: list[float] = []
        """The accuracy of each epoch since the run began or resumed."""
        self._counter = _PredictionCounter()
        self._has_predictions = False

    def prepare(self, ctx: Context) -> None:
        ctx.use_predictions()

    def begin(self, ctx: Context) -> None:
        self.accuracies = []
        self._has_predictions = False
        if ctx.rank:
            self._counter = _PredictionCounter()

    def step_end(self, ctx: Context) -> None:
        for outputs, labels in ctx.predictions:
            self._counter.add_batch(outputs, labels)
            self._has_predictions = True
        if not self._has_predictions and ctx.held_loss is not None:
            raise ValueError(
                "AccuracyMonitor got no predictions. In a loop, call step_end(loss, outputs=, labels=); "
                'under Lightning, have training_step return {"loss": ..., "outputs": ..., "labels": ...}.'
            )

    def epoch_metrics(self, ctx: Context) -> Mapping[str, float]:
        self.before_checkpoint(ctx)
        correct_count, total_count = self._counter.read_counts()
        self._counter = _PredictionCounter()
        return {"accuracy": correct_count / total_count} if total_count else {}

    def epoch_end(self, ctx: Context) -> None:
        if "accuracy" in ctx.metrics:
            self.accuracies.append(ctx.metrics["accuracy"])
            if self.show:
                print_epoch_summary(ctx, {"accuracy": ctx.metrics["accuracy"]})

    def before_checkpoint(self, ctx: Context) -> None:
        # Only the state of rank 0 is saved, so the counts of all ranks move there.
        totals = ctx.session.communicator.sum(self._counter.read_counts())
        self._counter = _PredictionCounter(*map(round, totals)) if ctx.rank == 0 else _PredictionCounter()

    def state_dict(self) -> dict[str, Any]:
        correct_count, total_count = self._counter.read_counts()
        return {"right": correct_count, "total": total_count}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._counter = _PredictionCounter(state["right"], state["total"])


class _PredictionCounter:
    """Counts predictions with the operations that torch, paddle and NumPy have in common.

    A reduction costs twice as much as a comparison, so the masks of equally shaped batches are buffered and
    reduced together.
    """

    def __init__(self, correct_count: int = 0, total_count: int = 0) -> None:
        self._correct_count: Any = correct_count
        self._total_count: Any = total_count
        self._correct_masks: list[Any] = []
        self._valid_masks: list[Any] = []
        self._shapes: tuple[Any, Any] | None = None
        """The shapes of the outputs and the labels of the buffered batches."""
        self._capacity = 1

    def add_batch(self, outputs: Any, labels: Any) -> None:
        """Count one batch, with no wait for the device."""
        output_shape: Any = getattr(outputs, "shape", ())
        label_shape: Any = getattr(labels, "shape", ())
        if (output_shape, label_shape) != self._shapes:
            _validate_shapes(tuple(output_shape), tuple(label_shape))
            self._reduce_masks()
            self._shapes = (output_shape, label_shape)
            label_count = max(1, math.prod(output_shape[:-1]))
            self._capacity = min(_MAX_BUFFERED_BATCHES, _MAX_BUFFERED_LABELS // label_count)
        predicted = outputs.argmax(-1)
        if len(label_shape) == len(output_shape):
            labels = labels.squeeze(-1) if label_shape[-1] == 1 else labels.argmax(-1)
        if hasattr(labels, "astype"):  # paddle compares only equal types
            labels = labels.astype(predicted.dtype)
        self._correct_masks.append(predicted == labels)
        self._valid_masks.append(labels >= 0)
        if len(self._valid_masks) >= self._capacity:
            self._reduce_masks()

    def read_counts(self) -> tuple[int, int]:
        """The numbers of correct and of all counted predictions. It waits for the device."""
        self._reduce_masks()
        return int(to_float(self._correct_count, "A count")), int(to_float(self._total_count, "A count"))

    def _reduce_masks(self) -> None:
        if self._valid_masks:
            self._correct_count = self._correct_count + _concatenate(self._correct_masks).sum()
            self._total_count = self._total_count + _concatenate(self._valid_masks).sum()
            self._correct_masks.clear()
            self._valid_masks.clear()


def _concatenate(arrays: list[Any]) -> Any:
    first = arrays[0]
    if len(arrays) == 1:
        return first
    if frameworks := get_package_names(first) & {"torch", "paddle"}:
        return sys.modules[min(frameworks)].concat(arrays)
    return first.__array_namespace__().concat(arrays)


def _validate_shapes(output_shape: tuple[int, ...], label_shape: tuple[int, ...]) -> None:
    has_classes = len(output_shape) >= 2 and output_shape[-1] >= 2
    if not has_classes or label_shape not in (output_shape, output_shape[:-1], (*output_shape[:-1], 1)):
        raise ValueError(
            "AccuracyMonitor needs outputs with a score for each of two or more classes along the last "
            "axis, and labels that are one-hot or one index for each; got the shapes "
            f"{list(output_shape)} and {list(label_shape)}."
        )
