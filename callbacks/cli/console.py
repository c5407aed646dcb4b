"""Prints text and tables. Their contents are never parsed as markup, and only a terminal gets colour."""

from __future__ import annotations

import sys
from collections.abc import Iterable, Sequence
from textwrap import wrap

import rich.console
from rich.table import Table
from rich.text import Text

from ...core.utils.errors import escape_text

_MAX_CELL_LENGTH = 600
_HANGING_INDENT = 8


class Console:
    """Standard output and its capabilities."""

    def __init__(self) -> None:
        self._console = rich.console.Console(markup=False, emoji=False, highlight=False)
        self.width = self._console.width
        self.has_colour = self._console.color_system is not None and not self._console.no_color
        self.is_ascii_only = self._console.options.ascii_only

    def print_line(self, text: str = "", style: str = "", indent: int = 0) -> None:
        """Print a wrapped paragraph. With a `style` it is a heading, and has a hanging indent."""
        lines = wrap(
            escape_text(text),
            self.width,
            initial_indent=" " * indent,
            subsequent_indent=" " * (indent + _HANGING_INDENT * bool(style)),
        )
        self._print(Text("\n".join(lines), style))

    def print_path(self, prefix: str, path: str, style: str = "") -> None:
        """Print `prefix` and `path` on one line, however long, so that the path can be copied."""
        self._print(Text(escape_text(prefix + path), style), wraps=False)

    def print_table(
        self, rows: Iterable[Sequence[str]], header: Sequence[str] = (), numeric_column_count: int = 0
    ) -> None:
        """Print `rows`, with the first `numeric_column_count` columns aligned to the right."""
        cells = [[escape_text(cell[:_MAX_CELL_LENGTH]) for cell in row] for row in rows]
        table = Table(box=None, show_header=bool(header), padding=(0, 0, 0, 2))
        for index, title in enumerate(header or [""] * max(map(len, cells), default=0)):
            is_numeric = index < numeric_column_count
            table.add_column(escape_text(title), justify="right" if is_numeric else "left", overflow="fold")
        for row in cells:
            table.add_row(*row)
        self._print(table)

    def _print(self, renderable: rich.console.RenderableType, *, wraps: bool = True) -> None:
        with self._console.capture() as captured:
            self._console.print(renderable, soft_wrap=not wraps)
        sys.stdout.write("".join(f"{line.rstrip()}\n" for line in captured.get().splitlines()))
