"""Counts the calls that reach torch.distributed, and the reads of a loss, in 100 steps on two ranks."""

import time
from collections import Counter

import pytest
from hosts import run
from small_net import adamw, network
from torch.utils._python_dispatch import TorchDispatchMode

from epochend import callbacks as built_in
from epochend.core import DONT_UPDATE, schedules


class CallCounter(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.counts = Counter()

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        if function.namespace == "c10d":
            self.counts[function.__name__.partition(".")[0]] += 1
        return function(*args, **(kwargs or {}))


class UnreadableLoss:
    def __getattribute__(self, name):
        raise AssertionError(f"The loss was asked for {name}.")


def create_schedulers():
    return [
        built_in.LRScheduler(schedules.cosine(warmup="10%")),
        built_in.LRScheduler(schedules.step("1 epoch", 0.5)),
        built_in.ParamScheduler("weight_decay", schedules.ramp(0, 0.1, "50 steps")),
    ]


def test_schedules_make_no_call_in_a_step_and_read_no_loss():
    hook = built_in.LoopHook(adamw(network()), create_schedulers(), epochs=4, steps_per_epoch=25)
    for _ in hook.epochs():
        batches = hook.batches(range(25))
        next(batches)  # the ranks compare their batch counts
        with CallCounter() as calls:
            hook.step_end(UnreadableLoss(), tokens=5)
            for _ in batches:
                hook.step_end(UnreadableLoss(), tokens=5)
            hook.eval_end({"val_loss": 1.0})
        assert calls.counts == {}
    assert hook.step == 100


def test_calls_of_a_fit_with_schedules_do_not_grow_with_its_steps(host):
    def count_calls(batch_count):
        with CallCounter() as calls:
            run(host, create_schedulers(), epochs=2, batches=batch_count, val=lambda done: 1.0)
        return calls.counts["send"], calls.counts["recv_"]

    assert count_calls(4) == count_calls(8)


def test_validation_with_a_plateau_is_one_exchange():
    with built_in.LoopHook(adamw(network()), [built_in.ReduceOnPlateau("val_loss")], steps=2) as hook:
        hook.step_end()
        with CallCounter() as calls:
            hook.eval_end({"val_loss": 1.0, "val_accuracy": 0.5})
    assert calls.counts == {"send": 1, "recv_": 1}


EXCHANGE_COUNTS = [
    (0, lambda: built_in.History()),
    (0, lambda: built_in.LossMonitor()),
    (0, lambda: built_in.ReduceOnPlateau("val_loss")),
    (0, lambda: built_in.EarlyStopping("val_loss")),
    (0, lambda: built_in.Checkpoint("saved", "1000 steps")),
    (10, lambda: built_in.Checkpoint("saved", "1 h")),
    (100, lambda: built_in.LRScheduler(schedules.ramp(1, 0, "1M tokens"))),
    (100, lambda: built_in.LRScheduler(schedules.ramp(1, 0, "1 h"))),
    (4, lambda: built_in.LRScheduler(lambda lr, step: DONT_UPDATE, "25 steps")),
    (100, lambda: built_in.LambdaCallback(step_end=lambda ctx: None)),
    (2, lambda: built_in.StopOnNaN()),
    (10, lambda: built_in.TimeBudget("1 h")),
    (10, lambda: built_in.Steering("steer")),
    (10, lambda: [built_in.Preemption(), built_in.Checkpoint("saved", "1000 steps")]),
    (pytest.approx(35, abs=5), lambda: built_in.Rollback("100 steps")),
]


@pytest.mark.parametrize(
    ("exchange_count", "create_callbacks"), EXCHANGE_COUNTS, ids=map(str, range(len(EXCHANGE_COUNTS)))
)
def test_exchange_count_in_100_steps(exchange_count, create_callbacks, monkeypatch):
    """On two ranks an exchange is one message each way. Polling intervals settle in the first 100 steps."""
    hook = built_in.LoopHook(adamw(network()), create_callbacks(), steps=300)
    monkeypatch.setattr(time, "monotonic", lambda: hook.step / 1000)
    with hook:
        for _ in range(100):
            hook.step_end(1.0, tokens=1)
        with CallCounter() as calls:
            for _ in range(100):
                hook.step_end(1.0, tokens=1)
    assert calls.counts.keys() <= {"send", "recv_"}
    assert calls.counts["send"] == calls.counts["recv_"] == exchange_count
