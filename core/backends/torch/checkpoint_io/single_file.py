"""Files that `torch.load` reads with `weights_only=True`."""

from __future__ import annotations

import pickle
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch

from ...staging import copy_tree


def write_file(path: Path, contents: Mapping[str, Any]) -> None:
    """Save `contents`.

    Raises:
        TypeError: The file would not load, because it refers to a class or a function.
    """
    with path.open("wb") as file:
        torch.save(copy_tree(dict(contents), _convert_numpy_scalar), file)
    if unsafe := torch.serialization.get_unsafe_globals_in_checkpoint(path):
        raise TypeError(
            f"The checkpoint would not load, since it holds {', '.join(sorted(unsafe))}. Make the "
            "state_dict() of the model and of each state= object return tensors and plain data only."
        )


def read_file(path: Path) -> dict[str, Any]:
    """Load a file into host memory, without running code from it."""
    try:
        return dict(torch.load(path, map_location="cpu", weights_only=True))
    except pickle.UnpicklingError as error:  # torch's message recommends an unsafe load
        raise pickle.UnpicklingError("it contains more than tensors and plain data") from error


def _convert_numpy_scalar(value: Any) -> Any:
    """A NumPy scalar can be saved, but not loaded."""
    return value.item() if type(value).__module__ == "numpy" and not value.shape else value
