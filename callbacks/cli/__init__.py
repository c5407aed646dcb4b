"""The `epochend` command. Each subcommand is a module with `add_arguments(parser)` and `run(args)`."""

from __future__ import annotations

import argparse
import io
import os
import sys
from collections.abc import Sequence
from typing import Any

from ...core.utils.errors import TrainingAborted, escape_text
from . import inspect, list_names, preview, steer

_COMMANDS = {
    "preview": (preview, "Show the rates that a plan will apply, with no training."),
    "inspect": (inspect, "Show a run's status, best step, rates and events, or compare several runs."),
    "list": (list_names, "Show the callbacks and schedules that a plan can name, with their arguments."),
    "steer": (steer, "Change the rate of a live run, or make it save or stop."),
}
_EXIT_FAILED = 1
_EXIT_INTERRUPTED = 130
_EXIT_PIPE_CLOSED = 141


class _VersionAction(argparse.Action):
    """Reads the version only when requested, because that doubles the start-up time."""

    def __call__(self, parser: argparse.ArgumentParser, *args: Any, **kwargs: Any) -> None:
        from importlib.metadata import version

        print("epochend", version("epochend"))
        parser.exit()


def main(argv: Sequence[str] | None = None) -> int:
    """Run the command, and return its exit code."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        try:
            args = _create_parser().parse_args(argv)
            code: int = _COMMANDS[args.command][0].run(args)
            return code
        finally:
            sys.stdout.flush()
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # Python flushes again as it exits
        return _EXIT_PIPE_CLOSED
    except KeyboardInterrupt:
        return _EXIT_INTERRUPTED
    except (ValueError, TypeError, OSError, ImportError, TrainingAborted) as error:
        print(f"epochend: {escape_text(_format_error(error))}", file=sys.stderr)
        return _EXIT_FAILED


def _format_error(error: Exception) -> str:
    if isinstance(error, OSError) and error.filename is not None:
        return f"{error.filename}: {error.strerror}."
    return str(error)


def _create_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        "epochend",
        description="Preview, inspect and steer the learning rate of a training run.",
        epilog="Each command has its own --help. Exit codes: 0 done, 1 bad input or failure, 2 bad usage.",
    )
    parser.add_argument("--version", action=_VersionAction, nargs=0, help="show the version and exit")
    commands = parser.add_subparsers(dest="command", metavar="COMMAND", required=True)
    for name, (module, summary) in _COMMANDS.items():
        subparser = commands.add_parser(
            name, help=summary, description=summary, formatter_class=argparse.RawDescriptionHelpFormatter
        )
        module.add_arguments(subparser)
    return parser
