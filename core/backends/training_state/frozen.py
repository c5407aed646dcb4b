"""Decides which frozen parameters snapshots and checkpoints omit."""

from __future__ import annotations

import weakref
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Mapping
from typing import Any

from ..interfaces.model import ModelBackend, WeightKey
from .weights import get_entries


class UnfreezeWatcher:
    """Calls `on_unfreeze(key, parameter)` when a frozen parameter has its first gradient, before its update.

    It uses gradient hooks, so a parameter that stays frozen adds no cost to a step.
    """

    def __init__(self, model: ModelBackend, on_unfreeze: Callable[[WeightKey, Any], object]) -> None:
        self._model = model
        self._on_unfreeze = on_unfreeze
        self.parameters: dict[WeightKey, Any] = {}
        """The watched parameters that have had no gradient."""
        self._hook_removers: list[Callable[[], object]] = []
        weakref.finalize(self, _call_all, self._hook_removers)

    def watch(self, parameters: Mapping[WeightKey, Any]) -> None:
        """Watch `parameters`, in place of the previous ones."""
        _call_all(self._hook_removers)
        self.parameters = dict(parameters)
        get_notify = weakref.WeakMethod(self._notify)  # a model must not keep a finished run's buffers alive

        def create_hook(key: WeightKey) -> Callable[[], object]:
            return lambda: (notify := get_notify()) and notify(key)

        for key, parameter in parameters.items():
            self._hook_removers.append(self._model.call_on_gradient(parameter, create_hook(key)))

    def _notify(self, key: WeightKey) -> None:
        if key in self.parameters:
            self._on_unfreeze(key, self.parameters.pop(key))


class SnapshotOmissions:
    """The parameters that snapshots omit. The set is fixed at the first snapshot, and then only shrinks.

    Args:
        model: The model's backend.
        on_unfreeze: Receives the key and the unchanged value of each parameter that leaves the set.
    """

    def __init__(self, model: ModelBackend, on_unfreeze: Callable[[WeightKey, Any], object]) -> None:
        self._model = model
        self._on_unfreeze = on_unfreeze
        self._watcher: UnfreezeWatcher | None = None
        self.initial_values: dict[WeightKey, Any] = {}
        """The value that each unfrozen parameter had in all the snapshots that omit it."""

    def get_keys(self) -> Collection[WeightKey]:
        """Return the keys of the omitted parameters."""
        watcher = self._watcher or self.set_keys(self._select_keys())
        return watcher.parameters.keys()

    def set_keys(self, keys: Iterable[WeightKey]) -> UnfreezeWatcher:
        """Omit the parameters at `keys`, as the snapshots of a resumed run do."""
        parameters = self._model.get_named_parameters()
        self._watcher = self._watcher or UnfreezeWatcher(self._model, self._keep_initial_value)
        self._watcher.watch({key: parameters[key] for key in keys if key in parameters})
        self.initial_values = {}
        return self._watcher

    def _select_keys(self) -> list[WeightKey]:
        """Return the frozen parameters, except those that may be moving averages of trainable ones.

        A teacher or target network is frozen and yet changes. Each of its parameters has a trainable
        counterpart of the same shape, so including such parameters at most doubles the weights.
        """
        named = self._model.get_named_parameters()
        parameters = {key: each for key, each in named.items() if self._model.is_tensor(each)}
        frozen_excess: Counter[tuple[int, ...]] = Counter()
        for parameter in {id(each): each for each in parameters.values()}.values():
            frozen_excess[tuple(parameter.shape)] += 1 if self._model.is_frozen(parameter) else -1
        keys = [
            key
            for key, parameter in parameters.items()
            if self._model.is_frozen(parameter) and frozen_excess[tuple(parameter.shape)] > 0
        ]
        weights = get_entries(self._model.get_weights()) if keys else {}
        return [key for key in keys if key in weights]

    def _keep_initial_value(self, key: WeightKey, parameter: Any) -> None:
        self.initial_values[key] = self._model.copy_to_host(parameter)
        self._on_unfreeze(key, parameter)


class CheckpointOmissions:
    """The parameters that `trainable_only` checkpoints omit: those with the frozen values of the run's start.

    The script recreates exactly those values. A parameter that has changed since then is saved.
    """

    def __init__(self, model: ModelBackend) -> None:
        self._model = model
        self._fingerprints: dict[WeightKey, int] | None = None

    def record_fingerprints(self) -> dict[WeightKey, int]:
        """On every rank: compute the reference fingerprints, unless they exist, and return them."""
        if self._fingerprints is None:
            parameters = self._model.get_named_parameters()
            self._fingerprints = self._compute_fingerprints(
                [key for key, parameter in parameters.items() if self._model.is_frozen(parameter)]
            )
        return self._fingerprints

    def find_unchanged(self) -> dict[WeightKey, int]:
        """On every rank: return the fingerprints of the parameters to omit."""
        expected = self.record_fingerprints()
        actual = self._compute_fingerprints(expected)
        return {key: each for key, each in actual.items() if each == expected[key]}

    def verify_fingerprints(self, expected: Mapping[WeightKey, int]) -> None:
        """On every rank: raise `ValueError` unless the model has the values that a checkpoint omitted."""
        actual = self._compute_fingerprints(expected)
        if differing := [key for key in expected if actual.get(key) != expected[key]]:
            raise ValueError(
                f"The frozen parameter {differing[0]!r} differs from the value that trainable_only=True "
                f"omitted ({len(differing)} differ). Load the same pretrained weights before the resume."
            )
        self._fingerprints = dict(expected)

    def _compute_fingerprints(self, keys: Collection[WeightKey]) -> dict[WeightKey, int]:
        weights = get_entries(self._model.get_weights()) if keys else {}
        tensors = {key: weights[key] for key in keys if self._model.is_tensor(weights.get(key))}
        fingerprints = self._model.compute_fingerprints(list(tensors.values()), whole=True)
        return dict(zip(tensors, fingerprints, strict=True))


def _call_all(functions: list[Callable[[], object]]) -> None:
    while functions:
        functions.pop()()
