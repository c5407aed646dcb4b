"""Lightning's position in a fit, as the adapter saves and restores it."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple, TypedDict


class FitPosition(TypedDict):
    """The entry "lightning" of the run's state."""

    epoch: int
    batches: int
    """The number of batches that the open epoch has finished."""
    total_batches: int
    last_batch: bool
    """Whether those are all of the epoch's batches."""
    validated: bool
    """Whether a validation has followed the latest batch."""
    validation_owed: bool
    """Whether one is due."""
    step_owed: bool
    """Whether an update was made whose `step_end` has not fired."""
    logged_step: int


class SavedRun(NamedTuple):
    """What one adapter keeps in a checkpoint."""

    state: Mapping[str, Any]
    snapshots: Mapping[str, Any]
    data_order: Any


def move_fit_loop(fit_loop: Mapping[str, Any], position: FitPosition) -> dict[str, Any]:
    """Return a fit loop's state with its counters set between two epochs or between two batches.

    Lightning infers from partly advanced counters where it was saved, and skips or repeats hooks if it
    infers wrongly. It resumes exactly from these two forms.
    """
    finished = position["epoch"]
    started = finished + bool(position["batches"])
    epochs = {"ready": started, "started": started, "processed": finished, "completed": finished}
    validation = fit_loop["epoch_loop.val_loop.batch_progress"]
    return {
        **fit_loop,
        "epoch_progress": {"total": epochs, "current": dict(epochs)},
        "epoch_loop.batch_progress": {
            "total": dict.fromkeys(epochs, position["total_batches"]),
            "current": dict.fromkeys(epochs, position["batches"]),
            "is_last_batch": position["last_batch"],
        },
        "epoch_loop.val_loop.batch_progress": {
            "total": dict.fromkeys(epochs, validation["total"]["completed"]),
            "current": dict.fromkeys(epochs, 0),
            "is_last_batch": False,
        },
    }
