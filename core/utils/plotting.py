"""Figures that need no display and leave pyplot's global state alone."""

from __future__ import annotations

from io import BytesIO
from typing import Any


def create_figure(
    xlabel: str, ylabel: str, title: str = "", size: tuple[float, float] = (6.4, 3.2)
) -> tuple[Any, Any]:
    """Return a new matplotlib figure of `size` inches, and its one labelled axes."""
    figure = create_blank_figure(size)
    return figure, label_axes(figure.subplots(), xlabel, ylabel, title)


def create_blank_figure(size: tuple[float, float]) -> Any:
    """Return a new matplotlib figure of `size` inches, with no axes yet."""
    from matplotlib.figure import Figure

    return Figure(figsize=size, layout="constrained")


def label_axes(axes: Any, xlabel: str, ylabel: str, title: str = "") -> Any:
    """Label and style `axes`, and return it. A dollar sign in a label is text, not mathematics."""
    axes.set_xlabel(xlabel, parse_math=False)
    axes.set_ylabel(ylabel, parse_math=False)
    axes.set_title(title, parse_math=False, fontsize="medium")
    axes.grid(alpha=0.25)
    axes.spines[["top", "right"]].set_visible(False)
    return axes


def render_png(figure: Any, dpi: int = 100) -> bytes:
    """Return a figure as the bytes of a PNG file."""
    buffer = BytesIO()
    figure.savefig(buffer, format="png", dpi=dpi)
    return buffer.getvalue()
