"""`epochend list`."""

from __future__ import annotations

import argparse
import inspect
import re
from collections.abc import Iterator
from typing import NamedTuple

from ...core.utils.errors import format_suggestion
from . import plugins


class _Entry(NamedTuple):
    heading: str
    name: str
    signature: str
    description: str


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Describe the subcommand's arguments."""
    parser.add_argument(
        "word",
        metavar="WORD",
        nargs="?",
        help="one name, to explain it in full; or a part of names or headings, such as cos or torch",
    )
    plugins.add_arguments(parser)


def run(args: argparse.Namespace) -> int:
    """Print the names that match, under their headings."""
    from .console import Console

    plugins.import_modules(args)
    entries = list(_iterate_entries())
    word = args.word or ""
    exact = [entry for entry in entries if word and entry.name == word]
    matches = exact or [entry for entry in entries if word.lower() in f"{entry.heading} {entry.name}".lower()]
    if not matches:
        hint = format_suggestion(word, [entry.name for entry in entries])
        raise ValueError(f"Nothing is called {word!r:.80}.{hint}")
    console = Console()
    heading = None
    for entry in matches:
        if entry.heading != heading:
            if heading:
                console.print_line()
            heading = entry.heading
            console.print_line(heading, "bold underline")
        console.print_line((entry.name or '""') + entry.signature, "bold", indent=2)
        for line in entry.description.splitlines()[: None if exact else 1]:
            console.print_line(line.strip(), indent=8 if line.startswith(" ") else 6)
    return 0


def _iterate_entries() -> Iterator[_Entry]:
    from ...core import schedules
    from ...core.schedules.registry import find_builder
    from ...core.utils.introspection import get_keyword_parameters
    from ..config import registry

    headings: dict[registry.Kind, str] = {"callback": "Callbacks", "rule": "Rules, for LRScheduler"}
    for kind, heading in headings.items():
        for name in registry.get_names(kind):
            cls = registry.find_class(name, kind)
            parameters = [
                each.replace(annotation=each.empty) for each in get_keyword_parameters(cls).values()
            ]
            yield _Entry(heading, name, str(inspect.Signature(parameters)), _unwrap_docstring(cls))
    for name in schedules.names():
        _, source, signature, _ = schedules.describe(name)
        heading = "Schedules" + {"epochend": "", "registered": ", registered"}.get(source, f" of {source}")
        yield _Entry(heading, name, signature, _unwrap_docstring(find_builder(name).function))


def _unwrap_docstring(documented: object) -> str:
    """Return the docstring with one line for each paragraph or argument, to be wrapped to any width."""
    text = inspect.cleandoc(documented.__doc__ or "")
    return re.sub(r"(?<!\n)\n(?!\n| {4}\S+: ) *", " ", text)
