"""Files of arrays and plain data, which are read without running code from them."""

from __future__ import annotations

import json
import pickle
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np

_STRUCTURE_NAME = "epochend.json"


def write_archive(path: Path, tree: Any) -> None:
    """Save nested data as an `.npz` file. Each array is named by its key path, such as "model/0".

    Raises:
        TypeError: `tree` contains a value that is neither an array nor plain data.
    """
    arrays: dict[str, Any] = {}
    structure = json.dumps(_encode(tree, "", arrays))
    arrays[_STRUCTURE_NAME] = np.frombuffer(structure.encode(), np.uint8)
    with path.open("wb") as file:
        np.savez(file, **arrays)


def read_archive(path: Path, key: str | None = None) -> Any:
    """Read what `write_archive` saved, or only its top-level entry `key`."""
    with np.load(path, allow_pickle=False) as arrays:
        structure = json.loads(arrays[_STRUCTURE_NAME].tobytes())
        return _decode(structure if key is None else dict(structure["dict"])[key], arrays)


def read_pickle(path: Path, is_allowed: Callable[[str, str], bool]) -> Any:
    """Read a pickle that refers only to globals for which `is_allowed(module, name)` is true."""

    class RestrictedUnpickler(pickle.Unpickler):
        def find_class(self, module: str, name: str) -> Any:
            if not is_allowed(module, name):
                raise pickle.UnpicklingError(f"loading it would run {module}.{name}")
            return super().find_class(module, name)

    with path.open("rb") as file:
        return RestrictedUnpickler(file).load()


def _encode(value: Any, key_path: str, arrays: dict[str, Any]) -> Any:
    """Return `value` as JSON data, and move its arrays into `arrays`."""
    if isinstance(value, np.ndarray) and not value.dtype.hasobject:
        name = key_path if key_path not in arrays else f"{key_path}#{len(arrays)}"
        arrays[name] = value
        return {"array": name}
    if isinstance(value, Mapping):
        prefix = f"{key_path}/" if key_path else ""
        items = [
            [_encode(key, key_path, arrays), _encode(item, f"{prefix}{key}", arrays)]
            for key, item in value.items()
        ]
        return {"dict": items}
    if isinstance(value, list | tuple):
        items = [_encode(item, f"{key_path}/{index}", arrays) for index, item in enumerate(value)]
        return items if isinstance(value, list) else {"tuple": items}
    if isinstance(value, np.generic):
        return value.item()
    if value is None or isinstance(value, str | int | float):
        return value
    raise TypeError(
        f"A checkpoint holds arrays and plain data only, but {key_path} is a {type(value).__name__}. "
        "Convert it in its owner's state_dict()."
    )


def _decode(value: Any, arrays: Mapping[str, Any]) -> Any:
    if isinstance(value, list):
        return [_decode(item, arrays) for item in value]
    if not isinstance(value, dict):
        return value
    if "array" in value:
        return arrays[value["array"]]
    if "tuple" in value:
        return tuple(_decode(value["tuple"], arrays))
    return {_decode(key, arrays): _decode(item, arrays) for key, item in value["dict"]}
