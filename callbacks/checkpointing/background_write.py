"""One checkpoint that a thread writes while training continues."""

from __future__ import annotations

import json
import math
import threading
import time
from collections.abc import Callable, Collection, Mapping
from contextlib import suppress
from typing import Any

from ...core.utils.errors import escape_text, logger
from .pending_writes import register_write, unregister_write
from .stores import CheckpointStore

CLOSE_TIMEOUT_SECONDS = 30.0
"""How long a run that has failed waits for the other ranks, which may be dead, to finish a write."""
READ_TIMEOUT_SECONDS = 600.0
"""How long a reader of the directory waits for the other ranks."""
_FIRST_POLL_SECONDS = 0.005
_MAX_POLL_SECONDS = 0.5


class BackgroundWrite:
    """This rank's part of a save. Rank 0 commits when every rank has written its part.

    The thread makes no collective call. The ranks report through markers in the store, so a checkpoint is
    committed without any further call from the training threads.

    Args:
        store: Where the checkpoint goes.
        name: The checkpoint's name.
        rank: This process's rank.
        peers: The ranks other than 0 that share the store with rank 0.
        write_part: Writes this rank's files, and returns a result that `json` can encode.
        commit: Commits the checkpoint, given the results by rank. It is called on rank 0 only.
    """

    def __init__(
        self,
        store: CheckpointStore,
        name: str,
        rank: int,
        peers: Collection[int],
        write_part: Callable[[], Any],
        commit: Callable[[Mapping[int, Any]], None],
    ) -> None:
        self.error: BaseException | None = None
        """The failure that has yet to be raised or logged."""
        self._has_failed = False
        self._store = store
        self._name = name
        self._rank = rank
        self._peers = peers
        self._results: dict[int, Any] = {}
        self._peer_deadline = math.inf
        self._part_finished = threading.Event()
        self._all_parts_written = threading.Event()
        self._thread = threading.Thread(
            target=self._run, args=(write_part, commit), name="epochend-checkpoint"
        )

    def start(self) -> None:
        """Start the thread."""
        register_write(self._store.key, self)
        try:
            self._thread.start()
        except RuntimeError:
            unregister_write(self._store.key, self)
            raise

    def raise_error(self) -> None:
        """Raise the failure of the write, once."""
        error = self.error
        if error is not None:
            self.error = None
            raise error

    def finish_part(self) -> Any:
        """Wait until this rank's files are written, and return the result or raise the failure."""
        self._part_finished.wait()
        self.raise_error()
        return self._results.get(self._rank)

    def finish_commit(self, results: Mapping[int, Any]) -> None:
        """Given what `finish_part` returned on every rank: wait for the thread, and raise if it failed."""
        self._results = dict(results)
        self._all_parts_written.set()
        self._thread.join()
        unregister_write(self._store.key, self)
        self.raise_error()

    def wait(self) -> None:
        """Return when the checkpoint has been committed or has failed. It makes no collective call."""
        self._part_finished.wait()
        self._thread.join(READ_TIMEOUT_SECONDS if self._peers else None)
        self._wait_for_rank_zero(READ_TIMEOUT_SECONDS)

    def drain(self) -> None:
        """`wait` for a run that is over, in which other ranks may never finish."""
        if threading.current_thread() is self._thread:  # the garbage collector closed an abandoned run
            return
        self._part_finished.wait()
        self._peer_deadline = time.monotonic() + CLOSE_TIMEOUT_SECONDS
        self._thread.join()
        self._wait_for_rank_zero(CLOSE_TIMEOUT_SECONDS)
        unregister_write(self._store.key, self)

    def close(self) -> None:
        """`drain`, and log a failure that was never raised."""
        self.drain()
        if self.error is not None:
            logger.error("%s", escape_text(self.error))
            self.error = None

    def _run(self, write_part: Callable[[], Any], commit: Callable[[Mapping[int, Any]], None]) -> None:
        self._attempt(lambda: self._results.update({self._rank: write_part()}))
        if self._rank in self._peers:
            self._attempt(self._put_marker)
        self._part_finished.set()
        if self._rank == 0:
            # Also after a failure, so that no rank is still writing when the staging area is cleared.
            if self._attempt(self._wait_for_peers):
                self._attempt(lambda: commit(self._results))
            self._store.clear_staging()
            if not self._has_failed:
                unregister_write(self._store.key, self)

    def _attempt(self, action: Callable[[], None]) -> bool:
        """Run `action`, and keep the first failure. Returns whether nothing has failed so far."""
        try:
            action()
        except BaseException as error:
            if not self._has_failed:
                self._has_failed = True
                self.error = error
        return not self._has_failed

    def _format_marker(self, rank: int, is_written: bool) -> str:
        return f"{self._name}.rank{rank}.{'written' if is_written else 'failed'}"

    def _put_marker(self) -> None:
        marker = self._format_marker(self._rank, not self._has_failed)
        self._store.put_marker(marker, json.dumps(self._results.get(self._rank)).encode())

    def _wait_for_peers(self) -> None:
        delay = _FIRST_POLL_SECONDS
        while self._peers and not self._all_parts_written.is_set():
            markers = self._store.list_markers()
            missing = [rank for rank in self._peers if self._format_marker(rank, True) not in markers]
            if not missing:
                for rank in self._peers:
                    self._results[rank] = json.loads(self._store.read_marker(self._format_marker(rank, True)))
                return
            have_all_failed = all(self._format_marker(rank, False) in markers for rank in missing)
            if have_all_failed or time.monotonic() > self._peer_deadline:
                raise OSError(
                    f"The checkpoint {self._name} was discarded: rank {missing[0]} did not write its part. "
                    "That rank's output has the cause. The earlier checkpoints are intact."
                )
            self._all_parts_written.wait(delay)
            delay = min(2 * delay, _MAX_POLL_SECONDS)

    def _wait_for_rank_zero(self, timeout: float) -> None:
        """Rank 0 deletes this rank's marker when it has committed or discarded the checkpoint."""
        if self._rank not in self._peers:
            return
        marker = self._format_marker(self._rank, True)
        deadline = time.monotonic() + timeout
        delay = _FIRST_POLL_SECONDS
        with suppress(OSError):
            while marker in self._store.list_markers() and time.monotonic() < deadline:
                time.sleep(delay)
                delay = min(2 * delay, _MAX_POLL_SECONDS)
