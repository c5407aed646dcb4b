"""The callback that decides when a run is saved."""

from __future__ import annotations

import os
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ...core import Callback
from ...core.durations import DurationLike
from ...core.trigger import PeriodicTrigger, parse_period
from ...core.utils.errors import InvalidArgumentError
from ...core.utils.storage import redact_url
from ...core.utils.validation import validate_integer
from ..monitoring.metric_monitor import MetricMonitor
from .directory import CheckpointDirectory
from .entries import Score, sanitize_monitor
from .stores import parse_location
from .writer import DirectoryWriter

if TYPE_CHECKING:
    from ...core import Context
    from ...core.session import Snapshot


class _BestMonitor(MetricMonitor):
    """Follows `Checkpoint`'s metric, and keeps each new best until `take_score` is called."""

    def __init__(self, monitor: str, mode: str | None) -> None:
        super().__init__(monitor, mode, 0.0, "rel", None, "Checkpoint")
        self.criterion = (self.mode, sanitize_monitor(monitor))
        self._has_improved = False

    def observe(self, ctx: Context, improved: bool) -> None:
        self._has_improved = improved

    def take_score(self) -> Score | None:
        """The score of the value just observed, if it is a new best."""
        has_improved = self._has_improved
        self._has_improved = False
        best = self.tracker.best
        return Score(*self.criterion, best) if has_improved and best is not None else None


class Checkpoint(Callback):
    """Saves the whole run after each period, at each new best of a metric, and when the run ends.

    A checkpoint is taken once every callback has acted on its step, and on any validation or epoch end that
    follows. It becomes visible only when complete.

    Args:
        dir: A local directory or an fsspec URL, such as "s3://bucket/run".
        every: The period, in any unit.
        keep: How many of the latest checkpoints to keep, beside the best. `None` keeps all.
        monitor: A metric at whose every new best to save.
        mode: "min" or "max". It may be omitted if `monitor` ends in "loss".
        background: Whether to copy the state and write it while training continues. If false, training
            waits for the write, and no memory is needed for a copy.
        trainable_only: Whether to omit frozen parameters. A resume then checks that they are unchanged.
        name: Distinguishes the saved states of two instances with the same `monitor`.

    Raises:
        InvalidArgumentError: An argument is invalid, or `mode` is given without `monitor`.
    """

    setting_names = ("dir", "every", "keep", "monitor", "mode")
    sits_out_trials = True
    acts_outside = True
    exclusive = True
    lockstep = True
    metric_lockstep = True

    def __init__(
        self,
        dir: str | os.PathLike[str],
        every: DurationLike = "1 epoch",
        keep: int | None = 3,
        monitor: str | None = None,
        mode: str | None = None,
        *,
        background: bool = True,
        trainable_only: bool = False,
        name: str | None = None,
    ) -> None:
        if monitor is None and mode is not None:
            raise InvalidArgumentError(
                "mode", f'mode={mode!r} needs a metric to compare. Give monitor=, such as "val_loss".'
            )
        for parameter, value in (("background", background), ("trainable_only", trainable_only)):
            if not isinstance(value, bool):
                raise InvalidArgumentError(
                    parameter, f"{parameter} must be True or False; got {value!r:.80}."
                )
        self._location = parse_location(dir)
        self.dir = self._location if isinstance(self._location, Path) else redact_url(self._location)
        """The directory, or its URL without credentials."""
        self.every = parse_period(every)
        self.keep = None if keep is None else validate_integer(keep, "keep", 1)
        self.monitor = monitor
        self._best = None if monitor is None else _BestMonitor(monitor, mode)
        self.mode = self._best.mode if self._best else None
        self.background = background
        self.trainable_only = trainable_only
        self.name = name
        self._ctx: Context | None = None
        self._trigger: PeriodicTrigger | None = None
        self._writer: DirectoryWriter | None = None
        self._saved_step: int | None = None
        self._is_branch_unsaved = False
        self._must_wait = False
        self._score: Score | None = None
        self._score_saved_step: int | None = None
        self._scored_weights: Snapshot | None = None

    @staticmethod
    def latest(dir: str | os.PathLike[str]) -> Path | str | None:
        """The newest usable checkpoint in `dir`, or `None`: a `Path`, or a URL if `dir` is one.

        It waits for a write that this process has begun. It skips, with a warning, a checkpoint that is
        damaged, and one whose state is not finite if there is another.
        """
        entry = CheckpointDirectory(parse_location(dir)).find_latest()
        return entry.path if entry else None

    @staticmethod
    def best(dir: str | os.PathLike[str], monitor: str | None = None) -> Path | str | None:
        """Like `latest`, for the best value of `monitor`: by default the metric that was last monitored."""
        directory = CheckpointDirectory(parse_location(dir))
        entry = directory.find_best(None if monitor is None else sanitize_monitor(monitor))
        return entry.path if entry else None

    def request_final_save(self) -> None:
        """On every rank, after the last step: save, unless this step has a checkpoint."""
        if self._ctx is not None and self._saved_step != self._ctx.progress.steps:
            self._defer_save()

    def request(self) -> None:
        """From a hook, on every rank: save once every callback has acted on the present step.

        The checkpoint is complete before any action that is deferred after this call.
        """
        self._must_wait = True
        self._defer_save()

    @property
    def reads_epoch_loss(self) -> bool:
        return self.monitor == "loss"

    def prepare(self, ctx: Context) -> None:
        for other in find_checkpoint_callbacks(ctx):
            if other is not self and _normalize(other.dir) == _normalize(self.dir):
                raise ValueError(
                    f"Two Checkpoints have dir='{self.dir}' and would prune each other's files. Pass a "
                    "different dir to each."
                )
        self._ctx = ctx
        self._trigger = PeriodicTrigger(self.every, ctx, exact=False)
        ctx.session.enable_checkpoints()
        if self._best:
            self._best.prepare(ctx)

    def before_begin(self, ctx: Context) -> None:
        self._must_wait = False
        self._score = None
        self._open_writer(ctx)
        if self.trainable_only:
            ctx.session.track_frozen_parameters()

    def step_end(self, ctx: Context) -> None:
        if self._writer is not None:
            self._writer.raise_if_failed()
        # A branch saves at once, so that `latest` does not return to the later checkpoints after a crash.
        if self._is_due(ctx, "step_end") or self._is_branch_unsaved or ctx.reached_length:
            self._defer_save()

    def eval_end(self, ctx: Context) -> None:
        if self._best:
            self._best.eval_end(ctx)
        self._handle_metrics(ctx)

    def epoch_end(self, ctx: Context) -> None:
        if self._best:
            self._best.epoch_end(ctx)
        if self._is_due(ctx, "epoch_end") or (ctx.reached_length and self._saved_step != ctx.step):
            self._defer_save()
        if not ctx.cut_short:
            self._handle_metrics(ctx)

    def before_end(self, ctx: Context) -> None:
        self._must_wait = True
        if self._saved_step != ctx.step:
            self._defer_save()
        elif self._writer is not None:
            self._writer.finish()

    def end(self, ctx: Context) -> None:
        if self._best:
            self._best.end(ctx)

    def close(self) -> None:
        ctx = self._ctx
        writer = self._writer
        self._writer = None
        self._scored_weights = None
        if ctx is None or writer is None:
            return
        # A failed write must not replace the error that ends the run, and is lost in a closing generator.
        is_unwinding = sys.exception() is not None or ctx.error is not None
        try:
            writer.close(raise_error=not is_unwinding)
        finally:
            ctx.session.release_buffers()

    def settings(self) -> dict[str, Any]:
        """The two flags appear only when they are not at their defaults, as in states that predate them."""
        settings = super().settings()
        if not self.background:
            settings["background"] = False
        if self.trainable_only:
            settings["trainable_only"] = True
        return settings

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_ctx": None, "_writer": None, "_scored_weights": None}

    def state_dict(self) -> dict[str, Any]:
        return self._best.state_dict() if self._best else {}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        if self._best:
            self._best.load_state_dict(state)

    def _open_writer(self, ctx: Context) -> DirectoryWriter:
        self._writer = DirectoryWriter(ctx.session, self._location, ctx.run_id, self.keep)
        start = self._writer.open(ctx.step, self._best.criterion if self._best else None)
        self._saved_step = ctx.step if start.is_saved else None
        self._is_branch_unsaved = start.is_new_branch
        if self._best:
            self._best.tracker.reset(start.best_value)
        return self._writer

    def _is_due(self, ctx: Context, event: str) -> bool:
        return self._trigger is not None and self._trigger.event == event and self._trigger.due(ctx)

    def _handle_metrics(self, ctx: Context) -> None:
        """Save a new best; and save again if this step's checkpoint was taken before this event."""
        score = self._best.take_score() if self._best else None
        if score is not None:
            if self._writer is not None:
                self._writer.wait_for_buffers()
            self._score = score
            self._score_saved_step = None
            self._scored_weights = ctx.session.snapshot_scored_weights(reuse=self._scored_weights)
        if score is not None or self._saved_step == ctx.step:
            self._defer_save()

    def _defer_save(self) -> None:
        if self._ctx is None:
            raise RuntimeError(
                "Checkpoint.request() was called outside a run. Call it from a callback's hook."
            )
        self._ctx.defer(self._save)

    def _save(self) -> None:
        ctx = self._ctx
        assert ctx is not None
        writer = self._writer or self._open_writer(ctx)  # a loop may call end() after a break has closed it
        for callback in find_checkpoint_callbacks(ctx):  # they share the buffers that hold the copy
            callback._finish_write()
        is_last = ctx.reached_length or ctx.stop_cause is not None
        background = self.background and not (self._must_wait or is_last)
        if self._score_saved_step not in (None, ctx.step):  # a second save of the best step is the best too
            self._score = None
        write = ctx.session.capture_checkpoint(
            copy=background,
            trainable_only=self.trainable_only,
            scored_weights=self._scored_weights if self._score else None,
        )
        writer.write(ctx.step, write, self._score, background=background)
        self._saved_step = ctx.step
        self._score_saved_step = ctx.step
        self._is_branch_unsaved = False
        self._must_wait = False

    def _finish_write(self) -> None:
        if self._writer is not None:
            self._writer.finish()


def find_checkpoint_callbacks(ctx: Context) -> list[Checkpoint]:
    """The run's `Checkpoint` callbacks."""
    return [each for each in ctx.callbacks if isinstance(each, Checkpoint)]


def _normalize(location: Path | str) -> Path | str:
    return location.resolve() if isinstance(location, Path) else location.rstrip("/")
