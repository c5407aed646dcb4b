"""The weights and losses of a paddle model."""

from __future__ import annotations

import copy
from collections.abc import Callable, Sequence
from functools import cached_property, partial
from typing import Any

import numpy as np
import paddle

from ...utils.serialization import load_object_state
from ...utils.trees import map_with_paths
from ...utils.validation import to_float
from ..interfaces.model import StatisticsBackup, WeightKey, require_equal_shapes
from ..module_search import find_modules
from ..numpy import NumpyModelBackend

_NARROW_DTYPES = (paddle.float16, paddle.bfloat16)
_STATISTICS_NAMES = ("_mean", "_variance")


class PaddleModelBackend(NumpyModelBackend):
    """Tensors are copied to the host as NumPy arrays."""

    # Losses

    def hold_loss(self, loss: Any) -> Any:
        if isinstance(loss, paddle.Tensor) and not loss.place.is_cpu_place() and loss.size == 1:
            return loss.detach().reshape([]).astype("float64").clone()
        return to_float(loss, "The loss")

    def read_losses(self, held: Sequence[Any]) -> list[float]:
        tensors = [each.astype("float64") for each in held if isinstance(each, paddle.Tensor)]
        values = iter(paddle.stack(tensors).tolist() if tensors else ())
        return [next(values) if isinstance(each, paddle.Tensor) else each for each in held]

    # Weights

    def get_weights(self) -> Any:
        """Return the model's state dict, and by index the optimizer's other parameters."""
        named = {} if self.model is None else self.model.state_dict()
        model_names = {each.name for each in named.values()}
        indexed = enumerate(self._optimizer_backend.get_parameters())
        return {**named, **{str(index): each for index, each in indexed if each.name not in model_names}}

    def load_weights(self, weights: Any) -> None:
        current = self.get_weights()
        if differing := current.keys() ^ weights.keys():
            raise ValueError(f"it and the model differ in the weights {sorted(differing)[:5]}")
        self.assign(list(current.values()), [weights[name] for name in current])

    def get_named_parameters(self) -> dict[WeightKey, Any]:
        return {name: each for name, each in self.get_weights().items() if hasattr(each, "trainable")}

    def get_buffer_getters(self, persistent: bool = True) -> dict[str, Callable[[], Any]]:
        return {
            f"{path}.{name}".removeprefix("."): partial(layer._buffers.get, name)
            for path, layer in self._get_layers().items()
            for name, buffer in layer._buffers.items()
            if buffer is not None and (name not in layer._non_persistable_buffer_names_set) == persistent
        }

    def is_on_device(self) -> bool:
        return not all(each.place.is_cpu_place() for each in self._optimizer_backend.get_parameters())

    def is_frozen(self, parameter: Any) -> bool:
        """paddle stores running statistics, which change, as parameters with no gradient."""
        return bool(parameter.stop_gradient) and parameter.name not in self._statistics_names

    def set_gradient(self, parameter: Any, gradient: Any) -> None:
        parameter.grad = paddle.to_tensor(gradient, parameter.dtype, parameter.place)

    def call_on_gradient(self, parameter: Any, action: Callable[[], object]) -> Callable[[], object]:
        if not self.is_floating(parameter):
            return lambda: None

        def hook(_: Any) -> None:
            action()

        stop_gradient = parameter.stop_gradient
        parameter.stop_gradient = False  # paddle requires it only while the hook is registered
        try:
            remove: Callable[[], object] = parameter.register_hook(hook).remove
        finally:
            parameter.stop_gradient = stop_gradient
        return remove

    def create_statistics_backup(self) -> StatisticsBackup | None:
        layers = [each for each in self._get_layers().values() if "_variance" in each._parameters]
        tensors = [layer._parameters[name] for layer in layers for name in _STATISTICS_NAMES]
        return _PaddleStatisticsBackup(tensors) if tensors else None

    # Other objects with a state dict

    def load_object(self, target: Any, state: Any) -> None:
        counterparts: dict[Any, Any] = {}
        map_with_paths(counterparts.__setitem__, target.state_dict())

        def copy_leaf(path: tuple[Any, ...], value: Any) -> Any:
            counterpart = counterparts.get(path)
            if isinstance(value, np.ndarray) and isinstance(counterpart, paddle.Tensor):
                return paddle.to_tensor(value, place=counterpart.place)
            return copy.deepcopy(value)

        load_object_state(target, map_with_paths(copy_leaf, state))

    # Tensors

    def is_tensor(self, value: Any) -> bool:
        return isinstance(value, paddle.Tensor) or super().is_tensor(value)

    def is_floating(self, value: Any) -> bool:
        if isinstance(value, paddle.Tensor):
            return bool(value.is_floating_point() or value.is_complex())
        return super().is_floating(value)

    def assign(self, targets: Sequence[Any], sources: Sequence[Any]) -> None:
        for target, source in zip(targets, sources, strict=False):
            require_equal_shapes(target, source)
            if source is not target:
                target.set_value(source.astype(target.dtype) if isinstance(source, paddle.Tensor) else source)

    def are_finite(self, tensors: Sequence[Any], unbounded_tensors: Sequence[Any] = ()) -> bool:
        checks = [_widen(each).isfinite().all() for each in tensors]
        checks += [~_widen(each).isnan().any() for each in unbounded_tensors]
        return not checks or bool(paddle.stack(checks).all())

    def create_average(self, tensor: Any) -> Any:
        return _widen(tensor).clone()

    def update_averages(self, averages: Sequence[Any], tensors: Sequence[Any], weight: float) -> None:
        for average, tensor in zip(averages, tensors, strict=True):
            average.lerp_(_widen(tensor), weight)

    # Inside

    def _to_array(self, tensor: Any) -> Any:
        if not isinstance(tensor, paddle.Tensor):
            return tensor
        if tensor.place.is_cpu_place() and tensor.dtype in (paddle.float32, paddle.float64) and tensor.size:
            return np.from_dlpack(tensor.detach())  # `numpy()` would allocate a copy
        return tensor.numpy()

    def _get_layers(self) -> dict[str, Any]:
        if self.model is None:
            return self._layers_around_parameters
        is_layer = isinstance(self.model, paddle.nn.Layer)
        return dict(self.model.named_sublayers(include_self=True)) if is_layer else {}

    @cached_property
    def _layers_around_parameters(self) -> dict[str, Any]:
        return find_modules(self._optimizer_backend.get_parameters(), paddle.nn.Layer, "_sub_layers")

    @cached_property
    def _statistics_names(self) -> frozenset[str]:
        """The names of the parameters that a forward pass may update: all except weights and biases."""
        return frozenset(
            parameter.name
            for layer in self._get_layers().values()
            for role, parameter in layer._parameters.items()
            if parameter is not None and role not in ("weight", "bias")
        )


class _PaddleStatisticsBackup:
    def __init__(self, tensors: Sequence[Any]) -> None:
        self._tensors = tensors
        self.update()

    def update(self) -> None:
        self._backups = [each.detach().clone() for each in self._tensors]

    def repair(self) -> None:
        for tensor, backup in zip(self._tensors, self._backups, strict=True):
            tensor.set_value(paddle.where(tensor.isfinite(), tensor.detach(), backup))
        self.update()


def _widen(tensor: Any) -> Any:
    tensor = tensor.detach() if isinstance(tensor, paddle.Tensor) else paddle.to_tensor(tensor)
    return tensor.astype("float32") if tensor.dtype in _NARROW_DTYPES else tensor
