"""The private parts of `Trainer` that the adapter depends on, since callbacks get no reference to it."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from ....core.utils.introspection import get_class_names
from ....core.utils.patching import require_attributes

_REQUIRED_ATTRIBUTES = (
    "_created_lr_scheduler",
    "_evaluate",
    "_finalize_training",
    "_get_output_dir",
    "_load_rng_state",
    "_maybe_log_save_evaluate",
    "_save",
    "_run_epoch",
    "_save_checkpoint",
    "_train_batch_size",
    "get_resumed_dataloader",
)


class LoopVariables(NamedTuple):
    """The local variables of `Trainer._inner_training_loop` at `on_train_begin`."""

    model: Any
    """The model in its wrappers, such as DDP."""
    train_dataloader: Any
    num_update_steps_per_epoch: int
    steps_in_epoch: int
    """The number of batches in an epoch."""
    resume_from_checkpoint: Any
    trial: Any
    ignore_keys_for_eval: list[str] | None
    start_time: float


def find_trainer(function_name: str) -> tuple[Any, Mapping[str, Any]]:
    """Return the `Trainer` whose method `function_name` is on the call stack, and that method's variables."""
    frame = inspect.currentframe()
    while frame is not None:
        if frame.f_code.co_name == function_name:
            variables = dict(frame.f_locals)
            if "Trainer" in get_class_names(variables.get("self")):
                return variables["self"], variables
        frame = frame.f_back
    raise _create_version_error(f"a call from Trainer.{function_name}")


def find_training_loop() -> tuple[Any, LoopVariables]:
    """From `on_train_begin`: return the `Trainer` and the variables of its loop."""
    trainer, variables = find_trainer("_inner_training_loop")
    require_attributes(trainer, _REQUIRED_ATTRIBUTES, "transformers", "transformers")
    if missing := [name for name in LoopVariables._fields if name not in variables]:
        raise _create_version_error(f"the variable {missing[0]} in Trainer._inner_training_loop")
    return trainer, LoopVariables(*(variables[name] for name in LoopVariables._fields))


def run_epoch(
    run: Callable[..., None], loop: LoopVariables, loader: Any, epoch: int, skip_count: int
) -> None:
    """Call `run`, the trainer's `_run_epoch`. `loader` omits the epoch's first `skip_count` batches."""
    variables = loop._replace(train_dataloader=loader)._asdict()
    run(**variables, epoch=epoch, epochs_trained=epoch, steps_trained_in_current_epoch=skip_count)


def run_due_actions(trainer: Any, loop: LoopVariables) -> None:
    """Have the trainer log, evaluate and save, as far as the flags in `trainer.control` request it."""
    trainer._maybe_log_save_evaluate(
        trainer._tr_loss,
        None,
        loop.model,
        loop.trial,
        int(trainer.state.epoch),
        loop.ignore_keys_for_eval,
        loop.start_time,
    )


def _create_version_error(missing: str) -> RuntimeError:
    return RuntimeError(
        f"TransformersCallback needs {missing}, and did not find it. Install the version of transformers "
        "that the extra epochend[transformers] specifies, and use a Trainer that keeps its training loop."
    )
