"""Optimizers that keep their settings in `param_groups`."""

from __future__ import annotations

import copy
import math
from collections.abc import Mapping, Sequence
from functools import cache, partial
from numbers import Real
from typing import Any

from ..utils.introspection import get_signature
from .hyperparameters import Group, GroupSetter, create_unknown_name_error
from .interfaces.optimizer import Hyperparameters, OptimizerBackend, Setter
from .wrappers import unwrap_optimizer

type Location = tuple[str, int | None]
"""A hyperparameter's key in a group, and its position if that key holds a tuple."""

_UPDATE_FLAGS = ("nesterov", "maximize", "decoupled_weight_decay", "amsgrad", "centered", "caution")
"""The boolean options that change an update's result, unlike `fused` or `foreach`."""


class ParamGroupBackend(OptimizerBackend):
    """A load replaces `param_groups` and its dicts, so they are never cached.

    Args:
        optimizer: The object with `param_groups`.
        wrapper: The object that the user passed, if that is another.
    """

    has_float_groups = True

    def __init__(self, optimizer: Any, wrapper: Any = None) -> None:
        self.wrapper = optimizer if wrapper is None else wrapper
        self._stack = unwrap_optimizer(self.wrapper)
        super().__init__(optimizer, [self._stack])

    def get_parameters(self) -> list[Any]:
        return [parameter for group in self.optimizer.param_groups for parameter in group["params"]]

    def get_param_groups(self) -> Sequence[Group]:
        groups: Sequence[Group] = self.optimizer.param_groups
        return groups

    # Rates

    def read_rates(self) -> list[float]:
        return [float(group["lr"] or 0.0) for group in self.optimizer.param_groups]

    def write_rates(self, rates: Sequence[float]) -> None:
        for group, rate in zip(self.optimizer.param_groups, rates, strict=False):
            group["lr"] = rate

    def swap_rates(self, peaks: list[float], old: float, new: float) -> bool:
        if not self.has_float_groups:
            return super().swap_group_rates(peaks, [old] * len(peaks), [new] * len(peaks))
        groups = self.optimizer.param_groups
        count = len(groups)
        if count != len(peaks):
            return False
        if count == 1:
            group = groups[0]
            if group["lr"] != peaks[0] * old:
                return False
            group["lr"] = peaks[0] * new
            return True
        index = 0  # setting up a zip would take a third of a step's time
        for group in groups:
            peak = peaks[index]
            if group["lr"] != peak * old:
                return False
            group["lr"] = peak * new
            index += 1  # noqa: SIM113
        return True

    def swap_group_rates(self, peaks: list[float], old: list[float], new: list[float]) -> bool:
        groups = self.optimizer.param_groups
        if not self.has_float_groups or len(groups) != len(peaks):
            return super().swap_group_rates(peaks, old, new)
        indices = range(len(peaks))
        for index in indices:
            if groups[index]["lr"] != peaks[index] * old[index]:
                return False
        for index in indices:
            groups[index]["lr"] = peaks[index] * new[index]
        return True

    def get_default_rate(self) -> float | None:
        rate = self._get_defaults().get("lr")
        return self._to_float(rate) if self._is_number(rate) else None

    # Other hyperparameters

    def has_hyperparameter(self, name: str) -> bool:
        return name in self._get_locations()

    def read_hyperparameter(self, name: str) -> list[float]:
        key, position = self._locate_hyperparameter(name)
        values = [group.get(key, 0.0) for group in self.optimizer.param_groups]
        return [self._to_float(value if position is None else value[position]) for value in values]

    def create_setter(self, name: str, groups: list[int] | None, *, spare_zeros: bool) -> Setter:
        write = partial(self._write_value, *self._locate_hyperparameter(name))
        read = partial(self.read_hyperparameter, name)
        return GroupSetter(name, self.get_param_groups, read, write, groups, spare_zeros)

    def read_settings(self) -> Hyperparameters:
        return [self._extract_settings(group) for group in self.optimizer.param_groups]

    def read_default_settings(self) -> Hyperparameters:
        return [self._extract_settings(self._get_defaults())] * len(self.optimizer.param_groups)

    def write_setting(self, index: int, name: str, value: float) -> None:
        group = self.optimizer.param_groups[index]
        location = (name, None) if name in _UPDATE_FLAGS else self._find_numbers(group)[name]
        self._write_value(*location, index, group, value)

    # State

    def get_optimizer_state(self) -> Any:
        return self.wrapper.state_dict()["state"]

    def load_optimizer_state(self, state: Any) -> None:
        self.wrapper.load_state_dict({**self.wrapper.state_dict(), "state": copy.deepcopy(state)})

    def get_checkpoint_entries(self) -> dict[str, Any]:
        return {"optimizer": self.wrapper.state_dict()}

    def load_checkpoint_entries(self, saved: Mapping[str, Any]) -> None:
        self.wrapper.load_state_dict(self._get_saved_state_dict(saved))

    def count_missing_groups(self, saved: Mapping[str, Any]) -> int:
        return len(self._get_saved_state_dict(saved)["param_groups"]) - len(self.optimizer.param_groups)

    def _get_defaults(self) -> dict[str, Any]:
        return getattr(self.optimizer, "defaults", None) or getattr(self._stack.base, "defaults", {})

    def _extract_settings(self, group: Mapping[str, Any]) -> dict[str, float]:
        options = get_option_names(self._stack.base)
        settings = {name: group[name] for name in _UPDATE_FLAGS if type(group.get(name)) is bool}
        for name, (key, position) in self._find_numbers(group).items():
            if key in options or key == "lr_scale":
                value = group[key] if position is None else group[key][position]
                settings[name] = value if type(value) is int else self._to_float(value)
        return {name: value for name, value in settings.items() if math.isfinite(value)}

    def _find_numbers(self, group: Mapping[str, Any]) -> dict[str, Location]:
        betas = group.get("betas") or ()
        return {
            **{f"beta{i + 1}": ("betas", i) for i, beta in enumerate(betas) if self._is_number(beta)},
            **{key: (key, None) for key, value in group.items() if key != "lr" and self._is_number(value)},
        }

    def _get_locations(self) -> dict[str, Location]:
        locations = self._find_numbers(self.optimizer.param_groups[0])
        return {"momentum": locations["beta1"], **locations} if "beta1" in locations else locations

    def _locate_hyperparameter(self, name: str) -> Location:
        locations = self._get_locations()
        if name not in locations:
            raise create_unknown_name_error(name, locations, self.optimizer)
        return locations[name]

    def _write_value(self, key: str, position: int | None, index: int, group: Group, value: Any) -> None:
        if position is not None:
            value = (*group[key][:position], value, *group[key][position + 1 :])
        group[key] = value

    def _is_number(self, value: Any) -> bool:
        return isinstance(value, Real) and not isinstance(value, bool)

    def _to_float(self, value: Any) -> float:
        return float(value)


def get_option_names(optimizer: Any) -> frozenset[str]:
    """Return the keys of a group that the user sets. The optimizer's updates may change the other keys."""
    return _get_constructor_parameters(optimizer.__class__)


@cache
def _get_constructor_parameters(optimizer_class: Any) -> frozenset[str]:
    names = {"lr", "weight_decay", "momentum", "betas", "eps"}
    for base in optimizer_class.__mro__:
        if hasattr(constructor := vars(base).get("__init__"), "__code__"):
            names.update(get_signature(constructor).parameters)
    return frozenset(names)
