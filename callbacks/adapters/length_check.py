"""Reports a host's own limit that ends a run before the adapter's `length=`."""

from __future__ import annotations

from ...core.state.run_state import RunState
from ...core.utils.errors import logger
from .options import AdapterOptions


class LengthCheck:
    """Warns once: at `begin` if the plan shows it, and otherwise when the host ends the run.

    Args:
        options: The adapter's arguments.
        state: The run's state.
        host_limits: The names of the host's arguments that limit a run.
    """

    def __init__(self, options: AdapterOptions, state: RunState, host_limits: str) -> None:
        self._length = options.length
        self._state = state
        self._host_limits = host_limits
        self._has_warned = False

    @property
    def is_declared(self) -> bool:
        """Whether the adapter got `length=`."""
        length = self._length
        return (length.duration, length.limit, length.epochs) != (None, None, None)

    def check_plan(self) -> None:
        """After `begin`: warn if the planned run is shorter than `length=`."""
        planned = self._state.planner.length
        length = self._length
        if length.limit and planned.steps is not None and planned.steps < length.limit:
            self._warn(f"{planned.steps} of its {length.limit} steps")
        elif length.epochs and planned.epochs is not None and planned.epochs < length.epochs:
            self._warn(f"{planned.epochs} of its {length.epochs} epochs")

    def check_end(self) -> None:
        """Before `end`: warn if the host's limit, and not a stop, has preceded `length=`."""
        state = self._state
        length = self._length
        if length.duration is not None:
            unit = length.duration.unit
            done = getattr(state.progress, unit)
            total = length.duration.amount
        elif length.limit is not None:
            unit = "steps"
            done = state.progress.steps
            total = length.limit
        else:
            unit = "epochs"
            done = state.position.epoch
            total = length.epochs or 0
        if done < total and state.is_finished and not state.is_stopping:
            self._warn(f"{done:g} of its {total:g} {unit}")

    def _warn(self, amount: str) -> None:
        if not self._has_warned:
            self._has_warned = True
            message = "The limit %s ends this run before length=, after %s. Raise that limit."
            logger.warning(message, self._host_limits, amount)
