"""The norm and the scaling of torch gradients, which may be sparse or sharded."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils._foreach_utils import _group_tensors_by_device_and_dtype

_HALF_DTYPES = (torch.float16, torch.bfloat16)


def get_gradients(parameters: Sequence[Any]) -> list[Any]:
    """Return the gradients that exist, detached from any graph of higher derivatives."""
    return [
        gradient.detach() if gradient.requires_grad else gradient
        for parameter in parameters
        if (gradient := parameter.grad) is not None
    ]


def compute_norm(gradients: Sequence[Any], device: Any) -> Any:
    """Return the L2 norm of plain tensors, in float32 or wider. Partial norms are combined on `device`."""
    dense = [each.coalesce().values() if each.is_sparse else each for each in gradients]
    norms = []
    for dtype, tensors in _group_tensors(dense):
        parts = torch._foreach_norm(tensors, 2, dtype=torch.float32 if dtype in _HALF_DTYPES else None)
        norms.append(parts[0] if len(parts) == 1 else torch.linalg.vector_norm(torch.stack(parts)))
    if not norms:
        return torch.zeros((), device=device)
    if len(norms) == 1:
        return norms[0]
    return torch.linalg.vector_norm(torch.stack([norm.to(device) for norm in norms]))


def compute_dtensor_norm(gradients: Sequence[Any], device: Any) -> Any:
    """On every rank: return the L2 norm of DTensors and plain tensors. Replicas count once."""
    from torch.distributed.tensor import DTensor, Partial, Replicate

    plain = []
    shards: dict[tuple[Any, tuple[bool, ...]], list[Any]] = {}
    for gradient in gradients:
        if not isinstance(gradient, DTensor):
            plain.append(gradient)
        elif any(placement.is_partial() for placement in gradient.placements):
            plain.append(gradient.full_tensor())
        else:
            replicated = tuple(placement.is_replicate() for placement in gradient.placements)
            shards.setdefault((gradient.device_mesh, replicated), []).append(gradient.to_local())
    total = compute_norm(plain, device).square()
    for (mesh, replicated), tensors in shards.items():
        placements = [Replicate() if flag else Partial() for flag in replicated]
        square = compute_norm(tensors, mesh.device_type).square()
        total = total + DTensor.from_local(square, mesh, placements, run_check=False).full_tensor().to(device)
    return total.sqrt()


def compute_flat_norm(parameters: Sequence[Any], is_sharded: Sequence[bool], fsdp_module: Any) -> Any:
    """On every rank: return the L2 norm of the gradients under `FullyShardedDataParallel`."""
    device = fsdp_module.compute_device
    rows = list(zip(parameters, is_sharded, strict=True))
    # A rank whose shards are all empty must reduce the same dtype as the others.
    square = compute_norm(get_gradients([each for each, flag in rows if flag]), device).double().square()
    if fsdp_module.sharding_strategy.name != "NO_SHARD":
        torch.distributed.all_reduce(square, group=fsdp_module.process_group)
    replicated = compute_norm(get_gradients([each for each, flag in rows if not flag]), device)
    return (square + replicated.square()).sqrt()


def multiply_gradients(gradients: Sequence[Any], factor: Any) -> None:
    """Multiply plain tensors in place by a float or a scalar tensor."""
    for dtype, tensors in _group_tensors(gradients):
        if isinstance(factor, Tensor):
            torch._foreach_mul_(tensors, factor.to(tensors[0].device))
        elif tensors[0].is_cpu:  # the CPU kernel would convert a float again for each tensor
            factor_dtype = torch.promote_types(dtype, torch.float32)
            torch._foreach_mul_(tensors, torch.scalar_tensor(factor, dtype=factor_dtype, device="cpu"))
        else:
            torch._foreach_mul_(tensors, factor)


def to_local_tensors(tensors: Sequence[Any]) -> list[Any]:
    """Return this rank's part of each DTensor, and other tensors unchanged."""
    return [each.to_local() if hasattr(each, "to_local") else each for each in tensors]


def _group_tensors(tensors: Sequence[Any]) -> Iterator[tuple[Any, list[Any]]]:
    """Yield the tensors of each device and dtype, with that dtype. A foreach kernel takes one such list."""
    if tensors:
        for (_, dtype), ([group], _) in _group_tensors_by_device_and_dtype([tensors]).items():
            yield dtype, group
