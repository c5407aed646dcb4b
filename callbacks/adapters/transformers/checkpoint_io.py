"""Adds the run's state to the trainer's checkpoints, and writes `Checkpoint`'s in the same format."""

from __future__ import annotations

import copy
import json
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch
from transformers.trainer_utils import PREFIX_CHECKPOINT_DIR, SaveStrategy

from ....core.session import CheckpointRequest, CheckpointWrite, Session
from ....core.state import schema
from ....core.utils.introspection import get_class_names
from ....core.utils.patching import PatchSet
from .data_order import DataOrder
from .deferred_files import Files, intercept_tensor_files, read_files, write_files
from .private_api import LoopVariables

_STATE_NAME = "epochend.json"
_SNAPSHOTS_NAME = "epochend.pt"
_DATA_ORDER_NAME = "epochend_data_{rank}.json"


def read_run_state(checkpoint: Path) -> dict[str, Any]:
    """Return the run's state in a checkpoint directory. Raises `ValueError` if it has no valid one."""
    source = f"The checkpoint {checkpoint}"
    path = checkpoint / _STATE_NAME
    try:
        state = json.loads(path.read_bytes()) if path.exists() else {}
    except ValueError as error:
        raise ValueError(
            f"{source} is damaged: {_STATE_NAME} is not JSON. Resume from an earlier checkpoint."
        ) from error
    schema.check(state if isinstance(state, dict) and "transformers" in state else None, source)
    return dict(state)


class TrainerCheckpointIO:
    """The `CheckpointWriter` of a `Trainer`. The trainer's own code decides what a directory holds.

    Args:
        trainer: The trainer.
        loop: The variables of its training loop.
        session: The run's session.
        data_order: This rank's record of the data order.
        get_run_state: On every rank: returns the run's state.
    """

    suffix = ".hf"

    def __init__(
        self,
        trainer: Any,
        loop: LoopVariables,
        session: Session,
        data_order: DataOrder,
        get_run_state: Callable[[], Mapping[str, Any]],
    ) -> None:
        self._trainer = trainer
        self._loop = loop
        self._session = session
        self._data_order = data_order
        self._get_run_state = get_run_state
        self._data_order_name = _DATA_ORDER_NAME.format(rank=trainer.args.process_index)

    def load(self, checkpoint: Path) -> None:
        """Load the snapshots and the RNG state, after the trainer has loaded the model and the optimizer."""
        if (path := checkpoint / _SNAPSHOTS_NAME).exists():
            self._session.load_persistent_snapshots(torch.load(path, map_location="cpu", weights_only=True))
        if not self._trainer.args.ignore_data_skip and (path := checkpoint / self._data_order_name).exists():
            self._data_order.load_state_dict(json.loads(path.read_bytes()), self._loop.train_dataloader)
        self._trainer._load_rng_state(str(checkpoint))

    def save_with_trainer(self, save: Callable[[Any, Any], None], model: Any, trial: Any) -> None:
        """On every rank: call `save`, the trainer's `_save_checkpoint`, and add the run's files.

        They are written first, so a directory that has trainer_state.json has them too.
        """
        trainer = self._trainer
        directory = Path(trainer._get_output_dir(trial), self._get_directory_name())
        is_best = trainer.state.best_global_step == trainer.state.global_step
        session = self._session
        has_scored_weights = is_best and session.has_evaluation_weights()
        scored_weights = session.snapshot_scored_weights() if has_scored_weights else None
        request = session.create_checkpoint_request(scored_weights=scored_weights)
        files = self._collect_own_files(request, is_resumable=not trainer.args.save_only_model)
        write_files(directory, files)
        with self._select_weights(request):
            save(model, trial)

    def capture(self, request: CheckpointRequest) -> CheckpointWrite:
        """On every rank, on the training thread: capture a checkpoint for `Checkpoint`."""
        files = self._collect_own_files(request, is_resumable=True)
        if self._is_saved_by_engine():
            return CheckpointWrite(partial(self._save_in_place, files), is_detached=False)
        with TemporaryDirectory() as temporary_directory:
            directory = Path(temporary_directory, self._get_directory_name())
            with intercept_tensor_files(directory) as tensor_files, self._select_weights(request):
                self._save_under(directory.parent)
            files |= tensor_files | read_files(directory)
        if rank := self._trainer.args.process_index:  # with save_on_each_node, others save the model too
            files = {name: files[name] for name in (self._data_order_name, f"rng_state_{rank}.pth")}
        files, is_detached = request.stage(files)
        return CheckpointWrite(partial(write_files, files=files), is_detached)

    def _get_directory_name(self) -> str:
        return f"{PREFIX_CHECKPOINT_DIR}-{self._trainer.state.global_step}"

    def _is_saved_by_engine(self) -> bool:
        """Return whether the ranks hold shards, which the trainer saves with collective calls."""
        trainer = self._trainer
        is_xla = trainer.args.device.type == "xla"
        is_sharded = trainer.is_fsdp_enabled or self._session.backend.model.sharded
        return bool(is_xla or is_sharded or trainer.is_deepspeed_enabled)

    def _collect_own_files(self, request: CheckpointRequest, *, is_resumable: bool) -> Files:
        state = self._get_run_state()
        files: Files = {}
        if self._trainer.args.should_save:
            files[_STATE_NAME] = json.dumps(state).encode()
        if is_resumable:
            snapshots = self._session.export_snapshots()
            if not self._is_saved_by_engine():  # the entries undo `_select_weights`
                snapshots |= request.entries
            if snapshots and self._trainer.args.should_save:
                files[_SNAPSHOTS_NAME] = snapshots
            files[self._data_order_name] = json.dumps(self._data_order.state_dict()).encode()
        return files

    @contextmanager
    def _select_weights(self, request: CheckpointRequest) -> Iterator[None]:
        """In the block, the trainer saves the weights that `request` selects."""
        model = self._session.model

        def save(original: Callable[..., None], output_dir: Any = None, state_dict: Any = None) -> None:
            weights = model.state_dict()
            selected = request.select_weights(weights)
            # peft makes its own selection, for which it may need frozen weights.
            original(output_dir, weights | selected if "PeftModel" in get_class_names(model) else selected)

        patches = PatchSet()
        if not self._is_saved_by_engine():
            patches.patch(self._trainer, "_save", save)
        try:
            yield
        finally:
            patches.undo()

    def _save_under(self, parent: Path) -> None:
        """Have the trainer save a complete checkpoint in `parent`, and neither push nor track it."""
        trainer = self._trainer
        args = trainer.args
        overridden = copy.copy(args)
        overridden.save_only_model = False
        overridden.push_to_hub = False
        overridden.save_strategy = SaveStrategy.NO

        def save_model(original: Callable[..., None], *arguments: Any, **keywords: Any) -> None:
            original(*arguments, **keywords)  # also saves `args`, so they are overridden only afterwards
            trainer.args = overridden

        patches = PatchSet()
        patches.patch(trainer, "_get_output_dir", lambda *_, **__: str(parent))
        patches.patch(trainer, "save_model", save_model)
        try:
            type(trainer)._save_checkpoint(trainer, self._loop.model, self._loop.trial)
        finally:
            trainer.args = args
            patches.undo()

    def _save_in_place(self, own_files: Files, path: Path) -> None:
        write_files(path, own_files)
        self._save_under(path)
        directory = path / self._get_directory_name()
        # Rank 0 moves what it can see. A rank with a directory of its own then moves the rest.
        for is_turn in (self._trainer.args.process_index == 0, True):
            self._trainer.accelerator.wait_for_everyone()
            if is_turn and directory.exists():
                for child in directory.iterdir():
                    child.rename(path / child.name)
                directory.rmdir()
