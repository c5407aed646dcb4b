"""How a torch model and its optimizer are distributed over the ranks."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from ...utils.introspection import get_class_names


def is_sharded(tensor: Any) -> bool:
    """Return whether this rank holds only a part of `tensor`."""
    return type(tensor).__name__ in ("DTensor", "ShardedTensor") or is_flat(tensor)


def is_distributed_tensor(value: Any) -> bool:
    """Return whether `value` is a `DTensor`, without importing that class."""
    return type(value).__name__ == "DTensor"


def is_flat(tensor: Any) -> bool:
    """Return whether `tensor` is, or is a view of, a flat parameter of `FullyShardedDataParallel`."""
    return type(tensor).__name__ == "FlatParameter" or "_fsdp_flattened" in vars(tensor)


def get_local_tensor(tensor: Any) -> Any:
    """Return this rank's shard of a `DTensor`, or any other tensor itself."""
    return tensor._local_tensor if is_distributed_tensor(tensor) else tensor


def wrap_local_tensor(local: Any, template: Any) -> Any:
    """Return `local` as a shard of a tensor like `template`. Unlike `from_local`, it keeps the device."""
    return type(template)(local, template._spec, requires_grad=False)


def gather_tensor(tensor: Any) -> Any:
    """On every rank: return the whole of a `DTensor`, or any other tensor itself."""
    if not is_distributed_tensor(tensor):
        return tensor
    local = get_local_tensor(tensor).detach().to(tensor.device_mesh.device_type)
    return wrap_local_tensor(local, tensor).full_tensor()


def shard_like(tensor: Any, template: Any) -> Any:
    """Return `tensor`, which every rank holds, sharded as `template` is. It makes no collective call."""
    if not is_distributed_tensor(template) or is_distributed_tensor(tensor):
        return tensor
    from torch.distributed.tensor import distribute_tensor

    return distribute_tensor(tensor, template.device_mesh, template.placements, src_data_rank=None)


def reshard_model(model: Any) -> None:
    """Free the gathered parameters that a root module keeps after a forward pass."""
    for module in model.modules():
        class_names = get_class_names(module)
        if "FSDPModule" in class_names:
            module.reshard()
        elif "FullyShardedDataParallel" in class_names and hasattr(module._flat_param, "_local_shard"):
            from torch.distributed.fsdp._runtime_utils import _reshard

            _reshard(module, module._handle, True)


def get_flat_shards(model: Any) -> list[Any]:
    """Return this rank's shard of each flat parameter."""
    wrappers = [each for each in model.modules() if "FullyShardedDataParallel" in get_class_names(each)]
    parameters = [each._flat_param for each in wrappers if each._flat_param is not None]
    return [getattr(each, "_local_shard", each.data) for each in parameters]


def get_named_parameters(model: Any) -> list[tuple[str, Any]]:
    """Return the parameters that an optimizer holds, which under `fully_shard` are the sharded ones."""
    for module in model.modules():
        if hasattr(module, "reshard") and "FSDPModule" in get_class_names(module):
            module.reshard()
    return list(model.named_parameters(remove_duplicate=False))


def get_shapes(model: Any, parameters: Sequence[Any]) -> list[Any]:
    """Return the name and global shape of each of the model's parameters, or else of `parameters`."""
    named = enumerate(parameters) if model is None else get_named_parameters(model)
    return [(name, None if is_flat(each) else tuple(each.shape)) for name, each in named]


def get_save_restriction(model: Any, parameters: Sequence[Any], rank_count: int) -> str | None:
    """Return why a checkpoint would omit some rank's state, with the fix, or `None`."""
    sharded = any(map(is_sharded, parameters))
    if model is None:
        return "the parameters are sharded, and are saved by name. Give the hook model=." if sharded else None
    model_parameter_ids = {id(each) for _, each in get_named_parameters(model)}
    is_outside_model = [id(each) not in model_parameter_ids for each in parameters]
    if sharded and any(is_outside_model):
        return (
            "the optimizer has sharded parameters, and some that model= lacks. Give the hook the outermost "
            "module, which contains them all."
        )
    if any(map(is_flat, parameters)) and "FullyShardedDataParallel" not in get_class_names(model):
        return "model= is a submodule of FullyShardedDataParallel. Give the hook the wrapper itself."
    if rank_count > 1 and all(is_outside_model):
        return (
            "the optimizer has none of the model's parameters, so each rank may hold a separate partition. "
            "Create the optimizer after sharding, or save with the engine's own call and hook.state_dict()."
        )
    return None
