"""The commands that steer a run, validated alike by their sender and by the run."""

from __future__ import annotations

from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from ...core.trigger import parse_period
from ...core.utils.errors import format_suggestion
from ...core.utils.validation import validate_nonnegative

ACTIONS = ("scale", "lr", "anneal", "checkpoint", "stop")


@dataclass(frozen=True)
class Command:
    """One of `ACTIONS` with its value. A command that no run could apply raises `ValueError`."""

    action: str
    value: Any = None

    def __post_init__(self) -> None:
        action = self.action
        if action not in ACTIONS:
            raise ValueError(
                f"Unknown command {action!r:.80}.{format_suggestion(action, ACTIONS)} The commands are "
                f"{', '.join(ACTIONS)}."
            )
        if action in ("scale", "lr"):
            object.__setattr__(self, "value", validate_positive(self.value, f"--{action}"))
        elif action == "anneal":
            object.__setattr__(self, "value", str(parse_period(self.value, "--anneal")))
        elif self.value is not None:
            raise ValueError(f"--{action} takes no value; got {self.value!r:.80}.")

    def __str__(self) -> str:
        return f"--{self.action}" if self.value is None else f"--{self.action} {self.value}"


def validate_positive(value: object, name: str) -> float:
    """`value` as a float that is finite and above 0. Errors call it `name`."""
    with suppress(ValueError):
        if result := validate_nonnegative(value, name):
            return result
    raise ValueError(f"{name} must be a finite number above 0; got {value!r:.80}.")
