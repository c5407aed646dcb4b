"""What can be known of an iterable through its wrappers."""

from __future__ import annotations

import gc
import itertools
from collections.abc import Callable
from types import GeneratorType
from typing import Any

from ...backends.interfaces.order_variables import iterate_reachable
from ...utils.introspection import get_package_names

_TRANSPARENT_TYPES = (enumerate, zip, itertools.islice, tuple)
_SEQUENCES: tuple[Any, ...] = ([], (), range(0))
_LEAF_TYPES = (list, range, itertools.count, *(type(iter(each)) for each in _SEQUENCES))


def get_batch_count(data: Any) -> int | None:
    """Return the number of batches, if `data` has a length."""
    try:
        return len(data)
    except (TypeError, ValueError, RuntimeError):  # paddle's loaders raise the last two
        return None


def find_batch_count(data: Any) -> int | None:
    """Return the length of `data`, or of the loader that it enumerates."""
    if type(data) is enumerate:
        data = next(each for each in gc.get_referents(data) if hasattr(type(each), "__next__"))
    if type(data) is GeneratorType and data.gi_frame and data.__qualname__ == "tqdm.__iter__":
        data = data.gi_frame.f_locals["self"]
    return get_batch_count(data)


def is_cached_by_cycle(iterator: Any) -> bool:
    """Return whether an `itertools.cycle` reads `iterator`. It searches all objects, so it is slow."""
    cycles = [each for each in gc.get_objects() if type(each) is itertools.cycle]
    return any(
        id(iterator) in map(id, gc.get_referents(value))
        for each in cycles
        for _, value in iterate_reachable(each)
    )


def is_transparent(data: Any, is_tracked: Callable[[Any], bool]) -> bool:
    """Return whether `data` yields the batches of tracked loaders without reading them, as `tqdm` does."""
    pending = [data]
    while pending:
        value = pending.pop()
        kind = type(value)
        if is_tracked(value) or kind in _LEAF_TYPES or not hasattr(kind, "__iter__"):
            continue
        if kind in _TRANSPARENT_TYPES:
            pending += gc.get_referents(value)
        elif "tqdm" in get_package_names(value):
            pending.append(value.iterable)
        elif kind is GeneratorType and value.gi_frame and value.__qualname__ == "tqdm.__iter__":
            pending.append(value.gi_frame.f_locals["self"])
        else:
            return False
    return True


def is_stateful_loader(value: Any) -> bool:
    """All of accelerate's loaders have the methods, and `use_stateful_dataloader` tells if they work."""
    is_loader = hasattr(type(value), "__iter__") and not hasattr(value, "parameters")
    return is_loader and hasattr(value, "load_state_dict") and getattr(value, "use_stateful_dataloader", True)
