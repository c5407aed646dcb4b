"""Returns what callbacks have recorded from the processes that `ddp_spawn` and `ddp_notebook` start."""

from __future__ import annotations

import io
import os
import pickle
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any
from weakref import WeakValueDictionary

from ....core import Callback, Context
from ....core.session import Session
from ....core.utils.introspection import get_package_names
from ....core.utils.patching import patch_method

_FRAMEWORKS = {"torch", "lightning", "pytorch_lightning"}
_channels: WeakValueDictionary[str, ResultChannel] = WeakValueDictionary()


class ResultChannel:
    """Links a worker's copies of `callbacks` to the originals in the parent process."""

    def __init__(self, callbacks: Sequence[Callback], name: str | None = None) -> None:
        self.callbacks = callbacks
        self._name = name or os.urandom(8).hex()
        _channels[self._name] = self

    def __reduce__(self) -> tuple[Any, ...]:
        _channels[self._name] = self  # of several copies, the one that is sent to a worker gets the results
        return ResultChannel, (self.callbacks, self._name)

    def connect(self, trainer: Any) -> None:
        """In a worker: make Lightning return the callbacks' results with its own."""

        def add_results(original: Callable[..., dict[str, Any]], *args: Any) -> dict[str, Any]:
            return {**original(*args), self._name: _ResultPayload(self._name, self.callbacks)}

        if hasattr(launcher := trainer.strategy.launcher, "get_extra_results"):
            patch_method(launcher, "get_extra_results", add_results)


class _ResultPayload:
    """Unpickling it updates the parent's callbacks, since no hook runs in the parent.

    The results go through a file. The parent reads Lightning's pipe only after the worker has exited, so a
    long history would fill the pipe and block the worker.
    """

    def __init__(self, name: str, callbacks: Sequence[Callback]) -> None:
        results = [
            {key: value for key, value in vars(each).items() if _is_transferable(value)} for each in callbacks
        ]
        with tempfile.NamedTemporaryFile(prefix="epochend-", delete=False) as file:
            pickle.dump(results, file)
        self._arguments = (name, file.name)

    def __reduce__(self) -> tuple[Any, ...]:
        return _load_results, self._arguments


def _load_results(name: str, path: str) -> None:
    contents = Path(path).read_bytes()
    Path(path).unlink()
    for callback, results in zip(_channels[name].callbacks, pickle.loads(contents), strict=True):
        vars(callback).update(results)


class _RestrictedPickler(pickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, Context | Session) or get_package_names(value) & _FRAMEWORKS:
            raise pickle.PicklingError
        return NotImplemented


def _is_transferable(value: Any) -> bool:
    """Return whether `value` can be pickled, and refers to none of the worker's run, model or tensors."""
    try:
        _RestrictedPickler(io.BytesIO()).dump(value)
    except Exception:
        return False
    return True
