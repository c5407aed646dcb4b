"""A callback's interface to the optimizer, the model and the other ranks."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import replace
from typing import TYPE_CHECKING, Any, Protocol, SupportsFloat

from .backends.interfaces.backend import Backend
from .backends.interfaces.checkpoint_write import CheckpointWrite as CheckpointWrite
from .backends.interfaces.model import StatisticsBackup as StatisticsBackup
from .backends.interfaces.optimizer import Groups, Setter
from .backends.registry import create_backend
from .backends.training_state.average import WeightAverage as WeightAverage
from .backends.training_state.checkpoint_request import CheckpointRequest as CheckpointRequest
from .backends.training_state.state import Snapshot as Snapshot
from .backends.training_state.state import TrainingState
from .lr.controller import Change, LRController
from .utils.validation import validate_nonnegative

if TYPE_CHECKING:
    from .schedules import Schedule

USER_CODE = "the user's code"
"""The cause of a change that is made outside any hook."""


class CheckpointWriter(Protocol):
    """Saves the whole run in its host's format."""

    @property
    def suffix(self) -> str:
        """The extension of a checkpoint's name."""

    def capture(self, request: CheckpointRequest) -> CheckpointWrite:
        """On every rank, on the training thread: fire `before_checkpoint`, and capture a checkpoint."""


class Session:
    """A facade over one framework's backend and the run's learning-rate controller.

    Args:
        backend: The framework's implementations; see `create_session`.
    """

    def __init__(self, backend: Backend) -> None:
        self.backend = backend
        self.optimizer = backend.optimizer.optimizer
        self.model = backend.model.model
        self.communicator = backend.communicator
        self.lr_controller = LRController(backend.optimizer)
        self.training_state = TrainingState(backend)
        self.saves_checkpoints = False
        """Whether some callback writes checkpoints, so that the data order has to be tracked."""
        self._writer: CheckpointWriter | None = None
        self._get_current_callback: Callable[[], str] = lambda: USER_CODE

    # Set-up, by the runner and the adapter

    def set_callback_source(self, get_current_callback: Callable[[], str]) -> None:
        """Set the function behind `current_callback`."""
        self._get_current_callback = get_current_callback

    def set_checkpoint_writer(self, writer: CheckpointWriter) -> None:
        """Set what `capture_checkpoint` calls."""
        self._writer = writer

    @property
    def current_callback(self) -> str:
        """The label of the callback that is running."""
        return self._get_current_callback()

    # The learning rate

    def get_learning_rate(self) -> float:
        """Return the rate that the user gave the optimizer, with all cuts: under a schedule, its peak."""
        self.lr_controller.get_applied_lr()
        return self.lr_controller.lr

    def set_learning_rate(self, lr: SupportsFloat, cause: str | None = None) -> None:
        """Set that rate. `History` names the running callback as the cause, unless `cause` is given."""
        caller = self.current_callback
        self.require_lr_control(caller)
        self.lr_controller.set_lr(lr, cause or caller, in_hook=caller != USER_CODE)

    def require_lr_control(self, caller: str) -> None:
        """Raise `ValueError` if the optimizer would not apply the rates that `caller` sets."""
        if restriction := self.backend.optimizer.get_lr_restriction():
            raise ValueError(f"{caller} sets the learning rate, but {restriction}")

    def add_lr_schedule(self, schedule: Schedule, groups: Groups = None) -> None:
        """From `prepare`: multiply the rate of `groups`, or of all groups, by `schedule`."""
        self.require_lr_control(repr(schedule))
        self.lr_controller.schedules.add_lr_schedule(schedule, self.backend.optimizer.resolve_groups(groups))

    def set_schedule_start(self, step: int) -> None:
        """From `prepare`: lay the schedules over the steps from `step` to the run's end."""
        self.lr_controller.schedules.set_start_step(step)

    def get_factors(self) -> list[float]:
        """Return the factor that the schedules now apply to each group's rate."""
        return self.lr_controller.get_factors()

    def override_factors(self, factors: Sequence[float] | None) -> None:
        """Apply `factors` in place of the schedules' factors. `None` ends the override."""
        self.lr_controller.override_factors(factors)

    def set_initial_factors(self, factors: Sequence[float] | None) -> None:
        """From `prepare`: start or resume the run with `override_factors(factors)` in effect."""
        self.lr_controller.schedules.set_initial_override(factors)

    def add_change_listener(self, listener: Callable[[Change], object]) -> None:
        """From `prepare`: call `listener` for each change of the learning rate and each recorded action."""
        self.lr_controller.add_listener(listener)

    # Other hyperparameters

    def get_hyperparameter(self, name: str) -> float:
        """Return the groups' largest "weight_decay", "momentum", "beta1", "beta2" or similar value."""
        return max(self.backend.optimizer.read_hyperparameter(name))

    def set_hyperparameter(self, name: str, value: SupportsFloat, groups: Groups = None) -> None:
        """Set it in `groups`. By default that is all groups, except those at 0 beside nonzero ones."""
        self._create_setter(name, groups)(validate_nonnegative(value, name))

    def add_param_schedule(self, target: str | Setter, schedule: Schedule, groups: Groups = None) -> None:
        """From `prepare`: before each step, give the schedule's value to a hyperparameter or a function."""
        setter = self._create_setter(target, groups) if isinstance(target, str) else target
        self.lr_controller.schedules.add_param_schedule(schedule, setter)

    def _create_setter(self, name: str, groups: Groups) -> Setter:
        optimizer = self.backend.optimizer
        return optimizer.create_setter(name, optimizer.resolve_groups(groups), spare_zeros=groups is None)

    # Gradients and updates

    def get_gradient_norm(self) -> Any:
        """From `before_update`, on every rank: return the global gradient norm, held like a loss."""
        return self.backend.optimizer.get_gradient_norm()

    def scale_gradients(self, factor: Any) -> None:
        """From `before_update`: multiply every gradient by `factor`, a float or a held value."""
        self.backend.optimizer.scale_gradients(factor)

    def skip_update_if(self, flag: Any) -> bool:
        """From `before_update`: skip the update if the held `flag` is set, without reading it.

        Returns `False`, and does nothing, if the optimizer cannot do that.
        """
        return self.backend.optimizer.skip_update_if(flag)

    def track_updates(self) -> None:
        """From `prepare`: enable `get_update_count`."""
        self.backend.optimizer.track_updates()

    def get_update_count(self) -> Any:
        """Return the number of updates that were made and not skipped, held like a loss."""
        return self.backend.optimizer.get_update_count()

    def call_before_next_update(self, action: Callable[[], object]) -> Callable[[], None]:
        """Call `action` once, before the optimizer's next step. Returns the function that cancels that."""
        return self.backend.optimizer.call_before_next_update(action)

    # The training state

    def require_snapshots(self, caller: str) -> None:
        """Raise `ValueError` if `restore` would not reach the weights that training continues from."""
        if (engine := self.backend.model.engine) is not None:
            raise ValueError(
                f"{caller} restores weights, but {engine} keeps master copies that would overwrite them. "
                f"Remove it, and restore from {engine}'s own checkpoints."
            )

    def snapshot(
        self, optimizer: bool = True, random: bool = False, reuse: Snapshot | None = None
    ) -> Snapshot:
        """On every rank: return a copy of the training state in host memory, without waiting for the device.

        It omits frozen parameters, learning rates and other hyperparameters, and the position in the data.

        Args:
            optimizer: Include the optimizer's state and the weight average.
            random: Include the random-number generators and gradient scalers, to undo a trial.
            reuse: A snapshot that is no longer needed. Its buffers are overwritten.
        """
        return self.training_state.create_snapshot(optimizer, random, reuse)

    def snapshot_scored_weights(self, reuse: Snapshot | None = None) -> Snapshot:
        """From `eval_end`, on every rank: return a snapshot of the weights that the validation evaluated."""
        return self.training_state.snapshot_scored_weights(reuse)

    def restore(self, snapshot: Snapshot) -> None:
        """On every rank: load a snapshot, which stays usable."""
        self.training_state.restore_snapshot(snapshot)

    def is_on_device(self) -> bool:
        """Return whether this rank's parameters are outside host memory."""
        return self.backend.model.is_on_device()

    def is_state_finite(self) -> bool:
        """Return whether this rank's training state is finite. It waits for the device."""
        return self.training_state.is_finite()

    def has_nonfinite_state(self) -> bool:
        """On every rank: return whether any rank's training state is not finite. It waits for the device."""
        return self.any(not self.is_state_finite())

    def compute_checksum(self, parameters_only: bool = False) -> list[float]:
        """Return a value that changes with this rank's training state. It waits for the device."""
        return [self.training_state.compute_checksum(parameters_only)]

    def create_statistics_backup(self) -> StatisticsBackup | None:
        """Return a backup of the running statistics of normalization layers, or `None` if there are none."""
        return self.backend.model.create_statistics_backup()

    def has_optimizer_state(self) -> bool:
        """On every rank, after an update: return whether the optimizer keeps state, such as momentum."""
        return self.any(self.backend.optimizer.has_state())

    def copy_to_host(self, tree: Any) -> Any:
        """Return a copy of nested data, with its tensors in host memory."""
        return self.backend.model.copy_to_host(tree)

    def get_random_state(self) -> dict[str, Any]:
        """Return the state of the global random-number generators, as in a snapshot's "random" entry."""
        return self.backend.data.get_random_state()

    def load_random_state(self, state: Mapping[str, Any]) -> None:
        """Load the "random" entry of a snapshot."""
        self.backend.data.load_random_state(state)

    def release_buffers(self) -> None:
        """Free the host memory that is kept for the next checkpoint and the next evaluation."""
        self.training_state.release_buffers()

    # Evaluation and weight averaging

    def evaluation(self) -> AbstractContextManager[None]:
        """Return a context in which the model holds the weights to evaluate.

        They are the weight average, or those of a schedule-free optimizer's `eval()`. The training weights
        come back unchanged, also after an error. For a sharded model, enter it on every rank.
        """
        return self.training_state.evaluate()

    def has_evaluation_weights(self) -> bool:
        """Return whether the weights to evaluate now differ from the training weights."""
        return self.training_state.has_evaluation_weights()

    def is_evaluating(self) -> bool:
        """Return whether an `evaluation` block is open."""
        return self.training_state.switch.is_evaluating

    def get_evaluation_count(self) -> int:
        """Return how often `evaluation` has been entered."""
        return self.training_state.evaluation_count

    def enable_weight_average(self, update_average: Callable[[], object]) -> WeightAverage:
        """From `prepare`: return the run's weight average. `update_average` is called before each use."""
        return self.training_state.enable_average(update_average)

    def apply_weight_average(self) -> None:
        """On every rank, at the run's end: leave the average in the model."""
        self.training_state.apply_average()

    # Checkpoints

    @property
    def persistent_snapshots(self) -> dict[str, Snapshot]:
        """Snapshots, by name, that checkpoints save and a resume loads."""
        return self.training_state.persistent_snapshots

    def export_snapshots(self) -> dict[str, Any]:
        """On every rank: return `persistent_snapshots` and the weight average, for a host's checkpoint.

        The result is not a copy. For a sharded model it is complete on rank 0 only.
        """
        return self.training_state.export_snapshots(gather_shards=True)

    def load_persistent_snapshots(self, snapshots: Mapping[str, Any]) -> None:
        """On every rank, after the model is loaded: load what `export_snapshots` returned.

        Raises:
            ValueError: The checkpoint omits frozen parameters, and the model has other values for them.
        """
        self.training_state.load_snapshots(snapshots)

    def enable_checkpoints(self) -> None:
        """From `prepare`: announce that `capture_checkpoint` will be called."""
        self.saves_checkpoints = True
        self.training_state.buffers.record_fingerprints()

    def track_frozen_parameters(self) -> None:
        """At the run's start, on every rank: record the parameters that `trainable_only` may omit."""
        self.training_state.checkpoint_omissions.record_fingerprints()

    @property
    def suffix(self) -> str:
        """The extension of a checkpoint's name."""
        return "" if self._writer is None else self._writer.suffix

    def create_checkpoint_request(
        self, *, copy: bool = False, trainable_only: bool = False, scored_weights: Snapshot | None = None
    ) -> CheckpointRequest:
        """On every rank, outside `evaluation`: return what `capture_checkpoint` passes to the writer."""
        return self.training_state.create_checkpoint_request(copy, trainable_only, scored_weights)

    def capture_checkpoint(
        self, *, copy: bool = False, trainable_only: bool = False, scored_weights: Snapshot | None = None
    ) -> CheckpointWrite:
        """On every rank, on the training thread: capture the whole run in the host's format.

        Args:
            copy: Copy the state if it fits in host memory, so that any thread can write it. The copy
                overwrites the previous one, whose write must have returned.
            trainable_only: Omit the frozen parameters that have not changed since the run's start.
            scored_weights: A result of `snapshot_scored_weights`, to store as the model. Training weights
                that differ from it are stored too, so that a resume is exact.
        """
        if self._writer is None:
            return CheckpointWrite()
        state = self.training_state
        with state.switch.use_training_weights():
            write = self._writer.capture(
                state.create_checkpoint_request(copy, trainable_only, scored_weights)
            )
        if write.is_detached:
            return write
        return replace(write, write=state.switch.use_training_weights()(write.__call__))

    # Ranks. Every rank must make the same calls in the same order.

    def any(self, flag: bool) -> bool:
        """Return whether `flag` is set on any rank."""
        return self.communicator.sum([float(flag)])[0] > 0

    def mean(self, values: Sequence[float]) -> list[float]:
        """Return the mean of each value over the ranks."""
        return self.communicator.mean(values)

    def gather(self, value: Any) -> list[Any]:
        """Return every rank's value, in rank order."""
        return self.communicator.gather(value)

    def mean_metrics(self, metrics: dict[str, float]) -> dict[str, float]:
        """Return each metric's mean over the ranks that have it."""
        return self.communicator.mean_metrics(metrics)

    def run_on_rank_zero(self, action: Callable[[], Any]) -> Any:
        """Run `action` on rank 0 and return its result on every rank. If it raises, every rank does."""
        return self.communicator.run_on_rank_zero(action)

    # Losses

    def hold_loss(self, loss: Any) -> Any:
        """Return the loss as a float if that needs no wait, else as a private copy on its device."""
        return self.backend.model.hold_loss(loss)

    def read_losses(self, held: Sequence[Any]) -> list[float]:
        """Return held losses as floats, with one wait for the device."""
        return self.backend.model.read_losses(held)


def create_session(optimizer: Any, model: Any = None) -> Session:
    """Return the session for a torch or paddle optimizer, a wrapper of one, or `optimizers.SGD`."""
    return Session(create_backend(optimizer, model))
