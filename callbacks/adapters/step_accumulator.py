"""Collects the batches of one step, for hosts that report batch by batch."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

from ...core.runtime.runner import Runner
from ...core.state.losses import BatchLosses
from ...core.utils.serialization import encode_float

type BatchCounter = Callable[[Any], Any]


class StepAccumulator:
    """The losses and counts since the last update. `counters` maps a unit to the function that counts it."""

    def __init__(self, runner: Runner, counters: Mapping[str, BatchCounter]) -> None:
        self._runner = runner
        self.counters = counters
        self.losses: list[Any] = []
        self._counts: dict[str, Any] = {}

    def add_loss(self, loss: Any) -> None:
        """Keep a batch's loss. The caller must not modify it before `end_step`."""
        self.losses.append(loss)

    def add_count(self, unit: str, count: Any) -> None:
        """Add a batch's number of samples or tokens."""
        self._counts[unit] = self._counts.get(unit, 0) + count

    def count_batch[Batch](self, batch: Batch) -> Batch:
        """Apply the counters to `batch`, and return it."""
        for unit, count in self.counters.items():
            self.add_count(unit, count(batch))
        return batch

    def end_step(self, scale: float = 1.0) -> None:
        """Report the step, whose loss is `scale` times the mean of its batches' losses."""
        loss = None
        if losses := self.losses:
            loss = losses[0] if len(losses) == 1 == scale else BatchLosses(losses, scale)
            self.losses = []
        if self._counts or self.counters:
            counts = dict.fromkeys(self.counters, 0) | self._counts
            self._counts = {}
            self._runner.step_end(loss, **counts)
        else:
            self._runner.step_end(loss)

    def state_dict(self) -> dict[str, Any]:
        """Return an unfinished step, for a host that resumes inside one."""
        session = self._runner.session
        losses = session.read_losses([session.hold_loss(loss) for loss in self.losses])
        mean = sum(losses) / len(losses) if losses else 0.0
        counts = {unit: float(count) for unit, count in self._counts.items()}
        return {"loss": encode_float(mean), "losses": len(losses), "counts": counts}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Load what `state_dict` returned."""
        self.losses = [float(state["loss"])] * state["losses"]
        self._counts = {unit: count for unit, count in state["counts"].items() if unit in self.counters}


def create_step_counter(runner: Runner, gradient_state: Any) -> Callable[[Any, Any, Any], None]:
    """Return the function behind `step_end`. Under accelerate only some calls follow a real update."""
    if not hasattr(gradient_state, "sync_gradients"):
        return runner.step_end
    accumulator = StepAccumulator(runner, {})

    def end_batch(loss: Any, samples: Any, tokens: Any) -> None:
        is_update = gradient_state.sync_gradients
        if not (is_update or runner.step_begin()):
            return
        if loss is not None and runner.step_plan.needs_loss:
            accumulator.add_loss(runner.session.hold_loss(loss))
        for unit, count in (("samples", samples), ("tokens", tokens)):
            if count is not None:
                accumulator.add_count(unit, count)
        if is_update:
            accumulator.end_step()

    return end_batch
