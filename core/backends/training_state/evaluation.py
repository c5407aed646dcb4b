"""Switches the model between the weights that are trained and those that are evaluated."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

from ..interfaces.backend import Backend
from .average import WeightAverage


class _Evaluation(NamedTuple):
    """What has to be undone after an evaluation."""

    overwritten_tensors: list[Any]
    was_training: bool


class WeightSwitch:
    """The weights to evaluate are a moving average, or those of a schedule-free optimizer's `eval()`.

    The training weights come back from a copy in host memory, so an evaluation does not change one bit of
    the run, and needs no device memory.

    Args:
        backend: The framework's implementations.
        get_average: Returns the up-to-date average to evaluate, if there is one.
    """

    def __init__(self, backend: Backend, get_average: Callable[[], WeightAverage | None]) -> None:
        self._model = backend.model
        self._optimizer = backend.optimizer
        self._get_average = get_average
        self._evaluation: _Evaluation | None = None
        self._backup: list[Any] = []

    @property
    def is_evaluating(self) -> bool:
        """Whether the model holds the weights to evaluate."""
        return self._evaluation is not None

    @contextmanager
    def use_evaluation_weights(self) -> Iterator[None]:
        """Hold the weights to evaluate in the model until the block ends. Blocks may be nested."""
        if self.is_evaluating:
            yield
            return
        try:
            self._enter_evaluation()
            yield
        finally:
            self._leave_evaluation()

    @contextmanager
    def use_training_weights(self) -> Iterator[None]:
        """Suspend an evaluation, if one is open, until the block ends."""
        if not self.is_evaluating:
            yield
            return
        self._leave_evaluation()
        try:
            yield
        finally:
            self._enter_evaluation()

    def release_buffers(self) -> None:
        """Free the copy of the training weights, unless it is in use."""
        if not self.is_evaluating:
            self._backup = []

    def _enter_evaluation(self) -> None:
        average = self._get_average()
        was_training = self._optimizer.has_evaluation_mode and self._optimizer.is_training()
        tensors = [] if average is None else list(average.get_tensors().values())
        if was_training:
            tensors += [each for each in self._optimizer.get_parameters() if not self._model.is_frozen(each)]
        if tensors:
            self._model.invalidate_weight_caches()
            self._backup = self._model.stage(tensors, self._backup)
        self._evaluation = _Evaluation(tensors, was_training)
        if was_training:
            self._optimizer.set_training(False)
        if average is not None:
            average.copy_to_model()

    def _leave_evaluation(self) -> None:
        evaluation = self._evaluation
        if evaluation is None:
            return
        self._evaluation = None
        if evaluation.was_training:
            self._optimizer.set_training(True)
        if evaluation.overwritten_tensors:
            self._model.invalidate_weight_caches()
            self._model.assign(evaluation.overwritten_tensors, self._backup)
