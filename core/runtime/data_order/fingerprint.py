"""A cheap checksum of a batch, which shows whether a replay gives the same data."""

from __future__ import annotations

import sys
import zlib
from collections.abc import Mapping
from itertools import islice
from typing import Any

from ...backends.interfaces.data import DataBackend

_ELEMENT_COUNT = 64
_ITEM_COUNT = 8
_MAX_DEPTH = 3


def compute_fingerprint(batch: Any, backend: DataBackend) -> int:
    """Return a checksum of a bounded sample of `batch` that is the same in every process."""
    return zlib.crc32(ascii(_sample(batch, backend, _MAX_DEPTH)).encode())


def _sample(value: Any, backend: DataBackend, depth: int) -> Any:
    if isinstance(value, int | float):
        return value
    if isinstance(value, str | bytes):
        return value[:_ELEMENT_COUNT]
    if isinstance(value, Mapping | list | tuple):
        items = value.values() if isinstance(value, Mapping) else value
        return [_sample(item, backend, depth - 1) for item in islice(items, _ITEM_COUNT if depth else 0)]
    numpy = sys.modules.get("numpy")
    if numpy and isinstance(value, numpy.ndarray | numpy.generic) and not value.dtype.hasobject:
        return value.shape, value.flat[:: value.size // _ELEMENT_COUNT + 1].tolist()
    return backend.sample_tensor(value, _ELEMENT_COUNT)
