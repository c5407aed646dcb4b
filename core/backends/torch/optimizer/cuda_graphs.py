"""The requirements of a step that is captured in a CUDA graph, which replays its constants and addresses."""

from __future__ import annotations

import gc
from collections.abc import Mapping, Sequence
from typing import Any

import torch

_INITIAL_STATE = {"mu_product": 1} | dict.fromkeys(
    (
        *("step", "exp_avg", "exp_avg_sq", "max_exp_avg_sq", "exp_inf"),
        *("square_avg", "grad_avg", "acc_delta", "momentum_buffer"),
    ),
    0,
)
NO_GRAPH_HINT = "If you capture no graph, omit capturable=True, which torch.compile does not need."
CAPTURABLE_RESTRICTION = (
    "the optimizer has capturable=True and a rate in host memory, which a CUDA graph would freeze. Pass "
    f'lr=torch.tensor(..., device="cuda"). {NO_GRAPH_HINT}'
)
CAPTURED_RESTRICTION = (
    "the optimizer has a rate in host memory, which the CUDA graph in this process would freeze. Pass "
    'lr=torch.tensor(..., device="cuda"), and for SGD fused=True.'
)


def is_capturable(optimizer: Any) -> bool:
    """Return whether the user passed `capturable=True`. torch.compile sets the groups' flag by itself."""
    return bool(getattr(optimizer, "defaults", {}).get("capturable"))


def is_capturing() -> bool:
    """Return whether a CUDA graph is being captured now."""
    return bool(torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing())


def has_cuda_parameters(parameters: Sequence[Any]) -> bool:
    """Return whether a step over `parameters` runs on a CUDA device."""
    return any(parameter.is_cuda for parameter in parameters)


def may_be_captured(optimizer: Any) -> bool:
    """Return whether a graph may hold the addresses of the optimizer's state. SGD needs no flag for that."""
    if not isinstance(optimizer, torch.optim.SGD):
        return is_capturable(optimizer)
    groups = optimizer.param_groups
    return all(not each["dampening"] and all(weight.is_cuda for weight in each["params"]) for each in groups)


def may_be_in_existing_graph(optimizer: Any, parameters: Sequence[Any]) -> bool:
    """Return whether an SGD step may have been captured before the run. A graph keeps gradients allocated."""
    return (
        isinstance(optimizer, torch.optim.SGD)
        and has_cuda_parameters(parameters)
        and any(parameter.grad is not None for parameter in parameters)
        and any(issubclass(type(each), torch.cuda.CUDAGraph) for each in gc.get_objects())
    )


def is_on_device(value: Any) -> bool:
    """Return whether a graph would read `value` again at each replay."""
    return isinstance(value, torch.Tensor) and not value.is_cpu


def create_frozen_hyperparameter_error(name: str) -> ValueError:
    """Return the error for setting a hyperparameter that a graph would not read."""
    return ValueError(
        f"The optimizer has capturable=True, and a CUDA graph would freeze its {name}. Change only the rate; "
        f"for a cyclic schedule pass cycle_momentum=False. {NO_GRAPH_HINT}"
    )


def create_initial_state(state: Mapping[str, Any]) -> dict[str, Any]:
    """Return tensors like those of `state` that are equivalent to no state, or `{}` for unknown keys."""
    if not all(key in _INITIAL_STATE and isinstance(value, torch.Tensor) for key, value in state.items()):
        return {}
    return {key: torch.full_like(value, _INITIAL_STATE[key]) for key, value in state.items()}
