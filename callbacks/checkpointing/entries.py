"""Checkpoint names, which are a directory's only index."""

from __future__ import annotations

import re
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

INCOMPLETE_SUFFIX = ".incomplete"
"""An object with this suffix hides the checkpoint of the same name, on stores that cannot rename."""

_NAME = re.compile(
    r"step-(?P<step>\d{8,})-(?P<number>\d{4,})-(?P<run>[0-9a-f]{8})"
    r"(?:-branch(?P<branch>\d+))?(?P<nonfinite>-nonfinite)?"
    r"(?:-best-(?P<mode>min|max)-(?P<monitor>\w+)-(?P<value>-?(?:inf|\d+\.?\d*(?:e[+-]\d+)?)))?"
    r"\.(?:pt|ckpt|pd|npz|dcp|hf)"
)
_MAX_MONITOR_LENGTH = 60


class Score(NamedTuple):
    """The metric value that made a checkpoint the best when it was written."""

    mode: str
    monitor: str
    value: float

    @property
    def criterion(self) -> tuple[str, str]:
        """Scores are comparable if this is equal."""
        return self.mode, self.monitor


@dataclass(frozen=True)
class CheckpointEntry:
    """One checkpoint of a directory, as its name describes it."""

    name: str
    path: Path | str
    """A local path, or a URL, which may contain credentials."""
    step: int
    number: int
    """Counts the directory's writes, so the highest is the newest."""
    run: str
    branch: int
    """0, or the number of the branch that a resume from an older checkpoint started."""
    is_finite: bool
    score: Score | None


def sanitize_monitor(monitor: str) -> str:
    """A metric's name as it appears in a file name."""
    return re.sub(r"\W", "_", monitor, flags=re.ASCII)[:_MAX_MONITOR_LENGTH]


def format_name(
    step: int, number: int, run: str, branch: int, is_finite: bool, score: Score | None, suffix: str
) -> str:
    """The name that `parse_name` reads."""
    parts = [f"step-{step:08}-{number:04}-{run}"]
    if branch:
        parts.append(f"branch{branch}")
    if not is_finite:
        parts.append("nonfinite")
    if score is not None:
        parts.append(f"best-{score.mode}-{score.monitor}-{score.value!r}")
    return "-".join(parts) + suffix


def select_checkpoint_names(names: Collection[str]) -> list[str]:
    """The names in a directory listing that are committed checkpoints."""
    return [name for name in names if _NAME.fullmatch(name) and name + INCOMPLETE_SUFFIX not in names]


def parse_name(name: str, path: Path | str) -> CheckpointEntry:
    """The entry of the checkpoint `name`, which is at `path`."""
    match = _NAME.fullmatch(name)
    if match is None:
        raise ValueError(f"{name!r} is not the name of a checkpoint.")
    return CheckpointEntry(
        name=name,
        path=path,
        step=int(match["step"]),
        number=int(match["number"]),
        run=match["run"],
        branch=int(match["branch"] or 0),
        is_finite=match["nonfinite"] is None,
        score=Score(match["mode"], match["monitor"], float(match["value"])) if match["mode"] else None,
    )
