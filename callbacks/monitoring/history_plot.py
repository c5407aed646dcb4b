"""Draws histories with matplotlib."""

from __future__ import annotations

import os
import textwrap
from collections.abc import Container, Mapping, Sequence
from itertools import groupby
from operator import attrgetter
from typing import Any, Literal, NamedTuple

import numpy as np

from ...core.utils import plotting
from ...core.utils.errors import escape_text
from .history_summary import Event, downsample, label_events, list_events, needs_log_scale, select_metrics
from .recording.data import HistoryData

_WIDTH_INCHES = 8
_LEGEND_LINE_INCHES = 0.18
_LEGEND_COLUMNS = 105
"""The characters that fit on one line of a legend."""
_AXIS_LABEL_COLUMNS = 15
_TITLE_COLUMNS = 75
_LETTER_SPACING = 0.025
"""The least distance between two letters, as a fraction of the axis."""
_MAX_POINTS = 4000
_MAX_MARKER_POINTS = 100
_MAX_EVENT_LINES = 60
_SMOOTHED_POINTS = 400
_MAX_SPIKE_RATIO = 100
_UNBOUNDED_SUFFIXES = ("loss", "norm", "perplexity")
"""Metrics that a spike can raise by orders of magnitude."""
_KIND_COLOURS = ("C1", "C3", "C2", "C4", "C5", "C6", "C8", "C9")


class _LegendEntry(NamedTuple):
    colour: str
    text: str


def plot_histories(
    histories: Mapping[str, HistoryData],
    path: str | os.PathLike[str] | None = None,
    *,
    log: bool = False,
) -> Any:
    """Draw the training loss, the rate and the metrics of each history. Returns the matplotlib figure.

    Args:
        histories: The data of each run, by its label.
        path: A file to save the figure to.
        log: Draw the rate on a logarithmic scale.
    """
    runs = [data.exclude_sweep() for data in histories.values()]
    has_loss = any(np.isfinite(data.loss.values).any() for data in runs)
    metric_names = select_metrics(runs)
    labelled_events, letters = label_events(runs)
    event_colours = [
        _choose_event_colours(events, index, len(runs)) for index, events in enumerate(labelled_events)
    ]
    run_entries = [
        _LegendEntry(f"C{index}", _shorten(label, _LEGEND_COLUMNS)) for index, label in enumerate(histories)
    ]
    event_entries = _describe_events(labelled_events, event_colours, letters)
    run_columns = max(1, _LEGEND_COLUMNS // (10 + max((len(each.text) for each in run_entries), default=0)))
    legend_lines = len(runs) // run_columns + sum(1 + entry.text.count("\n") for entry in event_entries)

    heights = ([2.6, 1.8] if has_loss else [3.4]) + [1.3] * len(metric_names)
    figure = plotting.create_blank_figure(
        (_WIDTH_INCHES, sum(heights) + 0.5 + _LEGEND_LINE_INCHES * legend_lines)
    )
    panels = list(figure.subplots(len(heights), sharex=True, squeeze=False, height_ratios=heights).flat)
    titles = ["training loss"] * has_loss + ["applied learning rate", *metric_names]
    for index, (axes, title) in enumerate(zip(panels, titles, strict=True)):
        text = _shorten(title, _TITLE_COLUMNS)
        fits_axis = index <= has_loss or len(text) <= _AXIS_LABEL_COLUMNS
        plotting.label_axes(axes, "step", text if fits_axis else "", "" if fits_axis else text).label_outer()
    rate_axes, *metric_panels = panels[has_loss:]

    if has_loss:
        _draw_losses(panels[0], runs)
    for axes, name in zip(metric_panels, metric_names, strict=True):
        _draw_metric(axes, runs, name)
    for index, data in enumerate(runs):
        _draw_rate(rate_axes, data, f"C{index}")
        default_colour = "0.6" if len(runs) == 1 else f"C{index}"
        colours = {
            each.step: event_colours[index].get(each.kind, default_colour)
            for each in reversed(list_events(data))
        }
        _draw_event_lines(rate_axes, colours, {event.step for event in labelled_events[index]})
        if has_loss or len(colours) > _MAX_EVENT_LINES:
            _draw_event_markers(panels[0], colours)
    if log:
        rate_axes.set_yscale("log", nonpositive="mask")
    else:
        rate_axes.set_ylim(bottom=0)
    rate_axes.locator_params("x", nbins=7, integer=True, steps=[1, 2, 5, 10])
    rate_axes.xaxis.set_major_formatter("{x:,.0f}")
    _draw_letters(panels[0], letters)
    _draw_legend(figure, run_entries if len(runs) > 1 else [], "outside upper center", "-", run_columns)
    _draw_legend(figure, event_entries, "outside lower center", ":", 1)
    figure.align_ylabels()
    if path is not None:
        figure.savefig(path, dpi=110)
    return figure


def smooth_losses(losses: Any) -> tuple[Any, Any]:
    """Indices into the array `losses`, and the median of the finite values in a window around each.

    A spike does not move a median. The window is narrower at the start, where the loss falls steeply.
    """
    finite_indices = np.flatnonzero(np.isfinite(losses))
    values = losses[finite_indices]
    centres = np.unique(np.linspace(0, len(values) - 1, min(len(values), _SMOOTHED_POINTS)).astype(int))
    radii = np.minimum(centres, max(3, len(values) // 60))
    windows = (
        values[centre - radius : centre + radius + 1] for centre, radius in zip(centres, radii, strict=True)
    )
    return finite_indices[centres], np.array([np.median(window) for window in windows])


def _draw_losses(axes: Any, runs: Sequence[HistoryData]) -> None:
    raw_values: list[float] = []
    smoothed_values: list[float] = []
    for index, data in enumerate(runs):
        losses = np.array(data.loss)
        raw_indices = np.array(downsample(data.loss, _MAX_POINTS), int)
        indices, medians = smooth_losses(losses)
        colour = f"C{index}"
        axes.plot(data.first_step + raw_indices, losses[raw_indices], color=colour, alpha=0.4, linewidth=0.9)
        axes.plot(data.first_step + indices, medians, color=colour, zorder=3)
        raw_values += losses[raw_indices].tolist()
        smoothed_values += medians.tolist()
    if needs_log_scale(raw_values):
        axes.set_yscale("log")
        if max(raw_values) > (limit := max(smoothed_values) * _MAX_SPIKE_RATIO):
            axes.set_ylim(min(raw_values) / 1.5, limit)


def _draw_rate(axes: Any, data: HistoryData, colour: str) -> None:
    indices = downsample(data.lr, _MAX_POINTS)
    steps = [data.first_step + index for index in indices]
    rates = [data.lr[index] for index in indices]
    style = "steps-post" if len(indices) == len(data.lr) else "default"
    end = [step + 1 for step in steps[-1:]]  # a step's rate applies until the next step
    axes.plot(steps + end, rates + rates[-1:], color=colour, drawstyle=style)


def _draw_metric(axes: Any, runs: Sequence[HistoryData], name: str) -> None:
    drawn_values: list[float] = []
    for run_index, data in enumerate(runs):
        values = data.metrics.get(name, [])
        indices = downsample(values, _MAX_POINTS)
        steps = [data.metric_steps[name][index] for index in indices]
        selected_values = [values[index] for index in indices]
        style = {"marker": "."} if len(values) <= _MAX_MARKER_POINTS else {"linewidth": 0.7, "alpha": 0.7}
        axes.plot(steps, selected_values, color=f"C{run_index}", **style)
        drawn_values += selected_values
    if name.endswith(_UNBOUNDED_SUFFIXES) and needs_log_scale(drawn_values):
        axes.set_yscale("log")


def _choose_event_colours(events: Sequence[Event], run_index: int, run_count: int) -> dict[str, str]:
    """The colour of each labelled kind of event. With several runs, a colour identifies the run."""
    kinds = dict.fromkeys(event.kind for event in events)
    if run_count > 1:
        return dict.fromkeys(kinds, f"C{run_index}")
    return {kind: _KIND_COLOURS[index % len(_KIND_COLOURS)] for index, kind in enumerate(kinds)}


def _draw_event_lines(axes: Any, colours: Mapping[int, str], labelled_steps: Container[int]) -> None:
    """Draw a line at each step of `colours`, or if there are many only at `labelled_steps`."""
    for step, colour in colours.items():
        if step in labelled_steps or len(colours) <= _MAX_EVENT_LINES:
            line_width = 1.3 if step in labelled_steps else 0.7
            axes.axvline(step, color=colour, linestyle=":", linewidth=line_width, zorder=1)


def _draw_event_markers(axes: Any, colours: Mapping[int, str]) -> None:
    """Mark each step of `colours` on the top edge. A line would hide the spike that caused the event."""
    spacing = 1 + max(colours, default=0) // _MAX_POINTS
    distinct = {step - step % spacing: colour for step, colour in colours.items()}
    style = {"s": 22, "marker": "v", "linewidths": 0, "clip_on": False, "zorder": 4}
    axes.scatter(
        [*distinct],
        [1] * len(distinct),
        c=[*distinct.values()],
        transform=axes.get_xaxis_transform(),
        **style,
    )


def _draw_letters(axes: Any, letters: Mapping[int, str]) -> None:
    """Draw each letter above its step, or beside that and joined to it where it would overlap another."""
    left, right = axes.get_xlim()
    anchors = [(step - left) / (right - left) for step in letters]
    positions = list(anchors)
    for index in range(1, len(positions)):
        positions[index] = max(positions[index], positions[index - 1] + _LETTER_SPACING)
    limit = 1.0
    for index in reversed(range(len(positions))):
        positions[index] = min(positions[index], limit)
        limit = positions[index] - _LETTER_SPACING
    for letter, anchor, position in zip(letters.values(), anchors, positions, strict=True):
        axes.text(position, 1.05, letter, transform=axes.transAxes, ha="center", va="bottom")
        connector = {"arrowstyle": "-", "color": "0.5", "linewidth": 0.7, "shrinkA": 0, "shrinkB": 0}
        axes.annotate("", (anchor, 1), (position, 1.05), xycoords="axes fraction", arrowprops=connector)


def _describe_events(
    events: Sequence[Sequence[Event]], colours: Sequence[Mapping[str, str]], letters: Mapping[int, str]
) -> list[_LegendEntry]:
    entries = []
    for run_events, run_colours in zip(events, colours, strict=True):
        for step, group in groupby(run_events, attrgetter("step")):
            same_step = list(group)
            if step in letters:
                text = "; ".join(escape_text(event.text) for event in same_step)
                lines = textwrap.wrap(
                    f"{letters[step]}   step {step:,}: {text}",
                    _LEGEND_COLUMNS,
                    subsequent_indent=" " * 6,
                    max_lines=3,
                )
                entries.append(_LegendEntry(run_colours[same_step[0].kind], "\n".join(lines)))
    return sorted(entries, key=attrgetter("text"))


def _draw_legend(
    figure: Any,
    entries: Sequence[_LegendEntry],
    location: str,
    line_style: Literal["-", ":"],
    column_count: int,
) -> None:
    from matplotlib.lines import Line2D

    if entries:
        handles = [Line2D([], [], color=entry.colour, linestyle=line_style) for entry in entries]
        texts = [entry.text for entry in entries]
        legend = figure.legend(
            handles, texts, loc=location, ncols=column_count, frameon=False, fontsize="small"
        )
        for text in legend.get_texts():
            text.set_parse_math(False)


def _shorten(text: str, max_length: int) -> str:
    """`text` with control characters escaped, and its middle elided if it exceeds `max_length`."""
    text = escape_text(text)
    half = (max_length - 3) // 2
    return text if len(text) <= max_length else f"{text[:half]}...{text[-half:]}"
