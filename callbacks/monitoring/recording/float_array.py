"""A compact sequence of floats."""

from __future__ import annotations

from array import array
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

_MAX_PRINTED_VALUES = 20


class FloatArray(Sequence[float]):
    """Reads like a list of floats, and uses 8 bytes for each. `values` is the underlying `array`."""

    def __init__(self) -> None:
        self.values = array("d")

    def __len__(self) -> int:
        return len(self.values)

    def __iter__(self) -> Iterator[float]:
        return iter(self.values)

    def __getitem__(self, index: Any) -> Any:
        return self.values[index].tolist() if isinstance(index, slice) else self.values[index]

    def __eq__(self, other: object) -> bool:
        return self[:] == list(other) if isinstance(other, Sequence) else NotImplemented

    def __add__(self, other: Iterable[float]) -> list[float]:
        return [*self, *other]

    def __radd__(self, other: Iterable[float]) -> list[float]:
        return [*other, *self]

    def __array__(self, dtype: Any = None, copy: Any = None) -> Any:
        import numpy

        return numpy.array(self.values, dtype)

    def __repr__(self) -> str:
        if len(self) <= _MAX_PRINTED_VALUES:
            return repr(self[:])
        return f"[{self[0]!r}, ..., {self[-1]!r}] ({len(self)} values)"
