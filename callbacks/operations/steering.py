"""Applies commands that `epochend steer` sends to a live run."""

from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

from ...core import Signal
from ...core.durations import Duration, DurationLike, get_clock_name, parse_duration
from ...core.trigger import PeriodicTrigger, parse_period
from ...core.utils.errors import escape_text, logger
from ...core.utils.file_lock import FileLock
from ..checkpointing.checkpoint import find_checkpoint_callbacks
from ..checkpointing.stores import parse_local_directory
from .annealing import AnnealingCallback, require_exclusive_lr_control
from .command_queue import CommandQueue, Reply, SteeringStatus
from .polling import PollingInterval
from .steering_command import Command, validate_positive

if TYPE_CHECKING:
    from ...core import Context


class Steering(AnnealingCallback):
    """Applies `epochend steer DIR` with `--scale`, `--lr`, `--anneal`, `--checkpoint` or `--stop`.

    A command is applied once, at the same step on all ranks. If the run has a `Checkpoint`, it is saved
    before the sender gets its reply, so that a crash cannot undo the command.

    Args:
        dir: A directory on a mounted file system. A `Checkpoint` of the same run may share it.
        every: How often rank 0 polls for commands. By default every ten steps, or about once a second if
            that is sooner.
        name: The key of the saved state. A new name discards a saved anneal.

    Raises:
        InvalidArgumentError: `dir` is empty or a URL, or `every` is not a positive duration.
    """

    setting_names = ("dir", "every")
    acts_outside = True

    def __init__(
        self, dir: str | os.PathLike[str], every: DurationLike | None = None, *, name: str | None = None
    ) -> None:
        self.dir = parse_local_directory(dir)
        self.every = None if every is None else parse_period(every)
        self.name = name
        self._queue: CommandQueue | None = None
        self._lock: FileLock | None = None

    def prepare(self, ctx: Context) -> None:
        for other in ctx.callbacks:
            if (
                isinstance(other, Steering)
                and other is not self
                and other.dir.resolve() == self.dir.resolve()
            ):
                raise ValueError(f"Two Steering callbacks have dir='{self.dir}'. Remove one of them.")
        self._trigger = None if self.every is None else PeriodicTrigger(self.every, ctx, exact=False)
        self._checkpoints = find_checkpoint_callbacks(ctx)
        super().prepare(ctx)

    def before_begin(self, ctx: Context) -> None:
        if ctx.rank == 0:
            FileLock(CommandQueue(self.dir).path).check_available()

    def begin(self, ctx: Context) -> Signal | None:
        self._polling = PollingInterval(ctx)
        self._run_id = ctx.run_id
        self._final_status = SteeringStatus.INTERRUPTED
        self._is_stop_requested = False
        self._has_warned = False
        self._pending_replies: list[tuple[str, Reply]] = []
        if ctx.rank == 0:
            self._open_queue()
            if self._anneal is not None and self._anneal.is_over(ctx):
                logger.warning(
                    "This run was annealed to 0 by a steering command, so it has no update left. To continue "
                    "training, resume from a checkpoint older than the command, or give Steering a new name=."
                )
        return self._request_stop(ctx) if self._apply_anneal(ctx) else None

    def step_end(self, ctx: Context) -> Signal | None:
        if self._lock is not None and self._lock.is_superseded:
            self._handle_takeover(self._lock)
        if self._trigger is None:
            is_due = ctx.progress.steps >= self._polling.next_step
        else:
            is_due = self._trigger.event == "step_end" and self._trigger.due(ctx)
        return self._handle_event(ctx, poll=is_due)

    def eval_end(self, ctx: Context) -> Signal | None:
        return self._handle_event(ctx, poll=False)

    def epoch_end(self, ctx: Context) -> Signal | None:
        if ctx.cut_short:
            return None
        is_due = self._trigger is not None and self._trigger.event == "epoch_end" and self._trigger.due(ctx)
        return self._handle_event(ctx, poll=is_due)

    def end(self, ctx: Context) -> None:
        self._final_status = SteeringStatus.ENDED

    def close(self) -> None:
        queue = self._queue
        lock = self._lock
        self._queue = None
        self._lock = None
        if lock is None:
            return
        if queue is not None and not lock.is_superseded:
            with self._suppress_io_errors():
                self._close_queue(queue)
        lock.release()

    def _open_queue(self) -> None:
        queue = CommandQueue(self.dir)
        queue.create_directories()
        self._lock = FileLock(queue.path)
        self._lock.acquire()
        queue.write_marker(self._run_id, SteeringStatus.RUNNING)
        self._queue = queue

    def _close_queue(self, queue: CommandQueue) -> None:
        for name, _ in self._pending_replies:
            queue.write_reply(name, Reply(False, "The run took the command, but failed before saving it."))
        if queue.read_marker().run_id == self._run_id:
            queue.write_marker(self._run_id, self._final_status)
        if self._final_status is SteeringStatus.ENDED:
            for name, _ in queue.take_commands(self._run_id):
                queue.write_reply(name, Reply(False, "The run has ended."))

    def _handle_takeover(self, lock: FileLock) -> None:
        """A later hook in this process has begun with the same directory, and this one is still training."""
        if lock.is_held_in_process():
            raise ValueError(
                f"Two hooks have a Steering with dir='{self.dir}', so a command would reach only one of "
                "their optimizers. Pass a different dir to each."
            )
        self._queue = None
        self._lock = None
        logger.warning("A later run has used %s, so this run takes no more steering commands.", self.dir)

    def _handle_event(self, ctx: Context, poll: bool) -> Signal | None:
        if self._anneal is not None and self._anneal.clock != "steps":
            ctx.read_clocks()
        if poll:
            self._poll_commands(ctx)
        return self._request_stop(ctx) if self._apply_anneal(ctx) or self._is_stop_requested else None

    def _poll_commands(self, ctx: Context) -> None:
        commands: list[tuple[str, Command]] = []
        if self._queue is not None:
            with self._suppress_io_errors():
                commands = self._queue.take_commands(self._run_id)
        if not self._polling.poll_ranks(ctx, bool(commands)):
            return
        for name, command in ctx.session.gather(commands)[0]:
            try:
                outcome = self._apply_command(ctx, command)
            except ValueError as error:
                self._send_reply(name, Reply(False, str(error)))
                continue
            message = f"{command} after {ctx.progress.steps} steps: {outcome}."
            self._pending_replies.append((name, Reply(True, message)))
            if ctx.rank == 0:
                logger.warning("Steering: %s", message)
        if self._pending_replies:
            for checkpoint in self._checkpoints:
                checkpoint.request()
            ctx.defer(self._send_pending_replies)

    def _apply_command(self, ctx: Context, command: Command) -> str:
        """Apply a command and describe the outcome; or raise `ValueError`, with nothing changed."""
        cause = f"Steering: {command}"
        if command.action == "checkpoint":
            if not self._checkpoints:
                raise ValueError("This run has no Checkpoint among its callbacks, so it cannot save.")
            outcome = f"saved in {', '.join(escape_text(each.dir) for each in self._checkpoints)}"
        elif command.action == "stop":
            self._is_stop_requested = True
            outcome = "the run stops" + ("" if ctx.host.can_stop() else " at its minimum of epochs or steps")
        else:
            require_exclusive_lr_control(ctx, f"--{command.action}")
            if command.action == "anneal":
                outcome = self._anneal_over(ctx, ctx.length.resolve(parse_duration(command.value)))
            else:
                old = ctx.session.get_learning_rate()
                new = validate_positive(
                    command.value * (old if command.action == "scale" else 1), "The new rate"
                )
                outcome = f"the learning rate goes from {old:g} to {new:g}"
                if new != old:
                    ctx.session.set_learning_rate(new, cause)
                    return outcome
        ctx.record(cause)
        return outcome

    def _anneal_over(self, ctx: Context, length: Duration) -> str:
        if ctx.reached_length:
            raise ValueError("The run has made its last update, so there is nothing to anneal.")
        clock = get_clock_name(length)
        step = ctx.progress.steps
        total_steps = ctx.length.steps
        if clock == "steps":
            start: float = step
            end: float = step + ctx.length.to_steps(length, step)
        else:
            start = getattr(ctx.read_clocks(), clock)
            end = start + length.amount
            if not start and clock != "seconds":
                raise ValueError(f"This run counts no {clock}. Give the anneal in steps or in time.")
        self._start_anneal(ctx, clock, start, end)
        if clock == "steps" and total_steps is not None and step < total_steps < end:
            return f"the rate falls to 0 over the {total_steps - step} steps that the run has left"
        return "the rate falls to 0, and then the run stops"

    def _send_pending_replies(self) -> None:
        while self._pending_replies:
            self._send_reply(*self._pending_replies.pop(0))

    def _send_reply(self, name: str, reply: Reply) -> None:
        if self._queue is not None:
            with self._suppress_io_errors():
                self._queue.write_reply(name, reply)

    @contextmanager
    def _suppress_io_errors(self) -> Iterator[None]:
        """A directory that is full, damaged or deleted must not end the training."""
        try:
            yield
        except (OSError, ValueError) as error:
            if not self._has_warned:
                self._has_warned = True
                logger.warning(
                    "Steering cannot use its directory, and training continues: %s", escape_text(error)
                )
