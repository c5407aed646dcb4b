"""Restores a run that diverges to its last good state."""

from __future__ import annotations

import copy
from collections.abc import Mapping
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple

from ...core import Callback, TrainingAborted
from ...core.durations import DurationLike
from ...core.trigger import parse_period
from ...core.utils.errors import InvalidArgumentError, logger
from ...core.utils.validation import validate_integer, validate_nonnegative
from ..checkpointing.checkpoint import find_checkpoint_callbacks
from ..checkpointing.initial_snapshot import InitialSnapshot
from .clip_threshold import validate_tolerance
from .divergence_monitor import DivergenceMonitor
from .recovery_policy import RECOVERY_STEPS, Alarm, RecoveryPolicy
from .spike_detector import Anomaly, SpikeDetector

if TYPE_CHECKING:
    from ...core import Context
    from ...core.session import Snapshot

_READ_INTERVAL = 10
_MIN_HEALTHY_STEPS = 10
"""Before a rising loss, a snapshot is trusted only if this many healthy steps followed it."""
_MIN_SNAPSHOT_INTERVAL = 25
_MAX_SNAPSHOT_INTERVAL = 200


class _RestorePoint(NamedTuple):
    """The training state and the loss statistics before `step`."""

    step: int
    snapshot: Snapshot
    detector: SpikeDetector


class Rollback(Callback):
    """On NaN or a loss spike, restores the training state from a snapshot. Data and step count continue.

    If another anomaly follows soon, the recovery has failed: an older snapshot is restored and the learning
    rate is cut. A step whose update was skipped or clipped by `GradientGuard` is not an anomaly.

    Args:
        every: The period of snapshots. By default 25 steps, growing to 200 by step 4,000, or by
            step 200 on a device, where a snapshot can take as long as a step.
        keep: The number of snapshots in host memory.
        factor: Multiplies the learning rate after a failed recovery. 1 disables cuts.
        max_failures: The number of failed recoveries to allow. The next raises `TrainingAborted`.
        tolerance: Multiplies the height that a spike needs. With `math.inf` only NaN is an anomaly.
        check_every: The period at which losses are read. By default every step, or every 10 steps on a
            device or on several ranks.
        name: Distinguishes the saved state.

    Raises:
        ValueError: An argument is out of range.
        TypeError: A period is not a duration.
    """

    setting_names = ("every", "keep", "factor", "max_failures", "tolerance", "check_every")
    sits_out_trials = True
    lockstep = True

    def __init__(
        self,
        every: DurationLike | None = None,
        *,
        keep: int = 2,
        factor: float = 0.1,
        max_failures: int = 3,
        tolerance: float = 1.0,
        check_every: DurationLike | None = None,
        name: str | None = None,
    ) -> None:
        self.every = None if every is None else parse_period(every)
        self.check_every = None if check_every is None else parse_period(check_every, "check_every")
        self.keep = validate_integer(keep, "keep", 1)
        self.max_failures = validate_integer(max_failures, "max_failures")
        self.factor = validate_nonnegative(factor, "factor")
        if not 0 < self.factor <= 1:
            raise InvalidArgumentError(
                "factor", f"factor must be above 0 and at most 1; got {factor!r}. Use 1 for no cuts."
            )
        self.tolerance = validate_tolerance(tolerance)
        self.name = name
        self._monitor = DivergenceMonitor()
        self._policy = RecoveryPolicy()
        self._initial_snapshot = InitialSnapshot()
        self._restore_points: list[_RestorePoint] = []
        self._persistent_snapshots: dict[str, Snapshot] = {}
        self._snapshot_interval: int | None = None
        self._read_interval: int | None = None
        self._next_snapshot_step = 0
        self._is_on_device = False

    @property
    def incidents(self) -> int:
        """The number of incidents in the run. A few consecutive alarms are one incident."""
        return self._policy.incident_count

    def prepare(self, ctx: Context) -> None:
        if sum(isinstance(each, Rollback) for each in ctx.callbacks) > 1:
            raise ValueError("Two Rollbacks would each undo the other's recovery. Pass only one.")
        ctx.session.require_snapshots("Rollback")
        if self.factor != 1:
            ctx.session.require_lr_control("Rollback, unless factor=1,")
        ctx.session.track_updates()
        self._snapshot_interval = None if self.every is None else ctx.length.to_steps(self.every)
        self._read_interval = None if self.check_every is None else ctx.length.to_steps(self.check_every)
        if not self._restore_points:
            self._initial_snapshot.prepare(ctx)

    def begin(self, ctx: Context) -> None:
        self._monitor.start(ctx)
        self._is_on_device = ctx.session.any(ctx.session.is_on_device())
        self._persistent_snapshots = ctx.session.persistent_snapshots
        snapshot = self._initial_snapshot.pop(ctx)
        if saved := self._persistent_snapshots.pop(self.state_key, None):
            if saved["optimizer"] is None:
                saved["optimizer"] = snapshot["optimizer"]
            self._restore_points = [_RestorePoint(int(saved["step"]), saved, SpikeDetector())]
        elif not ctx.updated_before_begin and ctx.session.has_nonfinite_state():
            raise TrainingAborted(
                f"The training state is not finite at step {ctx.step}, before Rollback has a snapshot to "
                "restore. Start from other weights, or resume from an earlier checkpoint."
            )
        else:
            self._restore_points = [_RestorePoint(ctx.step, snapshot, copy.deepcopy(self._monitor.detector))]
        if not self._next_snapshot_step:  # a resumed run keeps the snapshot steps of the saved one
            self._next_snapshot_step = ctx.step + self._get_snapshot_interval(ctx.step, bool(saved))

    def step_end(self, ctx: Context) -> None:
        loss = ctx.held_loss
        steps = ctx.step + 1
        self._monitor.add_step(ctx, loss)
        is_on_host = type(loss) is float and ctx.session.communicator.size == 1
        if (
            steps % (self._read_interval or (1 if is_on_host else _READ_INTERVAL)) == 0
            or steps == self._next_snapshot_step
            # The validation after an epoch's last step must see restored weights.
            or (ctx.length.epoch_ranges and ctx.length.step_to_epoch(steps).is_integer())
        ):
            self._check_run(ctx, check_state=steps >= self._next_snapshot_step)
            if steps >= self._next_snapshot_step and not self._monitor.has_elevated_loss:
                self._take_snapshot(ctx)

    def before_checkpoint(self, ctx: Context) -> None:
        if not self._restore_points:  # requested from an earlier callback's `begin`
            return
        self._check_run(ctx, check_state=True)
        self._persistent_snapshots.pop(self.state_key, None)
        is_recovering = self._restore_points[-1].step < self._policy.restore_step < ctx.progress.steps
        if self._monitor.has_elevated_loss or is_recovering:
            # The checkpoint's weights may have diverged already, so it includes the oldest snapshot.
            step, snapshot, _ = self._restore_points[0]
            # One rank writes the file, and the ranks may hold different optimizer states.
            optimizer_state = snapshot["optimizer"] if ctx.session.communicator.size == 1 else None
            self._persistent_snapshots[self.state_key] = {
                **snapshot,
                "optimizer": optimizer_state,
                "step": step,
            }

    def before_end(self, ctx: Context) -> None:
        self._check_run(ctx, check_state=True)

    def close(self) -> None:
        self._persistent_snapshots.pop(self.state_key, None)
        self._persistent_snapshots = {}
        self._restore_points = []
        self._initial_snapshot.clear()
        self._monitor.stop()

    def state_dict(self) -> dict[str, Any]:
        return {
            **self._monitor.state_dict(),
            "incidents": self._policy.state_dict(),
            "next_snapshot_step": self._next_snapshot_step,
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._monitor.load_state_dict(state)
        self._policy = RecoveryPolicy.from_state_dict(state["incidents"])
        self._next_snapshot_step = state.get("next_snapshot_step", 0)

    def _get_snapshot_interval(self, step: int, is_recovering: bool) -> int:
        default = min(
            max(_MIN_SNAPSHOT_INTERVAL, step if self._is_on_device else step // 20), _MAX_SNAPSHOT_INTERVAL
        )
        interval = self._snapshot_interval or default
        return min(interval, RECOVERY_STEPS) if is_recovering else interval

    def _take_snapshot(self, ctx: Context) -> None:
        step = ctx.progress.steps
        self._persistent_snapshots.pop(self.state_key, None)
        oldest = self._restore_points.pop(0).snapshot if len(self._restore_points) == self.keep else None
        snapshot = ctx.session.snapshot(reuse=oldest)
        self._restore_points.append(_RestorePoint(step, snapshot, copy.deepcopy(self._monitor.detector)))
        self._next_snapshot_step = step + self._get_snapshot_interval(step, is_recovering=False)

    def _check_run(self, ctx: Context, check_state: bool) -> None:
        """Evaluate the unread losses and, with `check_state`, the training state. Act on an alarm."""
        alarm = self._monitor.find_alarm(ctx, self.tolerance)
        if alarm is None and check_state and ctx.session.has_nonfinite_state():
            last_step = ctx.progress.steps - 1
            alarm = Alarm(Anomaly.NONFINITE_STATE.value, last_step, last_step)
        if alarm is None:
            return
        is_caused_by_data = self._policy.is_caused_by_data(alarm)
        if is_caused_by_data and alarm.is_level_shift:
            self._monitor.accept_level()
            self._report_action(
                ctx, "the loss is as high on the restored weights, so its new level is accepted"
            )
            return
        has_failed = self._policy.add_alarm(alarm)
        snapshot_step = self._restore_state(ctx, alarm, has_failed)
        cause = f"{alarm.description} at step {alarm.step}, back to the weights of step {snapshot_step}"
        if has_failed and self._policy.failure_count > self.max_failures:
            self._report_action(ctx, f"{cause}, and aborting")
            for checkpoint in find_checkpoint_callbacks(ctx):
                checkpoint.request()
            ctx.defer(partial(self._abort_run, cause), last=True)
        else:
            self._report_action(ctx, cause, cut=has_failed and not is_caused_by_data and self.factor != 1)

    def _restore_state(self, ctx: Context, alarm: Alarm, skip_latest: bool) -> int:
        """Restore the latest snapshot that healthy losses have followed, and return its step."""
        points = self._restore_points
        step = ctx.progress.steps
        if len(points) > 1 and skip_latest:
            points.pop()
        last_trusted_step = alarm.start_step - (1 if alarm.is_sudden else _MIN_HEALTHY_STEPS)
        while len(points) > 1 and points[-1].step > last_trusted_step:
            points.pop()
        point = points[-1]
        ctx.session.restore(point.snapshot)
        if ctx.session.has_nonfinite_state():
            raise TrainingAborted(
                f"Rollback cannot recover from {alarm.description} at step {alarm.step}: the training state "
                f"is not finite after restoring the snapshot of step {point.step}. Resume from a checkpoint."
            )
        self._monitor.restore(ctx.session, point.detector)
        self._policy.record_rollback(step, point.step)
        self._next_snapshot_step = step + self._get_snapshot_interval(step, is_recovering=True)
        return point.step

    def _report_action(self, ctx: Context, cause: str, cut: bool = False) -> None:
        if cut and (old_lr := ctx.session.get_learning_rate()):
            new_lr = old_lr * self.factor * self._policy.pop_warmup_factor()
            ctx.session.set_learning_rate(new_lr, cause=f"Rollback: {cause}")
            cause += f"; the learning rate is cut from {old_lr:g} to {new_lr:g}"
        else:
            ctx.record(f"Rollback: {cause}")
        if ctx.rank == 0:
            logger.warning("Rollback: %s.", cause)

    def _abort_run(self, cause: str) -> None:
        raise TrainingAborted(
            f"Rollback aborts after {self._policy.failure_count} failed recoveries (max_failures="
            f"{self.max_failures}): {cause}. Check the data near that step, or lower the learning rate. "
            "If such a loss is expected, raise tolerance=."
        )
