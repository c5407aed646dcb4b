"""The schedules of one run, bound to its parameter groups."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple

from ..backends.interfaces.optimizer import OptimizerBackend, Setter
from ..schedules.base import Curve, Run, Schedule
from .lr_scale import get_pending_scales

type StepFunction = Callable[[int], float]


class DeclaredRates(NamedTuple):
    """Each group's rate in the code. Those after `initial_count` were added while the run went on."""

    rates: list[float]
    initial_count: int


def normalize_groups(groups: Sequence[int | str] | int | str | None) -> list[int | str] | None:
    """Return a user's selection of parameter groups as a list."""
    if groups is None:
        return None
    keys = [groups] if isinstance(groups, int | str) else list(groups)
    if not keys or any(type(each) not in (int, str) for each in keys):
        raise ValueError(f'groups must list indices or names, such as [0] or ["head"]; got {groups!r:.100}.')
    return keys


class ScheduleSet:
    """Collects schedules while the callbacks prepare. `bind` then turns them into functions of the step.

    Args:
        backend: The optimizer whose groups they apply to.
    """

    def __init__(self, backend: OptimizerBackend) -> None:
        self._backend = backend
        self.schedules: list[tuple[Schedule, list[int] | None]] = []
        """The schedules of the rate, each with its groups. `None` selects all."""
        self.driven: list[tuple[Schedule, Setter]] = []
        """The schedules of other values."""
        self.initial_override: list[float] | None = None
        self.start_step = 0
        self._resolved_scales: Mapping[int, float] = {}
        self._run: Run | None = None
        self._clear_curves()

    def add_lr_schedule(self, schedule: Schedule, groups: list[int] | None) -> None:
        """Multiply the rate of `groups`, or of all groups, by `schedule`."""
        self.schedules.append((schedule, groups))

    def add_param_schedule(self, schedule: Schedule, setter: Setter) -> None:
        """Call `setter` with the schedule's value before each step."""
        self.driven.append((schedule, setter))

    def set_initial_override(self, factors: Sequence[float] | None) -> None:
        """Start the run with `factors` in place of the schedules' factors."""
        self.initial_override = None if factors is None else list(factors)

    def set_start_step(self, step: int) -> None:
        """Start every schedule at `step`, over the steps that then remain."""
        self.start_step = step

    def set_resolved_scales(self, scales: Mapping[int, float]) -> None:
        """Use these values of `lr_scale`, by group index, in place of a loaded optimizer's."""
        self._resolved_scales = scales

    def get_effective_rates(self, declared: DeclaredRates) -> list[float]:
        """Return the rates that the factors multiply: after absolute rates of schedules, and `lr_scale`."""
        if not self.schedules:
            return list(declared.rates)
        scales = get_pending_scales(self._backend, declared.rates, self._resolved_scales)
        return [rate * scale for rate, scale in zip(self._get_unscaled_rates(declared), scales, strict=True)]

    def bind(self, run: Run, declared: DeclaredRates) -> None:
        """Resolve every schedule for `run`."""
        from ..schedules.binding import bind_groups, bind_schedule  # slow to import

        self._run = run
        self._clear_curves()
        run = replace(run, start_step=self.start_step)
        rates = self._get_unscaled_rates(declared)
        common = []
        for schedule, groups in self.schedules:
            indices = range(len(rates)) if groups is None else groups
            bound = bind_groups(schedule, run, [rates[index] for index in indices])
            for curve, positions in bound:
                selected = groups if positions is None else [indices[position] for position in positions]
                self.bound.append(curve)
                if selected is None:
                    common.append(curve.at)
                else:
                    self.group_factors.append((curve.at, selected))
                for name, function in curve.params.items():
                    setter = self._backend.create_setter(name, selected, spare_zeros=False)
                    self.setters.append((function, setter))
            if len(indices) == len(rates):
                self._covering_curves.append([each.curve for each in bound])
        self.common_factor = _create_product(common)
        for schedule, setter in self.driven:
            curve = bind_schedule(schedule, run)
            self.bound.append(curve)
            self.setters.append((curve.at, setter))

    def rebind(self, declared: DeclaredRates) -> None:
        """Resolve the schedules again after a group was added, since a curve may depend on its group."""
        if self._run is not None and self.schedules:
            self.bind(self._run, declared)

    def get_factors(self, step: int, group_count: int) -> list[float]:
        """Return each group's factor at `step`."""
        factors = [self.common_factor(step)] * group_count
        for function, indices in self.group_factors:
            factor = function(step)
            for index in indices:
                factors[index] *= factor
        return factors

    def stays_zero(self, step: int) -> bool:
        """Return whether a schedule of all groups has ended, and is 0 from `step` on."""
        return any(all(curve.stays_zero(step) for curve in curves) for curves in self._covering_curves)

    def get_zero_check_step(self) -> float:
        """Return the first step at which `stays_zero` may be true."""
        return min(
            (max(map(_get_zero_check_step, curves)) for curves in self._covering_curves), default=math.inf
        )

    def _clear_curves(self) -> None:
        self.bound: list[Curve] = []
        self.common_factor = _create_product([])
        """The factor of every group."""
        self.group_factors: list[tuple[StepFunction, list[int]]] = []
        """Further factors, each with its groups."""
        self.setters: list[tuple[StepFunction, Setter]] = []
        self._covering_curves: list[list[Curve]] = []
        """The curves of each schedule that applies to all groups."""

    def _get_unscaled_rates(self, declared: DeclaredRates) -> list[float]:
        """A group that was added mid-run keeps the rate that it was given."""
        from ..schedules.binding import get_peak_rates  # slow to import

        rates = list(declared.rates)
        owners: dict[int, Schedule] = {}
        for schedule, groups in self.schedules:
            if schedule.rate is None:
                continue
            indices = range(declared.initial_count) if groups is None else groups
            peaks = get_peak_rates(schedule, [declared.rates[index] for index in indices])
            for index, peak in zip(indices, peaks, strict=True):
                if index in owners:
                    raise ValueError(
                        f"{owners[index]!r} and {schedule!r} both name an absolute rate, and only one can "
                        "replace the optimizer's. Make one of them a schedule of factors."
                    )
                owners[index] = schedule
                rates[index] = peak
        return rates


def _get_zero_check_step(curve: Curve) -> float:
    if curve.clocks:
        return 0
    return math.inf if curve.zero_from is None else curve.zero_from


def _create_product(functions: list[StepFunction]) -> StepFunction:
    if len(functions) == 1:
        return functions[0]
    return partial(_multiply_factors, functions) if functions else lambda step: 1.0


def _multiply_factors(functions: list[StepFunction], step: int) -> float:
    return math.prod([function(step) for function in functions])
