"""Converts DeepXDE's decay tuples."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from ...utils.errors import format_suggestion
from ..base import Schedule
from ..config import get
from ..presets import constant, inverse_time

_DECAYS = {
    "step": ("StepLR", "step_size", "gamma"),
    "cosine": ("CosineAnnealingLR", "T_max", "eta_min"),
    "exponential": ("ExponentialLR", "gamma"),
    "lambda": ("LambdaLR", "lr_lambda"),
}
_FORMS = {
    "inverse time": '("inverse time", gamma) or ("inverse time", steps, rate)',
    **{kind: f'("{kind}", {", ".join(keys)})' for kind, (_, *keys) in _DECAYS.items()},
}


def from_decay(decay: Sequence[Any] | Schedule | None) -> Schedule:
    """Return the schedule of a DeepXDE decay such as `("inverse time", 0.5)`. `None` is constant."""
    if decay is None or isinstance(decay, Schedule):
        return decay or constant()
    if isinstance(decay, str) or not isinstance(decay, Sequence) or not decay:
        raise ValueError(f'A decay is a tuple such as ("step", 1000, 0.5); got {decay!r:.80}.')
    kind, *values = decay
    if not isinstance(kind, str) or kind not in _FORMS:
        raise ValueError(
            f"Unknown decay {kind!r:.80}.{format_suggestion(kind, _FORMS)} The decays: {', '.join(_FORMS)}."
        )
    if kind == "inverse time" and len(values) in (1, 2):
        return inverse_time(values[-1], f"{values[0] if len(values) == 2 else 1} steps")
    if kind == "inverse time" or len(values) != len(_DECAYS[kind]) - 1:
        raise ValueError(f"This decay is written {_FORMS[kind]}; got {decay!r:.80}.")
    name, *keys = _DECAYS[kind]
    return get(name, interval="step", **dict(zip(keys, values, strict=True)))
