"""`epochend preview`."""

from __future__ import annotations

import argparse
import sys
from itertools import islice, pairwise
from typing import TYPE_CHECKING, Any

from ...core.utils.errors import TrainingAborted
from ...core.utils.validation import validate_integer, validate_nonnegative
from . import plugins

if TYPE_CHECKING:
    from ..simulation.plan import RunPlan
    from ..simulation.result import Preview

_EXAMPLE = """\
A plan is a YAML or JSON file:

  lr: 3e-4
  epochs: 20
  steps_per_epoch: 500
  callbacks:
    - {type: LRScheduler, schedule: {type: cosine, warmup: 5%}}
    - {type: ReduceOnPlateau, monitor: val_loss, factor: 0.5, patience: 2}
  metrics:
    val_loss: [2.1, 1.7, 1.7, 1.7]   # one for each epoch; the last repeats

`epochend list` shows what it can name."""

_OVERRIDES = {
    "lr": "the learning rate",
    "epochs": "the run's length in epochs",
    "steps": "the run's length in updates",
    "steps_per_epoch": "the updates in an epoch",
    "samples_per_step": "for durations in samples",
    "tokens_per_step": "for durations in tokens",
    "seconds_per_step": "for durations in time",
}
_LINES_PER_WRITE = 10_000


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Describe the subcommand's arguments."""
    parser.epilog = _EXAMPLE
    parser.add_argument("plans", metavar="PLAN", nargs="+", help="a plan file; several are overlaid")
    parser.add_argument(
        "--from",
        dest="source",
        metavar="SOURCE",
        help="read a config of paddleocr, paddleclas, transformers or mmengine in place of a plan",
    )
    parser.add_argument("--resume", metavar="PATH", help="start from a checkpoint, or a directory's newest")
    plugins.add_arguments(parser)
    output = parser.add_argument_group("output")
    output.add_argument("--log", action="store_true", help="draw the rate on a log scale")
    output.add_argument("--plot", metavar="FILE", help="also save a picture: .png, .svg or .pdf")
    output.add_argument("--csv", action="store_true", help="print step,epoch,lr in place of the chart")
    overrides = parser.add_argument_group("in place of the plan's own values")
    for name, description in _OVERRIDES.items():
        is_count = name.startswith(("epochs", "steps"))
        flag = f"--{name.replace('_', '-')}"
        overrides.add_argument(
            flag, type=count if is_count else amount, metavar="N" if is_count else "X", help=description
        )
    overrides.add_argument("--length", metavar="DURATION", help="the run's length, such as '10B tokens'")
    overrides.add_argument(
        "--metric",
        type=metric,
        action="append",
        default=[],
        metavar="NAME=X,X,...",
        help="a metric's value at each validation (may be repeated)",
    )


def run(args: argparse.Namespace) -> int:
    """Preview each plan, and show them together."""
    plugins.import_modules(args)
    previews = {path: _preview_file(path, args) for path in args.plans}
    if args.plot:
        from ..monitoring.history_plot import plot_histories

        plot_histories({path: preview.data for path, preview in previews.items()}, args.plot, log=args.log)
    if args.csv:
        _write_csv([previews[path] for path in args.plans])
    else:
        from .report import show_histories

        show_histories(previews, log=args.log)
    return 0


# argparse puts the names of these three functions in its errors: "invalid count value: '0'".


def amount(text: str) -> float:
    """Parse a non-negative number."""
    return validate_nonnegative(float(text), text)


def count(text: str) -> int:
    """Parse a positive integer, also if written like 1e6."""
    value = amount(text)
    return validate_integer(int(value) if value.is_integer() else value, text, 1)


def metric(text: str) -> tuple[str, list[float]]:
    """Parse a name and its values."""
    name, values = text.rsplit("=", 1)
    return name, [float(value) for value in values.split(",")]


def _preview_file(path: str, args: argparse.Namespace) -> Preview:
    from ..simulation.plan import load_plan, load_recipe

    plan = load_plan(path) if args.source is None else load_recipe(path, args.source)
    overrides: dict[str, Any] = {
        name: value for name in (*_OVERRIDES, "length") if (value := vars(args)[name]) is not None
    }
    metrics = {**(plan.metrics or {}), **dict(args.metric)}
    try:
        if args.source is not None and args.resume is None:
            _require_flags(plan.override(**overrides))
        return plan.preview(**overrides, metrics=metrics, resume=args.resume)
    except (ValueError, TypeError, ArithmeticError, LookupError, TrainingAborted) as error:
        resumed = f", resumed from {args.resume}" if args.resume else ""
        hint = " The flags are --epochs, --steps-per-epoch, --steps and --lr." if args.source else ""
        raise ValueError(f"{path}{resumed}: {error}{hint}") from error


def _require_flags(plan: RunPlan) -> None:
    """Name the flags for the length that another project's config leaves to its data set."""
    if plan.epochs is not None and plan.steps_per_epoch is None:
        raise ValueError(
            f"The config has {plan.epochs} epochs, but not their size. Give --steps-per-epoch N."
        )
    if (plan.epochs, plan.steps, plan.length) == (None, None, None):
        raise ValueError(
            "The config lacks the run's length. Give --steps N, or --epochs N and --steps-per-epoch N."
        )


def _write_csv(previews: list[Preview]) -> None:
    has_plan_column = len(previews) > 1
    sys.stdout.write("step,epoch,lr" + ",plan" * has_plan_column + "\n")
    for number, preview in enumerate(previews, 1):
        rates = enumerate(preview.lr, preview.first_step)
        line_end = f",{number}\n" if has_plan_column else "\n"
        epoch_starts = [*preview.epoch_starts.items(), (-1, preview.first_step + len(preview.lr))]
        lines = (
            f"{step},{epoch},{rate!r}{line_end}"
            for (epoch, first_step), (_, end_step) in pairwise(epoch_starts)
            for step, rate in islice(rates, end_step - first_step)
        )
        while text := "".join(islice(lines, _LINES_PER_WRITE)):
            sys.stdout.write(text)
