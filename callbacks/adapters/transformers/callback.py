"""The adapter for transformers' `Trainer`."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import ExitStack
from functools import partial, update_wrapper
from importlib import import_module
from importlib.util import find_spec
from typing import Any

from ....core.durations import DurationLike
from ....core.state.host_info import NewGroups
from ....core.state.length_planner import DeclaredLength
from ....core.utils.errors import create_import_error
from ....core.utils.patching import run_at_next_call
from ....core.utils.storage import is_url, open_local_path
from ...config.normalization import CallbackEntries
from ..base import require_single_adapter
from ..options import AdapterOptions
from ..step_accumulator import BatchCounter
from .base_rates import DeclaredGroups
from .private_api import find_trainer, find_training_loop

_BASES = [import_module("transformers").TrainerCallback] if find_spec("transformers") else []


class TransformersCallback(*_BASES):  # type: ignore[misc]
    """Runs callbacks under `Trainer.train`, and keeps their state in the trainer's checkpoints.

    Args:
        callbacks: Callbacks and config entries.
        length: A duration such as "10B tokens". The run ends there, or at the trainer's limit if earlier.
        steps: The number of updates that schedules plan for, in place of the trainer's.
        steps_per_epoch: The number of updates in an epoch, for a dataset that has no length.
        lr: The learning rate, in place of `args.learning_rate`.
        new_groups: Whether the rate of a group that is added mid-run is its "peak" or its "current" rate.
        samples: Returns the number of samples in a batch, which is the model's dict of inputs.
        tokens: Returns the number of tokens in a batch.

    Raises:
        ValueError: A value is out of range.
        TypeError: An entry is not a callback, or a function has the wrong signature.
        ImportError: transformers is not installed.
    """

    def __init__(
        self,
        callbacks: CallbackEntries = (),
        *,
        length: DurationLike | None = None,
        steps: int | None = None,
        steps_per_epoch: int | None = None,
        lr: float | None = None,
        new_groups: NewGroups | None = None,
        samples: BatchCounter | None = None,
        tokens: BatchCounter | None = None,
    ) -> None:
        if not _BASES:
            raise create_import_error("transformers", "transformers")
        self.options = AdapterOptions(
            callbacks,
            DeclaredLength(steps=steps, steps_per_epoch=steps_per_epoch),
            length=length,
            lr=lr,
            new_groups=new_groups,
            samples=samples,
            tokens=tokens,
        )
        self.callbacks = self.options.callbacks
        self._driver: Any = None
        self._declared_groups: DeclaredGroups | None = None

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_driver": None}

    def on_init_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        trainer = find_trainer("__init__")[0]
        trainer.train = update_wrapper(partial(self._train, trainer, trainer.train), trainer.train)

    def on_train_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        from .driver import TrainDriver  # imports torch

        trainer, loop = find_training_loop()
        adapters = [each for each in trainer.callback_handler.callbacks if isinstance(each, type(self))]
        require_single_adapter(adapters, "TransformersCallback")
        retry_state = None
        if self._driver is not None:
            self._driver.close()
            retry_state = self._driver.get_retry_state(trainer)
            self._driver = None
        self._driver = TrainDriver(trainer, loop, self.options, self._declared_groups, retry_state)

    def on_step_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if not self._driver.runner.step_begin():
            self._driver.cancel_step()

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._driver.end_step()

    def on_epoch_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._driver.note_epoch_end()

    def _train(
        self,
        trainer: Any,
        train: Callable[..., Any],
        /,
        resume_from_checkpoint: Any = None,
        *args: Any,
        **kwargs: Any,
    ) -> Any:
        """Wraps `Trainer.train`, for what has to precede the load of a checkpoint."""

        def read_declared_groups() -> None:
            if (
                self._driver is None
                or self._driver.session.backend.optimizer.wrapper is not trainer.optimizer
            ):
                self._declared_groups = DeclaredGroups.from_optimizer(trainer.optimizer)

        self._declared_groups = None
        with ExitStack() as stack:
            if not trainer.is_deepspeed_enabled:  # it loads the optimizer earlier
                load = "_load_optimizer_and_scheduler"
                stack.callback(run_at_next_call(trainer, load, read_declared_groups, before=True))
            if isinstance(resume_from_checkpoint, str) and is_url(resume_from_checkpoint):
                resume_from_checkpoint = str(stack.enter_context(open_local_path(resume_from_checkpoint)))
            return train(resume_from_checkpoint, *args, **kwargs)
