"""Collective operations over torch.distributed."""

from __future__ import annotations

from array import array
from contextlib import suppress
from datetime import timedelta
from typing import Any
from weakref import WeakKeyDictionary

import torch
import torch.distributed as dist

from ...distributed.communicator import FAILURE_TIMEOUT, Communicator

_process_groups: WeakKeyDictionary[Any, Any] = WeakKeyDictionary()
"""Our process group, keyed by the default group that existed when it was created."""


class TorchCommunicator(Communicator):
    """Uses a gloo group of its own, so it never waits for a device or mixes with gradient reductions."""

    def read_world(self) -> tuple[int, int]:
        is_initialized = dist.is_available() and dist.is_initialized()
        return (dist.get_rank(), dist.get_world_size()) if is_initialized else (0, 1)

    def _all_reduce(self, numbers: array[Any], *timeout: timedelta) -> None:
        world = dist.group.WORLD
        if world is None:
            raise RuntimeError("the process group has been destroyed")
        if world not in _process_groups:
            _process_groups[world] = _create_process_group(world)
        total = torch.frombuffer(numbers, dtype=torch.float64 if numbers.typecode == "d" else torch.int64)
        try:
            self._reduce_over_tree(total, _process_groups[world], timeout)
        except BaseException:
            dist.destroy_process_group(_process_groups.pop(world))  # its closed connections notify the others
            raise

    def _broadcast_failure(self, numbers: array[Any]) -> None:
        if dist.group.WORLD in _process_groups:
            self._all_reduce(numbers, timedelta(seconds=FAILURE_TIMEOUT))

    def _reduce_over_tree(self, total: Any, group: Any, timeout: tuple[timedelta, ...]) -> None:
        """Reduce up a binomial tree, then broadcast. gloo's ring takes twice as many hops as ranks."""
        rank = self.rank
        received = torch.empty_like(total)
        subtree_size = rank & -rank or self.size
        spans = (1 << level for level in range((subtree_size - 1).bit_length()))
        children = [rank + span for span in spans if rank + span < self.size]
        for child in children:
            dist.irecv(received, child, group).wait(*timeout)
            total += received
        if rank:
            request = dist.irecv(received, rank - subtree_size, group)
            dist.isend(total, rank - subtree_size, group).wait(*timeout)
            request.wait(*timeout)
            total.copy_(received)
        for child in reversed(children):
            dist.isend(total, child, group).wait(*timeout)


def _create_process_group(world: Any) -> Any:
    """Create a gloo group with the default group's timeout."""
    timeout = None
    with suppress(AttributeError, IndexError, RuntimeError):  # torch has no public way to read it
        timeout = world._get_backend(world._device_types[0]).options._timeout
    if dist.get_backend() == "gloo":
        dist.barrier()  # unlike new_group, this detects a dead rank
    return dist.new_group(timeout=timeout, backend="gloo")
