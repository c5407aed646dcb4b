"""The package's exceptions and logger, and helpers for their messages."""

from __future__ import annotations

from collections.abc import Iterable
from typing import TYPE_CHECKING, Any, cast

if TYPE_CHECKING:
    from logging import Logger


class _LazyLogger:
    """Imports `logging` on first use, since that takes a quarter of the package's import time."""

    def __getattr__(self, name: str) -> Any:
        import logging

        return getattr(logging.getLogger("epochend"), name)


logger = cast("Logger", _LazyLogger())


class TrainingAborted(RuntimeError):
    """The run was aborted: a callback returned `EXIT`, a rate was rejected or a rank failed."""


class Preempted(SystemExit):
    """The process exits with `code` because of `cause`, after its run was saved."""

    def __init__(self, code: int, cause: str = "") -> None:
        super().__init__(code)
        self.cause = cause


class InvalidArgumentError(ValueError):
    """The argument `parameter` has an invalid value. A config uses the name to locate the key."""

    def __init__(self, parameter: str, message: str) -> None:
        super().__init__(parameter, message)
        self.parameter = parameter

    def __str__(self) -> str:
        return str(self.args[1])


def format_suggestion(name: object, known: Iterable[str], min_similarity: float = 0.6) -> str:
    """Return " Did you mean 'x'?" for the most similar known name, or "" if none is similar."""
    from difflib import get_close_matches

    folded = {option.lower(): option for option in known}
    nearest = get_close_matches(str(name)[:100].lower(), folded, n=1, cutoff=min_similarity)
    return f" Did you mean {folded[nearest[0]]!r}?" if nearest else ""


def escape_text(text: object) -> str:
    """Return users' text with its control characters escaped, so that a terminal does not interpret them."""
    return "".join(each if each.isprintable() else repr(each)[1:-1] for each in str(text))


def create_import_error(package: str, extra: str, suffix: str = "") -> ImportError:
    """Return the error for a missing optional package, naming the extra that installs it."""
    return ImportError(
        f"This needs {package}, which is not installed. Install the extra epochend[{extra}]: "
        f'run pip install ".[{extra}]" in a clone of epochend{suffix}.'
    )
