"""Determines which rates the code declared, whatever was since written to or loaded into the optimizer."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Any

from ..backends.interfaces.optimizer import OptimizerBackend
from ..utils.validation import validate_nonnegative
from .ownership import PreviousRates


def are_close(first: Sequence[float], second: Sequence[float]) -> bool:
    """Return whether two lists of rates are equal up to the rounding of a float32 tensor."""
    return len(first) == len(second) and all(
        math.isclose(a, b, rel_tol=2e-7) for a, b in zip(first, second, strict=True)
    )


def scale_rates(rates: Sequence[float], largest: float) -> list[float]:
    """Return rates in the same ratios whose maximum is `largest`."""
    current = max(rates)
    if current == largest:
        return list(rates)
    return [largest * (rate / current) if current else largest for rate in rates]


class BaseLRResolver:
    """Tracks the optimizer's rates from the creation of the adapter until the run begins.

    Args:
        backend: The optimizer.
        previous: The rates of an earlier run on the same optimizer.
    """

    def __init__(self, backend: OptimizerBackend, previous: PreviousRates | None) -> None:
        self._backend = backend
        self._defaults = [member.get_default_rate() for member in backend.members]
        self._candidates = backend.read_rates()
        self._is_from_code = False
        """Whether the candidates are certain not to come from a checkpoint."""
        self.initial_rates = list(self._candidates)
        """What the optimizer held at first."""
        self.expected_rates = list(self._candidates)
        """What the optimizer holds now, unless the user has written to it."""
        if previous is not None:
            self._is_from_code = are_close(self._candidates[: len(previous.applied)], previous.applied)
            for index, (rate, applied) in enumerate(zip(self.initial_rates, previous.applied, strict=False)):
                if are_close([rate], [applied]):
                    self._candidates[index] = previous.declared[index]

    def adopt_user_writes(self, saved: Mapping[str, Any] | None) -> None:
        """Take rates that the user wrote, and groups that the user added, as declared."""
        rates = self._backend.read_rates()
        is_restored = saved is not None and are_close(rates, saved["applied"])
        for index, rate in enumerate(rates):
            if index >= len(self.expected_rates):
                if index == len(self._candidates):
                    self._candidates.append(rate)
            elif rate != self.expected_rates[index] and not is_restored and index < len(self._candidates):
                self._candidates[index] = rate
                self._is_from_code = True
        self.expected_rates = rates

    def note_own_write(self, rates: list[float]) -> None:
        """Record that the run, and not the user, put `rates` in the optimizer."""
        self.expected_rates = rates

    def note_load(self) -> None:
        """The optimizer has just been loaded, so the rates that it held before came from the code."""
        self._is_from_code = True
        self.expected_rates = self._backend.read_rates()

    def may_be_loaded(self) -> bool:
        """Return whether the initial rates may be a checkpoint's."""
        defaults = [default for default in self._defaults if default is not None]
        has_default_rate = bool(defaults) and are_close([max(self.initial_rates)], [max(defaults)])
        return not (self._is_from_code or has_default_rate)

    def state_dict(self) -> dict[str, Any]:
        """Return the rate of the optimizer's constructor, or a list of them for several optimizers."""
        return {"default": self._defaults[0] if len(self._defaults) == 1 else list(self._defaults)}

    def resolve_rates(
        self, saved: Mapping[str, Any] | None, lr: float | None
    ) -> tuple[list[float], list[str]]:
        """Return each group's declared rate, and a note if the origin of a rate is ambiguous."""
        rates = self._candidates
        notes = []
        if saved is None:
            rates = rates + self.expected_rates[len(rates) :]
        elif not self._is_from_code:
            rates, is_ambiguous = self._infer_rates(saved)
            if is_ambiguous and lr is None:
                largest = max(self._candidates)
                notes.append(
                    f"the optimizer held the rate {largest:g}, which is not taken as new since it may come "
                    f"from a checkpoint (if it is new, give the adapter lr={largest:g})"
                )
        for index, rate in enumerate(rates):
            validate_nonnegative(rate, f"The learning rate of parameter group {index}")
        if lr is not None:
            rates = scale_rates(rates, lr)
        if saved is not None:  # groups that were added mid-run, which the code has not declared again
            before = saved["declared"]
            largest = max(before[: len(rates)])
            rates = rates + [
                rate * (max(rates) / largest) if largest else rate for rate in before[len(rates) :]
            ]
        return rates[: len(self.expected_rates)], notes

    def describe_ignored_changes(self, saved: Mapping[str, Any] | None) -> list[str]:
        """For a rate that the run does not control: describe each change of a constructor's rate."""
        pairs = zip(self._read_saved_defaults(saved or {}), self._defaults, strict=True)
        return [
            f"the optimizer's new rate {new:g} is not applied, since the optimizer or its scheduler "
            f"continues from its saved state for the rate {old:g} (to change the rate, use LRScheduler)"
            for old, new in pairs
            if old is not None and new is not None and not are_close([old], [new])
        ]

    def _read_saved_defaults(self, saved: Mapping[str, Any]) -> list[Any]:
        count = len(self._defaults)
        defaults = saved.get("default")
        if isinstance(defaults, list) and len(defaults) == count:
            return defaults
        return [defaults if count == 1 and not isinstance(defaults, list) else None] * count

    def _infer_rates(self, saved: Mapping[str, Any]) -> tuple[list[float], bool]:
        """Infer the declared rates of optimizers that may have been loaded before the adapter was created."""
        members = self._backend.members
        saved_defaults = self._read_saved_defaults(saved)
        rates: list[float] = []
        is_ambiguous = False
        start = 0
        for member, default, saved_default in zip(members, self._defaults, saved_defaults, strict=True):
            span = slice(start, None if member is members[-1] else start + len(member.get_param_groups()))
            start = span.stop
            found = self._candidates[span]
            declared = list(saved["declared"][span])
            if not are_close(found, saved["applied"][span]):
                is_fresh = default is not None and any(are_close([rate], [default]) for rate in found)
                if is_fresh or not member.loads_rates:
                    declared = found
                is_ambiguous |= not are_close(found, declared[: len(found)])
            elif not member.loads_rates:  # only the user's code can have restored that rate
                is_ambiguous |= not are_close(found, declared)
            elif (
                default is not None
                and saved_default is not None
                and are_close([max(declared)], [saved_default])
            ):
                declared = scale_rates(declared, default)  # the constructor's rate survives a load
            rates += declared
        return rates, is_ambiguous
