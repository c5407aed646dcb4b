"""Tells when a periodic action is due."""

from __future__ import annotations

from typing import TYPE_CHECKING

from .durations import Duration, parse_duration
from .utils.errors import InvalidArgumentError

if TYPE_CHECKING:
    from .context import Context


def parse_period(value: object, name: str = "every") -> Duration:
    """Parse the argument `name` as a duration above zero."""
    period = parse_duration(value, name)
    if not period.amount:
        message = f'{name} must be more than 0; got {value!r}. Use "1 step" or "1 epoch" at least.'
        raise InvalidArgumentError(name, message)
    return period


def is_run_independent(period: Duration) -> bool:
    """Return whether `period` is whole steps or epochs, so that one trigger can serve several runs."""
    return period.unit in ("steps", "epochs") and isinstance(period.amount, int)


class PeriodicTrigger:
    """A period resolved for one run. Create it in `prepare`; it needs no saved state.

    `event` is the hook in which to call `due`: "epoch_end" for whole epochs, else "step_end".
    """

    def __init__(self, period: Duration, ctx: Context, *, exact: bool = True) -> None:
        period = ctx.length.resolve(period)
        self.event = "step_end"
        self._clock = "steps"
        self._interval = period.amount
        self._progress = ctx.progress
        if period.unit == "epochs" and isinstance(period.amount, int):
            require_epochs(ctx, f"The period {period!r}")
            self.event = "epoch_end"
        elif period.unit in ("samples", "tokens", "seconds"):
            ctx.use_clock(period.unit, exact=exact)
            self._clock = period.unit
        else:
            resizes = ctx.length.resizes  # after a change of batch size, measure in the present epochs
            self._interval = ctx.length.to_steps(period, resizes[-1].step if resizes else 0)
        self._period_count = getattr(self._progress, self._clock) // self._interval

    def due(self, ctx: Context) -> bool:
        """Return whether a period has just ended."""
        if self.event == "epoch_end":
            return (ctx.epoch + 1) % self._interval == 0 and not ctx.cut_short
        if self._clock == "steps":
            return (ctx.step + 1) % self._interval == 0
        previous_count = self._period_count
        self._period_count = getattr(self._progress, self._clock) // self._interval
        return bool(self._period_count > previous_count)


def require_epochs(ctx: Context, subject: str) -> None:
    """Raise `ValueError` if the run has no epochs for `subject` to count."""
    if not ctx.host.has_epochs:
        raise ValueError(
            f"{subject} counts epochs, but this run has none. Write it in steps, such as "
            '"1000 steps", or give the adapter steps_per_epoch=.'
        )
