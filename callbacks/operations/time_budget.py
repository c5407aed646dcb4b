"""Anneals a run and ends it at a time limit."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from ...core import Duration, Signal
from ...core.durations import DurationLike, parse_duration
from ...core.utils.errors import InvalidArgumentError
from .annealing import AnnealingCallback, require_exclusive_lr_control

if TYPE_CHECKING:
    from ...core import Context

_DEFAULT_ANNEAL = Duration(10, "%")


class TimeBudget(AnnealingCallback):
    """Anneals the rate linearly to 0, and stops the run after the step in which its time runs out.

    Args:
        duration: The training time, summed over all resumes, such as "4 h".
        anneal: The length of the anneal: a time, or a percentage of `duration`. "0%" only stops.
        name: Distinguishes the saved states of two instances.

    Raises:
        InvalidArgumentError: `duration` is not a positive time, or `anneal` does not fit in it.
    """

    setting_names = ("duration", "anneal")

    def __init__(
        self, duration: DurationLike, anneal: DurationLike = _DEFAULT_ANNEAL, *, name: str | None = None
    ) -> None:
        self.duration = parse_duration(duration, "duration")
        self.anneal = parse_duration(anneal, "anneal")
        self.name = name
        if self.duration.unit != "seconds" or not self.duration.amount:
            raise InvalidArgumentError(
                "duration",
                f'duration must be a time above 0, such as "4 h"; got {duration!r}. For a length in steps '
                "or tokens, use schedules.wsd.",
            )
        self._deadline = self.duration.amount
        anneal_seconds = self.anneal.amount
        if self.anneal.unit == "%":
            anneal_seconds = self._deadline * (self.anneal.amount / 100)
        if self.anneal.unit not in ("seconds", "%") or anneal_seconds > self._deadline:
            raise InvalidArgumentError(
                "anneal",
                f"anneal must be a time within the budget of {self.duration}, or a percentage of it such as "
                f'"10%"; got {anneal!r}.',
            )
        self._anneal_start = self._deadline - anneal_seconds

    def prepare(self, ctx: Context) -> None:
        if self._anneal_start < self._deadline:
            require_exclusive_lr_control(ctx, 'TimeBudget, unless anneal="0%",')
        ctx.use_clock("seconds", exact=False)
        super().prepare(ctx)

    def begin(self, ctx: Context) -> Signal | None:
        self._last_step = ctx.progress.steps
        self._last_seconds = ctx.progress.seconds
        self._next_read_step: float = ctx.progress.steps + 1
        if self._anneal is not None and not self._anneal.has_begun(ctx):
            self._anneal = None
            ctx.record("TimeBudget: the anneal now starts later, so the rate is back on its schedule")
        return self._apply_budget(ctx)

    def step_end(self, ctx: Context) -> Signal | None:
        if ctx.session.communicator.size > 1:
            self._synchronize_clock(ctx)
        return self._apply_budget(ctx)

    def eval_end(self, ctx: Context) -> Signal | None:
        return self._apply_budget(ctx)

    def epoch_end(self, ctx: Context) -> Signal | None:
        return None if ctx.cut_short else self._apply_budget(ctx)

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        super().load_state_dict(state)
        if self._anneal is not None:
            self._anneal = self._anneal._replace(start=self._anneal_start, end=self._deadline)

    def _apply_budget(self, ctx: Context) -> Signal | None:
        seconds = ctx.progress.seconds
        if seconds < self._anneal_start:
            return None
        if self._anneal is None and seconds < self._deadline:
            self._start_anneal(ctx, "seconds", self._anneal_start, self._deadline)
            ctx.record(f"TimeBudget: annealing to 0 over the last {self._deadline - seconds:.4g} s")
        return self._request_stop(ctx) if self._apply_anneal(ctx) or seconds >= self._deadline else None

    def _synchronize_clock(self, ctx: Context) -> None:
        """The ranks agree on the time every tenth step. Do so sooner if the anneal could start before."""
        progress = ctx.progress
        if progress.steps >= self._next_read_step or progress.seconds >= self._anneal_start:
            ctx.read_clocks()
        elapsed_seconds = progress.seconds - self._last_seconds
        elapsed_steps = progress.steps - self._last_step
        if elapsed_seconds > 0 and elapsed_steps > 0:
            steps_until_anneal = (self._anneal_start - progress.seconds) / elapsed_seconds * elapsed_steps
            self._next_read_step = progress.steps + max(1, steps_until_anneal // 2)
            self._last_step = progress.steps
            self._last_seconds = progress.seconds
