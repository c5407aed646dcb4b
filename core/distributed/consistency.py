"""Checks that all ranks have the same values."""

from __future__ import annotations

from typing import Any, NamedTuple

from .communicator import Communicator


class Invariant(NamedTuple):
    """A value that must be equal on all ranks. `fix` tells the user how to make it so."""

    name: str
    value: Any
    fix: str


def require_same_world(communicator: Communicator, restriction: str | None) -> None:
    """Raise `ValueError` if the host reports a `restriction`, or the process group was created too late."""
    if restriction:
        raise ValueError(f"These callbacks need the ranks to agree, but {restriction}")
    if (size := communicator.read_world()[1]) > communicator.size:
        raise ValueError(
            f"This process is one of {size} ranks, but was alone when the hook was made. Make the hook after "
            "init_process_group() or init_parallel_env()."
        )


def require_equal(communicator: Communicator, *invariants: Invariant) -> None:
    """On every rank: raise `ValueError` for the first invariant whose value differs between ranks."""
    expected, *others = communicator.gather([invariant.value for invariant in invariants])
    for index, invariant in enumerate(invariants):
        for rank, values in enumerate(others, 1):
            if values[index] != expected[index]:
                raise ValueError(
                    f"The ranks differ in the {invariant.name}: rank 0 has {expected[index]!r:.300}, and "
                    f"rank {rank} has {values[index]!r:.300}. {invariant.fix}"
                )
