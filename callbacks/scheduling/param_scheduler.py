"""Sets a hyperparameter other than the learning rate from a schedule."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

from ...core import Callback
from ...core.lr.schedule_set import normalize_groups
from ...core.schedules import Schedule
from ...core.utils.introspection import accepts_arguments

if TYPE_CHECKING:
    from ...core import Context


class ParamScheduler(Callback):
    """Before each step, sets a hyperparameter to the value of a schedule.

    Args:
        name: "weight_decay", "momentum", "beta1", "beta2", another numeric hyperparameter of the optimizer,
            or a function that is called with the value.
        schedule: The values. They are absolute, not factors.
        groups: Indices or names of parameter groups. By default all, except that a group whose value is 0
            stays at 0 if another group's is not.

    Raises:
        TypeError: `name` is neither a string nor a function of one value, `groups` is given with a function,
            or `schedule` is not a schedule or specifies a learning rate.
    """

    setting_names = ("target", "schedule", "groups")
    sits_out_trials = True

    def __init__(
        self,
        name: str | Callable[[float], object],
        schedule: Schedule,
        *,
        groups: Sequence[int | str] | int | str | None = None,
    ) -> None:
        if not isinstance(name, str) and (not accepts_arguments(name, 0.0) or groups is not None):
            raise TypeError(
                'ParamScheduler takes a name such as "weight_decay", or a function of one value with no '
                f"groups=; got {name!r:.100}."
            )
        if not isinstance(schedule, Schedule) or schedule.rate is not None:
            raise TypeError(
                "ParamScheduler needs a schedule of plain values, such as "
                f'schedules.ramp(0.04, 0.4, "100%"); got {schedule!r:.100}.'
            )
        self.target = name
        self.schedule = schedule
        self.groups = normalize_groups(groups)

    def prepare(self, ctx: Context) -> None:
        ctx.session.add_param_schedule(self.target, self.schedule, self.groups)
