"""Reads the structure of a pickle without importing or calling anything that it names."""

from __future__ import annotations

import pickle
from typing import IO, Any


class InertObject(dict[Any, Any]):
    """Replaces every class and function that a pickle names. It keeps items, and an object's `state`."""

    __hash__ = object.__hash__  # type: ignore[assignment]
    state: Any = None

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__()

    def __call__(self, *args: Any) -> InertObject:
        return InertObject()

    def __setstate__(self, state: Any) -> None:
        self.state = state

    append = __call__
    extend = __call__
    add = __call__


class _InertUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        return InertObject

    def persistent_load(self, pid: Any) -> None:
        return None


def load_inert(stream: IO[bytes]) -> Any:
    """The pickled value, with an `InertObject` for each instance of a class and `None` for each tensor."""
    return _InertUnpickler(stream).load()
