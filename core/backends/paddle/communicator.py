"""Collective operations over paddle.distributed."""

from __future__ import annotations

import threading
from array import array
from contextlib import suppress
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
import paddle
import paddle.distributed as dist

from ...distributed.communicator import FAILURE_TIMEOUT, Communicator

_process_groups: WeakKeyDictionary[Any, Any] = WeakKeyDictionary()
"""Our process group, keyed by the global group that existed when it was created."""


class PaddleCommunicator(Communicator):
    """Uses a group of its own on paddle's backend, so it never interleaves with gradient reductions."""

    def read_world(self) -> tuple[int, int]:
        is_initialized = dist.is_available() and dist.is_initialized()
        return (dist.get_rank(), dist.get_world_size()) if is_initialized else (0, 1)

    def _all_reduce(self, numbers: array[Any]) -> None:
        world = dist.get_group()
        if world not in _process_groups:
            _process_groups[world] = dist.new_group()
        shared = np.frombuffer(numbers, np.float64 if numbers.typecode == "d" else np.int64)
        total = paddle.to_tensor(shared)
        dist.all_reduce(total, group=_process_groups[world])
        shared[:] = total.numpy()

    def _broadcast_failure(self, numbers: array[Any]) -> None:
        """paddle's calls have no timeout, and on a device one that is pending could block the exit."""

        def send_failure() -> None:
            with suppress(Exception):
                self._all_reduce(numbers)

        if dist.get_backend().lower() == "gloo":
            thread = threading.Thread(target=send_failure, daemon=True)
            thread.start()
            thread.join(FAILURE_TIMEOUT)
