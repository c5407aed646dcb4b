"""Aborts a run whose loss is not finite."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, Any

from ...core import Callback, TrainingAborted

if TYPE_CHECKING:
    from ...core import Context

_READ_INTERVAL = 50


class StopOnNaN(Callback):
    """Raises `TrainingAborted` on a NaN or infinite loss, and before a checkpoint of a non-finite state.

    A loss in host memory is checked at once. Losses on a device or on several ranks are checked every 50
    steps, and at each validation, epoch end and checkpoint. If no step since the last check has reported a
    loss, the training state is checked instead.
    """

    sits_out_trials = True
    lockstep = True
    metric_lockstep = True
    reads_epoch_loss = False

    def __init__(self) -> None:
        self._unread_losses: dict[int, Any] = {}
        """Held losses by step. A finite float is not kept."""
        self._has_step = False
        self._has_loss = False

    def begin(self, ctx: Context) -> None:
        self._reset()

    def step_end(self, ctx: Context) -> None:
        loss = ctx.held_loss
        self._has_step = True
        if loss is not None:
            self._has_loss = True
            if type(loss) is not float:
                self._unread_losses[ctx.step] = loss
            elif not math.isfinite(loss):
                self._unread_losses[ctx.step] = loss
                if ctx.session.communicator.size == 1:
                    self._check_losses(ctx)
        if (ctx.step + 1) % _READ_INTERVAL == 0:
            self._check_losses(ctx)

    def eval_end(self, ctx: Context) -> None:
        self._check_losses(ctx)

    def epoch_end(self, ctx: Context) -> None:
        self._check_losses(ctx)

    def before_checkpoint(self, ctx: Context) -> None:
        self._check_losses(ctx)
        if ctx.session.has_nonfinite_state():
            raise _create_state_error(ctx)

    def _reset(self) -> None:
        self._unread_losses = {}
        self._has_step = False
        self._has_loss = False

    def _check_losses(self, ctx: Context) -> None:
        session = ctx.session
        losses = zip(self._unread_losses, session.read_losses([*self._unread_losses.values()]), strict=True)
        nonfinite = [(step, loss) for step, loss in losses if not math.isfinite(loss)]
        is_state_nonfinite = self._has_step and not self._has_loss and not session.is_state_finite()
        self._reset()
        if not session.any(bool(nonfinite) or is_state_nonfinite):
            return
        if not (first_losses := [each[0] for each in session.gather(nonfinite[:1]) if each]):
            raise _create_state_error(ctx)
        step, loss = min(first_losses)
        raise TrainingAborted(
            f"StopOnNaN: the loss was {loss} at step {step}. Lower the learning rate or lengthen the "
            "warm-up, or use GradientGuard and Rollback instead of StopOnNaN to continue."
        )


def _create_state_error(ctx: Context) -> TrainingAborted:
    return TrainingAborted(
        f"StopOnNaN: the weights are not finite after {ctx.progress.steps} steps, or NaN is in a buffer "
        "or in the optimizer's state. This state is not saved."
    )
