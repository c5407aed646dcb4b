"""Intercepts `step`, so that code can run between the backward pass and the update."""

from __future__ import annotations

import math
import sys
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from numbers import Real
from typing import Any

from ..utils.patching import PatchSet
from ..utils.validation import validate_nonnegative
from .wrappers import OptimizerStack

type Cancel = Callable[[], None]

_MAX_CALLER_DEPTH = 24


class _UpdateSkipped(BaseException):
    """Leaves the optimizer's `step` from inside its closure."""


class _Update:
    """One update, in which each optimizer steps at most once."""

    __slots__ = ("applied", "indices", "is_skipped", "norm", "skip_flag", "step")

    def __init__(self, step: int) -> None:
        self.step = step
        self.indices: set[int] = set()
        """The optimizers that have stepped."""
        self.is_skipped = False
        self.skip_flag: Any = None
        """A flag on the device that makes the optimizers skip."""
        self.norm: Any = None
        self.applied: Any = 0.0
        """1 if an optimizer changed its weights, else 0. It may be on the device."""


class UpdateInterceptor:
    """Calls listeners and a handler once for each update of optimizers that step together.

    `step` is patched only while there is a listener, a handler or a count. This class serves NumPy arrays,
    and each framework overrides the methods on gradients.

    Args:
        stacks: The optimizers.
        get_parameters: Returns the parameters of all of them.
    """

    def __init__(self, stacks: Sequence[OptimizerStack], get_parameters: Callable[[], list[Any]]) -> None:
        self._stacks = stacks
        self._get_parameters = get_parameters
        self._model: Any = None
        self._get_step: Callable[[], int] = lambda: 0
        self._patches: PatchSet | None = None
        self._listeners: list[Callable[[], object]] = []
        self._handler: Callable[[], bool] | None = None
        self._is_enabled = True
        self._is_counting = False
        self._is_stepping = False
        self._is_handling = False
        self._update: _Update | None = None
        self._earlier_count: Any = 0.0
        self._step_cleanups: list[Callable[[], object]] = []

    # Set-up

    def set_model(self, model: Any) -> None:
        """Set the model, which may be needed to reduce a sharded norm."""
        self._model = model

    def set_step_source(self, get_step: Callable[[], int]) -> None:
        """Set the run's step counter. It separates updates in which a scaler skipped some optimizers."""
        self._get_step = get_step

    def set_enabled(self, is_enabled: bool) -> None:
        """Pass every `step` through unchanged, or resume intercepting."""
        self._is_enabled = is_enabled

    def set_handler(self, handler: Callable[[], bool]) -> Cancel:
        """Call `handler` when an update's gradients are complete. It returns whether to make the update."""
        if restriction := self._get_restriction():
            raise ValueError(
                f"before_update needs the gradients before each update, but {restriction} Remove the "
                "callbacks that use it, such as GradientGuard."
            )
        self._handler = handler
        self._update_patches()

        def cancel() -> None:
            self._handler = None
            self._update_patches()

        return cancel

    def add_listener(self, listener: Callable[[], object], *, once: bool = False) -> Cancel:
        """Call `listener` as each update starts, or only as the next one does."""

        def notify() -> None:
            if once:
                cancel()
            listener()

        def cancel() -> None:
            if notify in self._listeners:
                self._listeners.remove(notify)
                self._update_patches()

        self._listeners.append(notify)
        self._update_patches()
        return cancel

    def start_counting(self) -> None:
        """Enable `get_update_count`."""
        self._is_counting = True
        self._update_patches()

    def release(self) -> None:
        """Remove the listeners and stop counting."""
        self._listeners.clear()
        self._is_counting = False
        self._update_patches()

    def get_update_count(self) -> Any:
        """Return the number of updates that were applied.

        It is `None` until a call of `step` is seen, since the loop may be updating the weights without one.
        """
        return None if self._update is None else self._earlier_count + self._update.applied

    # For the handler

    def get_gradient_norm(self) -> Any:
        """Return the L2 norm of all gradients, which is computed at most once for each update."""
        update = self._get_pending_update("The gradient norm")
        if update.norm is None:
            update.norm = self._compute_norm()
        return update.norm

    def scale_gradients(self, factor: Any) -> None:
        """Multiply every gradient by `factor`."""
        update = self._get_pending_update("scale_gradients")
        if type(factor) is float or isinstance(factor, Real):
            factor = validate_nonnegative(factor, "The factor of scale_gradients")
            if factor == 1:
                return
        self._multiply_gradients(self._get_parameters(), factor)
        if update.norm is not None:
            update.norm = update.norm * factor

    def skip_update_if(self, flag: Any) -> bool:
        """Skip the update if `flag` is set. Returns `False` if that would need a device read."""
        update = self._get_pending_update("skip_update_if")
        if isinstance(flag, Real):
            update.is_skipped |= bool(flag)
            return True
        if not self._can_skip_on_device():
            return False
        update.skip_flag = flag != 0 if update.skip_flag is None else update.skip_flag | (flag != 0)
        return True

    def _get_pending_update(self, caller: str) -> _Update:
        if self._update is None or not self._is_handling:
            raise RuntimeError(f"{caller} is available only in a callback's before_update.")
        return self._update

    # Interception

    def _update_patches(self) -> None:
        is_needed = self._handler is not None or self._is_counting or bool(self._listeners)
        if is_needed and self._patches is None:
            self._patches = PatchSet()
            for index, stack in enumerate(self._stacks):
                if hasattr(stack.updater, "step") and hasattr(stack.updater, "__dict__"):
                    self._install(self._patches, index)
        elif not is_needed and self._patches is not None:
            self._patches.undo()
            self._patches = None

    def _install(self, patches: PatchSet, index: int) -> None:
        patches.patch(self._stacks[index].updater, "step", partial(self._call_step, index))

    def _call_step(self, index: int, step: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if self._is_stepping or not self._is_enabled:
            return step(*args, **kwargs)
        closure = args[0] if args else kwargs.get("closure")
        self._is_stepping = True
        try:
            if callable(closure) and self._handler is not None:
                return self._call_with_closure(index, step, args, kwargs)
            return step(*args, **kwargs) if self._begin_step(index) else None
        finally:
            self._is_stepping = False
            if self._step_cleanups:
                self._end_step()

    def _call_with_closure(
        self, index: int, step: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Any:
        """The gradients exist only after the closure's first call, which `step` makes."""
        restore_weights = self._copy_weights_if_needed(index)

        def check() -> None:
            if not self._begin_step(index):
                raise _UpdateSkipped

        losses: list[Any] = []
        args, kwargs = wrap_closure(args, kwargs, losses, check)
        try:
            return step(*args, **kwargs)
        except _UpdateSkipped:
            if restore_weights is not None:
                restore_weights()
            return losses[0]

    def _begin_step(self, index: int) -> bool:
        """Optimizer `index` has its gradients and is about to step. Returns whether it may."""
        update = self._update
        if update is None or index in update.indices or update.step != self._get_step():
            update = self._begin_update(index)
        update.indices.add(index)
        if update.is_skipped:
            return False
        applied = self._prepare_step(index, update.skip_flag)
        if len(update.indices) > 1:
            applied = applied + update.applied - applied * update.applied  # a logical or
        update.applied = applied
        return True

    def _begin_update(self, index: int) -> _Update:
        if self._update is not None:
            self._earlier_count = self._earlier_count + self._update.applied
        update = self._update = _Update(self._get_step())
        for listener in self._listeners.copy():
            listener()
        if self._handler is not None:
            cleanups: list[Cancel] = []
            self._is_handling = True
            try:
                self._finalize_gradients(index, cleanups)
                may_update = self._handler()
            finally:
                self._is_handling = False
                for cleanup in cleanups:
                    cleanup()
            update.is_skipped |= not may_update
            update.step = self._get_step()  # the handler may have ended the previous step, or begun the run
        return update

    def _end_step(self) -> None:
        while self._step_cleanups:
            self._step_cleanups.pop()()

    # What each framework overrides

    def _get_restriction(self) -> str | None:
        """Return why the gradients are not accessible before an update, as a sentence."""
        for stack in self._stacks:
            if not hasattr(stack.updater, "step"):
                return f"{type(stack.updater).__name__} has no step()."
        return None

    def _finalize_gradients(self, index: int, cleanups: list[Cancel]) -> None:
        """Apply what the optimizers would do to the gradients inside `step`: unscaling and clipping.

        Optimizer `index` is the first to step. `cleanups` are run after the handler.
        """

    def _prepare_step(self, index: int, skip_flag: Any) -> Any:
        """Prepare optimizer `index` to step. Returns 1 if it will change its weights, else 0."""
        return 1.0

    def _can_skip_on_device(self) -> bool:
        return False

    def _compute_norm(self) -> Any:
        import numpy as np

        gradients = (each.grad for each in self._get_parameters() if each.grad is not None)
        with np.errstate(all="ignore"):
            return math.hypot(*(np.linalg.norm(np.asarray(each, dtype=float).ravel()) for each in gradients))

    def _multiply_gradients(self, parameters: list[Any], factor: Any) -> None:
        import numpy as np

        for parameter in parameters:
            if parameter.grad is not None:
                parameter.grad = np.multiply(parameter.grad, factor)  # the user's array may be shared

    def _copy_weights_if_needed(self, index: int) -> Callable[[], object] | None:
        """If `step` moves the weights before it calls the closure, return a function that restores them."""
        return None


def wrap_closure(
    args: tuple[Any, ...], kwargs: dict[str, Any], losses: list[Any], on_first_call: Callable[[], object]
) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """Return the arguments of `step` with a closure that reports its first call and appends that loss."""
    closure = args[0] if args else kwargs["closure"]

    def wrapped(*closure_args: Any, **closure_kwargs: Any) -> Any:
        loss = closure(*closure_args, **closure_kwargs)
        if not losses:
            losses.append(loss)
            on_first_call()
        return loss

    return ((wrapped, *args[1:]), kwargs) if args else (args, {**kwargs, "closure": wrapped})


def iterate_step_callers() -> Iterator[Any]:
    """Yield each object whose `step` or `minimize` is on the call stack.

    That is the only link from an optimizer to the gradient scaler that calls it.
    """
    frame = sys._getframe().f_back
    for _ in range(_MAX_CALLER_DEPTH):
        if frame is None:
            return
        if frame.f_code.co_name in ("step", "minimize"):
            yield frame.f_locals.get("self")
        frame = frame.f_back
