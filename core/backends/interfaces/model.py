"""The interface to a model: its weights, its losses, and operations on its framework's tensors."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any, Protocol

from ...utils.validation import to_float
from .optimizer import OptimizerBackend

type WeightKey = str | int
"""A name in the model's state dict, or an index into the parameters of an optimizer with no model."""


class StatisticsBackup(Protocol):
    """A copy, on their device, of the running statistics of normalization layers. It never waits."""

    def update(self) -> None:
        """Copy the current statistics."""

    def repair(self) -> None:
        """Replace each element that is not finite with its copy, and then `update`."""


class ModelBackend(ABC):
    """The weights of `model`, which may be `None`, and of the optimizer's other parameters."""

    engine: str | None = None
    """The name of a library that trains master weights of its own, which no snapshot contains."""
    sharded = False
    """Whether each rank holds only a part of the weights."""
    has_flat_shards = False
    """Whether `get_named_parameters` returns flattened shards, which are valid only on this rank."""

    def __init__(self, model: Any, optimizer_backend: OptimizerBackend) -> None:
        self.model = model
        self._optimizer_backend = optimizer_backend

    # Losses

    def hold_loss(self, loss: Any) -> Any:
        """Return the loss as a float if that needs no wait, else as a private copy on its device."""
        return to_float(loss, "The loss")

    def read_losses(self, held: Sequence[Any]) -> list[float]:
        """Return held losses as floats, with one wait for each device and no collective call."""
        return list(held)

    # Weights. No getter returns a copy.

    @abstractmethod
    def get_weights(self) -> Any:
        """Return the model's state dict, or without a model the optimizer's parameters."""

    @abstractmethod
    def load_weights(self, weights: Any) -> None:
        """Copy in what `get_weights` returned."""

    def normalize_key(self, key: WeightKey) -> WeightKey:
        """Return the key that `get_weights` uses for an entry of the model's own state dict."""
        return key

    def get_other_parameters(self) -> list[Any]:
        """Return the optimizer's parameters that `get_weights` omits."""
        return []

    @abstractmethod
    def get_named_parameters(self) -> dict[WeightKey, Any]:
        """Return the parameters of the model and of the optimizer. A tied one appears under each name."""

    def get_buffer_getters(self, persistent: bool = True) -> dict[str, Callable[[], Any]]:
        """Return a getter for each persistent, or each other, buffer. A module may replace the tensor.

        Without a model they are the buffers of the modules that contain the optimizer's parameters.
        """
        return {}

    def is_on_device(self) -> bool:
        """Return whether some of the optimizer's parameters are outside host memory."""
        return False

    def is_state_finite(self) -> bool:
        """Return whether this rank's part of the parameters is finite. It waits for the device."""
        return self.are_finite(list(filter(self.is_floating, self.get_named_parameters().values())))

    def is_frozen(self, parameter: Any) -> bool:
        """Return whether `parameter` receives no gradient."""
        return False

    def call_on_gradient(self, parameter: Any, action: Callable[[], object]) -> Callable[[], object]:
        """Call `action` whenever the frozen `parameter` receives a gradient. Returns what cancels that."""
        raise NotImplementedError

    def set_gradient(self, parameter: Any, gradient: Any) -> None:
        """Give `parameter` a copy of `gradient`, which is in host memory."""
        parameter.grad = gradient.copy()

    def invalidate_weight_caches(self) -> None:  # noqa: B027
        """Discard gathered or cast copies of the parameters, so that the next forward pass sees a write."""

    def create_statistics_backup(self) -> StatisticsBackup | None:
        """Return a backup of the running statistics, or `None` if the model has none."""
        return None

    # Other objects with a state dict

    @abstractmethod
    def get_local_state(self, target: Any) -> Any:
        """Return the values in the state of `target`, with no collective call."""

    @abstractmethod
    def load_object(self, target: Any, state: Any) -> None:
        """Load a staged state dict into `target`, which gets no reference to the buffers of `state`."""

    # Tensors

    @abstractmethod
    def is_tensor(self, value: Any) -> bool:
        """Return whether `value` is an array of this framework."""

    @abstractmethod
    def is_floating(self, value: Any) -> bool:
        """Return whether `value` is an array of floating-point or complex numbers."""

    @abstractmethod
    def stage(self, tree: Any, reuse: Any = None) -> Any:
        """Start a copy of nested data in host memory, overwriting the buffers of `reuse`, an earlier copy.

        The copy is ordered before all later work on the device. The host may read it after
        `wait_for_copies`.
        """

    def wait_for_copies(self) -> None:  # noqa: B027
        """Block until every copy that `stage` started is complete."""

    def copy_to_host(self, tree: Any) -> Any:
        """Return a complete copy of nested data, with its tensors in host memory."""
        staged = self.stage(tree)
        self.wait_for_copies()
        return staged

    @abstractmethod
    def count_bytes(self, tree: Any) -> int:
        """Return the size of the buffers that `stage` needs for `tree`."""

    def gather_shards(self, tree: Any, keep: bool) -> Any:
        """On every rank: replace each shard in `tree` with the whole tensor if `keep`, else with `None`."""
        return tree

    @abstractmethod
    def assign(self, targets: Sequence[Any], sources: Sequence[Any]) -> None:
        """Copy each source into its target. Raises `ValueError` if their shapes differ."""

    @abstractmethod
    def are_finite(self, tensors: Sequence[Any], unbounded_tensors: Sequence[Any] = ()) -> bool:
        """Return whether this rank's part of `tensors` is finite, and of `unbounded_tensors` is not NaN."""

    @abstractmethod
    def compute_fingerprints(self, tensors: Sequence[Any], whole: bool = False) -> list[int]:
        """Return a hash of the bits of each tensor: of this rank's shard or, collectively, of the `whole`."""

    @abstractmethod
    def create_average(self, tensor: Any) -> Any:
        """Return a copy of `tensor` on its device, in float32 or wider."""

    @abstractmethod
    def update_averages(self, averages: Sequence[Any], tensors: Sequence[Any], weight: float) -> None:
        """Move each average by the fraction `weight` of the distance to its tensor."""


def require_equal_shapes(target: Any, source: Any) -> None:
    """Raise `ValueError` unless the saved tensor `source` has the shape of `target`."""
    if tuple(target.shape) != tuple(source.shape):
        raise ValueError(f"a tensor of shape {list(target.shape)} was saved with shape {list(source.shape)}")
