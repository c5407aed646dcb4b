"""Counts the run's samples, tokens and seconds."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from ..distributed.communicator import Communicator
from ..units.progress import Progress
from ..utils.validation import validate_nonnegative

_INEXACT_SYNC_INTERVAL = 10


class Counters:
    """Holds this rank's counts until they are summed over the ranks into `progress`."""

    def __init__(self, progress: Progress, communicator: Communicator, clock: Callable[[], float]) -> None:
        self._progress = progress
        self._communicator = communicator
        self._clock = clock
        self._pending = Progress()
        self._target = progress if communicator.size == 1 else self._pending
        self._last_sync_time: float | None = None
        self._is_exact = False
        self.units: set[str] = set()
        """The clocks that some duration reads."""

    def enable(self, unit: str, exact: bool) -> None:
        """Keep the clock `unit` up to date. With `exact`, several ranks synchronize it at every step."""
        self.units.add(unit)
        self._is_exact |= exact and unit != "epochs"

    @property
    def sync_interval(self) -> int:
        """The steps between two calls of `synchronize`; 0 if none is needed."""
        if self._communicator.size == 1:
            return int("seconds" in self.units)
        if not self.units - {"epochs"}:
            return 0
        return 1 if self._is_exact else _INEXACT_SYNC_INTERVAL

    def start(self) -> None:
        """Start counting time."""
        self._last_sync_time = self._clock()

    def add(self, samples: Any, tokens: Any) -> None:
        """Count one step. A count that is a tensor stays on its device unless a duration needs it."""
        if "samples" in self.units:
            is_plain = type(samples) is int and samples >= 0
            self._target.samples += samples if is_plain else _validate_count(samples, "samples")
        elif samples is not None:
            self._pending.samples = self._pending.samples + samples
        if "tokens" in self.units:
            is_plain = type(tokens) is int and tokens >= 0
            self._target.tokens += tokens if is_plain else _validate_count(tokens, "tokens")
        elif tokens is not None:
            self._pending.tokens = self._pending.tokens + tokens

    def synchronize(self) -> None:
        """On every rank: add the pending counts of all ranks, and their mean time, to `progress`."""
        pending = self._read_pending()
        samples, tokens, seconds = self._communicator.sum(pending)
        self._progress.samples += samples
        self._progress.tokens += tokens
        self._progress.seconds += seconds / self._communicator.size
        self._pending.samples = 0
        self._pending.tokens = 0
        if self._last_sync_time is not None:
            self._last_sync_time += pending[2]

    def state_dict(self) -> dict[str, Any]:
        """Return the clocks. Pending counts are assumed to be equal on all ranks."""
        samples, tokens, seconds = self._read_pending()
        return {
            "samples": self._progress.samples + samples * self._communicator.size,
            "tokens": self._progress.tokens + tokens * self._communicator.size,
            "seconds": self._progress.seconds + seconds,
            "marks": dict(self._progress.marks),
        }

    def _read_pending(self) -> list[float]:
        seconds = 0.0 if self._last_sync_time is None else self._clock() - self._last_sync_time
        return [float(self._pending.samples), float(self._pending.tokens), seconds]


def _validate_count(count: Any, unit: str) -> float:
    if count is None:
        raise ValueError(f"A duration is in {unit}, but this step counted none. Call step_end({unit}=n).")
    return validate_nonnegative(count, f"The step's count of {unit}")
