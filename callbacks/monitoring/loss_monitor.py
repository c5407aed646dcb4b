"""Records and prints each epoch's mean loss."""

from __future__ import annotations

import sys
from collections.abc import Mapping
from typing import Any

from ...core import Callback, Context
from ...core.utils.errors import escape_text


def print_epoch_summary(ctx: Context, values: Mapping[str, float]) -> None:
    """Print `values` on one line from rank 0, without disturbing a progress bar."""
    from tqdm.auto import tqdm

    if ctx.rank == 0:
        epoch = f"epoch {ctx.epoch + 1}" + (f"/{ctx.length.epochs}" if ctx.length.epochs else "")
        fields = (f"{escape_text(name)} {value:.4g}" for name, value in values.items())
        tqdm.write("  ".join([epoch if ctx.host.has_epochs else f"step {ctx.step}", *fields]))


class LossMonitor(Callback):
    """Records each epoch's mean training loss in `losses`, and prints it with the validation metrics.

    On a terminal it draws a progress bar, if the host has none.

    Args:
        show: If false, nothing is printed.
    """

    setting_names = ("show",)
    acts_outside = True
    lockstep = True
    metric_lockstep = True

    def __init__(self, show: bool = True) -> None:
        self.show = show
        self.losses: list[float] = []
        """The mean loss of each epoch since the run began or resumed."""
        self._progress_bar: Any = None
        self._uses_progress_bar = False

    def prepare(self, ctx: Context) -> None:
        is_interactive = sys.stderr.isatty() or "ipykernel" in sys.modules
        self._uses_progress_bar = (
            self.show and is_interactive and ctx.rank == 0 and not ctx.host.shows_progress
        )
        if self._progress_bar is not None:
            self._progress_bar.total = ctx.length.steps

    def listens_to(self, event: str) -> bool:
        return self._uses_progress_bar if event == "step_end" else super().listens_to(event)

    def begin(self, ctx: Context) -> None:
        self.losses = []
        if self._uses_progress_bar:
            from tqdm.auto import tqdm

            self._progress_bar = tqdm(
                total=ctx.length.steps, initial=ctx.step, unit="step", mininterval=0.5, leave=False
            )

    def step_end(self, ctx: Context) -> None:
        if self._progress_bar is not None and self._progress_bar.update():  # true only after a redraw
            loss = ctx.loss
            loss_text = "" if loss is None else f"loss {loss:.4g}, "
            self._progress_bar.set_postfix_str(f"{loss_text}lr {ctx.lr:.3g}")

    def eval_end(self, ctx: Context) -> None:
        if self.show and ctx.metrics and not ctx.host.has_epochs:
            print_epoch_summary(ctx, ctx.metrics)

    def epoch_end(self, ctx: Context) -> None:
        values = {name: value for name, value in ctx.metrics.items() if name in ctx.from_validation}
        if "loss" in ctx.metrics:
            self.losses.append(ctx.metrics["loss"])
            values = {"loss": ctx.metrics["loss"], **values}
        if self.show:
            print_epoch_summary(ctx, {**values, "lr": ctx.lr})

    def close(self) -> None:
        progress_bar = self._progress_bar
        self._progress_bar = None
        if progress_bar is not None:
            progress_bar.close()
