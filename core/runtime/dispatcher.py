"""Calls the hooks of one event, and makes the ranks agree on the outcome."""

from __future__ import annotations

from collections.abc import Collection
from typing import Any, NamedTuple

from ..callback import EVENTS, OPTIONAL_EVENTS, Callback
from ..context import Context
from ..session import USER_CODE
from ..signals import CONTINUE, EXIT, SKIP_UPDATE, STOP_TRAINING
from ..state.action_queue import ActionQueue
from ..utils.errors import TrainingAborted
from .callback_list import CallbackList, Hook

_HOOK_NAMES = (*EVENTS, *OPTIONAL_EVENTS, "epoch_metrics")


class HookOutcome(NamedTuple):
    """What the hooks of one event asked for."""

    stop_cause: str | None = None
    skips_update: bool = False


NO_REQUEST = HookOutcome()


class Dispatcher:
    """Owns the present event and callback. A hook that no callback overrides costs nothing."""

    def __init__(self, ctx: Context, callbacks: CallbackList) -> None:
        self._ctx = ctx
        self._callbacks = callbacks
        self._communicator = ctx.session.communicator
        self._controller = ctx.session.lr_controller
        self._synchronized_events: set[str] = set()
        self.hooks: dict[str, list[Hook]] = {name: [] for name in _HOOK_NAMES}
        self.current_event: str | None = None
        self.current_callback = USER_CODE

    def build_hook_table(self) -> None:
        """Collect the hooks of the callbacks, which have just been prepared."""
        self._synchronized_events = set()
        for event in _HOOK_NAMES:
            listeners = self._callbacks.get_listeners(event)
            self.hooks[event] = [(label, getattr(each, event)) for label, each in listeners.items()]
            # The exchange at `end` tells every rank of one that failed or drifted since the last exchange.
            may_differ = event == "end" or not all(_is_lockstep(each, event) for each in listeners.values())
            if may_differ and self._communicator.size > 1:
                self._synchronized_events.add(event)

    def fire(self, event: str, labels: Collection[str] | None = None) -> HookOutcome:
        """On every rank: call the hooks of `event`, or only those with `labels`."""
        if self._callbacks.lease.revoked_by:
            self._callbacks.require_lease()
        hooks = self.hooks[event]
        if labels is not None:
            hooks = [hook for hook in hooks if hook[0] in labels]
        is_synchronized = event in self._synchronized_events
        if is_synchronized:
            previous_lr = self._controller.lr
            self._communicator.set_position(event, self._ctx.step)
        outcome = NO_REQUEST
        outer_event = self.current_event
        outer_callback = self.current_callback
        self.current_event = event
        # After an error both fields keep their values, so that the saved state has the rest of the event.
        for self.current_callback, function in hooks:
            signal = function(self._ctx)
            if signal is not None:
                outcome = self._apply_signal(signal, event, outcome)
        self.current_event = outer_event
        self.current_callback = outer_callback
        return self._synchronize(outcome, previous_lr) if is_synchronized else outcome

    def run_actions(self, queue: ActionQueue) -> None:
        """Run the deferred actions, and any that they add, each under its caller's label."""
        outer_callback = self.current_callback
        while queue.actions:
            function, _, self.current_callback = queue.pop()
            function()
        self.current_callback = outer_callback

    def get_remaining_labels(self) -> list[str]:
        """From inside a hook: return the labels of the callbacks that the event has not reached."""
        labels = [label for label, _ in self.hooks[self.current_event or "end"]]
        return labels[labels.index(self.current_callback) + 1 :] if self.current_callback in labels else []

    def reset(self) -> None:
        """Forget an event that an error interrupted."""
        self.current_event = None
        self.current_callback = USER_CODE

    def _apply_signal(self, signal: Any, event: str, outcome: HookOutcome) -> HookOutcome:
        if signal is CONTINUE:
            return outcome
        if signal is STOP_TRAINING:
            return outcome._replace(stop_cause=outcome.stop_cause or self.current_callback)
        if signal is SKIP_UPDATE and event == "before_update":
            return outcome._replace(skips_update=True)
        if signal is EXIT:
            raise TrainingAborted(
                f"{self.current_callback} returned EXIT from {event}, at step {self._ctx.step}."
            )
        hint = " Only before_update may return that." if signal is SKIP_UPDATE else ""
        raise TypeError(
            f"{self.current_callback}.{event} must return None, CONTINUE, STOP_TRAINING or EXIT; "
            f"it returned {signal!r:.200}.{hint}"
        )

    def _synchronize(self, outcome: HookOutcome, previous_lr: float) -> HookOutcome:
        """Any rank's stop or skip applies to all, and the lowest rank that set a rate sets it for all."""
        controller = self._controller
        new_lr = None if controller.lr == previous_lr else controller.lr
        if not self._communicator.sum([float(new_lr is not None or outcome != NO_REQUEST)])[0]:
            return NO_REQUEST
        causes, skips, rates = zip(*self._communicator.gather((*outcome, new_lr)), strict=True)
        lr = next((rate for rate in rates if rate is not None), controller.lr)
        if lr != controller.lr:
            controller.set_lr(lr, "another rank")
        return HookOutcome(next(filter(None, causes), None), any(skips))


def _is_lockstep(callback: Callback, event: str) -> bool:
    if event in ("step_begin", "before_update", "step_end"):
        return callback.lockstep
    return callback.metric_lockstep and event in ("eval_end", "epoch_end")
