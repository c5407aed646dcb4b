"""Where in its data a run starts, and at which step it ends.

`Trainer` derives both from the step count alone. That is wrong after a change of the batch size, the
accumulation or the number of ranks, and for a dataset with no length that has been read more than once.
"""

from __future__ import annotations

import math
from dataclasses import replace
from typing import Any

from transformers.trainer_utils import has_length

from ....core.state.length_planner import DeclaredLength
from ....core.state.position import Position
from ..options import AdapterOptions
from .private_api import LoopVariables


class EpochPlan:
    """The trainer's epochs, laid out from a saved position.

    Args:
        trainer: The trainer.
        loop: The variables of its training loop.
        position: The position at which the run starts.
        step: The number of steps done.
        sample_count: The number of samples that those steps consumed in the open epoch, over all ranks.
    """

    def __init__(
        self, trainer: Any, loop: LoopVariables, position: Position, step: int, sample_count: int
    ) -> None:
        args = trainer.args
        self._accumulation = args.gradient_accumulation_steps
        self._samples_per_step = trainer.get_total_train_batch_size(args)
        self._size = loop.num_update_steps_per_epoch if has_length(loop.train_dataloader) else None
        self._is_mid_epoch = position.is_epoch_open and not position.data_done
        self._first_step = step
        """The step at which the present epoch would have begun, had all its steps been of this size."""
        if self._is_mid_epoch and not args.ignore_data_skip:
            step_count = sample_count // self._samples_per_step
            self._first_step -= step_count if self._size is None else min(step_count, self._size - 1)
        self._start_step = step
        self.last_step: float = self._first_step + (self._size or math.inf)
        """The step count at the end of the present epoch."""
        self._epochs: float | None = None
        self.step_offset = 0
        """The step that the trainer's own curve expects at this position, minus the real step."""
        if self._size is not None and args.max_steps < 0 and not args.ignore_data_skip:
            self._epochs = args.num_train_epochs
            self.step_offset = (position.epoch + position.data_done) * self._size - self._first_step
        self.max_steps = max(0, trainer.state.max_steps - self.step_offset)

    def get_length(self, options: AdapterOptions) -> DeclaredLength:
        """Return the run's length. Call it before the first epoch."""
        if self._size is None:
            return options.get_length(None, self.max_steps)
        epochs = None if self._epochs is None else math.ceil(self._epochs)
        limit = self.max_steps if epochs is None or epochs != self._epochs else None
        length = options.get_length(epochs, limit, ((0, self._size),))
        remaining_steps = int(self.last_step) - self._start_step if self._is_mid_epoch else None
        return replace(length, remaining_steps=remaining_steps)

    def begin_epoch(self, step: int) -> None:
        """A new epoch begins after `step` steps."""
        self._first_step = step
        self.last_step = step + (self._size or math.inf)

    def get_batch_count(self, step: int) -> int:
        """Return the number of batches that this rank has consumed in the epoch after `step` steps."""
        return int((step - self._first_step) * self._accumulation)

    def get_sample_count(self, step: int) -> int:
        """Return the number of samples that all ranks have consumed in the epoch after `step` steps."""
        return int((step - self._first_step) * self._samples_per_step)
