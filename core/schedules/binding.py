"""Binds a schedule to a run's parameter groups."""

from __future__ import annotations

from dataclasses import replace
from typing import NamedTuple

from .base import Curve, ParamGroup, Run, Schedule
from .builder import GroupDependence, create_schedule_segment, get_build_result
from .curves import shapes
from .curves.boundaries import Boundary


class GroupCurve(NamedTuple):
    """A curve and the positions of its groups among the schedule's. `None` selects all of them."""

    curve: Curve
    indices: list[int] | None


def get_peak_rates(schedule: Schedule, declared: list[float]) -> list[float]:
    """Return the rates that the factors of `schedule` multiply, given its groups' `declared` rates.

    Raises:
        ValueError: An argument has a value for each group, but for another number of groups.
    """
    _check_group_count(schedule, len(declared))
    result = get_build_result(schedule)
    if result.group_rates:
        return list(result.group_rates) * (len(declared) // len(result.group_rates))
    largest = max(declared)
    if result.rate is None or result.rate == largest:
        return list(declared)
    return [result.rate * (rate / largest) if largest else result.rate for rate in declared]


def bind_groups(schedule: Schedule, run: Run, rates: list[float]) -> list[GroupCurve]:
    """Bind `schedule` once for each set of groups that share a curve. `rates` are the groups' peak rates.

    Raises:
        ValueError: The run cannot supply a duration, or a list does not have a value for each group.
    """
    _check_group_count(schedule, len(rates))
    run = replace(run, lr=max(rates))
    dependence = get_build_result(schedule).dependence
    partition: dict[float, list[int]] = {}
    if dependence is not GroupDependence.NONE:
        for index, rate in enumerate(rates):
            partition.setdefault(rate if dependence is GroupDependence.RATE else index, []).append(index)
    if len(partition) < 2:
        return [GroupCurve(bind_schedule(schedule, run), None)]
    groups = [(ParamGroup(indices[0], rates[indices[0]]), indices) for indices in partition.values()]
    return [
        GroupCurve(bind_schedule(schedule, replace(run, group=group)), indices) for group, indices in groups
    ]


def bind_schedule(schedule: Schedule, run: Run) -> Curve:
    """Bind `schedule` so that it starts at `run.start_step`. Earlier steps have the value of that step."""
    start = run.start_step
    if not start:
        return schedule.bind(run)
    run = replace(run, length=replace(run.length, start_step=start), start_step=0)
    segment = create_schedule_segment(schedule, run, Boundary("steps", start)).to_step_clock(run)
    return segment.map_shapes(lambda shape: shapes.clamped(shape, start)).to_curve(run)


def _check_group_count(schedule: Schedule, group_count: int) -> None:
    for count in get_build_result(schedule).group_counts - {group_count}:
        raise ValueError(
            f"{schedule!r} has a list of {count} values, one for each parameter group, but it is applied to "
            f"{group_count} groups. Give one value or {group_count}, or select the groups with groups=."
        )
