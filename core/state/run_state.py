"""The data of a run. The runner writes it; the context and the adapters read it."""

from __future__ import annotations

import copy
import math
import os
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from ..backends.interfaces.backend import Backend
from ..units.progress import Progress
from ..utils.serialization import encode_float
from .counters import Counters
from .host_info import HostInfo
from .length_planner import LengthPlanner
from .losses import MeanLoss
from .phases import RunPhase, StopRequest
from .position import BatchCursor, PendingEvent, Position, ResumePoint


@dataclass(slots=True)
class EventData:
    """What the present event shows to callbacks. `Context` documents each field."""

    step: int = 0
    epoch: int = 0
    metrics: dict[str, float] = field(default_factory=dict)
    from_validation: frozenset[str] = frozenset()
    predictions: list[tuple[Any, Any]] = field(default_factory=list)
    loss: Any = None
    is_loss_held: bool = False
    """`loss` is already a private copy."""
    lr: float | None = None
    update_skipped: bool = False


class RunState:
    """Counters, position and phase. `reset` replaces every part but `event` and `batch_cursor`."""

    def __init__(self, backend: Backend, host: HostInfo) -> None:
        self._backend = backend
        self.host = host
        self.run_id = os.urandom(4).hex()
        self.phase = RunPhase.CREATED
        self.event = EventData()
        self.batch_cursor = BatchCursor()
        self.updated_before_begin = False
        self.reset(None)

    def reset(self, saved: Mapping[str, Any] | None) -> None:
        """Go to the position in `saved`, or to the start."""
        self.saved = saved
        self.position = Position()
        self.progress = Progress()
        self.mean_loss = MeanLoss(self._backend.model)
        self.resume_point: ResumePoint | None = None
        if saved is not None:
            self._load(saved)
        self.progress.epochs = self.position.epoch + self.position.data_done
        self.counters = Counters(self.progress, self._backend.communicator, lambda: self.host.clock())
        self.planner = LengthPlanner(saved["plan"] if saved else None)
        self.declare_length()
        self.batch_cursor.reset(self.position.batch_count)
        self.first_step = self.progress.steps
        """The steps that were done before this process."""
        self.announces_steps = False
        """The host announced the last step, so a call will precede the next forward pass."""
        self.has_validated = False
        self.carried_step: int | None = None
        """The latest step whose accumulation began in one epoch and continued in the next."""
        self.ignored_step_count = 0
        self.stop_request: StopRequest | None = None
        self.error: BaseException | None = None
        self.cut_short_state: dict[str, Any] | None = None
        """If the run ended inside an epoch: the state before that `epoch_end`."""
        self.event.step = self.progress.steps
        self.event.epoch = self.position.epoch

    def declare_length(self) -> bool:
        """Plan the run from the host's declared length. Returns whether the plan changed."""
        declared = self.host.length
        self.step_limit: float = math.inf if declared.limit is None else declared.limit
        """The step at which the run ends. A length on another clock sets it when it is reached."""
        self.apply_duration_limit()
        first_step = self.position.epoch_first_step
        return self.planner.declare(declared, self.position.epoch, first_step, step=self.progress.steps)

    def apply_duration_limit(self) -> None:
        """End the run at the present step if its length in tokens, samples or seconds is reached."""
        duration = self.host.length.duration
        if duration is not None and getattr(self.progress, duration.unit) >= duration.amount:
            self.step_limit = min(self.step_limit, self.progress.steps)

    @property
    def has_begun(self) -> bool:
        """Whether `begin` has fired since the last load."""
        return self.phase is not RunPhase.CREATED and self.phase is not RunPhase.PREPARED

    @property
    def is_running(self) -> bool:
        """Whether the run has begun, and its callbacks are not closed."""
        return self.phase is RunPhase.RUNNING

    @property
    def is_stopping(self) -> bool:
        """Whether a stop or an error forbids further updates."""
        return self.stop_request is not None or self.phase is RunPhase.FAILED

    @property
    def is_in_epoch(self) -> bool:
        """Whether the host is inside an epoch whose `epoch_end` has yet to fire."""
        return self.position.is_epoch_open and not self.must_reenter_epoch and self.cut_short_state is None

    @property
    def must_reenter_epoch(self) -> bool:
        """Whether the run was saved inside an epoch that the host has not entered again."""
        return self.resume_point is not None and self.resume_point.must_reenter_epoch

    @property
    def epoch_step_limit(self) -> float:
        """The step at which the present epoch is planned to end, or infinity."""
        size = self.planner.length.get_epoch_size(self.position.epoch)
        return self.position.epoch_first_step + (size or math.inf)

    @property
    def has_all_epochs(self) -> bool:
        """Whether the declared number of epochs is done."""
        epochs = self.host.length.epochs
        return epochs is not None and self.position.epoch >= epochs

    @property
    def is_finished(self) -> bool:
        """Whether the run was stopped, or has reached its limit of steps or epochs."""
        return self.is_stopping or self.has_all_epochs or self.progress.steps >= self.step_limit

    @property
    def has_epoch_to_run(self) -> bool:
        """Whether the host should enter an epoch: a new one, or the saved one, if only to close it."""
        return not self.is_finished or (
            self.must_reenter_epoch and not (self.is_stopping or self.has_all_epochs)
        )

    @property
    def reached_length(self) -> bool:
        """Whether the last planned update is made."""
        planned = self.planner.length.steps
        steps = self.progress.steps
        position = self.position
        is_last_epoch_done = position.data_done and position.epoch + 1 == self.host.length.epochs
        return steps >= self.step_limit or steps == planned or is_last_epoch_done or self.has_all_epochs

    @property
    def expects_call_before_update(self) -> bool:
        """Whether the host is certain to report something before another update, or else to end the run."""
        return self.announces_steps and (self.host.guarantees_end or not self.reached_length)

    @property
    def is_unbounded(self) -> bool:
        """Whether the user gave the run no length."""
        declared = self.host.length
        has_limit = declared.limit is not None or declared.epochs is not None
        return declared.duration is None and (self.host.has_default_length or not has_limit)

    @property
    def may_lack_validation(self) -> bool:
        """Whether a run that validates has not validated since its last step."""
        return self.has_validated and not self.position.get_validations(self.progress.steps)

    def is_epoch_cut_short(self, interrupted: bool) -> bool:
        """Return whether closing the epoch now would leave steps or a validation for a resume to make."""
        steps = self.progress.steps
        if not (interrupted or self.is_stopping or steps >= self.step_limit):
            return False
        has_all_steps = self.position.data_done or steps == self.epoch_step_limit
        return not has_all_steps or (self.stop_request is not None and self.stop_request.event != "eval_end")

    def to_dict(self, pending_event: PendingEvent | None) -> dict[str, Any]:
        """Return this object's part of the saved state."""
        self.mean_loss.read()
        return {
            "id": self.run_id,
            "position": {
                **self.position.to_dict(self.progress.steps),
                "loss_total": encode_float(self.mean_loss.total),
                "loss_count": self.mean_loss.count,
                "owed": None if pending_event is None else pending_event.to_dict(),
            },
            "clocks": self.counters.state_dict(),
            "plan": self.planner.state_dict(),
        }

    def _load(self, saved: Mapping[str, Any]) -> None:
        position = saved["position"]
        self.run_id = saved["id"]
        self.position = Position.from_dict(position)
        self.progress = Progress(position["step"], **copy.deepcopy(saved["clocks"]))
        self.mean_loss = MeanLoss(self._backend.model, float(position["loss_total"]), position["loss_count"])
        self.resume_point = ResumePoint(
            step=position["step"],
            must_reenter_epoch=self.position.is_epoch_open,
            seen_validations=list(self.position.validations) if self.host.replays_validation else [],
            pending_event=PendingEvent.from_dict(position["owed"]) if position["owed"] else None,
        )
