"""A whole run as data: its callbacks, its rate and length, and the metrics that a preview assumes."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

from ...core import Callback, Duration
from ...core.durations import DurationLike
from ...core.state.length_planner import DeclaredLength
from ...core.trigger import parse_period
from ...core.utils.errors import InvalidArgumentError
from ...core.utils.validation import to_float, validate_integer, validate_nonnegative
from ..operations.time_budget import TimeBudget

CLOCK_UNITS = ("samples", "tokens", "seconds")


@dataclass
class RunSettings:
    """The arguments of `preview`, validated."""

    callbacks: list[Callback] = field(default_factory=list)
    lr: float | list[float] | dict[str, float] | None = None
    epochs: int | None = None
    steps_per_epoch: int | None = None
    steps: int | None = None
    metrics: dict[str, float | list[float | None]] | None = None
    validate_every: DurationLike | None = None
    samples_per_step: float | None = None
    tokens_per_step: float | None = None
    seconds_per_step: float | None = None
    length: DurationLike | None = None

    def __post_init__(self) -> None:
        if isinstance(self.lr, Mapping) and self.lr:
            self.lr = {name: validate_nonnegative(rate, "lr") for name, rate in self.lr.items()}
        elif isinstance(self.lr, list | tuple) and self.lr:
            self.lr = [validate_nonnegative(rate, "lr") for rate in self.lr]
        elif self.lr is not None:
            self.lr = validate_nonnegative(self.lr, "lr")
        self.get_metric_series()
        for name in ("epochs", "steps_per_epoch", "steps"):
            if (count := getattr(self, name)) is not None:
                validate_integer(count, name, 1)
        self.get_validation_period()
        DeclaredLength().with_length(self.length)
        for unit in CLOCK_UNITS:
            name = f"{unit}_per_step"
            if (amount := self.get_amount_per_step(unit)) is not None and not validate_nonnegative(
                amount, name
            ):
                raise InvalidArgumentError(name, f"{name} must be more than 0; got {amount!r}.")

    def get_amount_per_step(self, unit: str) -> float | None:
        """Return the samples, tokens or seconds of one step, if given."""
        amount: float | None = getattr(self, f"{unit}_per_step")
        return amount

    def get_time_budget(self) -> float | None:
        """Return the seconds after which a `TimeBudget` ends the run, if it has one."""
        budgets = (each.duration.amount for each in self.callbacks if isinstance(each, TimeBudget))
        return min(budgets, default=None)

    def get_validation_period(self) -> Duration:
        """Return how often the simulated run validates."""
        return parse_period(
            "1 epoch" if self.validate_every is None else self.validate_every, "validate_every"
        )

    def get_metric_series(self) -> dict[str, list[float | None]]:
        """Return each metric's value at each validation. `None` means that the validation lacks it."""
        if not isinstance(self.metrics, Mapping | None):
            raise TypeError(
                f'metrics must map names to values, like {{"val_loss": [2, 1]}}; got {self.metrics!r:.80}.'
            )
        return {name: _to_series(name, values) for name, values in (self.metrics or {}).items()}


def _to_series(name: str, values: Any) -> list[float | None]:
    is_sequence = getattr(values, "ndim", isinstance(values, Iterable) and not isinstance(values, str))
    series = [
        None if value is None else to_float(value, f"Each value of metrics[{name!r}]")
        for value in (values if is_sequence else [values])
    ]
    if not series:
        message = f"metrics has no value for {name!r:.80}. Give one at least; the last repeats."
        raise InvalidArgumentError("metrics", message)
    return series
