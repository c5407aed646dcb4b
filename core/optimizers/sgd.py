"""PyTorch Mobile's SGD, over arrays."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np

from ..utils.errors import format_suggestion
from ..utils.validation import validate_nonnegative


class Parameter:
    """An array to train, `.data`, with its gradient `.grad`. An array of floats is updated in place.

    Args:
        data: An array of real numbers.

    Raises:
        TypeError: `data` holds another type.
    """

    def __init__(self, data: Any) -> None:
        array = np.asarray(data)
        if array.dtype.kind not in "fiub":
            raise TypeError(f"A Parameter holds real numbers; got an array of {array.dtype}.")
        if array.dtype.kind != "f":
            array = array.astype(float)
        self.data: Any = array if array.flags.writeable else array.copy()
        self.grad: Any = None

    def __repr__(self) -> str:
        return f"Parameter({self.data!r})"


class SGD:
    """Stochastic gradient descent with torch's arguments, `param_groups` and layout of state.

    With d = grad + weight_decay p, the momentum buffer starts at d and then becomes momentum buffer +
    (1 - dampening) d. The direction is the buffer, or d + momentum buffer with `nesterov`.

    Args:
        params: `Parameter` objects, or groups of them as dicts.
        lr: The learning rate.
        momentum: The decay of the momentum buffer.
        dampening: The share of the gradient that the buffer ignores.
        weight_decay: The L2 factor.
        nesterov: Whether to use Nesterov momentum.
        maximize: Whether to ascend the gradient.

    Raises:
        ValueError: An option is negative, or a parameter is listed twice.
        TypeError: `params` is not an ordered collection of `Parameter` objects.
    """

    def __init__(
        self,
        params: Iterable[Parameter] | Iterable[Mapping[str, Any]],
        lr: float = 1e-3,
        momentum: float = 0.0,
        dampening: float = 0.0,
        weight_decay: float = 0.0,
        nesterov: bool = False,
        *,
        maximize: bool = False,
    ) -> None:
        self.defaults = _validate_options(
            {
                "lr": lr,
                "momentum": momentum,
                "dampening": dampening,
                "weight_decay": weight_decay,
                "nesterov": nesterov,
                "maximize": maximize,
            }
        )
        self.state: dict[Parameter, dict[str, Any]] = {}
        self.param_groups: list[dict[str, Any]] = []
        entries = _to_list(params)
        if not entries:
            raise ValueError("SGD got no parameters. Give it a list of optimizers.Parameter objects.")
        for group in entries if isinstance(entries[0], Mapping) else [{"params": entries}]:
            self.add_param_group(group)

    def add_param_group(self, param_group: Mapping[str, Any]) -> None:
        """Add `{"params": [...], ...}`. Options that it leaves out are the optimizer's defaults."""
        if not isinstance(param_group, Mapping) or "params" not in param_group:
            raise TypeError(f'A parameter group is a dict with the key "params"; got {param_group!r:.80}.')
        for key in param_group.keys() - self.defaults.keys() - {"params"}:
            if hint := format_suggestion(key, [name for name in self.defaults if name not in key]):
                raise ValueError(f"A parameter group has the unknown option {key!r}.{hint}")
        params = param_group["params"]
        params = [params] if isinstance(params, Parameter) else _to_list(params)
        seen = {id(param) for param in self._get_parameters()}
        for param in params:
            if not isinstance(param, Parameter):
                raise TypeError(
                    f"SGD trains optimizers.Parameter(array) objects; got {type(param).__name__}."
                )
            if id(param) in seen:
                raise ValueError("A parameter appears twice, in one group or in two. List it once.")
            seen.add(id(param))
        self.param_groups.append(_validate_options({**self.defaults, **param_group, "params": params}))

    def zero_grad(self, set_to_none: bool = True) -> None:
        """Drop every gradient, or set it to zeros."""
        for param in self._get_parameters():
            param.grad = None if set_to_none or param.grad is None else np.zeros_like(param.data)

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Update every parameter that has a gradient. `closure` is called first, and its loss returned."""
        loss = None if closure is None else closure()
        updates = [(group, p) for group in self.param_groups for p in group["params"] if p.grad is not None]
        for _, param in updates:
            if np.shape(param.grad) != np.shape(param.data):
                raise ValueError(
                    f"A gradient must have its parameter's shape, {np.shape(param.data)}; "
                    f"got {np.shape(param.grad)}. No parameter was updated."
                )
        for group, param in updates:
            param.data -= group["lr"] * self._compute_direction(param, group)
        return loss

    def _compute_direction(self, param: Parameter, group: Mapping[str, Any]) -> Any:
        direction = -np.asarray(param.grad) if group["maximize"] else np.asarray(param.grad)
        if group["weight_decay"]:
            direction = direction + group["weight_decay"] * param.data
        if not (momentum := group["momentum"]):
            return direction
        if param in self.state:
            buffer = self.state[param]["momentum_buffer"]
            buffer *= momentum
            buffer += (1 - group["dampening"]) * direction if group["dampening"] else direction
        else:
            buffer = _copy_with_dtype(param, direction)
            self.state[param] = {"momentum_buffer": buffer}
        return direction + momentum * buffer if group["nesterov"] else buffer

    def state_dict(self) -> dict[str, Any]:
        """Return a copy of the options and momentum buffers, with each parameter named by its position."""
        index = {param: position for position, param in enumerate(self._get_parameters())}
        return {
            "state": {
                index[p]: {"momentum_buffer": s["momentum_buffer"].copy()} for p, s in self.state.items()
            },
            "param_groups": [{**g, "params": [index[p] for p in g["params"]]} for g in self.param_groups],
        }

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Load what `state_dict` returned, also after conversion to JSON."""
        saved = state_dict["param_groups"]
        saved_sizes = [len(group["params"]) for group in saved]
        sizes = [len(group["params"]) for group in self.param_groups]
        if saved_sizes != sizes:
            raise ValueError(
                f"The saved groups hold {saved_sizes} parameters and this optimizer's hold {sizes}. "
                "Build the optimizer with the same groups before loading."
            )
        by_key = dict(
            zip((str(key) for group in saved for key in group["params"]), self._get_parameters(), strict=True)
        )
        state = {}
        for key, entry in state_dict["state"].items():
            param = by_key.get(str(key))
            buffer = entry["momentum_buffer"]
            if param is None or np.shape(buffer) != np.shape(param.data):
                raise ValueError(
                    f"The saved momentum buffer {key!r} has the shape {np.shape(buffer)}, which is not its "
                    "parameter's. Load the state into an optimizer of the same model."
                )
            state[param] = {"momentum_buffer": _copy_with_dtype(param, buffer)}
        self.param_groups = [
            _validate_options({**self.defaults, **group, "params": current["params"]})
            for group, current in zip(saved, self.param_groups, strict=True)
        ]
        self.state = state

    def _get_parameters(self) -> list[Parameter]:
        return [param for group in self.param_groups for param in group["params"]]

    def __getstate__(self) -> dict[str, Any]:
        return {"defaults": self.defaults, "state": self.state, "param_groups": self.param_groups}

    def __repr__(self) -> str:
        return f"SGD({', '.join(f'{key}={value!r}' for key, value in self.defaults.items())})"


def _copy_with_dtype(param: Parameter, values: Any) -> Any:
    return np.array(values, dtype=np.asarray(param.data).dtype)


def _to_list(params: Any) -> list[Any]:
    if isinstance(params, set | frozenset | Mapping | np.ndarray) or not isinstance(params, Iterable):
        raise TypeError(f"Give SGD its parameters or groups as a list; got {type(params).__name__}.")
    return list(params)


def _validate_options(options: dict[str, Any]) -> dict[str, Any]:
    for key in ("lr", "momentum", "dampening", "weight_decay"):
        options[key] = validate_nonnegative(options[key], f"SGD's {key}")
    if options["nesterov"] and (not options["momentum"] or options["dampening"]):
        raise ValueError(
            "Nesterov momentum needs a momentum above 0 and no dampening; got "
            f"momentum={options['momentum']} and dampening={options['dampening']}."
        )
    return options
