"""Coordinates the ranks through one run's saves, in place or in the background."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ...core.utils.file_lock import PathInUseError
from .background_write import BackgroundWrite
from .directory import CheckpointDirectory, RunDirectory, StartingPoint
from .entries import Score

if TYPE_CHECKING:
    from ...core.session import CheckpointWrite, Session


class DirectoryWriter:
    """Writes one run's checkpoints, one at a time. Every rank calls `open`, `write` and `finish` together."""

    def __init__(self, session: Session, location: Path | str, run: str, keep: int | None) -> None:
        self._session = session
        self._rank = session.communicator.rank
        directory = CheckpointDirectory(location)
        self._store = directory.store
        self._label = directory.label
        self._run_directory = RunDirectory(directory, run, keep)
        self._peers: list[int] = []
        self._pending: BackgroundWrite | None = None

    def open(self, step: int, criterion: tuple[str, str] | None) -> StartingPoint:
        """Lock the directory for a run that begins at `step`, and check that it is writable."""
        start: StartingPoint = self._session.run_on_rank_zero(
            partial(self._run_directory.open, step, criterion)
        )
        if self._session.communicator.size > 1:
            self._find_peers()
        return start

    def write(self, step: int, write: CheckpointWrite, score: Score | None, *, background: bool) -> None:
        """Save the state that `write` has captured. `finish` must have been called before the capture."""
        session = self._session
        is_finite = not session.has_nonfinite_state()
        name = session.run_on_rank_zero(partial(self._allocate_name, step, is_finite, score))
        write_part = partial(self._write_part, step, name, write)
        commit = partial(self._commit, step, name, write)
        if background and write.is_detached:
            pending = BackgroundWrite(self._store, name, self._rank, self._peers, write_part, commit)
            pending.start()
            self._pending = pending
            return
        try:
            results = self._gather_results(write_part())
            session.run_on_rank_zero(partial(commit, results))
        finally:
            if self._rank == 0:
                self._store.clear_staging()

    def raise_if_failed(self) -> None:
        """Raise if this rank's background write has failed. It does not wait."""
        if self._pending is not None and self._pending.error is not None:
            self._pending.raise_error()

    def wait_for_buffers(self) -> None:
        """Return when this rank's background write no longer reads the captured state."""
        if self._pending is not None:
            self._pending.finish_part()

    def finish(self) -> None:
        """Return when the background write is committed, or raise its failure."""
        if self._pending is None:
            return
        self._pending.finish_commit(self._gather_results(self._pending.finish_part()))
        self._synchronize()
        self._pending = None

    def close(self, *, raise_error: bool) -> None:
        """Wait for the background write with no collective call, and release the directory."""
        pending = self._pending
        self._pending = None
        if pending is not None:
            pending.drain()
            if not raise_error:
                pending.close()
        self._store.release()
        if pending is not None:
            pending.raise_error()

    def _gather_results(self, result: Any) -> dict[int, Any]:
        """It returns only when every rank has written its part."""
        return dict(enumerate(self._session.gather(result)))

    def _synchronize(self) -> None:
        """A barrier, which raises if another rank has failed."""
        self._session.any(False)

    def _find_peers(self) -> None:
        session = self._session
        ranks = range(1, session.communicator.size)
        if self._rank != 0:
            with suppress(OSError):  # unless the model is sharded, only rank 0 needs the directory
                self._store.put_marker(f"rank{self._rank}")
        self._synchronize()
        markers = session.run_on_rank_zero(self._store.list_markers)
        self._peers = [rank for rank in ranks if f"rank{rank}" in markers]
        if self._rank not in self._peers:
            self._store.clear_staging()
        isolated_ranks = set(ranks) - set(self._peers)
        if isolated_ranks and session.backend.model.sharded:
            raise OSError(
                f"Rank 0 cannot see what rank {min(isolated_ranks)} writes to {self._label}. A sharded "
                "checkpoint needs a directory that all ranks share."
            )

    def _allocate_name(self, step: int, is_finite: bool, score: Score | None) -> str:
        name = self._run_directory.allocate_name(step, is_finite, score, self._session.suffix)
        if self._session.communicator.size > 1:  # it must precede the other ranks' writes
            with self._wrap_write_error(step):
                self._store.begin_write(name)
        return name

    def _write_part(self, step: int, name: str, write: CheckpointWrite) -> Any:
        with self._wrap_write_error(step):
            if self._session.communicator.size == 1:
                self._store.begin_write(name)
            with self._store.stage(name) as path:
                return write(path)

    def _commit(self, step: int, name: str, write: CheckpointWrite, results: Mapping[int, Any]) -> None:
        with self._wrap_write_error(step):
            with self._store.stage(name) as path:
                write.finalize(path, [results.get(rank) for rank in range(self._session.communicator.size)])
            self._run_directory.commit(name)

    @contextmanager
    def _wrap_write_error(self, step: int) -> Iterator[None]:
        try:
            yield
        except PathInUseError:
            raise
        except Exception as error:
            # torch hides a failed write behind an error of its own.
            cause = next((each for each in (error, error.__context__) if isinstance(each, OSError)), None)
            if cause is None:
                raise
            message = (
                f"The checkpoint of step {step} could not be written to {self._label} "
                f"({cause.strerror or cause}). The earlier checkpoints are intact: fix the cause, and resume."
            )
            raise (OSError(message) if cause.errno is None else OSError(cause.errno, message)) from error
