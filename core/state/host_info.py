"""What an adapter tells the runner about its host."""

from __future__ import annotations

import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Literal

from .length_planner import DeclaredLength

NewGroups = Literal["peak", "current"]


@dataclass
class HostInfo:
    """The properties and services of a training loop. The defaults are those of a hand-written one."""

    length: DeclaredLength = field(default_factory=DeclaredLength)
    lr: float | None = None
    """The learning rate that the user passed to the adapter, if any."""
    new_groups: NewGroups = "peak"
    """Whether the rate of a group that is added mid-run is its peak or its present rate."""
    has_default_length: bool = False
    """The limit in `length` is the host's default, which the user did not choose."""
    has_epochs: bool = True
    validates: bool | None = None
    """Whether the run has validation, if that is known."""
    metric_names: frozenset[str] | None = None
    """Every metric that the host will produce, if that is known."""
    counted_units: frozenset[str] = frozenset({"samples", "tokens"})
    """Which of samples and tokens the host can count."""
    scheduler: str | None = None
    """The name of a scheduler of the host's own that acts on the optimizer."""
    state_source: str = "The saved state"
    """How errors refer to the state that the run resumes from."""
    rank_restriction: str | None = None
    """Why the run's ranks cannot exchange values, with the fix."""
    shows_progress: bool = False
    runs_deferred_actions: bool = False
    """Whether the adapter calls `run_deferred_actions` itself."""
    guarantees_end: bool = True
    """Whether `end` is certain to follow the last step."""
    replays_validation: bool = True
    """Whether a resumed run may report a validation that the saved run had seen."""
    log: Callable[[str, Any], None] = lambda name, value: None
    """Receives `ctx.log`'s arguments on rank 0. The value may be a tensor on a device."""
    log_every: int = 0
    """The steps between two logged values; 0 if the host has no logger."""
    can_stop: Callable[[], bool] = lambda: True
    """Whether the host's minimum length is reached."""
    clock: Callable[[], float] = lambda: time.monotonic()
