"""Passes the values of `ctx.log` to Lightning's loggers."""

from __future__ import annotations

from numbers import Real
from typing import Any, NamedTuple

from ....core.session import Session
from .private_api import LoopInternals


class _Entry(NamedTuple):
    step: int
    name: str
    value: Any


class LogBuffer:
    """Reads values from a device once in `log_every_n_steps` steps, as Lightning reads its own."""

    def __init__(self, trainer: Any, loops: LoopInternals, session: Session) -> None:
        self._trainer = trainer
        self._loops = loops
        self._session = session
        self._entries: list[_Entry] = []

    def add(self, name: str, value: Any) -> None:
        """Log a number, or a tensor that the caller does not modify, under the present step."""
        if not self._trainer.loggers:
            return
        step = self._loops.get_logged_step()
        if self._entries and step - self._entries[0].step >= self._trainer.log_every_n_steps:
            self.flush()
        self._entries.append(_Entry(step, name, value))
        if len(self._entries) == 1 and isinstance(value, Real):
            self.flush()

    def flush(self) -> None:
        """Write the buffered values, with one wait for the device."""
        entries = self._entries
        self._entries = []
        values = self._session.read_losses([entry.value for entry in entries]) if entries else []
        for entry, value in zip(entries, values, strict=True):
            for logger in self._trainer.loggers:
                logger.log_metrics({entry.name: float(value)}, step=entry.step)
