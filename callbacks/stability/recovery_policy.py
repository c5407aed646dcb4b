"""Groups alarms into incidents, and decides when a recovery has failed."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

MAX_BURST_STEPS = 5
"""This many consecutive anomalous steps are one incident."""
RECOVERY_STEPS = 25
"""After this many healthy steps, a bad batch is independent of the previous incident."""
_MIN_WARMUP_FRACTION = 0.1


class Alarm(NamedTuple):
    """An anomaly that was detected at `step`, and that began at `start_step`."""

    description: str
    step: int
    start_step: int
    is_sudden: bool = True
    """The loss was not rising before, which indicates bad data and not a high rate."""
    is_level_shift: bool = False
    """Harder data could explain the loss."""
    warmup_fraction: float = 1.0
    """During a warm-up, the schedule's factor at `start_step`."""


@dataclass
class RecoveryPolicy:
    """The incidents and failed recoveries of a run."""

    incident_count: int = 0
    failure_count: int = 0
    incident_step: int = 0
    """The step of the first alarm of the last incident."""
    is_recurring: bool = False
    """Whether that incident followed a rising loss, or began in the recovery window of the previous one."""
    warmup_fraction: float = 1.0
    """The lowest `Alarm.warmup_fraction` among the consecutive incidents since the last cut."""
    restore_step: int = 0
    """The first step after the last rollback."""
    discarded_steps: int = 0
    """The number of updates that it discarded."""

    def is_caused_by_data(self, alarm: Alarm) -> bool:
        """Whether the restored weights gave the anomalous loss before any update."""
        is_first_step = self.incident_count > 0 and alarm.start_step == self.restore_step
        return is_first_step and (alarm.is_sudden or alarm.is_level_shift)

    def add_alarm(self, alarm: Alarm) -> bool:
        """Count `alarm`. Returns True if it shows that the last recovery has failed."""
        if self.is_caused_by_data(alarm) and alarm.step - self.incident_step < MAX_BURST_STEPS:
            return False
        healthy_steps = alarm.start_step - self.restore_step
        window = RECOVERY_STEPS if alarm.is_sudden else 2 * RECOVERY_STEPS + self.discarded_steps
        is_in_window = self.incident_count > 0 and healthy_steps < window
        # Two bad batches can be close together by chance, but three rarely are.
        has_failed = is_in_window and (
            self.is_recurring or not alarm.is_sudden or 0 < healthy_steps < MAX_BURST_STEPS
        )
        self.incident_count += 1
        self.failure_count += has_failed
        self.incident_step = alarm.step
        self.is_recurring = is_in_window or not alarm.is_sudden
        self.warmup_fraction = min(self.warmup_fraction if is_in_window else 1.0, alarm.warmup_fraction)
        return has_failed

    def record_rollback(self, step: int, snapshot_step: int) -> None:
        """The run was restored before `step` to the snapshot of `snapshot_step`."""
        self.restore_step = step
        self.discarded_steps = step - snapshot_step

    def pop_warmup_factor(self) -> float:
        """The additional factor of a cut, which makes it relative to the rate at which the loss diverged."""
        factor = max(self.warmup_fraction, _MIN_WARMUP_FRACTION)
        self.warmup_fraction = 1.0
        return factor

    def state_dict(self) -> dict[str, Any]:
        """The counts as plain data."""
        return {
            "count": self.incident_count,
            "failures": self.failure_count,
            "began": self.incident_step,
            "wary": self.is_recurring,
            "warmed": self.warmup_fraction,
            "restored": self.restore_step,
            "lost": self.discarded_steps,
        }

    @classmethod
    def from_state_dict(cls, state: Mapping[str, Any]) -> RecoveryPolicy:
        """The policy that `state_dict` described."""
        return cls(
            incident_count=state["count"],
            failure_count=state["failures"],
            incident_step=state["began"],
            is_recurring=state["wary"],
            warmup_fraction=state["warmed"],
            restore_step=state["restored"],
            discarded_steps=state["lost"],
        )
