"""Copies torch tensors into reused buffers in host memory, which are pinned for a CUDA device."""

from __future__ import annotations

import copy
import mmap
import os
import sys
from collections.abc import Hashable
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor

from ...staging import BufferPool, copy_tree, get_leaves
from .. import sharding

_MIN_REGISTERED_BYTES = 1 << 20
_CUDA_HOST_REGISTER_PORTABLE = 1


class TensorStager:
    """Copies run on the current stream of each tensor's device.

    So they follow the update before them and precede every later write, whoever makes it. A side stream
    could overlap the next forward pass, but would race with batch-norm statistics and with users' writes.
    """

    def __init__(self) -> None:
        self._events: dict[Any, Any] = {}
        """By CUDA device, the event after the latest copies."""

    def stage(self, tree: Any, reuse: Any) -> Any:
        """Start a copy of `tree` in the buffers of `reuse`. Tensors that are tied stay tied."""
        old_buffers = filter(is_plain_tensor, map(sharding.get_local_tensor, get_leaves(reuse)))
        has_pinned_buffers = torch.cuda.is_initialized()
        pool = BufferPool(
            old_buffers, lambda each: _get_layout(each, has_pinned_buffers and each.is_pinned())
        )
        copies: dict[Hashable, tuple[Any, Any]] = {}

        def copy_leaf(value: Any) -> Any:
            if not isinstance(value, Tensor):
                return copy.deepcopy(value)
            if torch.nn.parameter.is_lazy(value):
                return None
            source = sharding.get_local_tensor(value).detach()
            if not is_plain_tensor(source):
                return value.detach().to("cpu", copy=True)
            identity = _get_identity(source)
            if identity not in copies:
                buffer = pool.take_buffer(_get_layout(source, source.is_cuda))
                copies[identity] = (_allocate_buffer(source) if buffer is None else buffer, source)
            buffer = copies[identity][0]
            is_shard = sharding.is_distributed_tensor(value)
            return sharding.wrap_local_tensor(buffer, value) if is_shard else buffer

        # A buffer that is created in inference mode could not be overwritten outside it.
        with torch.inference_mode(False), torch.no_grad():
            staged = copy_tree(tree, copy_leaf)
            devices = {source.device for _, source in copies.values() if source.is_cuda}
            for device in devices & self._events.keys():  # the previous copies may be on another stream
                torch.cuda.current_stream(device).wait_event(self._events[device])
            for buffer, source in copies.values():
                buffer.copy_(source, non_blocking=source.is_cuda)
        for device in devices:
            self._events[device] = torch.cuda.current_stream(device).record_event()
        return staged

    def wait_for_copies(self) -> None:
        """Block until all copies are complete."""
        while self._events:
            self._events.popitem()[1].synchronize()


def count_bytes(tree: Any) -> int:
    """Return the size of this rank's tensors in `tree`, counting tied ones once."""
    tensors = filter(is_plain_tensor, map(sharding.get_local_tensor, get_leaves(tree)))
    return sum({_get_identity(each): each.nbytes for each in tensors}.values())


def is_plain_tensor(value: Any) -> bool:
    """Return whether `value` is a dense tensor with ordinary storage."""
    return (
        type(value) in (Tensor, torch.nn.Parameter)
        and value.layout is torch.strided
        and not (value.is_quantized or value.is_nested or value.is_meta)
    )


def _get_identity(tensor: Any) -> Hashable:
    return tensor.data_ptr(), tensor.device, tensor.shape, tensor.stride(), tensor.dtype


def _get_layout(tensor: Any, is_pinned: bool) -> Hashable:
    return tensor.shape, tensor.stride(), tensor.dtype, is_pinned


def _allocate_buffer(source: Any) -> Any:
    if not source.is_cuda:
        return torch.empty_like(source, device="cpu")
    if source.nbytes < _MIN_REGISTERED_BYTES or sys.platform != "linux":
        return torch.empty_like(source, device="cpu", pin_memory=True)
    memory = _PinnedMemory(-1, source.nbytes, flags=mmap.MAP_PRIVATE)
    buffer = torch.frombuffer(memory, dtype=source.dtype)
    memory.register(buffer.data_ptr(), source.device)
    return buffer.as_strided(source.shape, torch.empty_like(source, device="meta").stride())


class _PinnedMemory(mmap.mmap):
    """Page-locked memory of an exact size, which returns to the system when it is freed.

    torch's pinned allocator rounds each size up to a power of two, and keeps the freed blocks.
    """

    _registration: tuple[int, Any, int] | None = None

    def register(self, address: int, device: Any) -> None:
        """Lock the pages. If the driver refuses, they stay pageable, and a copy into them blocks."""
        with suppress(OSError):
            self.madvise(mmap.MADV_DONTFORK)  # the fork of a loader's worker would copy locked pages
            self.madvise(mmap.MADV_HUGEPAGE)
        with torch.cuda.device(device):
            error = int(
                torch.cuda.cudart().cudaHostRegister(address, len(self), _CUDA_HOST_REGISTER_PORTABLE)
            )
            if not error:
                self._registration = (address, device, os.getpid())
                return
            with suppress(RuntimeError):  # the next kernel launch reports the error and clears it
                torch.ones(1, device=device)

    def __del__(self) -> None:
        if self._registration is None or sys.is_finalizing():
            return
        address, device, process_id = self._registration
        if process_id == os.getpid():
            with torch.cuda.device(device):
                torch.cuda.synchronize()  # a copy into these pages may be pending
                torch.cuda.cudart().cudaHostUnregister(address)
