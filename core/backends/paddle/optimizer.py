"""The rate, hyperparameters and state of a paddle optimizer."""

from __future__ import annotations

from collections.abc import Container, Mapping, Sequence
from typing import Any

import numpy as np
import paddle
from paddle import _C_ops

from ...utils.trees import map_leaves
from ..interfaces.optimizer import Groups, Hyperparameters, OptimizerBackend, Setter
from ..wrappers import unwrap_optimizer
from .hyperparameters import Hyperparameter, get_hyperparameter_keys
from .updates import PaddleUpdateInterceptor, get_groups

_MASTER_WEIGHTS = "master_weights"
_LOOKAHEAD_STEP = "lookahead_step"


class PaddleOptimizerBackend(OptimizerBackend):
    """A paddle optimizer has one rate, which each of its groups multiplies by a constant.

    Args:
        optimizer: The optimizer that holds the rate.
        wrapper: The object that the user passed, if that is another.

    Raises:
        ValueError: paddle is in static-graph mode.
    """

    loads_rates = False
    interceptor_class = PaddleUpdateInterceptor

    def __init__(self, optimizer: Any, wrapper: Any = None) -> None:
        if not paddle.in_dynamic_mode():
            raise ValueError(
                "paddle is in static-graph mode, where the learning rate cannot be set. Call "
                "paddle.disable_static() before building the model; paddle.jit.to_static works."
            )
        stack = unwrap_optimizer(optimizer if wrapper is None else wrapper)
        super().__init__(optimizer, [stack])
        self._lookahead = stack.updater if isinstance(stack.updater, paddle.incubate.LookAhead) else None
        self._written_names: set[str] = set()
        self._is_lbfgs = isinstance(optimizer, paddle.optimizer.LBFGS)
        has_standard_setter = getattr(optimizer.set_lr, "__func__", None) is paddle.optimizer.Optimizer.set_lr
        self._has_rate_map = (
            has_standard_setter and not self._is_lbfgs and "_learning_rate_map" in vars(optimizer)
        )

    def get_parameters(self) -> list[Any]:
        return [parameter for group in get_groups(self.optimizer) for parameter in group["params"]]

    def get_param_groups(self) -> Sequence[Mapping[str, Any]]:
        return [{"params": self.get_parameters()}]

    def resolve_groups(self, groups: Groups) -> list[int] | None:
        if groups is not None:
            raise ValueError(
                f"groups={groups!r} is not supported: a paddle optimizer has one rate, which each group "
                "multiplies by a constant. Use one optimizer and one hook for each set of parameters, or "
                "pass a list of optimizers, each of which is then one group."
            )
        return None

    # The rate

    def read_rates(self) -> list[float]:
        return [float(self.optimizer.learning_rate if self._is_lbfgs else self.optimizer.get_lr())]

    def write_rates(self, rates: Sequence[float]) -> None:
        self.optimizer.set_lr(rates[0])
        if self._is_lbfgs:
            self.optimizer.learning_rate = rates[0]

    def swap_rates(self, peaks: list[float], old: float, new: float) -> bool:
        optimizer = self.optimizer
        if not self._has_rate_map:
            return self.swap_group_rates(peaks, [old], [new])
        if optimizer._learning_rate != peaks[0] * old:
            return False
        if new != old:  # `set_lr` without its checks, which double its cost
            rate = peaks[0] * new
            optimizer._learning_rate = rate
            for tensor in optimizer._learning_rate_map.values():
                _C_ops.fill_(tensor, rate)
        return True

    def get_lr_restriction(self) -> str | None:
        if isinstance(self.optimizer, paddle.optimizer.Rprop):
            return "Rprop ignores a change of rate. Use another optimizer."
        if scheduler := self.find_conflicting_scheduler():
            return (
                f"{scheduler} is a second scheduler, and paddle lets nothing else set it. Give the optimizer "
                'a number, and give LRScheduler that curve: schedules.get("paddle.NoamDecay", ...) and so on.'
            )
        return None

    def find_conflicting_scheduler(self) -> str | None:
        rate = self.optimizer._learning_rate
        return (
            f"paddle's {type(rate).__name__}" if isinstance(rate, paddle.optimizer.lr.LRScheduler) else None
        )

    # Other hyperparameters

    def has_hyperparameter(self, name: str) -> bool:
        return name in get_hyperparameter_keys(self.optimizer)

    def read_hyperparameter(self, name: str) -> list[float]:
        return Hyperparameter(self.optimizer, name).read_values()

    def uses_hyperparameter(self, name: str) -> bool:
        return name in self._written_names or any(self.read_hyperparameter(name))

    def create_setter(self, name: str, groups: list[int] | None, *, spare_zeros: bool) -> Setter:
        self._written_names.add(name)
        return Hyperparameter(self.optimizer, name).create_setter(spare_zeros)

    def read_settings(self) -> Hyperparameters:
        settings: Hyperparameters = [{} for _ in get_groups(self.optimizer)]
        for name, key in get_hyperparameter_keys(self.optimizer).items():
            hyperparameter = Hyperparameter(self.optimizer, name)
            if (name, key) != ("momentum", "beta1") and hyperparameter.is_constant():
                for group, value in zip(settings, hyperparameter.read_values(), strict=True):
                    group[name] = value
        return settings

    def write_setting(self, index: int, name: str, value: float) -> None:
        Hyperparameter(self.optimizer, name).write_value(index, value)

    # State

    def get_optimizer_state(self) -> Any:
        """Each key is a role and a parameter's index, since paddle's generated names differ between runs."""
        if self._is_lbfgs:
            return dict(self.optimizer.state)
        self._create_state()
        indices = {parameter.name: index for index, parameter in enumerate(self.get_parameters())}
        masters = getattr(self.optimizer, "_master_weights", None) or {}
        indices |= {master.name: indices[name] for name, master in masters.items()}
        roles = {**self.optimizer._accumulators, _MASTER_WEIGHTS: masters}
        state: dict[str, Any] = {}
        if self._lookahead is not None:
            roles |= self._lookahead._accumulators
            state[_LOOKAHEAD_STEP] = self._lookahead._global_step_var
        return state | {
            f"{role} {indices[name]}": tensor
            for role, tensors in roles.items()
            for name, tensor in tensors.items()
        }

    def load_optimizer_state(self, state: Any) -> None:
        if self._is_lbfgs:
            self.optimizer.state.clear()
            self.optimizer.state.update(map_leaves(_copy_to_tensor, state))
            return
        self._create_state({int(key.rpartition(" ")[2]) for key in state if key != _LOOKAHEAD_STEP})
        current = self.get_optimizer_state()
        if unknown_keys := state.keys() - current.keys():
            raise ValueError(f"{type(self.optimizer).__name__} has no state {min(unknown_keys)!r}")
        for key, value in state.items():
            current[key].set_value(value)

    def get_checkpoint_entries(self) -> dict[str, Any]:
        entries = {"optimizer": self.get_optimizer_state()}
        if scheduler := self.find_conflicting_scheduler():
            entries[scheduler] = self.optimizer._learning_rate.state_dict()
        return entries

    def load_checkpoint_entries(self, saved: Mapping[str, Any]) -> None:
        self.load_optimizer_state(self._get_saved_state_dict(saved))
        if (scheduler := self.find_conflicting_scheduler()) and scheduler in saved:
            self.optimizer._learning_rate.set_state_dict(saved[scheduler])

    def _create_state(self, frozen_indices: Container[int] = ()) -> None:
        """Create what paddle creates at the first step, for trainable parameters and `frozen_indices`."""
        parameters = enumerate(self.get_parameters())
        names = {each.name for index, each in parameters if index in frozen_indices or not each.stop_gradient}
        block = paddle.base.framework.default_main_program().global_block()
        for group in get_groups(self.optimizer):
            members = [parameter for parameter in group["params"] if parameter.name in names]
            self.optimizer._create_accumulators(
                block, {**group, "params": members} if len(group) > 1 else members
            )
            if self._lookahead is not None:
                existing = self._lookahead._accumulators.get(self._lookahead._slow_str, ())
                self._lookahead._create_accumulators(
                    block, [each for each in members if each.name not in existing]
                )
        if self._lookahead is not None and self._lookahead._global_step_var is None:
            self._lookahead._global_step_var = paddle.zeros([1], "int32")


def _copy_to_tensor(value: Any) -> Any:
    return paddle.to_tensor(value) if isinstance(value, np.ndarray) or paddle.is_tensor(value) else value
