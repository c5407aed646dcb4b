"""What the code declares for the optimizer. `Trainer` overwrites it before the first hook of a run."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple

from ....core.backends.registry import create_backend


class DeclaredGroups(NamedTuple):
    """The parameter groups' values just before the trainer loads a checkpoint into them."""

    rates: list[float]
    settings: list[dict[str, float]]
    """Each group's other hyperparameters, such as its weight decay."""

    @classmethod
    def from_optimizer(cls, optimizer: Any) -> DeclaredGroups:
        """Read an optimizer that no run has used."""
        return cls(read_initial_rates(optimizer), create_backend(optimizer).optimizer.read_settings())


class BaseRates(NamedTuple):
    """Each group's rate before any schedule, and the two settings from which such rates are derived."""

    rates: list[float]
    learning_rate: float
    """`args.learning_rate`."""
    default_rate: float | None
    """The rate that the optimizer's constructor got. It survives a load of the optimizer."""

    @classmethod
    def from_dict(cls, saved: Mapping[str, Any]) -> BaseRates:
        """Read what `to_dict` returned."""
        return cls(list(saved["rates"]), saved["learning_rate"], saved["default_rate"])

    def to_dict(self) -> dict[str, Any]:
        """Return the rates as plain data."""
        return {"rates": self.rates, "learning_rate": self.learning_rate, "default_rate": self.default_rate}

    def derive_from(self, saved: BaseRates) -> BaseRates:
        """On a resume: return these settings with the `saved` rates, scaled by the setting that changed."""
        pairs = ((self.learning_rate, saved.learning_rate), (self.default_rate, saved.default_rate))
        for new, old in pairs:
            if new is not None and old and new != old:
                return self._replace(rates=[new * (rate / old) for rate in saved.rates])
        return self._replace(rates=saved.rates)


def read_initial_rates(optimizer: Any) -> list[float]:
    """Return each group's rate from before a torch scheduler was built on `optimizer`."""
    return [float(group.get("initial_lr", group["lr"]) or 0.0) for group in optimizer.param_groups]
