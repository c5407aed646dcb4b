"""The `ModelBackend` for torch."""

from __future__ import annotations

import copy
import re
from collections import OrderedDict
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor, nn

from ....utils.introspection import get_class_names, get_package_names
from ....utils.serialization import load_object_state
from ....utils.trees import map_with_paths
from ....utils.validation import to_float
from ...interfaces.model import ModelBackend, StatisticsBackup, WeightKey
from ...interfaces.optimizer import OptimizerBackend
from ...module_search import find_modules
from ...staging import copy_tree
from .. import sharding
from . import staging, tensor_ops
from .statistics import TorchStatisticsBackup

_ENGINES = ("DeepSpeed", "Megatron")
_WRAPPED_ATTRIBUTES = {
    "DistributedDataParallel": "module",
    "DataParallel": "module",
    "_FabricModule": "_forward_module",
    "OptimizedModule": "_orig_mod",
}
_WRAPPER_PREFIX = re.compile(r"(?<![^.])(?:_orig_mod|_checkpoint_wrapped_module|_fsdp_wrapped_module)\.")


class TorchModelBackend(ModelBackend):
    """`model` is unwrapped from DDP, Fabric and `torch.compile`, and its keys omit compiled submodules."""

    def __init__(self, model: Any, optimizer_backend: OptimizerBackend) -> None:
        packages = get_package_names(*optimizer_backend.wrappers, model)
        self.engine = next((name for name in _ENGINES if name.lower() in packages), None)
        super().__init__(_unwrap_model(model), optimizer_backend)
        parameters = optimizer_backend.get_parameters()
        self.sharded = any(map(sharding.is_sharded, parameters))
        self.has_flat_shards = self._has_module and any(map(sharding.is_flat, parameters))
        self._stager = staging.TensorStager()
        # Listing them reshards the model, which one rank must not do alone: its next forward pass would hang.
        self._sharded_parameters = self._list_parameters() if self.sharded else None

    # Losses

    def hold_loss(self, loss: Any) -> Any:
        if not isinstance(loss, Tensor):
            return to_float(loss, "The loss")
        if type(loss) is Tensor and loss.is_cpu:
            try:
                return float(loss.item())
            except RuntimeError:
                pass
        if loss.numel() != 1:
            return to_float(loss, "The loss")
        loss = loss.detach()
        return (loss.full_tensor() if sharding.is_distributed_tensor(loss) else loss).reshape(()).clone()

    def read_losses(self, held: Sequence[Any]) -> list[float]:
        values = iter(tensor_ops.read_scalars([each for each in held if isinstance(each, Tensor)]))
        return [float(next(values)) if isinstance(each, Tensor) else each for each in held]

    # Weights

    def get_weights(self) -> Any:
        if self.model is None:
            return [each.detach() for each in self._optimizer_backend.get_parameters()]
        return _rename_keys(self.model.state_dict(), self.normalize_key)

    def load_weights(self, weights: Any) -> None:
        if isinstance(weights, list) != (self.model is None):
            raise ValueError(f"it was saved {'with' if self.model is None else 'without'} model=")
        if self.model is None:
            self.assign(self._optimizer_backend.get_parameters(), weights)
        else:
            self.load_object(self.model, weights)

    def normalize_key(self, key: WeightKey) -> WeightKey:
        return remove_wrapper_prefixes(key) if isinstance(key, str) else key

    def get_other_parameters(self) -> list[Any]:
        """Return what the optimizer trains outside the model, such as a loss's temperature."""
        if not self._has_module or self.sharded or self.engine:
            return []
        model_ids = set(map(id, self.model.parameters()))
        return [
            each.detach() for each in self._optimizer_backend.get_parameters() if id(each) not in model_ids
        ]

    def get_named_parameters(self) -> dict[WeightKey, Any]:
        if self.has_flat_shards:
            return dict(enumerate(sharding.get_flat_shards(self.model)))
        named = self._sharded_parameters or self._list_parameters()
        parameters = {self.normalize_key(name): each for name, each in named}
        model_ids = set(map(id, parameters.values()))
        indexed = enumerate(self._optimizer_backend.get_parameters())
        return parameters | {index: each for index, each in indexed if id(each) not in model_ids}

    def get_buffer_getters(self, persistent: bool = True) -> dict[str, Callable[[], Any]]:
        return {
            str(self.normalize_key(f"{path}.{name}".removeprefix("."))): partial(getattr, module, name)
            for path, module in self._get_modules().items()
            for name, buffer in module._buffers.items()
            if buffer is not None and (name not in module._non_persistent_buffers_set) == persistent
        }

    def is_on_device(self) -> bool:
        return not all(each.is_cpu for each in self._optimizer_backend.get_parameters())

    def is_frozen(self, parameter: Any) -> bool:
        return not (parameter.requires_grad or self.has_flat_shards)

    def set_gradient(self, parameter: Any, gradient: Any) -> None:
        parameter.grad = gradient.to(parameter, copy=True)

    def call_on_gradient(self, parameter: Any, action: Callable[[], object]) -> Callable[[], object]:
        if not self.is_floating(parameter) or parameter.is_inference():
            return lambda: None

        def hook(_: Any) -> None:
            action()

        requires_grad = parameter.requires_grad
        parameter.requires_grad = True  # torch requires it only while the hook is registered
        try:
            remove: Callable[[], object] = parameter.register_post_accumulate_grad_hook(hook).remove
        finally:
            parameter.requires_grad = requires_grad
        return remove

    def invalidate_weight_caches(self) -> None:
        torch.clear_autocast_cache()
        if self.sharded:
            for module in [self.model] if self._has_module else self._get_modules().values():
                sharding.reshard_model(module)

    def create_statistics_backup(self) -> StatisticsBackup | None:
        modules = [
            module
            for module in self._get_modules().values()
            if all(
                staging.is_plain_tensor(getattr(module, name, None))
                for name in ("running_mean", "running_var")
            )
            and module.running_mean.ndim == 1
        ]
        return TorchStatisticsBackup(modules) if modules else None

    # Other objects with a state dict

    def get_local_state(self, target: Any) -> Any:
        if isinstance(target, nn.Module):  # the state dict of FullyShardedDataParallel is a collective call
            return [*target.parameters(), *target.buffers()]
        return target.state_dict()

    def load_object(self, target: Any, state: Any) -> None:
        with torch.inference_mode(False), torch.no_grad():
            if isinstance(target, nn.Module):
                self._load_module(target, state)
            else:
                load_object_state(target, _copy_like(state, target.state_dict()))

    # Tensors

    def is_tensor(self, value: Any) -> bool:
        return isinstance(value, Tensor) and not nn.parameter.is_lazy(value)

    def is_floating(self, value: Any) -> bool:
        return self.is_tensor(value) and (value.is_floating_point() or value.is_complex())

    def stage(self, tree: Any, reuse: Any = None) -> Any:
        return self._stager.stage(tree, reuse)

    def wait_for_copies(self) -> None:
        self._stager.wait_for_copies()

    def count_bytes(self, tree: Any) -> int:
        return staging.count_bytes(tree)

    def gather_shards(self, tree: Any, keep: bool) -> Any:
        def gather(value: Any) -> Any:
            if not sharding.is_distributed_tensor(value):
                return value
            whole = sharding.gather_tensor(value)
            return whole.to("cpu", copy=True) if keep else None

        return copy_tree(tree, gather)

    def assign(self, targets: Sequence[Any], sources: Sequence[Any]) -> None:
        self.wait_for_copies()
        tensor_ops.assign(targets, sources)

    def are_finite(self, tensors: Sequence[Any], unbounded_tensors: Sequence[Any] = ()) -> bool:
        return tensor_ops.are_finite(tensors, unbounded_tensors)

    def compute_fingerprints(self, tensors: Sequence[Any], whole: bool = False) -> list[int]:
        return tensor_ops.compute_fingerprints(tensors, whole)

    def create_average(self, tensor: Any) -> Any:
        return tensor_ops.create_average(tensor)

    def update_averages(self, averages: Sequence[Any], tensors: Sequence[Any], weight: float) -> None:
        if self.sharded:
            averages = list(map(sharding.get_local_tensor, averages))
            tensors = list(map(sharding.get_local_tensor, tensors))
        tensor_ops.update_averages(averages, tensors, weight)

    # Inside

    @property
    def _has_module(self) -> bool:
        return isinstance(self.model, nn.Module)

    def _list_parameters(self) -> list[tuple[str, Any]]:
        return sharding.get_named_parameters(self.model) if self._has_module else []

    def _get_modules(self) -> dict[str, Any]:
        if self.model is None:
            return self._modules_around_parameters
        return dict(self.model.named_modules()) if self._has_module else {}

    @cached_property
    def _modules_around_parameters(self) -> dict[str, Any]:
        return find_modules(self._optimizer_backend.get_parameters(), nn.Module, "_modules")

    def _load_module(self, module: Any, state: Mapping[str, Any]) -> None:
        """Load `state`, whichever submodules were compiled when it was saved."""
        for submodule in module.modules():
            for name, buffer in submodule._buffers.items():
                if buffer is not None and buffer.is_inference():  # it cannot be overwritten
                    submodule._buffers[name] = buffer.clone()
        current = module.state_dict()
        current_keys = {self.normalize_key(key): key for key in current}
        renamed: Any = OrderedDict()
        for saved_key, value in state.items():
            key = current_keys.get(self.normalize_key(saved_key), saved_key)
            if value is None and self.is_tensor(
                current.get(key)
            ):  # it was staged before its lazy initialization
                renamed[key] = current[key]
                continue
            is_tensor = isinstance(value, Tensor)
            renamed[key] = sharding.shard_like(value, current.get(key)) if is_tensor else copy.deepcopy(value)
        renamed._metadata = {**getattr(current, "_metadata", {}), **getattr(state, "_metadata", {})}
        module.load_state_dict(renamed)


def remove_wrapper_prefixes(key: str) -> str:
    """Return a state dict's key without the components that `torch.compile` and similar wrappers add."""
    return _WRAPPER_PREFIX.sub("", key) if "_mod" in key else key


def _unwrap_model(model: Any) -> Any:
    while names := [
        _WRAPPED_ATTRIBUTES[name] for name in get_class_names(model) if name in _WRAPPED_ATTRIBUTES
    ]:
        model = getattr(model, names[0])
    return model


def _rename_keys(state: Any, rename: Callable[[Any], Any]) -> Any:
    if not isinstance(state, dict) or all(rename(key) == key for key in state):
        return state
    renamed = copy.copy(state)
    renamed.clear()
    renamed.update({rename(key): value for key, value in state.items()})
    return renamed


def _copy_like(state: Any, template: Any) -> Any:
    """Return a copy of `state` with each tensor on the device of the tensor at its path in `template`."""
    counterparts: dict[Any, Any] = {}
    map_with_paths(counterparts.__setitem__, template)

    def copy_leaf(path: tuple[Any, ...], value: Any) -> Any:
        if not isinstance(value, Tensor):
            return copy.deepcopy(value)
        counterpart = counterparts.get(path)
        if sharding.is_distributed_tensor(counterpart):
            result = torch.empty_like(counterpart)
            tensor_ops.assign([result], [value])
            return result
        return value.to(counterpart.device if isinstance(counterpart, Tensor) else value.device, copy=True)

    return map_with_paths(copy_leaf, state)
