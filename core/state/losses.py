"""Holds and averages losses without waiting for the device."""

from __future__ import annotations

from collections.abc import Callable
from math import isfinite, nan
from typing import Any, NamedTuple

from ..backends.interfaces.model import ModelBackend
from ..distributed.communicator import Communicator

_READ_INTERVAL = 256


class BatchLosses(NamedTuple):
    """A step's loss before it is computed: `scale` times the mean of its batches' losses."""

    losses: list[Any]
    scale: float = 1.0


def hold_step_loss(backend: ModelBackend, loss: Any) -> Any:
    """Return the loss as a float if it is in host memory, else as a private copy on its device."""
    if type(loss) is BatchLosses:
        return sum(map(backend.hold_loss, loss.losses)) * (loss.scale / len(loss.losses))
    return backend.hold_loss(loss)


class MeanLoss:
    """The mean loss of an epoch's steps. Losses on a device are read 256 at a time.

    A loss that is not finite is left out, since a scaler or a guard may have discarded its update.
    """

    def __init__(self, backend: ModelBackend, total: float = 0.0, count: float = 0) -> None:
        self._backend = backend
        self._held: list[Any] = []
        self._requests: list[tuple[Any, Callable[[float], object]]] = []
        self._nonfinite_count = 0
        self.total = total
        self.count = count

    def add(self, loss: Any) -> Any:
        """Count a step's loss, and return it as `hold_step_loss` does."""
        if type(loss) is not float:
            is_composite = type(loss) is BatchLosses
            loss = hold_step_loss(self._backend, loss) if is_composite else self._backend.hold_loss(loss)
        if type(loss) is float and isfinite(loss):
            self.total += loss
            self.count += 1
        else:
            self._held.append(loss)
            if len(self._held) >= _READ_INTERVAL:
                self.read()
        return loss

    def read_later(self, held: Any, receive: Callable[[float], object]) -> None:
        """Have the next `read` pass the value of `held` to `receive`."""
        self._requests.append((held, receive))

    def read(self) -> None:
        """Bring `total` and `count` up to date, and serve the requests of `read_later`."""
        requests = self._requests
        if not (self._held or requests):
            return
        values = self._backend.read_losses([*self._held, *(held for held, _ in requests)])
        loss_count = len(self._held)
        self._held = []
        self._requests = []
        for loss in values[:loss_count]:
            if isfinite(loss):
                self.total += loss
                self.count += 1
            else:
                self._nonfinite_count += 1
        for (_, receive), value in zip(requests, values[loss_count:], strict=True):
            receive(value)

    def synchronize(self, communicator: Communicator) -> None:
        """Give every rank the same sums, so that any rank's state represents all."""
        self.read()
        self.total, self.count = communicator.mean([self.total, self.count])

    def pop_metrics(self) -> dict[str, float]:
        """Return the epoch's `loss`, if it had any, and start the next epoch. A diverged epoch's is NaN."""
        self.read()
        metrics = {"loss": self.total / self.count} if self.count else {}
        if self._nonfinite_count and not (self.count and self._backend.is_state_finite()):
            metrics = {"loss": nan}
        self.total = 0.0
        self.count = 0
        self._nonfinite_count = 0
        return metrics
