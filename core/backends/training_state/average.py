"""A moving average of the model's trainable parameters and floating-point buffers."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

from ..interfaces.model import ModelBackend, WeightKey
from .frozen import UnfreezeWatcher


class WeightAverage:
    """Holds `sum(d^(t-i) w_i) / sum(d^(t-i))` for each tensor `w`, on its device, in float32 or wider."""

    def __init__(self, model: ModelBackend) -> None:
        self._model = model
        self.weight_sum = 0.0
        """The denominator of the average. It is 0 before the first update."""
        self._parameters: dict[WeightKey, Any] = {}
        self._buffer_getters: dict[WeightKey, Callable[[], Any]] = {}
        self._averages: dict[WeightKey, Any] = {}
        self._watcher = UnfreezeWatcher(model, self._add_parameter)

    def update(self, decay: float) -> None:
        """Multiply the weight of all earlier values by `decay`, and add the current values with weight 1."""
        if not self.weight_sum:
            self._allocate()
            self.weight_sum = 1.0
            return
        self.weight_sum = self.weight_sum * decay + 1
        tensors = self.get_tensors()
        averages = list(map(self._averages.__getitem__, tensors))
        self._model.update_averages(averages, list(tensors.values()), 1 / self.weight_sum)

    def get_tensors(self) -> dict[WeightKey, Any]:
        """Return the model's tensors that have an average."""
        if not self._buffer_getters:
            return self._parameters
        tensors = dict(self._parameters)
        for key, get_buffer in self._buffer_getters.items():
            if (buffer := get_buffer()) is not None:
                tensors[key] = buffer
                if buffer.shape != self._averages[key].shape:  # a cache that has grown
                    self._averages[key] = self._model.create_average(buffer)
        return tensors

    def copy_to_model(self) -> None:
        """Overwrite the model's tensors with their averages."""
        tensors = self.get_tensors()
        self._model.invalidate_weight_caches()
        self._model.assign(list(tensors.values()), [self._averages[key] for key in tensors])

    def get_state(self) -> dict[str, Any] | None:
        """On every rank: return the state, which may alias the averages, or `None` if there is none."""
        if not self.weight_sum:
            return None
        if not self._model.has_flat_shards:
            return {"weight_sum": self.weight_sum, "weights": dict(self._averages)}
        tensors, backup = self._back_up_model()
        try:
            self.copy_to_model()
            weights = self._model.copy_to_host(self._model.get_weights())
        finally:
            self._model.assign(tensors, backup)
        return {"weight_sum": self.weight_sum, "weights": weights}

    def load_state(self, state: Mapping[str, Any] | None) -> None:
        """On every rank, after the weights are loaded: copy in what `get_state` returned."""
        self._clear()
        if state is None:
            return
        self.weight_sum = state["weight_sum"]
        saved = state["weights"]
        if not self._model.has_flat_shards:
            self._allocate(saved)
            keys = [key for key in self._averages if key in saved]
            keys = [key for key in keys if tuple(saved[key].shape) == tuple(self._averages[key].shape)]
            self._model.assign([self._averages[key] for key in keys], [saved[key] for key in keys])
            return
        self._allocate()
        tensors, backup = self._back_up_model()
        try:
            self._model.load_weights(saved)
            current = self.get_tensors()
            self._model.assign([self._averages[key] for key in current], list(current.values()))
        finally:
            self._model.assign(tensors, backup)

    def get_averages(self) -> list[Any]:
        """Return the averages, with no collective call."""
        return list(self._averages.values())

    def _clear(self) -> None:
        self.weight_sum = 0.0
        self._parameters = {}
        self._buffer_getters = {}
        self._averages = {}
        self._watcher.watch({})

    def _allocate(self, saved_keys: Mapping[WeightKey, Any] | tuple[()] = ()) -> None:
        """Start each average at its tensor's value. A frozen parameter gets one when it is unfrozen."""
        model = self._model
        frozen = {}
        seen = set()
        for key, parameter in model.get_named_parameters().items():
            if id(parameter) in seen or not model.is_floating(parameter):
                continue
            seen.add(id(parameter))
            if model.is_frozen(parameter) and key not in saved_keys:
                frozen[key] = parameter
            else:
                self._add_parameter(key, parameter)
        self._watcher.watch(frozen)

        getters = {key: get for key, get in model.get_buffer_getters().items() if model.is_floating(get())}
        # Interpolation would turn the infinities of an attention mask into NaN.
        are_all_finite = model.are_finite([get_buffer() for get_buffer in getters.values()])
        for key, get_buffer in getters.items():
            if id(get_buffer()) not in seen and (are_all_finite or model.are_finite([get_buffer()])):
                self._buffer_getters[key] = get_buffer
                self._averages[key] = model.create_average(get_buffer())

    def _add_parameter(self, key: WeightKey, parameter: Any) -> None:
        self._parameters[key] = parameter
        self._averages[key] = self._model.create_average(parameter)

    def _back_up_model(self) -> tuple[list[Any], list[Any]]:
        """Flat shards have no portable form, so their averages pass through the model's state dict."""
        tensors = list(self.get_tensors().values())
        return tensors, self._model.copy_to_host(tensors)
