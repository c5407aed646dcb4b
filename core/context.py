"""The argument of every hook."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, Protocol

from .session import Session
from .state.action_queue import DeferredAction
from .state.host_info import HostInfo
from .state.losses import hold_step_loss
from .state.run_state import RunState
from .units.progress import Progress
from .units.run_length import RunLength

if TYPE_CHECKING:
    from .callback import Callback

type LogListener = Callable[[str, Any], object]


class RunServices(Protocol):
    """What the context asks of the runner."""

    def defer_action(self, action: DeferredAction) -> None:
        """Enqueue `action`."""

    def replan(self) -> None:
        """Prepare the callbacks and bind the schedules again."""


class Context:
    """A read-only view of the run. One object serves all events, so copy the values that you keep."""

    def __init__(
        self, state: RunState, session: Session, callbacks: tuple[Callback, ...], services: RunServices
    ) -> None:
        self._state = state
        self._event = state.event
        self._services = services
        self.session = session
        """The interface to the optimizer, the model and the other ranks."""
        self.callbacks = callbacks
        """All callbacks of the run."""
        self.clear_requests()

    # The event

    @property
    def step(self) -> int:
        """In step hooks that step's index; elsewhere the number of steps done."""
        return self._event.step

    @property
    def epoch(self) -> int:
        """The open epoch; between epochs, the next."""
        return self._event.epoch

    @property
    def lr(self) -> float:
        """The leading group's applied rate: in step hooks that step's, elsewhere the next step's."""
        lr = self._event.lr
        return self.session.lr_controller.get_applied_lr() if lr is None else lr

    @property
    def loss(self) -> float | None:
        """At `step_end`, this rank's mean loss over the step's batches. Reading waits for the device."""
        loss = self._event.loss
        if loss is None or type(loss) is float:
            return loss
        return self.session.read_losses([self.held_loss])[0]

    @property
    def held_loss(self) -> Any:
        """`loss` without the wait: keep several, and read them together with `session.read_losses`."""
        loss = self._event.loss
        if loss is None or type(loss) is float or self._event.is_loss_held:
            return loss
        return hold_step_loss(self.session.backend.model, loss)

    @property
    def grad_norm(self) -> float:
        """At `before_update`, the global gradient norm. Read it on every rank; it waits for the device."""
        return self.session.read_losses([self.session.get_gradient_norm()])[0]

    @property
    def update_skipped(self) -> bool:
        """At `step_end`, whether a callback returned `SKIP_UPDATE` for this step."""
        return self._event.update_skipped

    @property
    def metrics(self) -> dict[str, float]:
        """At `eval_end` that validation's values; at `epoch_end` all that the epoch produced."""
        return self._event.metrics

    @property
    def from_validation(self) -> frozenset[str]:
        """At `epoch_end`, the names in `metrics` that an `eval_end` has already reported."""
        return self._event.from_validation

    @property
    def predictions(self) -> list[tuple[Any, Any]]:
        """At `step_end`, the (outputs, labels) of each batch, if `use_predictions` was called."""
        return self._event.predictions

    # The run

    @property
    def host(self) -> HostInfo:
        """The properties of the training loop."""
        return self._state.host

    @property
    def rank(self) -> int:
        """This process's rank. Only rank 0 should print or write."""
        return self.session.communicator.rank

    @property
    def run_id(self) -> str:
        """On rank 0, a random name for the run that stays the same across resumes."""
        return self._state.run_id

    @property
    def progress(self) -> Progress:
        """The steps, epochs, samples, tokens and seconds done. See `use_clock`."""
        return self._state.progress

    @property
    def length(self) -> RunLength:
        """The run's planned length."""
        return self._state.planner.length

    @property
    def reached_length(self) -> bool:
        """Whether the run has made its last planned update."""
        return self._state.reached_length

    @property
    def resumed(self) -> bool:
        """Whether the run continues from a saved state."""
        return self._state.saved is not None

    @property
    def updated_before_begin(self) -> bool:
        """Whether the loop started its first step before `begin` could fire."""
        return self._state.updated_before_begin

    @property
    def cut_short(self) -> bool:
        """At `epoch_end`, whether the run ended before the epoch did. A resume finishes that epoch."""
        return self._state.cut_short_state is not None

    @property
    def stop_cause(self) -> str | None:
        """The callback that stopped the run, once one has."""
        request = self._state.stop_request
        return None if request is None else request.cause

    @property
    def error(self) -> BaseException | None:
        """In `close`, the exception that ended the run, if the host reported one."""
        return self._state.error

    def find_conflicting_scheduler(self) -> str | None:
        """Return the name of a scheduler of the host or the framework that acts on the optimizer."""
        return self.host.scheduler or self.session.backend.optimizer.find_conflicting_scheduler()

    # Actions

    def log(self, name: str, value: Any) -> None:
        """Record a scalar in `History` and in the host's logger. It may be a tensor on a device."""
        if self._log_listeners:
            held = value if type(value) is float else self.session.hold_loss(value)
            for listener in self._log_listeners:
                listener(name, held)
        if self.rank == 0:
            self.host.log(name, value)

    def record(self, cause: str) -> None:
        """Add an action that does not change the learning rate to `History.changes`."""
        controller = self.session.lr_controller
        controller.report_change(controller.lr, cause)

    def defer(self, action: Callable[[], object], *, last: bool = False) -> None:
        """Run `action` once, after all callbacks have handled this step and any validation or `epoch_end`
        that precedes the next step. Actions marked `last` run after the others.
        """
        self._services.defer_action(DeferredAction(action, last, self.session.current_callback))

    def read_later(self, held: Any, receive: Callable[[float], object]) -> None:
        """Call `receive` with the value of `held` when the epoch's losses are next read, in the same wait."""
        self._state.mean_loss.read_later(held, receive)

    def read_held_values(self) -> None:
        """Make that read now."""
        self._state.mean_loss.read()

    def replan(self) -> None:
        """From a hook, on every rank: call every `prepare` and resolve the schedules again."""
        self._services.replan()

    def read_clocks(self) -> Progress:
        """From a hook, on every rank: return `progress`, synchronized by one collective call."""
        self._state.counters.synchronize()
        return self.progress

    # Requests, from `prepare`

    def use_clock(self, unit: str, *, exact: bool = True) -> None:
        """Keep `progress.samples`, `.tokens` or `.seconds` up to date after each step.

        Several ranks synchronize it at every step, or at every tenth if nothing needs it `exact`.
        """
        if unit in ("samples", "tokens") and unit not in self.host.counted_units:
            raise ValueError(
                f"A duration in {unit} needs them counted. Give the adapter {unit}=, a function from a "
                f"batch to its number of {unit}, or write the duration in steps."
            )
        self._state.counters.enable(unit, exact)

    def use_predictions(self) -> None:
        """Have the host fill `predictions`."""
        self.needs_predictions = True

    def add_log_listener(self, listener: LogListener) -> None:
        """Call `listener(name, value)` for each `log`. The value is held like a loss."""
        self._log_listeners.append(listener)

    def clear_requests(self) -> None:
        """Forget the requests, before the runner calls each `prepare` again."""
        self.needs_predictions = False
        self._log_listeners: list[LogListener] = []
