"""What every adapter of a host with its own training loop does, apart from translating events."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any

from ...core import Callback
from ...core.runtime.error_guard import ErrorGuard
from ...core.runtime.runner import Runner
from ...core.session import Session
from ...core.state.host_info import HostInfo
from ...core.utils.patching import PatchSet
from .options import AdapterOptions
from .step_accumulator import StepAccumulator


class FitDriver:
    """One call of a host's `fit`. A subclass forwards the host's events to `runner` and `accumulator`.

    Args:
        options: The adapter's arguments.
        session: The optimizer and model, created while the optimizer still holds the code's rates.
        host: From `options.create_host`.
        callbacks: Those that take part, if not all of `options.callbacks`.
    """

    def __init__(
        self,
        options: AdapterOptions,
        session: Session,
        host: HostInfo,
        callbacks: Iterable[Callback] | None = None,
    ) -> None:
        self.options = options
        self.session = session
        self.runner = Runner(session, options.callbacks if callbacks is None else callbacks, host)
        self.state = self.runner.state
        self.accumulator = StepAccumulator(self.runner, options.counters)
        self.patches = PatchSet()
        """Changes to the host's objects, which `close` undoes."""
        self.closing_on_error = ErrorGuard(self.close)
        """A context for hosts that have no hook for errors."""

    @property
    def must_stop_host(self) -> bool:
        """Whether the run is over for a reason that the host may not know: a stop, or `length=`."""
        state = self.state
        if state.is_stopping:
            return True
        length = self.options.length
        return (length.duration, length.limit, length.epochs) != (None, None, None) and state.is_finished

    def resume(self, saved: Mapping[str, Any], source: str | None = None) -> None:
        """Continue from `saved`, once the host has loaded the optimizer. Errors refer to it as `source`."""
        if source is not None:
            self.runner.update_host(state_source=source)
        self.runner.load_state_dict(saved, optimizer_loaded=True)

    def close(self, error: BaseException | None = None) -> None:
        """Undo the patches and close the run. `error` is the exception that ended the fit, if any."""
        try:
            self.patches.undo()
        finally:
            self.runner.close(error)


def require_single_adapter(adapters: Iterable[object], name: str) -> None:
    """Raise `ValueError` if several `adapters`, of the class called `name`, act on one optimizer."""
    if len(list(adapters)) > 1:
        raise ValueError(f"Two {name}s act on one optimizer. Give one of them all callbacks.")
