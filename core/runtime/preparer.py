"""Prepares a run's callbacks, schedules and optimizer, and releases the optimizer afterwards."""

from __future__ import annotations

from collections.abc import Callable

from ..context import Context
from ..lr.lifecycle import LRLifecycle, StartOptions
from ..schedules.base import Run
from ..state.run_state import RunState
from ..trigger import require_epochs
from .callback_list import CallbackList
from .dispatcher import Dispatcher
from .step_plan import StepPlan, build_step_plan


class RunPreparer:
    """`before_update` is what the optimizer calls before each update, if any callback needs that."""

    def __init__(
        self,
        state: RunState,
        ctx: Context,
        callbacks: CallbackList,
        dispatcher: Dispatcher,
        lr: LRLifecycle,
        before_update: Callable[[], bool],
    ) -> None:
        self._state = state
        self._ctx = ctx
        self._callbacks = callbacks
        self._dispatcher = dispatcher
        self._lr = lr
        self._before_update = before_update
        self._stop_intercepting: Callable[[], None] | None = None
        self._release_actions: list[Callable[[], object]] = []

    def add_release_action(self, action: Callable[[], object]) -> None:
        """Run `action` in each `release`."""
        self._release_actions.append(action)

    def prepare(self) -> tuple[list[str], StepPlan]:
        """Apply the first rate. Returns how the rates differ from the saved run's, and the plan of a step."""
        state = self._state
        host = state.host
        self._callbacks.acquire(state.saved["callbacks"] if state.saved else {})
        self._lr.reset(state.saved["rates"] if state.saved else None, state.progress, host.new_groups)
        self._prepare_callbacks()
        changes = self._lr.start(StartOptions(host.lr, host.scheduler, host.state_source))
        return changes, self._bind_schedules()

    def replan(self) -> StepPlan:
        """Resolve every duration again, in mid-run."""
        controller = self._ctx.session.lr_controller
        controller.sync()
        controller.clear_schedules()
        self._prepare_callbacks()
        return self._bind_schedules()

    def cancel(self) -> None:
        """The run was rejected: leave the optimizer as it was found."""
        self._lr.cancel()
        self.release()

    def release(self) -> None:
        """Undo every change to the optimizer, except its rates."""
        self._lr.release()
        for action in self._release_actions:
            action()
        if self._stop_intercepting is not None:
            self._stop_intercepting()
            self._stop_intercepting = None

    def _prepare_callbacks(self) -> None:
        ctx = self._ctx
        ctx.clear_requests()
        if (duration := ctx.host.length.duration) is not None:
            ctx.use_clock(duration.unit, exact=duration.unit != "seconds")
        for callback in ctx.callbacks:
            callback.prepare(ctx)

    def _bind_schedules(self) -> StepPlan:
        ctx = self._ctx
        for clock in self._lr.bind(Run(ctx.length, ctx.progress, resumed=ctx.resumed)):
            if clock == "epochs":
                require_epochs(ctx, "A schedule")
            ctx.use_clock(clock)
        self._dispatcher.build_hook_table()
        if self._dispatcher.hooks["before_update"] and self._stop_intercepting is None:
            self._stop_intercepting = ctx.session.backend.optimizer.intercept_updates(self._before_update)
        self._lr.apply()
        if self._dispatcher.hooks["step_end"]:
            self._lr.record_update_rates()
        return build_step_plan(ctx, self._dispatcher, self._state.counters)
