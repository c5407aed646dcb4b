"""Adds the state that Lightning keeps outside the module to a session's training state."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from ....core.backends.training_state.objects import ObjectRole
from ....core.session import Session
from ....core.utils.introspection import get_class_names
from .checkpoint_io import store_evaluated_weights


def add_lightning_state(trainer: Any, session: Session) -> Callable[[], None]:
    """Include the gradient scaler and `WeightAveraging`. Returns the function to call when the fit ends."""
    state = session.training_state
    if (scaler := getattr(trainer.precision_plugin, "scaler", None)) is not None:
        state.objects.add_objects({"scaler": scaler}, ObjectRole.TRIAL)
    callbacks = [each for each in trainer.callbacks if "WeightAveraging" in get_class_names(each)]
    for index, callback in enumerate(callbacks):
        if callback._average_model is not None:
            state.objects.add_objects({f"WeightAveraging {index}": callback._average_model})
            state.objects.add_objects({f"WeightAveraging {index} step": callback}, ObjectRole.TRIAL)
            # It swaps the average out again before a validation's metrics are available.
            state.set_scored_weights_source(callback._average_model.module)
    return store_evaluated_weights(trainer, session)
