"""Takes an optimizer from the rates that the code declared to those that the run leaves in it."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from contextlib import ExitStack
from enum import Enum, auto
from typing import Any, NamedTuple

from ..backends.interfaces.optimizer import OptimizerBackend
from ..schedules.base import Run
from ..units.progress import Progress
from .base_lr import BaseLRResolver
from .controller import LRController, LROwnership, create_scheduler_conflict_error
from .ownership import OptimizerOwnership, PreviousRates
from .settings import SettingsResolver


class StartOptions(NamedTuple):
    """The host's properties that concern the rate. The fields are those of `HostInfo`."""

    lr: float | None
    scheduler: str | None
    state_source: str


class _Stage(Enum):
    IDLE = auto()
    APPLIED = auto()
    """The first rates are in the optimizer, and `cancel` can still restore the earlier ones."""
    RUNNING = auto()


class LRLifecycle:
    """Starts and ends an `LRController`: `reset`, `start`, `bind`, `apply`, `begin`, and `release`.

    Args:
        controller: The run's controller.
        backend: Its optimizer.
        on_optimizer_change: Called when the optimizer is loaded or gains a group before the run begins.
    """

    def __init__(
        self, controller: LRController, backend: OptimizerBackend, on_optimizer_change: Callable[[], None]
    ) -> None:
        self._controller = controller
        self._backend = backend
        self._on_optimizer_change = on_optimizer_change
        self._ownerships = [OptimizerOwnership(member, self) for member in backend.members]
        self._listeners = ExitStack()
        self._saved: Mapping[str, Any] | None = None
        self._stage = _Stage.IDLE
        self._create_resolvers()
        backend.updates.set_step_source(lambda: controller.progress.steps)

    def reset(self, saved: Mapping[str, Any] | None, progress: Progress, new_groups: str) -> None:
        """Start over, before the callbacks register their schedules. `saved` is from `state_dict`."""
        if any([ownership.refresh() for ownership in self._ownerships]):  # noqa: C419
            self._create_resolvers()
        for ownership in self._ownerships:
            ownership.observe_optimizer()
        self._saved = saved
        self._adopt_user_writes()
        self._backend.clear_caches()
        self._backend.updates.set_enabled(True)
        self._controller.reset(progress, new_groups)

    def start(self, options: StartOptions) -> list[str]:
        """Set the peak rates. Returns a description of each change that the code made since the save."""
        controller = self._controller
        rates = self._base_lr.expected_rates
        scheduler = options.scheduler or self._backend.find_conflicting_scheduler()
        if scheduler and controller.schedules.schedules:
            raise create_scheduler_conflict_error(scheduler)
        if scheduler or self._backend.get_lr_restriction():
            controller.set_ownership(LROwnership.OBSERVING)
            notes = controller.start(list(rates), None) + self._base_lr.describe_ignored_changes(self._saved)
            return notes + self._settings.resolve_settings(self._saved)
        if self._saved is not None and len(self._saved["peaks"]) != len(rates):
            raise ValueError(
                f"{options.state_source} is for {len(self._saved['peaks'])} parameter groups, but the "
                f"optimizer has {len(rates)}. Build it with the groups it had when the state was saved, "
                "or load only the weights and start a new run."
            )
        controller.set_ownership(LROwnership.ACTIVE)
        declared, notes = self._base_lr.resolve_rates(self._saved, options.lr)
        notes += self._settings.resolve_settings(self._saved)
        controller.schedules.set_resolved_scales(self._settings.get_resolved_values("lr_scale"))
        return controller.start(declared, self._saved) + notes

    def bind(self, run: Run) -> set[str]:
        """Resolve the schedules for `run`. Returns the clocks that they read."""
        schedules = self._controller.schedules
        schedules.bind(run, self._controller.declared)
        return {clock for curve in schedules.bound for clock in curve.clocks}

    def apply(self) -> None:
        """Write the next step's rates and take the optimizer. Call it only once validation has passed."""
        if self._stage is not _Stage.RUNNING:
            self._settings.write_settings()
        self._controller.apply()
        self._listeners.close()
        if not self._controller.is_observing:
            for ownership in self._ownerships:
                ownership.acquire()
            self._listeners.callback(self._backend.watch_graph_capture(self._reject_frozen_rate))
        if self._stage is not _Stage.RUNNING:
            self._stage = _Stage.APPLIED
            self._note_own_write(self._backend.read_rates())

    def record_update_rates(self) -> None:
        """After `apply`: record each update's rate, which other code may change before the step ends."""
        controller = self._controller
        # The interceptor also sees a compiled step, but splits its graph.
        add = self._backend.updates.add_listener if controller.is_observing else self._backend.add_step_hook
        self._listeners.callback(add(controller.record_update_lr))

    def begin(self) -> None:
        """The run has begun."""
        self._stage = _Stage.RUNNING
        for ownership in self._ownerships:
            ownership.commit()
        self._controller.begin()

    def cancel(self) -> None:
        """The run was rejected: restore the optimizer's rates and its previous owner."""
        if self._stage is _Stage.APPLIED and not self._controller.is_observing:
            initial = self._base_lr.initial_rates
            self._backend.write_rates(initial + self._base_lr.expected_rates[len(initial) :])
            self._base_lr.note_own_write(self._backend.read_rates())
        for ownership in self._ownerships:
            ownership.cancel()
        self._stage = _Stage.IDLE

    def release(self) -> None:
        """The run is over."""
        if self._stage is _Stage.RUNNING:
            # A later `load_state_dict` must not treat these values as a user's write.
            self._note_own_write(self._controller.get_applied_rates())
            self._stage = _Stage.APPLIED
        self._listeners.close()
        self._backend.release_hooks()
        for ownership in self._ownerships:
            ownership.release()

    def note_optimizer_loaded(self) -> None:
        """The host has loaded the optimizer, so the values that it held before came from the code."""
        self._base_lr.note_load()
        self._settings.note_load()

    def may_be_loaded(self) -> bool:
        """Return whether the initial rates may be a checkpoint's, so that errors about them can wait."""
        return self._base_lr.may_be_loaded()

    def state_dict(self) -> dict[str, Any]:
        """Return the state of the rates and the other hyperparameters."""
        return self._controller.state_dict() | self._base_lr.state_dict() | self._settings.state_dict()

    # The `Owner` protocol

    def get_rates(self, member: OptimizerBackend) -> PreviousRates:
        """Return the run's declared and applied rates for one of its optimizers."""
        members = list(self._backend.members)
        start = sum(len(each.get_param_groups()) for each in members[: members.index(member)])
        span = slice(start, None if member is members[-1] else start + len(member.get_param_groups()))
        return PreviousRates(
            self._controller.declared.rates[span], self._controller.get_applied_rates()[span]
        )

    def set_displaced(self, is_displaced: bool) -> None:
        """Record that another run took the optimizer, or returned it."""
        self._controller.set_ownership(LROwnership.DISPLACED if is_displaced else LROwnership.ACTIVE)
        self._backend.updates.set_enabled(not is_displaced)

    def load_optimizer(self, load: Callable[[], object]) -> None:
        """Call `load`, which loads the optimizer's state."""
        if self._stage is _Stage.RUNNING:
            self._controller.sync()
            load()
            self._controller.reloaded()
        else:
            self._adopt_user_writes()
            load()
            self.note_optimizer_loaded()
            self._on_optimizer_change()

    def add_group(self) -> None:
        """Handle a parameter group that was just added."""
        if self._stage is _Stage.RUNNING:
            self._controller.sync()
        else:
            self._on_optimizer_change()

    def _create_resolvers(self) -> None:
        self._base_lr = BaseLRResolver(self._backend, self._get_previous_rates())
        self._settings = SettingsResolver(self._backend)

    def _get_previous_rates(self) -> PreviousRates | None:
        """Join what earlier runs left on the optimizers. A group that none had keeps its current rate."""
        if all(ownership.previous_rates is None for ownership in self._ownerships):
            return None
        joined = PreviousRates([], [])
        for member, ownership in zip(self._backend.members, self._ownerships, strict=True):
            rates = member.read_rates()
            for target, previous in zip(joined, ownership.previous_rates or ([], []), strict=True):
                target.extend(previous[: len(rates)] + rates[len(previous) :])
        return joined

    def _adopt_user_writes(self) -> None:
        self._base_lr.adopt_user_writes(self._saved)
        self._settings.adopt_user_writes(self._saved)

    def _note_own_write(self, rates: list[float]) -> None:
        self._base_lr.note_own_write(rates)
        self._settings.note_own_write()

    def _reject_frozen_rate(self) -> None:
        for schedule, _ in self._controller.schedules.schedules:
            raise ValueError(f"{schedule!r} sets the learning rate, but {self._backend.get_lr_restriction()}")
