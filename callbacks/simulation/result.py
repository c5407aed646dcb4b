"""What a preview returns."""

from __future__ import annotations

import math
from array import array
from typing import TYPE_CHECKING, NamedTuple

from ..monitoring.history import History

if TYPE_CHECKING:
    from ...core import Context


class Phase(NamedTuple):
    """The part of the schedule called `name` starts at `step`."""

    step: int
    name: str


class Preview(History):
    """The `History` of a simulated run. Its loop adds the rates itself, so that no step needs a hook."""

    setting_names = ()
    reads_epoch_loss = False

    def __init__(self, left_out: list[str]) -> None:
        super().__init__()
        self.phases: list[Phase] = []
        """The schedule's phases, such as its warm-up, where they start at a known step."""
        self.left_out = left_out
        """The callbacks that were excluded, since they have `acts_outside`."""

    def listens_to(self, event: str) -> bool:
        return event != "step_end" and super().listens_to(event)

    def before_end(self, ctx: Context) -> None:
        curves = ctx.session.lr_controller.schedules
        phases = max((curve.phases for curve in curves.bound[: len(curves.schedules)]), key=len, default=())
        self.phases = [Phase(step, name) for step, name in phases if step < ctx.step]
        data = self.data
        if data.sweep_end is not None or any(each.suspends_callbacks for each in ctx.callbacks):
            sweep_step_count = (data.sweep_end or data.end_step) - data.first_step
            data.lr.values[:sweep_step_count] = array("d", [math.nan]) * sweep_step_count

    def __repr__(self) -> str:
        return f"<Preview of {len(self.lr):,} steps, with {len(self.changes):,} changes of the rate>"
