"""Rollback and LRFinder copy the initial state once, and see weights that are loaded after construction."""

import math

import pytest
from one_weight import Weight

from epochend.callbacks import GradientGuard, LoopHook, LRFinder, Rollback
from epochend.core.session import Session

each_callback = pytest.mark.parametrize("callback_class", [Rollback, LRFinder])
each_loop_style = pytest.mark.parametrize("calls_begin", [True, False])


@each_callback
@each_loop_style
def test_one_snapshot_is_taken(callback_class, calls_begin, monkeypatch):
    calls = []
    snapshot = Session.snapshot
    monkeypatch.setattr(
        Session, "snapshot", lambda *args, **options: calls.append(1) or snapshot(*args, **options)
    )
    weight = Weight()
    hook = LoopHook(weight.optimizer, [callback_class()], steps=100)
    if calls_begin:
        hook.begin()
    weight.train(hook, 3, loss=1.0)
    assert len(calls) == 1


@each_callback
@each_loop_style
@pytest.mark.parametrize("others", [[], [GradientGuard]], ids=["alone", "guard"])
def test_weights_loaded_after_construction_are_restored(callback_class, calls_begin, others):
    weight = Weight()
    hook = LoopHook(weight.optimizer, [callback_class(), *(each() for each in others)], steps=100)
    weight.weights[0].data.fill_(7)
    if calls_begin:
        hook.begin()
    weight.train(hook, 3, loss=1.0)
    weight.train(hook, 1, loss=math.nan)
    hook.close()
    assert weight.weights[0].item() == 7
