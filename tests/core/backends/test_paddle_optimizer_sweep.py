"""Every optimizer of paddle, alone and in a list: a curve, a resume, the finder and a rollback."""

import math
import shutil

import numpy as np
import paddle
import pytest
from hosts import cosine

from epochend.callbacks import Checkpoint, LoopHook, LRFinder, LRScheduler, Rollback
from epochend.core import schedules

RATE = 0.01
STEP_COUNT = 8
NAMES = sorted(set(paddle.optimizer.__all__) - {"Optimizer", "Rprop"})
every_optimizer = pytest.mark.parametrize("name", [*NAMES, "LookAhead", "list"])


class Job:
    """A linear regression whose data depend only on the step."""

    def __init__(self, name):
        self.model = paddle.nn.Linear(3, 2, paddle.nn.initializer.Constant(0.5))
        parameters = self.model.parameters()
        if name == "list":
            self.members = [
                paddle.optimizer.Momentum(RATE, parameters=parameters[:1]),
                paddle.optimizer.Adam(RATE / 2, parameters=parameters[1:]),
            ]
        elif name == "LookAhead":
            self.members = [
                paddle.incubate.LookAhead(paddle.optimizer.Adam(RATE, parameters=parameters), k=3)
            ]
        else:
            options = {"max_iter": 2} if name == "LBFGS" else {}
            self.members = [getattr(paddle.optimizer, name)(RATE, parameters=parameters, **options)]

    def update(self, step, scale=1.0):
        inputs = paddle.to_tensor(np.sin(np.arange(12, dtype="float32") * (step + 1)).reshape(4, 3))

        def closure():
            self.model.clear_gradients()
            loss = scale * (self.model(inputs) - inputs[:, :2]).square().mean()
            loss.backward()
            return loss

        loss = closure()
        for optimizer in self.members:
            optimizer.step(closure) if isinstance(optimizer, paddle.optimizer.LBFGS) else optimizer.step()
        return loss

    def get_weights(self):
        return [value for parameter in self.model.parameters() for value in parameter.numpy().ravel()]

    def train(self, callbacks, steps=STEP_COUNT, nan_step=None, **options):
        hook = LoopHook(self.members, callbacks, steps=steps, model=self.model, **options)
        for step in hook.steps():
            hook.step_end(self.update(step, math.nan if step == nan_step else 1.0))
        return self.get_weights()


@every_optimizer
def test_paddle_curve_and_resume_equal_rates_written_by_hand(name):
    job = Job(name)
    for step in range(STEP_COUNT):
        for optimizer, peak in zip(job.members, (RATE, RATE / 2), strict=False):
            inner = getattr(optimizer, "inner_optimizer", optimizer)
            inner.learning_rate = peak * cosine(step, STEP_COUNT)  # L-BFGS reads only this
            inner.set_lr(inner.learning_rate)
        job.update(step)
    whole = Job(name).train([LRScheduler(schedules.cosine()), Checkpoint("run", "5 steps")])
    assert whole == pytest.approx(job.get_weights(), rel=1e-6)
    shutil.rmtree(Checkpoint.latest("run"))
    assert Job(name).train([LRScheduler(schedules.cosine())], resume=Checkpoint.latest("run")) == whole


@every_optimizer
def test_paddle_finder_leaves_no_trace(name):
    job = Job(name)
    job.train([LRFinder(20, min_lr=1e-4, max_lr=1)], 20)
    assert job.train([]) == Job(name).train([])


@every_optimizer
def test_paddle_rollback_recovers_from_a_nan_batch(name):
    job = Job(name)
    weights = job.train([Rollback()], 12, nan_step=6)
    later_weights = job.train([], 4)
    assert np.isfinite(later_weights).all() and later_weights != weights
