"""Errors that locate a value in a schedule's config."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import contextmanager

type KeyPath = tuple[str | int, ...]


class ScheduleConfigError(ValueError):
    """A schedule's argument or config is invalid.

    Args:
        message: The rule, the value and the fix.
        key_path: The keys and indices from the root of the config to the invalid value.
    """

    def __init__(self, message: str, *key_path: str | int) -> None:
        super().__init__(message)
        self.key_path: KeyPath = key_path


@contextmanager
def prefix_key_path(*keys: str | int) -> Iterator[None]:
    """Prepend `keys` to the `key_path` attribute of an error about a value. Its type is unchanged."""
    try:
        yield
    except (ValueError, TypeError, OverflowError) as error:
        vars(error)["key_path"] = (*keys, *getattr(error, "key_path", ()))
        raise


@contextmanager
def rename_keys(paths: Mapping[str | int, KeyPath]) -> Iterator[None]:
    """Replace the first key of an error's `key_path` by its entry in `paths`, if it has one."""
    try:
        yield
    except (ValueError, TypeError, OverflowError) as error:
        key_path = getattr(error, "key_path", ())
        if key_path and key_path[0] in paths:
            vars(error)["key_path"] = (*paths[key_path[0]], *key_path[1:])
        raise
