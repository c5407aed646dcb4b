"""Intercepts the updates of torch optimizers."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ....utils.introspection import get_class_names, get_package_names
from ....utils.patching import PatchSet
from ...updates import Cancel, UpdateInterceptor, iterate_step_callers, wrap_closure
from ...wrappers import OptimizerStack
from ..sharding import is_sharded
from . import cuda_graphs, gradients
from .state import OptimizerState

_IN_BACKWARD = "the optimizer steps inside the backward pass."


class TorchUpdateInterceptor(UpdateInterceptor):
    """Also serves a loop that calls `step` through a reference that is older than the patch.

    accelerate does so under a gradient scaler, and so does an earlier `torch.compile(optimizer.step)`. Such a
    call still runs torch's step hooks. They cannot cancel it, so they skip by hiding the gradients.
    """

    def __init__(self, stacks: Sequence[OptimizerStack], get_parameters: Callable[[], list[Any]]) -> None:
        super().__init__(stacks, get_parameters)
        self._is_captured = False
        self._is_in_hook = False
        self._has_dtensors = False
        self._fsdp_module: Any = None
        self._hooked_step: int | None = None
        """The run's step during a call that only the hooks saw."""

    def get_update_count(self) -> Any:
        return None if self._is_captured else super().get_update_count()

    # Interception

    def _install(self, patches: PatchSet, index: int) -> None:
        stack = self._stacks[index]
        patches.patch(stack.updater, "step", partial(self._call_step, index))
        layers = stack.layers[stack.layers.index(stack.updater) :]
        hooked = next((each for each in layers if hasattr(getattr(type(each), "step", 0), "hooked")), None)
        if hooked is not None and hasattr(hooked, "_optimizer_step_pre_hooks"):
            patches.add_cleanup(hooked.register_step_pre_hook(partial(self._run_pre_hook, index)).remove)
            patches.add_cleanup(hooked.register_step_post_hook(self._run_post_hook).remove)

    # torch.compile must not trace these methods. It still compiles the `step` that the first two call.
    _call_step = torch.compiler.disable(UpdateInterceptor._call_step, recursive=False)
    _call_with_closure = torch.compiler.disable(UpdateInterceptor._call_with_closure, recursive=False)
    _end_step = torch.compiler.disable(UpdateInterceptor._end_step)

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _begin_step(self, index: int) -> bool:
        if cuda_graphs.is_capturing():
            self._is_captured = True
            if self._handler is not None:
                raise RuntimeError(
                    "The optimizer's step is being captured in a CUDA graph, whose replays would not call "
                    "before_update. Call optimizer.step() outside the graph."
                )
            return True
        if self._handler is not None and torch._C._current_graph_task_id() >= 0:
            raise RuntimeError(f"before_update needs the gradients before each update, but {_IN_BACKWARD}")
        return super()._begin_step(index)

    def _run_pre_hook(self, index: int, optimizer: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        return None if self._is_stepping else self._begin_hooked_step(index, args, kwargs)

    def _run_post_hook(self, optimizer: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if not self._is_stepping:
            self._end_hooked_step()

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _begin_hooked_step(self, index: int, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        # A subclass that calls `super().step()` runs the hooks twice. After an error no post-hook has run.
        if not self._is_enabled or self._hooked_step == self._get_step():
            return None
        self._end_step()

        def begin() -> None:
            if not self._begin_step(index):
                self._hide_gradients(self._stacks[index])

        optimizer, *step_args = args
        if self._handler is not None and callable(step_args[0] if step_args else kwargs.get("closure")):
            wrapped_args, kwargs = wrap_closure(tuple(step_args), kwargs, [], begin)
            args = (optimizer, *wrapped_args)
        else:
            self._is_in_hook = True
            try:
                begin()
            finally:
                self._is_in_hook = False
        self._hooked_step = self._get_step()
        return args, kwargs

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _end_hooked_step(self) -> None:
        self._hooked_step = None
        self._end_step()

    def _update_patches(self) -> None:
        # torch iterates over the hooks while it calls them, so that they cannot be removed then.
        if not self._is_in_hook:
            super()._update_patches()

    def _hide_gradients(self, stack: OptimizerStack) -> None:
        state = OptimizerState(stack)
        self._step_cleanups.append(partial(state.load_group_state, state.get_group_state()))
        for parameter in _get_parameters(stack):
            self._step_cleanups.append(partial(setattr, parameter, "grad", parameter.grad))
            parameter.grad = None

    # Gradients

    def _get_restriction(self) -> str | None:
        layers = [layer for stack in self._stacks for layer in stack.layers]
        names = " ".join(
            [*get_package_names(*layers, self._model), *(type(each).__name__ for each in layers)]
        )
        for engine in ("DeepSpeed", "Megatron"):
            if engine.lower() in names.lower():
                return f"{engine} keeps them in buffers of its own."
        parameters = self._get_parameters()
        if any(map(_updates_in_backward, layers)) or any(map(_has_stepping_hook, parameters)):
            return _IN_BACKWARD
        if any(map(cuda_graphs.is_capturable, layers)):
            return f"the replay of a CUDA graph calls no callback. {cuda_graphs.NO_GRAPH_HINT}"
        self._has_dtensors = any(hasattr(each, "to_local") for each in parameters)
        if any(is_sharded(each) and not hasattr(each, "to_local") for each in parameters):
            modules = self._model.modules() if isinstance(self._model, torch.nn.Module) else ()
            wrappers = (each for each in modules if "FullyShardedDataParallel" in get_class_names(each))
            self._fsdp_module = next(wrappers, None)
            if self._fsdp_module is None:
                return "they are sharded, and model= is not the FullyShardedDataParallel wrapper. Pass that."
        return super()._get_restriction()

    def _finalize_gradients(self, index: int, cleanups: list[Cancel]) -> None:
        stack = self._stacks[index]
        # A fused optimizer receives scaled gradients, and divides them in its kernel.
        if (scale := getattr(stack.updater, "grad_scale", None)) is not None:
            self._multiply_gradients(_get_parameters(stack), scale.reciprocal())
            stack.updater.grad_scale = None
        if len(self._stacks) == 1:
            return
        scaler = next(
            (each for each in iterate_step_callers() if isinstance(each, torch.amp.GradScaler)), None
        )
        if scaler is None or not scaler.is_enabled():
            return
        # The scaler unscales each of the other optimizers only when it steps that one.
        scaled = [other for other in self._stacks if other is not stack and _is_scaled(other, scaler)]
        parameters = [parameter for other in scaled for parameter in _get_parameters(other)]
        scale = scaler._get_scale_async()
        self._multiply_gradients(parameters, scale.reciprocal())
        cleanups.append(partial(self._multiply_gradients, parameters, scale))

    def _prepare_step(self, index: int, skip_flag: Any) -> Any:
        optimizer = self._stacks[index].updater
        found_inf = getattr(optimizer, "found_inf", None)
        if skip_flag is not None:
            if found_inf is None:
                self._step_cleanups.append(partial(delattr, optimizer, "found_inf"))
            else:
                skip_flag = skip_flag | (found_inf != 0)
                self._step_cleanups.append(partial(setattr, optimizer, "found_inf", found_inf))
            found_inf = optimizer.found_inf = skip_flag.reshape(()).float()
        if not isinstance(found_inf, Tensor):
            return 1.0
        return _hold((found_inf == 0).reshape(()).to(torch.float32 if found_inf.is_mps else torch.float64))

    def _can_skip_on_device(self) -> bool:
        return all(_can_skip_on_device(stack.updater) for stack in self._stacks)

    def _compute_norm(self) -> Any:
        parameters = self._get_parameters()
        if not parameters:
            return 0.0
        device = parameters[0].device
        if self._fsdp_module is not None:
            flags = [is_sharded(each) for each in parameters]
            return _hold(gradients.compute_flat_norm(parameters, flags, self._fsdp_module))
        compute = gradients.compute_dtensor_norm if self._has_dtensors else gradients.compute_norm
        return _hold(compute(gradients.get_gradients(parameters), device))

    def _multiply_gradients(self, parameters: list[Any], factor: Any) -> None:
        tensors = gradients.get_gradients(parameters)
        if self._has_dtensors:
            tensors = gradients.to_local_tensors(tensors)
        gradients.multiply_gradients(
            tensors, factor if type(factor) is float else factor.detach().reshape(())
        )

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _copy_weights_if_needed(self, index: int) -> Callable[[], object] | None:
        stack = self._stacks[index]
        if not _moves_weights_first(stack.updater):
            return None
        weights = [parameter.detach() for parameter in _get_parameters(stack)]
        return partial(torch._foreach_copy_, weights, [weight.clone() for weight in weights])


def _get_parameters(stack: OptimizerStack) -> list[Any]:
    return [parameter for group in stack.updater.param_groups for parameter in group["params"]]


def _hold(value: Any) -> Any:
    """Return a scalar tensor as a float if reading it needs no wait."""
    return value.item() if type(value) is Tensor and value.is_cpu else value


def _moves_weights_first(optimizer: Any) -> bool:
    """Return whether `step` evaluates its closure at other weights, as SAM and schedule-free variants do."""
    return hasattr(optimizer, "first_step") or type(optimizer).__name__.endswith("Closure")


def _updates_in_backward(optimizer: Any) -> bool:
    is_layerwise = "LayerWiseDummyOptimizer" in get_class_names(optimizer)
    return (
        is_layerwise or hasattr(optimizer, "fused_backward") or getattr(optimizer, "_overlap_with_ddp", False)
    )


def _has_stepping_hook(parameter: Any) -> bool:
    """Return whether a gradient hook of `parameter` calls some object's `step`."""
    hooks = (parameter._post_accumulate_grad_hooks or {}).values()
    codes = (getattr(getattr(hook, "func", hook), "__code__", None) for hook in hooks)
    calls_step = any(code and {"step", "zero_grad"} <= set(code.co_names) for code in codes)
    return calls_step or hasattr(parameter, "_in_backward_optimizers")


def _is_scaled(stack: OptimizerStack, scaler: Any) -> bool:
    states = (scaler._per_optimizer_states.get(id(layer)) for layer in stack.layers)
    return all(state is None or state["stage"].name == "READY" for state in states)


def _can_skip_on_device(optimizer: Any) -> bool:
    """Return whether a `found_inf` tensor leaves the optimizer's weights and state unchanged."""
    if not type(optimizer).step.__module__.startswith("torch.optim."):
        return False
    groups = optimizer.param_groups
    if not all(group.get("fused") for group in groups):
        return False
    # Fused SGD allocates its momentum buffers uninitialized, and relies on that first update to fill them.
    with_momentum = (each for group in groups if group.get("momentum") for each in group["params"])
    return all(each.grad is None or each in optimizer.state for each in with_momentum)
