"""The loop of a preview: it drives the real runner with simulated losses, metrics and clocks."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial
from operator import getitem
from typing import Any

from ...core.runtime.runner import Runner
from .result import Preview
from .settings import CLOCK_UNITS, RunSettings

MAX_STEPS = 20_000_000
MAX_EVENTS = 1_000_000
"""The limit on each of epochs, validations and changes of the rate."""
_CHUNK_SIZE = 100_000


class SimulatedLoop:
    """Runs `settings` once, and fills `history`."""

    def __init__(self, runner: Runner, settings: RunSettings, history: Preview) -> None:
        self._runner = runner
        self._state = runner.state
        self._settings = settings
        self._history = history
        self._metrics = settings.get_metric_series()
        self._losses = self._metrics.pop("loss", [None])
        period = settings.get_validation_period()
        self._validates_by_epoch = period.unit == "epochs" and isinstance(period.amount, int)
        self._validation_interval = 1
        seconds_per_step = settings.seconds_per_step or 0.0
        runner.update_host(clock=lambda: self._state.progress.steps * seconds_per_step)

    def run(self) -> None:
        """Fire every event of the run."""
        runner = self._runner
        try:
            runner.begin()
            self._resolve_validation_interval()
            self._require_supported_size()
            while self._state.has_epoch_to_run and runner.epoch_begin():
                loss = _get_or_last(self._losses, self._state.position.epoch)
                self._run_epoch(loss)
                runner.epoch_end({} if loss is None else {"loss": loss})
            runner.end()
        finally:
            runner.close()

    def _resolve_validation_interval(self) -> None:
        state = self._state
        period = state.planner.length.resolve(self._settings.get_validation_period())
        if self._validates_by_epoch:
            self._validation_interval = int(period.amount)
        elif period.unit in CLOCK_UNITS:
            self._validation_interval = max(
                1, math.ceil(period.amount / self._get_amount_per_step(period.unit))
            )
        else:
            self._validation_interval = state.planner.length.to_steps(period)
        if self._metrics and self._validates_by_epoch and not state.host.has_epochs:
            raise ValueError(
                "metrics has a value for each epoch, but this run has none. Give steps_per_epoch, or "
                'validate_every in steps, such as "1000 steps".'
            )

    def _get_amount_per_step(self, unit: str) -> float:
        if (amount := self._settings.get_amount_per_step(unit)) is None:
            raise ValueError(f"A duration is in {unit}, so the preview needs {unit}_per_step.")
        return amount

    def _require_supported_size(self) -> None:
        state = self._state
        length = state.planner.length
        done = state.progress.steps
        amounts = {
            unit: self._get_amount_per_step(unit) for unit in CLOCK_UNITS if unit in state.counters.units
        }
        limits: list[tuple[str, float]] = []
        if budget := self._settings.get_time_budget():
            limits.append(("seconds", budget))
        if length.duration is not None:
            limits.append((length.duration.unit, length.duration.amount))
        remaining = math.inf if length.steps is None else length.steps - done
        for unit, limit in limits:
            remaining = min(remaining, (limit - getattr(state.progress, unit)) / amounts[unit])
        _require_at_most(remaining, MAX_STEPS, "steps")
        if length.epoch_ranges:
            _require_at_most(
                length.step_to_epoch(done + max(remaining, 0)) - state.position.epoch, MAX_EVENTS, "epochs"
            )
        if self._metrics and not self._validates_by_epoch:
            _require_at_most(remaining / self._validation_interval, MAX_EVENTS, "validations")

    def _run_epoch(self, loss: float | None) -> None:
        state = self._state
        interval = self._validation_interval
        while not state.is_stopping:
            step = state.progress.steps
            if step >= state.epoch_step_limit:
                self._runner.set_data_done()
            # A resumed epoch may lack the validation of its last step, or have made it.
            if step > state.position.epoch_first_step and not state.position.get_validations(step):
                self._validate_if_due(step)
            if state.position.data_done or step >= state.step_limit:
                return
            next_validation = math.inf if self._validates_by_epoch else step + interval - step % interval
            self._run_steps(
                int(min(state.epoch_step_limit, next_validation, step + _CHUNK_SIZE)) - step, loss
            )
            _require_at_most(len(self._history.changes), MAX_EVENTS, "changes of the rate")

    def _validate_if_due(self, step: int) -> None:
        position = self._state.position
        count, remainder = divmod(
            position.epoch + 1 if self._validates_by_epoch else step, self._validation_interval
        )
        if not remainder and (position.data_done or not self._validates_by_epoch):
            values = {name: _get_or_last(series, count - 1) for name, series in self._metrics.items()}
            if metrics := {name: value for name, value in values.items() if value is not None}:
                self._runner.eval_end(metrics)

    def _run_steps(self, count: int, loss: float | None) -> None:
        runner = self._runner
        state = self._state
        append_rate = self._history.lr.values.append
        step_begin = runner.step_begin
        step_end = runner.step_end
        samples = self._settings.samples_per_step
        tokens = self._settings.tokens_per_step
        first_group, *other_groups = runner.session.optimizer.param_groups
        get_rate: Callable[[], Any] = partial(getitem, first_group, "lr")
        if other_groups:
            get_rate = runner.session.lr_controller.get_applied_lr
        for _ in range(count):
            if not (runner.fast_path or state.progress.steps < state.step_limit) or not step_begin():
                return
            append_rate(get_rate())
            step_end(loss, samples, tokens)


def _require_at_most(count: float, limit: int, noun: str) -> None:
    if count > limit:
        raise ValueError(
            f"A preview takes at most {limit:,} {noun}, and this run has more. Preview a shorter run, or "
            "evaluate single steps with schedule.at(step, steps)."
        )


def _get_or_last(values: list[float | None], index: int) -> float | None:
    return values[min(index, len(values) - 1)]
