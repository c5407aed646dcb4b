"""Reads the run's properties from a `Trainer`, and rejects set-ups that cannot be served."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from numbers import Real
from typing import Any

from ....core import Callback
from ....core.utils.introspection import get_class_names
from ...operations.preemption import Preemption
from .private_api import LoopVariables

_SPEED_SUFFIXES = ("_runtime", "_per_second", "_model_preparation_time")


def require_supported_setup(trainer: Any, callbacks: Iterable[Callback]) -> None:
    """Raise `ValueError` for a layer-wise optimizer, or two handlers of SIGTERM."""
    args = trainer.args
    if "LayerWiseDummyOptimizer" in get_class_names(getattr(trainer.optimizer, "optimizer", None)):
        raise ValueError(
            f"optim={getattr(args.optim, 'value', args.optim)!r} is layer-wise: it has an optimizer and a "
            "scheduler for each parameter, which TransformersCallback cannot control. Use the variant "
            'without "_layerwise".'
        )
    if args.enable_jit_checkpoint and any(isinstance(each, Preemption) for each in callbacks):
        raise ValueError(
            "enable_jit_checkpoint=True and Preemption would both handle SIGTERM. Set "
            "enable_jit_checkpoint=False: Preemption saves through Checkpoint."
        )


def get_rank_restriction(args: Any, connected_rank_count: int) -> str | None:
    """Return why the trainer's ranks cannot exchange values, with the fix."""
    if args.world_size > connected_rank_count:
        return "this Trainer's ranks are not connected by torch.distributed. Launch it with torchrun."
    if args.world_size > 1 and args.enable_jit_checkpoint:
        return "with enable_jit_checkpoint=True each saves at its own step. Use Preemption instead."
    return None


def get_log_interval(trainer: Any, loop: LoopVariables) -> int:
    """Return the number of steps between two of the trainer's logs, or 0 if it makes none."""
    intervals = {"steps": trainer.state.logging_steps, "epoch": loop.num_update_steps_per_epoch}
    strategy = trainer.args.logging_strategy
    return int(intervals.get(getattr(strategy, "value", strategy), 0))


def convert_metrics(metrics: Mapping[str, Any]) -> dict[str, float]:
    """Rename each scalar `eval_x` to `val_x`, and drop the rest and the timings."""
    return {
        f"val_{name.removeprefix('eval_')}": float(value)
        for name, value in metrics.items()
        if name.startswith("eval_") and isinstance(value, Real) and not name.endswith(_SPEED_SUFFIXES)
    }
