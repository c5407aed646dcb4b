"""The private names of paddle's `Model` that the adapter uses."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import paddle

from ....core.utils.patching import PatchSet, require_attributes

_REQUIRED_ATTRIBUTES = (
    "_accumulate",
    "_adapter",
    "_loss",
    "_optimizer",
    "_run_one_epoch",
    "_test_dataloader",
)


class ModelInternals:
    """The settings of a fit that is starting, which `Model` does not publish.

    Raises:
        RuntimeError: This version of paddle lacks one of the names.
    """

    def __init__(self, model: Any) -> None:
        require_attributes(model, _REQUIRED_ATTRIBUTES, "paddle", "paddle")
        self._model = model
        self.optimizer = model._optimizer
        self.accumulation: int = model._accumulate
        self.validates = model._test_dataloader is not None

    def patch_epochs(self, patches: PatchSet, replacement: Callable[..., Any]) -> None:
        """Route each pass over a loader through `replacement(original, loader, callbacks, mode, *logs)`."""
        patches.patch(self._model, "_run_one_epoch", replacement)

    def patch_loss(self, patches: PatchSet, replacement: Callable[..., Any]) -> None:
        """Route each call of the loss through `replacement(original, *outputs, *labels)`."""
        patches.patch(self._model, "_loss", replacement)

    def create_scaler(self) -> Any:
        """Return the gradient scaler, if any. hapi creates it at the first batch, too late to load it."""
        model = self._model
        if getattr(model._adapter, "_amp_level", "O0") == "O0":
            return None
        model._scaler = model._scaler or paddle.amp.GradScaler(**model._adapter._amp_configs)
        return model._scaler
