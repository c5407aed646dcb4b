"""The option that lets plans name the user's own callbacks and schedules."""

from __future__ import annotations

import argparse
import os
import sys
from importlib import import_module


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Add `--import`."""
    parser.add_argument(
        "--import",
        dest="modules",
        metavar="MODULE",
        action="append",
        default=[],
        help="first run a module of yours that registers callbacks or schedules (may be repeated)",
    )


def import_modules(args: argparse.Namespace) -> None:
    """Import those modules. Only then is the working directory searched for code."""
    if args.modules:
        sys.path.append(os.getcwd())
    for module in args.modules:
        import_module(module.removesuffix(".py"))
