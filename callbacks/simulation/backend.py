"""The session of a preview: rates and hyperparameters, with no weights behind them."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from types import SimpleNamespace
from typing import Any

from ...core.backends.hyperparameters import create_unknown_name_error
from ...core.backends.interfaces.optimizer import Groups, Setter
from ...core.backends.numpy import create_backend
from ...core.backends.param_groups import ParamGroupBackend
from ...core.schedules import Schedule
from ...core.session import Session


class _SimulatedOptimizerBackend(ParamGroupBackend):
    """Has whatever hyperparameter is requested, and makes no update."""

    def resolve_groups(self, groups: Groups) -> list[int] | None:
        try:
            return super().resolve_groups(groups)
        except ValueError:
            raise ValueError(
                f"The preview has no parameter groups {groups!r:.100}. Give lr a rate for each group: a list "
                'such as [0.01, 0.1], or with names {"body": 0.01, "head": 0.1}.'
            ) from None

    def get_optimizer_state(self) -> Any:
        return {}

    def load_optimizer_state(self, state: Any) -> None:
        pass

    def intercept_updates(self, before_update: Callable[[], bool]) -> Callable[[], None]:
        return lambda: None

    def track_updates(self) -> None:
        pass

    def get_update_count(self) -> float:
        return 0.0

    def _locate_hyperparameter(self, name: str) -> tuple[str, int | None]:
        if name in ("lr", "learning_rate"):
            raise create_unknown_name_error(name, (), self.optimizer)
        return f"setting {name}", None


class SimulatedSession(Session):
    """One empty parameter group for each of `rates`. It never calls a user's setter."""

    def __init__(self, rates: Sequence[float] | Mapping[str, float]) -> None:
        pairs = rates.items() if isinstance(rates, Mapping) else [(None, rate) for rate in rates]
        groups: list[dict[str, Any]] = [
            {"params": [], "name": name, "lr": float(rate)} for name, rate in pairs
        ]
        optimizer = SimpleNamespace(param_groups=groups)
        backend = create_backend(optimizer, None, None)
        super().__init__(backend._replace(optimizer=_SimulatedOptimizerBackend(optimizer)))

    def add_param_schedule(self, target: str | Setter, schedule: Schedule, groups: Groups = None) -> None:
        super().add_param_schedule(target if isinstance(target, str) else float, schedule, groups)
