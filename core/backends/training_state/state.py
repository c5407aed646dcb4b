"""The state that training changes, and snapshots of it."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from ..interfaces.backend import Backend
from ..interfaces.model import WeightKey
from ..staging import get_leaves
from .average import WeightAverage
from .buffers import UnlistedBuffers
from .checkpoint_request import CheckpointRequest, CheckpointStagingArea
from .evaluation import WeightSwitch
from .frozen import CheckpointOmissions, SnapshotOmissions
from .objects import ObjectRole, StateObjects, has_nan_number
from .weights import complete_weights, get_entries, omit_entries, replace_entries

type Snapshot = dict[str, Any]
"""Saved in checkpoints. Only "weights" is required; see `TrainingState.get_live_state` for the other keys."""

# Keys that are saved beside the persistent snapshots.
AVERAGE_KEY = "weight average"
BUFFERS_KEY = "unlisted buffers"
TRAINING_WEIGHTS_KEY = "training weights"
FROZEN_KEY = "frozen parameters"


class TrainingState:
    """The weights and buffers, the optimizer's state, further objects, and the weight average."""

    def __init__(self, backend: Backend) -> None:
        self._model = backend.model
        self._optimizer = backend.optimizer
        self._backend = backend
        self.objects = StateObjects(backend.model)
        self.buffers = UnlistedBuffers(backend.model)
        self.switch = WeightSwitch(backend, self._get_average_to_evaluate)
        self.checkpoint_omissions = CheckpointOmissions(backend.model)
        self.persistent_snapshots: dict[str, Snapshot] = {}
        self.evaluation_count = 0
        """The number of evaluation blocks that the host or the user has entered."""
        self.has_loaded_snapshots = False
        """Whether `load_snapshots` has been called, as it is for any complete checkpoint."""
        self._snapshot_omissions = SnapshotOmissions(backend.model, self._complete_persistent_snapshots)
        self._staging_area = CheckpointStagingArea(backend)
        self._average: WeightAverage | None = None
        self._saved_average: Mapping[str, Any] | None = None
        self._update_average: Callable[[], object] = lambda: None
        self._get_scored_weights: Callable[[], Any] = self._model.get_weights

    # Snapshots

    def get_live_state(self, optimizer: bool = True, trial: bool = False) -> Snapshot:
        """On every rank: return the contents of a snapshot, without copying them."""
        roles = [ObjectRole.WEIGHTS]
        roles += [ObjectRole.OPTIMIZER] if optimizer else []
        roles += [ObjectRole.TRIAL] if trial else []
        state = {
            "weights": omit_entries(self._model.get_weights(), self._snapshot_omissions.get_keys()),
            "other_parameters": self._model.get_other_parameters(),
            "buffers": self.buffers.get_buffers(),
            "objects": self.objects.get_states(*roles),
            "optimizer": self._optimizer.get_optimizer_state() if optimizer else None,
            "random": self._backend.data.get_random_state() if trial else None,
        }
        if optimizer:
            state["average"] = self._get_average_state()
        return state

    def create_snapshot(self, optimizer: bool, trial: bool, reuse: Snapshot | None) -> Snapshot:
        """On every rank: start a copy in host memory, overwriting the buffers of `reuse`."""
        with self.switch.use_training_weights():
            snapshot: Snapshot = self._model.stage(self.get_live_state(optimizer, trial), reuse)
        return snapshot

    def snapshot_scored_weights(self, reuse: Snapshot | None) -> Snapshot:
        """On every rank: return a snapshot of the weights that a validation evaluates at this step."""
        with self.switch.use_evaluation_weights():
            weights = omit_entries(self._get_scored_weights(), self._snapshot_omissions.get_keys())
            state = {**self.get_live_state(optimizer=False), "weights": weights}
            state["scored_checksum"] = self._compute_checksum(weights)
            snapshot: Snapshot = self._model.stage(state, reuse)
        return snapshot

    def set_scored_weights_source(self, module: Any) -> None:
        """Take the scored weights from `module`, a copy of the model that the host itself evaluates."""
        normalize_key = self._model.normalize_key
        self._get_scored_weights = lambda: {
            normalize_key(key): each for key, each in module.state_dict().items()
        }

    def restore_snapshot(self, snapshot: Snapshot) -> None:
        """On every rank: load a snapshot, which stays usable."""
        model = self._model
        with self.switch.use_training_weights():
            self._update_average()  # or this step's update would be applied to the restored average
            model.wait_for_copies()
            if "scored_checksum" in snapshot:
                self._optimizer.set_training(False)  # or the user's next eval() would move these weights
            current = get_entries(model.get_weights())
            initial = self._snapshot_omissions.initial_values
            defaults = {key: initial.get(key, each) for key, each in current.items()}
            weights = omit_entries(snapshot["weights"], self._find_resized_buffers(snapshot["weights"]))
            model.load_weights(complete_weights(weights, defaults))
            model.assign(model.get_other_parameters(), snapshot.get("other_parameters", ()))
            self.buffers.load_buffers(snapshot.get("buffers", {}))
            self.objects.restore_states(snapshot.get("objects", {}))
            if snapshot.get("optimizer") is not None:
                self._optimizer.load_optimizer_state(snapshot["optimizer"])
            if "average" in snapshot and self._average is not None:
                self._average.load_state(snapshot["average"])
            if snapshot.get("random") is not None:
                self._backend.data.load_random_state(snapshot["random"])

    def _find_resized_buffers(self, weights: Any) -> set[WeightKey]:
        """Such a buffer is a cache. It keeps its value, since its module may have recorded the new size."""
        saved = get_entries(weights)
        return {
            key
            for key, get_buffer in self._model.get_buffer_getters().items()
            if self._model.is_tensor(saved.get(key)) and tuple(saved[key].shape) != tuple(get_buffer().shape)
        }

    # Checks. They make no collective call, and wait for the device.

    def is_finite(self) -> bool:
        """Return whether this rank's state is free of NaN, and its parameters and moments of infinity."""
        model = self._model
        parameters, optimizer_values, other_values = self._get_local_values()
        if has_nan_number(optimizer_values) or has_nan_number(other_values):
            return False
        # Infinity is legitimate in a buffer, such as an attention mask, and as the start of a minimum.
        bounded = list(filter(model.is_floating, parameters))
        unbounded = list(filter(model.is_floating, other_values))
        for tensor in filter(model.is_floating, optimizer_values):
            (bounded if tensor.ndim else unbounded).append(tensor)
        return model.are_finite(bounded, unbounded)

    def compute_checksum(self, parameters_only: bool) -> int:
        """Return a hash of this rank's state, or only of its parameters. It is valid in this process."""
        values = self._get_local_values()
        return self._compute_checksum(values[0] if parameters_only else values)

    def _get_local_values(self) -> tuple[list[Any], list[Any], list[Any]]:
        """Return the parameters, the optimizer's values, and all other values of a snapshot."""
        omitted_keys = self._snapshot_omissions.get_keys()
        parameters = self._model.get_named_parameters()
        others = [get_buffer() for get_buffer in self._model.get_buffer_getters().values()]
        others += self.buffers.get_nonpersistent_buffers().values()
        others += get_leaves(self.objects.get_local_states())
        others += [] if self._average is None else self._average.get_averages()
        return (
            [each for key, each in parameters.items() if key not in omitted_keys],
            get_leaves(self._optimizer.get_optimizer_state()),
            others,
        )

    def _compute_checksum(self, tree: Any) -> int:
        leaves = get_leaves(tree)
        fingerprints = self._model.compute_fingerprints(list(filter(self._model.is_tensor, leaves)))
        return hash((*fingerprints, *(repr(each) for each in leaves if isinstance(each, int | float))))

    # The weight average

    def enable_average(self, update_average: Callable[[], object]) -> WeightAverage:
        """Return the run's weight average. `update_average` is called before each use of it."""
        self._update_average = update_average
        self.persistent_snapshots.pop(TRAINING_WEIGHTS_KEY, None)
        if self._average is None:
            self._average = WeightAverage(self._model)
            self._average.load_state(self._saved_average)
            self._saved_average = None
        return self._average

    def apply_average(self) -> None:
        """On every rank, at the run's end: put the average in the model, and keep the training weights."""
        with self.switch.use_training_weights():
            if (average := self._get_average_to_evaluate()) is not None:
                self._optimizer.set_training(False)
                self.persistent_snapshots[TRAINING_WEIGHTS_KEY] = self.create_snapshot(False, False, None)
                average.copy_to_model()

    @contextmanager
    def evaluate(self) -> Iterator[None]:
        """Hold the weights to evaluate in the model. Afterwards the optimizer is in training mode."""
        self.evaluation_count += 1
        try:
            with self.switch.use_evaluation_weights():
                yield
        finally:
            if not self.switch.is_evaluating:
                self._optimizer.set_training(True)

    def has_evaluation_weights(self) -> bool:
        """Return whether `evaluate` would now replace the training weights."""
        is_training = self.switch.is_evaluating or self._optimizer.is_training()
        has_average = self._get_average_to_evaluate() is not None
        return has_average or (self._optimizer.has_evaluation_mode and is_training)

    def _get_average_to_evaluate(self) -> WeightAverage | None:
        self._update_average()
        if self._average is None or TRAINING_WEIGHTS_KEY in self.persistent_snapshots:
            return None
        return self._average if self._average.weight_sum else None

    def _get_average_state(self) -> Mapping[str, Any] | None:
        self._update_average()
        return self._saved_average if self._average is None else self._average.get_state()

    # Checkpoints

    def create_checkpoint_request(
        self, copy: bool, trainable_only: bool, scored: Snapshot | None
    ) -> CheckpointRequest:
        """On every rank, while the model holds the training weights: return what to capture."""
        model = self._model
        model.wait_for_copies()
        entries: dict[str, Any] = {}
        frozen = self.checkpoint_omissions.find_unchanged() if trainable_only else {}
        if trainable_only:
            entries[FROZEN_KEY] = frozen
        scored_weights: Mapping[WeightKey, Any] = {}
        if scored is not None:
            weights = omit_entries(model.get_weights(), self._snapshot_omissions.get_keys())
            differs = self._compute_checksum(weights) != scored.get("scored_checksum")
            if self._backend.communicator.sum([float(differs)])[0]:
                scored_weights = get_entries(scored["weights"])
                if TRAINING_WEIGHTS_KEY not in self.persistent_snapshots:
                    entries[TRAINING_WEIGHTS_KEY] = {"weights": omit_entries(weights, frozen)}
        return CheckpointRequest(
            self._backend, self._staging_area if copy else None, scored_weights, frozen, entries
        )

    def export_snapshots(self, gather_shards: bool) -> dict[str, Any]:
        """On every rank: return the persistent snapshots, the average and unlisted buffers, not copied."""
        self._model.wait_for_copies()
        exported: dict[str, Any] = dict(self.persistent_snapshots)
        if self._average is not None and (average := self._get_average_state()) is not None:
            exported[AVERAGE_KEY] = average
        if buffers := self.buffers.select_for_checkpoint():
            exported[BUFFERS_KEY] = buffers
        if gather_shards and self._model.sharded:
            exported = self._model.gather_shards(exported, keep=self._backend.communicator.rank == 0)
        return exported

    def get_snapshot_templates(self, names: Iterable[str]) -> dict[str, Snapshot]:
        """On every rank: return, for each exported name, live tensors that are sharded as its own are."""
        template = {
            "weights": self._model.get_weights(),
            "objects": self.objects.get_states(ObjectRole.WEIGHTS, ObjectRole.OPTIMIZER),
            "optimizer": self._optimizer.get_optimizer_state(),
        }
        return {name: {**template, "average": template} for name in names}

    def load_snapshots(self, exported: Mapping[str, Any]) -> None:
        """On every rank, after the model is loaded: load `export_snapshots` and a request's `entries`."""
        snapshots = dict(exported)
        self.buffers.record_fingerprints()
        self.buffers.load_buffers(snapshots.pop(BUFFERS_KEY, {}))
        if (frozen := snapshots.pop(FROZEN_KEY, None)) is not None:
            self.checkpoint_omissions.verify_fingerprints(frozen)
        if training_weights := snapshots.pop(TRAINING_WEIGHTS_KEY, None):
            self.restore_snapshot(training_weights)
        average = snapshots.pop(AVERAGE_KEY, None)
        if self._average is None:
            self._saved_average = average
        else:
            self._average.load_state(average)
        self.persistent_snapshots = snapshots
        self.has_loaded_snapshots = True
        if snapshots:
            keys = get_entries(self._model.get_weights()).keys()
            saved = [get_entries(each["weights"]) for each in snapshots.values()]
            self._snapshot_omissions.set_keys(key for key in keys if any(key not in each for each in saved))

    def release_buffers(self) -> None:
        """Free the host memory that is kept for the next checkpoint and the next evaluation."""
        self._staging_area.release_buffers()
        self.switch.release_buffers()

    def _complete_persistent_snapshots(self, key: WeightKey, parameter: Any) -> None:
        """A resumed run could not recover the value that `parameter` had while it was frozen."""
        for snapshot in self.persistent_snapshots.values():
            if key not in get_entries(snapshot["weights"]):
                value = self._model.copy_to_host(parameter)
                snapshot["weights"] = replace_entries(snapshot["weights"], {key: value})
