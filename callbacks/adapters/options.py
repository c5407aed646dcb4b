"""The arguments that all adapters share."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from ...core.durations import DurationLike
from ...core.state.host_info import HostInfo, NewGroups
from ...core.state.length_planner import DeclaredLength
from ...core.utils.errors import InvalidArgumentError
from ...core.utils.introspection import accepts_arguments
from ...core.utils.validation import validate_nonnegative
from ..config.normalization import CallbackEntries, normalize_callbacks
from .step_accumulator import BatchCounter

type LogFunction = Callable[[str, float], object]


class AdapterOptions:
    """Validated when the adapter is built, so that a mistake shows before the host starts.

    Args:
        callbacks: Callbacks and config entries.
        declared: The `epochs`, `steps` and `steps_per_epoch` that the user passed.
        length: The run's length as a duration, such as "10B tokens".
        lr: The learning rate, if the user states it.
        new_groups: "peak", "current", or `None` for the host's default.
        samples: Returns a batch's number of samples.
        tokens: Returns a batch's number of tokens.
        log: Receives the values that callbacks log.

    Raises:
        ValueError: A value is out of range.
        TypeError: An entry is not a callback, or a function has the wrong signature.
    """

    def __init__(
        self,
        callbacks: CallbackEntries,
        declared: DeclaredLength,
        *,
        length: DurationLike | None = None,
        lr: float | None = None,
        new_groups: NewGroups | None = None,
        samples: BatchCounter | None = None,
        tokens: BatchCounter | None = None,
        log: LogFunction | None = None,
    ) -> None:
        if new_groups not in (None, "peak", "current"):
            raise InvalidArgumentError(
                "new_groups", f'new_groups must be "peak" or "current"; got {new_groups!r}.'
            )
        if log is not None and not accepts_arguments(log, "name", 0.0):
            raise TypeError(f"log= must be a function like log(name, value); got {log!r:.100}.")
        self.callbacks = normalize_callbacks(callbacks)
        self.length = declared.with_length(length)
        self.lr = None if lr is None else validate_nonnegative(lr, "lr")
        self.new_groups = new_groups
        self.log = log
        given = {"samples": samples, "tokens": tokens}
        self.counters = {unit: counter for unit, counter in given.items() if counter is not None}
        for unit, counter in self.counters.items():
            if not accepts_arguments(counter, None):
                raise TypeError(
                    f"{unit}= must be a function from a batch to its number of {unit}; got {counter!r}."
                )

    def create_host(self, **properties: Any) -> HostInfo:
        """Return a `HostInfo` with these options, and the `properties` that the adapter knows."""
        own: dict[str, Any] = {
            "length": self.length,
            "lr": self.lr,
            "new_groups": self.new_groups or "peak",
            "counted_units": frozenset(self.counters),
        }
        if self.log is not None:
            own |= {"log": self.log, "log_every": 1}
        return HostInfo(**(own | properties))

    def get_length(
        self, epochs: int | None, limit: int | None, sizes: tuple[tuple[int, int], ...] = ()
    ) -> DeclaredLength:
        """Combine the host's limits and epoch sizes with the user's. The run ends at whichever is first."""
        own = self.length
        return DeclaredLength(
            epochs=min((each for each in (epochs, own.epochs) if each is not None), default=None),
            limit=min((each for each in (limit, own.limit) if each is not None), default=None),
            steps=own.steps,
            steps_per_epoch=own.steps_per_epoch,
            sizes=sizes,
            duration=own.duration,
        )
