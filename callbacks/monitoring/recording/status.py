"""Whether and why a run has ended."""

from __future__ import annotations

import re
import sys
from enum import StrEnum
from typing import NamedTuple

from ....core.utils.errors import Preempted
from ....core.utils.storage import redact_url

_MAX_CAUSE_LENGTH = 500
_URL_IN_TEXT = r"[A-Za-z][A-Za-z0-9+.-]+://\S+"


class RunStatus(StrEnum):
    """The value of `History.status`. Each member equals its name in lower case."""

    RUNNING = "running"
    FINISHED = "finished"
    STOPPED = "stopped"
    PREEMPTED = "preempted"
    FAILED = "failed"


class Outcome(NamedTuple):
    """How a run ended."""

    status: RunStatus
    cause: str | None = None


LOOP_EXITED = Outcome(RunStatus.FAILED, "the loop ended early, by an exception, a break or close()")
"""A generator cannot see why its loop was left."""
NOT_ENDED = Outcome(RunStatus.STOPPED, "the script did not call end()")


def classify_error(error: BaseException) -> Outcome:
    """The outcome of a run that `error` ended. Its cause holds no credential of a URL in the message."""
    if isinstance(error, Preempted):
        return Outcome(RunStatus.PREEMPTED, error.cause)
    if isinstance(error, GeneratorExit):
        return LOOP_EXITED
    message = re.sub(_URL_IN_TEXT, lambda match: redact_url(match[0]), str(error)[: 10 * _MAX_CAUSE_LENGTH])
    cause = f"{type(error).__name__}: {message}" if message else type(error).__name__
    return Outcome(RunStatus.FAILED, cause[:_MAX_CAUSE_LENGTH])


def get_uncaught_outcome() -> Outcome | None:
    """At interpreter exit, the outcome of the uncaught exception that ends the script, if there is one."""
    error = getattr(sys, "last_exc", None)
    is_interactive = hasattr(sys, "ps1")
    return None if error is None or is_interactive else classify_error(error)
