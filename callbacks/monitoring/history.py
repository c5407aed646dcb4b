"""Records what a run did."""

from __future__ import annotations

import os
from collections.abc import Mapping
from contextlib import suppress
from enum import Enum, auto
from pathlib import Path
from typing import Any, ClassVar

from ...core import Callback, Context
from ...core.lr.controller import Change
from ...core.utils import plotting
from ...core.utils.errors import InvalidArgumentError
from ...core.utils.file_lock import FileLock
from ...core.utils.storage import is_url, redact_url
from ...core.utils.validation import to_float
from .metric_monitor import get_metric_alias
from .recording.data import HistoryData, MetricsRecord, Stop
from .recording.float_array import FloatArray
from .recording.reader import SavedPrefix, read_history
from .recording.recorder import Recorder
from .recording.resume import FilePosition, read_existing_header
from .recording.status import LOOP_EXITED, Outcome, RunStatus, classify_error
from .recording.writer import HistoryWriter


class _Phase(Enum):
    PREPARED = auto()
    RECORDING = auto()
    ENDED = auto()
    """`end` has fired, and `close` has not."""
    CLOSED = auto()


class History(Callback):
    """Records each step's applied rate and loss, each change with its cause, the metrics and the status.

    Args:
        path: A JSON Lines file in which rank 0 keeps the record, and from which a resumed run continues it.
        name: Distinguishes two histories. The applied rate goes to the host's logger as "lr-NAME", or as
            "lr" without a name.

    Raises:
        InvalidArgumentError: `path` is a URL.
    """

    setting_names: ClassVar[tuple[str, ...]] = ("path",)
    exclusive = True
    lockstep = True
    metric_lockstep = True

    def __init__(self, path: str | os.PathLike[str] | None = None, *, name: str | None = None) -> None:
        if path is not None and is_url(path):
            raise InvalidArgumentError(
                "path",
                f"path must be on a mounted file system, because History appends to it; got the URL "
                f"{redact_url(path)!r}. Give a local path, and upload the file after the run.",
            )
        self.path = None if path is None else Path(path).expanduser()
        self.name = name
        self._data = HistoryData()
        self._saved_prefix: SavedPrefix | None = None
        """The part of the file that precedes `_data`, until it is first needed."""
        self._phase = _Phase.PREPARED
        self._run_id = ""
        self._position = FilePosition()
        self._partial_epoch = MetricsRecord(-1, 0, {})
        """The last metrics of an epoch that the end of the run cut short."""
        self._early_changes: list[Change] = []
        self._early_scalars: list[tuple[str, Any]] = []
        self._ctx: Context | None = None
        self._recorder = Recorder(self._data, None, {}, ())
        self._writer: HistoryWriter | None = None
        self._is_checkpoint_due = False
        self._is_first_step = True
        self._is_sweeping = False
        self._log_every = 0

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> History:
        """Read a history file.

        Raises:
            ValueError: The file is damaged, or is not a history file of a known format.
        """
        history = cls()
        with Path(path).expanduser().open("rb") as stream:
            history._data = read_history(stream, path)
        return history

    # The record

    @property
    def data(self) -> HistoryData:
        """The whole record, including the part before a resume and the values that were on a device."""
        self._recorder.read_held_values()
        if self._saved_prefix is not None:
            self._data.prepend(self._saved_prefix.read())
            self._saved_prefix = None
        return self._data

    @property
    def lr(self) -> FloatArray:
        """Each step's applied rate, from `first_step` on."""
        return self._get_host_data().lr

    @property
    def loss(self) -> FloatArray:
        """Each step's loss on this rank, from `first_step` on. It is NaN where the step reported none."""
        return self.data.loss

    @property
    def first_step(self) -> int:
        """The step of `lr[0]`: 0, unless the run was resumed without its file."""
        return self._get_host_data().first_step

    @property
    def changes(self) -> list[Change]:
        """Each change of the learning rate and each other action: its `step`, `old`, `new` and `cause`."""
        return self._get_host_data().changes

    @property
    def metrics(self) -> dict[str, list[float]]:
        """The values of each metric and each logged scalar, in order."""
        return self.data.metrics

    @property
    def metric_steps(self) -> dict[str, list[int]]:
        """The number of steps done when each value of `metrics` arrived."""
        return self.data.metric_steps

    @property
    def epoch_starts(self) -> dict[int, int]:
        """Each epoch's first step."""
        return self._get_host_data().epoch_starts

    @property
    def stop(self) -> Stop | None:
        """The step and the cause, if a callback stopped the run."""
        return self._data.stop

    @property
    def status(self) -> RunStatus | None:
        """One of "running", "finished", "stopped", "preempted" and "failed"; `None` if it is unknown."""
        return self._data.status

    @property
    def status_cause(self) -> str | None:
        """Why the run was stopped, was preempted or failed."""
        return self._data.status_cause

    def plot(self, path: str | os.PathLike[str] | None = None, *, log: bool = False) -> Any:
        """Draw the loss, the rate, the events and the metrics. Returns the matplotlib figure.

        Args:
            path: A file to save the figure to.
            log: Draw the rate on a logarithmic scale.
        """
        from .history_plot import plot_histories

        return plot_histories({"": self.data}, path, log=log)

    def _repr_png_(self) -> bytes:
        return plotting.render_png(self.plot())

    # Events

    def prepare(self, ctx: Context) -> None:
        if self._phase is _Phase.CLOSED:
            self._phase = _Phase.PREPARED
        was_sweeping = self._is_sweeping
        self._is_sweeping = any(each.suspends_callbacks for each in ctx.callbacks)
        if was_sweeping and not self._is_sweeping and self._phase is _Phase.RECORDING:
            self._recorder.add_sweep_end(ctx.progress.steps)
        ctx.session.add_change_listener(self._add_change)
        ctx.add_log_listener(lambda name, value: self._add_scalar(ctx, name, value))

    def before_begin(self, ctx: Context) -> None:
        self._phase = _Phase.PREPARED
        if self.path is not None and ctx.rank == 0:
            read_existing_header(self.path)
            FileLock(self.path).check_available()

    def begin(self, ctx: Context) -> None:
        boundary_metrics = self._rewind(ctx)
        self._data.status = RunStatus.RUNNING
        self._data.status_cause = None
        self._recorder = Recorder(self._data, self._writer, _get_monitors(ctx), boundary_metrics)
        self._ctx = ctx
        self._run_id = ctx.run_id
        self._phase = _Phase.RECORDING
        self._is_first_step = True
        self._log_every = ctx.host.log_every if ctx.rank == 0 else 0
        for change in self._early_changes:
            self._add_change(change)
        for name, value in self._early_scalars:
            self._add_scalar(ctx, name, value)
        self._early_changes.clear()
        self._early_scalars.clear()

    def epoch_begin(self, ctx: Context) -> None:
        self._data.epoch_starts[ctx.epoch] = ctx.step

    def step_end(self, ctx: Context) -> None:
        data = self._data
        if self._is_first_step:
            self._is_first_step = False
            self._recorder.confirm_progress(ctx.step + 1)
            data.advance_to(ctx.step)
            data.epoch_starts.setdefault(ctx.epoch, ctx.step)
        data.lr.values.append(lr := ctx.lr)
        if type(loss := ctx.held_loss) is float:
            data.loss.values.append(loss)
        else:
            self._recorder.add_held_loss(ctx, loss)
            loss = None
        if self._writer is not None:
            self._writer.write_step(ctx.step, ctx.epoch, lr, loss)
            if ctx.reached_length:
                self._writer.mark_complete()
        if self._log_every and (ctx.step + 1) % self._log_every == 0:
            ctx.host.log(f"lr-{self.name}" if self.name else "lr", lr)  # ctx.log would record it twice

    def eval_end(self, ctx: Context) -> None:
        self._recorder.add_metrics(MetricsRecord(ctx.step, ctx.epoch, ctx.metrics))

    def epoch_end(self, ctx: Context) -> None:
        values = {name: value for name, value in ctx.metrics.items() if name not in ctx.from_validation}
        metrics = MetricsRecord(ctx.step, ctx.epoch, values, ctx.cut_short)
        self._recorder.add_metrics(metrics)
        if ctx.cut_short:
            self._partial_epoch = metrics

    def before_checkpoint(self, ctx: Context) -> None:
        self._is_checkpoint_due = True

    def end(self, ctx: Context) -> None:
        self._phase = _Phase.ENDED
        if ctx.stop_cause is not None:
            self._recorder.add_stop(Stop(ctx.step, ctx.stop_cause))
        if self._writer is not None:
            self._writer.mark_saved(ctx.step)

    def close(self) -> None:
        ctx = self._ctx
        if ctx is None:
            return
        outcome = self._get_outcome(ctx)
        self._ctx = None
        self._writer = None
        self._phase = _Phase.CLOSED
        with suppress(RuntimeError):  # the error that ends the run may have left the device unusable
            self._recorder.read_held_values()
        self._recorder.close(outcome)

    # State

    def state_dict(self) -> dict[str, Any]:
        if self.path is None:
            return {}
        if self._writer is not None and self._ctx is not None:
            self._recorder.read_held_values()
            if self._is_checkpoint_due or _may_be_user_checkpoint(self._ctx):
                self._writer.mark_saved(self._ctx.progress.steps)
            self._position = self._writer.get_position()
        self._is_checkpoint_due = False
        return {"bytes": self._position.size, "checksum": self._position.checksum}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._writer = None
        self._is_sweeping = False
        self._position = FilePosition(state.get("bytes", 0), state.get("checksum"))

    def __getstate__(self) -> dict[str, Any]:
        """A copy has the record, and no access to the run or the file."""
        data = self.data
        detached: dict[str, Any] = {"_ctx": None, "_writer": None, "_early_scalars": []}
        return {**vars(self), **detached, "_recorder": Recorder(data, None, {}, ())}

    # Internals

    def _get_host_data(self) -> HistoryData:
        """`data` for the fields that are never on a device, so that reading them does not wait for one."""
        return self._data if self._saved_prefix is None else self.data

    def _rewind(self, ctx: Context) -> list[MetricsRecord]:
        """Make the data and the file end at `ctx.step`. Returns the `Recorder`'s boundary metrics."""
        step = ctx.step
        data = self._data
        self._writer = None
        self._saved_prefix = None
        if self.path is not None and ctx.rank == 0:
            self._writer = HistoryWriter(self.path.resolve(), ctx.run_id, self._position, step)
            self._data = HistoryData(step)
            if ctx.resumed:
                self._saved_prefix = SavedPrefix(self._writer.path, self._writer.get_position().size)
            return self._writer.boundary_metrics
        # A state that was saved inside `step_end` may still owe this callback its last step.
        if ctx.resumed and ctx.run_id == self._run_id and data.first_step <= step <= data.end_step + 1:
            partial_names = self._partial_epoch.values if self._partial_epoch.step == step else {}
            return [
                MetricsRecord(step, ctx.epoch, {name: value}, name in partial_names)
                for name, value in data.truncate(step)
            ]
        self._data = HistoryData(step, epoch_starts={ctx.epoch: step} if ctx.resumed else {})
        return []

    def _add_change(self, change: Change) -> None:
        if self._phase in (_Phase.PREPARED, _Phase.CLOSED):
            self._early_changes.append(change)
        else:
            self._recorder.add_change(change)

    def _add_scalar(self, ctx: Context, name: str, value: Any) -> None:
        if self._phase is _Phase.PREPARED:
            self._early_scalars.append((name, value))
        elif self._phase is _Phase.CLOSED:  # such as a test score, logged after the loop
            self._recorder.add_scalar(ctx, name, to_float(value, name))
        else:
            self._recorder.add_scalar(ctx, name, value)

    def _get_outcome(self, ctx: Context) -> Outcome:
        if ctx.error is not None:
            return classify_error(ctx.error)
        if ctx.stop_cause is not None:
            return Outcome(RunStatus.STOPPED, ctx.stop_cause)
        return (
            Outcome(RunStatus.FINISHED) if self._phase is _Phase.ENDED or ctx.reached_length else LOOP_EXITED
        )


def _get_monitors(ctx: Context) -> dict[str, str]:
    """The mode of each metric that a callback monitors."""
    return {
        name: mode
        for callback in ctx.callbacks
        if callback.monitor and (mode := getattr(callback, "mode", None)) in ("min", "max")
        for name in (callback.monitor, get_metric_alias(callback.monitor))
    }


def _may_be_user_checkpoint(ctx: Context) -> bool:
    """On several ranks `hook.state_dict()` fires no `before_checkpoint`, since one rank may call it alone."""
    return ctx.session.communicator.size > 1 and not ctx.session.saves_checkpoints and ctx.error is None
