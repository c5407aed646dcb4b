"""The interface to an optimizer: rates, hyperparameters, state and gradients."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import cached_property
from operator import mul
from typing import Any

from ...utils.errors import format_suggestion
from ...utils.trees import map_leaves
from ..hyperparameters import SCHEDULED_PREFIX
from ..updates import Cancel, UpdateInterceptor
from ..wrappers import OptimizerStack

type Groups = Sequence[int | str] | None
type Setter = Callable[[float], object]
type Hyperparameters = list[dict[str, float]]
"""Each group's numeric settings, by name."""


class OptimizerBackend(ABC):
    """One optimizer, or several that act as one.

    Args:
        optimizer: The object that holds the rates.
        stacks: The layers of each optimizer.
    """

    loads_rates = True
    """Whether loading the optimizer's state overwrites its rates."""
    has_float_groups = False
    """Whether every rate was a plain float in `optimizer.param_groups` at the last `read_rates`."""
    interceptor_class: type[UpdateInterceptor] = UpdateInterceptor

    def __init__(self, optimizer: Any, stacks: Sequence[OptimizerStack]) -> None:
        self.optimizer = optimizer
        self.stacks = stacks
        self.wrappers = [stack.wrapper for stack in stacks]
        """The objects that the user passed."""
        self.optimizers = [stack.base for stack in stacks]
        """The innermost optimizers."""

    @property
    def members(self) -> Sequence[OptimizerBackend]:
        """The backend of each optimizer."""
        return [self]

    # Groups

    @abstractmethod
    def get_parameters(self) -> list[Any]:
        """Return the optimizer's parameters, in order."""

    @abstractmethod
    def get_param_groups(self) -> Sequence[Mapping[str, Any]]:
        """Return the groups that have a rate of their own."""

    def resolve_groups(self, groups: Groups) -> list[int] | None:
        """Return the indices of groups that are given by index or name."""
        if groups is None:
            return None
        names = [group.get("name") for group in self.get_param_groups()]
        indices: set[int] = set()
        for key in groups:
            matches = {index for index, name in enumerate(names) if key in (index, index - len(names), name)}
            if not matches:
                known = [name for name in names if isinstance(name, str)]
                raise ValueError(
                    f"The optimizer has no parameter group {key!r}.{format_suggestion(key, known)} It has "
                    f'{len(names)}, with the names {known}. Choose by index, or give the group a "name".'
                )
            indices |= matches
        return sorted(indices)

    # Rates

    @abstractmethod
    def read_rates(self) -> list[float]:
        """Return the rate that each group holds."""

    @abstractmethod
    def write_rates(self, rates: Sequence[float]) -> None:
        """Set each group's rate."""

    @abstractmethod
    def swap_rates(self, peaks: list[float], old: float, new: float) -> bool:
        """Compare and set each group's rate, from `peak * old` to `peak * new`.

        Returns `False` at the first group that holds another rate. Earlier groups may have been set.
        """

    def swap_group_rates(self, peaks: list[float], old: list[float], new: list[float]) -> bool:
        """Like `swap_rates`, with factors for each group. It sets either all rates or none."""
        if self.read_rates() != list(map(mul, peaks, old)):
            return False
        if new != old:
            self.write_rates(list(map(mul, peaks, new)))
        return True

    def get_default_rate(self) -> float | None:
        """Return the rate that was passed to the optimizer's constructor, if the optimizer stores it."""
        return None

    def get_lr_restriction(self) -> str | None:
        """Return why the optimizer would not apply a new rate, with the fix."""
        return None

    def watch_graph_capture(self, listener: Callable[[], object]) -> Cancel:
        """Call `listener` if a step is captured in a graph that freezes the rate."""
        return lambda: None

    # Other schedulers

    def find_conflicting_scheduler(self) -> str | None:
        """Return the description of another scheduler that acts on the optimizer."""
        return None

    def add_host_scheduler(self, scheduler: Any) -> None:  # noqa: B027
        """Declare a scheduler that the host steps: the object, or the name of one that it creates later."""

    def require_saved_schedulers(self, objects: Iterable[Any]) -> None:  # noqa: B027
        """Raise `ValueError` if a checkpoint with these further `objects` would omit another scheduler."""

    def clear_caches(self) -> None:  # noqa: B027
        """Forget the results of searches for schedulers and graphs, as a run is prepared."""

    # Other hyperparameters

    @abstractmethod
    def has_hyperparameter(self, name: str) -> bool:
        """Return whether `create_setter` accepts `name`."""

    @abstractmethod
    def read_hyperparameter(self, name: str) -> list[float]:
        """Return its value in each group."""

    def uses_hyperparameter(self, name: str) -> bool:
        """Return whether it is nonzero in some group, or is 0 only because of a schedule."""
        marker = SCHEDULED_PREFIX + name
        return any(self.read_hyperparameter(name)) or any(marker in each for each in self.get_param_groups())

    @abstractmethod
    def create_setter(self, name: str, groups: list[int] | None, *, spare_zeros: bool) -> Setter:
        """Return the function that sets it in `groups`. See `GroupSetter` for `spare_zeros`."""

    @abstractmethod
    def read_settings(self) -> Hyperparameters:
        """Return each group's numeric and boolean options that affect an update, except the rate."""

    def read_default_settings(self) -> Hyperparameters:
        """Return the constructor's arguments for those options, as far as the optimizer stores them."""
        return [{} for _ in self.read_settings()]

    @abstractmethod
    def write_setting(self, index: int, name: str, value: float) -> None:
        """Set one value of `read_settings`."""

    # State

    @abstractmethod
    def get_optimizer_state(self) -> Any:
        """Return everything that updates change in the optimizer and its wrappers. It is not a copy."""

    @abstractmethod
    def load_optimizer_state(self, state: Any) -> None:
        """Copy in the result of `get_optimizer_state`. Load the weights first."""

    def has_state(self) -> bool:
        """Return whether the optimizer keeps state between updates, such as momentum."""
        leaves: list[Any] = []
        map_leaves(leaves.append, self.get_optimizer_state())
        return any(leaf is not None for leaf in leaves)

    @abstractmethod
    def get_checkpoint_entries(self) -> dict[str, Any]:
        """On every rank: return the optimizer's entries of a checkpoint. Only rank 0's are complete."""

    @abstractmethod
    def load_checkpoint_entries(self, saved: Mapping[str, Any]) -> None:
        """Load those entries of a checkpoint. Load the weights first."""

    def count_missing_groups(self, saved: Mapping[str, Any]) -> int:
        """Return how many more groups a checkpoint has than the last optimizer."""
        return 0

    @property
    def has_evaluation_mode(self) -> bool:
        """Whether the optimizer puts other weights in the model for evaluation, as schedule-free ones do."""
        return False

    def is_training(self) -> bool:
        """Return `False` if the optimizer is in that mode."""
        return True

    def set_training(self, is_training: bool) -> None:  # noqa: B027
        """Call the optimizer's `train()` or `eval()`, if it has them."""

    # Updates and gradients

    @cached_property
    def updates(self) -> UpdateInterceptor:
        """The interceptor of `step`, which is installed only while it is used."""
        return self.interceptor_class(self.stacks, self.get_parameters)

    def intercept_updates(self, before_update: Callable[[], bool]) -> Cancel:
        """Call `before_update` once before each update, and skip the update if it returns `False`.

        Raises:
            ValueError: The gradients are not accessible before an update.
        """
        return self.updates.set_handler(before_update)

    def call_before_next_update(self, action: Callable[[], object]) -> Cancel:
        """Call `action` once, when the optimizer's `step` is next called."""
        return self.updates.add_listener(action, once=True)

    def add_step_hook(self, hook: Callable[[], object]) -> Cancel:
        """Call `hook` before each step that is not compiled, if the framework can do so at almost no cost."""
        return lambda: None

    def release_hooks(self) -> None:
        """Remove everything that observes `step`, except the handler of `intercept_updates`."""
        self.updates.release()

    def get_gradient_norm(self) -> Any:
        """Return the global L2 norm of the gradients, held like a loss."""
        return self.updates.get_gradient_norm()

    def scale_gradients(self, factor: Any) -> None:
        """Multiply every gradient by `factor`, a float or a held value."""
        self.updates.scale_gradients(factor)

    def skip_update_if(self, flag: Any) -> bool:
        """Skip the pending update if the held `flag` is set. Returns `False` if that needs a device read."""
        return self.updates.skip_update_if(flag)

    def track_updates(self) -> None:
        """Start counting the updates that are not skipped."""
        self.updates.start_counting()

    def get_update_count(self) -> Any:
        """Return that count, held like a loss, or `None` while updates cannot be observed."""
        return self.updates.get_update_count()

    @staticmethod
    def _get_saved_state_dict(saved: Mapping[str, Any]) -> Any:
        """Return a checkpoint's entry for a single optimizer."""
        if "members" in saved["optimizer"]:
            raise ValueError(f"it holds {len(saved['optimizer']['members'])} optimizers, and this run has 1")
        return saved["optimizer"]
