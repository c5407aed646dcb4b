"""The progress counters of a run."""

from __future__ import annotations

from dataclasses import dataclass, field


@dataclass(slots=True)
class Progress:
    """The work done before the next step, over all ranks and resumes. Each field is a clock for curves.

    `marks` stores the results of `get_reading_at`, and is saved with the run.
    """

    steps: int = 0
    epochs: int = 0
    samples: float = 0
    tokens: float = 0
    seconds: float = 0.0
    marks: dict[str, float] = field(default_factory=dict)

    def get_reading_at(self, clock: str, reached_clock: str, reached_amount: float) -> float:
        """Return the reading of `clock` when `reached_clock` read `reached_amount`, which it has reached.

        The first result is stored. It is exact if it is requested at that step, and interpolated if later.
        """
        key = f"{clock} at {reached_amount} {reached_clock}"
        if key not in self.marks:
            fraction = reached_amount / getattr(self, reached_clock) if reached_amount else 0
            self.marks[key] = getattr(self, clock) * fraction
        return self.marks[key]
