"""Collects each step's loss for `Rollback`, and raises the same alarms on every rank."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, cast

from .gradient_guard import GradientGuard
from .recovery_policy import MAX_BURST_STEPS, Alarm
from .spike_detector import WINDOW_SIZE, Anomaly, SpikeDetector

if TYPE_CHECKING:
    from ...core import Context
    from ...core.session import Session

_MAX_IGNORED_SKIPS = 20
_MAX_IGNORED_CLIPS = 10
_MAX_STEPS_WITHOUT_LOSS = 3
_FACTOR_COUNT = WINDOW_SIZE + 2
_HOST_TYPES = frozenset({float, int, type(None)})


type _HeldStep = tuple[Any, Any, Any, Any]
"""The loss, the update counts before and after the step, and the clip factor. Each may be on a device."""
type _Step = tuple[float | None, bool]
"""The loss, and whether the step was handled: its update was skipped or clipped."""


class DivergenceMonitor:
    """Holds steps without waiting for the device, and evaluates them on request."""

    def __init__(self) -> None:
        self.detector = SpikeDetector()
        self._ignored_count = 0
        """The number of consecutive atypical losses that were ignored because their step was handled."""
        self._factors: list[float] = []
        """The schedule's factor at the last evaluated steps."""
        self._unread_steps: list[_HeldStep] = []
        self._unread_factors: list[float] = []
        self._update_count: Any = None
        self._guard: GradientGuard | None = None
        self._steps_without_loss: int | None = 0
        """None once a step has reported a loss."""

    @property
    def has_elevated_loss(self) -> bool:
        """Whether the last losses may be the start of an anomaly."""
        return bool(self.detector.elevated_losses or self._ignored_count)

    def start(self, ctx: Context) -> None:
        """Start monitoring the run."""
        self._update_count = None if ctx.updated_before_begin else ctx.session.get_update_count()
        self._guard = next((each for each in ctx.callbacks if isinstance(each, GradientGuard)), None)
        self._steps_without_loss = 0

    def stop(self) -> None:
        """Release what belongs to the run."""
        self._unread_steps = []
        self._unread_factors = []
        self._update_count = None
        self._guard = None

    def add_step(self, ctx: Context, loss: Any) -> None:
        """From `step_end`: hold the step's values."""
        update_count = ctx.session.get_update_count()
        clip_factor = 1.0 if self._guard is None else self._guard.complete_step(ctx)
        self._unread_steps.append((loss, self._update_count, update_count, clip_factor))
        self._unread_factors.append(max(ctx.session.get_factors()))
        self._update_count = update_count

    def find_alarm(self, ctx: Context, tolerance: float) -> Alarm | None:
        """Return the first alarm among the steps that were added since the last call.

        Raises:
            ValueError: The loop reports no loss.
        """
        steps = _read_steps(ctx.session, self._unread_steps)
        factors = self._unread_factors
        self._unread_steps = []
        self._unread_factors = []
        if self._steps_without_loss is not None:
            self._require_loss(steps, self._steps_without_loss)
        for index, (loss, is_handled) in enumerate(steps):
            self._factors.append(factors[index])
            del self._factors[:-_FACTOR_COUNT]
            if loss is None:
                continue
            is_ignorable = self._is_harmless(loss, is_handled, tolerance)
            if is_ignorable and self._can_ignore_loss(ctx.session, loss):
                self._ignored_count += 1
                continue
            is_finite = math.isfinite(loss)
            if anomaly := (self.detector.add_loss(loss, tolerance) if is_finite else Anomaly.NONFINITE_LOSS):
                return self._create_alarm(anomaly, ctx.progress.steps - len(steps) + index, loss)
            if not is_ignorable:
                self._ignored_count = 0
        return None

    def restore(self, session: Session, detector: SpikeDetector) -> None:
        """The run was restored to the snapshot at which `detector` was copied."""
        self.detector = self.detector.create_restored(detector)
        self._update_count = session.get_update_count()
        self._ignored_count = 0

    def accept_level(self) -> None:
        """Discard the statistics, so that the next losses define the level."""
        self.detector = SpikeDetector()

    def state_dict(self) -> dict[str, Any]:
        """The statistics as plain data."""
        return {
            "spikes": self.detector.state_dict(),
            "skipped": self._ignored_count,
            "factors": list(self._factors),
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Load what `state_dict` returned."""
        self.detector = SpikeDetector.from_state_dict(state["spikes"])
        self._ignored_count = state["skipped"]
        self._factors = list(state["factors"])

    def _require_loss(self, steps: list[_Step], earlier_count: int) -> None:
        if any(loss is not None for loss, _ in steps):
            self._steps_without_loss = None
            return
        # A step without an update needs no loss, which covers every step of a preview.
        self._steps_without_loss = earlier_count + sum(not is_handled for _, is_handled in steps)
        if self._steps_without_loss >= _MAX_STEPS_WITHOUT_LOSS:
            raise ValueError(
                f"Rollback detects divergence from the loss, but the first {self._steps_without_loss} "
                "updates reported none. Call hook.step_end(loss), or return the loss from the training step."
            )

    def _is_harmless(self, loss: float, is_handled: bool, tolerance: float) -> bool:
        """Whether `loss` is atypical, but its step cannot have damaged the weights."""
        detector = self.detector
        if not (is_handled or self._guard) or detector.is_typical(loss, tolerance):
            return False
        if not math.isfinite(loss):
            return is_handled
        # If the guard did not clip a leap, its gradient was typical, for example after the host's clipping.
        return detector.is_leap(loss, tolerance) or (is_handled and not detector.elevated_losses)

    def _can_ignore_loss(self, session: Session, loss: float) -> bool:
        is_guarded = self._guard is not None
        if math.isfinite(loss):
            # Damaged weights give clipped steps too, and must be detected before their loss decreases again.
            limit = _MAX_IGNORED_CLIPS if is_guarded else MAX_BURST_STEPS
            return self._ignored_count < limit
        limit = _MAX_IGNORED_SKIPS if is_guarded else MAX_BURST_STEPS
        # The forward pass alone can write NaN into a buffer.
        return self._ignored_count < limit and not session.has_nonfinite_state()

    def _create_alarm(self, anomaly: Anomaly, step: int, loss: float) -> Alarm:
        elevated_count = len(self.detector.elevated_losses)
        previous_factor, start_factor = ([math.inf, *self._factors])[-elevated_count - 2 :][:2]
        return Alarm(
            anomaly.value.format(loss),
            step,
            start_step=step - self._ignored_count - elevated_count,
            is_sudden=not elevated_count or anomaly is Anomaly.INITIAL_OUTLIER,
            is_level_shift=anomaly in (Anomaly.SPIKE, Anomaly.RELAPSE) and self.detector.is_level_shift(loss),
            warmup_fraction=start_factor if previous_factor < start_factor < 1 else 1.0,
        )


def _read_steps(session: Session, held_steps: list[_HeldStep]) -> list[_Step]:
    """Read the steps with one wait for the device. A loss is the mean over the ranks that have one."""
    if held := [value for step in held_steps for value in step if type(value) not in _HOST_TYPES]:
        values = iter(session.read_losses(held))
        held_steps = [
            cast(_HeldStep, tuple(each if type(each) in _HOST_TYPES else next(values) for each in step))
            for step in held_steps
        ]
    steps: list[_Step] = []
    for loss, before, after, clip_factor in held_steps:
        # If the count is unknown, a non-finite loss that left the state finite did no harm.
        is_skipped = after == (before or 0) if after is not None else not math.isfinite(loss or 0)
        steps.append((loss, is_skipped or clip_factor != 1))
    if session.communicator.size == 1 or not steps:
        return steps
    return [_merge_ranks(ranks) for ranks in zip(*session.gather(steps), strict=True)]


def _merge_ranks(ranks: tuple[_Step, ...]) -> _Step:
    losses = [loss for loss, _ in ranks if loss is not None]
    return sum(losses) / len(losses) if losses else None, all(is_handled for _, is_handled in ranks)
