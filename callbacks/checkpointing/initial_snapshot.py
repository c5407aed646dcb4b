"""Takes one snapshot of the state from which a run starts."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from ...core import Context
    from ...core.session import Session, Snapshot


class InitialSnapshot:
    """The training state before the first update, for a loop in which `begin` may follow that update.

    The snapshot is taken at the first `prepare`. It is taken again, into the same buffers, only if a checksum
    shows that the user has changed the state before `begin` or before the first update.
    """

    def __init__(self, *, random: bool = False) -> None:
        self._has_random_state = random
        self._snapshot: Snapshot | None = None
        self._session: Session | None = None
        self._state_checksum: list[float] = []
        self._parameter_checksum: list[float] = []
        self._cancel_hook: Callable[[], object] | None = None

    def __deepcopy__(self, memo: dict[int, object]) -> InitialSnapshot:
        return InitialSnapshot(random=self._has_random_state)  # a copy belongs to no run

    def prepare(self, ctx: Context) -> None:
        """From each `prepare` that precedes `begin`."""
        if self._session is not ctx.session:
            self.clear()
            self._session = ctx.session
            self._capture(ctx.session)
            self._cancel_hook = ctx.session.call_before_next_update(
                partial(self._check_parameters, ctx.session)
            )

    def pop(self, ctx: Context) -> Snapshot:
        """From `begin`: return the snapshot, and release it."""
        snapshot = self._snapshot
        if snapshot is None or (
            not ctx.updated_before_begin
            and ctx.session.any(ctx.session.compute_checksum() != self._state_checksum)
        ):
            snapshot = ctx.session.snapshot(random=self._has_random_state, reuse=snapshot)
        elif self._has_random_state and not ctx.updated_before_begin:
            snapshot = {**snapshot, "random": ctx.session.get_random_state()}
        self.clear()
        return snapshot

    def clear(self) -> None:
        """Release the snapshot."""
        if self._cancel_hook is not None:
            self._cancel_hook()
        self._cancel_hook = None
        self._snapshot = None
        self._session = None

    def _check_parameters(self, session: Session) -> None:
        # The first forward pass may have changed buffers, so only the parameters show a load.
        if session.any(session.compute_checksum(parameters_only=True) != self._parameter_checksum):
            self._capture(session)

    def _capture(self, session: Session) -> None:
        self._snapshot = session.snapshot(random=self._has_random_state, reuse=self._snapshot)
        self._state_checksum = session.compute_checksum()
        self._parameter_checksum = session.compute_checksum(parameters_only=True)
