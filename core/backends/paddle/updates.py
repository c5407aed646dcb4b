"""Intercepts the updates of paddle optimizers."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import paddle

from ...utils.patching import PatchSet
from ..updates import Cancel, UpdateInterceptor, iterate_step_callers
from ..wrappers import OptimizerStack


class PaddleUpdateInterceptor(UpdateInterceptor):
    """hapi updates through `minimize`, which in dynamic mode only collects the existing gradients.

    paddle clips inside `step`. For the handler to see clipped gradients, they are clipped here instead.
    """

    def _install(self, patches: PatchSet, index: int) -> None:
        updater = self._stacks[index].updater
        patches.patch(updater, "step", partial(self._call_unless_overflowed, index))
        patches.patch(updater, "minimize", partial(self._call_minimize, index))

    def _call_unless_overflowed(
        self, index: int, step: Callable[..., Any], /, *args: Any, **kwargs: Any
    ) -> Any:
        """A gradient scaler calls `step` after an overflow too, and sets a flag that makes it do nothing."""
        if getattr(self._stacks[index].base, "_auxiliary_vars", {}).get("found_inf"):
            return step(*args, **kwargs)
        return self._call_step(index, step, *args, **kwargs)

    def _call_minimize(self, index: int, minimize: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        return self._call_unless_overflowed(index, partial(minimize, *args, **kwargs)) or (None, [])

    def _get_restriction(self) -> str | None:
        names = [type(layer).__name__ for stack in self._stacks for layer in stack.layers]
        if any("Shard" in name for name in names) or any(
            each.is_distributed for each in self._get_parameters()
        ):
            return "paddle has split them over the ranks."
        return None

    def _finalize_gradients(self, index: int, cleanups: list[Cancel]) -> None:
        if len(self._stacks) > 1:
            self._unscale_other_gradients(self._stacks[index], cleanups)
        with paddle.no_grad():
            for stack in self._stacks:
                for group in get_groups(stack.base):
                    if (clip := group.get("grad_clip", stack.base._grad_clip)) is not None:
                        pairs = [(each, _get_gradient(each)) for each in group["params"]]
                        for parameter, clipped in clip([pair for pair in pairs if pair[1] is not None]):
                            _set_gradient(parameter, clipped)

    def _unscale_other_gradients(self, first: OptimizerStack, cleanups: list[Cancel]) -> None:
        """The scaler unscales each of the other optimizers only when it steps that one."""
        scaler = next(
            (each for each in iterate_step_callers() if isinstance(each, paddle.amp.AmpScaler)), None
        )
        if scaler is None or not scaler.is_enable():
            return
        for stack in self._stacks:
            states = (scaler._optimizer_states.get(id(layer)) for layer in stack.layers)
            if stack is not first and all(each is None or each["state"].name == "INIT" for each in states):
                parameters = [each for group in get_groups(stack.base) for each in group["params"]]
                self._multiply_gradients(parameters, 1 / scaler._scale)
                cleanups.append(partial(self._multiply_gradients, parameters, scaler._scale))

    def _prepare_step(self, index: int, skip_flag: Any) -> Any:
        if self._handler is not None:
            optimizer = self._stacks[index].base
            holders = [
                (vars(optimizer), "_grad_clip"),
                *((each, "grad_clip") for each in get_groups(optimizer)),
            ]
            for holder, key in holders:
                if holder.get(key) is not None:
                    self._step_cleanups.append(partial(holder.__setitem__, key, holder[key]))
                    holder[key] = None
        return 1.0

    def _compute_norm(self) -> Any:
        gradients = [each for each in map(_get_gradient, self._get_parameters()) if each is not None]
        if not gradients:
            return 0.0
        dtype = paddle.float64 if any(each.dtype == paddle.float64 for each in gradients) else paddle.float32
        with paddle.no_grad():
            norm = paddle.add_n([_compute_squared_norm(each, dtype) for each in gradients]).sqrt().reshape([])
        return float(norm.item()) if norm.place.is_cpu_place() else norm.astype("float32")

    def _multiply_gradients(self, parameters: list[Any], factor: Any) -> None:
        with paddle.no_grad():
            for parameter in parameters:
                if (gradient := _get_gradient(parameter)) is None:
                    continue
                if gradient.is_selected_rows():
                    _set_gradient(parameter, paddle._C_ops.scale(gradient, float(factor), 0.0, True))
                elif paddle.is_tensor(factor):
                    gradient.multiply_(factor.reshape([]).astype(gradient.dtype))
                else:
                    gradient.scale_(factor)


def get_groups(optimizer: Any) -> list[dict[str, Any]]:
    """Return the parameter groups, also of an optimizer that was given a flat list."""
    groups = optimizer._param_groups
    return groups if isinstance(groups[0], dict) else [{"params": groups}]


def _get_gradient(parameter: Any) -> Any:
    if parameter.stop_gradient:
        return None
    main_gradient = getattr(parameter, "main_grad", None)
    return parameter._grad_ivar() if main_gradient is None else main_gradient


def _set_gradient(parameter: Any, value: Any) -> None:
    gradient = _get_gradient(parameter)
    if gradient.is_selected_rows():
        gradient.copy_(value, False)
    elif value is not gradient:
        paddle.assign(value, gradient)


def _compute_squared_norm(gradient: Any, dtype: Any) -> Any:
    if gradient.is_selected_rows():
        gradient = paddle.nn.clip.get_tensor_from_selected_rows(paddle.nn.clip.merge_selected_rows(gradient))
    return paddle._C_ops.squared_l2_norm(gradient if gradient.dtype == dtype else gradient.astype(dtype))
