"""Formats a saved state for `epochend inspect`."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from datetime import timedelta
from itertools import zip_longest
from typing import Any

from ...core.durations import parse_duration
from ...core.lr.controller import Change

type Row = tuple[str, str]


def describe_state(state: Mapping[str, Any]) -> list[Row]:
    """The run's position, rates and callbacks, as rows of a title and a text."""
    return [*_describe_position(state), *_describe_rates(state["rates"]), *_describe_callbacks(state)]


def get_planned_steps(state: Mapping[str, Any]) -> int | None:
    """The run's length in steps. With `length=` in another unit, the saved value is only the host's limit."""
    plan = state["plan"]
    return None if plan.get("duration") else plan["steps"]


def has_reached_length(state: Mapping[str, Any]) -> bool:
    """Whether the run has reached its steps, its epochs or its `length=`."""
    position = state["position"]
    plan = state["plan"]
    limits = [(position["step"], plan["steps"]), (position["epoch"], plan["epochs"])]
    if plan.get("duration"):
        duration = parse_duration(plan["duration"], "length")
        limits.append((float(state["clocks"][duration.unit]), duration.amount))
    return any(limit and value >= limit for value, limit in limits)


def format_change(change: Change) -> str:
    """The cause of `change`, and both rates if they differ."""
    if change.new == change.old:
        return change.cause
    return f"{change.cause}: lr {change.old:.4g} to {change.new:.4g}"


def format_count(count: float, unit: str) -> str:
    """Such as "1 step" or "2,000 steps"."""
    return f"{count:,.0f} {unit}{'s' * (count != 1)}"


def _describe_position(state: Mapping[str, Any]) -> Iterator[Row]:
    position = state["position"]
    plan = state["plan"]
    clocks = state["clocks"]
    step = position["step"]
    total = get_planned_steps(state)
    yield "steps done", f"{step:,}" + (f" of {total:,} ({step / total:.0%})" if total else "")
    if position["epoch"] or plan["epochs"]:
        text = f"{position['epoch']:,}" + (f" of {plan['epochs']:,}" if plan["epochs"] else "")
        if position["epoch_open"] and (epoch_steps := step - position["epoch_first_step"]):
            text += f", and {format_count(epoch_steps, 'step')} of the next"
        yield "epochs done", text
    yield from ((unit, f"{float(clocks[unit]):,.0f}") for unit in ("samples", "tokens") if clocks[unit])
    if plan.get("duration"):
        yield "length", str(plan["duration"])
    yield "training time", str(timedelta(seconds=round(float(clocks["seconds"]))))


def _describe_rates(rates: Mapping[str, Any]) -> Iterator[Row]:
    declared = rates.get("replaced") or rates["declared"]
    text = _format_rates(rates["peaks"])
    if rates["peaks"] != declared:
        text += f" (declared as {_format_rates(declared)})"
    yield "learning rate", text
    yield "next applied rate", _format_rates(rates["applied"])
    changes = [f"step {change[0]:,}, {format_change(Change(*change))}" for change in rates["changes"]]
    yield from zip_longest(["latest changes"], changes or ["none"], fillvalue="")


def _describe_callbacks(state: Mapping[str, Any]) -> Iterator[Row]:
    lines = []
    for key, settings in state["settings"]:
        arguments = ", ".join(f"{name}={value}" for name, value in settings.items() if name != "monitor")
        lines.append(f"{key}: {arguments}" if arguments else key)
        callback_state = state["callbacks"].get(key, {})
        if callback_state.get("best") is not None and "bad" in callback_state:
            bad_values = format_count(callback_state["bad"], "value")
            lines.append(f"  best {float(callback_state['best']):.6g}; {bad_values} counted as no better")
    yield from zip_longest(["callbacks"], lines or ["none"], fillvalue="")


def _format_rates(rates: list[float]) -> str:
    return ", ".join(f"{rate:.6g}" for rate in rates)
