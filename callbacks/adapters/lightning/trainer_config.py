"""What a Trainer's settings imply for the run."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from ....core import Callback
from ....core.state.length_planner import DeclaredLength
from ....core.utils.errors import InvalidArgumentError
from ....core.utils.introspection import get_class_names
from ....core.utils.validation import validate_integer
from ..options import AdapterOptions

_DEFAULT_MAX_EPOCHS = 1000


def find_callback(trainer: Any, class_name: str) -> Any:
    """Return the trainer's callback of the class with this name, from either Lightning package, or `None`."""
    return next((each for each in trainer.callbacks if class_name in get_class_names(each)), None)


def select_callbacks(trainer: Any, callbacks: list[Callback]) -> list[Callback]:
    """`fast_dev_run` is too short for a warm-up, and must leave no checkpoint for the real run to find."""
    is_trial = trainer.fast_dev_run
    return [each for each in callbacks if not (is_trial and (each.sits_out_trials or each.acts_outside))]


def saves_on_exception(trainer: Any) -> bool:
    """Return whether a checkpoint may be written in the middle of a batch."""
    has_option = any(getattr(each, "save_on_exception", False) for each in trainer.checkpoint_callbacks)
    return has_option or find_callback(trainer, "OnExceptionCheckpoint") is not None


# Optimizers and schedulers


def parse_optimizer_indices(optimizer: int | Sequence[int] | None) -> list[int] | None:
    """Return the adapter's `optimizer=` as a list."""
    if optimizer is None:
        return None
    entries = optimizer if isinstance(optimizer, list | tuple) else [optimizer]
    indices = [validate_integer(each, "optimizer") for each in entries]
    if not indices or len(set(indices)) < len(indices):
        message = f"optimizer must be an index or a list of different indices; got {optimizer!r}."
        raise InvalidArgumentError("optimizer", message)
    return indices


def select_optimizers(trainer: Any, indices: list[int] | None) -> list[Any]:
    """Return the trainer's optimizers with these indices, or its only one."""
    count = len(trainer.optimizers)
    if (indices is None and count != 1) or max(indices or [0]) >= count:
        raise ValueError(
            f"The module has {count} optimizers, and LightningCallback got optimizer={indices}. If they step "
            "together, pass optimizer=[0, 1]. Otherwise give each an adapter of its own, with optimizer=0, "
            "optimizer=1 and so on."
        )
    return [trainer.optimizers[index] for index in indices or [0]]


def require_optimizers(trainer: Any, optimizers: list[Any]) -> None:
    """Raise `ValueError` if the trainer no longer uses `optimizers`."""
    if any(each not in trainer.optimizers for each in optimizers):
        raise ValueError(
            "The trainer's optimizer was replaced during the fit, and LightningCallback would keep setting "
            "the old one's rate. Give each optimizer a fit of its own, with a new Trainer."
        )


def find_schedulers(trainer: Any, optimizers: list[Any]) -> list[Any]:
    """Return Lightning's schedulers on `optimizers`. One that it creates later is given by name."""
    schedulers = [config.scheduler for config in trainer.lr_scheduler_configs]
    names = ["StochasticWeightAveraging"] if find_callback(trainer, "StochasticWeightAveraging") else []
    return [*(each for each in schedulers if each.optimizer in optimizers), *names]


def describe_scheduler(scheduler: Any) -> str:
    """Return how an error refers to an entry of `find_schedulers`."""
    return (
        scheduler
        if isinstance(scheduler, str)
        else f"The {type(scheduler).__name__} from configure_optimizers"
    )


def remove_finder_marker(trainer: Any, optimizers: list[Any]) -> None:
    """`LearningRateFinder` discards its scheduler, but leaves torch's marker of one on the optimizer."""
    if find_callback(trainer, "LearningRateFinder"):
        for optimizer in optimizers:
            vars(optimizer.step).pop("_wrapped_by_lr_sched", None)


def require_restored_step(trainer: Any, step: int) -> None:
    """Raise `ValueError` if a finder's own restore has replaced the resume from `step`."""
    finder = find_callback(trainer, "LearningRateFinder") or find_callback(trainer, "BatchSizeFinder")
    if finder and step and not trainer.global_step:
        raise ValueError(
            f"With {type(finder).__name__} among the callbacks, Lightning has not restored the optimizer "
            "and the step count from the checkpoint. Leave the finder out when you resume."
        )


# The run's length


def has_default_length(trainer: Any) -> bool:
    """Return whether the limits are those that Lightning sets if the user gives none."""
    return bool(trainer.max_epochs == _DEFAULT_MAX_EPOCHS and trainer.max_steps < 0)


def get_batch_count(trainer: Any) -> int | None:
    """Return the number of batches in an epoch, if it is known."""
    count = trainer.num_training_batches
    if count == math.inf and isinstance(trainer.limit_train_batches, int):
        count = trainer.limit_train_batches
    return count if 0 < count < math.inf else None


def get_length(
    trainer: Any, options: AdapterOptions, optimizer_count: int, skipped_count: int = 0
) -> DeclaredLength:
    """Return the run's length. `estimated_stepping_batches` is wrong if the accumulation changes.

    Args:
        trainer: The trainer.
        options: The adapter's arguments.
        optimizer_count: The number of optimizers that the adapter serves.
        skipped_count: The number of the present epoch's batches that a resumed run skips.
    """
    epochs = trainer.max_epochs if trainer.max_epochs >= 0 else None
    limit = math.ceil(trainer.max_steps / optimizer_count) if trainer.max_steps >= 0 else None
    if limit is not None and len(trainer.optimizers) > optimizer_count:  # it counts every optimizer's updates
        epochs = None
        limit = None
    scheduler = find_callback(trainer, "GradientAccumulationScheduler")
    accumulations = {0: 1, **scheduler.scheduling} if scheduler else {0: trainer.accumulate_grad_batches}
    sizes: tuple[tuple[int, int], ...] = ()
    remaining_steps = None
    if batch_count := get_batch_count(trainer):
        sizes = tuple((epoch, math.ceil(batch_count / size)) for epoch, size in sorted(accumulations.items()))
        if skipped_count and not scheduler and not options.length.steps_per_epoch:
            remaining_steps = max(0, sizes[0][1] - skipped_count // trainer.accumulate_grad_batches)
    return replace(
        options.get_length(epochs, limit, sizes),
        remaining_steps=remaining_steps,
        reloads_data=trainer.reload_dataloaders_every_n_epochs > 0,
    )


def restore_accumulation(trainer: Any) -> None:
    """Lightning sets a scheduled accumulation when an epoch starts, which a resumed epoch does not."""
    if scheduler := find_callback(trainer, "GradientAccumulationScheduler"):
        trainer.accumulate_grad_batches = scheduler.get_accumulate_grad_batches(trainer.current_epoch)


# Validation and ranks


def validates_inside_steps(trainer: Any) -> bool:
    """Return whether a validation may fall between two batches of one step."""
    accumulation = trainer.accumulate_grad_batches
    interval = getattr(trainer, "val_check_batch", None)
    if accumulation == 1 or not trainer.enable_validation:
        return False
    if interval is None or trainer.check_val_every_n_epoch is None:
        return True
    return bool(interval < trainer.num_training_batches and interval % accumulation)


def get_rank_restriction(trainer: Any, connected_count: int) -> str | None:
    """Return why the ranks, of which `connected_count` can be reached, cannot act together, with the fix."""
    if trainer.world_size > connected_count:
        return "this strategy does not join them by torch.distributed. Use one such as ddp."
    if connected_count > 1 and trainer.enable_validation and getattr(trainer, "val_check_batch", 0) is None:
        return "with val_check_interval as a time each validates by its own clock. Give it in batches."
    return None
