"""Durations: amounts of training with a unit."""

from __future__ import annotations

import math
import re
from dataclasses import dataclass
from numbers import Real
from typing import Literal

from .utils.errors import InvalidArgumentError, format_suggestion

type Unit = Literal["steps", "epochs", "%", "tokens", "samples", "seconds"]

_UNIT_WORDS: dict[str, tuple[Unit, int]] = {
    "step": ("steps", 1),
    "epoch": ("epochs", 1),
    "%": ("%", 1),
    "percent": ("%", 1),
    "token": ("tokens", 1),
    "sample": ("samples", 1),
    "s": ("seconds", 1),
    "sec": ("seconds", 1),
    "second": ("seconds", 1),
    "min": ("seconds", 60),
    "minute": ("seconds", 60),
    "h": ("seconds", 3600),
    "hr": ("seconds", 3600),
    "hour": ("seconds", 3600),
    "d": ("seconds", 86400),
    "day": ("seconds", 86400),
}
_MULTIPLIERS = {"": 1, "k": 10**3, "m": 10**6, "b": 10**9, "t": 10**12}
_DURATION_PATTERN = (
    r"(?P<number>[+-]?(?:\d+(?:_\d+)*\.?\d*|\.\d+)(?:e[+-]?\d{1,3})?)\s*"
    r"(?:(?P<multiplier>[kmbt])\s*(?=step|epoch|token|sample))?(?P<word>[a-z%]*)"
)
_GROUPED_NUMBER_PATTERN = r"\+?[1-9]\d{0,2}\.\d{3}"
_EXAMPLES = '"500 steps", "2.5 epochs", "5%", "2B tokens", "1M samples" or "90 min"'
_MAX_TEXT_LENGTH = 64


@dataclass(frozen=True, repr=False)
class Duration:
    """An amount of training.

    Args:
        amount: A finite number, 0 or more.
        unit: "steps", "epochs", "%" (of the run), "tokens", "samples" or "seconds".

    Raises:
        InvalidArgumentError: `amount` is negative or not finite, a fraction of a step, or above 100%.
    """

    amount: float
    unit: Unit

    def __post_init__(self) -> None:
        amount = self.amount
        if isinstance(amount, bool) or not isinstance(amount, Real) or not 0 <= amount < math.inf:
            raise InvalidArgumentError(
                "amount", f"A duration must be a finite number, 0 or more; got {amount!r} {self.unit}."
            )
        if self.unit == "steps" and amount != int(amount):
            raise InvalidArgumentError(
                "amount", f"Steps are whole; got {amount!r} steps. Round it, or use epochs or a percentage."
            )
        if self.unit == "%" and amount > 100:
            raise InvalidArgumentError(
                "amount", f"A percentage of the run is at most 100%; got {amount!r}%. Use steps or epochs."
            )
        object.__setattr__(self, "amount", int(amount) if amount == int(amount) else float(amount))

    def __str__(self) -> str:
        if self.unit == "%":
            return f"{self.amount}%"
        return f"{self.amount} {self.unit[:-1] if self.amount == 1 else self.unit}"

    def __repr__(self) -> str:
        return repr(str(self))


type DurationLike = Duration | str


def steps(count: int) -> Duration:
    """`count` optimizer updates."""
    return Duration(count, "steps")


def epochs(count: float) -> Duration:
    """`count` epochs, which may be a fraction."""
    return Duration(count, "epochs")


def has_ambiguous_separator(number: str) -> bool:
    """Return whether the dot in `number` could be a thousands separator, as in "2.000"."""
    return re.fullmatch(_GROUPED_NUMBER_PATTERN, number) is not None


def parse_duration(value: object, name: str = "A duration") -> Duration:
    """Parse a duration such as "500 steps" or "5%".

    Raises:
        InvalidArgumentError: `value` is malformed or ambiguous. The error calls it `name`.
    """
    if isinstance(value, Duration):
        return value
    from decimal import Decimal

    text = str(value).strip().lower()
    match = re.fullmatch(_DURATION_PATTERN, text) if len(text) <= _MAX_TEXT_LENGTH else None
    if match is None:
        hint = ' Group digits only with "_", as in "2_000 steps".' if re.search(r"\d[,.' ]\d", text) else ""
        raise InvalidArgumentError(
            name, f"{name} must be a number and a unit, such as {_EXAMPLES}; got {value!r:.80}.{hint}"
        )
    number, multiplier, word = match.groups("")
    if not word:
        raise InvalidArgumentError(
            name,
            f'{name} must name its unit; got the bare number {value!r}. Write "{text} steps" or '
            f'"{text} epochs", or a percentage of the run such as "5%".',
        )
    known = _UNIT_WORDS.get(word) or _UNIT_WORDS.get(word.removesuffix("s"))
    if known is None:
        raise InvalidArgumentError(
            name,
            f"{name} has the unknown unit {word!r} in {value!r}.{format_suggestion(word, _UNIT_WORDS)} "
            f"Write it like {_EXAMPLES}.",
        )
    unit, unit_size = known
    # Where fractions are meaningful, "1.125" is a decimal, and only a trailing zero suggests digit grouping.
    is_count = unit in ("steps", "tokens", "samples") and not multiplier
    if unit != "%" and has_ambiguous_separator(number) and (is_count or number.endswith("0")):
        raise InvalidArgumentError(
            name,
            f"{name} is ambiguous: the dot in {value!r} may be a decimal point or a thousands separator. "
            f"Write the number as {number.replace('.', '')} or as {float(number):g}.",
        )
    try:
        return Duration(float(Decimal(number) * _MULTIPLIERS[multiplier] * unit_size), unit)
    except ValueError as error:
        raise InvalidArgumentError(name, f"{name} is {value!r}. {error}") from None


def get_clock_name(duration: Duration) -> str:
    """Return the clock that measures `duration`. Epochs and percentages are measured in steps."""
    return "steps" if duration.unit in ("epochs", "%") else duration.unit
