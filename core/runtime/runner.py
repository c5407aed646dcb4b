"""The run's state machine: it orders the events, and counts steps and epochs."""

from __future__ import annotations

import copy
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import replace
from typing import Any

from ..callback import Callback
from ..context import Context
from ..lr.lifecycle import LRLifecycle
from ..session import Session
from ..state import schema
from ..state.action_queue import ActionQueue, DeferredAction
from ..state.host_info import HostInfo
from ..state.length_planner import DeclaredLength
from ..state.phases import TRANSITIONS, LoopStage, RunPhase, StopRequest
from ..state.position import PendingEvent, Position
from ..state.run_state import RunState
from ..utils.errors import logger
from ..utils.validation import to_float_metrics
from .callback_list import CallbackList
from .clocks import ClockUpdater
from .dispatcher import NO_REQUEST, Dispatcher, HookOutcome
from .error_guard import ErrorGuard
from .preparer import RunPreparer
from .run_checks import report_changes, require_consistent_ranks
from .serializer import RunSerializer
from .step_plan import StepPlan

# A module global is read faster than an enum member.
_IN_EPOCH = LoopStage.IN_EPOCH
_IN_STEP = LoopStage.IN_STEP


class Runner:
    """Adapters report what their host does. Each report first opens whatever is not yet open.

    Args:
        session: The optimizer, model and ranks.
        callbacks: The run's callbacks, in order.
        host: The properties of the training loop.
    """

    def __init__(self, session: Session, callbacks: Iterable[Callback], host: HostInfo) -> None:
        self.session = session
        self.state = RunState(session.backend, host)
        self.step_plan = StepPlan()
        self.fast_path = False
        """A step can open and end with no other work: the epoch is open, and nothing is waiting."""
        self._callbacks = CallbackList(callbacks)
        self.ctx = Context(self.state, session, self._callbacks.callbacks, self)
        self._controller = session.lr_controller
        self._advance = self._controller.advance
        self._lr = LRLifecycle(self._controller, session.backend.optimizer, self.initialize_lr)
        self._dispatcher = Dispatcher(self.ctx, self._callbacks)
        self._serializer = RunSerializer(self.state, self.ctx, self._callbacks, self._dispatcher, self._lr)
        self._actions = ActionQueue(self._update_fast_path)
        self._guard = ErrorGuard(self.abort)
        self._begin_actions: list[Callable[[], object]] = []
        self._preparer = RunPreparer(
            self.state, self.ctx, self._callbacks, self._dispatcher, self._lr, self._before_update
        )
        self._clocks = ClockUpdater(self.state, self._controller)
        session.set_callback_source(lambda: self._dispatcher.current_callback)
        session.communicator.set_rate_check(self._controller.get_outside_checksum)

    # Before the run

    def update_host(self, **properties: Any) -> None:
        """Before `begin`: replace fields of the `HostInfo` that were not known earlier."""
        self.state.host = replace(self.state.host, **properties)

    def add_begin_action(self, action: Callable[[], object]) -> None:
        """Run `action` once, just before `begin` fires."""
        self._begin_actions.append(action)

    def add_close_action(self, action: Callable[[], object]) -> None:
        """Run `action` whenever the run releases its optimizer. It must be idempotent."""
        self._preparer.add_release_action(action)

    def load_state_dict(self, saved: Mapping[str, Any], *, optimizer_loaded: bool = False) -> None:
        """Continue from `saved` at the next `begin`. `optimizer_loaded` means that the host has loaded it."""
        schema.check(saved, self.state.host.state_source)
        if self.state.has_begun:
            self.close()
        if optimizer_loaded:
            self._lr.note_optimizer_loaded()
        self._reset(copy.deepcopy(saved))

    def initialize_lr(self) -> None:
        """Put the next step's rate in the optimizer, for loops whose first call follows an update.

        An error that a later `load_state_dict` could resolve is left for `begin`.
        """
        try:
            self._prepare()
        except ValueError:
            if self.state.saved is None and not self._lr.may_be_loaded():
                self._preparer.cancel()
                raise

    def begin(self) -> None:
        """Fire `begin`, and the rest of an event that the saved run had not completed."""
        state = self.state
        if state.phase is RunPhase.SUSPENDED and not state.is_stopping:
            self.load_state_dict(self.state_dict())
        if state.has_begun:
            return
        try:
            changes = self._prepare()
            needs_exchanges = bool(self.step_plan.sync_interval) or any(self._dispatcher.hooks.values())
            require_consistent_ranks(self.ctx, self._callbacks, needs_exchanges)
        except BaseException:
            self._preparer.cancel()
            raise
        self._transition(RunPhase.RUNNING)
        self._lr.begin()
        self._serializer.capture_settings()
        if state.saved is not None:
            changes += state.planner.changes(state.saved["plan"])
            changes += self._callbacks.describe_changes(state.saved["settings"])
        report_changes(self.ctx, changes)
        with self._guard:
            while self._begin_actions:
                self._begin_actions.pop(0)()
        state.counters.start()
        self._fire("before_begin")
        self._fire("begin")
        if state.resume_point is not None and state.resume_point.pending_event is not None:
            self._replay_event(state.resume_point.pending_event)
        self._check_progress()

    # Epochs

    def update_length(self, length: DeclaredLength) -> None:
        """Between epochs: the host now expects another length."""
        self.update_host(length=length)
        if self.state.declare_length():
            self.replan()

    def replan(self) -> None:
        """Prepare the callbacks and bind the schedules again."""
        with self._guard:
            self._set_step_plan(self._preparer.replan())

    def epoch_begin(self) -> bool:
        """Open an epoch, unless one is open. Returns whether the run continues."""
        state = self.state
        if state.phase is not RunPhase.RUNNING:
            self.begin()
        if not state.is_in_epoch and not state.is_stopping:
            if state.phase is RunPhase.FINISHED:
                raise RuntimeError(
                    "This run has ended, so no rate is being scheduled. Make a new hook for a new run, or "
                    "give this one more epochs= or steps=."
                )
            self._run_due_actions()
            state.cut_short_state = None
            if state.position.is_epoch_open:
                self._set_must_reenter_epoch(False)
            else:
                state.position.stage = _IN_EPOCH
                self._fire("epoch_begin")
        return not state.is_stopping

    def set_data_done(self, is_done: bool = True) -> None:
        """The epoch has no more batches, so the next step is the next epoch's; or it has another pass."""
        position = self.state.position
        position.data_done = is_done
        if is_done and position.is_step_open:
            position.stage = _IN_EPOCH
        self._clocks.update_epochs()

    def eval_end(self, metrics: Mapping[str, Any]) -> None:
        """Fire `eval_end`, unless the saved run had already seen this validation."""
        state = self.state
        if not self.fast_path and not self._enter_validation():
            return
        step = state.progress.steps
        with self._guard:
            values = to_float_metrics(metrics)
            if self.step_plan.needs_metrics and self.session.communicator.size > 1:
                self.session.communicator.set_position("eval_end", step)
                values = self.session.mean_metrics(values)
            state.has_validated = True
            resume_point = state.resume_point
            if resume_point and step == resume_point.step and sorted(values) in resume_point.seen_validations:
                resume_point.seen_validations.remove(sorted(values))
                return
            state.position.add_validation(step, values)
            self._clocks.update_time()
        self._fire_eval_end(values)

    def add_training_metrics(self, metrics: Mapping[str, Any]) -> None:
        """Keep the host's training metrics for `epoch_end`, which may come only after a resume."""
        self.state.position.training_metrics |= to_float_metrics(metrics)

    def epoch_end(self, metrics: Mapping[str, Any] | None = None, *, interrupted: bool = False) -> None:
        """Close the open epoch. `interrupted` means that the host is closing it because the run ends."""
        state = self.state
        if state.is_in_epoch and state.phase is not RunPhase.FAILED:
            self._close_epoch(metrics or {}, state.is_epoch_cut_short(interrupted))

    # Steps

    def step_begin(self) -> bool:
        """Open a step, unless one is open. Returns whether to make its update."""
        if self.fast_path:
            self.state.position.stage = _IN_STEP
            return True
        return self._open_step(_IN_STEP)

    def add_predictions(self, outputs: Any, labels: Any) -> None:
        """Keep a batch's predictions for the next `step_end`, if a callback needs them."""
        if self.step_plan.needs_predictions:
            self.state.event.predictions.append((outputs, labels))

    def step_end(self, loss: Any = None, samples: Any = None, tokens: Any = None) -> None:
        """Count an update, fire `step_end` and move the optimizer to the next step's rate."""
        state = self.state
        if not self.fast_path and not self._accept_update():
            return
        plan = self.step_plan
        position = state.position
        progress = state.progress
        state.announces_steps = position.stage is _IN_STEP
        try:
            if plan.needs_loss:
                event = state.event
                event.step = progress.steps
                event.lr = self._controller.pop_update_lr()
                event.loss = state.mean_loss.add(loss) if plan.needs_epoch_loss and loss is not None else loss
            if samples is not None or tokens is not None or plan.needs_counts:
                state.counters.add(samples, tokens)  # may wait for the device, so it precedes the count
            position.stage = _IN_EPOCH
            position.batch_count = state.batch_cursor.batch_count
            step = progress.steps + 1
            progress.steps = step
            if step >= self._clocks.next_step:
                self._check_progress()
            if self.fast_path and not plan.needs_loss:
                self._advance(step)
            else:
                self._fire_step_end()
        except BaseException as error:
            self.abort(error)
            raise

    def log(self, name: str, value: Any) -> None:
        """Log a scalar from outside any hook."""
        if self._dispatcher.current_event is None:
            self.state.event.step = self.state.progress.steps
        self.ctx.log(name, value)

    def should_continue(self, *, run_actions: bool) -> bool:
        """After a batch: return whether to fetch another. `run_actions` first runs the deferred actions."""
        if run_actions and self._can_step():
            self.run_deferred_actions()
        return self._can_step()

    # Deferred actions and saving

    @property
    def has_deferred_actions(self) -> bool:
        """Whether `run_deferred_actions` has work to do."""
        return bool(self._actions.actions)

    def defer_action(self, action: DeferredAction) -> None:
        """Enqueue `action` for `run_deferred_actions`."""
        self._actions.add(action)

    def run_deferred_actions(self) -> None:
        """Run the deferred actions. Call it when no further event precedes the next step."""
        if self._actions.actions:
            with self._guard:
                self.state.event.step = self.state.progress.steps
                self._dispatcher.run_actions(self._actions)
            self._update_fast_path()

    def has_hooks(self, event: str | None = None) -> bool:
        """Return whether a prepared callback handles `event`, or any event."""
        hooks = self._dispatcher.hooks
        return bool(hooks[event]) if event else any(hooks.values())

    def before_checkpoint(self) -> None:
        """On every rank: fire `before_checkpoint`, and make any rank's state represent all."""
        if self.state.is_running and self._dispatcher.current_event != "before_checkpoint":
            step = self.state.event.step  # a step hook may be requesting the state
            self._fire("before_checkpoint")
            self.state.event.step = step
            self._synchronize_state()

    def state_dict(self) -> dict[str, Any]:
        """Return the run's state, from any point: also before the run, inside a hook, or after the end."""
        return self._serializer.to_dict()

    def get_user_state(self) -> dict[str, Any]:
        """Return the state for a user's own checkpoint, which one rank of several may be writing alone."""
        if self.session.communicator.size == 1:
            self.before_checkpoint()
        return self.state_dict()

    # The end

    def stop(self, cause: str, event: str = "host") -> None:
        """Request a stop, if the host allows one yet. A "loop" may still end its open step."""
        state = self.state
        if state.is_stopping:
            return
        if state.host.can_stop():
            state.stop_request = StopRequest(cause, event, state.progress.steps)
            self._update_fast_path()
        elif self.ctx.rank == 0:
            message = "%s asked to stop at step %d, before the host's minimum length. Training goes on."
            logger.warning(message, cause, state.progress.steps)

    def end(self, *, may_lack_validation: bool = False) -> None:
        """Close the epoch, fire `end` and close the callbacks.

        With `may_lack_validation` the epoch is saved as open, so that a resume can still validate it.
        """
        state = self.state
        if state.phase in (RunPhase.FINISHED, RunPhase.FAILED):
            return
        if state.phase is RunPhase.SUSPENDED:
            self._serializer.reopen()
            self._transition(RunPhase.RUNNING)
            self._lr.begin()
        self.begin()
        if state.is_in_epoch:
            self._close_epoch({}, may_lack_validation or state.is_epoch_cut_short(interrupted=True))
        self._fire("before_end")
        self.run_deferred_actions()
        self._serializer.capture_before_end()
        self._fire("end")
        self.session.communicator.finish()
        self._leave(RunPhase.FINISHED)

    def close(self, error: BaseException | None = None) -> None:
        """Close the callbacks and release the optimizer, with no further event. `error` is the host's."""
        if self.state.is_running:
            self.state.error = error
            self._leave(RunPhase.SUSPENDED)
        else:
            self._preparer.release()

    def abort(self, error: BaseException) -> None:
        """End the run after an error of its own. The state keeps the rest of the event as pending."""
        state = self.state
        self._actions.clear()
        if state.phase is RunPhase.SUSPENDED:
            self._transition(RunPhase.FAILED)
        elif state.is_running:
            state.error = error
            self._leave(RunPhase.FAILED)

    # Phases

    def _transition(self, phase: RunPhase) -> None:
        if phase not in TRANSITIONS[self.state.phase]:
            raise RuntimeError(f"A run cannot go from phase {self.state.phase.name} to {phase.name}.")
        self.state.phase = phase
        self._update_fast_path()

    def _update_fast_path(self) -> None:
        state = self.state
        self.fast_path = (
            state.phase is RunPhase.RUNNING
            and state.stop_request is None
            and not (self._actions.actions or self.step_plan.needs_step_begin)
            and state.is_in_epoch
            and state.progress.steps < state.step_limit
        )

    def _reset(self, saved: Mapping[str, Any] | None) -> None:
        self._transition(RunPhase.CREATED)
        self.state.reset(saved)
        self._actions.clear()
        self._dispatcher.reset()
        self._serializer.reset()

    def _prepare(self) -> list[str]:
        """Move to `PREPARED`. Returns how the rates differ from the saved run's."""
        state = self.state
        if state.has_begun:
            return []
        self._reset(state.saved)
        changes, plan = self._preparer.prepare()
        self._set_step_plan(plan)
        self._transition(RunPhase.PREPARED)
        return changes

    def _set_step_plan(self, plan: StepPlan) -> None:
        self.step_plan = plan
        self.state.event.is_loss_held = plan.needs_epoch_loss
        self._clocks.reset(plan.sync_interval)
        self._update_fast_path()

    def _leave(self, phase: RunPhase) -> None:
        """Move from `RUNNING` to `phase`, and close the callbacks."""
        self._preparer.release()
        self._transition(phase)
        self._serializer.capture_at_close()
        try:
            self._callbacks.close()
        finally:
            self.session.communicator.fail()

    # Events

    def _fire(self, event: str, labels: Collection[str] | None = None) -> HookOutcome:
        try:
            self.state.event.step = self.state.progress.steps
            outcome = self._dispatcher.fire(event, labels)
            if outcome.stop_cause:
                self.stop(outcome.stop_cause, event)
        except BaseException as error:
            self.abort(error)
            raise
        self._update_fast_path()
        return outcome

    def _fire_step_end(self, labels: Collection[str] | None = None) -> None:
        state = self.state
        event = state.event
        outcome = self._dispatcher.fire("step_end", labels)
        event.loss = None
        event.lr = None
        event.update_skipped = False
        if event.predictions:
            event.predictions = []
        if outcome is not NO_REQUEST and outcome.stop_cause:
            self.stop(outcome.stop_cause, "step_end")
        self._advance(state.progress.steps)
        if self._actions.actions and not (state.is_stopping or state.expects_call_before_update):
            self._run_due_actions()

    def _fire_eval_end(self, metrics: dict[str, float], labels: Collection[str] | None = None) -> None:
        state = self.state
        state.event.metrics = metrics
        self._fire("eval_end", labels)
        state.event.metrics = {}
        if (
            self._actions.actions
            and not state.is_stopping
            and (state.position.is_step_open or not state.expects_call_before_update)
        ):
            self._run_due_actions()

    def _fire_epoch_end(
        self, metrics: dict[str, float], epoch: int, labels: Collection[str] | None = None
    ) -> None:
        event = self.state.event
        event.metrics = metrics
        event.epoch = epoch
        self._fire("epoch_end", labels)
        event.metrics = {}
        event.epoch = self.state.position.epoch
        self._run_due_actions()

    def _replay_event(self, pending: PendingEvent) -> None:
        """Call the hooks that the saved run had not reached in the event during which it was saved."""
        state = self.state
        if pending.name == "epoch_end":
            state.event.from_validation = pending.from_validation
            self._fire_epoch_end(pending.metrics, state.position.epoch - 1, pending.callbacks)
            return
        state.announces_steps = True
        self._set_must_reenter_epoch(False)
        if pending.name == "eval_end":
            self._fire_eval_end(pending.metrics, pending.callbacks)
        elif pending.name == "step_end":
            state.event.step = state.progress.steps - 1
            state.event.lr = pending.lr
            state.event.loss = pending.loss
            with self._guard:
                self._fire_step_end(pending.callbacks)
        else:
            self._fire(pending.name, pending.callbacks)
        self._set_must_reenter_epoch(state.position.is_epoch_open and not state.is_stopping)

    def _run_due_actions(self) -> None:
        if not self.state.host.runs_deferred_actions:
            self.run_deferred_actions()

    # Inside epochs

    def _set_must_reenter_epoch(self, must_reenter: bool) -> None:
        if self.state.resume_point is not None:
            self.state.resume_point.must_reenter_epoch = must_reenter
        self._update_fast_path()

    def _enter_validation(self) -> bool:
        """Return whether to report a validation. One that follows the last epoch opens no other."""
        state = self.state
        if state.phase is RunPhase.FINISHED:
            return False
        self.begin()
        return self.epoch_begin() if state.has_epoch_to_run else not state.is_stopping

    def _close_epoch(self, host_metrics: Mapping[str, Any], is_cut_short: bool) -> None:
        state = self.state
        position = state.position
        step = state.progress.steps
        first_step = position.epoch_first_step
        with self._guard:
            self.session.communicator.set_position("epoch_end", step)
            self.add_training_metrics(host_metrics)
            if is_cut_short:
                self._synchronize_state()
                state.cut_short_state = self.state_dict()
            elif state.planner.observe(position.epoch, first_step, step - first_step):
                self.replan()
            metrics = position.training_metrics | state.mean_loss.pop_metrics()
            for _, get_metrics in self._dispatcher.hooks["epoch_metrics"]:
                metrics |= to_float_metrics(get_metrics(self.ctx))
            if self._dispatcher.hooks["epoch_end"]:
                metrics = self.session.mean_metrics(metrics)
            state.event.from_validation = frozenset(position.validation_metrics.keys() - metrics.keys())
            if state.batch_cursor.batch_count > position.batch_count and not is_cut_short:
                state.carried_step = step
            state.batch_cursor.reset()
            state.resume_point = None
            if not is_cut_short:
                state.position = Position(position.epoch + 1, epoch_first_step=step)
                self._clocks.update_epochs()
                self._clocks.update_time()
        self._fire_epoch_end(position.validation_metrics | metrics, position.epoch)

    def _synchronize_state(self) -> None:
        communicator = self.session.communicator
        if communicator.size > 1 and (self.step_plan.sync_interval or self.has_hooks()):
            self.state.counters.synchronize()
            self.state.mean_loss.synchronize(communicator)

    # Inside steps

    def _can_step(self) -> bool:
        state = self.state
        return state.is_running and not state.is_stopping and state.progress.steps < state.step_limit

    def _open_step(self, stage: LoopStage) -> bool:
        state = self.state
        if not self.epoch_begin():
            return False
        if not state.position.is_step_open:
            self._run_due_actions()
            if not state.is_stopping:
                state.position.stage = stage
                if self._dispatcher.hooks["step_begin"]:
                    self._fire("step_begin")
            if state.is_stopping:
                state.position.stage = _IN_EPOCH
        return not state.is_stopping

    def _enter_update(self) -> bool:
        """Open the step if the host did not announce it. Returns whether its update counts."""
        state = self.state
        if state.position.is_step_open and state.is_running and state.is_in_epoch:
            request = state.stop_request
            return request is None or request.event in ("loop", "before_update")
        state.updated_before_begin |= not state.has_begun
        return self._open_step(LoopStage.IN_UPDATE)

    def _before_update(self) -> bool:
        """The optimizer is about to update. Returns whether it may."""
        if not self._enter_update():
            return False
        self.state.event.update_skipped = self._fire("before_update").skips_update
        return not self.state.event.update_skipped

    def _accept_update(self) -> bool:
        """Return whether `step_end` counts. Raises if the loop ignores a stop."""
        if self._enter_update():
            return True
        state = self.state
        request = state.stop_request
        # A step that the stop interrupted may still be reported, once.
        if request is not None and not state.ignored_step_count:
            state.ignored_step_count += 1
            if state.position.is_step_open or request.event in ("begin", "epoch_begin", "step_begin"):
                return False
        cause = f"{request.cause} stopped the run" if request else "The run failed"
        raise RuntimeError(
            f"{cause} after {state.progress.steps} steps, but step_end was called again, so the loop is "
            "training at a frozen rate. Leave the loop when hook.should_stop is true, or iterate over "
            "hook.epochs() or hook.steps()."
        )

    def _check_progress(self) -> None:
        state = self.state
        self._clocks.update_after_step()
        if state.is_unbounded and self._controller.stays_zero(state.progress.steps) and state.host.can_stop():
            self.stop("The schedule's end at rate 0", "step_end")
        if state.progress.steps >= state.step_limit:
            self._update_fast_path()
