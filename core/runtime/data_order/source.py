"""What an iterable carries from one pass to the next."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TypedDict

from ...backends.interfaces.order_variables import OrderVariable, Values
from .record import PassRecord, SavedPass


class SavedSource(TypedDict):
    """A `DataSource` as plain data."""

    values: Values
    seeds: dict[str, int | None]
    is_carried: dict[str, bool]
    was_exhausted: bool
    spans_steps: bool
    open_pass: SavedPass | None
    """The pass that the training loop will continue to fetch from."""
    last_pass: SavedPass | None
    """For a loader with persistent workers or with an unfinished state of its own: its latest pass."""


def get_description(key: str) -> str:
    """Return a source's key without the index that tells equal loaders apart."""
    return key.partition("#")[0]


class DataSource:
    """The variables of one iterable.

    A resume must restore a variable that the iterable carries over, but not one that the user's code sets for
    each pass, as `sampler.set_epoch(epoch)` does. It tells them apart by what earlier passes showed, and
    otherwise by whether the resumed code has left the variable as it was first found.
    """

    def __init__(self, key: str, saved: SavedSource | None) -> None:
        self.key = key
        self.pending = saved
        """The saved state, until it is restored."""
        self.variables: dict[str, OrderVariable] = {}
        self.last_record: PassRecord | None = None
        self.was_exhausted = bool(saved and saved["was_exhausted"])
        """Whether any pass was read until `StopIteration`."""
        self.spans_steps = bool(saved and saved["spans_steps"])
        """Whether the training loop has fetched from one pass in several steps."""
        self._seeds = dict(saved["seeds"]) if saved else {}
        self._is_carried = dict(saved["is_carried"]) if saved else {}
        self._start_values: Values = {}
        self._end_values: Values = {}

    def set_variables(self, variables: dict[str, OrderVariable]) -> None:
        """Use the variables that were found at the start of a pass."""
        for path, variable in variables.items():
            if path not in self._seeds:
                self._seeds[path] = variable.get_seed()
            elif path in self.variables and self.variables[path].target is not variable.target:
                self._is_carried[path] = False
        self.variables = variables

    def replace_pending(self, saved: SavedSource) -> None:
        """The saved run knew this iterable under another index."""
        self.pending = saved
        self._seeds |= saved["seeds"]

    def take_pending(self) -> SavedSource | None:
        """Return the saved state, once."""
        pending = self.pending
        self.pending = None
        return pending

    def release_data(self) -> None:
        """The iterable was deleted. Its generators may serve another."""
        self.variables = {path: each for path, each in self.variables.items() if each.is_generator}
        self.last_record = None

    def get_values(self, *, generators_only: bool = False) -> Values:
        """Return the variables' present values."""
        items = self.variables.items()
        return {path: each.get() for path, each in items if each.is_generator or not generators_only}

    def load_values(self, values: Mapping[str, object]) -> None:
        """Set the variables that `values` has."""
        for path in values.keys() & self.variables.keys():
            self.variables[path].set(values[path])

    def select_values(self, values: Values, *, all_generators: bool) -> Values:
        """Return the saved `values` that the resumed code has not set by itself."""
        selected = {}
        for path in values.keys() & self.variables.keys():
            variable = self.variables[path]
            is_unchanged = variable.get_seed() == self._seeds.get(path)
            if variable.is_generator:
                is_restored = all_generators or self._is_carried.get(path, is_unchanged)
            else:
                is_restored = is_unchanged and (all_generators or self._is_carried.get(path, True))
            if is_restored:
                selected[path] = values[path]
        return selected

    def start_pass(self, record: PassRecord) -> None:
        """Note which variables the new pass has taken over from the previous one."""
        for path, value in record.variables.items():
            if path in self._end_values and value == self._end_values[path] != self._start_values.get(path):
                self._is_carried[path] = True
            elif self.variables[path].is_generator and value == self._start_values.get(path):
                self._is_carried[path] = False
        self._start_values = record.variables
        self._end_values = {}
        self.last_record = record

    def note_second_step(self) -> None:
        """The training loop fetches from a pass that has served an earlier step."""
        self.spans_steps = True

    def end_pass(self) -> None:
        """A pass was read until `StopIteration`."""
        self.was_exhausted = True
        self._end_values = self.get_values()

    def to_dict(self, open_pass: SavedPass | None, last_pass: SavedPass | None) -> SavedSource:
        """Return the state as plain data."""
        return self.pending or SavedSource(
            values=self.get_values(),
            seeds=dict(self._seeds),
            is_carried=dict(self._is_carried),
            was_exhausted=self.was_exhausted,
            spans_steps=self.spans_steps,
            open_pass=open_pass,
            last_pass=last_pass,
        )
