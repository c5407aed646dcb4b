"""Merges frequent events into a few reports."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

_MAX_LISTED_STEPS = 5
_MIN_INTERVAL_LIMIT = 100


@dataclass
class EventSummary:
    """Counts the steps at which one kind of event occurred.

    The first event is reported at once. The minimum interval between reports then doubles, up to 100 steps or
    a tenth of the steps done if that is more, so the number of reports grows with the logarithm of the run.
    """

    total_count: int = 0
    pending_count: int = 0
    pending_steps: list[int] = field(default_factory=list)
    """The first few steps that have not been reported, and the last one."""
    interval: int = 1
    next_report_step: int = 0

    def add_event(self, step: int) -> None:
        """Count an event at `step`."""
        self.total_count += 1
        self.pending_count += 1
        self.pending_steps[_MAX_LISTED_STEPS - 1 :] = [step]

    def is_due(self, step: int) -> bool:
        """Whether there are events to report at `step`."""
        return self.pending_count > 0 and step >= self.next_report_step

    def pop_report(self, step: int) -> str:
        """Describe the pending events, as in "at 2 steps (30, 41)", and mark them as reported at `step`."""
        steps = [str(each) for each in self.pending_steps]
        if self.pending_count > len(steps):
            steps.insert(-1, "...")
        report = (
            f"at step {steps[0]}"
            if len(steps) == 1
            else f"at {self.pending_count} steps ({', '.join(steps)})"
        )
        self.pending_count = 0
        self.pending_steps = []
        self.interval = min(2 * self.interval, max(_MIN_INTERVAL_LIMIT, step // 10))
        self.next_report_step = step + self.interval
        return report

    def state_dict(self) -> dict[str, Any]:
        """The counts as plain data."""
        return {
            "total_count": self.total_count,
            "pending_count": self.pending_count,
            "pending_steps": list(self.pending_steps),
            "interval": self.interval,
            "next_report_step": self.next_report_step,
        }

    @classmethod
    def from_state_dict(cls, state: Mapping[str, Any]) -> EventSummary:
        """The summary that `state_dict` described."""
        return cls(
            total_count=state["total_count"],
            pending_count=state["pending_count"],
            pending_steps=list(state["pending_steps"]),
            interval=state["interval"],
            next_report_step=state["next_report_step"],
        )
