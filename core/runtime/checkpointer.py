"""The contents of a checkpoint, for hosts that have no complete checkpoint of their own."""

from __future__ import annotations

import os
import zlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Any

from ..backends.training_state.objects import is_loader
from ..backends.training_state.state import FROZEN_KEY
from ..backends.training_state.weights import complete_weights, get_entries
from ..distributed.consistency import Invariant, require_equal
from ..session import CheckpointRequest, CheckpointWrite
from ..state import schema
from ..utils.errors import logger
from ..utils.serialization import is_stateful, load_object_state
from ..utils.storage import open_local_path, redact_url
from .batch_iterator import BatchIterator
from .runner import Runner

_MAX_DETAIL_LENGTH = 250


class Checkpointer:
    """Saves and loads the run's state, the training state, and each rank's random state.

    Args:
        runner: The run.
        batches: Provides the random state and the order of the data.
        objects: The adapter's `state=`.

    Raises:
        TypeError: One of `objects` cannot be saved and loaded.
    """

    def __init__(self, runner: Runner, batches: BatchIterator, objects: Mapping[str, Any]) -> None:
        self._runner = runner
        self._session = runner.session
        self._training_state = runner.session.training_state
        self._io = runner.session.backend.checkpoint_io
        self._batches = batches
        self._loaded_gradient_step: int | None = None
        self._objects = batches.adopt(objects)
        self._training_state.objects.add_objects(self._objects)
        self._session.set_checkpoint_writer(self)
        runner.add_begin_action(self._require_savable_run)

    @property
    def suffix(self) -> str:
        """The extension of a checkpoint's name."""
        return self._io.suffix

    def capture(self, request: CheckpointRequest) -> CheckpointWrite:
        """On every rank: capture a checkpoint."""
        self._runner.before_checkpoint()
        session = self._session
        rank_state: dict[str, Any] = {
            "randomness": self._batches.state_dict(),
            "state": self._get_states(loaders=True),
        }
        if self._runner.state.progress.steps in (self._runner.state.carried_step, self._loaded_gradient_step):
            rank_state["gradients"] = self._get_gradients()
        if session.communicator.size > 1:
            rank_state = session.copy_to_host(rank_state)
        entries = {
            "run": self._runner.state_dict(),
            "state": self._get_states(loaders=False),
            "ranks": session.gather(rank_state),
            "kept": {**self._training_state.export_snapshots(gather_shards=False), **request.entries},
        }
        return self._io.capture(entries, request)

    def resume(self, location: str | os.PathLike[str]) -> None:
        """Load the checkpoint at a path or an fsspec URL.

        Raises:
            FileNotFoundError: `location` does not exist.
            ValueError: The checkpoint is damaged, or does not fit the model or the optimizer.
        """
        source = f"The checkpoint {redact_url(location)}"
        self._runner.update_host(state_source=source)
        try:
            with open_local_path(location) as path:
                with _wrap_load_error(
                    f"{source} cannot be read",
                    f"It is damaged, or is not a {self.suffix} checkpoint that Checkpoint wrote. Resume from "
                    "an earlier one; for a directory of checkpoints, pass Checkpoint.latest(dir).",
                ):
                    saved = self._io.read(path)
                schema.check(saved.get("run"), source)
                with _wrap_load_error(
                    f"{source} does not fit",
                    "Build the model, the optimizer with its parameter groups, and state= as they were when "
                    "it was saved, or load only the weights and start a new run.",
                ):
                    self._load_training_state(saved)
        except FileNotFoundError as error:
            message = f"{source} does not exist. Checkpoint.latest(dir) returns the newest, or None."
            raise FileNotFoundError(message) from error
        self._runner.load_state_dict(saved["run"], optimizer_loaded=True)
        rank = self._session.communicator.rank
        if rank < len(saved["ranks"]):
            self._batches.load_state_dict(saved["ranks"][rank]["randomness"])
            self._load_gradients(saved["ranks"][rank].get("gradients", {}))

    def _require_savable_run(self) -> None:
        session = self._session
        if not session.saves_checkpoints:
            return
        if not (session.model is None or is_stateful(session.model)):
            raise TypeError(
                f"model= must have state_dict() and load_state_dict(); got {session.model!r:.100}. "
                "Give one model, and any others in state=."
            )
        if restriction := self._io.get_save_restriction():
            raise ValueError(f"A checkpoint could not hold this run: {restriction}")
        session.backend.optimizer.require_saved_schedulers(self._objects.values())
        if session.communicator.size > 1:
            layout = self._io.get_layout()
            summary = f"{len(layout)} with the checksum {zlib.crc32(repr(layout).encode()):08x}"
            fix = "A checkpoint would hold only rank 0's. Save with the engine's own call and state_dict()."
            require_equal(session.communicator, Invariant("parameters", summary, fix))

    def _load_training_state(self, saved: Mapping[str, Any]) -> None:
        rank = self._session.communicator.rank
        weights = saved["model"]
        if frozen_keys := saved["kept"].get(FROZEN_KEY):
            current = get_entries(self._session.backend.model.get_weights())
            weights = complete_weights(weights, {key: current[key] for key in frozen_keys if key in current})
        if FROZEN_KEY not in saved["kept"]:  # the load replaces the values that the script recreates
            self._session.track_frozen_parameters()
        self._io.load({**saved, "model": weights})
        shared_states = self._io.fetch_entry(saved, "state", partial(self._get_states, loaders=False))
        states = {**shared_states, **saved["ranks"][rank % len(saved["ranks"])]["state"]}
        for name, target in self._objects.items():
            if name in states and hasattr(target, "parameters"):
                self._session.backend.model.load_object(target, states[name])
            elif name in states:
                load_object_state(target, states[name])
            elif rank == 0:
                logger.warning("state[%r] starts afresh: the checkpoint holds only %s.", name, list(states))
        get_template = partial(self._training_state.get_snapshot_templates, saved["kept"])
        self._session.load_persistent_snapshots(self._io.fetch_entry(saved, "kept", get_template))

    def _get_gradients(self) -> dict[int, Any]:
        """Return the gradients of an unfinished accumulation, by the index of their parameter."""
        backend = self._session.backend
        parameters = [] if backend.model.sharded else backend.optimizer.get_parameters()
        return {index: each.grad for index, each in enumerate(parameters) if each.grad is not None}

    def _load_gradients(self, gradients: Mapping[int, Any]) -> None:
        backend = self._session.backend
        parameters = backend.optimizer.get_parameters()
        for index, gradient in gradients.items():
            backend.model.set_gradient(parameters[index], gradient)
            self._loaded_gradient_step = self._runner.state.progress.steps

    def _get_states(self, *, loaders: bool) -> dict[str, Any]:
        """Each rank saves its own loaders. The other objects are equal on all ranks, and are saved once."""
        return {name: each.state_dict() for name, each in self._objects.items() if is_loader(each) == loaders}


@contextmanager
def _wrap_load_error(problem: str, fix: str) -> Iterator[None]:
    try:
        yield
    except (MemoryError, PermissionError):
        raise
    except Exception as error:  # a damaged file can raise anything
        detail = str(error).strip().partition("\n")[0][:_MAX_DETAIL_LENGTH].removesuffix(".")
        raise ValueError(f"{problem} ({detail or type(error).__name__}). {fix}") from error
