"""The record of one pass over an iterable, from which a resumed run replays it."""

from __future__ import annotations

from collections import deque
from dataclasses import dataclass, field
from typing import Any, TypedDict

from ...backends.interfaces.data import LoaderLog, RandomState, SkipPoint
from ...backends.interfaces.order_variables import Values

MARK_COUNT = 2
"""The number of latest fetches whose random state is kept. It covers a wrapper that prefetches one batch."""
_MAX_CHILD_COUNT = 8


class Mark(TypedDict):
    """The state of the generators before the fetch of batch `index`."""

    index: int
    random: RandomState
    variables: Values


class SavedPass(TypedDict):
    """A `PassRecord` as plain data. `PassRecord` documents most fields."""

    source: str
    size: int | None
    count: int
    start_index: int
    """The number of batches that a replay hides from the consumer."""
    first_needed_index: int
    """If every wrapper is transparent, the batches before this index may be replayed as `None`."""
    is_exhausted: bool
    is_stateful: bool
    random: RandomState
    variables: Values
    marks: list[Mark]
    fingerprints: list[int]
    workers: Any
    skip_point: SkipPoint | None
    children: dict[str, SavedPass]
    max_step_fetch_count: int


@dataclass(slots=True)
class PassRecord:
    """It refers to neither the iterable nor its iterator, so it keeps no data or worker alive."""

    source: str
    size: int | None
    is_stateful: bool
    """Whether the iterable restores its own position."""
    random: RandomState = field(default_factory=dict)
    """The global generators before `iter`."""
    variables: Values = field(default_factory=dict)
    """The iterable's variables before `iter`."""
    log: LoaderLog = field(default_factory=LoaderLog)
    count: int = 0
    """The number of batches that were fetched."""
    is_exhausted: bool = False
    first_mark: Mark | None = None
    latest_marks: deque[Mark] = field(default_factory=lambda: deque(maxlen=MARK_COUNT))
    fingerprints: list[int] = field(default_factory=list)
    """Those of the first batches."""
    children: dict[int, tuple[PassRecord, int]] = field(default_factory=dict)
    """The passes that this one fetches from, in order of first use, each with its count at that time."""
    child_count: int = 0
    step: int = -1
    """For a pass that the training loop fetches from directly: the steps that were done at its last fetch."""
    step_fetch_count: int = 0
    max_step_fetch_count: int = 0

    def add_child(self, child: PassRecord, start_index: int) -> None:
        """Record a pass that this one fetches from. Of a long series it keeps the first and the latest."""
        self.children[self.child_count] = (child, start_index)
        self.child_count += 1
        if len(self.children) > _MAX_CHILD_COUNT:
            finished = [index for index, (each, _) in self.children.items() if index and each.is_exhausted]
            del self.children[min(finished, default=list(self.children)[1])]

    def to_dict(self, start_index: int, first_needed_index: int | None = None) -> SavedPass:
        """Return the record for a consumer that has used `start_index` batches."""
        needed_index = start_index if first_needed_index is None else max(start_index, first_needed_index)
        margin = self.count - needed_index + 1
        return SavedPass(
            source=self.source,
            size=self.size,
            count=self.count,
            start_index=start_index,
            first_needed_index=needed_index,
            is_exhausted=self.is_exhausted,
            is_stateful=self.is_stateful,
            random=self.random,
            variables=self.variables,
            marks=[*([self.first_mark] if self.first_mark else []), *self.latest_marks],
            fingerprints=list(self.fingerprints),
            workers=self.log.get_start_state(),
            skip_point=self.log.get_skip_point(max(0, min(needed_index, self.count - MARK_COUNT - 1))),
            children={
                str(index): child.to_dict(start, child.count - margin)
                for index, (child, start) in self.children.items()
            },
            max_step_fetch_count=self.max_step_fetch_count,
        )


def create_saved_pass(count: int, size: int | None, *, is_stateful: bool) -> SavedPass:
    """Return a pass of which only the position is known."""
    return PassRecord("", size, is_stateful, count=count).to_dict(count)


def has_stateful_loader(saved: SavedPass) -> bool:
    """Return whether the pass, or one that it fetches from, restores its own position."""
    return saved["is_stateful"] or any(map(has_stateful_loader, saved["children"].values()))


def has_skip_point(saved: SavedPass) -> bool:
    """Return whether the pass, or one that it fetches from, can skip batches by index."""
    return saved["skip_point"] is not None or any(map(has_skip_point, saved["children"].values()))
