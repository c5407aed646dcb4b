"""Nested dicts, lists and tuples of tensors and plain data."""

from __future__ import annotations

import copy
from collections.abc import Callable
from typing import Any


def map_leaves(function: Callable[[Any], Any], tree: Any) -> Any:
    """Return a tree of the same shape, with `function` applied to each leaf."""
    return map_with_paths(lambda _, leaf: function(leaf), tree)


def map_with_paths(
    function: Callable[[tuple[Any, ...], Any], Any], tree: Any, key_path: tuple[Any, ...] = ()
) -> Any:
    """Like `map_leaves`, but `function` first receives the keys and indices that lead to the leaf."""
    if isinstance(tree, dict):
        mapped = copy.copy(tree)  # keeps the versions that torch attaches to a state dict
        for key, value in tree.items():
            mapped[key] = map_with_paths(function, value, (*key_path, key))
        return mapped
    if type(tree) in (list, tuple):
        return type(tree)(
            map_with_paths(function, value, (*key_path, index)) for index, value in enumerate(tree)
        )
    return function(key_path, tree)
