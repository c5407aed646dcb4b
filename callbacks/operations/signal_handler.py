"""Turns signals into a flag for the length of a run."""

from __future__ import annotations

import os
import signal
import threading
from collections.abc import Callable, Sequence
from types import FrameType

from ...core.utils.errors import InvalidArgumentError, format_suggestion

type _Disposition = Callable[[int, FrameType | None], object] | int | None

_CATCHABLE = {
    name: each for name, each in signal.Signals.__members__.items() if name not in ("SIGKILL", "SIGSTOP")
}


def parse_signal_names(signals: Sequence[str | int] | str | int) -> tuple[str, ...]:
    """The full names of signals given as "SIGTERM", "term", 15 or `signal.SIGTERM`."""
    known = _CATCHABLE | {str(each.value): each for each in _CATCHABLE.values()}
    names = []
    for each in [signals] if isinstance(signals, str | int) else signals:
        text = str(each.value if isinstance(each, signal.Signals) else each).upper()
        match = known.get(text) or known.get(f"SIG{text}")
        if match is None:
            raise InvalidArgumentError(
                "signals",
                'signals must be ones that a process can catch on this system, such as "SIGTERM"; got '
                f"{each!r:.80}.{format_suggestion(text, _CATCHABLE, 0.8)}",
            )
        names.append(match.name)
    return tuple(dict.fromkeys(names))


class SignalHandler:
    """Replaces the handlers of the signals `names`, without calling them, until `restore_handlers`."""

    def __init__(self, names: Sequence[str]) -> None:
        if names and threading.current_thread() is not threading.main_thread():
            raise RuntimeError(
                "Python delivers signals only to the main thread. Train there, or use "
                "Preemption(signals=(), after=...)."
            )
        self.received: str | None = None
        """The name of the first signal that was received."""
        self._owner_pid: int | None = os.getpid()
        self._previous: dict[int, _Disposition] = {}
        for name in names:
            self._previous[_CATCHABLE[name]] = signal.signal(_CATCHABLE[name], self._handle_signal)

    def restore_handlers(self) -> None:
        """Restore the previous handlers, except where other code has installed its own since."""
        self._owner_pid = None
        if threading.current_thread() is threading.main_thread():
            for number in self._previous:
                if signal.getsignal(number) in (self._handle_signal, _ignore_signal):
                    self._restore_handler(number)

    def _handle_signal(self, number: int, frame: FrameType | None) -> None:
        if self._owner_pid == os.getpid():
            self.received = self.received or signal.Signals(number).name
            self._ignore_worker_exits()
        elif self._owner_pid is None or number == signal.SIGTERM:  # a forked child must obey terminate()
            self._restore_handler(number)
            signal.raise_signal(number)

    def _restore_handler(self, number: int) -> None:
        previous = self._previous[number]  # None if it was not installed from Python
        signal.signal(number, signal.SIG_DFL if previous is None else previous)

    def _ignore_worker_exits(self) -> None:
        """If the signal kills workers too, the SIGCHLD handlers of torch and paddle raise in mid-update."""
        number = _CATCHABLE.get("SIGCHLD")
        if number is not None and number not in self._previous and callable(signal.getsignal(number)):
            self._previous[number] = signal.signal(number, _ignore_signal)


def _ignore_signal(number: int, frame: FrameType | None) -> None:
    pass
