"""Marks an optimizer as owned by a run, and stores on it what the next run needs."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple, Protocol

from ..backends.interfaces.optimizer import OptimizerBackend
from ..utils.patching import PatchSet

_ATTRIBUTE = "_epochend"


class PreviousRates(NamedTuple):
    """The rates that an earlier run declared, and those that it left in the optimizer."""

    declared: list[float]
    applied: list[float]


class Owner(Protocol):
    """What `OptimizerOwnership` needs from a run."""

    def get_rates(self, member: OptimizerBackend) -> PreviousRates:
        """Return the run's declared and applied rates for one of its optimizers."""

    def set_displaced(self, is_displaced: bool) -> None:
        """Record that another run took the optimizer, or returned it."""

    def load_optimizer(self, load: Callable[[], object]) -> None:
        """Call `load`, which loads the optimizer's state."""

    def add_group(self) -> None:
        """Handle a parameter group that was just added."""


class OptimizerOwnership:
    """While a run owns an optimizer, it is notified of loads and new groups.

    Afterwards the optimizer carries the run's `PreviousRates`, so that a new run does not take the end of a
    curve for its peak.

    Args:
        backend: A single optimizer.
        owner: The run.
    """

    def __init__(self, backend: OptimizerBackend, owner: Owner) -> None:
        self._backend = backend
        self._owner = owner
        self._attributes = vars(backend.optimizer)
        self._patches: PatchSet | None = None
        self._displaced: OptimizerOwnership | None = None
        """The live run that this one took the optimizer from, until this one begins."""
        self.previous_rates: PreviousRates | None = None
        self.refresh()

    def refresh(self) -> bool:
        """Update `previous_rates`. Returns whether another run has used the optimizer since the last call."""
        current = self._attributes.get(_ATTRIBUTE)
        if current is self:
            return False
        before = self.previous_rates
        self.previous_rates = (
            current._owner.get_rates(current._backend) if isinstance(current, OptimizerOwnership) else current
        )
        return self.previous_rates is not before

    def observe_optimizer(self) -> None:
        """Start reporting loads and new groups to the owner."""
        if self._patches is not None or not self._backend.loads_rates:
            return

        def load(original: Callable[..., object], *args: Any, **kwargs: Any) -> None:
            self._owner.load_optimizer(partial(original, *args, **kwargs))

        def add_group(original: Callable[..., object], *args: Any, **kwargs: Any) -> None:
            original(*args, **kwargs)
            self._owner.add_group()

        self._patches = PatchSet()
        for name, replacement in (("load_state_dict", load), ("add_param_group", add_group)):
            if hasattr(self._backend.optimizer, name):
                self._patches.patch(self._backend.optimizer, name, replacement)

    def acquire(self) -> None:
        """Take the optimizer, from a live run too."""
        current = self._attributes.get(_ATTRIBUTE)
        if current is not self and isinstance(current, OptimizerOwnership):
            current.commit()
            current.release()
            current._owner.set_displaced(True)
            self._displaced = current
        self._attributes[_ATTRIBUTE] = self

    def commit(self) -> None:
        """The run has begun, so `cancel` no longer applies."""
        self._displaced = None

    def cancel(self) -> None:
        """The run was rejected: return the optimizer to its previous owner."""
        self._stop_observing()
        displaced = self._displaced
        self._displaced = None
        if self._attributes.get(_ATTRIBUTE) is self:
            self._attributes[_ATTRIBUTE] = displaced or self.previous_rates
            if displaced is not None:
                displaced._owner.set_displaced(False)
                displaced.observe_optimizer()

    def release(self) -> None:
        """The run is over: leave its rates on the optimizer."""
        self._stop_observing()
        if self._attributes.get(_ATTRIBUTE) is self:
            self.previous_rates = self._owner.get_rates(self._backend)
            self._attributes[_ATTRIBUTE] = self.previous_rates

    def _stop_observing(self) -> None:
        if self._patches is not None:
            self._patches.undo()
            self._patches = None
