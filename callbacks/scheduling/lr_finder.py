"""Finds a peak learning rate in a short sweep, and restores the state from before it."""

from __future__ import annotations

import os
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

from ...core import STOP_TRAINING, Callback, Signal
from ...core.utils import plotting
from ...core.utils.errors import InvalidArgumentError, logger
from ...core.utils.validation import validate_integer, validate_nonnegative
from ..checkpointing.initial_snapshot import InitialSnapshot
from .lr_search import RateSearch, SearchAction
from .lr_sweep import NoSuggestionError

if TYPE_CHECKING:
    from ...core import Context
    from ...core.session import Snapshot

_NOT_RUN = "no sweep has run"
_INTERRUPTED = "the sweep was interrupted"


class _PausedSweep(NamedTuple):
    """The states at which a loop was left during the sweep, for the case that it is entered again."""

    run_id: str
    step: int
    initial: Snapshot
    current: Snapshot


class LRFinder(Callback):
    """Sweeps the learning rate in a run's first steps, then restores the training state.

    A coarse sweep from `min_lr` towards `max_lr` finds where the loss diverges. A fine sweep, from the same
    weights, covers about three decades below that rate. `suggestion` is then a peak rate for a schedule with
    warm-up, or `None` with a `reason`.

    Args:
        steps: The maximum number of updates in both sweeps together.
        min_lr: The lowest rate to try.
        max_lr: The highest rate to try.
        apply: If False, the run stops after the sweep, and the random state is restored too. If True, the
            sweep takes at most half of the run, which then trains at `suggestion` with its schedules laid
            over the remaining steps.

    Raises:
        ValueError: `steps` is below 20, `min_lr` is not between 0 and `max_lr`, or `apply` is not a bool.
    """

    setting_names = ("steps", "min_lr", "max_lr", "apply")
    lockstep = True

    def __init__(
        self, steps: int = 100, *, min_lr: float = 1e-9, max_lr: float = 1e5, apply: bool = False
    ) -> None:
        self.steps = validate_integer(steps, "steps", 20)
        self.min_lr = validate_nonnegative(min_lr, "min_lr")
        self.max_lr = validate_nonnegative(max_lr, "max_lr")
        if not 0 < self.min_lr < self.max_lr:
            raise InvalidArgumentError(
                "min_lr", f"min_lr must be above 0 and below max_lr; got {min_lr!r} and {max_lr!r}."
            )
        if not isinstance(apply, bool):
            raise InvalidArgumentError("apply", f"apply must be True or False; got {apply!r:.100}.")
        self.apply = apply
        self.is_trial = not apply
        self.suspends_callbacks = apply
        self.suggestion: float | None = None
        """The suggested peak rate."""
        self.reason: str | None = _NOT_RUN
        """Why there is no suggestion, if there is none."""
        self._search: RateSearch | None = None
        self._end_step: int | None = None
        """The first step after the sweep, once it has finished."""
        self._initial_snapshot = InitialSnapshot(random=self.is_trial)
        self._snapshot: Snapshot | None = None
        """The state from before the sweep, for as long as it has to be restored."""
        self._random_state: Mapping[str, Any] | None = None
        self._paused: _PausedSweep | None = None
        self._ctx: Context | None = None

    @property
    def rates(self) -> list[float]:
        """The rates of the last sweep, in increasing order."""
        return [] if self._search is None else self._search.sweep.rates

    @property
    def losses(self) -> list[float]:
        """The loss at each of `rates`, as the mean over the ranks."""
        return [] if self._search is None else self._search.sweep.losses

    def plot(self, path: str | os.PathLike[str] | None = None) -> Any:
        """Return a matplotlib figure of the losses and the suggestion, and save it to `path` if given."""
        if self._search is None or not self.rates:
            raise RuntimeError(f"LRFinder has no curve to plot: {self.reason}.")
        title = "No suggestion" if self.suggestion is None else f"Suggested peak rate: {self.suggestion:.2g}"
        figure, axes = plotting.create_figure("learning rate", "loss", title)
        smoothed = self._search.sweep.smooth_losses()
        axes.semilogx(self.rates, self.losses, ".", color="C0", alpha=0.35)
        axes.semilogx(self.rates, smoothed, color="C0")
        if self.suggestion is not None:
            axes.axvline(self.suggestion, color="C1", linestyle="--")
            if (decrease := smoothed[0] - min(smoothed)) > 0:  # diverged losses would flatten the curve
                axes.set_ylim(min(self.losses) - decrease / 10, smoothed[0] + decrease)
        if path is not None:
            figure.savefig(path, dpi=110)
        return figure

    def prepare(self, ctx: Context) -> None:
        session = ctx.session
        session.require_lr_control("LRFinder")
        session.require_snapshots("LRFinder")
        if scheduler := ctx.find_conflicting_scheduler():
            raise ValueError(
                f"{scheduler} would overwrite the rates that LRFinder tries. Leave it out of this run."
            )
        if sum(isinstance(each, LRFinder) or each.is_trial for each in ctx.callbacks) > 1:
            raise ValueError(
                "LRFinder sets every rate of its sweep, so it needs a run of its own. Pass only one."
            )
        if self.apply:
            session.set_schedule_start(self._get_schedule_start(ctx))
        if self._ctx is None and (self.is_trial or self._end_step is None):
            self._initial_snapshot.prepare(ctx)

    def listens_to(self, event: str) -> bool:
        if event == "step_end":
            return self.is_trial or self._end_step is None
        return super().listens_to(event)

    def begin(self, ctx: Context) -> None:
        self._ctx = ctx
        if self.apply and self._end_step is not None:
            return
        if not ctx.session.get_learning_rate():
            raise ValueError("LRFinder scales the optimizer's rate, which is 0. Give it any rate above 0.")
        self.suggestion = None
        self.reason = _INTERRUPTED
        self._end_step = None
        self._snapshot = self._initial_snapshot.pop(ctx)
        self._random_state = self._snapshot["random"]
        if self.apply and self._search is not None:
            self._resume_sweep(ctx)
        else:
            self._start_sweep(ctx)
        if self.apply:
            ctx.session.persistent_snapshots[self.state_key] = self._snapshot
        self._apply_next_rate(ctx)

    def step_end(self, ctx: Context) -> Signal | None:
        if self._search is None or self._end_step is not None:  # the host has postponed the stop
            return STOP_TRAINING if ctx.host.can_stop() else None
        session = ctx.session
        loss = session.mean_metrics({} if ctx.loss is None else {"loss": ctx.loss}).get("loss")
        duration = ctx.length.duration if self.apply else None
        run_fraction = 0.0 if duration is None else getattr(ctx.progress, duration.unit) / duration.amount
        if ctx.step == 0 and run_fraction and duration is not None and duration.unit != "seconds":
            # The first step shows how many the run has. Its time would not, since it includes start-up.
            steps = min(self._search.remaining_steps, max(1, round(0.5 / run_fraction)))
            self._search = RateSearch.create(self.min_lr, self.max_lr, steps)
        action = self._search.add_loss(loss, session.has_nonfinite_state)
        if action is SearchAction.FINISH or run_fraction >= 0.5:
            self._finish_sweep(ctx, self._search)
            return STOP_TRAINING if self.is_trial else None
        if action is SearchAction.RESTORE:
            self._restore_state(ctx)
            rates = self._search.planned_rates
            ctx.record(
                f"LRFinder: back to the first weights, to sweep from {rates[0]:.2g} to {rates[-1]:.2g}"
            )
        self._apply_next_rate(ctx)
        return None

    def before_end(self, ctx: Context) -> None:
        if self.is_trial and self._search is not None and self._end_step is None:
            self._finish_sweep(ctx, self._search)
        elif self._snapshot is not None:
            self._undo_sweep(ctx)
            if self.apply:  # a resume starts the sweep again
                self._search = None
                self._report_outcome(
                    ctx, "restored the first weights, because the run ended during its sweep"
                )
        self._snapshot = None

    def end(self, ctx: Context) -> None:
        if self._random_state is not None:  # a host may validate once more after a stop
            ctx.session.load_random_state(self._random_state)

    def close(self) -> None:
        ctx = self._ctx
        try:
            if ctx is not None and self._snapshot is not None:
                if self.apply and ctx.error is None:
                    self._paused = _PausedSweep(
                        ctx.run_id, ctx.progress.steps, self._snapshot, ctx.session.snapshot()
                    )
                self._undo_sweep(ctx)
        finally:
            self._initial_snapshot.clear()
            self._ctx = None
            self._snapshot = None
            self._random_state = None

    def state_dict(self) -> dict[str, Any]:
        if self.is_trial:
            return {}
        return {
            "search": None if self._search is None else self._search.state_dict(),
            "end_step": self._end_step,
            "suggestion": self.suggestion,
            "reason": self.reason,
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        if self.is_trial:
            return
        self._search = None if state["search"] is None else RateSearch.from_state_dict(state["search"])
        self._end_step = state["end_step"]
        self.suggestion = state["suggestion"]
        self.reason = state["reason"]
        self.suspends_callbacks = self._end_step is None

    def _count_sweep_steps(self, ctx: Context) -> int:
        if ctx.length.steps is None:
            return self.steps
        remaining_steps = max(0, ctx.length.steps - ctx.progress.steps)
        return min(self.steps, remaining_steps // 2 if self.apply else remaining_steps)

    def _get_schedule_start(self, ctx: Context) -> int:
        """Until the sweep ends, its planned end, so that a schedule that does not fit is rejected early."""
        if self._end_step is not None:
            return self._end_step
        sweep_steps = self._count_sweep_steps(ctx)
        return ctx.progress.steps + min(
            sweep_steps, self._search.remaining_steps if self._search else sweep_steps
        )

    def _start_sweep(self, ctx: Context) -> None:
        self._search = RateSearch.create(self.min_lr, self.max_lr, max(1, self._count_sweep_steps(ctx)))
        if ctx.updated_before_begin:
            self._restore_state(ctx)

    def _resume_sweep(self, ctx: Context) -> None:
        paused = self._paused
        self._paused = None
        if saved := ctx.session.persistent_snapshots.get(self.state_key):
            self._snapshot = saved
        elif paused is not None and (paused.run_id, paused.step) == (ctx.run_id, ctx.step):
            self._snapshot = paused.initial
            ctx.session.restore(paused.current)
        else:
            self._report_outcome(
                ctx,
                "was saved during its sweep without the weights from before it, so it sweeps again from the "
                "loaded weights",
            )
            self._start_sweep(ctx)

    def _apply_next_rate(self, ctx: Context) -> None:
        if self._search is not None:
            ctx.session.override_factors([self._search.planned_rates[0] / ctx.session.get_learning_rate()])

    def _finish_sweep(self, ctx: Context, search: RateSearch) -> None:
        session = ctx.session
        self._end_step = ctx.progress.steps
        try:
            self.suggestion = search.suggest_rate(session.has_optimizer_state())
            self.reason = None
            outcome = f"suggests a peak rate of {self.suggestion:.2g}"
        except NoSuggestionError as error:
            self.reason = str(error)
            outcome = f"has no suggestion: {error}"
        self._undo_sweep(ctx)
        if self.apply:
            self._snapshot = None
            self.suspends_callbacks = False
            ctx.replan()
            if self.suggestion is None:
                outcome += f". The learning rate stays {session.get_learning_rate():g}"
        self._report_outcome(ctx, f"restored the first weights and {outcome}")

    def _report_outcome(self, ctx: Context, outcome: str) -> None:
        if self.apply and self.suggestion is not None:
            ctx.session.set_learning_rate(self.suggestion, cause=f"LRFinder: {outcome}")
        else:
            ctx.record(f"LRFinder: {outcome}")
        if ctx.rank == 0:
            (logger.warning if self.suggestion is None else logger.info)("LRFinder %s.", outcome)

    def _restore_state(self, ctx: Context) -> None:
        if self._snapshot is not None:
            ctx.session.restore(self._snapshot)

    def _undo_sweep(self, ctx: Context) -> None:
        self._restore_state(ctx)
        ctx.session.override_factors(None)
        ctx.session.persistent_snapshots.pop(self.state_key, None)
