"""A complete training loop over `LoopHook`."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from typing import Any

from ...core.runtime.batch_iterator import get_batch_count
from ..config.normalization import CallbackEntries
from .loop import LoopHook


class _ValidatingHook(LoopHook):
    """Knows whether its loop validates, so that a monitor that is never produced is reported early."""

    def declare_validation(self, validates: bool) -> None:
        self._runner.update_host(validates=validates)


def fit[Batch](
    train_step: Callable[[Batch], Any],
    data: Iterable[Batch],
    optimizer: Any,
    callbacks: CallbackEntries = (),
    *,
    epochs: int | None = None,
    validate: Callable[[], Mapping[str, Any]] | None = None,
    **options: Any,
) -> LoopHook:
    """Train over `data`, and return the hook.

    Args:
        train_step: Makes one update on a batch, and returns its loss.
        data: The batches of one epoch.
        optimizer: As for `LoopHook`.
        callbacks: Callbacks and config entries.
        epochs: The whole run's epochs.
        validate: Returns the metrics after each epoch. It runs inside `hook.evaluation()`.
        **options: Further arguments of `LoopHook`.

    Raises:
        ValueError: The run has no length.
        TypeError: `train_step` or `validate` is not callable.
    """
    if epochs is None and options.get("steps") is None and options.get("length") is None:
        raise ValueError("fit needs the run's length. Give epochs= or steps=.")
    if not callable(train_step) or not (validate is None or callable(validate)):
        raise TypeError(
            f"train_step and validate must be functions; got {train_step!r:.80} and {validate!r:.80}."
        )
    options = {"steps_per_epoch": get_batch_count(data) or None, **options}
    hook = _ValidatingHook(optimizer, callbacks, epochs=epochs, **options)
    hook.declare_validation(validate is not None)
    with hook:
        for _ in hook.epochs():
            for batch in hook.batches(data):
                hook.step_end(train_step(batch))
            if validate is not None and hook.ctx.stop_cause is None:
                with hook.evaluation():
                    metrics = validate()
                hook.eval_end(metrics)
    return hook
