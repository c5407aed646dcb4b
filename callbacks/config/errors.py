"""Errors that locate a mistake in a config."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

from ...core.utils.errors import escape_text

type KeyPath = tuple[str | int, ...]


class ConfigError(ValueError):
    """A config is invalid.

    Args:
        reason: The rule, the value and the fix.
        key_path: The keys and indices that lead to the value.
        source: The file, line and column.
    """

    def __init__(self, reason: str, key_path: KeyPath = (), source: str = "") -> None:
        super().__init__(reason)
        self.reason = reason
        self.key_path = key_path
        self.source = source

    def __str__(self) -> str:
        path = "".join(f"[{key}]" if isinstance(key, int) else f".{key!s:.60}" for key in self.key_path[:12])
        location = ", at ".join(filter(None, [self.source, path.removeprefix(".")]))
        return escape_text(f"{location}: {self.reason}" if location else self.reason)


@contextmanager
def locate_errors(*key_path: str | int) -> Iterator[None]:
    """Raise errors of the block as a `ConfigError` below `key_path`, followed by their own key path."""
    try:
        yield
    except (ValueError, TypeError, OverflowError) as error:
        reason = error.reason if isinstance(error, ConfigError) else str(error)
        raise ConfigError(reason, (*key_path, *getattr(error, "key_path", ()))) from None
