"""Collects each training batch's loss, counts and predictions, which no hook of `Trainer` receives."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

from ....core.runtime.runner import Runner
from ..step_accumulator import StepAccumulator


class BatchCollector:
    """Its `training_step` is a patch for the trainer's."""

    def __init__(self, trainer: Any, runner: Runner, accumulator: StepAccumulator) -> None:
        self._runner = runner
        self._accumulator = accumulator
        self._label_name = next(iter(trainer.label_names), "labels")
        self._predicts_next_token = _is_causal_language_model(trainer.model)

    def training_step(
        self, original: Callable[..., Any], model: Any, inputs: Any, *args: Any, **kwargs: Any
    ) -> Any:
        """Run one batch. The loss that `Trainer` returns is the batch's share of the step's loss."""
        plan = self._runner.step_plan
        self._accumulator.count_batch(inputs)
        if plan.needs_predictions and isinstance(inputs, Mapping) and self._label_name in inputs:
            labels = inputs[self._label_name]
            with model.register_forward_hook(lambda _, __, outputs: self._add_predictions(outputs, labels)):
                loss = original(model, inputs, *args, **kwargs)
        else:
            loss = original(model, inputs, *args, **kwargs)
        if plan.needs_loss:
            self._accumulator.add_loss(loss)
        return loss

    def _add_predictions(self, outputs: Any, labels: Any) -> None:
        logits = _find_logits(outputs)
        if logits is None:
            return
        logits = logits.detach()
        labels = labels.to(logits.device)
        if self._predicts_next_token and logits.shape[:-1] == labels.shape:
            logits = logits[..., :-1, :]
            labels = labels[..., 1:]
        self._runner.add_predictions(logits, labels)


def _find_logits(outputs: Any) -> Any:
    if isinstance(outputs, Mapping):
        return outputs.get("logits")
    candidates = outputs if isinstance(outputs, tuple | list) else [outputs]
    return next((each for each in candidates if getattr(each, "ndim", 0) >= 2), None)


def _is_causal_language_model(model: Any) -> bool:
    """Such a model takes labels that are not shifted: position i predicts label i + 1."""
    can_generate = hasattr(model, "can_generate") and model.can_generate()
    return bool(can_generate and not getattr(model.config, "is_encoder_decoder", False))
