"""An exponential moving average of the weights."""

from __future__ import annotations

from typing import Any

from ...core import Callback, Context
from ...core.durations import Duration, DurationLike, parse_duration
from ...core.session import WeightAverage
from ...core.trigger import parse_period
from ...core.utils.errors import logger


class EMA(Callback):
    """Keeps `sum(d^(t-i) w_i) / sum(d^(t-i))` over the weights `w_i` after each step, with `d = 0.5^(1/h)`.

    Validation, the best checkpoint and the model at the run's end use the average. Training never does. In
    a hand-written loop, validate inside `with hook.evaluation():`.

    The average is held on the weights' device in float32 or wider. It covers the trainable parameters and
    the floating-point buffers, such as batch-norm statistics.

    Args:
        half_life: The duration `h` over which the weight of a step halves.
        start: The duration after which averaging starts. By default it starts with the first step.

    Raises:
        InvalidArgumentError: An argument is not a duration, or `half_life` is 0.
    """

    setting_names = ("half_life", "start")
    sits_out_trials = True
    exclusive = True
    lockstep = True
    metric_lockstep = True

    def __init__(self, half_life: DurationLike = "1%", start: DurationLike | None = None) -> None:
        self.half_life = parse_period(half_life, "half_life")
        self.start = None if start is None else parse_duration(start, "start")
        self._average: WeightAverage | None = None
        self._ctx: Context | None = None
        """Set from `begin` to `close`."""

    def prepare(self, ctx: Context) -> None:
        if sum(isinstance(each, EMA) for each in ctx.callbacks) > 1:
            raise ValueError("A run can evaluate only one average, but has two EMA callbacks. Remove one.")
        ctx.session.require_snapshots("EMA")
        self._half_life = _resolve_duration(self.half_life, ctx)
        self._start = _resolve_duration(self.start or Duration(0, "steps"), ctx)
        self._average = ctx.session.enable_weight_average(self._update_average)

    def begin(self, ctx: Context) -> None:
        self._ctx = ctx
        self._record_clocks(ctx)
        self._has_warned = False
        is_average_loaded = self._has_average or ctx.session.training_state.has_loaded_snapshots
        if ctx.resumed and self._start_clock > self._start.amount and not is_average_loaded and ctx.rank == 0:
            logger.warning(
                "EMA starts at step %d, because the loaded state does not contain the average. "
                "Checkpoint files contain it; state_dict() does not.",
                ctx.step,
            )

    def step_end(self, ctx: Context) -> None:
        self._update_average()

    def eval_end(self, ctx: Context) -> None:
        if self._has_average and not (self._has_warned or ctx.session.get_evaluation_count() or ctx.rank):
            self._has_warned = True
            logger.warning(
                "The validation at step %d evaluated the training weights, not the average of EMA. Run it "
                "inside `with hook.evaluation():`.",
                ctx.step,
            )

    def before_end(self, ctx: Context) -> None:
        ctx.defer(ctx.session.apply_weight_average, last=True)  # after the last checkpoint, before any `end`

    def close(self) -> None:
        self._ctx = None

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_ctx": None, "_average": None}

    @property
    def _has_average(self) -> bool:
        return self._average is not None and self._average.weight_sum > 0

    def _update_average(self) -> None:
        """Add the latest step, once. The session calls this too, so the order of callbacks has no effect."""
        ctx = self._ctx
        if ctx is None or self._average is None or ctx.progress.steps == self._step:
            return
        if ctx.session.is_evaluating():
            raise RuntimeError(
                f"Step {self._step} ran inside hook.evaluation(), so it trained the average of EMA. Leave "
                "that block before the next step."
            )
        is_averaging = self._start_clock >= self._start.amount
        elapsed = getattr(ctx.progress, self._half_life.unit) - self._half_life_clock
        self._record_clocks(ctx)
        if is_averaging:
            self._average.update(0.5 ** (elapsed / self._half_life.amount))

    def _record_clocks(self, ctx: Context) -> None:
        self._step = ctx.progress.steps
        self._start_clock = getattr(ctx.progress, self._start.unit)
        self._half_life_clock = getattr(ctx.progress, self._half_life.unit)


def _resolve_duration(duration: Duration, ctx: Context) -> Duration:
    """Return `duration` in a unit that names a counter of `Progress`."""
    duration = ctx.length.resolve(duration)
    if duration.unit not in ("samples", "tokens", "seconds"):
        return Duration(ctx.length.to_steps(duration), "steps")
    ctx.use_clock(duration.unit)
    return duration
