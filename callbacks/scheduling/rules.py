"""MindSpore Lite's built-in rules for `LRScheduler`."""

from __future__ import annotations

from dataclasses import dataclass

from ...core.signals import DONT_UPDATE, UPDATE, Keep
from ...core.utils.validation import validate_integer, validate_nonnegative


@dataclass(frozen=True)
class MultiplicativeLRLambda:
    """Multiplies the learning rate by `factor` at the end of every period.

    Args:
        factor: The multiplier.

    Raises:
        ValueError: `factor` is negative or not finite.
    """

    factor: float

    def __post_init__(self) -> None:
        object.__setattr__(self, "factor", validate_nonnegative(self.factor, "factor"))

    def __call__(self, lr: float, epoch: int) -> UPDATE:
        return UPDATE(lr * self.factor)


@dataclass(frozen=True)
class StepLRLambda:
    """Multiplies the learning rate by `gamma` when `epoch + 1` is a multiple of `step_size`.

    Args:
        step_size: The number of periods between two changes.
        gamma: The multiplier.

    Raises:
        ValueError: `step_size` is not a positive integer, or `gamma` is negative or not finite.
    """

    step_size: int
    gamma: float

    def __post_init__(self) -> None:
        object.__setattr__(self, "step_size", validate_integer(self.step_size, "step_size", 1))
        object.__setattr__(self, "gamma", validate_nonnegative(self.gamma, "gamma"))

    def __call__(self, lr: float, epoch: int) -> UPDATE | Keep:
        return UPDATE(lr * self.gamma) if (epoch + 1) % self.step_size == 0 else DONT_UPDATE
