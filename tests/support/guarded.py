"""Runs the one-weight job with a scripted loss, gradient or loss landscape, which no restore rewinds."""

import math

from hosts import Killed, run

from epochend.callbacks import History, LRFinder
from epochend.core import Callback

VALLEY_UPPER_EDGE = 0.01 * 10 ** math.sqrt(0.5 * math.log(2))
"""The higher rate at which `compute_valley_loss` is at half its depth."""


class ScriptedLoss(Callback):
    """The loss is `losses[step]`, by default 1, or `losses(step)`. The run is killed at `kill_step`."""

    def __init__(self, losses, kill_step=None):
        self.get_loss = losses if callable(losses) else lambda step: losses.get(step, 1.0)
        self.kill_step = kill_step

    def prepare(self, ctx):
        self.ctx = ctx

    def __call__(self, done, batch):
        if self.ctx.progress.steps == self.kill_step:
            raise Killed
        return self.get_loss(self.ctx.progress.steps)


class ScriptedGradient(Callback):
    """Multiplies the gradient by `factors[step]`."""

    def __init__(self, factors):
        self.factors = factors

    def before_update(self, ctx):
        factor = float(self.factors.get(ctx.step, 1))
        # `scale_gradients` rejects a non-finite factor, so infinity is an overflow and NaN is that times 0.
        overflow = [1e30] * 12
        for each in [factor] if math.isfinite(factor) else [*overflow, 0.0 if math.isnan(factor) else 1.0]:
            ctx.session.scale_gradients(each)


class LossLandscape(ScriptedLoss):
    """The loss is `get_loss(rate)`."""

    def __init__(self, get_loss, kill_step=None):
        super().__init__(lambda step: get_loss(self.ctx.lr), kill_step)


def run_scripted(host, callbacks, losses, kill_step=None, **settings):
    """Returns the job, by default of 100 steps at a rate of 1, and `History.changes`."""
    script = ScriptedLoss(losses, kill_step)
    history = History()
    settings = {"lr": 1.0, "epochs": 2, "batches": 50, "kill_at": -1, "loss": script, **settings}
    return run(host, [script, *callbacks, history], **settings), history.changes


def compute_valley_loss(rate):
    """Constant, except for a valley around 0.01 and divergence from 0.5."""
    return 2 - math.exp(-(math.log10(rate / 0.01) ** 2) / 0.5) + 100 * max(0, rate - 0.5)


def run_sweep(get_loss, host="numpy", finder=None, others=(), kill_step=None, **settings):
    """Returns the finder and the job, by default of 200 steps."""
    finder = finder or LRFinder()
    landscape = LossLandscape(get_loss, kill_step)
    settings = {"loss": landscape, "epochs": 5, "batches": 40, "kill_at": -1, **settings}
    return finder, run(host, [landscape, finder, *others], **settings)
