"""Several optimizers that step together, as one whose groups are theirs in order."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from itertools import chain
from typing import Any

from .interfaces.optimizer import Hyperparameters, OptimizerBackend, Setter
from .updates import Cancel


class OptimizerList(list[Any]):
    """The value of `session.optimizer` for several optimizers."""

    @property
    def param_groups(self) -> list[Any]:
        """The groups of all optimizers, in order."""
        return [group for optimizer in self for group in optimizer.param_groups]


class JointOptimizerBackend(OptimizerBackend):
    """Only the last optimizer may gain groups, so that the index of a group never changes.

    Args:
        members: The backend of each optimizer. All are of one framework.

    Raises:
        ValueError: A parameter is in two optimizers.
    """

    def __init__(self, members: Sequence[OptimizerBackend]) -> None:
        _require_disjoint_parameters(members)
        optimizers = [member.optimizer for member in members]
        super().__init__(OptimizerList(optimizers), [member.stacks[0] for member in members])
        self.loads_rates = members[0].loads_rates
        self.interceptor_class = members[0].interceptor_class
        self._members = members
        self._rate_holders = tuple(optimizers)
        self._group_counts = [len(member.get_param_groups()) for member in members[:-1]]

    @property
    def members(self) -> Sequence[OptimizerBackend]:
        return self._members

    def get_parameters(self) -> list[Any]:
        return _concatenate(member.get_parameters() for member in self._members)

    def get_param_groups(self) -> Sequence[Mapping[str, Any]]:
        return _concatenate(member.get_param_groups() for member in self._members)

    # Rates

    def read_rates(self) -> list[float]:
        rates = [member.read_rates() for member in self._members]
        for index, count in enumerate(self._group_counts):
            if len(rates[index]) != count:
                raise ValueError(
                    f"Optimizer {index} of {len(rates)} went from {count} to {len(rates[index])} parameter "
                    "groups, which would change the indices of later groups. Only the last optimizer of "
                    "the list can gain groups: put this one last, or add the group before making the hook."
                )
        self.has_float_groups = all(member.has_float_groups for member in self._members)
        return _concatenate(rates)

    def write_rates(self, rates: Sequence[float]) -> None:
        for member, start, stop in self._iterate_ranges():
            member.write_rates(rates[start:stop])

    def swap_rates(self, peaks: list[float], old: float, new: float) -> bool:
        if not self.has_float_groups:
            for member, start, stop in self._iterate_ranges():
                if not member.swap_rates(peaks[start:stop], old, new):
                    return False
            return True
        index = -1
        try:
            for optimizer in self._rate_holders:
                for group in optimizer.param_groups:
                    index += 1
                    peak = peaks[index]
                    if group["lr"] != peak * old:
                        return False
                    group["lr"] = peak * new
        except IndexError:  # a group was added
            return False
        return index + 1 == len(peaks)

    def get_lr_restriction(self) -> str | None:
        return next(filter(None, (member.get_lr_restriction() for member in self._members)), None)

    def watch_graph_capture(self, listener: Callable[[], object]) -> Cancel:
        cancels = ExitStack()
        for member in self._members:
            cancels.callback(member.watch_graph_capture(listener))
        return cancels.close

    def add_step_hook(self, hook: Callable[[], object]) -> Cancel:
        return self._members[0].add_step_hook(hook)

    def release_hooks(self) -> None:
        super().release_hooks()
        for member in self._members:
            member.release_hooks()

    # Other schedulers

    def find_conflicting_scheduler(self) -> str | None:
        return next(filter(None, (member.find_conflicting_scheduler() for member in self._members)), None)

    def add_host_scheduler(self, scheduler: Any) -> None:
        self._members[0].add_host_scheduler(scheduler)

    def require_saved_schedulers(self, objects: Iterable[Any]) -> None:
        listed = list(objects)
        for member in self._members:
            member.require_saved_schedulers(listed)

    def clear_caches(self) -> None:
        for member in self._members:
            member.clear_caches()

    # Other hyperparameters

    def has_hyperparameter(self, name: str) -> bool:
        return any(member.has_hyperparameter(name) for member in self._members)

    def read_hyperparameter(self, name: str) -> list[float]:
        return _concatenate(member.read_hyperparameter(name) for member in self._select_members(name))

    def create_setter(self, name: str, groups: list[int] | None, *, spare_zeros: bool) -> Setter:
        setters = []
        if groups is None:
            members = self._select_members(name)
            if spare_zeros:
                members = [member for member in members if member.uses_hyperparameter(name)] or members
            setters = [member.create_setter(name, None, spare_zeros=spare_zeros) for member in members]
        else:
            for member, start, stop in self._iterate_ranges():
                indices = [each - start for each in groups if each >= start and (stop is None or each < stop)]
                if indices:
                    setters.append(member.create_setter(name, indices, spare_zeros=spare_zeros))

        def set_value(value: float) -> None:
            for setter in setters:
                setter(value)

        return set_value

    def read_settings(self) -> Hyperparameters:
        return _concatenate(member.read_settings() for member in self._members)

    def read_default_settings(self) -> Hyperparameters:
        return _concatenate(member.read_default_settings() for member in self._members)

    def write_setting(self, index: int, name: str, value: float) -> None:
        for member in self._members:
            group_count = len(member.read_settings())
            if index < group_count:
                member.write_setting(index, name, value)
                return
            index -= group_count

    # State

    def get_optimizer_state(self) -> Any:
        return [member.get_optimizer_state() for member in self._members]

    def load_optimizer_state(self, state: Any) -> None:
        # A sharded checkpoint stores an empty list for a snapshot's optimizer state.
        for member, member_state in zip(self._members, state or [[]] * len(self._members), strict=True):
            member.load_optimizer_state(member_state)

    def has_state(self) -> bool:
        return any(member.has_state() for member in self._members)

    def get_checkpoint_entries(self) -> dict[str, Any]:
        return {"optimizer": {"members": [member.get_checkpoint_entries() for member in self._members]}}

    def load_checkpoint_entries(self, saved: Mapping[str, Any]) -> None:
        for member, entries in zip(self._members, self._get_member_entries(saved), strict=True):
            member.load_checkpoint_entries(entries)

    def count_missing_groups(self, saved: Mapping[str, Any]) -> int:
        if "sharded" in saved:  # torch's distributed checkpoint joins the groups itself
            return len(saved["optimizer"]["param_groups"]) - len(self.get_param_groups())
        return self._members[-1].count_missing_groups(self._get_member_entries(saved)[-1])

    @property
    def has_evaluation_mode(self) -> bool:
        return any(member.has_evaluation_mode for member in self._members)

    def is_training(self) -> bool:
        return all(member.is_training() for member in self._members)

    def set_training(self, is_training: bool) -> None:
        for member in self._members:
            member.set_training(is_training)

    def _iterate_ranges(self) -> Iterator[tuple[OptimizerBackend, int, int | None]]:
        """Yield each member with the slice bounds of its groups."""
        start = 0
        for member, count in zip(self._members, self._group_counts, strict=False):
            yield member, start, start + count
            start += count
        yield self._members[-1], start, None

    def _select_members(self, name: str) -> Sequence[OptimizerBackend]:
        """Return the members that have the hyperparameter. If none does, the first raises for it."""
        return [member for member in self._members if member.has_hyperparameter(name)] or self._members[:1]

    def _get_member_entries(self, saved: Mapping[str, Any]) -> Sequence[Mapping[str, Any]]:
        entries: Sequence[Mapping[str, Any]] = saved["optimizer"].get("members", [saved])
        if len(entries) != len(self._members):
            raise ValueError(f"it holds {len(entries)} optimizers, and this run has {len(self._members)}")
        return entries


def _concatenate[Item](lists: Iterable[Iterable[Item]]) -> list[Item]:
    return list(chain.from_iterable(lists))


def _require_disjoint_parameters(members: Sequence[OptimizerBackend]) -> None:
    owners: dict[int, int] = {}
    for index, member in enumerate(members):
        for parameter in member.get_parameters():
            if (owner := owners.setdefault(id(parameter), index)) != index:
                raise ValueError(
                    f"A parameter of shape {list(parameter.data.shape)} is in optimizer {owner} and in "
                    f"optimizer {index}, so each step would update it twice. Put it in one optimizer. For "
                    "optimizers that step at different times, use one hook for each."
                )
