"""FederatedScope's schedulers."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

from ..argument_types import Fraction
from ..curves import shapes
from ..errors import ScheduleConfigError
from . import formulas
from .base import STEP_INTERVAL, Formula, FormulaSpec, register_formula

_register = partial(register_formula, source="FederatedScope", shared=(STEP_INTERVAL,))


@_register("")
def _build_constant(total_steps: int | None = None) -> FormulaSpec:
    """No schedule: always 1."""
    return Formula(shapes.flat(1.0), total_steps)


def _create_spec(
    warmup_steps: int | None,
    total_steps: int | None,
    warmup_ratio: float,
    create: Callable[[int, float], Formula],
) -> FormulaSpec:
    """Return the spec of `create(total, warmup)`, where `warmup_steps` takes precedence over the ratio."""

    def create_formula(total: int, warmup: float) -> Formula:
        return create(total, int(warmup_ratio * total) if warmup_steps is None else warmup)

    return lambda context: context.create_spanning(
        total_steps, "total_steps", create_formula, warmup_steps or 0
    )


@_register("warmup_step")
def _build_warmup_step(
    warmup_steps: int | None = None, total_steps: int | None = None, warmup_ratio: Fraction = 0.0
) -> FormulaSpec:
    """From 0 to 1 over warmup_steps, then linearly to 0 at total_steps."""

    def create(total: int, warmup: float) -> Formula:
        return Formula(formulas.triangle(warmup, total), total, constant_from=max(total, warmup))

    return _create_spec(warmup_steps, total_steps, warmup_ratio, create)


@_register("warmup_noam")
def _build_warmup_noam(
    warmup_steps: int | None = None, total_steps: int | None = None, warmup_ratio: Fraction = 0.0
) -> FormulaSpec:
    """min(s^-0.5, s warmup_steps^-1.5) with s = max(1, t)."""

    def create(_: int, warmup: float) -> Formula:
        if not warmup:
            raise ScheduleConfigError(
                f"warmup_noam needs at least 1 warm-up step; got warmup_steps={warmup_steps} and "
                f"warmup_ratio={warmup_ratio}. Raise one of them.",
                "warmup_steps",
            )
        return Formula(formulas.noam(1.0, warmup, warmup**-1.5), total_steps)

    if warmup_steps is not None or not warmup_ratio:
        return create(0, warmup_steps or 0)
    return _create_spec(None, total_steps, warmup_ratio, create)
