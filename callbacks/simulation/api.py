"""Shows what callbacks will do to the rate, before any training."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from typing import Any, cast

from ...core.durations import DurationLike
from ...core.lr.base_lr import scale_rates
from ...core.runtime.runner import Runner
from ...core.state import schema
from ...core.state.host_info import HostInfo
from ...core.state.length_planner import DeclaredLength
from ...core.utils.errors import escape_text, logger
from ..config.normalization import CallbackEntries, normalize_callbacks
from ..scheduling.lr_scheduler import LRScheduler
from .backend import SimulatedSession
from .callback_copies import copy_callbacks
from .loop import SimulatedLoop
from .result import Preview
from .settings import RunSettings


def preview(
    callbacks: CallbackEntries,
    lr: float | Sequence[float] | Mapping[str, float] | None = None,
    epochs: int | None = None,
    steps_per_epoch: int | None = None,
    metrics: Mapping[str, Any] | None = None,
    *,
    steps: int | None = None,
    length: DurationLike | None = None,
    validate_every: DurationLike | None = None,
    samples_per_step: float | None = None,
    tokens_per_step: float | None = None,
    seconds_per_step: float | None = None,
    resume: str | os.PathLike[str] | Mapping[str, Any] | None = None,
) -> Preview:
    """Run copies of the callbacks without a model, and return the `History` of that run.

    Args:
        callbacks: Callbacks and config entries. Those that write files, print or handle signals are excluded.
        lr: The learning rate, or one for each parameter group.
        epochs: The run's epochs.
        steps_per_epoch: The updates in an epoch.
        metrics: Each metric's value at each validation. The last value repeats.
        steps: The run's updates.
        length: The run's length as a duration, such as "10B tokens".
        validate_every: The period of validations; by default one epoch.
        samples_per_step: Needed by durations in samples.
        tokens_per_step: Needed by durations in tokens.
        seconds_per_step: Needed by durations in time.
        resume: A checkpoint or saved state to continue from. It supplies any rate or length not given.

    Raises:
        ValueError: The rate or the length is missing, or the run exceeds a preview's limits.
    """
    settings = RunSettings(
        callbacks=normalize_callbacks(callbacks),
        lr=cast(Any, lr),
        epochs=epochs,
        steps_per_epoch=steps_per_epoch,
        steps=steps,
        length=length,
        metrics=cast(Any, metrics),
        validate_every=validate_every,
        samples_per_step=samples_per_step,
        tokens_per_step=tokens_per_step,
        seconds_per_step=seconds_per_step,
    )
    copies = copy_callbacks(settings.callbacks)
    history = Preview(left_out=[each.state_key for each in settings.callbacks if each.acts_outside])
    excluded_keys = {each.state_key for each in settings.callbacks} - {each.state_key for each in copies}
    saved = _read_saved_state(resume, excluded_keys)
    declared = _get_length(settings, saved)
    host = HostInfo(
        declared,
        has_epochs=bool(declared.steps_per_epoch or declared.sizes),
        validates=True,
        metric_names=frozenset(settings.metrics) if settings.metrics else None,
        replays_validation=False,
    )
    runner = Runner(SimulatedSession(_get_rates(settings, saved)), [*copies, history], host)
    if saved is not None:
        runner.load_state_dict(saved, optimizer_loaded=True)
    SimulatedLoop(runner, settings, history).run()
    if not settings.metrics and (keys := [each.state_key for each in copies if each.monitor]):
        message = "The preview was given no metrics, so it shows no cut or stop by %s."
        logger.warning(message, escape_text(", ".join(keys)))
    return history


def _read_saved_state(resume: Any, excluded_keys: set[str]) -> dict[str, Any] | None:
    """Return the state to continue from. Callbacks that only the preview excludes are no change of plan."""
    if resume is None:
        return None
    if isinstance(resume, str | os.PathLike):
        from ..checkpointing.state_reader import read_states

        resume = next(iter(read_states(resume).values()))
    schema.check(resume, "resume=")
    return {**resume, "settings": [entry for entry in resume["settings"] if entry[0] not in excluded_keys]}


def _get_length(settings: RunSettings, saved: Mapping[str, Any] | None) -> DeclaredLength:
    epochs = settings.epochs
    steps = settings.steps
    length = settings.length
    sizes: tuple[tuple[int, int], ...] = ()
    if saved is not None:
        plan = saved["plan"]
        if (epochs, steps, length) == (None, None, None):
            epochs = plan["epochs"]
            steps = plan["steps"] if settings.steps_per_epoch is None or epochs is None else None
            length = plan.get("duration")
        # Where the host could not declare its epochs' sizes, the run may have measured them.
        sizes = tuple((row[0], row[-1]) for row in plan["sizes"] or plan["stretches"])
    if (epochs, steps, length, settings.get_time_budget()) == (None, None, None, None):
        raise ValueError("A preview needs the run's length. Give epochs and steps_per_epoch, or steps.")
    declared = DeclaredLength(
        epochs, steps, steps_per_epoch=settings.steps_per_epoch, sizes=sizes
    ).with_length(length)
    if declared.epochs is not None and not (settings.steps_per_epoch or sizes):
        raise ValueError("A preview needs steps_per_epoch (updates in an epoch) beside epochs.")
    return declared


def _get_rates(settings: RunSettings, saved: Mapping[str, Any] | None) -> list[float] | dict[str, float]:
    """Return the rate that the optimizer is given for each group."""
    if isinstance(settings.lr, dict | list):
        return settings.lr
    rates: list[float] = saved["rates"]["declared"] if saved else [1.0]
    if settings.lr is not None:
        return scale_rates(rates, settings.lr)
    schedules = [
        each.schedule for each in settings.callbacks if isinstance(each, LRScheduler) and each.schedule
    ]
    if saved is None and all(schedule.rate is None for schedule in schedules):
        raise ValueError("A preview needs lr, the learning rate that the optimizer is given.")
    return rates
