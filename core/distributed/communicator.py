"""Collective operations between the processes of one run."""

from __future__ import annotations

import sys
import zlib
from array import array
from collections.abc import Callable, Sequence
from contextlib import suppress
from itertools import accumulate, pairwise
from typing import Any, ClassVar, NoReturn

from ..utils.errors import TrainingAborted, logger
from .watchdog import Watchdog

FAILURE_TIMEOUT = 5.0
"""The seconds for which a failing rank tries to notify the others."""

_HEADER_SIZE = 5
_PAYLOAD_SIZE = 27
_TAG_COUNT = 2**18  # small enough that sums of the tags' squares are exact
_RULE = (
    "Every rank needs the same callbacks and must make the same calls at the same steps: a rank that does "
    "not validate calls eval_end({})."
)


class Communicator:
    """A single process. A backend subclasses it with one operation: a sum on a process group of its own.

    Every exchange starts with a sum of one fixed width. Its header counts failed ranks, and shows whether all
    are at the same position and have the same rates. So a failing rank can answer any exchange.
    """

    _active: ClassVar[Communicator | None] = None
    """The unfinished run that last used the process group, which all runs of a process share."""

    def __init__(self) -> None:
        self.rank, self.size = self.read_world()
        self._position = ("its first call", 0)
        self._get_rate_checksum: Callable[[], int] = lambda: 0
        self._watchdog = Watchdog(self._warn_of_wait)

    def read_world(self) -> tuple[int, int]:
        """Return this process's rank and the number of ranks, as the framework has them now."""
        return 0, 1

    def set_position(self, event: str, step: int) -> None:
        """Record where the run is. Ranks that exchange values from different positions raise."""
        self._position = (event, step)

    def set_rate_check(self, get_checksum: Callable[[], int]) -> None:
        """Make every exchange raise if `get_checksum()` differs between the ranks."""
        self._get_rate_checksum = get_checksum

    def sum(self, values: Sequence[float]) -> list[float]:
        """Return the element-wise sum over all ranks of a list that is equally long on each."""
        if self.size == 1:
            return list(values)
        if len(values) <= _PAYLOAD_SIZE:
            return self._synchronize(len(values), values)
        self._synchronize(len(values))
        return self._reduce(array("d", values)).tolist()

    def mean(self, values: Sequence[float]) -> list[float]:
        """Return the element-wise mean over all ranks."""
        return [total / self.size for total in self.sum(values)]

    def gather(self, value: Any) -> list[Any]:
        """Return every rank's value, in rank order."""
        if self.size == 1:
            return [value]
        import pickle

        payload = pickle.dumps(value)
        self._synchronize_watched(-1)
        return self._gather_pickles(payload)

    def mean_metrics(self, metrics: dict[str, float]) -> dict[str, float]:
        """Return each metric's mean over the ranks that have it. With equal names it is one exchange."""
        if self.size == 1:
            return metrics
        names = sorted(metrics)
        capacity = _PAYLOAD_SIZE - 2
        values = [metrics[name] for name in names[:capacity]]
        payload = [*_create_tag(names), *values, *[0.0] * (capacity - len(values))]
        tags, squares, *totals = self._synchronize_watched(-2, payload)
        if self._are_tags_equal(tags, squares) and len(names) <= capacity:
            means = dict(zip(names, totals, strict=False))
            return {name: means[name] / self.size for name in metrics}
        collected: dict[str, list[float]] = {}
        for rank_metrics in self.gather(metrics):
            for name, value in rank_metrics.items():
                collected.setdefault(name, []).append(value)
        return {name: sum(values) / len(values) for name, values in collected.items()}

    def run_on_rank_zero(self, action: Callable[[], Any]) -> Any:
        """Run `action` on rank 0 and return its result on every rank. If it raises, every rank does."""
        try:
            result = action() if self.rank == 0 else None
        except BaseException:
            self.fail()
            raise
        return self.gather(result)[0]

    def fail(self) -> None:
        """Notify the other ranks that this one has left the run, so that they raise instead of waiting."""
        if Communicator._active is self and not sys.is_finalizing():
            self.finish()
            with suppress(Exception):  # the others may be gone, and the first error is the one to show
                self._broadcast_failure(array("d", [1.0] + [0.0] * (_HEADER_SIZE - 1 + _PAYLOAD_SIZE)))

    def finish(self) -> None:
        """The run has ended on every rank."""
        self._watchdog.close()
        if Communicator._active is self:
            Communicator._active = None

    def _all_reduce(self, numbers: array[Any]) -> None:
        """Replace float64 or int64 `numbers` with their sums over the ranks."""

    def _broadcast_failure(self, numbers: array[Any]) -> None:
        """Contribute `numbers` to the other ranks' next sum, waiting at most `FAILURE_TIMEOUT`."""

    def _synchronize(self, kind: int, values: Sequence[float] = ()) -> list[float]:
        """Make the fixed-width exchange. `kind` must be equal on all ranks."""
        header = [0.0, *_create_tag((self._position, kind)), *_create_tag(self._get_rate_checksum())]
        totals = self._reduce(array("d", [*header, *values, *[0.0] * (_PAYLOAD_SIZE - len(values))]))
        if totals[0]:
            self._abort("Another rank failed or left the run. Its own output has the cause.")
        if not self._are_tags_equal(totals[1], totals[2]):
            self._abort_out_of_step()
        if not self._are_tags_equal(totals[3], totals[4]):
            self._abort(
                "The ranks have different learning rates in {} at step {}: a rate was written outside a "
                "callback, and not alike on all of them. Write it on every rank, or set it in a callback, "
                "where one rank's rate applies to all.".format(*self._position)
            )
        return totals[_HEADER_SIZE : _HEADER_SIZE + len(values)].tolist()

    def _synchronize_watched(self, kind: int, values: Sequence[float] = ()) -> list[float]:
        """The others often wait for rank 0, but a long wait on rank 0 suggests a missing call."""
        if self.rank == 0:
            self._watchdog.start()
        try:
            return self._synchronize(kind, values)
        finally:
            self._watchdog.stop()

    def _are_tags_equal(self, total: float, total_of_squares: float) -> bool:
        return int(total) ** 2 == self.size * int(total_of_squares)

    def _gather_pickles(self, payload: bytes) -> list[Any]:
        """Each rank fills its own part of a block of zeros, so that the sum holds all parts."""
        import pickle

        sizes = array("q", [0]) * self.size
        sizes[self.rank] = len(payload)
        offsets = [0, *accumulate(self._reduce(sizes))]
        block = array("q", [0]) * (offsets[-1] // 8 + 1)
        view = memoryview(block).cast("B")
        view[offsets[self.rank] : offsets[self.rank + 1]] = payload
        self._reduce(block)
        return [pickle.loads(view[start:end]) for start, end in pairwise(offsets)]

    def _reduce(self, numbers: array[Any]) -> array[Any]:
        Communicator._active = None
        try:
            self._all_reduce(numbers)
        except (RuntimeError, OSError, ValueError) as error:
            cause = str(error).strip().partition("\n")[0][:300]
        else:
            Communicator._active = self
            return numbers
        # Outside the handler, whose traceback would keep the broken connections open for the other ranks.
        self._abort(
            "Another rank failed, left the run or cannot be reached. Its own output has the cause. This "
            "rank had reached {} at step {}: {}".format(*self._position, cause)
        )

    def _abort_out_of_step(self) -> NoReturn:
        import pickle

        positions = self._gather_pickles(pickle.dumps(self._position))
        other = next((rank for rank, each in enumerate(positions) if each != positions[0]), self.size - 1)
        self._abort(
            "The ranks are out of step: rank 0 has reached {} at step {}, and rank {} has reached {} at "
            "step {}. {}".format(*positions[0], other, *positions[other], _RULE)
        )

    def _abort(self, message: str) -> NoReturn:
        self.finish()
        raise TrainingAborted(message)

    def _warn_of_wait(self, seconds: float) -> None:
        message = "Rank 0 has waited %g s for the other ranks in %s at step %d. %s"
        logger.warning(message, seconds, *self._position, _RULE)


def _create_tag(value: object) -> tuple[float, float]:
    """Return a hash of `value` and its square. Their sums show whether all ranks have the same value."""
    tag = zlib.crc32(repr(value).encode()) % _TAG_COUNT
    return float(tag), float(tag * tag)
