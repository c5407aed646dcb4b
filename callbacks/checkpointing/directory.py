"""A directory of checkpoints: which is the latest or best, where a run continues, and what is pruned."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path

from ...core.utils.errors import escape_text, logger
from ...core.utils.storage import redact_url
from .entries import CheckpointEntry, Score, format_name, parse_name, select_checkpoint_names
from .integrity import UNKNOWN_FORMAT, find_damage
from .pending_writes import wait_for_write
from .stores import CheckpointStore, open_store


class CheckpointDirectory:
    """Reads a directory's checkpoints, after any that this process is still writing there."""

    def __init__(self, location: Path | str, *, verify_checksums: bool = True) -> None:
        self._verify_checksums = verify_checksums
        self.store = open_store(location)
        self.label = escape_text(redact_url(location))
        """The directory as messages show it."""

    def list_entries(self) -> list[CheckpointEntry]:
        """The committed checkpoints, oldest first. Files with other names are ignored."""
        wait_for_write(self.store.key)
        names = select_checkpoint_names(self.store.list_names())
        return sorted((parse_name(name, self.store.get_path(name)) for name in names), key=_get_order)

    def find_latest(self) -> CheckpointEntry | None:
        """The newest usable checkpoint."""
        return self.select_usable(self.list_entries(), warn=True)

    def find_best(self, monitor: str | None = None) -> CheckpointEntry | None:
        """The newest usable checkpoint that was the best by `monitor`; by default the last one used."""
        scored = [(entry, entry.score) for entry in self.list_entries() if entry.score]
        if monitor is None and scored:
            monitor = scored[-1][1].monitor
        return self.select_usable([entry for entry, score in scored if score.monitor == monitor], warn=True)

    def select_usable(self, entries: Sequence[CheckpointEntry], *, warn: bool) -> CheckpointEntry | None:
        """The last of `entries` that is intact and finite; failing that, the last that may still load."""
        problems: list[tuple[CheckpointEntry, str]] = []
        selected = None
        for entry in _order_by_preference(entries):
            damage = find_damage(self.store, entry.name, verify_checksums=self._verify_checksums)
            if damage is None:
                selected = entry
                break
            problems.append((entry, damage))
        else:
            unknown = (each for each, damage in problems if damage == UNKNOWN_FORMAT)
            selected = next((each for each in unknown if each.name.endswith(".ckpt")), None)
        if warn:
            self._warn_of_skipped(entries, selected, dict(problems))
        return selected

    def _warn_of_skipped(
        self,
        entries: Sequence[CheckpointEntry],
        selected: CheckpointEntry | None,
        damages: dict[CheckpointEntry, str],
    ) -> None:
        newer = entries if selected is None else entries[entries.index(selected) + 1 :]
        for entry in newer:
            logger.warning(
                "The checkpoint %s in %s is skipped: %s. %s",
                entry.name,
                self.label,
                f"it is damaged ({damages[entry]})" if entry in damages else "its state is not finite",
                "There is no other." if selected is None else f"{selected.name} is used in its place.",
            )


@dataclass(frozen=True)
class StartingPoint:
    """What a run finds in its directory when it begins."""

    is_saved: bool
    """Whether the newest checkpoint is at the run's present step."""
    is_new_branch: bool
    """Whether the run has resumed from another checkpoint than the newest."""
    best_value: float | None
    """The best score in the directory by the run's criterion, including any after the present step."""


class RunDirectory:
    """One run's exclusive use of a directory, on rank 0. Its index is in memory, so a save lists nothing.

    A run prunes only the checkpoints of its own branch. A resume from any but the newest checkpoint starts a
    new branch, which leaves all earlier files as they are.
    """

    def __init__(self, directory: CheckpointDirectory, run: str, keep: int | None) -> None:
        self._directory = directory
        self._store: CheckpointStore = directory.store
        self._run = run
        self._keep = keep
        self._branch = 0
        self._number = 0
        self._prunable: list[CheckpointEntry] = []

    def open(self, step: int, criterion: tuple[str, str] | None) -> StartingPoint:
        """Lock the directory, and continue or start a branch at `step`.

        Raises:
            FileExistsError: The directory holds another run's checkpoints, or a live run uses it.
            OSError: It is unreachable or not writable.
        """
        self._require_own_run(self._directory.list_entries())  # a rejected run must not displace a lock
        try:
            self._store.acquire()
            entries = self._directory.list_entries()
            self._require_own_run(entries)
            return self._load_index(entries, step, criterion)
        except BaseException:
            self._store.release()
            raise

    def allocate_name(self, step: int, is_finite: bool, score: Score | None, suffix: str) -> str:
        """The name of the next checkpoint."""
        self._number += 1
        name = format_name(step, self._number, self._run, self._branch, is_finite, score, suffix)
        if not is_finite and (not self._prunable or self._prunable[-1].is_finite):
            logger.warning(
                "The training state is not finite after %d steps. It is saved as %s; the finite checkpoints "
                "in %s are kept, and Checkpoint.latest prefers them.",
                step,
                name,
                self._directory.label,
            )
        return name

    def commit(self, name: str) -> None:
        """Commit the staged checkpoint `name`, and prune those that it makes obsolete."""
        self._store.commit(name)
        newest = parse_name(name, self._store.get_path(name))
        candidates = [*self._prunable, newest]
        retained = _select_retained(candidates, self._keep)
        self._prunable = [
            entry
            for entry in candidates
            if entry.name in retained and (self._keep is not None or entry.step == newest.step)
        ]
        for entry in candidates:
            if entry.name not in retained:
                self._remove(entry)

    def _remove(self, entry: CheckpointEntry) -> None:
        try:
            self._store.remove(entry.name)
        except OSError as error:
            logger.warning("The old checkpoint %s could not be deleted: %s", entry.name, escape_text(error))

    def _require_own_run(self, entries: Sequence[CheckpointEntry]) -> None:
        if not entries or any(entry.run == self._run for entry in entries):
            return
        label = self._directory.label
        if self._directory.select_usable(entries, warn=False) is None:
            advice = "All of them are damaged. Restore or remove them, or choose another directory."
        else:
            advice = (
                f"To continue that run, resume from Checkpoint.latest('{label}'); for this one, choose "
                "another directory."
            )
        raise FileExistsError(
            f"{label} holds the checkpoints of another run, such as {entries[-1].name}. {advice}"
        )

    def _load_index(
        self, entries: Sequence[CheckpointEntry], step: int, criterion: tuple[str, str] | None
    ) -> StartingPoint:
        own = [entry for entry in entries if entry.run == self._run]
        newest = self._directory.select_usable(own, warn=False)
        self._number = entries[-1].number if entries else 0
        is_saved = newest is not None and newest.step == step
        is_new_branch = False
        if newest is not None:
            # A checkpoint of another branch at `step` may be the one that was loaded.
            is_ambiguous = any(entry.step == step and entry.branch != newest.branch for entry in own)
            is_new_branch = newest.step > step or (is_ambiguous and not is_saved)
            if is_new_branch or is_ambiguous:
                self._branch = max(entry.branch for entry in own) + 1
            else:
                self._branch = newest.branch
                self._prunable = [
                    entry for entry in own[: own.index(newest) + 1] if entry.branch == newest.branch
                ]
            if is_new_branch:
                self._report_branch(step, newest)
        scored = [entry for entry in entries if entry.score and entry.score.criterion == criterion]
        best = self._directory.select_usable(scored, warn=True)
        return StartingPoint(is_saved, is_new_branch, best.score.value if best and best.score else None)

    def _report_branch(self, step: int, newest: CheckpointEntry) -> None:
        logger.warning(
            "This run resumes at step %d, not from the newest checkpoint, so it starts a branch with "
            '"branch%d" in its names. The checkpoints now in %s stay there and are never pruned; the newest '
            "is %s.",
            step,
            self._branch,
            self._directory.label,
            newest.name,
        )


def _get_order(entry: CheckpointEntry) -> tuple[int, str]:
    return entry.number, entry.name


def _order_by_preference(entries: Iterable[CheckpointEntry]) -> list[CheckpointEntry]:
    """Finite checkpoints first, and among equals the newest first."""
    return sorted(entries, key=lambda entry: (entry.is_finite, entry.number), reverse=True)


def _select_retained(entries: Sequence[CheckpointEntry], keep: int | None) -> set[str]:
    """The names of the last `keep` steps, the last `keep` finite steps, and the best by each criterion."""
    retained: list[CheckpointEntry] = []
    for series in (entries, [entry for entry in entries if entry.is_finite]):
        last_of_step = [old for old, new in pairwise(series) if old.step != new.step] + list(series[-1:])
        retained += last_of_step if keep is None else last_of_step[-keep:]
    bests: dict[tuple[str, str], CheckpointEntry] = {}
    for entry in _order_by_preference(entries):
        if entry.score is not None:
            bests.setdefault(entry.score.criterion, entry)
    return {entry.name for entry in (*retained, *bests.values())}
