"""A run's position in its sequence of events, and what a resume has to make up for."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from ..utils.serialization import decode_floats, encode_float, encode_floats
from .phases import LoopStage


@dataclass(slots=True)
class Position:
    """The part of the state that a resume continues from."""

    epoch: int = 0
    stage: LoopStage = LoopStage.BETWEEN_EPOCHS
    epoch_first_step: int = 0
    batch_count: int = 0
    """The epoch's batches that its finished steps have consumed."""
    data_done: bool = False
    """The epoch has no more batches."""
    validations: list[list[str]] = field(default_factory=list)
    """The metric names of each validation that was made after `validation_step` steps."""
    validation_step: int = 0
    validation_metrics: dict[str, float] = field(default_factory=dict)
    """The latest value of each metric that the epoch's validations gave."""
    training_metrics: dict[str, float] = field(default_factory=dict)
    """The host's own training metrics of the epoch, which the host loses on a resume."""

    @classmethod
    def from_dict(cls, saved: Mapping[str, Any]) -> Position:
        """Read what `to_dict` returned."""
        stage = LoopStage.IN_STEP if saved["step_open"] else LoopStage.IN_EPOCH
        return cls(
            epoch=saved["epoch"],
            stage=stage if saved["epoch_open"] else LoopStage.BETWEEN_EPOCHS,
            epoch_first_step=saved["epoch_first_step"],
            batch_count=saved["batches"],
            data_done=saved["data_done"],
            validations=[list(names) for names in saved["validated"]],
            validation_step=saved["step"],
            validation_metrics=decode_floats(saved["metrics"]),
            training_metrics=decode_floats(saved["trained"]),
        )

    @property
    def is_epoch_open(self) -> bool:
        """Whether `epoch_begin` has fired for `epoch`, in this process or before a resume."""
        return self.stage is not LoopStage.BETWEEN_EPOCHS

    @property
    def is_step_open(self) -> bool:
        """Whether `step_begin` has fired for the next update."""
        return self.stage is LoopStage.IN_STEP or self.stage is LoopStage.IN_UPDATE

    def get_validations(self, step: int) -> list[list[str]]:
        """Return the metric names of each validation that was made after `step` steps."""
        return self.validations if self.validation_step == step else []

    def add_validation(self, step: int, metrics: Mapping[str, float]) -> None:
        """Record a validation that was made after `step` steps."""
        self.validations = self.get_validations(step)
        self.validations.append(sorted(metrics))
        self.validation_step = step
        self.validation_metrics.update(metrics)

    def to_dict(self, step: int) -> dict[str, Any]:
        """Return the position after `step` steps, as plain data."""
        return {
            "step": step,
            "epoch": self.epoch,
            "epoch_open": self.is_epoch_open,
            "epoch_first_step": self.epoch_first_step,
            "step_open": self.is_step_open,
            "batches": self.batch_count,
            "data_done": self.data_done,
            "validated": [list(names) for names in self.get_validations(step)],
            "metrics": encode_floats(self.validation_metrics),
            "trained": encode_floats(self.training_metrics),
        }


class PendingEvent(NamedTuple):
    """An event during which the state was saved, and the labels of the callbacks that it had not reached."""

    name: str
    callbacks: list[str]
    metrics: dict[str, float]
    from_validation: frozenset[str]
    loss: float | None
    lr: float | None

    @classmethod
    def from_dict(cls, saved: Mapping[str, Any]) -> PendingEvent:
        """Read what `to_dict` returned."""
        return cls(
            name=saved["event"],
            callbacks=saved["callbacks"],
            metrics=decode_floats(saved["metrics"]),
            from_validation=frozenset(saved["from_validation"]),
            loss=None if saved["loss"] is None else float(saved["loss"]),
            lr=saved["lr"],
        )

    def to_dict(self) -> dict[str, Any]:
        """Return the event as plain data."""
        return {
            "event": self.name,
            "callbacks": self.callbacks,
            "metrics": encode_floats(self.metrics),
            "from_validation": sorted(self.from_validation),
            "loss": None if self.loss is None else encode_float(self.loss),
            "lr": self.lr,
        }


@dataclass(slots=True)
class ResumePoint:
    """What a resumed run has to make up for. Each field is consumed once."""

    step: int
    must_reenter_epoch: bool
    """The saved epoch is open, and the host has not entered it again."""
    seen_validations: list[list[str]]
    """The validations after `step` steps that the host will report a second time."""
    pending_event: PendingEvent | None


@dataclass(slots=True)
class BatchCursor:
    """How far the epoch's data has been read. A `BatchIterator` advances it."""

    batch_count: int = 0
    """The epoch's batches that were yielded so far, over all resumes."""
    skip_count: int = 0
    """Those of them that the saved run had consumed, and that the iterator has still to skip."""

    def reset(self, batch_count: int = 0) -> None:
        """Start an epoch whose first `batch_count` batches are already consumed."""
        self.batch_count = batch_count
        self.skip_count = batch_count
