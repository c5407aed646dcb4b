"""Prints histories: charts, and a table of each one's phases, peak, changes and end."""

from __future__ import annotations

import math
import sys
from bisect import bisect_right
from collections.abc import Callable, Container, Mapping, Sequence
from operator import itemgetter
from typing import Any

from ..monitoring.history import History
from ..monitoring.history_summary import get_end_event, label_events
from ..monitoring.recording.data import HistoryData
from ..simulation.result import Phase, Preview
from .chart import COLOURS, get_curve_symbol, render_charts
from .console import Console
from .state_summary import format_change, format_count

_MAX_ROWS = 10


def show_histories(histories: Mapping[str, History], *, log: bool = False) -> None:
    """Print one chart of all `histories` and a table for each. A letter links a chart line to its rows."""
    console = Console()
    runs = [history.data.exclude_sweep() for history in histories.values()]
    _, letters = label_events(runs)
    sys.stdout.write(render_charts(runs, letters, console, log=log))
    for index, ((label, history), data) in enumerate(zip(histories.items(), runs, strict=True)):
        symbol = get_curve_symbol(index, len(histories), console)
        title = f"{symbol * 3} {label}" if symbol and len(histories) > 1 else label
        console.print_line()
        console.print_line(f"{title}: {_format_length(history)}", f"bold {COLOURS[index % len(COLOURS)]}")
        if rows := _create_timeline(data, history.phases if isinstance(history, Preview) else [], letters):
            console.print_table(rows, ["step", "epoch", "rate", "", "event"], numeric_column_count=3)
        if isinstance(history, Preview):
            if history.left_out:
                console.print_line(f"Left out of the preview: {', '.join(history.left_out)}", "dim", indent=2)
        elif latest := [f"{name} {values[-1]:.4g}" for name, values in history.metrics.items()]:
            console.print_line(f"Latest metrics: {', '.join(latest)}", indent=2)


def _format_length(history: History) -> str:
    end_step = history.data.end_step
    epoch_count = sum(start < end_step for start in history.epoch_starts.values())
    text = format_count(len(history.lr), "step")
    if epoch_count > 1:
        text += f" in {format_count(epoch_count, 'epoch')}"
    if (sweep_end := history.data.sweep_end) is not None:
        text += f", with a learning-rate sweep until step {sweep_end:,}"
    return f"{text}, from step {history.first_step:,}" if history.first_step else text


def _create_timeline(
    data: HistoryData, phases: Sequence[Phase], letters: Mapping[int, str]
) -> list[list[str]]:
    first_step = data.first_step
    rates = data.lr.values
    # A resumed run starts inside a phase.
    phase_texts = {
        max(step, first_step): f"{name} starts" if step >= first_step else f"in {name}"
        for step, name in phases
    }
    events = [(step, "", text) for step, text in _abridge(list(phase_texts.items()), "phases", itemgetter(1))]
    changes = _abridge(data.changes, "changes", format_change, letters)
    events += [(step, letters.get(step, ""), text) for step, text in changes]
    if rates and not math.isnan(peak := max(rates)):
        events += [
            (first_step + rates.index(peak), "", "peak"),
            (first_step + len(rates) - 1, "", "last step"),
        ]
    if end_event := get_end_event(data):
        events.append((end_event.step, letters.get(end_event.step, ""), end_event.text))
    epochs = list(data.epoch_starts)
    epoch_starts = list(data.epoch_starts.values())
    rows = []
    for step, letter, text in sorted(events, key=itemgetter(0)):
        is_recorded = 0 <= step - first_step < len(rates)
        epoch = f"{epochs[max(bisect_right(epoch_starts, step) - 1, 0)]:,}" if is_recorded and epochs else ""
        rows.append(
            [f"{step:,}", epoch, f"{rates[step - first_step]:.4g}" if is_recorded else "", letter, text]
        )
    return rows


def _abridge(
    items: Sequence[Any], noun: str, format_item: Callable[[Any], str], required_steps: Container[int] = ()
) -> list[tuple[int, str]]:
    """The step and text of each item. Of many, only the first and last few and those at `required_steps`."""
    half = _MAX_ROWS // 2
    middle = items[half:-half] if len(items) > _MAX_ROWS + 1 else []
    required = [item for item in middle if item[0] in required_steps]
    shown = [*items[:half], *required, *items[-half:]] if middle else items
    rows = [(item[0], format_item(item)) for item in shown]
    if hidden_count := len(items) - len(shown):
        rows.append((middle[0][0], f"... {hidden_count:,} more {noun} from here on"))
    return rows
