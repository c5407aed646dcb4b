"""Skips or clips an update before it can damage the weights."""

from __future__ import annotations

import logging
import math
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from ...core import SKIP_UPDATE, Callback, Signal, TrainingAborted
from ...core.utils.errors import logger
from ...core.utils.serialization import encode_float
from ...core.utils.validation import validate_integer
from .clip_threshold import ClipThreshold, validate_tolerance
from .event_summary import EventSummary

if TYPE_CHECKING:
    from ...core import Context
    from ...core.backends.interfaces.model import StatisticsBackup
    from ...core.session import Session

_READ_INTERVAL = 10


class GradientGuard(Callback):
    """Skips an update whose gradient is not finite, and clips one whose norm is an outlier.

    The clipping threshold is twice the ninth decile of the last 50 norms. It is recomputed at each of the
    first 10 steps and then at every tenth, so norms on a device are read only that often, provided that the
    optimizer can skip an update on the device. A skipped step also leaves batch-norm statistics finite. The
    norm before clipping is logged as "grad_norm".

    Args:
        tolerance: Multiplies the threshold. `math.inf` disables clipping.
        max_skips: The number of consecutive skipped updates at which `TrainingAborted` is raised.
        name: Distinguishes the saved state.

    Raises:
        ValueError: `tolerance` or `max_skips` is not positive.
    """

    setting_names = ("tolerance", "max_skips")
    lockstep = True
    acts_outside = True  # a preview has no gradients

    def __init__(self, *, tolerance: float = 1.0, max_skips: int = 50, name: str | None = None) -> None:
        self.tolerance = validate_tolerance(tolerance)
        self.max_skips = validate_integer(max_skips, "max_skips", 1)
        self.name = name
        self._threshold = ClipThreshold()
        self._skips = EventSummary()
        self._clips = EventSummary()
        self._consecutive_skips = 0
        self._unread_norms: dict[int, Any] = {}
        """Held norms by step."""
        self._last_step = -1
        self._clip_factor: Any = 1.0
        self._is_clipping = True
        self._session: Session | None = None
        self._statistics: StatisticsBackup | None = None

    @property
    def skip_count(self) -> int:
        """The number of skipped updates. On a device it can be up to 10 steps behind."""
        return self._skips.total_count

    @property
    def clip_count(self) -> int:
        """The number of clipped updates. On a device it can be up to 10 steps behind."""
        return self._clips.total_count

    def complete_step(self, ctx: Context) -> Any:
        """From any callback's `step_end`: return the held factor by which the gradient was multiplied."""
        if ctx.step != self._last_step:  # a gradient scaler found an overflow and did not call the optimizer
            self._add_step(ctx, math.nan, 1.0)
        return self._clip_factor

    def prepare(self, ctx: Context) -> None:
        if sum(isinstance(each, GradientGuard) for each in ctx.callbacks) > 1:
            raise ValueError("Two GradientGuard callbacks would clip each gradient twice. Pass only one.")
        # A learning-rate sweep has to see the loss diverge.
        self._is_clipping = not any(each.is_trial or each.suspends_callbacks for each in ctx.callbacks)

    def begin(self, ctx: Context) -> None:
        self._session = ctx.session
        self._statistics = ctx.session.create_statistics_backup()

    def before_update(self, ctx: Context) -> Signal | None:
        session = ctx.session
        norm = session.get_gradient_norm()
        if type(norm) is not float and not session.skip_update_if(~(norm < math.inf)):
            (norm,) = session.read_losses([norm])
        ctx.log("grad_norm", norm)
        is_skipped = type(norm) is float and not math.isfinite(norm)
        factor = 1.0 if is_skipped else self._threshold.compute_factor(norm)
        if type(factor) is not float or factor < 1:
            session.scale_gradients(factor)
        self._add_step(ctx, norm, factor)
        return SKIP_UPDATE if is_skipped else None

    def step_end(self, ctx: Context) -> None:
        self.complete_step(ctx)

    def before_end(self, ctx: Context) -> None:
        self._read_norms(ctx)
        self._report_events(ctx, flush=True)

    def close(self) -> None:
        self._unread_norms = self._get_unread_values()
        self._session = None
        self._statistics = None

    def state_dict(self) -> dict[str, Any]:
        return {
            "threshold": encode_float(self._threshold.value),
            "decile": self._threshold.decile,
            "norms": list(self._threshold.norms),
            "unread_norms": [[step, encode_float(norm)] for step, norm in self._get_unread_values().items()],
            "last_step": self._last_step,
            "consecutive_skips": self._consecutive_skips,
            "skips": self._skips.state_dict(),
            "clips": self._clips.state_dict(),
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._threshold = ClipThreshold(float(state["threshold"]), state["decile"], list(state["norms"]))
        self._unread_norms = {step: float(norm) for step, norm in state["unread_norms"]}
        self._last_step = state["last_step"]
        self._clip_factor = 1.0
        self._consecutive_skips = state["consecutive_skips"]
        self._skips = EventSummary.from_state_dict(state["skips"])
        self._clips = EventSummary.from_state_dict(state["clips"])

    def _add_step(self, ctx: Context, norm: Any, clip_factor: Any) -> None:
        step = ctx.step
        is_on_host = type(norm) is float
        self._last_step = step
        self._clip_factor = clip_factor
        self._unread_norms[step] = norm
        if self._statistics is not None:
            if is_on_host and math.isfinite(norm):
                self._statistics.update()
            else:
                self._statistics.repair()
        # The threshold changes at the same steps wherever the norms are, so all devices decide alike.
        is_threshold_due = (step + 1) % _READ_INTERVAL == 0 or (
            self._is_clipping and len(self._threshold.norms) < _READ_INTERVAL
        )
        if is_on_host or is_threshold_due:
            self._read_norms(ctx)
        if is_threshold_due:
            self._threshold.update(self.tolerance)

    def _get_unread_values(self) -> dict[int, float]:
        norms = self._unread_norms
        if self._session is None or all(type(norm) is float for norm in norms.values()):
            return dict(norms)
        return dict(zip(norms, self._session.read_losses(list(norms.values())), strict=True))

    def _read_norms(self, ctx: Context) -> None:
        norms = self._get_unread_values()
        self._unread_norms = {}
        for step, norm in norms.items():
            if math.isfinite(norm):
                self._consecutive_skips = 0
                if norm > self._threshold.value:
                    self._clips.add_event(step)
                if self._is_clipping:
                    self._threshold.add_norm(norm)
                continue
            self._consecutive_skips += 1
            self._skips.add_event(step)
            if self._consecutive_skips >= self.max_skips:
                self._report_events(ctx, flush=True)
                raise TrainingAborted(
                    f"GradientGuard: {self._consecutive_skips} consecutive updates up to step {step} were "
                    f"skipped (max_skips={self.max_skips}), because the gradient was not finite or "
                    "optimizer.step() was not called. Check the data near that step, or lower the "
                    "learning rate."
                )
        if self._skips.pending_count or self._clips.pending_count:
            self._report_events(ctx, flush=False)

    def _report_events(self, ctx: Context, flush: bool) -> None:
        for summary, action, level in (
            (self._skips, "skipped a non-finite gradient", logging.WARNING),
            (self._clips, "clipped an outlying gradient", logging.INFO),
        ):
            if summary.is_due(ctx.step) or (flush and summary.pending_count):
                report = f"GradientGuard: {action} {summary.pop_report(ctx.step)}"
                ctx.record(report)
                if ctx.rank == 0:
                    logger.log(level, "%s.", report)
