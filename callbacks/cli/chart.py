"""Draws line charts in the terminal."""

from __future__ import annotations

import math
import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import plotext

from ..monitoring.history_summary import downsample, needs_log_scale
from ..monitoring.recording.data import HistoryData
from .console import Console

type _Points = list[tuple[int, float]]

COLOURS = ("blue", "magenta", "green", "red", "cyan", "yellow")
_SYMBOLS = "*o+x#@"
_RATE_HEIGHT = 18
_LOSS_HEIGHT = 15
_FRAME_HEIGHT = 5
"""The lines of the title, the borders, the tick labels and the axis label."""
_TICK_LABEL_WIDTH = 8
_MIN_WIDTH = 30
_MAX_WIDTH = 120


class _Axis(NamedTuple):
    minimum: float
    maximum: float
    tick_interval: float
    tick_format: str


def get_curve_symbol(index: int, curve_count: int, console: Console) -> str | None:
    """The character that draws curve `index`, or `None` if block characters and colour can."""
    needs_symbol = console.is_ascii_only or (curve_count > 1 and not console.has_colour)
    return _SYMBOLS[index % len(_SYMBOLS)] if needs_symbol else None


def render_charts(
    histories: Sequence[HistoryData], letters: Mapping[int, str], console: Console, *, log: bool
) -> str:
    """A chart of the losses and one of the rates, each only if it has a point.

    Args:
        histories: One curve is drawn for each.
        letters: A vertical line is drawn at each of these steps, with its letter.
        console: The output whose width and capabilities apply.
        log: Draw the rates on a logarithmic scale.
    """
    width = min(max(console.width, _MIN_WIDTH), _MAX_WIDTH)
    losses = [_select_points(data.loss, data.first_step, 4 * width) for data in histories]
    rates = [_select_points(data.lr, data.first_step, 4 * width) for data in histories]
    steps = [step for curve in rates for step, _ in curve]
    if not steps:
        return ""
    first_step = min(steps)
    last_step = max(*steps, *letters, first_step + 1)
    x_axis = _Axis(first_step, last_step, _round_interval(last_step - first_step, width // 12, 1), "{:,.0f}")
    is_loss_log = needs_log_scale([loss for curve in losses for _, loss in curve])
    return _render_chart(
        "training loss", losses, x_axis, letters, console, (width, _LOSS_HEIGHT), is_loss_log
    ) + _render_chart("applied learning rate", rates, x_axis, letters, console, (width, _RATE_HEIGHT), log)


def _render_chart(
    title: str,
    curves: list[_Points],
    x_axis: _Axis,
    letters: Mapping[int, str],
    console: Console,
    size: tuple[int, int],
    log: bool,
) -> str:
    if log:
        curves = [[(step, math.log10(value)) for step, value in curve if value > 0] for curve in curves]
    if not any(curves):
        return ""
    width, height = size
    y_axis = _create_value_axis([value for curve in curves for _, value in curve], height // 3, log)
    plotext.terminal.limit(False, False)
    figure = plotext.figure
    figure.clear()
    figure.theme("colorless")
    figure.plot_size(width, height)
    figure.title(title + " (log scale)" * log)
    figure.label("step", "x")
    for step in letters:
        figure.draw(figure.segment([step, step], [y_axis.minimum, y_axis.maximum], marker=":"))
    for index, curve in enumerate(curves):
        if curve:
            colour = COLOURS[index % len(COLOURS)].replace("yellow", "orange")  # plotext's name for it
            symbol = get_curve_symbol(index, len(curves), console) or "hd"
            marker = plotext.marker(symbol, plotext.pixel(foreground=colour))
            figure.draw(figure.signal(*map(list, zip(*curve, strict=True)), marker=marker).lines())
    _draw_letters(figure, letters, x_axis, y_axis, (width - _TICK_LABEL_WIDTH - 2, height - _FRAME_HEIGHT))
    _apply_axis(figure.ruler("x"), x_axis)
    _apply_axis(figure.ruler("y"), y_axis)
    text: str = figure.build().string(colorless=not console.has_colour)
    if console.is_ascii_only:
        text = re.sub(r"[^\x00-\x7f]", "+", text.replace("─", "-").replace("│", "|"))
    return "".join(f"{line.rstrip()}\n" for line in text.splitlines())


def _draw_letters(
    figure: Any, letters: Mapping[int, str], x_axis: _Axis, y_axis: _Axis, canvas_size: tuple[int, int]
) -> None:
    """Draw each letter in the top row, or one row below the previous letter if they may share a column."""
    column_count, row_count = canvas_size
    column_width = (x_axis.maximum - x_axis.minimum) / (column_count - 1)
    row_height = (y_axis.maximum - y_axis.minimum) / (row_count - 1)
    previous_step = -math.inf
    row = 0
    for step, letter in letters.items():
        row = (row + 1) % row_count if step - previous_step < column_width else 0
        previous_step = step
        marker = plotext.marker(letter, plotext.pixel(style="bold"))
        figure.draw(figure.signal([step], [y_axis.maximum - row * row_height], marker=marker))


def _select_points(values: Sequence[float], first_step: int, max_points: int) -> _Points:
    return [(first_step + index, values[index]) for index in downsample(values, max_points)]


def _create_value_axis(values: Sequence[float], max_ticks: int, log: bool) -> _Axis:
    """An axis that ends at ticks. With `log` the values are exponents; without it the axis includes 0."""
    minimum = min(values) if log else min(0, *values)
    maximum = max(values) if log or any(values) else 1
    interval = _round_interval(maximum - minimum, max_ticks, int(log))
    minimum = interval * math.floor(minimum / interval)
    maximum = minimum + interval * max(1, math.ceil((maximum - minimum) / interval - 1e-9))
    return _Axis(minimum, maximum, interval, "1e{:.0f}" if log else "{:.3g}")


def _round_interval(span: float, max_ticks: int, min_interval: float) -> float:
    """The distance between ticks: 1, 2 or 5 times a power of ten."""
    exact = max(span / max_ticks, min_interval, 1e-300)
    unit = 10.0 ** math.floor(math.log10(exact))
    return next(unit * multiple for multiple in (1, 2, 5, 10, 20) if unit * multiple >= exact * 0.999)


def _apply_axis(ruler: Any, axis: _Axis) -> None:
    minimum, maximum, interval, tick_format = axis
    multiples = range(math.ceil(minimum / interval - 1e-9), math.floor(maximum / interval + 1e-9) + 1)
    ticks = [min(multiple * interval, maximum) for multiple in multiples]
    ruler.lim(minimum, maximum).ticks(ticks, [tick_format.format(tick) for tick in ticks])
