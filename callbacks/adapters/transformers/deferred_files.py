"""Runs the trainer's own saving code, but keeps its large files as tensors, to be written later."""

from __future__ import annotations

import io
import os
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from transformers.trainer import OPTIMIZER_NAME

from ....core.utils.patching import PatchSet

type Files = dict[str, Any]
"""The contents of files by relative path: bytes, or else what the suffix's format serializes."""

_SAFETENSORS_WRITERS = (
    ("safetensors.torch", "save_file"),
    ("transformers.modeling_utils", "safe_save_file"),
    ("peft.peft_model", "safe_save_file"),
)


@contextmanager
def intercept_tensor_files(directory: Path) -> Iterator[Files]:
    """Collect what the block would write under `directory` with safetensors or `torch.save`.

    Files that are written in any other way appear in `directory` as usual.
    """
    files: Files = {}

    def get_relative_path(path: object) -> str | None:
        is_inside = isinstance(path, str | os.PathLike) and Path(path).is_relative_to(directory)
        return Path(str(path)).relative_to(directory).as_posix() if is_inside else None

    def save_weights(
        original: Callable[..., None], tensors: Any, filename: Any, metadata: Any = None
    ) -> None:
        name = get_relative_path(filename)
        if name is None or not name.endswith(".safetensors"):
            original(tensors, filename, metadata=metadata)
        else:
            files[name] = {"tensors": dict(tensors), "metadata": metadata}

    def save_object(original: Callable[..., None], obj: Any, f: Any, *args: Any, **kwargs: Any) -> None:
        name = get_relative_path(f)
        if name is None:
            original(obj, f, *args, **kwargs)
        elif name == OPTIMIZER_NAME:
            files[name] = obj
        else:
            buffer = io.BytesIO()
            original(obj, buffer, *args, **kwargs)
            files[name] = buffer.getvalue()

    patches = PatchSet()
    patches.patch(torch, "save", save_object)
    for module_name, function_name in _SAFETENSORS_WRITERS:
        if hasattr(sys.modules.get(module_name), function_name):
            patches.patch(sys.modules[module_name], function_name, save_weights)
    try:
        yield files
    finally:
        patches.undo()


def read_files(directory: Path) -> Files:
    """Return the bytes of every file under `directory`."""
    paths = (path for path in directory.rglob("*") if path.is_file())
    return {path.relative_to(directory).as_posix(): path.read_bytes() for path in paths}


def write_files(directory: Path, files: Mapping[str, Any]) -> None:
    """Write `files` under `directory`, which other ranks may be writing to as well."""
    for name, contents in files.items():
        path = directory / name
        path.parent.mkdir(parents=True, exist_ok=True)
        if isinstance(contents, bytes):
            path.write_bytes(contents)
        elif path.suffix == ".safetensors":
            safetensors.torch.save_file(contents["tensors"], path, metadata=contents["metadata"])
        else:
            with path.open("wb") as file:
                torch.save(contents, file)
