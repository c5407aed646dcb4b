"""Sets the learning rate from a schedule or a rule."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import TYPE_CHECKING, Any

from ...core import DONT_UPDATE, UPDATE, Callback, TrainingAborted
from ...core.durations import DurationLike
from ...core.lr.schedule_set import normalize_groups
from ...core.schedules import Schedule
from ...core.trigger import PeriodicTrigger, is_run_independent, parse_period
from ...core.utils.errors import InvalidArgumentError
from ...core.utils.introspection import accepts_arguments, get_signature
from ...core.utils.validation import validate_nonnegative

if TYPE_CHECKING:
    from ...core import Context


class LRScheduler(Callback):
    """Applies a schedule at every step, or calls `rule(lr, epoch)` at the end of every period.

    Args:
        rule: A schedule, or a function that returns `UPDATE(new_lr)` or `DONT_UPDATE`. With a period in
            steps it receives the step instead of the epoch. A parameter named `ctx` receives the context.
        every: The period of a rule. The default is one epoch.
        schedule: A schedule, passed by keyword.
        groups: Indices or names of the parameter groups that a schedule applies to. The default is all.
        name: Distinguishes the saved states of two rules of one class.

    Raises:
        TypeError: Not exactly one schedule or rule is given, or the rule has another signature.
        ValueError: `every` is given with a schedule, or `groups` with a rule.
    """

    setting_names = ("schedule", "rule", "every", "groups")
    sits_out_trials = True
    lockstep = True  # `_apply_rule` synchronizes the ranks itself, only on the steps where it runs

    def __init__(
        self,
        rule: Schedule | Callable[..., Any] | None = None,
        every: DurationLike | None = None,
        *,
        schedule: Schedule | None = None,
        groups: Sequence[int | str] | int | str | None = None,
        name: str | None = None,
    ) -> None:
        if hasattr(rule, "param_groups") or hasattr(rule, "set_lr"):
            raise TypeError(
                f"LRScheduler does not take the optimizer; got {type(rule).__name__} as its first argument. "
                "Pass the optimizer to the adapter, as in LoopHook(optimizer, [LRScheduler(schedule)]), or "
                "use TorchScheduler(optimizer, schedule) for a torch scheduler object."
            )
        if schedule is None and isinstance(rule, Schedule):
            schedule = rule
            rule = None
        if (schedule is None) == (rule is None) or not isinstance(schedule, Schedule | None):
            raise TypeError(
                "LRScheduler takes one schedule, such as schedules.cosine(), or one rule(lr, epoch); got "
                f"{rule if schedule is None else schedule!r:.100}."
            )
        if schedule is not None and every is not None:
            raise InvalidArgumentError(
                "every",
                f"every={every!r} is for rules: a schedule is applied at every step. For a staircase use "
                "schedules.step or schedules.multistep.",
            )
        if rule is not None and groups is not None:
            raise InvalidArgumentError(
                "groups", f"groups={groups!r} is for schedules: a rule sets the rate of all groups."
            )
        self.schedule = schedule
        self.groups = normalize_groups(groups)
        self.name = name
        self.rule: Any = rule
        self.every = None if rule is None else parse_period("1 epoch" if every is None else every)
        self.exclusive = self.every is not None and not is_run_independent(self.every)
        self._takes_ctx = rule is not None and _validate_rule(rule)
        self._has_rule_state = hasattr(rule, "state_dict") and hasattr(rule, "load_state_dict")
        self._trigger: PeriodicTrigger | None = None

    @property
    def reads_epoch_loss(self) -> bool:
        return self._takes_ctx and self.listens_to("epoch_end")

    @property
    def state_key(self) -> str:
        return (
            f"{super().state_key}[{type(self.rule).__name__}]" if self._has_rule_state else super().state_key
        )

    def prepare(self, ctx: Context) -> None:
        if self.schedule is not None:
            ctx.session.add_lr_schedule(self.schedule, self.groups)
        elif self.every is not None:
            ctx.session.require_lr_control(repr(self))
            self._trigger = PeriodicTrigger(self.every, ctx)

    def listens_to(self, event: str) -> bool:
        if event in ("step_end", "epoch_end"):
            return self._trigger is not None and self._trigger.event == event
        return super().listens_to(event)

    def step_end(self, ctx: Context) -> None:
        if self._trigger is not None and self._trigger.due(ctx):
            self._apply_rule(ctx, ctx.step)

    def epoch_end(self, ctx: Context) -> None:
        if self._trigger is not None and self._trigger.due(ctx):
            self._apply_rule(ctx, ctx.epoch)

    def state_dict(self) -> dict[str, Any]:
        return {"rule": self.rule.state_dict()} if self._has_rule_state else {}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.rule.load_state_dict(state["rule"])

    def _apply_rule(self, ctx: Context, index: int) -> None:
        session = ctx.session
        lr = self._call_rule(ctx, index)
        if session.communicator.size > 1 and session.any(lr is not None):
            lr = next(each for each in session.gather(lr) if each is not None)
        if lr is not None:
            session.set_learning_rate(lr)

    def _call_rule(self, ctx: Context, index: int) -> float | None:
        lr = ctx.session.get_learning_rate()
        result = self.rule(lr, index, ctx=ctx) if self._takes_ctx else self.rule(lr, index)
        if result is DONT_UPDATE:
            return None
        if not isinstance(result, UPDATE):
            raise TypeError(
                f"A rule must return UPDATE(new_lr) or DONT_UPDATE; {self!r} returned {result!r:.100}."
            )
        try:
            return validate_nonnegative(result.lr, "The learning rate")
        except ValueError as error:
            raise TrainingAborted(
                f"{self!r} returned an invalid rate at step {ctx.step}. {error} It stays {lr:g}."
            ) from None


def _validate_rule(rule: Any) -> bool:
    """Raise unless `rule` has the signature of a rule. Returns whether it has a `ctx` parameter."""
    takes_ctx = False
    with suppress(TypeError, ValueError):
        takes_ctx = "ctx" in get_signature(rule).parameters
    if inspect.isclass(rule) or not accepts_arguments(rule, 0.1, 0, **({"ctx": None} if takes_ctx else {})):
        description = f"{rule!r:.100}"
        with suppress(TypeError, ValueError):
            description = f"{getattr(rule, '__name__', description)}{get_signature(rule)}"
        raise TypeError(
            f"A rule must be callable as rule(lr, epoch) or rule(lr, epoch, ctx); got {description:.200}. "
            "For a factor as a function of the step, use schedules.from_function; a preset or a class needs "
            "its ()."
        )
    return takes_ctx
