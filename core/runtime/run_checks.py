"""What the runner checks and reports as a run begins."""

from __future__ import annotations

from ..callback import EVENTS
from ..context import Context
from ..distributed.consistency import Invariant, require_equal, require_same_world
from ..utils.errors import logger
from .callback_list import CallbackList

_SAME_CALLBACKS = "Give every rank the same callbacks: only rank 0 prints and writes."


def require_consistent_ranks(ctx: Context, callbacks: CallbackList, needs_exchanges: bool) -> None:
    """On every rank: raise `ValueError` unless all have the same callbacks, position, length and rates.

    A run that does not `need_exchanges` in its steps also works on ranks that cannot be reached.
    """
    communicator = ctx.session.communicator
    if needs_exchanges:
        require_same_world(communicator, ctx.host.rank_restriction)
    if communicator.size == 1:
        return
    # A callback that prints may be configured to do so on one rank only.
    external_keys = {callback.state_key for callback in ctx.callbacks if callback.acts_outside}
    settings = [entry for entry in callbacks.get_settings() if entry[0] not in external_keys]
    hooks = [
        event for each in ctx.callbacks if not each.lockstep for event in EVENTS if each.listens_to(event)
    ]
    length = {
        "steps": ctx.length.steps,
        "epochs": ctx.length.epochs,
        "steps_per_epoch": ctx.length.get_epoch_size(ctx.epoch),
        "length": ctx.length.duration,
    }
    communicator.set_position("begin", 0)
    require_equal(
        communicator,
        Invariant("callbacks", [callback.state_key for callback in ctx.callbacks], _SAME_CALLBACKS),
        Invariant("callbacks' hooks", hooks, _SAME_CALLBACKS),
        Invariant("callbacks' settings", settings, _SAME_CALLBACKS),
        Invariant(
            "step to start from",
            ctx.step,
            "Every rank must load the same state, so keep checkpoints in a directory that all can read.",
        ),
        Invariant(
            "length of the run",
            length,
            "Give every rank equally many batches, as DistributedSampler does, and the same steps=.",
        ),
        Invariant(
            "learning rates",
            sorted(set(ctx.session.lr_controller.peaks)),
            "Give every rank's optimizer the same.",
        ),
    )


def report_changes(ctx: Context, changes: list[str]) -> None:
    """Log once how the code differs from the saved run's, and record a new learning rate."""
    controller = ctx.session.lr_controller
    if changes and ctx.rank == 0:
        logger.warning("Resuming at step %d with a changed plan: %s.", ctx.step, "; ".join(changes))
    if controller.saved_lr is not None:
        controller.report_change(controller.saved_lr, "new rate on resume")
    if controller.schedules.schedules and not max(controller.effective) and ctx.rank == 0:
        logger.warning(
            "The optimizer's rate is 0, and a schedule only multiplies it. Give the optimizer the peak "
            "rate; if it was loaded from a checkpoint, load the run's state too."
        )
