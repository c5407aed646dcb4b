"""Checks that all ranks are about to train on the same number of batches."""

from __future__ import annotations

from ...distributed.communicator import Communicator
from ...state.run_state import RunState


def require_equal_batch_counts(communicator: Communicator, state: RunState, count: int | None) -> None:
    """On every rank, at the start of a pass: raise `ValueError` if a rank would run out of batches first.

    Args:
        communicator: The run's ranks.
        state: The run's state.
        count: This rank's number of batches in the pass, if it is known.
    """
    if communicator.size == 1 or state.host.rank_restriction is not None:
        return
    step = state.progress.steps
    communicator.set_position("the start of a pass", step)
    known = count or 0
    rank_count, total, total_of_squares = communicator.sum([count is not None, known, known * known])
    if total * total == rank_count * total_of_squares:
        return
    counts = {rank: each for rank, each in enumerate(communicator.gather(count)) if each is not None}
    shortest = min(counts, key=counts.__getitem__)
    longest = max(counts, key=counts.__getitem__)
    remaining_steps = state.step_limit - state.position.epoch_first_step
    if counts[shortest] < min(counts[longest], remaining_steps):
        raise ValueError(
            f"The ranks have different batch counts in epoch {state.position.epoch}: rank {shortest} has "
            f"{counts[shortest]} batches and rank {longest} has {counts[longest]}, so rank {longest} would "
            "wait for ever for the others' gradients. Give every rank the same number, for example with "
            "DistributedSampler."
        )
