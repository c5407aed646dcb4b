"""The ways to write a loop around `LoopHook`, and `fit`."""

import gc
import itertools
import tracemalloc

import pytest
import torch
from hosts import Recorder, rates
from one_weight import Weight

from epochend.callbacks import (
    Checkpoint,
    EarlyStopping,
    History,
    LoopHook,
    LRScheduler,
    MultiplicativeLRLambda,
    ReduceOnPlateau,
    StopOnNaN,
    fit,
)
from epochend.core import STOP_TRAINING, LambdaCallback, schedules


def create_callbacks():
    return [LRScheduler(schedules.linear()), LRScheduler(MultiplicativeLRLambda(0.5))]


EXPECTED = [0.1 * (1 - step / 6) * 0.5 ** (step // 2) for step in range(6)]


def loop_with_generators(hook, update):
    for _ in hook.epochs():
        for _ in hook.batches("ab"):
            update()


def loop_with_own_batches(hook, update):
    for _ in hook.epochs():
        for _ in "ab":
            update()


def loop_with_own_epochs(hook, update):
    for _ in range(3):
        for _ in hook.batches("ab"):
            update()
    hook.end()


def steps(hook, update):
    for _ in hook.steps():
        update()


def loop_with_end_events(hook, update):
    with hook:
        for _ in range(3):
            update()
            update()
            hook.epoch_end()


def loop_with_reentry(hook, update):
    for _ in range(2):
        for step in hook.steps():
            update()
            if step == 2:
                break


@pytest.mark.parametrize(
    "loop",
    [
        loop_with_generators,
        loop_with_own_batches,
        loop_with_own_epochs,
        steps,
        loop_with_end_events,
        loop_with_reentry,
    ],
)
def test_each_style_gives_the_same_rates_and_events(loop):
    weight, recorder = Weight(), Recorder()
    hook = LoopHook(weight.optimizer, [*create_callbacks(), recorder], epochs=3, steps_per_epoch=2)
    loop(hook, lambda: weight.train(hook, 1))
    assert weight.moves == rates(EXPECTED)
    epoch = ["epoch_begin", *["step_begin", "step_end"] * 2, "epoch_end"]
    assert [name for name in recorder.names() if name != "begin"] == [*epoch * 3, "end"]
    assert hook.should_stop


def test_fit():
    weight, values = Weight(), iter([1.0, 1.0, 1.0])
    callbacks = [*create_callbacks(), EarlyStopping("val_loss", 1)]
    hook = fit(
        lambda batch: weight.update(),
        "ab",
        weight.optimizer,
        callbacks,
        epochs=3,
        validate=lambda: {"val_loss": next(values)},
    )
    assert (weight.moves, hook.step) == (rates(EXPECTED[:4]), 4)
    with pytest.raises(ValueError, match="epochs= or steps="):
        fit(print, "ab", weight.optimizer)


def test_step_only_run_follows_its_validations():
    weight = Weight()
    hook = LoopHook(weight.optimizer, [ReduceOnPlateau("val_loss", 0.5, 1), EarlyStopping("val_loss", 3)])
    for step in itertools.islice(hook.steps(), 50):
        weight.train(hook, 1)
        if step % 2:
            hook.eval_end({"val_loss": torch.tensor(1.0)})
    assert weight.moves == rates([0.1] * 4 + [0.05] * 2 + [0.025] * 2)


def test_error_closes_the_callbacks_and_fires_nothing():
    recorder = Recorder()
    hook = LoopHook(Weight().optimizer, [recorder], epochs=2)
    with pytest.raises(ZeroDivisionError):
        loop_with_generators(hook, lambda: 1 / 0)
    gc.collect()
    assert (recorder.names()[-1], recorder.closed) == ("step_begin", 1)


def test_after_a_break_end_still_saves():
    weight = Weight()
    hook = LoopHook(weight.optimizer, [Checkpoint("run", "100 steps")], steps=9)
    for _ in hook.steps():
        weight.train(hook, 1)
        break
    hook.end()
    assert Checkpoint.latest("run").name.startswith("step-00000001")


def test_stop_is_seen_by_a_loop_with_no_generators():
    weight = Weight()
    hook = LoopHook(
        weight.optimizer, [LambdaCallback(step_end=lambda ctx: STOP_TRAINING if ctx.step == 2 else None)]
    )
    while not hook.should_stop and len(weight.moves) < 9:
        weight.train(hook, 1)
    assert len(weight.moves) == 3


def test_loops_that_would_never_end_are_rejected():
    hook = LoopHook(Weight().optimizer, steps=5)
    with pytest.raises(RuntimeError, match="Call step_end after each update"):
        list(hook.steps())
    hook, once = LoopHook(Weight().optimizer, steps=5), iter("ab")
    with pytest.raises(RuntimeError, match="data that can be read again"):
        for _ in itertools.islice(hook.epochs(), 9):
            for _ in hook.batches(once):
                hook.step_end()


def test_step_after_the_end_is_an_error():
    weight = Weight()
    hook = LoopHook(weight.optimizer, steps=1)
    steps(hook, hook.step_end)
    with pytest.raises(RuntimeError, match="This run has ended"):
        hook.step_end()


def test_epoch_rule_in_a_run_with_no_epochs_is_rejected():
    hook = LoopHook(Weight().optimizer, create_callbacks(), steps=5)
    with pytest.raises(ValueError, match=r"counts epochs, but this run has none.*steps_per_epoch="):
        next(hook.steps())


def test_sample_counts_may_be_tensors_and_must_be_given():
    weight = Weight()
    hook = LoopHook(weight.optimizer, [LRScheduler(schedules.linear(length="1K samples"))])
    assert weight.train(hook, 3, samples=torch.tensor(250)) == rates([0.1, 0.075, 0.05])
    with pytest.raises(ValueError, match=r"step_end\(samples=n\)"):
        hook.step_end()


def test_logged_values_reach_the_loops_function():
    weight, logged = Weight(), []
    hook = LoopHook(
        weight.optimizer,
        [LRScheduler(schedules.linear()), History()],
        steps=2,
        log=lambda *pair: logged.append(pair),
    )
    weight.train(hook, 2)
    assert logged == [("lr", 0.1), ("lr", 0.05)]


def test_memory_does_not_grow_with_steps():
    callbacks = [LRScheduler(schedules.cosine(warmup="5%")), ReduceOnPlateau("loss"), StopOnNaN()]
    hook, loss, memory_sizes = (
        LoopHook(Weight().optimizer, callbacks, epochs=3, steps_per_epoch=10_000),
        torch.ones(()),
        [],
    )
    tracemalloc.start()
    for _ in hook.epochs():
        for _ in hook.batches(range(10_000)):
            hook.step_end(loss)
        memory_sizes.append(tracemalloc.get_traced_memory()[0])
    tracemalloc.stop()
    assert memory_sizes[2] - memory_sizes[1] < 5000
