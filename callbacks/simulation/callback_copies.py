"""The callbacks of a preview: copies that can change nothing outside it."""

from __future__ import annotations

import copy
from typing import Any

from ...core import Callback
from ...core.context import Context
from ...core.session import Session
from ..monitoring.history import History
from ..operations.annealing import AnnealingCallback, AnnealReplay
from ..scheduling.lr_finder import LRFinder
from ..scheduling.param_scheduler import ParamScheduler
from .sweep import SimulatedSweep


def copy_callbacks(callbacks: list[Callback]) -> list[Callback]:
    """Return copies of the callbacks that a preview runs. References between them are preserved."""
    memo: dict[int, Any] = {}
    for callback in callbacks:
        if callback.is_trial or (callback.suspends_callbacks and not isinstance(callback, LRFinder)):
            raise ValueError(
                f"{callback.state_key} picks its rates from real losses, so it has no preview. Remove it."
            )
        # A context left by a real run, or a setter, may refer to the whole model.
        memo |= {id(value): None for value in vars(callback).values() if isinstance(value, Context | Session)}
        if isinstance(callback, ParamScheduler):
            memo[id(callback.target)] = callback.target
    copies: list[Callback] = []
    for callback in callbacks:
        if isinstance(callback, LRFinder):
            copies.append(SimulatedSweep(callback))
        elif not (callback.acts_outside or isinstance(callback, History)):
            copies.append(_copy_callback(callback, memo))
        elif isinstance(callback, AnnealingCallback):
            copies.append(AnnealReplay(callback))
    return copies


def _copy_callback(callback: Callback, memo: dict[int, Any]) -> Callback:
    try:
        return copy.deepcopy(callback, memo)
    except (TypeError, RuntimeError, copy.Error) as error:
        raise TypeError(
            f"A preview runs copies, but {callback.state_key} cannot be copied ({error}). If it does not "
            "affect the rate, set acts_outside = True on it, and it is left out."
        ) from error
