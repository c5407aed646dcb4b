"""timm's layer-wise decay: a group's `lr_scale`, which timm's schedulers multiply into its rate."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping, Sequence

from ..backends.interfaces.optimizer import OptimizerBackend
from ..utils.validation import validate_nonnegative


def get_pending_scales(
    backend: OptimizerBackend, declared: Sequence[float], resolved: Mapping[int, float]
) -> list[float]:
    """Return each group's `lr_scale`, or 1 if it has none or its declared rate already includes it.

    A rate includes the scale if dividing by it gives the constructor's rate, or the unscaled rate of a group
    with another scale; unless a group with another scale has the same rate. `resolved` has the scales, by
    group index, that will replace those of a loaded optimizer.
    """
    scales = [
        validate_nonnegative(
            resolved.get(index, group["lr_scale"]), f"The lr_scale of parameter group {index}"
        )
        if group.get("lr_scale") is not None
        else 1.0
        for index, group in enumerate(backend.get_param_groups()[: len(declared)])
    ]
    scales_by_rate: dict[str, set[float]] = defaultdict(set)
    scales_by_unscaled_rate: dict[str, set[float]] = defaultdict(set)
    for member in backend.members:
        if (default := member.get_default_rate()) is not None:
            scales_by_unscaled_rate[_round_rate(default)].add(1.0)
    for rate, scale in zip(declared, scales, strict=True):
        scales_by_rate[_round_rate(rate)].add(scale)
        if scale:
            scales_by_unscaled_rate[_round_rate(rate / scale)].add(scale)

    def includes_scale(rate: float, scale: float) -> bool:
        if not scale or len(scales_by_rate[_round_rate(rate)]) > 1:
            return False
        return len(scales_by_unscaled_rate[_round_rate(rate / scale)]) > 1

    return [1.0 if includes_scale(*pair) else pair[1] for pair in zip(declared, scales, strict=True)]


def _round_rate(rate: float) -> str:
    return f"{rate:.5e}"
