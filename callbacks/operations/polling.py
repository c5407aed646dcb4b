"""How often the ranks exchange a flag that only one of them may have set."""

from __future__ import annotations

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from ...core import Context

_MAX_INTERVAL_STEPS = 10
_TARGET_INTERVAL_SECONDS = 1.0


class PollingInterval:
    """Due after the first step, then every ten steps, or about once a second if that is sooner.

    Create it in `begin`. The ranks average their elapsed times, so all compute the same `next_step`.
    """

    def __init__(self, ctx: Context) -> None:
        self._last_step = ctx.progress.steps
        self._last_time = ctx.host.clock()
        self.next_step = self._last_step + 1
        """The number of completed steps at which the next poll is due."""

    def poll_ranks(self, ctx: Context, flag: bool) -> bool:
        """On every rank: whether `flag` is set on any. It is one collective call."""
        step = ctx.progress.steps
        now = ctx.host.clock()
        flagged_fraction, seconds = ctx.session.mean([float(flag), now - self._last_time])
        if step > self._last_step:
            interval: float = _MAX_INTERVAL_STEPS
            if seconds > 0:
                interval = min(interval, (step - self._last_step) * _TARGET_INTERVAL_SECONDS / seconds)
            self.next_step = step + max(1, int(interval))
            self._last_step = step
            self._last_time = now
        return flagged_fraction > 0
