"""A backup of the running statistics of torch's normalization layers."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from .tensor_ops import group_indices


class TorchStatisticsBackup:
    """Holds the statistics of `modules` in one flat tensor for each device and dtype."""

    def __init__(self, modules: Sequence[Any]) -> None:
        self._modules = modules
        self.update()

    def update(self) -> None:
        """Copy the current statistics."""
        self._backups = [torch.cat(group) for group in self._get_groups()]

    def repair(self) -> None:
        """Replace each element that is not finite with its copy, and then `update`."""
        for index, group in enumerate(self._get_groups()):
            current = torch.cat(group)
            repaired = torch.where(current.isfinite(), current, self._backups[index].to(current))
            torch._foreach_copy_(group, repaired.split([len(each) for each in group]))
            self._backups[index] = repaired

    def _get_groups(self) -> list[list[Any]]:
        tensors = [getattr(each, name) for each in self._modules for name in ("running_mean", "running_var")]
        return [[tensors[index] for index in indices] for indices in group_indices(tensors)]
