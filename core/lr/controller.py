"""Computes each group's rate, which is its peak times its factor at the current step."""

from __future__ import annotations

import zlib
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from enum import Enum, auto
from itertools import repeat
from operator import mul
from typing import Any, NamedTuple

from ..backends.interfaces.optimizer import OptimizerBackend
from ..units.progress import Progress
from ..utils.errors import logger
from ..utils.validation import validate_nonnegative
from .base_lr import are_close, scale_rates
from .schedule_set import DeclaredRates, ScheduleSet

_MAX_CONSECUTIVE_WRITES = 4
"""Outside writes on this many steps in a row are taken for another scheduler."""
_SAVED_CHANGE_COUNT = 8


class Change(NamedTuple):
    """From `step` on the learning rate is `new`. An action that did not change it has `new == old`."""

    step: int
    old: float
    new: float
    cause: str


class LROwnership(Enum):
    """Who controls the optimizer's rate."""

    ACTIVE = auto()
    OBSERVING = auto()
    """Another scheduler, or the optimizer itself."""
    DISPLACED = auto()
    """A later run."""


class LRController:
    """Holds the groups' peak rates, which include all cuts, and the factors that are applied to them.

    Args:
        backend: The optimizer.
    """

    def __init__(self, backend: OptimizerBackend) -> None:
        self._backend = backend
        self._swap_rates = backend.swap_rates
        self.progress = Progress()
        self.schedules = ScheduleSet(backend)
        self._listeners: list[Callable[[Change], object]] = []
        self.ownership = LROwnership.ACTIVE
        self._outside_checksum = 0
        self._has_begun = False
        self._new_groups = "peak"
        self._last_write_step = -1
        self._consecutive_write_count = 0
        self._update_lr: float | None = None
        self._needs_sync = False
        self.start(backend.read_rates(), None)

    def reset(self, progress: Progress, new_groups: str) -> None:
        """Start over for a run that has not begun."""
        self.progress = progress
        self._new_groups = new_groups
        self._has_begun = False
        self._outside_checksum = 0
        self.clear_schedules()

    def clear_schedules(self) -> None:
        """Drop the schedules and listeners, before the callbacks register them again."""
        self.schedules = ScheduleSet(self._backend)
        self._listeners = []

    def add_listener(self, listener: Callable[[Change], object]) -> None:
        """Call `listener` for each change and each recorded action."""
        self._listeners.append(listener)

    def set_ownership(self, ownership: LROwnership) -> None:
        """Record who controls the optimizer's rate."""
        self.ownership = ownership

    def get_outside_checksum(self) -> int:
        """Return a checksum of the changes made outside any hook. Ranks that agree have the same."""
        if self._has_begun and self.ownership is not LROwnership.DISPLACED:
            self.get_applied_lr()
        return self._outside_checksum

    def stays_zero(self, step: int) -> bool:
        """Return whether a schedule holds every group's rate at 0 from `step` on."""
        return self._override is None and self.schedules.stays_zero(step)

    def begin(self) -> None:
        """Accept `set_lr` from now on."""
        self._has_begun = True

    @property
    def is_observing(self) -> bool:
        """Whether another scheduler controls the rate."""
        return self.ownership is LROwnership.OBSERVING

    def start(self, declared: list[float], saved: Mapping[str, Any] | None) -> list[str]:
        """Set the peaks from the declared rates, keeping saved cuts. Returns what changed since the save."""
        initial_count = (
            min(saved.get("initial_groups", len(declared)), len(declared)) if saved else len(declared)
        )
        self.declared = DeclaredRates(declared, initial_count)
        self.effective = self.schedules.get_effective_rates(self.declared)
        """The peaks without cuts."""
        peaks = self.effective
        self._ratios = peaks
        self._recent_changes = deque(saved["changes"] if saved else (), _SAVED_CHANGE_COUNT)
        self.saved_lr: float | None = None
        """The saved learning rate, if the code has changed it."""
        notes = []
        if saved is not None:
            before = saved.get("replaced") or saved["declared"]
            peaks = list(saved["peaks"])
            self._ratios = saved.get("ratios") or peaks
            if not are_close(before, self.effective):
                old_text = _format_rates(before)
                notes.append(f"the learning rate changed from {old_text} to {_format_rates(self.effective)}")
                self.saved_lr = max(peaks)
                rows = zip(peaks, before, self.effective, strict=True)
                peaks = [new * (peak / old) if old else new for peak, old, new in rows]
        self._set_peaks(peaks)
        self._factor = 1.0
        self._factors: list[float] | None = None
        """Each group's factor, if they can differ. Otherwise all have `_factor`."""
        self._override = self.schedules.initial_override
        self._get_common_factor = self.schedules.common_factor
        self._has_setters = True
        return notes

    def state_dict(self) -> dict[str, Any]:
        """Return the rates that a resume needs. `applied` only serves to recognize a loaded optimizer."""
        return {
            "declared": list(self.declared.rates),
            "initial_groups": self.declared.initial_count,
            "replaced": None if self.effective == self.declared.rates else list(self.effective),
            "peaks": list(self.peaks),
            "ratios": None if self.lr else list(self._ratios),
            "applied": self.get_applied_rates(),
            "changes": [list(change) for change in self._recent_changes],
        }

    def get_factors(self) -> list[float]:
        """Return each group's current factor."""
        return list(self._factors or [self._factor] * len(self.peaks))

    def get_applied_rates(self) -> list[float]:
        """Return each group's applied rate."""
        return list(map(mul, self.peaks, self._factors or repeat(self._factor)))

    def get_applied_lr(self) -> float:
        """Return the applied rate of the group with the largest peak, after adopting any outside write."""
        if self._factors is None and self._swap_rates(self.peaks, self._factor, self._factor):
            return self.lr * self._factor
        self.sync()
        return self.lr * self.get_factors()[self.peaks.index(self.lr)]

    def record_update_lr(self) -> None:
        """An update is starting. Other code may change the rate before its step is reported."""
        if self._factors is None and self._swap_rates(self.peaks, self._factor, self._factor):
            self._update_lr = self.lr * self._factor
            self._needs_sync = False
        else:
            rates = self._backend.read_rates()
            self._update_lr = max(rates) if self.is_observing else rates[self.peaks.index(self.lr)]
            self._needs_sync = True

    def pop_update_lr(self) -> float:
        """At a step's end: return the rate that its update used, or the current one if none was recorded."""
        lr = self._update_lr
        if lr is None:
            if self._factors is None and self._swap_rates(self.peaks, self._factor, self._factor):
                return self.lr * self._factor
            return self.get_applied_lr()
        self._update_lr = None
        if self._needs_sync:  # a write that preceded the update belongs to this step, not the next
            self.get_applied_lr()
        return lr

    def advance(self, step: int) -> None:
        """Move the optimizer to the rates of `step`. This is the hot path."""
        if self._factors is None:
            factor = self._get_common_factor(step)
            if self._swap_rates(self.peaks, self._factor, factor):
                self._factor = factor
                if self._has_setters:
                    self._call_setters(step)
                return
        else:
            peaks = self.peaks
            before = self._factors
            factors = before if self._override else self.schedules.get_factors(step, len(peaks))
            if self._backend.swap_group_rates(peaks, before, factors):
                self._factors = factors
                if self._has_setters:
                    self._call_setters(step)
                return
        self.sync()
        self.apply()

    def apply(self) -> None:
        """Compute the factors of the next step and write the rates, whatever the optimizer holds."""
        self._update_factors()
        if not self.is_observing:
            self._backend.write_rates(self.get_applied_rates())
        self._call_setters(self.progress.steps)

    def set_lr(self, lr: Any, cause: str, *, in_hook: bool = True) -> None:
        """Make `lr` the learning rate. The groups keep their ratios."""
        lr = validate_nonnegative(lr, "The learning rate")
        if not self._has_begun:
            raise RuntimeError(
                f"set_learning_rate({lr:g}) was called, but the run has not begun. Call begin() first, or "
                f"pass lr={lr:g} to the adapter."
            )
        self.sync()
        old = self.lr
        self._set_peaks(scale_rates(self._ratios, lr))
        self._backend.write_rates(self.get_applied_rates())
        if lr != old:
            if not self.schedules.schedules:  # so that a write which undoes this change is reported
                self._consecutive_write_count = 0
            if not in_hook:
                self._note_outside_change()
            self.report_change(old, cause)

    def override_factors(self, factors: Sequence[float] | None) -> None:
        """Apply `factors` in place of the schedules' factors. `None` ends the override."""
        checked = (
            None if factors is None else [validate_nonnegative(factor, "A factor") for factor in factors]
        )
        self.sync()
        self._override = checked
        self.apply()

    def report_change(self, old: float, cause: str) -> None:
        """Notify the listeners that `cause` changed the learning rate from `old` to its current value."""
        change = Change(self.progress.steps, old, self.lr, cause)
        self._recent_changes.append(change)
        for listener in self._listeners:
            listener(change)

    def reloaded(self) -> None:
        """The optimizer was loaded mid-run. Overwrite the loaded rates, and do not adopt them."""
        if self.is_observing:
            self.sync()
        else:
            self._add_groups(self._backend.read_rates()[len(self.peaks) :])
            self.apply()

    def sync(self) -> None:
        """Adopt outside writes and new groups."""
        found = self._backend.read_rates()
        applied = self.get_applied_rates()
        if found == applied:
            return
        if len(found) < len(applied):
            raise RuntimeError(
                f"The optimizer went from {len(applied)} to {len(found)} parameter groups, so their rates "
                "can no longer be told apart. To freeze a group, set its rate to 0."
            )
        # An interrupted `advance` has already written the next rate to some groups.
        next_rates = map(mul, self.peaks, self.schedules.get_factors(self.progress.steps, len(applied)))
        written = {
            index: rate
            for index, (rate, applied_rate, next_rate) in enumerate(
                zip(found, applied, next_rates, strict=False)
            )
            if rate != applied_rate and (rate != next_rate or self._override is not None)
        }
        if written:
            self._adopt_writes(written)
        self._add_groups(found[len(applied) :])
        if not self.is_observing:
            self._backend.write_rates(self.get_applied_rates())

    def _adopt_writes(self, written: dict[int, float]) -> None:
        if self.ownership is LROwnership.DISPLACED:
            raise RuntimeError(
                "A second run took this optimizer while this one was running, and each would undo the "
                "other's rate. Give all callbacks to one hook, or end one run before the other begins."
            )
        step = self.progress.steps
        old = self.lr
        if step != self._last_write_step:
            is_consecutive = step == self._last_write_step + 1
            self._consecutive_write_count = self._consecutive_write_count + 1 if is_consecutive else 1
            self._last_write_step = step
        is_scheduler = self._consecutive_write_count >= _MAX_CONSECUTIVE_WRITES
        peaks = list(self.peaks)
        factors = self.get_factors()
        try:
            for index, rate in written.items():
                rate = validate_nonnegative(rate, f"The rate written to parameter group {index}")
                peaks[index] = rate / factors[index] if factors[index] else rate
            if is_scheduler and self.schedules.schedules:
                raise create_scheduler_conflict_error(
                    f"Code that wrote the rate on {_MAX_CONSECUTIVE_WRITES} steps in a row"
                )
        except ValueError:
            self._backend.write_rates(self.get_applied_rates())
            raise
        self._set_peaks(peaks)
        self._note_outside_change()
        if not (self.is_observing or is_scheduler):
            logger.warning(
                "The rate %s was written to the optimizer from outside at step %d. It is adopted: the "
                "learning rate was %g and is now %g.",
                *(_format_rates(list(written.values())), step, old, self.lr),
            )
            self.report_change(old, "outside write")

    def _note_outside_change(self) -> None:
        self._outside_checksum = zlib.crc32(repr(self.peaks).encode())

    def _add_groups(self, rates: list[float]) -> None:
        if not rates:
            return
        old = self.lr
        count = len(self.peaks)
        rates = [validate_nonnegative(rate, "The rate of a new parameter group") for rate in rates]
        self._extend_declared(count, rates)
        if self._new_groups == "current":
            # The factors depend on the peaks only for a schedule with absolute values, such as `eta_min`.
            factors = self.schedules.get_factors(self.progress.steps, count + len(rates))[count:]
            rates = [rate / factor if factor else rate for rate, factor in zip(rates, factors, strict=True)]
            self._extend_declared(count, rates)
        peaks = self.schedules.get_effective_rates(self.declared)[count:]
        self.effective = self.effective + peaks
        self._ratios = self._ratios + peaks
        self._set_peaks(self.peaks + peaks)
        self._update_factors()
        self._call_setters(self.progress.steps)
        if self.lr != old:
            self.report_change(old, "new parameter group")

    def _extend_declared(self, count: int, rates: list[float]) -> None:
        self.declared = self.declared._replace(rates=self.declared.rates[:count] + rates)
        self.schedules.rebind(self.declared)

    def _update_factors(self) -> None:
        schedules = self.schedules
        count = len(self.peaks)
        self._get_common_factor = schedules.common_factor
        self._has_setters = bool(schedules.setters)
        if self._override is not None:
            self._factors = (self._override + self._override[-1:] * count)[:count]
        elif schedules.group_factors:
            self._factors = schedules.get_factors(self.progress.steps, count)
        else:
            self._factors = None
            self._factor = schedules.common_factor(self.progress.steps)

    def _set_peaks(self, peaks: list[float]) -> None:
        self.peaks = peaks
        self.lr = max(peaks)
        if self.lr:  # peaks of 0 have no ratios
            self._ratios = peaks

    def _call_setters(self, step: int) -> None:
        for function, setter in self.schedules.setters:
            setter(function(step))


def create_scheduler_conflict_error(scheduler: str) -> ValueError:
    """Return the error for another scheduler beside a schedule."""
    return ValueError(
        f"{scheduler} is a second scheduler on this optimizer, and each would undo the other's rate. Remove "
        "it and give its curve to LRScheduler: schedules.get() knows torch's and paddle's by name, and "
        "several schedules multiply."
    )


def _format_rates(rates: list[float]) -> str:
    texts = [f"{rate:g}" for rate in rates]
    if len(set(texts)) == 1:
        return texts[0]
    return "[" + ", ".join(texts[:6]) + (", ...]" if len(rates) > 6 else "]")
