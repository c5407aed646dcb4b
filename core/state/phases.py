"""The states of a run, and the legal transitions between them."""

from __future__ import annotations

from enum import Enum, auto
from typing import NamedTuple


class RunPhase(Enum):
    """Where a run is in its life. Loading a state returns it to `CREATED`."""

    CREATED = auto()
    PREPARED = auto()
    """The callbacks are validated and the first rate is applied, but `begin` has not fired."""
    RUNNING = auto()
    SUSPENDED = auto()
    """The callbacks were closed without `end`, as after a `break`. The run can continue or end."""
    FINISHED = auto()
    FAILED = auto()


TRANSITIONS: dict[RunPhase, set[RunPhase]] = {
    RunPhase.CREATED: {RunPhase.CREATED, RunPhase.PREPARED},
    RunPhase.PREPARED: {RunPhase.CREATED, RunPhase.RUNNING},
    RunPhase.RUNNING: {RunPhase.SUSPENDED, RunPhase.FINISHED, RunPhase.FAILED},
    RunPhase.SUSPENDED: {RunPhase.CREATED, RunPhase.RUNNING, RunPhase.FAILED},
    RunPhase.FINISHED: {RunPhase.CREATED},
    RunPhase.FAILED: {RunPhase.CREATED},
}


class LoopStage(Enum):
    """Which of the epoch and the step have begun and not ended."""

    BETWEEN_EPOCHS = auto()
    IN_EPOCH = auto()
    IN_STEP = auto()
    """The host announced the step before its forward pass."""
    IN_UPDATE = auto()
    """The host did not announce the step, so its update or its `step_end` opened it."""


class StopRequest(NamedTuple):
    """`cause` asked to stop during `event`, which is a hook's name, "loop" or "host"."""

    cause: str
    event: str
    step: int
