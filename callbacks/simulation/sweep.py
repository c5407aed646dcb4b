"""The sweep of `LRFinder(apply=True)` in a preview."""

from __future__ import annotations

from ...core import Context
from ..scheduling.lr_finder import LRFinder


class SimulatedSweep(LRFinder):
    """Takes the sweep's planned steps and keeps the learning rate, since a preview has no losses.

    It loads the state of `original`, so a preview that resumes after the sweep is exact.
    """

    def __init__(self, original: LRFinder) -> None:
        super().__init__(original.steps, min_lr=original.min_lr, max_lr=original.max_lr, apply=True)
        self._key = original.state_key
        self._planned_end_step = 0

    @property
    def state_key(self) -> str:
        return self._key

    def prepare(self, ctx: Context) -> None:
        self._planned_end_step = self._get_schedule_start(ctx)
        ctx.session.set_schedule_start(self._planned_end_step)

    def begin(self, ctx: Context) -> None:
        """No snapshot is needed."""

    def step_end(self, ctx: Context) -> None:
        duration = ctx.length.duration
        is_half_done = duration is not None and 2 * getattr(ctx.progress, duration.unit) >= duration.amount
        if self._end_step is None and (ctx.progress.steps >= self._planned_end_step or is_half_done):
            self._end_step = ctx.progress.steps
            self.suspends_callbacks = False
            ctx.replan()
            ctx.record(
                "LRFinder: the sweep ends. A real run continues at its suggestion, and the preview at lr"
            )
