"""Operations on lists of tensors, which may be sharded and may differ in device and dtype."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Sequence
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor

from ...interfaces.model import require_equal_shapes
from .. import sharding
from .staging import is_plain_tensor

_get_dtype = attrgetter("dtype")
_get_group_key = attrgetter("device", "dtype")


def group_indices(tensors: Sequence[Any]) -> list[list[int]]:
    """Return the indices of `tensors`, grouped by device and dtype."""
    groups = defaultdict(list)
    for index, tensor in enumerate(tensors):
        groups[_get_group_key(tensor)].append(index)
    return list(groups.values())


def read_scalars(scalars: Sequence[Any]) -> list[Any]:
    """Return the values of tensors with no dimension. Only the first read from a device waits for it."""
    values: list[Any] = [None] * len(scalars)
    groups = group_indices(scalars)
    stacks = [torch.stack([scalars[index] for index in indices]) for indices in groups]
    for indices, stack in zip(groups, stacks, strict=True):
        for index, value in zip(indices, stack.tolist(), strict=True):
            values[index] = value
    return values


def assign(targets: Sequence[Any], sources: Sequence[Any]) -> None:
    """Copy each source into its target, also if that was created in inference mode."""
    for target, source in zip(targets, sources, strict=False):
        require_equal_shapes(target, source)
        local_source = sharding.get_local_tensor(sharding.shard_like(source, target))
        local_target = sharding.get_local_tensor(target)
        if _is_broadcast(local_target):  # it cannot be written, so it is a constant
            continue
        with torch.inference_mode(local_target.is_inference()), torch.no_grad():
            local_target.copy_(local_source)


def are_finite(tensors: Sequence[Any], unbounded_tensors: Sequence[Any]) -> bool:
    """Return whether `tensors` are finite, and `unbounded_tensors` have no NaN."""
    bounded = _get_dense_values(tensors)
    values = bounded + _get_dense_values(unbounded_tensors)
    # A sum shows any element that is not finite, in a thirtieth of the time of an elementwise test.
    sums: list[Any] = [None] * len(values)
    for indices in group_indices(values):
        group = [values[index] for index in indices]
        dtype = torch.promote_types(group[0].dtype, torch.float32)
        if group[0].is_cuda:
            results = torch._foreach_norm(group, 1, dtype=dtype)
        else:
            results = [each.sum(dtype=dtype) for each in group]
        for index, result in zip(indices, results, strict=True):
            sums[index] = result
    suspects = (index for index, total in enumerate(read_scalars(sums)) if not math.isfinite(total))
    return all(
        values[index].isfinite().all() if index < len(bounded) else not values[index].isnan().any()
        for index in suspects
    )


def compute_fingerprints(tensors: Sequence[Any], whole: bool) -> list[int]:
    """Return a hash of each tensor's bits. Integer sums are exact, so it is the same on any device."""
    sums = []
    for tensor in tensors:
        local = sharding.gather_tensor(tensor) if whole else sharding.get_local_tensor(tensor)
        if local.is_meta:
            local = torch.empty(0, device="cpu")
        dense = _to_dense(local).resolve_conj().contiguous()
        data = dense.as_strided([dense.numel()], [1]).view(torch.uint8)
        if data.storage_offset() % 8:
            data = data.clone()
        word_byte_count = len(data) // 8 * 8
        words = data[:word_byte_count].view(torch.int64)
        tail = data[word_byte_count:].long() << torch.arange(len(data) % 8, device=data.device) * 8
        sums += [words.sum(), words[::7].sum(), tail.sum()]  # the second depends on the order
    values = read_scalars(sums)
    return [
        (total + 3 * strided + 5 * tail) % 2**63
        for total, strided, tail in zip(values[::3], values[1::3], values[2::3], strict=True)
    ]


def create_average(tensor: Any) -> Any:
    """Return a copy of `tensor` in float32 or wider."""
    with torch.inference_mode(False):
        return tensor.detach().to(torch.promote_types(tensor.dtype, torch.float32), copy=True)


def update_averages(averages: Sequence[Any], tensors: Sequence[Any], weight: float) -> None:
    """Move each average by the fraction `weight` of the distance to its tensor, with no temporary copy."""
    with torch.no_grad():
        if list(map(_get_dtype, averages)) == list(map(_get_dtype, tensors)):
            if averages:
                torch._foreach_lerp_(averages, tensors, weight)
            return
        for indices in group_indices(tensors):
            group_averages = [averages[index] for index in indices]
            group = [tensors[index] for index in indices]
            if group[0].dtype == group_averages[0].dtype:
                torch._foreach_lerp_(group_averages, group, weight)
            else:  # lerp accepts only one dtype
                torch._foreach_mul_(group_averages, 1 - weight)
                torch._foreach_add_(group_averages, group, alpha=weight)


def _is_broadcast(tensor: Any) -> bool:
    return is_plain_tensor(tensor) and any(
        stride == 0 and size > 1 for stride, size in zip(tensor.stride(), tensor.shape, strict=True)
    )


def _get_dense_values(tensors: Sequence[Any]) -> list[Any]:
    """Return each tensor's local real values. Quantized tensors, which no optimizer trains, are skipped."""
    values = []
    for tensor in tensors:
        local = sharding.get_local_tensor(tensor).detach()
        if local.is_sparse:
            local = local._values()
        if local.is_complex():
            local = torch.view_as_real(local.resolve_conj())
        if is_plain_tensor(local) and local.itemsize > 1 and local.numel():
            values.append(local)
    return values


def _to_dense(tensor: Any) -> Any:
    tensor = tensor.detach()
    if tensor.layout is not torch.strided:
        return tensor.to_dense()
    if tensor.is_quantized or type(tensor) is not Tensor:
        return tensor.dequantize()
    return tensor
