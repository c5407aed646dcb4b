"""The adapter for paddle's `Model.fit`."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any

from ....core.durations import DurationLike
from ....core.state import schema
from ....core.state.length_planner import DeclaredLength
from ....core.utils.errors import create_import_error
from ...config.normalization import CallbackEntries
from ..options import AdapterOptions, LogFunction
from ..step_accumulator import BatchCounter

if TYPE_CHECKING:
    from .driver import PaddleDriver


class PaddleCallback:
    """Runs callbacks under `Model.fit`. It has the methods of paddle's `Callback`, without importing paddle.

    Args:
        callbacks: Callbacks and config entries.
        steps: The run's updates, for a loader with no length.
        steps_per_epoch: An epoch's updates, for a loader with no length.
        length: The whole run's length as a duration, such as "10B tokens" or "8 h".
        resume: A checkpoint for the next fit to continue from.
        state: Further objects that training changes, each with `state_dict` and `load_state_dict`.
        lr: The learning rate, for when the optimizer's may come from a checkpoint.
        samples: Returns a batch's number of samples.
        tokens: Returns a batch's number of tokens.
        log: Receives `(name, value)` for each value that is logged.

    Raises:
        ValueError: An argument is out of range.
        TypeError: An entry of `callbacks` or a function has the wrong type.
        ImportError: paddle is not installed.
    """

    def __init__(
        self,
        callbacks: CallbackEntries = (),
        *,
        steps: int | None = None,
        steps_per_epoch: int | None = None,
        length: DurationLike | None = None,
        resume: str | os.PathLike[str] | None = None,
        state: Mapping[str, Any] | None = None,
        lr: float | None = None,
        samples: BatchCounter | None = None,
        tokens: BatchCounter | None = None,
        log: LogFunction | None = None,
    ) -> None:
        if find_spec("paddle") is None:
            proviso = ", with Python 3.13: paddle has no later build"
            raise create_import_error("paddlepaddle", "paddle", proviso)
        declared = DeclaredLength(steps=steps, steps_per_epoch=steps_per_epoch)
        self.options = AdapterOptions(
            callbacks, declared, length=length, lr=lr, samples=samples, tokens=tokens, log=log
        )
        self.callbacks = self.options.callbacks
        self.model: Any = None
        self.params: dict[str, Any] = {}
        self._objects = dict(state or {})
        self._resume = resume
        self._saved: Mapping[str, Any] | None = None
        self._driver: PaddleDriver | None = None

    def state_dict(self) -> dict[str, Any]:
        """Return the run's state as plain data, to keep beside what `Model.save` writes."""
        if self._saved is not None:
            return dict(self._saved)
        if self._driver is None:
            raise RuntimeError("There is no run to save yet. Call state_dict() during or after Model.fit.")
        return self._driver.state_dict()

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Make the next fit continue from a saved state. That fit's `epochs` is the whole run's."""
        schema.check(state, "The saved state")
        self._saved = state

    def set_model(self, model: Any) -> None:
        self.model = model

    def set_params(self, params: dict[str, Any]) -> None:
        self.params = params

    def on_train_begin(self, logs: Any = None) -> None:
        from .driver import PaddleDriver

        if self._driver is not None:
            self._driver.close()
        driver = PaddleDriver(self, self.options, self._objects, self._clear_resume)
        self._driver = driver
        with driver.closing_on_error:
            driver.load(self._resume, self._saved)
        vars(self).update(on_train_batch_end=driver.end_train_batch, on_eval_batch_end=driver.end_eval_batch)

    def _clear_resume(self) -> None:
        """The run has begun. A fit that was rejected before that can be tried again."""
        self._resume = None
        self._saved = None

    def _ignore_event(self, step: Any = None, logs: Any = None) -> None:
        """The driver gets the other events from hapi's callback list, ahead of every callback."""

    on_train_batch_begin: Callable[..., None] = _ignore_event
    on_train_batch_end = on_train_end = on_epoch_begin = on_epoch_end = _ignore_event
    on_eval_begin = on_eval_end = on_eval_batch_begin = on_eval_batch_end = _ignore_event
    on_predict_begin = on_predict_end = on_predict_batch_begin = on_predict_batch_end = _ignore_event
