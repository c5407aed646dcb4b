"""Chooses the rate of each step of a search: a coarse sweep, then a fine one from the same weights."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from enum import Enum, auto
from statistics import median
from typing import Any

from .lr_sweep import NoSuggestionError, Sweep, create_geometric_rates

_FINE_SWEEP_RATIO = 10**2.9
_COARSE_RATES_PER_DECADE = 2
_MAX_NONFINITE_LOSSES = 3


class SearchAction(Enum):
    """What must happen before the next step."""

    CONTINUE = auto()
    RESTORE = auto()
    FINISH = auto()


@dataclass
class RateSearch:
    """The state of a search. It does not touch the model."""

    min_lr: float
    remaining_steps: int
    is_coarse: bool
    planned_rates: list[float]
    """The rates that the present sweep has yet to apply. The first is the next step's."""
    sweep: Sweep = field(default_factory=Sweep)
    nonfinite_count: int = 0
    """The number of consecutive non-finite losses."""

    @classmethod
    def create(cls, min_lr: float, max_lr: float, steps: int) -> RateSearch:
        """A search of at most `steps` steps. A narrow range of rates gets only the fine sweep."""
        is_coarse = max_lr > min_lr * _FINE_SWEEP_RATIO * 10
        decades = math.log10(max_lr) - math.log10(min_lr)
        count = min(round(decades * _COARSE_RATES_PER_DECADE) + 1, steps // 3 + 1) if is_coarse else steps
        return cls(min_lr, steps, is_coarse, create_geometric_rates(min_lr, max_lr, count))

    def add_loss(self, loss: float | None, has_nonfinite_state: Callable[[], bool]) -> SearchAction:
        """Record the loss of the step that applied `planned_rates[0]`.

        A non-finite loss with a finite training state means that a guard or a scaler skipped the update.
        """
        rate = self.planned_rates.pop(0)
        self.remaining_steps -= 1
        has_diverged = False
        if loss is not None and math.isfinite(loss):
            self.sweep.rates.append(rate)
            self.sweep.losses.append(loss)
            self.nonfinite_count = 0
            has_diverged = self.sweep.count_diverged_losses() > 0
        elif loss is not None:
            self.nonfinite_count += 1
            has_diverged = self.nonfinite_count >= _MAX_NONFINITE_LOSSES or has_nonfinite_state()
        if self.planned_rates and not has_diverged:
            return SearchAction.CONTINUE
        if not (self.is_coarse and self.remaining_steps and self.sweep.rates):
            return SearchAction.FINISH
        high = self.sweep.find_upper_bound(has_diverged)
        if high <= self.min_lr * 2:
            return SearchAction.FINISH
        low = max(self.min_lr, high / _FINE_SWEEP_RATIO)
        self.planned_rates = create_geometric_rates(low, high, self.remaining_steps)
        self.sweep = Sweep(initial_loss=median(self.sweep.get_early_losses()))
        self.is_coarse = False
        self.nonfinite_count = 0
        return SearchAction.RESTORE

    def suggest_rate(self, has_optimizer_state: bool) -> float:
        """The suggested peak rate.

        Raises:
            NoSuggestionError: The losses so far do not indicate one.
        """
        if not self.sweep.rates:
            raise NoSuggestionError(
                "no step gave a finite loss. Check the data, and that each step reports its loss"
            )
        if self.is_coarse and self.remaining_steps and self.planned_rates and len(self.sweep.rates) > 1:
            raise NoSuggestionError("the run ended before the fine sweep. Give it more steps")
        return self.sweep.suggest_rate(has_optimizer_state)

    def state_dict(self) -> dict[str, Any]:
        """The search as plain data."""
        return {
            "min_lr": self.min_lr,
            "remaining_steps": self.remaining_steps,
            "is_coarse": self.is_coarse,
            "planned_rates": list(self.planned_rates),
            "rates": list(self.sweep.rates),
            "losses": list(self.sweep.losses),
            "initial_loss": self.sweep.initial_loss,
            "nonfinite_count": self.nonfinite_count,
        }

    @classmethod
    def from_state_dict(cls, state: Mapping[str, Any]) -> RateSearch:
        """The search that `state_dict` described."""
        return cls(
            min_lr=state["min_lr"],
            remaining_steps=state["remaining_steps"],
            is_coarse=state["is_coarse"],
            planned_rates=list(state["planned_rates"]),
            sweep=Sweep(list(state["rates"]), list(state["losses"]), state["initial_loss"]),
            nonfinite_count=state["nonfinite_count"],
        )
