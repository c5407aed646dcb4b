"""The framework-independent part of copying state into reusable buffers in host memory."""

from __future__ import annotations

import copy
import os
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

IMMUTABLE_TYPES = frozenset({type(None), bool, int, float, str, bytes})

_MAX_MEMORY_FRACTION = 0.8
_MEMORY_INFO = Path("/proc/meminfo")
_CGROUP_MEMBERSHIP = Path("/proc/self/cgroup")
_CGROUP_ROOT = Path("/sys/fs/cgroup")


class BufferPool:
    """The buffers of an earlier copy. Each is handed out at most once.

    Args:
        buffers: The buffers, in any order and possibly repeated.
        get_layout: Returns a key that is equal for interchangeable buffers.
    """

    def __init__(self, buffers: Iterable[Any], get_layout: Callable[[Any], Hashable]) -> None:
        self._buffers: dict[Hashable, list[Any]] = defaultdict(list)
        for buffer in {id(each): each for each in buffers}.values():
            self._buffers[get_layout(buffer)].append(buffer)

    def take_buffer(self, layout: Hashable) -> Any:
        """Remove and return a buffer with `layout`, or return `None`."""
        buffers = self._buffers.get(layout)
        return buffers.pop() if buffers else None


def get_leaves(tree: Any) -> list[Any]:
    """Return the values in nested dicts, lists and tuples."""
    leaves: list[Any] = []
    _append_leaves([tree], leaves)
    return leaves


def copy_tree(tree: Any, copy_leaf: Callable[[Any], Any]) -> Any:
    """Return a copy of nested dicts, lists and tuples, in which `copy_leaf` has copied each mutable value."""
    if type(tree) in IMMUTABLE_TYPES:
        return tree
    if isinstance(tree, dict):
        result = copy.copy(tree)  # keeps the module versions that torch attaches to a state dict
        for key, value in tree.items():
            result[key] = copy_tree(value, copy_leaf)
        return result
    if type(tree) in (list, tuple):
        if IMMUTABLE_TYPES.issuperset(map(type, tree)):
            return tree[:]
        return type(tree)(copy_tree(value, copy_leaf) for value in tree)
    return copy_leaf(tree)


def fits_in_host_memory(byte_count: int) -> bool:
    """Return whether `byte_count` more bytes fit, within the limits of the machine and of the cgroup."""
    if byte_count <= 0:
        return True
    available = min([*_read_system_memory(), *_read_cgroup_memory()], default=None)
    return available is None or byte_count <= available * _MAX_MEMORY_FRACTION


def _append_leaves(values: Iterable[Any], leaves: list[Any]) -> None:
    for value in values:
        if isinstance(value, dict):
            _append_leaves(value.values(), leaves)
        elif type(value) in (list, tuple):
            _append_leaves(value, leaves)
        else:
            leaves.append(value)


def _read_system_memory() -> Iterator[int]:
    try:
        yield _read_counters(_MEMORY_INFO)["MemAvailable:"] * 1024
    except (OSError, KeyError):
        with suppress(AttributeError, ValueError, OSError):  # only the total is known outside Linux
            yield os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") // 2


def _read_cgroup_memory() -> Iterator[int]:
    """Yield the bytes left under each limit on this process. The page cache counts as free."""
    try:
        entries = [line.split(":", 2) for line in _CGROUP_MEMBERSHIP.read_text().splitlines()]
    except OSError:
        return
    for _, controllers, group in entries:
        if controllers not in ("", "memory"):
            continue
        is_version_2 = not controllers
        limit_name = "memory.max" if is_version_2 else "memory.limit_in_bytes"
        usage_name = "memory.current" if is_version_2 else "memory.usage_in_bytes"
        prefix = "" if is_version_2 else "total_"
        relative_path = Path(group.lstrip("/"))
        for parent in (relative_path, *relative_path.parents):
            directory = _CGROUP_ROOT / controllers / parent
            with suppress(OSError, ValueError):  # the limit is absent, or is "max"
                free = int((directory / limit_name).read_text()) - int((directory / usage_name).read_text())
                counters = _read_counters(directory / "memory.stat")
                yield free + sum(counters.get(f"{prefix}{kind}_file", 0) for kind in ("active", "inactive"))


def _read_counters(path: Path) -> dict[str, int]:
    return {name: int(value) for name, value, *_ in map(str.split, path.read_text().splitlines())}
