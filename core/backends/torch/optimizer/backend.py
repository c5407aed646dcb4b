"""The rates, hyperparameters and checkpoint entries of a torch optimizer."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ....utils.introspection import get_class_names
from ...hyperparameters import Group
from ...interfaces.optimizer import Setter
from ...param_groups import ParamGroupBackend
from ...updates import Cancel
from . import cuda_graphs
from .schedulers import SchedulerFinder
from .state import OptimizerState
from .tensor_cache import TensorCache, to_shortest_float
from .updates import TorchUpdateInterceptor

_UNSUPPORTED_OPTIMIZERS = {
    "Rprop": "ignores a change of rate",
    "ASGD": "applies a change of rate one step late",
}
_OPTION_BUFFERS = {
    "momentum": ("square_avg", "momentum_buffer"),
    "centered": ("square_avg", "grad_avg"),
    "amsgrad": ("exp_avg_sq", "max_exp_avg_sq"),
}
"""For an option: a buffer that identifies RMSprop's or Adam's state, and the one that the option adds."""


class TorchOptimizerBackend(ParamGroupBackend):
    """Rates and hyperparameters that are tensors are filled in place.

    Args:
        optimizer: The object whose `param_groups` the update uses.
        wrapper: The object that the user passed, if that is another.
    """

    interceptor_class = TorchUpdateInterceptor

    def __init__(self, optimizer: Any, wrapper: Any = None) -> None:
        super().__init__(optimizer, wrapper)
        self._tensors = TensorCache()
        self._schedulers = SchedulerFinder(self._stack)
        self._state = OptimizerState(self._stack)
        self._is_captured = False
        self._may_be_in_graph: bool | None = None
        self._step_hooks: list[Callable[[], object]] = []
        self._hook_handle: Any = None
        if self._state.is_partitioned:
            self.optimizers = [optimizer]

    # Rates

    def read_rates(self) -> list[float]:
        read = self._tensors.read_value
        rates = [read(index, group["lr"]) for index, group in enumerate(self.optimizer.param_groups)]
        self.has_float_groups = not self._tensors
        return rates

    def write_rates(self, rates: Sequence[float]) -> None:
        cache = self._tensors
        defaults = self._get_defaults()
        written: dict[int, float] = {}
        for index, (group, rate) in enumerate(zip(self.optimizer.param_groups, rates, strict=False)):
            if (tensor := cache.get_tensor(index)) is None:
                group["lr"] = rate
                continue
            if "lr" in defaults and defaults["lr"] is tensor:  # a later group must not get a scheduled rate
                defaults["lr"] = tensor.clone()
            if written.setdefault(id(tensor), rate) != rate:  # groups that share a tensor now differ
                tensor = cache.set_tensor(index, tensor.clone())
            group["lr"] = cache.fill_tensor(tensor, rate)

    def get_lr_restriction(self) -> str | None:
        for name in get_class_names(self._stack.base):
            if name in _UNSUPPORTED_OPTIMIZERS:
                return f"{name} {_UNSUPPORTED_OPTIMIZERS[name]}. Use another optimizer."
        if getattr(self.optimizer, "_overlap_with_ddp", False):
            return "with overlap_with_ddp=True the optimizer ignores a change of rate. Set that to False."
        if any(group["lr"] is None for group in self.optimizer.param_groups):
            return "the optimizer's rate is None. Give it a number (for Adafactor, with relative_step=False)."
        if not self._has_device_rates():
            if cuda_graphs.is_capturable(self.optimizer):
                return cuda_graphs.CAPTURABLE_RESTRICTION
            if self._may_be_in_graph is None:
                self._may_be_in_graph = cuda_graphs.may_be_in_existing_graph(
                    self.optimizer, self.get_parameters()
                )
            if self._is_captured or self._may_be_in_graph:
                return cuda_graphs.CAPTURED_RESTRICTION
        if scheduler := self._schedulers.find_overwriting():
            return (
                f"{scheduler} is a second scheduler, which would undo that at its next step. Remove it and "
                "give its curve to LRScheduler: schedules.get() knows torch's by name."
            )
        return None

    def watch_graph_capture(self, listener: Callable[[], object]) -> Cancel:
        if not cuda_graphs.has_cuda_parameters(self.get_parameters()):
            return lambda: None

        def check_capture() -> None:
            if cuda_graphs.is_capturing():
                self._is_captured = True
                if not self._has_device_rates():
                    listener()

        return self.add_step_hook(check_capture)

    def add_step_hook(self, hook: Callable[[], object]) -> Cancel:
        # One hook of torch's stays registered until `release_hooks`. A run may be prepared again inside
        # another of torch's hooks, while torch iterates over them.
        base = self._stack.base
        if self._hook_handle is None and hasattr(base, "_optimizer_step_pre_hooks"):
            self._hook_handle = base.register_step_pre_hook(self._call_step_hooks)
        self._step_hooks.append(hook)
        return partial(self._step_hooks.remove, hook)

    def release_hooks(self) -> None:
        super().release_hooks()
        if self._hook_handle is not None:
            self._hook_handle.remove()
            self._hook_handle = None

    def _call_step_hooks(self, optimizer: Any, args: Any, kwargs: Any) -> None:
        if not torch.compiler.is_dynamo_compiling():
            for hook in self._step_hooks:
                hook()

    def _has_device_rates(self) -> bool:
        """The cached tensors count, since a load replaces them in the groups by copies in host memory."""
        groups = enumerate(self.optimizer.param_groups)
        return all(cuda_graphs.is_on_device(self._tensors.get_tensor(i, group["lr"])) for i, group in groups)

    # Other schedulers

    def find_conflicting_scheduler(self) -> str | None:
        return self._schedulers.describe_conflict()

    def add_host_scheduler(self, scheduler: Any) -> None:
        self._schedulers.add_scheduler(scheduler)

    def require_saved_schedulers(self, objects: Iterable[Any]) -> None:
        if name := self._schedulers.find_unlisted(objects):
            raise ValueError(
                f"The optimizer has a {name}, which a checkpoint would omit, so a resumed run would restart "
                'its curve. Create it before the hook, and pass state={"scheduler": scheduler}.'
            )

    def clear_caches(self) -> None:
        self._schedulers.clear_cache()
        self._may_be_in_graph = None

    # Other hyperparameters

    def create_setter(self, name: str, groups: list[int] | None, *, spare_zeros: bool) -> Setter:
        setter = super().create_setter(name, groups, spare_zeros=spare_zeros)
        if cuda_graphs.is_capturable(self.optimizer):
            raise cuda_graphs.create_frozen_hyperparameter_error(name)
        return setter

    def _write_value(self, key: str, position: int | None, index: int, group: Group, value: Any) -> None:
        if self._is_captured:
            raise ValueError(
                f"The optimizer's step was captured in a CUDA graph, which freezes its {key}. Change only "
                "the rate; for a cyclic schedule pass cycle_momentum=False."
            )
        cache = self._tensors
        tensor = cache.get_tensor((key, position, index))
        if tensor is None:
            current = group[key] if position is None else group[key][position]
            if isinstance(current, Tensor) or (position is not None and self._needs_tensor_betas(group)):
                tensor = cache.set_tensor((key, position, index), self._create_tensor(current, group))
            elif not current and value:
                self._add_option_buffers(key, group)
        if tensor is not None:
            value = cache.fill_tensor(tensor, value)
            if position is not None:  # torch takes two tensors or none, and a load replaces both
                other_key = (key, 1 - position, index)
                if cache.get_tensor(other_key) is None:
                    cache.set_tensor(other_key, self._create_tensor(group[key][1 - position], group))
                super()._write_value(key, 1 - position, index, group, cache.get_tensor(other_key))
        super()._write_value(key, position, index, group, value)

    def _create_tensor(self, value: Any, group: Group) -> Any:
        """Return a tensor that only `group` uses. Adam reads its betas, so a new one is in host memory."""
        if isinstance(value, Tensor):
            return value if len(self.optimizer.param_groups) == 1 else value.clone()
        return torch.tensor(value, device="cpu", dtype=torch.float32 if group["lr"].is_mps else torch.float64)

    def _needs_tensor_betas(self, group: Group) -> bool:
        """A tensor rate indicates a compiled step, which each new float beta would recompile."""
        is_adam = isinstance(self.optimizer, torch.optim.Adam | torch.optim.AdamW)
        return isinstance(group["lr"], Tensor) and is_adam and not group.get("fused")

    def _add_option_buffers(self, option: str, group: Group) -> None:
        """An optimizer creates these at a parameter's first update, and only if `option` is then enabled."""
        if option not in _OPTION_BUFFERS:
            return
        companion, name = _OPTION_BUFFERS[option]
        for parameter in group["params"]:
            state = self._stack.base.state.get(parameter, {})
            if companion in state and name not in state:
                state[name] = torch.zeros_like(state[companion])

    def _is_number(self, value: Any) -> bool:
        return super()._is_number(value) or (isinstance(value, Tensor) and value.numel() == 1)

    def _to_float(self, value: Any) -> float:
        return to_shortest_float(value)

    # State

    def get_optimizer_state(self) -> Any:
        return self._state.get_state()

    def load_optimizer_state(self, state: Any) -> None:
        self._state.load_state(state)

    def has_state(self) -> bool:
        return any(
            value is not None for state in self._state.get_parameter_state() for value in state.values()
        )

    def get_checkpoint_entries(self) -> dict[str, Any]:
        if not self._state.is_partitioned:
            entries = super().get_checkpoint_entries()
        else:
            # Fabric's wrapper would consolidate again, on rank 0 alone.
            self.optimizer.consolidate_state_dict(to=0)
            entries = {"optimizer": self.optimizer.state_dict() if self.optimizer.rank == 0 else None}
        attributes = self._state.get_attributes()
        return {**entries, "optimizer_attributes": attributes} if any(attributes) else entries

    def load_checkpoint_entries(self, saved: Mapping[str, Any]) -> None:
        state_dict = self._get_saved_state_dict(saved)
        for name, value in self._get_defaults().items():
            if name not in state_dict["param_groups"][0] and isinstance(value, float | tuple):
                raise ValueError(f"it is for another kind of optimizer, which has no {name}")
        with self._state.keep_training_mode():
            self._load_state_dict(state_dict)
            self._state.load_attributes(saved.get("optimizer_attributes", ()))

    def _load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """torch's load allocates new tensors, but a CUDA graph continues to use the old ones."""
        base = self._stack.base
        captured_state = dict(base.state) if cuda_graphs.may_be_captured(base) else {}
        self.wrapper.load_state_dict(state_dict)
        if captured_state:
            loaded = self._state.get_parameter_state()
            base.state.update(captured_state)
            self._state.load_parameter_state(loaded)

    @property
    def has_evaluation_mode(self) -> bool:
        return self._state.has_evaluation_mode

    def is_training(self) -> bool:
        return self._state.is_training()

    def set_training(self, is_training: bool) -> None:
        self._state.set_training(is_training)
