"""The callback protocol."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, ClassVar

if TYPE_CHECKING:
    from .context import Context
    from .signals import Signal

EVENTS = ("begin", "epoch_begin", "step_begin", "step_end", "eval_end", "epoch_end", "end")
OPTIONAL_EVENTS = ("before_begin", "before_update", "before_checkpoint", "before_end")


class Callback:
    """Override any of the seven events. Each returns `None`, `CONTINUE`, `STOP_TRAINING` or `EXIT`.

        begin (epoch_begin (step_begin before_update? step_end | eval_end)* epoch_end)* end

    A resumed run fires `begin` and continues from the saved point: an epoch or step that had begun does
    not begin again.
    """

    name: str | None = None
    """Distinguishes the saved states of callbacks that have the same class and monitor."""
    monitor: str | None = None
    """The metric that the callback monitors, if any."""
    setting_names: ClassVar[tuple[str, ...]] = ()
    """The constructor's arguments, kept as attributes. They are printed, and compared on resume."""
    is_trial: bool = False
    """Whether the callback turns the whole run into a trial that is undone, as `LRFinder` does."""
    suspends_callbacks: bool = False
    """Whether the callback is running such a trial inside a real run. Call `ctx.replan` after a change."""
    sits_out_trials: ClassVar[bool] = False
    """Whether to exclude the callback from trials, since it would alter or save them."""
    acts_outside: ClassVar[bool] = False
    """Whether the callback writes files, prints or handles signals, so that a preview must exclude it."""
    exclusive: bool = False
    """Whether it can serve only one run at a time. A callback with state always is exclusive."""
    lockstep: bool = False
    """Whether the step hooks decide alike on every rank. If not, the ranks synchronize after each call."""
    metric_lockstep: bool = False
    """The same for `eval_end` and `epoch_end`, whose metrics are equal on all ranks."""

    @property
    def reads_epoch_loss(self) -> bool:
        """Whether the callback needs the epoch's mean `loss`. If none does, losses are not collected."""
        return self.listens_to("epoch_end")

    @property
    def state_key(self) -> str:
        """The key by which the saved state is matched."""
        details = [self.monitor] if self.monitor else []
        details += [f"name={self.name}"] if self.name else []
        return type(self).__name__ + (f"({', '.join(map(str, details))})" if details else "")

    def prepare(self, ctx: Context) -> None:
        """Validate settings against the run and resolve durations, with no other effect.

        It runs before `begin`, and again whenever the run's planned length changes.
        """

    def listens_to(self, event: str) -> bool:
        """Return whether to call the hook named `event`. It is queried after `prepare`."""
        return event in vars(self) or getattr(type(self), event) is not getattr(Callback, event)

    def begin(self, ctx: Context) -> Signal | None:
        """The run starts or resumes."""

    def epoch_begin(self, ctx: Context) -> Signal | None:
        """An epoch starts."""

    def step_begin(self, ctx: Context) -> Signal | None:
        """A step starts."""

    def before_update(self, ctx: Context) -> Signal | None:
        """The gradients are accumulated and unscaled. Return `SKIP_UPDATE` to discard them."""

    def step_end(self, ctx: Context) -> Signal | None:
        """An optimizer update was attempted. `ctx.loss` is its loss and `ctx.lr` its rate."""

    def eval_end(self, ctx: Context) -> Signal | None:
        """A validation produced `ctx.metrics`."""

    def epoch_end(self, ctx: Context) -> Signal | None:
        """An epoch and its validation are over. `ctx.metrics` holds all that they produced."""

    def end(self, ctx: Context) -> Signal | None:
        """The run finished or was stopped."""

    def close(self) -> None:
        """Release what `begin` acquired. It runs last, also after an error, and may run twice."""

    def epoch_metrics(self, ctx: Context) -> Mapping[str, float]:
        """Return values to add to the epoch's metrics, before any `epoch_end` sees them."""
        return {}

    def before_begin(self, ctx: Context) -> None:
        """No `begin` hook has modified a file yet, so raising here rejects the run without side effects."""

    def before_checkpoint(self, ctx: Context) -> None:
        """A checkpoint is about to be written. The hook may restore the weights, or raise."""

    def before_end(self, ctx: Context) -> None:
        """The run is over, and no `end` hook has modified the weights yet."""

    def state_dict(self) -> dict[str, Any]:
        """Return the callback's state as plain data, without its settings."""
        return {}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Load what `state_dict` returned."""

    def settings(self) -> dict[str, Any]:
        """Return the values of `setting_names`."""
        return {name: getattr(self, name) for name in self.setting_names}

    def _reject_host_call(self, *args: Any, **kwargs: Any) -> None:
        """A host calls this callback as one of its own, which it is not."""
        raise TypeError(
            f"{type(self).__name__} is an epochend callback, which a host cannot call directly. Wrap it in "
            "the host's adapter: LightningCallback([...]), TransformersCallback([...]) or "
            "PaddleCallback([...])."
        )

    # The first methods that Lightning, paddle and transformers call; Lightning then reports the error.
    setup = on_exception = set_model = on_init_end = _reject_host_call

    def __repr__(self) -> str:
        arguments = (f"{name}={value!r}" for name, value in self.settings().items() if value is not None)
        return f"{type(self).__name__}({', '.join(arguments)})"
