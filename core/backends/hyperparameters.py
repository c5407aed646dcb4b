"""Sets one hyperparameter in parameter groups that are dicts."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import Any

from ..utils.errors import format_suggestion

Group = dict[str, Any]
SCHEDULED_PREFIX = "scheduled_"
"""With a hyperparameter's name, the key that marks a group in which it is scheduled."""


def create_unknown_name_error(name: str, known: Iterable[str], optimizer: Any) -> ValueError:
    """Return the error for a hyperparameter that the optimizer does not have."""
    if name in ("lr", "learning_rate"):
        return ValueError(f"{name!r} is the learning rate. Use LRScheduler or set_learning_rate for it.")
    names = sorted(known)
    return ValueError(
        f"{type(optimizer).__name__} has no hyperparameter {name!r} that can be set."
        f"{format_suggestion(name, names)} It has {', '.join(names) or 'none'}. For any other value, pass "
        "a function to ParamScheduler."
    )


class GroupSetter:
    """Writes each value to the selected groups.

    Args:
        name: The hyperparameter.
        get_groups: Returns the optimizer's groups.
        read: Returns the value in each group.
        write: Takes a group's index, the group and the value.
        indices: The selected groups. `None` selects all, including those added later.
        spare_zeros: Leave a group at 0 if others are nonzero. The other groups get a marker that is saved
            with the optimizer, so that a resume does not mistake a schedule's 0 for the user's.
    """

    def __init__(
        self,
        name: str,
        get_groups: Callable[[], Sequence[Group]],
        read: Callable[[], list[float]],
        write: Callable[[int, Group, float], None],
        indices: list[int] | None,
        spare_zeros: bool,
    ) -> None:
        self._name = name
        self._get_groups = get_groups
        self._read = read
        self._write = write
        self._indices = indices
        self._spare_zeros = spare_zeros
        self._groups: Sequence[Group] = ()
        self._group_count = 0
        self._targets: list[int] = []

    def __call__(self, value: float) -> None:
        if value >= 1 and self._name.startswith("beta"):
            raise ValueError(f"{self._name} must stay below 1; its schedule gave {value!r}.")
        groups = self._get_groups()
        if groups is not self._groups or len(groups) != self._group_count:
            self._select_targets(groups)
        for index in self._targets:
            self._write(index, groups[index], value)

    def _select_targets(self, groups: Sequence[Group]) -> None:
        self._groups = groups
        self._group_count = len(groups)
        self._targets = self._indices or list(range(len(groups)))
        if self._spare_zeros:
            marker = SCHEDULED_PREFIX + self._name
            values = self._read()
            nonzero = [index for index in self._targets if values[index] or marker in groups[index]]
            self._targets = nonzero or self._targets
            for index in self._targets:
                groups[index][marker] = True
