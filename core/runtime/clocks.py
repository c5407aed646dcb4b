"""Keeps the run's clocks other than steps up to date: epochs, samples, tokens and seconds."""

from __future__ import annotations

from ..lr.controller import LRController
from ..state.run_state import RunState

_MAX_STEP = 2**30 - 1
"""A step is compared faster with a small int than with infinity."""


class ClockUpdater:
    """Most steps need no update, so the runner compares the step with `next_step` first."""

    def __init__(self, state: RunState, controller: LRController) -> None:
        self._state = state
        self._controller = controller
        self.reset(0)

    def reset(self, sync_interval: int) -> None:
        """Start over for a new plan, in which the counters are synchronized every `sync_interval` steps."""
        self._sync_interval = sync_interval
        self.next_step: float = 0
        """The first step after which a clock may need an update, or the run may be over."""

    def update_after_step(self) -> None:
        """Update the clocks that are due, and compute `next_step`."""
        state = self._state
        step = state.progress.steps
        next_step = min(state.step_limit, _MAX_STEP)
        if self._sync_interval:
            if step % self._sync_interval == 0 and step > state.first_step:
                state.counters.synchronize()
            next_step = step + 1
        if state.host.length.duration is not None:
            state.apply_duration_limit()
            next_step = step + 1
        elif state.is_unbounded:
            next_step = min(next_step, self._controller.schedules.get_zero_check_step())
        if "epochs" in state.counters.units:
            # A loop that only calls `step_end` may never close an epoch.
            if step >= state.epoch_step_limit and not state.announces_steps:
                state.progress.epochs = int(state.planner.length.step_to_epoch(step))
            next_step = min(next_step, state.epoch_step_limit)
        self.next_step = next_step

    def update_time(self) -> None:
        """Count the time that has passed outside steps."""
        state = self._state
        if "seconds" in state.counters.units:
            state.counters.synchronize()
            state.apply_duration_limit()
            self._controller.advance(state.progress.steps)

    def update_epochs(self) -> None:
        """Count an epoch whose data is exhausted, or that was closed."""
        state = self._state
        state.progress.epochs = state.position.epoch + state.position.data_done
        self.next_step = 0
        if "epochs" in state.counters.units:
            self._controller.advance(state.progress.steps)
