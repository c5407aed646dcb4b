"""Replaces methods of single objects for the length of a run."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from contextlib import ExitStack
from functools import partial, update_wrapper
from operator import attrgetter
from typing import Any


class PatchSet:
    """Patches that are undone together."""

    def __init__(self) -> None:
        self._stack = ExitStack()

    def patch(self, target: Any, name: str, replacement: Callable[..., Any]) -> None:
        """Apply `patch_method` until `undo`."""
        self._stack.callback(patch_method(target, name, replacement))

    def add_cleanup(self, cleanup: Callable[[], object]) -> None:
        """Call `cleanup` in `undo`."""
        self._stack.callback(cleanup)

    def undo(self) -> None:
        """Undo every patch, in reverse order. The set can then be used again."""
        self._stack.close()


def require_attributes(target: Any, paths: Iterable[str], library: str, extra: str) -> None:
    """Raise `RuntimeError` unless `target` has these dotted attributes, which are private to `library`."""
    for path in paths:
        try:
            attrgetter(path)(target)
        except AttributeError as error:
            raise RuntimeError(
                f"This version of {library} lacks {type(target).__name__}.{path}, which epochend needs. "
                f"Install the version that the extra epochend[{extra}] specifies."
            ) from error


def run_at_next_call(
    target: Any, name: str, action: Callable[[], object], *, before: bool = False
) -> Callable[[], None]:
    """Run `action` after, or `before`, the next call of `target.name`. Returns a function that cancels it."""

    def replacement(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        undo()
        if before:
            action()
        result = original(*args, **kwargs)
        if not before:
            action()
        return result

    undo = patch_method(target, name, replacement)
    return undo


def patch_method(target: Any, name: str, replacement: Callable[..., Any]) -> Callable[[], None]:
    """Make `target.name(...)` call `replacement(original, ...)`, and return the function that undoes it.

    Patches of one method may be undone in any order.
    """
    original = getattr(target, name)
    attributes = vars(target)
    was_instance_attribute = name in attributes
    active = [partial(replacement, original)]

    def method(*args: Any, **kwargs: Any) -> Any:
        return (active[0] if active else original)(*args, **kwargs)

    def restore() -> None:
        if was_instance_attribute:
            attributes[name] = original
            getattr(original, "_restore_if_undone", lambda: None)()
        else:
            del attributes[name]

    def undo() -> None:
        active.clear()
        if attributes.get(name) is method:
            restore()

    attributes[name] = update_wrapper(method, original)
    # torch's schedulers unbind the `step` that they find.
    vars(method)["__func__"] = lambda _, *args, **kwargs: method(*args, **kwargs)
    vars(method)["_restore_if_undone"] = lambda: None if active else restore()
    return undo
