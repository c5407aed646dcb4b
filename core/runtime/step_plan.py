"""What each step of a prepared run has to do."""

from __future__ import annotations

from dataclasses import dataclass

from ..context import Context
from ..state.counters import Counters
from .dispatcher import Dispatcher


@dataclass(frozen=True, slots=True)
class StepPlan:
    """Computed after each `prepare`, so that a step does no work that no callback needs."""

    needs_step_begin: bool = False
    needs_loss: bool = False
    needs_epoch_loss: bool = False
    needs_metrics: bool = False
    needs_predictions: bool = False
    needs_counts: bool = False
    """A duration is in samples, tokens or seconds."""
    sync_interval: int = 0
    """The steps between two synchronizations of the counters; 0 for none."""


def build_step_plan(ctx: Context, dispatcher: Dispatcher, counters: Counters) -> StepPlan:
    """Return the plan for callbacks that have just been prepared."""
    hooks = dispatcher.hooks
    needs_epoch_loss = any(callback.reads_epoch_loss for callback in ctx.callbacks)
    needs_loss = needs_epoch_loss or bool(hooks["step_end"] or hooks["before_update"])
    needs_counts = bool(counters.units - {"epochs"})
    return StepPlan(
        needs_step_begin=bool(hooks["step_begin"]),
        needs_loss=needs_loss,
        needs_epoch_loss=needs_epoch_loss,
        needs_metrics=bool(hooks["eval_end"] or hooks["epoch_end"]),
        needs_predictions=ctx.needs_predictions,
        needs_counts=needs_counts,
        sync_interval=counters.sync_interval,
    )
