"""Captures `Checkpoint`'s files in Lightning's own format, and reads our additions to that format."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from ....core.backends.training_state.state import FROZEN_KEY, TRAINING_WEIGHTS_KEY
from ....core.session import CheckpointRequest, CheckpointWrite, Session
from ....core.utils.introspection import get_class_names
from ....core.utils.patching import patch_method

_ENTRIES_KEY = "epochend entries"
"""What a resume needs if "state_dict" is not the whole of the training weights."""
_WEIGHTS_KEYS = {"FSDPStrategy": "model", "ModelParallelStrategy": "state_dict"}
"""For each strategy that can write a sharded directory, the key of the weights in that directory."""


class LightningCheckpointWriter:
    """The `CheckpointWriter` of a `Trainer`."""

    suffix = ".ckpt"

    def __init__(self, trainer: Any) -> None:
        self._trainer = trainer

    def capture(self, request: CheckpointRequest) -> CheckpointWrite:
        """On every rank: capture what `Trainer.save_checkpoint` would write."""
        trainer = self._trainer
        strategy = trainer.strategy
        saving_class = _get_defining_class(strategy, "save_checkpoint")
        is_known = saving_class in ("Strategy", *_WEIGHTS_KEYS)
        if not is_known or _get_defining_class(trainer, "save_checkpoint") != "Trainer":
            return CheckpointWrite(lambda path: trainer.save_checkpoint(path, weights_only=False))
        connector = trainer._checkpoint_connector
        checkpoint = type(connector).dump_checkpoint(connector, False)  # bypasses `store_evaluated_weights`
        _apply_request(checkpoint, request, strategy)
        if _writes_directory(strategy):
            return _capture_directory(checkpoint, _WEIGHTS_KEYS[saving_class], request)
        if not strategy.is_global_zero:
            return CheckpointWrite(None, request.stage(None)[1])
        contents, is_copy = request.stage(checkpoint)
        plugin = strategy.checkpoint_io
        while "AsyncCheckpointIO" in get_class_names(plugin):  # it would return before the file is complete
            plugin = plugin.checkpoint_io
        if _get_defining_class(plugin, "save_checkpoint") == "TorchCheckpointIO":
            return CheckpointWrite(lambda path: _save_file(path, contents), is_copy)
        return CheckpointWrite(lambda path: plugin.save_checkpoint(contents, path), is_copy)


def store_evaluated_weights(trainer: Any, session: Session) -> Callable[[], None]:
    """Make "state_dict" in Lightning's own checkpoints hold the weights that a validation evaluates.

    The training weights are stored beside them. Returns the function that undoes this.
    """

    def dump_checkpoint(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        checkpoint = original(*args, **kwargs)
        if session.has_evaluation_weights():
            scored = session.snapshot_scored_weights()
            is_resumable = "optimizer_states" in checkpoint
            entries = {TRAINING_WEIGHTS_KEY: session.snapshot(optimizer=False)} if is_resumable else {}
            session.backend.model.wait_for_copies()
            request = CheckpointRequest(session.backend, None, scored["weights"], (), entries)
            _apply_request(checkpoint, request, trainer.strategy)
        return checkpoint

    return patch_method(trainer._checkpoint_connector, "dump_checkpoint", dump_checkpoint)


def read_snapshots(checkpoint: Mapping[str, Any], key: str) -> dict[str, Any]:
    """Return the argument for `Session.load_persistent_snapshots`. `key` holds the exported snapshots."""
    return {**checkpoint.get(key, {}), **checkpoint.get(_ENTRIES_KEY, {})}


def accept_partial_checkpoints(trainer: Any) -> None:
    """From `setup`: let the trainer load a checkpoint that omits frozen parameters, if it is loading one."""
    connector = trainer._checkpoint_connector
    if "restore_model" not in vars(connector):
        connector.restore_model = _PartialModelRestorer(connector)


class _PartialModelRestorer:
    """Replaces a connector's `restore_model`. Unlike a closure, it can be pickled with the trainer."""

    def __init__(self, connector: Any) -> None:
        self._connector = connector

    def __call__(self) -> None:
        connector = self._connector
        checkpoint = connector._loaded_checkpoint or {}
        if frozen_keys := checkpoint.get(_ENTRIES_KEY, {}).get(FROZEN_KEY):
            from ....core.backends.torch.model.backend import remove_wrapper_prefixes

            for key, value in connector.trainer.lightning_module.state_dict().items():
                if remove_wrapper_prefixes(key) in frozen_keys:
                    checkpoint["state_dict"].setdefault(key, value)
        type(connector).restore_model(connector)


def _apply_request(checkpoint: dict[str, Any], request: CheckpointRequest, strategy: Any) -> None:
    model = request.backend.model
    entries = request.entries
    if model.sharded:
        if request.omitted_keys:  # the sharded strategies load the weights themselves, strictly
            entries = {key: each for key, each in entries.items() if key != FROZEN_KEY}
            request = replace(request, omitted_keys=())
        entries = model.gather_shards(entries, keep=strategy.is_global_zero)
        if not _writes_directory(strategy):
            scored = model.gather_shards(request.scored_weights, keep=strategy.is_global_zero)
            request = replace(request, scored_weights=scored)
    checkpoint["state_dict"] = request.select_weights(checkpoint["state_dict"])
    if entries:
        checkpoint[_ENTRIES_KEY] = entries


def _capture_directory(
    checkpoint: dict[str, Any], weights_key: str, request: CheckpointRequest
) -> CheckpointWrite:
    from ....core.backends.torch.checkpoint_io.distributed import capture_directory

    state = {weights_key: checkpoint.pop("state_dict")}
    state |= {f"optimizer_{index}": each for index, each in enumerate(checkpoint.pop("optimizer_states"))}
    return capture_directory(
        state,
        checkpoint,
        lambda path, contents: _save_file(path / "meta.pt", contents),
        request,
        request.backend.communicator,
    )


def _save_file(path: Path, contents: Any) -> None:
    """Lightning's own plugin would first serialize the whole file in memory."""
    import torch

    with path.open("wb") as file:
        torch.save(contents, file)


def _writes_directory(strategy: Any) -> bool:
    is_sharded_fsdp = getattr(strategy, "_state_dict_type", None) == "sharded"
    return is_sharded_fsdp or getattr(strategy, "_save_distributed_checkpoint", False)


def _get_defining_class(target: Any, method: str) -> str:
    """Return the name of Lightning's class whose `method` runs, or "" if another library's does."""
    owner = next(each for each in type(target).__mro__ if method in vars(each))
    is_stock = owner.__module__.partition(".")[0] in ("lightning", "pytorch_lightning", "lightning_fabric")
    return owner.__name__ if is_stock else ""
