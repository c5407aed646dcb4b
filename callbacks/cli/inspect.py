"""`epochend inspect`."""

from __future__ import annotations

import argparse
import json
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from ...core.utils.serialization import encode_float

if TYPE_CHECKING:
    from .console import Console
    from .run_summary import RunSummary


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Declare the subcommand's arguments."""
    parser.epilog = "It needs no framework, and runs no code from a file."
    parser.add_argument(
        "paths",
        metavar="PATH",
        nargs="+",
        help="a run's directory, a checkpoint, a saved state or a History file; several are compared",
    )
    parser.add_argument("--log", action="store_true", help="draw the rate on a log scale")
    parser.add_argument("--plot", metavar="FILE", help="also save a picture: .png, .svg or .pdf")
    parser.add_argument(
        "--json", action="store_true", help="print a JSON array with one object for each PATH"
    )


def run(args: argparse.Namespace) -> int:
    """Print each run's status and best value, then its history and its checkpoint."""
    from .run_summary import summarize_run

    summaries = [summarize_run(path) for path in args.paths]
    histories = {summary.path: summary.history for summary in summaries if summary.history is not None}
    if args.plot:
        from ..monitoring.history_plot import plot_histories

        if not histories:
            raise ValueError(
                f"--plot needs a History file, which has every step; {summaries[0].path} has none."
            )
        plot_histories({label: history.data for label, history in histories.items()}, args.plot, log=args.log)
    if args.json:
        print(json.dumps([_to_json(summary) for summary in summaries], indent=2))
    elif len(summaries) == 1:
        _show_run(summaries[0], log=args.log)
    else:
        from .console import Console
        from .report import show_histories

        _show_comparison(summaries, Console())
        show_histories(histories, log=args.log)
    return 0


def _show_run(summary: RunSummary, *, log: bool) -> None:
    from .console import Console

    console = Console()
    cause = f": {summary.cause}" if summary.cause else ""
    console.print_line(f"Status: {summary.status}, at step {_format_steps(summary)}{cause}", "bold")
    if summary.best is not None:
        console.print_line(f"Best: {_format_best(summary)}", "bold")
    if summary.best_file is not None:
        console.print_path("Best file: ", summary.best_file)
    if summary.history is not None:
        from .report import show_histories

        console.print_line()
        show_histories({str(summary.history_file): summary.history}, log=log)
    for key, rows in summary.state_tables.items():
        console.print_line()
        suffix = f", {key}" if len(summary.state_tables) > 1 else ""
        console.print_path("", f"{summary.checkpoint_file}{suffix}", "bold")
        console.print_table(rows)


def _show_comparison(summaries: Sequence[RunSummary], console: Console) -> None:
    rows = [
        [
            each.path,
            each.status,
            _format_steps(each),
            _format_number(each.loss),
            _format_number(each.lr),
            _format_best(each),
        ]
        for each in summaries
    ]
    console.print_table(rows, ["run", "status", "step", "recent loss", "rate", "best"])
    console.print_line()
    for summary in summaries:
        if summary.cause:
            console.print_line(f"{summary.path}, {summary.status}: {summary.cause}", indent=2)
        if summary.best_file:
            console.print_path("  Best file: ", summary.best_file)
    console.print_line()


def _format_steps(summary: RunSummary) -> str:
    return f"{summary.step:,}" + (f" of {summary.planned_steps:,}" if summary.planned_steps else "")


def _format_best(summary: RunSummary) -> str:
    best = summary.best
    return "" if best is None else f"{best.monitor} {best.value:.6g} at step {best.step:,}"


def _format_number(value: float | None) -> str:
    return "" if value is None else f"{value:.4g}"


def _to_json(summary: RunSummary) -> dict[str, Any]:
    best = summary.best
    metrics = {} if summary.history is None else summary.history.metrics
    return {
        "path": summary.path,
        "status": summary.status.value,
        "cause": summary.cause,
        "step": summary.step,
        "planned_steps": summary.planned_steps,
        "lr": None if summary.lr is None else encode_float(summary.lr),
        "loss": None if summary.loss is None else encode_float(summary.loss),
        "metrics": {name: encode_float(values[-1]) for name, values in metrics.items()},
        "best": best and {**best._asdict(), "value": encode_float(best.value), "file": summary.best_file},
        "changes": [change._asdict() for change in summary.changes],
        "checkpoint": summary.checkpoint_file,
        "history": summary.history_file,
    }
