"""Evaluates schedulers that each update the value that the others left, as mmengine's do."""

from __future__ import annotations

from array import array
from bisect import bisect_right
from collections.abc import Callable, Sequence
from math import inf
from typing import NamedTuple

_ROUNDING_ERROR = 1e-12


class UpdateRule(NamedTuple):
    """How one scheduler changes the factor.

    Attributes:
        advance: Takes the factor at one count and a later count, and returns the factor at the later one.
        initialize: Takes the factor before the scheduler starts, and returns the factor at its count 0.
        commutes: Whether the scheduler only multiplies, so that the order of its updates does not matter.
    """

    advance: Callable[[float, float, float], float]
    initialize: Callable[[float], float] = float
    commutes: bool = True


class Stage(NamedTuple):
    """An update rule on the time axis of the recurrence.

    Attributes:
        first: The time at which the count is 0.
        last: The time of the last update, or infinity.
        get_count: The count at a time from `first` on. It is constant from `last` on.
        get_next_update: For a rule that updates after all others and not at every time: its next update.
    """

    rule: UpdateRule
    first: float
    last: float
    get_count: Callable[[float], float]
    get_next_update: Callable[[float], float] | None = None


class Recurrence:
    """The factor at each time, after all of `stages` have updated it in order.

    The factor is stored at the times where the set of active stages changes, and a later one is computed from
    there in closed form. The result is therefore independent of the order of the queries.
    """

    def __init__(self, stages: Sequence[Stage]) -> None:
        self._stages = sorted(stages, key=lambda stage: stage.get_next_update is not None)
        self._times = array("d", [0])
        self._factors = array("d", [_apply_stages(stages, 1.0, -1, 0)])
        self._next_time = self._find_next_time(0)

    def evaluate(self, time: float) -> float:
        """Return the factor at `time`."""
        times = self._times
        factors = self._factors
        while self._next_time <= time:
            factors.append(_apply_stages(self._stages, factors[-1], times[-1], self._next_time))
            times.append(self._next_time)
            self._next_time = self._find_next_time(self._next_time)
        index = bisect_right(times, time) - 1
        return _apply_stages(self._stages, factors[index], times[index], time)

    def _find_next_time(self, time: float) -> float:
        """Return the latest time that one closed-form update from `time` can reach."""
        candidates = [inf]
        active = []
        for stage in self._stages:
            if time >= stage.last:
                continue
            if time < stage.first:
                candidates.append(stage.first - 1 if time < stage.first - 1 else stage.first)
            elif stage.get_next_update is not None:
                candidates.append(stage.get_next_update(time))
            else:
                candidates.append(stage.last)
                active.append(stage.rule)
        if len(active) > 1 and not all(rule.commutes for rule in active):
            return time + 1
        return min(candidates)


def _apply_stages(stages: Sequence[Stage], factor: float, before: float, after: float) -> float:
    for rule, first, last, get_count, _ in stages:
        if after < first or before >= last:
            continue
        if before < first:
            factor = rule.initialize(factor)
            start_count = 0.0
        else:
            start_count = get_count(before)
        end_count = get_count(after)
        if end_count > start_count:
            factor = rule.advance(factor, start_count, end_count)
    return 0.0 if -_ROUNDING_ERROR < factor < 0 else factor
