"""Recreates, on a resume, the parameter groups that were added during the saved run."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from ....utils.patching import patch_method
from ...interfaces.model import ModelBackend


def describe_groups(groups: Sequence[Mapping[str, Any]], model: ModelBackend) -> list[list[list[Any]]]:
    """Return the name and `requires_grad` of each group's parameters, or `[]` if one has no name."""
    if not groups:
        return []
    names = {id(each): key for key, each in model.get_named_parameters().items() if isinstance(key, str)}
    if any(id(parameter) not in names for group in groups for parameter in group["params"]):
        return []
    return [[[names[id(each)], each.requires_grad] for each in group["params"]] for group in groups]


def restore_groups(optimizer: Any, model: ModelBackend, groups: Sequence[Sequence[Sequence[Any]]]) -> None:
    """Add the groups that `describe_groups` returned. The user's own call to add each is then ignored."""
    parameters = model.get_named_parameters()
    has_names = "param_names" in optimizer.param_groups[0]
    restored_groups = []
    for group in groups:
        named = [(name, parameters[model.normalize_key(name)].requires_grad_(flag)) for name, flag in group]
        members = [parameter for _, parameter in named]
        optimizer.add_param_group({"params": named if has_names else members})
        restored_groups.append(set(members))

    def add_unless_restored(add_group: Callable[..., None], param_group: Mapping[str, Any]) -> None:
        entries = param_group["params"]
        entries = [entries] if isinstance(entries, torch.Tensor) else list(entries)
        requested = {each[1] if isinstance(each, tuple) else each for each in entries}
        if requested not in restored_groups:
            add_group({**param_group, "params": entries})
            return
        restored_groups.remove(requested)
        if not restored_groups:
            undo()

    undo = patch_method(optimizer, "add_param_group", add_unless_restored)
