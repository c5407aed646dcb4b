"""The adapter for hand-written loops."""

from __future__ import annotations

import math
import os
import sys
from collections.abc import Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from enum import Enum, auto
from types import TracebackType
from typing import TYPE_CHECKING, Any

from ...core.durations import DurationLike
from ...core.state.phases import RunPhase
from ...core.utils.errors import logger
from ...core.utils.introspection import is_method_lookup
from ..config.normalization import CallbackEntries

if TYPE_CHECKING:
    from ...core.context import Context
    from ...core.state.host_info import NewGroups
    from .options import LogFunction

_MAX_IDLE_ITERATIONS = 1000
_UPDATE_HINT = "Call step_end after each update, and give batches() data that can be read again."


class EpochMode(Enum):
    """Who opens and closes the epochs."""

    NONE = auto()
    """Nobody so far: the loop has only reported steps."""
    PER_PASS = auto()
    """The loop closes them, or each pass of `batches` closes the previous one."""
    EXPLICIT = auto()
    """A generator or `epoch_begin` opens them."""


class EndMode(Enum):
    """Who ends the run."""

    NONE = auto()
    CALLER = auto()
    """The loop called `begin`, so it is expected to call `end`."""
    GENERATOR = auto()
    WITH_BLOCK = auto()


class LoopHook:
    """Runs callbacks in a training loop of your own.

    Args:
        optimizer: A torch or paddle optimizer, a wrapper of one, `optimizers.SGD`, or a list of optimizers
            that step together.
        callbacks: Callbacks and config entries.
        epochs: The whole run's epochs, over all resumes.
        steps_per_epoch: The updates, not the batches, in an epoch.
        steps: The whole run's updates. The run ends at whichever limit is first.
        length: The whole run's length as a duration, such as "10B tokens" or "8 h".
        model: What checkpoints and snapshots hold.
        state: Further objects that training changes, each with `state_dict` and `load_state_dict`.
        resume: A checkpoint to continue from.
        lr: The learning rate, for when the optimizer's may come from a checkpoint.
        new_groups: Whether the rate of a group added mid-run is its "peak" or its "current" rate.
        log: Receives `(name, value)` for each value that is logged.

    Raises:
        ValueError: An argument is out of range, a callback cannot serve this run, or `resume` does not fit.
        TypeError: `optimizer`, an entry of `callbacks` or an object in `state` has the wrong type.
        FileNotFoundError: `resume` does not exist.
    """

    def __init__(
        self,
        optimizer: Any,
        callbacks: CallbackEntries = (),
        *,
        epochs: int | None = None,
        steps_per_epoch: int | None = None,
        steps: int | None = None,
        length: DurationLike | None = None,
        model: Any = None,
        state: Mapping[str, Any] | None = None,
        resume: str | os.PathLike[str] | None = None,
        lr: float | None = None,
        new_groups: NewGroups = "peak",
        log: LogFunction | None = None,
    ) -> None:
        # The runtime is imported here, so that a process that builds no hook, such as a loader's worker that
        # re-imports the training script, does not load it.
        from ...core.runtime.batch_iterator import BatchIterator
        from ...core.runtime.checkpointer import Checkpointer
        from ...core.runtime.runner import Runner
        from ...core.session import create_session
        from ...core.state.length_planner import DeclaredLength
        from .options import AdapterOptions
        from .step_accumulator import create_step_counter

        declared = DeclaredLength(epochs, steps, steps_per_epoch=steps_per_epoch)
        session = create_session(optimizer, model)
        options = AdapterOptions(callbacks, declared, length=length, lr=lr, new_groups=new_groups, log=log)
        host = options.create_host(counted_units=frozenset({"samples", "tokens"}), guarantees_end=False)
        self._runner = Runner(session, options.callbacks, host)
        self._state = self._runner.state
        self._batches = BatchIterator(self._runner)
        self._epoch_mode = EpochMode.NONE
        self._end_mode = EndMode.NONE
        checkpointer = Checkpointer(self._runner, self._batches, dict(state or {}))
        if resume is not None:
            checkpointer.resume(resume)
        self._runner.initialize_lr()
        self._batches.adopt_loop_variables(_get_loop_variables())
        self._batches.mark_epoch_start()
        first_optimizer = optimizer[0] if isinstance(optimizer, list | tuple) else optimizer
        self._count_step = create_step_counter(self._runner, getattr(first_optimizer, "gradient_state", None))
        self._update_step_function()

    # Generators

    def epochs(self) -> Iterator[int]:
        """Yield the epochs that remain, and fire the run's and the epochs' events."""
        runner = self._runner
        state = self._state
        self._batches.adopt_loop_variables(_get_loop_variables())
        with self._run_scope():
            has_warned = False
            while state.has_epoch_to_run:
                first_step = None if state.position.is_epoch_open else self.step
                if not runner.epoch_begin():
                    break
                self._batches.mark_epoch_start()
                yield state.position.epoch
                if self.step == first_step and not state.is_finished:
                    problem = f"Epoch {self.epoch} made no update"
                    if state.host.length.epochs is None:
                        raise RuntimeError(f"{problem}, so this run would never end. {_UPDATE_HINT}")
                    if (state.batch_cursor.batch_count or self.step) and not has_warned:
                        logger.warning("%s. %s", problem, _UPDATE_HINT)
                        has_warned = True
                runner.epoch_end()

    def steps(self) -> Iterator[int]:
        """Yield the steps that remain, and fire the run's events. Epochs pass only with `steps_per_epoch`."""
        runner = self._runner
        state = self._state
        length = state.host.length
        if length.epochs is not None and length.steps_per_epoch is None:
            raise ValueError(
                f"steps() cannot count epochs={length.epochs}. Give steps_per_epoch=, or use epochs()."
            )
        runner.update_host(has_epochs=length.steps_per_epoch is not None)
        self._batches.adopt_loop_variables(_get_loop_variables())
        with self._run_scope():
            progress = state.progress
            step_begin = runner.step_begin
            idle_count = 0
            while state.has_epoch_to_run:
                epoch_limit = state.epoch_step_limit
                while (step := progress.steps) < epoch_limit and step < state.step_limit and step_begin():
                    yield step
                    idle_count = idle_count + 1 if progress.steps == step else 0
                    if idle_count >= _MAX_IDLE_ITERATIONS:
                        raise RuntimeError(f"Step {step} never ends. Call step_end after each update.")
                runner.epoch_begin()
                runner.epoch_end()

    def batches[Batch](self, data: Iterable[Batch]) -> Iterator[Batch]:
        """Yield the batches that remain, opening steps, until the data or the run ends."""
        if self._epoch_mode is EpochMode.EXPLICIT:
            return self._batches.iterate(data)
        self._epoch_mode = EpochMode.PER_PASS
        self._update_step_function()
        return self._iterate_pass(data)

    # The seven events by name

    def begin(self) -> None:
        """Start or resume the run."""
        if self._end_mode is EndMode.NONE:
            self._end_mode = EndMode.CALLER
        self._runner.begin()

    def epoch_begin(self) -> None:
        """Open an epoch."""
        self._epoch_mode = EpochMode.EXPLICIT
        self.begin()
        if not self._state.is_in_epoch and self._runner.epoch_begin():
            self._batches.mark_epoch_start()

    def step_begin(self) -> None:
        """Open a step. Make no update if `should_stop` is then true."""
        self._runner.step_begin()

    def step_end(
        self,
        loss: Any = None,
        samples: Any = None,
        tokens: Any = None,
        outputs: Any = None,
        labels: Any = None,
    ) -> None:
        """Call after each optimizer update, with this rank's loss and counts for the whole step.

        `outputs` and `labels` are for `AccuracyMonitor`. Under accelerate, call it after every batch.
        """
        if outputs is not None:
            self._runner.add_predictions(outputs, labels)
        self._end_step(loss, samples, tokens)

    def eval_end(self, metrics: Mapping[str, Any]) -> None:
        """Report a validation. A rank that has no values passes `{}`."""
        self._runner.eval_end(metrics)
        if self._epoch_mode is EpochMode.PER_PASS and self._state.position.data_done:
            self._batches.mark_validation_end()

    def epoch_end(self, metrics: Mapping[str, Any] | None = None) -> None:
        """Close the epoch, with any further metrics of it."""
        if self._epoch_mode is EpochMode.NONE:
            self._epoch_mode = EpochMode.PER_PASS
            self._update_step_function()
        if self._state.must_reenter_epoch and self._state.phase is not RunPhase.FINISHED:
            self._runner.epoch_begin()
        self._runner.epoch_end(metrics)
        if self._epoch_mode is EpochMode.PER_PASS and not self._state.is_finished:
            self._batches.mark_epoch_start()

    def end(self) -> None:
        """End the run. The generators do this, unless you `break` before the last step with no stop."""
        self._runner.end()

    def close(self) -> None:
        """Close the callbacks with no further event, as after an error."""
        self._runner.close()

    def stop(self) -> None:
        """Stop as `STOP_TRAINING` does. On several ranks, every rank must call it at the same step."""
        self._runner.stop("hook.stop()", "loop")

    # Evaluating and logging

    def evaluation(self) -> AbstractContextManager[None]:
        """Return a context in which the model holds the weights to evaluate, such as `EMA`'s average."""
        return self._runner.session.evaluation()

    def log(self, name: str, value: Any) -> None:
        """Record a scalar in `History`, and pass it to `log=`. A tensor stays on its device."""
        self._runner.log(name, value)

    # The run's state

    @property
    def should_stop(self) -> bool:
        """Whether the run was stopped or has reached its length."""
        state = self._state
        if state.saved is not None and not state.has_begun:
            self._runner.begin()  # a callback may stop a resumed run before its first update
        if state.stop_request and self._end_mode is EndMode.NONE and not state.position.is_step_open:
            self.end()  # nothing else would save the run
        if self._epoch_mode is EpochMode.NONE and self.step >= (state.planner.length.steps or math.inf):
            return True
        return state.is_finished

    @property
    def step(self) -> int:
        """The number of steps done, over all resumes."""
        steps = self._state.progress.steps
        if not steps and is_method_lookup(sys._getframe(1)):
            raise TypeError("hook.step is the number of steps done. After each update, call hook.step_end().")
        return steps

    @property
    def epoch(self) -> int:
        """The open epoch; between epochs, the next."""
        return self._state.position.epoch

    @property
    def batch(self) -> int:
        """The index of the last batch from `batches`. Unlike `enumerate`, it is right after a resume."""
        return self._batches.batch_index

    @property
    def lr(self) -> float:
        """The leading group's applied rate for the next update."""
        return self._runner.ctx.lr

    @property
    def ctx(self) -> Context:
        """The context that the callbacks receive."""
        return self._runner.ctx

    def state_dict(self) -> dict[str, Any]:
        """Return the run's state as plain data, to save beside the model's and the optimizer's."""
        return self._batches.get_user_state()

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Continue from a saved state. The optimizer may be loaded before or after."""
        self._batches.load_user_state(state)
        self._runner.initialize_lr()
        self._update_step_function()

    def __enter__(self) -> LoopHook:
        self._set_end_mode(EndMode.WITH_BLOCK)
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        self._end_mode = EndMode.CALLER
        if error is None:
            self.end()
        else:
            self._runner.close(error)

    @contextmanager
    def _run_scope(self) -> Iterator[None]:
        """Surround a generator with the run's events. It cannot tell a `break` from an error in the loop."""
        state = self._state
        self._epoch_mode = EpochMode.EXPLICIT
        if self._end_mode is not EndMode.WITH_BLOCK:
            self._set_end_mode(EndMode.GENERATOR)
        self._runner.begin()
        self._update_step_function()
        try:
            yield
            self.end()
        except GeneratorExit:
            if self._end_mode is EndMode.WITH_BLOCK:  # it will know which of the two this is
                raise
            if state.is_running and not sys.is_finalizing() and (state.is_finished or state.reached_length):
                self._runner.end(may_lack_validation=state.may_lack_validation)
            self.close()
            raise
        except BaseException as error:
            self._runner.close(error)
            raise

    def _iterate_pass[Batch](self, data: Iterable[Batch]) -> Iterator[Batch]:
        """Yield batches in a loop that does not open epochs: each pass is an epoch, or the run has none."""
        state = self._state
        length = state.host.length
        if not state.has_begun:
            self._runner.update_host(
                has_epochs=length.epochs is not None or length.steps_per_epoch is not None
            )
        if state.host.has_epochs and state.position.data_done and not state.batch_cursor.skip_count:
            self._batches.end_previous_epoch()
        if state.has_epoch_to_run:
            yield from self._batches.iterate(data)
        if state.is_finished and self._end_mode is EndMode.NONE:
            self.end()
        elif state.is_running and state.reached_length and not state.host.guarantees_end:
            # The epoch stays open for a validation, but no further call is certain to come.
            from ..checkpointing.checkpoint import find_checkpoint_callbacks

            for checkpoint in find_checkpoint_callbacks(self.ctx):
                checkpoint.request_final_save()
            self._runner.run_deferred_actions()

    def _set_end_mode(self, mode: EndMode) -> None:
        self._end_mode = mode
        self._runner.update_host(guarantees_end=True)

    def _update_step_function(self) -> None:
        """Watch for an epoch that is never closed, but only in a loop where that can matter."""
        is_unprepared = self._state.phase is RunPhase.CREATED
        needs_check = self._epoch_mode is EpochMode.NONE and (
            is_unprepared or self._runner.has_hooks("epoch_end")
        )
        has_epoch_size = self._state.host.length.steps_per_epoch is not None
        self._end_step = self._end_step_with_check if needs_check and has_epoch_size else self._count_step

    def _end_step_with_check(self, loss: Any, samples: Any, tokens: Any) -> None:
        self._count_step(loss, samples, tokens)
        state = self._state
        if state.progress.steps - state.position.epoch_first_step <= (state.host.length.steps_per_epoch or 0):
            return
        self._end_step = self._count_step
        if self._epoch_mode is EpochMode.NONE and self._runner.has_hooks("epoch_end"):
            logger.warning(
                "Epoch %d has run past steps_per_epoch=, and no callback can act on it until it is "
                "closed. Call epoch_end() after each epoch, or loop over epochs() or steps().",
                self.epoch,
            )


def _get_loop_variables() -> Mapping[str, Any]:
    """Return the local variables of the nearest caller outside this package and a progress bar."""
    frame = sys._getframe(1)
    while frame.f_back and str(frame.f_globals.get("__name__")).partition(".")[0] in ("epochend", "tqdm"):
        frame = frame.f_back
    return frame.f_locals
