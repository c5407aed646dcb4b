"""Annealing on demand: linearly from the present rate to 0, and then a stop."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

from ...core import STOP_TRAINING, Callback, Signal
from ...core.lr.controller import create_scheduler_conflict_error

if TYPE_CHECKING:
    from ...core import Context


class Anneal(NamedTuple):
    """The `factors` of `step` fall to 0 as `clock`, a field of `Progress`, goes from `start` to `end`."""

    clock: str
    start: float
    end: float
    step: int
    factors: list[float]

    def has_begun(self, ctx: Context) -> bool:
        """Whether the clock has reached `start`."""
        return bool(getattr(ctx.progress, self.clock) >= self.start)

    def is_over(self, ctx: Context) -> bool:
        """Whether the run has to be stopped. At its planned last step it ends without a stop."""
        has_overrun = self._get_remaining_step_fraction(ctx) < 0
        return has_overrun or bool(getattr(ctx.progress, self.clock) >= self.end)

    def compute_factors(self, ctx: Context) -> list[float]:
        """The next step's factors. If the run's steps would end first, they fall faster, to be 0 by then."""
        remaining = 0.0
        if not self.is_over(ctx):
            by_clock = (self.end - getattr(ctx.progress, self.clock)) / (self.end - self.start)
            remaining = min(by_clock, self._get_remaining_step_fraction(ctx))
        return [factor * remaining for factor in self.factors]

    def _get_remaining_step_fraction(self, ctx: Context) -> float:
        """The run's remaining steps, as a fraction of those that remained at `step`."""
        total = ctx.length.steps
        if total is None or total <= self.step:
            return 1.0
        return (total - ctx.progress.steps) / (total - self.step)


class AnnealingCallback(Callback):
    """The base of callbacks that can anneal and stop. An anneal is saved with the run.

    It replaces the schedules; cuts of the learning rate still apply. Of two at once, the lower applies.
    """

    sits_out_trials = True
    lockstep = True
    reads_epoch_loss = False
    _anneal: Anneal | None = None
    _has_requested_early_stop = False

    def prepare(self, ctx: Context) -> None:
        self._has_requested_early_stop = False
        ctx.session.set_initial_factors(_compute_lowest_factors(ctx))

    def state_dict(self) -> dict[str, Any]:
        anneal = self._anneal
        if anneal is None:
            return {"anneal": None}
        return {
            "anneal": {
                "clock": anneal.clock,
                "start": anneal.start,
                "end": anneal.end,
                "step": anneal.step,
                "factors": anneal.factors,
            }
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        saved = state["anneal"]
        self._anneal = None
        if saved:
            self._anneal = Anneal(
                saved["clock"], saved["start"], saved["end"], saved["step"], saved["factors"]
            )

    def _start_anneal(self, ctx: Context, clock: str, start: float, end: float) -> None:
        """Anneal from the rate that the next step would have had."""
        ctx.session.override_factors(_compute_lowest_factors(ctx))
        self._anneal = Anneal(clock, start, end, ctx.progress.steps, ctx.session.get_factors())

    def _apply_anneal(self, ctx: Context) -> bool:
        """Set the next step's rate from the present clocks. Returns whether the anneal is over."""
        if self._anneal is None:
            return False
        ctx.session.override_factors(_compute_lowest_factors(ctx))
        return self._anneal.is_over(ctx)

    def _request_stop(self, ctx: Context) -> Signal | None:
        """A host below its minimum length ignores a stop with a warning, so there it is requested once."""
        if not ctx.host.can_stop():
            if self._has_requested_early_stop:
                return None
            self._has_requested_early_stop = True
        return STOP_TRAINING


class AnnealReplay(AnnealingCallback):
    """Replaces a `Steering` in a preview. It takes no command, but finishes a saved run's anneal."""

    def __init__(self, original: Callback) -> None:
        self._key = original.state_key
        self._settings = original.settings()

    @property
    def state_key(self) -> str:
        return self._key

    def settings(self) -> dict[str, Any]:
        return self._settings

    def prepare(self, ctx: Context) -> None:
        if self._anneal is not None and self._anneal.clock != "steps":
            ctx.use_clock(self._anneal.clock)
        super().prepare(ctx)

    def listens_to(self, event: str) -> bool:
        return self._anneal is not None and super().listens_to(event)

    def begin(self, ctx: Context) -> Signal | None:
        return self._request_stop(ctx) if self._apply_anneal(ctx) else None

    step_end = begin


def require_exclusive_lr_control(ctx: Context, caller: str) -> None:
    """Raise unless the optimizer obeys a rate that `caller` sets, and no other scheduler overwrites it."""
    ctx.session.require_lr_control(caller)
    if scheduler := ctx.find_conflicting_scheduler():
        raise ValueError(f"{caller} sets the learning rate. {create_scheduler_conflict_error(scheduler)}")


def _compute_lowest_factors(ctx: Context) -> list[float] | None:
    anneals = [each._anneal for each in ctx.callbacks if isinstance(each, AnnealingCallback)]
    active = [each.compute_factors(ctx) for each in anneals if each and each.has_begun(ctx)]
    return min(active, key=max, default=None)
