"""Runs one job in each real host, and measures how far the weight moves at every update.

The model is one float64 weight whose gradient is 1 at every update, so under SGD it moves by the rate.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from importlib import import_module

import pytest

from epochend.core import Callback
from epochend.core.callback import EVENTS

HOSTS = ["lightning", "torch", "paddle", "hapi", "numpy", "transformers"]
every_host = pytest.mark.parametrize("host", HOSTS)
_HOST_MODULES = {
    "transformers": "host_transformers",
    "lightning": "host_lightning",
    "hapi": "host_paddle",
    "paddle": "host_paddle",
}


class Killed(BaseException):
    """Simulates a kill of the process."""


@dataclass
class Job:
    """A run's settings and results. `val` and `loss` take the number of updates made, over all resumes."""

    lr: float = 0.1
    epochs: int | None = 4
    batches: int = 4
    accumulate: int = 1
    steps: int | None = None
    val: Callable | None = None
    loss: Callable = lambda update_count, batch_index: 1.0
    tokens: Callable | None = None
    """Returns a batch's token count from its index."""
    resume: object = None
    kill_at: int | None = None
    """The index of the update at which `Killed` is raised."""
    adapter: dict = field(default_factory=dict)
    """Further arguments of the adapter."""
    moves: list = field(default_factory=list)
    weight: float = 0.0

    @property
    def steps_per_epoch(self):
        return math.ceil(self.batches / self.accumulate)

    def update(self, update_count, get_weight, step):
        """Call `step`, which makes an update, and record the weight's change in `moves`."""
        if update_count == self.kill_at:
            raise Killed
        before = get_weight()
        result = step()
        self.moves.append(before - get_weight())
        return result


def run(host, callbacks, **settings):
    """Train, and return the `Job` with its `moves` and final `weight`. `Killed` is caught."""
    job = Job(**settings)
    try:
        getattr(import_module(_HOST_MODULES.get(host, "host_loops")), f"run_{host}")(job, callbacks)
    except Killed:
        assert job.kill_at is not None
    return job


def by_epoch(values, steps_per_epoch=4):
    """Return a `val` function that gives one value for each epoch, and then repeats the last."""
    return lambda update_count: values[min(math.ceil(update_count / steps_per_epoch), len(values)) - 1]


def rates(expected):
    """Return an approximate value to compare with `Job.moves`."""
    return pytest.approx(list(expected), rel=1e-9, abs=1e-13)


def cosine(step, total, warmup=0):
    """Return the factor of a cosine with warm-up, computed without the package."""
    if step < warmup:
        return (step + 1) / warmup
    return (1 + math.cos(math.pi * min(1, (step - warmup) / (total - warmup)))) / 2


class Recorder(Callback):
    """Records (event, step, epoch) and each event's values. `answers` maps (event, step) to a signal."""

    def __init__(self, answers=None):
        self.events = []
        self.seen = []
        self.closed = 0
        self._signals = answers or {}

    def names(self):
        return [event for event, _, _ in self.events]

    def of(self, event, key):
        return [
            values[key] for (name, _, _), values in zip(self.events, self.seen, strict=True) if name == event
        ]

    def close(self):
        self.closed += 1


def _create_hook(event):
    def hook(self, ctx):
        self.events.append((event, ctx.step, ctx.epoch))
        self.seen.append({"lr": ctx.lr, "loss": ctx.loss, "metrics": dict(ctx.metrics)})
        return self._signals.get((event, ctx.step))

    return hook


for _event in EVENTS:
    setattr(Recorder, _event, _create_hook(_event))
