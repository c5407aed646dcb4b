"""Saves and exits before the process is terminated."""

from __future__ import annotations

import math
import signal
from collections.abc import Sequence
from functools import partial
from typing import TYPE_CHECKING

from ...core import Callback
from ...core.durations import DurationLike, get_clock_name
from ...core.trigger import parse_period
from ...core.utils.errors import InvalidArgumentError, Preempted, logger
from ..checkpointing.checkpoint import find_checkpoint_callbacks
from .polling import PollingInterval
from .signal_handler import SignalHandler, parse_signal_names
from .worker_isolation import WorkerIsolation

if TYPE_CHECKING:
    from ...core import Context

_DEFAULT_SIGNALS = tuple(name for name in ("SIGTERM", "SIGUSR1") if hasattr(signal, name))


class Preemption(Callback):
    """On a signal, or after a length of training in this process: saves, and exits with code 75.

    The update in progress is finished first, with any validation and epoch end that follow it. Then every
    `Checkpoint` of the run saves, and `Preempted`, a `SystemExit`, is raised on all ranks. `end` does not
    fire.

    Args:
        signals: The signals' names or numbers; `()` for none.
        after: Also exit after this much training since the run began or resumed, such as "230 min".

    Raises:
        InvalidArgumentError: A signal cannot be caught, `after` is invalid, or neither is given.
    """

    EXIT_CODE = 75
    """The code of the `SystemExit`: EX_TEMPFAIL, "try again later"."""

    setting_names = ("signals", "after")
    sits_out_trials = True
    acts_outside = True
    lockstep = True
    reads_epoch_loss = False

    def __init__(
        self, signals: Sequence[str | int] | str | int = _DEFAULT_SIGNALS, after: DurationLike | None = None
    ) -> None:
        self.signals = parse_signal_names(signals)
        self.after = None if after is None else parse_period(after, "after")
        if not self.signals and after is None:
            raise InvalidArgumentError(
                "signals", 'Preemption has nothing to act on. Give signals= or after=, such as "230 min".'
            )
        self._handler: SignalHandler | None = None
        # Not in `begin`: Lightning starts the first epoch's workers before any hook fires.
        self._isolation = WorkerIsolation() if self.signals else None

    def prepare(self, ctx: Context) -> None:
        self._checkpoints = find_checkpoint_callbacks(ctx)
        if not self._checkpoints:
            raise ValueError(
                "Preemption needs a Checkpoint in the same list of callbacks, or it would exit with nothing "
                'saved. Add Checkpoint("runs/mine"), and resume from Checkpoint.latest("runs/mine").'
            )
        if sum(isinstance(each, Preemption) for each in ctx.callbacks) > 1:
            raise ValueError(
                "Two Preemptions would replace each other's signal handlers. Give signals= and after= to one."
            )
        self._clock = "steps"
        self._limit = math.inf
        if self.after is not None:
            after = ctx.length.resolve(self.after)
            self._clock = get_clock_name(after)
            self._limit = ctx.length.to_steps(after) if self._clock == "steps" else after.amount
            if self._clock in ("samples", "tokens"):
                ctx.use_clock(self._clock, exact=False)

    def begin(self, ctx: Context) -> None:
        self._cause: str | None = None
        self._clock_at_begin = self._read_clock(ctx)
        self._polling = PollingInterval(ctx) if ctx.session.communicator.size > 1 else None
        self._handler = SignalHandler(self.signals)
        if self._isolation is not None:
            self._isolation.isolate_running_workers()

    # Not `step_begin` or `eval_end`: they can fire between the batches of one update.

    def step_end(self, ctx: Context) -> None:
        if self._polling is None:
            is_due = self._get_local_reason(ctx) is not None
        else:
            is_due = ctx.progress.steps >= self._polling.next_step or (
                self._clock != "seconds" and self._has_reached_limit(ctx)
            )
        if is_due:
            self._check_preemption(ctx)

    def epoch_end(self, ctx: Context) -> None:
        self._check_preemption(ctx)

    def before_end(self, ctx: Context) -> None:
        self._check_preemption(ctx)

    def end(self, ctx: Context) -> None:
        if self._handler is not None and self._handler.received:
            logger.warning("%s came as the run was ending, so it ends as usual.", self._handler.received)

    def close(self) -> None:
        handler = self._handler
        self._handler = None
        if handler is not None:
            handler.restore_handlers()

    def _read_clock(self, ctx: Context) -> float:
        return ctx.host.clock() if self._clock == "seconds" else float(getattr(ctx.progress, self._clock))

    def _has_reached_limit(self, ctx: Context) -> bool:
        """Whether `after` has passed. A run that has made its last update needs no restart."""
        has_passed = self.after is not None and self._read_clock(ctx) - self._clock_at_begin >= self._limit
        return has_passed and not ctx.reached_length

    def _get_local_reason(self, ctx: Context) -> str | None:
        """Why this rank has to exit, or `None`."""
        received = self._handler.received if self._handler is not None else None
        return received or (f"after {self.after}" if self._has_reached_limit(ctx) else None)

    def _check_preemption(self, ctx: Context) -> None:
        if self._cause is not None or ctx.stop_cause is not None:
            return
        reason = self._get_local_reason(ctx)
        if self._polling is not None and self._polling.poll_ranks(ctx, reason is not None):
            reasons = enumerate(ctx.session.gather(reason))
            reason = next(f"{each} on rank {rank}" for rank, each in reasons if each)
        if reason is not None:
            self._cause = f"Preemption: {reason}"
            ctx.record(self._cause)
            for checkpoint in self._checkpoints:
                checkpoint.request()
            ctx.defer(partial(self._exit_process, ctx, self._cause), last=True)

    def _exit_process(self, ctx: Context, cause: str) -> None:
        if ctx.stop_cause is not None:  # a stop is not saved, so a restart would undo it
            return
        if ctx.rank == 0:
            logger.warning(
                "%s. The run is saved after %d steps, and exits with code %d.",
                cause,
                ctx.step,
                self.EXIT_CODE,
            )
        raise Preempted(self.EXIT_CODE, cause)
