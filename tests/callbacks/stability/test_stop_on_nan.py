"""`StopOnNaN` in each host, and beside `Checkpoint`."""

import math

import pytest
from hosts import every_host, run
from one_weight import Weight

from epochend.callbacks import Checkpoint, LoopHook, StopOnNaN
from epochend.core import TrainingAborted


@every_host
@pytest.mark.parametrize("bad", [math.nan, -math.inf])
def test_nonfinite_loss_aborts_at_its_step(host, bad):
    with pytest.raises(TrainingAborted, match=f"the loss was {bad} at step 2"):
        run(host, [StopOnNaN()], loss=lambda done, batch: bad if done == 2 else 1.0)


def test_nonfinite_weights_are_not_saved():
    weight = Weight()
    hook = LoopHook(weight.optimizer, [Checkpoint("run", "1 step"), StopOnNaN()], steps=3)
    with pytest.raises(TrainingAborted, match="weights are not finite after 2 steps"):
        for step in hook.steps():
            weight.weights[0].data.fill_(math.nan if step else 1)
            hook.step_end(1.0)
    assert Checkpoint.latest("run").name.startswith("step-00000001")


def test_state_is_checked_if_loop_reports_no_loss():
    weight = Weight()
    hook = LoopHook(weight.optimizer, [StopOnNaN()], steps=200)
    with pytest.raises(TrainingAborted, match="weights are not finite after 100 steps"):
        for step in hook.steps():
            weight.weights[0].data.fill_(math.nan if step >= 60 else 1)
            hook.step_end()


def test_empty_parameter_groups_are_saved():
    weight = Weight()
    weight.optimizer.param_groups[0]["params"] = []  # as ZeRO-3 leaves them
    hook = LoopHook(weight.optimizer, [Checkpoint("run", "1 step"), StopOnNaN()], steps=2)
    for _ in hook.steps():
        hook.step_end(1.0)
    assert Checkpoint.latest("run").name.startswith("step-00000002")
