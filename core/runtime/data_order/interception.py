"""Replaces `__iter__` of loader classes while a run tracks them, to see passes behind any wrapper."""

from __future__ import annotations

import threading
import weakref
from collections.abc import Callable, Iterable, Iterator
from functools import partial, wraps
from typing import Any, Protocol


class PassHandler(Protocol):
    """Receives the calls of `iter(loader)`."""

    def start_pass(self, loader: Any, create_iterator: Callable[[], Iterator[Any]]) -> Iterator[Any] | None:
        """Return the iterator, or `None` to ask the next handler. `create_iterator` is the original."""


_handlers: list[tuple[weakref.ref[PassHandler], int]] = []
"""Each handler with its thread's id. The last is asked first."""
_replaced_methods: dict[type, Any] = {}
"""Each patched class's own `__iter__`; `None` if it inherits one."""


def add_handler(handler: PassHandler, loader_types: Iterable[type]) -> None:
    """Send this thread's passes over instances of `loader_types` to `handler`, ahead of earlier handlers."""
    _discard_handler(handler)
    _handlers.append((weakref.ref(handler), threading.get_ident()))
    for kind in loader_types:
        if kind not in _replaced_methods:
            _patch_type(kind)


def remove_handler(handler: PassHandler) -> None:
    """Stop sending passes to `handler`. With the last handler the classes get their methods back."""
    _discard_handler(handler)
    while _replaced_methods and not _handlers:
        kind, method = _replaced_methods.popitem()
        if _is_patch(vars(kind).get("__iter__")):
            if method is None:
                delattr(kind, "__iter__")
            else:
                setattr(kind, "__iter__", method)  # noqa: B010


def is_intercepted(value: Any) -> bool:
    """Return whether `iter(value)` goes to a handler."""
    return _is_patch(getattr(type(value), "__iter__", None))


def _is_patch(method: Any) -> bool:
    return getattr(method, "is_epochend_patch", False)


def _discard_handler(handler: PassHandler) -> None:
    _handlers[:] = [entry for entry in _handlers if entry[0]() is not None and entry[0]() is not handler]


def _patch_type(kind: Any) -> None:
    original = kind.__iter__

    @wraps(original)
    def create_iterator(loader: Any) -> Any:
        for reference, thread in reversed(_handlers):
            if thread == threading.get_ident() and (handler := reference()) is not None:
                iterator = handler.start_pass(loader, partial(original, loader))
                if iterator is not None:
                    return iterator
        return original(loader)

    vars(create_iterator)["is_epochend_patch"] = True
    _replaced_methods[kind] = vars(kind).get("__iter__")
    kind.__iter__ = create_iterator
