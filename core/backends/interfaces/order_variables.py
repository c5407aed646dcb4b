"""Finds the mutable values that decide an iterable's order: private generators, counters and index lists."""

from __future__ import annotations

import base64
import gc
import itertools
import random
import sys
import zlib
from abc import ABC, abstractmethod
from array import array
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import partial
from operator import is_
from types import CellType, FunctionType, GeneratorType, MethodType, ModuleType
from typing import Any

type Values = dict[str, Any]
"""Variables' values as plain data, by their paths from the iterable."""

_MAX_OBJECTS = 500
_MAX_CONTAINER_SIZE = 16
_MAX_BUCKET_COUNT = 1000
_SAMPLED_ITEM_COUNT = 1000
_LIBRARIES = frozenset({"torch", "torchdata", "paddle", "accelerate", "tqdm", "numpy", "datasets"})
_LIBRARY_COUNTERS = ("epoch", "iteration", "initial_seed")
_IGNORED_PACKAGES = frozenset({"epochend", "logging", "threading", "multiprocessing", "queue", "pathlib"})
_NATIVE_WRAPPERS = (
    *(enumerate, zip, map, filter, partial, MethodType, CellType),
    *(itertools.islice, itertools.chain, itertools.starmap, itertools.batched, itertools.zip_longest),
    itertools.cycle,
)


def encode_bytes(data: Any) -> str:
    """Return a buffer as text, which every checkpoint format can hold."""
    return base64.b64encode(data).decode()


def decode_array(typecode: str, text: str) -> array[int]:
    """Return the integers of a buffer that `encode_bytes` encoded."""
    return array(typecode, base64.b64decode(text))


class OrderVariable(ABC):
    """One value that an iterable carries from pass to pass. `target` is the object that holds it."""

    is_generator = False
    is_epoch_setting = False
    """Whether it is a sampler's epoch or seed, which a loader's own `state_dict` may omit."""

    def __init__(self, target: Any) -> None:
        self.target = target

    @abstractmethod
    def get(self) -> Any:
        """Return the value as plain data."""

    @abstractmethod
    def set(self, value: Any) -> None:
        """Load what `get` returned."""

    def get_seed(self) -> int | None:
        """Return a number that changes if the user's code seeds or assigns the variable differently."""
        return zlib.crc32(repr(self.get()).encode())


class PythonGenerator(OrderVariable):
    """A `random.Random`, or the `random` module."""

    is_generator = True

    def get(self) -> Any:
        version, key, gaussian = self.target.getstate()
        return [version, encode_bytes(array("I", key)), gaussian]

    def set(self, value: Any) -> None:
        version, key, gaussian = value
        self.target.setstate((version, tuple(decode_array("I", key) if type(key) is str else key), gaussian))


class NumpyRandomState(OrderVariable):
    """A `numpy.random.RandomState`, or the `numpy.random` module."""

    is_generator = True

    def get(self) -> Any:
        kind, key, *rest = self.target.get_state()
        return [kind, encode_bytes(key), *rest]

    def set(self, value: Any) -> None:
        kind, key, *rest = value
        self.target.set_state((kind, decode_array("I", key) if type(key) is str else key, *rest))


class NumpyGenerator(OrderVariable):
    """A `numpy.random.Generator`. Its state has 128-bit integers and arrays, so it is kept as JSON."""

    is_generator = True

    def get(self) -> Any:
        import json

        return json.dumps(self.target.bit_generator.state, default=lambda values: values.tolist())

    def set(self, value: Any) -> None:
        import json

        self.target.bit_generator.state = json.loads(value)


class Counter(OrderVariable):
    """An integer attribute, such as a sampler's `epoch`."""

    def __init__(self, target: Any, name: str) -> None:
        super().__init__(target)
        self._name = name
        self.is_epoch_setting = name in _LIBRARY_COUNTERS

    def get(self) -> Any:
        return vars(self.target).get(self._name)

    def set(self, value: Any) -> None:
        vars(self.target)[self._name] = value

    def get_seed(self) -> int | None:
        return None if self._name == "initial_seed" else super().get_seed()  # accelerate's is the process's


class ListOrder(OrderVariable):
    """The permutation of a list that is shuffled in place, relative to the order in which it was found."""

    def __init__(self, target: list[Any]) -> None:
        super().__init__(target)
        self._items = list(target)

    def get(self) -> Any:
        if len(self.target) != len(self._items) or all(map(is_, self.target, self._items)):
            return None
        indices = {id(item): index for index, item in enumerate(self._items)}
        if not all(id(item) in indices for item in self.target):
            return None
        return encode_bytes(array("I", [indices[id(item)] for item in self.target]))

    def set(self, value: Any) -> None:
        indices = range(len(self._items)) if value is None else decode_array("I", value)
        if len(indices) == len(self._items) == len(self.target):
            self.target[:] = [self._items[index] for index in indices]


class IndexArray(OrderVariable):
    """A NumPy vector of integers that is shuffled in place."""

    def __init__(self, target: Any) -> None:
        super().__init__(target)
        self._checksum = zlib.crc32(target)

    def get(self) -> Any:
        return None if zlib.crc32(self.target) == self._checksum else encode_bytes(self.target)

    def set(self, value: Any) -> None:
        if value is not None and len(data := base64.b64decode(value)) == self.target.nbytes:
            memoryview(self.target).cast("B")[:] = data


def create_generator_variable(value: Any) -> OrderVariable | None:
    """Return the variable for one of Python's or NumPy's generators, or `None` for any other object."""
    if isinstance(value, random.Random):
        return None if isinstance(value, random.SystemRandom) else PythonGenerator(value)
    if numpy := sys.modules.get("numpy.random"):
        if isinstance(value, numpy.Generator):
            return NumpyGenerator(value)
        if isinstance(value, numpy.RandomState):
            return NumpyRandomState(value)
    return None


def get_sequence_variable_type(value: Any) -> Callable[[Any], OrderVariable] | None:
    """Return the class of variable that tracks `value` if it is a list or a writable vector of indices."""
    if type(value) is list:
        return ListOrder
    numpy = sys.modules.get("numpy")
    is_vector = numpy is not None and type(value) is numpy.ndarray and value.ndim == 1
    return IndexArray if is_vector and value.dtype.kind in "iu" and value.flags.carray else None


def find_variables(
    data: Any,
    create_generator: Callable[[Any], OrderVariable | None],
    is_boundary: Callable[[Any], bool],
    known: Mapping[str, OrderVariable] | None = None,
) -> dict[str, OrderVariable]:
    """Return the variables that `data` refers to, by path.

    Args:
        data: An iterable, with any wrappers.
        create_generator: Returns the variable for a generator, and `None` for other objects.
        is_boundary: Whether an object, with all that it refers to, is left out.
        known: An earlier result, whose sequences keep their reference order. Without it they are left out.
    """
    found: dict[str, OrderVariable] = {}
    for path, value in iterate_reachable(data, is_boundary):
        if (generator := create_generator(value)) is not None:
            found[path] = generator
        elif hasattr(type(value), "__iter__") and not hasattr(type(value), "__next__"):
            is_library = _get_package(value) in _LIBRARIES
            attributes = _get_attributes(value)
            for name, attribute in attributes.items():
                if type(attribute) is int and (name in _LIBRARY_COUNTERS or not is_library):
                    found[f"{path}.{name}"] = Counter(value, name)
            if known is not None and not is_library:
                found |= find_sequence_variables(attributes, path, known)
    return found


def find_sequence_variables(
    namespace: Mapping[str, Any], path: str, known: Mapping[str, OrderVariable]
) -> dict[str, OrderVariable]:
    """Return the lists and index vectors in `namespace`, and in its small dicts, that can be reordered.

    Labels may be shuffled in step with an array of inputs, whose order is not tracked. Restoring only the
    labels would mismatch the two, so a sequence of the length of such an array must consist of indices.

    Args:
        namespace: An object's attributes, or a function's local variables.
        path: The prefix of the result's keys.
        known: An earlier result, whose sequences keep their reference order.
    """
    values = {}
    for name, value in namespace.items():
        values[f"{path}.{name}"] = value
        if isinstance(value, dict) and len(value) <= _MAX_BUCKET_COUNT:
            values |= {f"{path}.{name}.{key}": each for key, each in value.items() if type(key) in (int, str)}
    kinds = {key: get_sequence_variable_type(value) for key, value in values.items()}
    index_keys = {key for key, kind in kinds.items() if kind and _holds_indices(values[key])}
    array_lengths = {_get_array_length(value) for key, value in values.items() if key not in index_keys}
    found = {}
    for key, kind in kinds.items():
        value = values[key]
        if key in known and known[key].target is value:
            found[key] = known[key]
        elif kind and (key in index_keys or len(value) not in array_lengths):
            found[key] = kind(value)
    return found


def _holds_indices(sequence: Any) -> bool:
    """Return whether the first items are distinct integers, unlike class labels or tokens."""
    items = sequence[:_SAMPLED_ITEM_COUNT]
    items = items if type(items) is list else items.tolist()
    return all(type(item) is int for item in items) and len(set(items)) == len(items)


def _get_array_length(value: Any) -> int | None:
    is_array = _get_package(value) in _LIBRARIES and hasattr(type(value), "__array__")
    try:
        return int(value.shape[0]) if is_array else None
    except (AttributeError, IndexError, RuntimeError):  # a scalar, a lazy parameter or a nested tensor
        return None


def iterate_reachable(
    data: Any, is_boundary: Callable[[Any], bool] = lambda value: False
) -> Iterator[tuple[str, Any]]:
    """Yield `data` and a bounded number of the objects that it refers to, nearest first, with their paths."""
    pending = deque([("", data)])
    seen = {id(data): data}
    while pending:
        path, value = pending.popleft()
        if is_boundary(value):
            continue
        yield path, value
        for name, referent in _get_referents(value):
            if id(referent) not in seen and len(seen) < _MAX_OBJECTS and _may_hold_variables(referent):
                seen[id(referent)] = referent
                pending.append((f"{path}.{name}", referent))


def _get_package(value: Any) -> str:
    return str(type(value).__module__).partition(".")[0]


def _get_attributes(value: Any) -> Mapping[str, Any]:
    try:
        attributes: Mapping[str, Any] = object.__getattribute__(value, "__dict__")
    except AttributeError:
        return {}
    return attributes


def _may_hold_variables(value: Any) -> bool:
    kind = type(value)
    if value is None or issubclass(kind, int | float | str | bytes | type | ModuleType):
        return False
    is_model = hasattr(kind, "parameters") or hasattr(kind, "fit") or hasattr(kind, "zero_grad")
    return not is_model and _get_package(value) not in _IGNORED_PACKAGES


def _get_referents(value: Any) -> Iterable[tuple[Any, Any]]:
    kind = type(value)
    if kind is GeneratorType:
        frame = value.gi_frame
        return [*frame.f_locals.items(), *_get_globals(frame.f_code, frame.f_globals)] if frame else []
    if kind is FunctionType:
        return [*enumerate(value.__closure__ or ()), *_get_globals(value.__code__, value.__globals__)]
    if kind in _NATIVE_WRAPPERS:
        return enumerate(gc.get_referents(value))
    if kind in (list, tuple, dict):
        items = value.items() if kind is dict else enumerate(value)
        return items if len(value) <= _MAX_CONTAINER_SIZE else []
    attributes = _get_attributes(value)
    if "iterable" in attributes and _get_package(value) == "tqdm":
        return [("iterable", attributes["iterable"])]
    return [(name, each) for name, each in attributes.items() if name != "_iterator"]


def _get_globals(code: Any, namespace: Mapping[str, Any]) -> list[tuple[str, Any]]:
    if str(namespace.get("__name__")).partition(".")[0] in _LIBRARIES | _IGNORED_PACKAGES:
        return []
    return [(name, namespace[name]) for name in code.co_names if name in namespace]
