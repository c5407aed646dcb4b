"""Parses the step records of a history file as one array of numbers, without a dict for each step."""

from __future__ import annotations

import re
from math import nan
from typing import Any, NamedTuple

_STEP_PREFIX = b'{"type": "step", "step": '
_OTHER_LINE = re.compile(rb"\n((?!%b)[^\n]*)" % re.escape(_STEP_PREFIX))
_LAYOUTS = (["step", "epoch", "lr"], ["step", "epoch", "lr", "loss"])


class StepColumns(NamedTuple):
    """The fields of consecutive steps, as parsed from JSON."""

    first_step: int
    epochs: list[Any]
    rates: list[Any]
    losses: list[Any]


def parse_columns(lines: bytes) -> tuple[StepColumns, list[dict[str, Any]]] | None:
    """Return the steps in `lines`, and the other records.

    The result is `None` unless the lines are valid, and have consecutive steps that are all in one of the
    layouts of `HistoryWriter`. The caller then parses each record.
    """
    from pydantic_core import from_json

    parts = _OTHER_LINE.split(b"\n" + lines)
    text = b"".join(parts[::2])[1:]
    try:
        records = from_json(b"[%b]" % b",".join(parts[1::2]))
        keys = list(from_json(text.partition(b"\n")[0]))[1:]
        if keys not in _LAYOUTS or any(record["type"] == "step" for record in records):
            return None
        rows = text.removeprefix(_STEP_PREFIX).removesuffix(b"}").split(b"}\n" + _STEP_PREFIX)
        step_count = len(rows)
        text = b",".join(rows)
        for key in keys[1:]:
            label = f'"{key}":'.encode()
            text = text.replace(label, b" " * len(label))  # a replacement of equal length is faster
        values = from_json(b"[%b]" % text)
        steps, epochs, rates, *losses = (values[index :: len(keys)] for index in range(len(keys)))
        if len(values) != step_count * len(keys) or steps != list(range(steps[0], steps[0] + step_count)):
            return None
    except (ValueError, TypeError, LookupError):
        return None
    return StepColumns(steps[0], epochs, rates, losses[0] if losses else [nan] * step_count), records
