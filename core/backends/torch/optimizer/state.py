"""Everything that updates change in a torch optimizer and its wrappers."""

from __future__ import annotations

import copy
import random
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from numbers import Real
from typing import Any

import torch
from torch import Tensor

from ....utils.introspection import get_class_names
from ....utils.trees import map_leaves
from ...hyperparameters import SCHEDULED_PREFIX
from ...param_groups import get_option_names
from ...wrappers import OptimizerStack
from . import cuda_graphs

_SHARED_KEY = "shared state"
_SCHEDULER_KEYS = {"lr_scale", "max_lr", "min_lr", "base_momentum", "max_momentum", "swa_lr"}


class OptimizerState:
    """The state is a list with a dict for each parameter.

    State that belongs to no parameter, if there is any, follows in one more dict.

    Args:
        stack: The optimizer and its wrappers.
    """

    def __init__(self, stack: OptimizerStack) -> None:
        self._stack = stack
        self._optimizer = stack.updater
        self._base = stack.base
        self.is_partitioned = "ZeroRedundancyOptimizer" in get_class_names(stack.updater)
        """Whether each rank holds the state of only some parameters."""
        own_layers = stack.layers[stack.layers.index(stack.updater) :]
        self._layers = (stack.base,) if self.is_partitioned else own_layers
        self._modal_layer = next((each for each in own_layers if _has_modes(each)), None)

    def get_state(self) -> list[dict[str, Any]]:
        """Return the state. Tensors are not copied."""
        state = self.get_parameter_state()
        shared = {
            "groups": self.get_group_state(),
            "attributes": self.get_attributes(),
            "entries": {key: value for key, value in self._base.state.items() if isinstance(key, str)},
            "wrapper": self._read_parameter_state(self._optimizer) if self._has_wrapper_state() else [],
        }
        return [*state, {_SHARED_KEY: shared}] if any(map(any, shared.values())) else state

    def load_state(self, state: Sequence[Mapping[str, Any]]) -> None:
        """Copy in the result of `get_state`."""
        has_shared = bool(state) and _SHARED_KEY in state[-1]
        shared = state[-1][_SHARED_KEY] if has_shared else {}
        with self.keep_training_mode():
            self.load_parameter_state(state[:-1] if has_shared else state)
            self.load_group_state(shared.get("groups", [{}] * len(self._optimizer.param_groups)))
            self.load_attributes(shared.get("attributes", ()))
            for key in [key for key in self._base.state if isinstance(key, str)]:
                del self._base.state[key]
            self._base.state.update(copy.deepcopy(shared.get("entries", {})))
            if self._has_wrapper_state():
                self._write_parameter_state(self._optimizer, shared.get("wrapper", ()))

    # For each parameter

    def get_parameter_state(self) -> list[dict[str, Any]]:
        """Return the innermost optimizer's state for each parameter."""
        return self._read_parameter_state(self._base)

    def load_parameter_state(self, state: Sequence[Mapping[str, Any]]) -> None:
        """Copy in the result of `get_parameter_state`, into the existing tensors where there are any."""
        self._write_parameter_state(self._base, state)

    def _iterate_parameters(self) -> Iterator[Any]:
        return (parameter for group in self._optimizer.param_groups for parameter in group["params"])

    def _has_wrapper_state(self) -> bool:
        state = getattr(self._optimizer, "state", None)
        return isinstance(state, dict) and state is not self._base.state and not self.is_partitioned

    def _read_parameter_state(self, owner: Any) -> list[dict[str, Any]]:
        return [owner.state.get(parameter, {}) for parameter in self._iterate_parameters()]

    def _write_parameter_state(self, owner: Any, state: Sequence[Mapping[str, Any]]) -> None:
        may_be_captured = cuda_graphs.may_be_captured(owner)
        groups = {id(each): group for group in owner.param_groups for each in group["params"]}
        saved_states = iter(state)
        for parameter in self._iterate_parameters():
            saved: Mapping[str, Any] = next(saved_states, {})
            if (group := groups.get(id(parameter))) is None:  # another rank owns it
                continue
            current = owner.state.pop(parameter, {})
            if may_be_captured and not saved:
                saved = cuda_graphs.create_initial_state(current)
            is_step_on_device = group.get("capturable") or group.get("fused")
            for key, value in saved.items():
                device = "cpu" if key == "step" and not is_step_on_device else parameter.device
                owner.state.setdefault(parameter, {})[key] = _copy_into(current.get(key), value, device)

    # In the groups

    def get_group_state(self) -> list[dict[str, Any]]:
        """Return the numbers in each group that are not options, such as Prodigy's `d`."""
        options = get_option_names(self._base)
        return [
            {key: value for key, value in group.items() if key not in options and _is_state(key, value)}
            for group in self._optimizer.param_groups
        ]

    def load_group_state(self, state: Sequence[Mapping[str, Any]]) -> None:
        """Copy in the result of `get_group_state`. Groups that were added since are left unchanged."""
        defaults = getattr(self._base, "defaults", {})
        rows = zip(self._optimizer.param_groups, self.get_group_state(), state, strict=False)
        for group, current, saved in rows:
            for key in current.keys() - saved.keys() - defaults.keys():  # an update created it
                del group[key]
            for key, value in saved.items():
                group[key] = _copy_into(current.get(key), value, getattr(current.get(key), "device", "cpu"))

    # In attributes

    def get_attributes(self) -> list[dict[str, Any]]:
        """Return each layer's mode and the states of its random generators, which `state_dict` may omit."""
        return [dict(_iterate_attribute_states(layer)) for layer in self._layers]

    def load_attributes(self, state: Sequence[Mapping[str, Any]]) -> None:
        """Load the result of `get_attributes`."""
        for layer, saved in zip(self._layers, state, strict=False):
            for name, value in saved.items():
                current = getattr(layer, name, None)
                if isinstance(current, random.Random):
                    current.setstate((value["version"], tuple(value["words"].tolist()), value["gauss"]))
                elif isinstance(current, torch.Generator):
                    # A generator that the first step moves to a device has a state of another size.
                    if value.shape == current.get_state().shape:
                        current.set_state(value.cpu())
                else:
                    setattr(layer, name, value)

    # The mode of a schedule-free optimizer

    @property
    def has_evaluation_mode(self) -> bool:
        """Whether some layer has `train()` and `eval()`."""
        return self._modal_layer is not None

    def is_training(self) -> bool:
        """Return `False` if the model holds the optimizer's evaluation weights."""
        if self._modal_layer is None:
            return True
        flag = getattr(self._modal_layer, "train_mode", None)
        return bool(self._modal_layer.param_groups[0].get("train_mode", True) if flag is None else flag)

    def set_training(self, is_training: bool) -> None:
        """Call `train()` or `eval()`."""
        if self._modal_layer is not None:
            (self._modal_layer.train if is_training else self._modal_layer.eval)()

    @contextmanager
    def keep_training_mode(self) -> Iterator[None]:
        """Surround a load. The loop may not call `train()` again before its next update."""
        was_training = self.is_training()
        yield
        if was_training and not self.is_training():
            self.set_training(True)


def _has_modes(layer: Any) -> bool:
    return callable(getattr(layer, "train", None)) and callable(getattr(layer, "eval", None))


def _is_state(key: str, value: Any) -> bool:
    if not isinstance(value, Real | Tensor) or key in _SCHEDULER_KEYS or key.startswith("initial_"):
        return False
    return not (value is True and key.startswith(SCHEDULED_PREFIX))


def _iterate_attribute_states(layer: Any) -> Iterator[tuple[str, Any]]:
    for name, value in vars(layer).items():
        if name == "train_mode":
            yield name, value
        elif isinstance(value, torch.Generator):
            yield name, value.get_state()
        elif isinstance(value, random.Random):
            version, words, gauss = value.getstate()
            yield name, {"version": version, "words": torch.tensor(words, device="cpu"), "gauss": gauss}


def _copy_into(current: Any, value: Any, device: Any) -> Any:
    """Return a copy of `value`. It is `current` if that is a tensor of the same shape."""
    if isinstance(current, Tensor) and isinstance(value, Tensor) and current.shape == value.shape:
        return current.detach().copy_(value) if current.requires_grad else current.copy_(value)
    return map_leaves(partial(_copy_leaf, device=device), value)


def _copy_leaf(value: Any, device: Any) -> Any:
    return value.detach().to(device, copy=True) if isinstance(value, Tensor) else copy.deepcopy(value)
