"""The interface of a schedule, its input `Run` and its output `Curve`."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from ..units.progress import Progress
from ..units.run_length import RunLength


class ParamGroup(NamedTuple):
    """One of the parameter groups of a schedule: its position among them, and its declared rate."""

    position: int
    lr: float


@dataclass(frozen=True)
class Run:
    """The facts about a run that a schedule may use.

    Attributes:
        length: The planned length.
        progress: The live clocks.
        lr: The largest declared rate of the scheduled groups, before any cut. It is `None` for a schedule
            of another hyperparameter, and for one that is evaluated without a rate.
        resumed: Whether the run continues from a saved state.
        start_step: The step at which the schedule starts.
        group: The group that the curve is for, if the schedule gives each group its own curve.
    """

    length: RunLength = field(default_factory=RunLength)
    progress: Progress = field(default_factory=Progress)
    lr: float | None = None
    resumed: bool = False
    start_step: int = 0
    group: ParamGroup | None = None


def _return_false(step: int) -> bool:
    """The default of `Curve.stays_zero`."""
    return False


@dataclass(frozen=True)
class Curve:
    """A schedule resolved for one run.

    Attributes:
        at: The factor of a step: finite and not negative.
        clocks: The fields of the run's `Progress`, other than steps, that the curve reads.
        params: The curves of hyperparameters that move with the rate, such as one-cycle's "momentum".
        phases: The first step and the name of each phase whose first step is known.
        stays_zero: Whether the curve has ended at a step, on any clock, and is 0 from there on.
        zero_from: The first step at which `stays_zero` is true, if that is known at bind time.
    """

    at: Callable[[int], float]
    clocks: frozenset[str] = frozenset()
    params: Mapping[str, Callable[[int], float]] = field(default_factory=dict)
    phases: tuple[tuple[int, str], ...] = ()
    stays_zero: Callable[[int], bool] = field(default=_return_false)
    zero_from: int | None = None


class Schedule(ABC):
    """An immutable curve of factors on the learning rate."""

    @property
    def rate(self) -> float | None:
        """The absolute rate that replaces the optimizer's declared one, if the schedule specifies one."""
        return None

    @abstractmethod
    def bind(self, run: Run) -> Curve:
        """Resolve every duration for `run`, or raise `ValueError` if the run cannot supply one."""

    def __repr__(self) -> str:
        return f"{type(self).__name__}()"

    def __mul__(self, other: Schedule | float) -> Schedule:
        from .primitives import multiply_schedules

        if not isinstance(other, Schedule | int | float):
            return NotImplemented
        return multiply_schedules(self, other)

    def __rmul__(self, other: float) -> Schedule:
        return self.__mul__(other)

    def values(self, steps: int | None = None, **run: Any) -> list[float]:
        """Return the value at each step of a simulated run, with no optimizer.

        `run` takes `epochs`, `steps_per_epoch`, `length`, `samples_per_step`, `tokens_per_step`,
        `seconds_per_step` and `lr`. The values are rates if `lr` is given or the schedule specifies its
        own, and otherwise factors. With no `steps`, `epochs` or `length`, the run is as long as the schedule.
        """
        from .evaluation import ScheduleEvaluator

        evaluator = ScheduleEvaluator(self, steps, **run)
        return [evaluator.evaluate(step) for step in range(evaluator.count_steps())]

    def at(self, step: int, steps: int | None = None, **run: Any) -> float:
        """Return the value at `step` of a simulated run. See `values` for the other arguments."""
        from .evaluation import ScheduleEvaluator

        return ScheduleEvaluator(self, steps, **run).evaluate(step)

    def to_config(self) -> dict[str, Any]:
        """Return plain data from which `schedules.from_config` builds an equal schedule."""
        from .config import to_config

        return to_config(self)

    def _repr_png_(self) -> bytes | None:
        from .evaluation import render_png

        return render_png(self)
