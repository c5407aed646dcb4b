"""How a hand-written loop ends: after its last step, after a stop, and at a length in any unit."""

import itertools
import math
import time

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
    ReduceOnPlateau,
    StopOnNaN,
)
from epochend.core import STOP_TRAINING, Callback, LambdaCallback, schedules


def zip_steps(hook):
    for _ in zip(range(6), hook.steps(), strict=False):
        hook.step_end()


def break_steps(hook):
    for _ in hook.steps():
        hook.step_end()
        if hook.step == 6:
            break


def zip_epochs(hook):
    for _ in zip(range(2), hook.epochs(), strict=False):
        for _ in hook.batches(range(3)):
            hook.step_end()


def zip_batches(hook):
    for _ in range(2):
        for _ in zip(range(3), hook.batches(range(3)), strict=False):
            hook.step_end()
        hook.epoch_end() if hook.step < 6 else None


def call_step_end_only(hook):
    for _ in range(6):
        hook.step_end()


def call_events_without_end(hook):
    hook.begin()
    for _ in range(6):
        hook.step_begin()
        hook.step_end()


@pytest.mark.parametrize(
    "loop", [zip_steps, break_steps, zip_epochs, zip_batches, call_step_end_only, call_events_without_end]
)
def test_run_that_made_all_its_steps_is_saved(loop):
    loop(LoopHook(Weight().optimizer, [Checkpoint("run", "100 steps")], epochs=2, steps_per_epoch=3))
    assert Checkpoint.latest("run").name.startswith("step-00000006")


@pytest.mark.parametrize("uses_batches", [True, False])
def test_run_of_unknown_epoch_size_is_saved_without_end(uses_batches):
    hook = LoopHook(Weight().optimizer, [Checkpoint("run", "100 steps")], epochs=2)
    for _ in range(2):
        for _ in hook.batches(range(3)) if uses_batches else range(3):
            hook.step_end()
        if not uses_batches:
            hook.epoch_end()
    assert Checkpoint.latest("run").name.startswith("step-00000006")


def test_error_in_the_last_validation_leaves_it_for_the_resume():
    def train(is_failing):
        recorder = Recorder()
        callbacks = [recorder, Checkpoint("run")]
        hook = LoopHook(
            Weight().optimizer, callbacks, epochs=2, steps_per_epoch=2, resume=Checkpoint.latest("run")
        )
        for epoch in hook.epochs():
            for _ in hook.batches(range(2)):
                hook.step_end()
            hook.eval_end({"val_loss": 1 / (not (is_failing and epoch))})
        return recorder.names()

    with pytest.raises(ZeroDivisionError):
        train(is_failing=True)
    assert train(is_failing=False) == ["begin", "eval_end", "epoch_end", "end"]


def test_with_block_reports_the_error_that_left_a_generator():
    errors = []
    hook = LoopHook(
        Weight().optimizer, [LambdaCallback(close=lambda: errors.append(hook.ctx.error))], steps=3
    )
    with pytest.raises(ZeroDivisionError) as caught, hook:
        for step in hook.steps():
            hook.step_end(1 / step)
    assert errors == [caught.value]


@pytest.mark.parametrize("event", ["step_end", "eval_end", "step_begin"])
def test_loop_that_ignores_a_stop_gets_an_error(event):
    stopper = LambdaCallback(name="stopper", **{event: lambda ctx: STOP_TRAINING if ctx.step == 2 else None})
    hook = LoopHook(Weight().optimizer, [stopper], steps=9)
    with pytest.raises(RuntimeError, match=r"name=stopper\) stopped the run .* hook.should_stop"):
        for _ in range(5):
            hook.step_end()
            hook.eval_end({"val_loss": 1.0})


def test_stopped_while_loop_is_saved_and_resumes_with_no_update():
    def train():
        weight = Weight()
        callbacks = [EarlyStopping("val_loss", 1), Checkpoint("run", "100 steps")]
        hook = LoopHook(weight.optimizer, callbacks, steps=9, resume=Checkpoint.latest("run"))
        while not hook.should_stop:
            weight.train(hook, 1)
            hook.eval_end({"val_loss": 1.0})
        return len(weight.moves), hook.step

    assert [train(), train()] == [(2, 2), (0, 2)]


@pytest.mark.parametrize("length", ["10 steps", "1000 tokens", "40 samples"])
def test_unbounded_run_ends_when_its_schedule_reaches_zero(length):
    history = History()
    hook = LoopHook(Weight().optimizer, [LRScheduler(schedules.linear(length=length)), history])
    for _ in itertools.islice(hook.steps(), 1000):
        hook.step_end(samples=4, tokens=100)
    assert (hook.step, history.stop.step) == (10, 10)


def test_unbounded_run_passes_through_a_rate_of_zero():
    schedule = schedules.sequence(schedules.linear(length="3 steps"), schedules.ramp(0, 1, "3 steps"))
    hook = LoopHook(Weight().optimizer, [LRScheduler(schedule)])
    for _ in itertools.islice(hook.steps(), 20):
        hook.step_end()
    assert hook.step == 20


@pytest.mark.parametrize("length", ["8 steps", "2 epochs", "800 tokens", "32 samples", "16 s"])
@pytest.mark.parametrize("resume_step", [None, 3])
def test_length_ends_the_run_and_its_curve(length, resume_step, monkeypatch):
    moves = []
    monkeypatch.setattr(time, "monotonic", lambda: 2.0 * len(moves))

    def train(last_step):
        weight = Weight()
        callbacks = [LRScheduler(schedules.linear()), Checkpoint("run", "12.5%")]
        hook = LoopHook(
            weight.optimizer, callbacks, length=length, steps_per_epoch=4, resume=Checkpoint.latest("run")
        )
        for _ in hook.epochs():
            for _ in hook.batches(range(4)):
                if hook.step == last_step:
                    return
                weight.update()
                moves.append(weight.moves[-1])
                hook.step_end(samples=4, tokens=100)

    for last_step in (resume_step, None, None):
        train(last_step)
    assert moves == rates(0.1 * (1 - step / 8) for step in range(8))


def test_validation_after_the_last_epoch_end_opens_no_epoch():
    recorder = Recorder()
    with LoopHook(Weight().optimizer, [recorder], epochs=1, steps_per_epoch=1) as hook:
        hook.step_end()
        hook.epoch_end()
        hook.eval_end({"val_loss": 1})
    assert recorder.names() == [
        "begin",
        "epoch_begin",
        "step_begin",
        "step_end",
        "epoch_end",
        "eval_end",
        "end",
    ]


@pytest.mark.parametrize("is_diverged", [False, True])
def test_nan_loss_spoils_the_epoch_mean_only_if_the_weights_diverged(is_diverged):
    weight = Weight()
    history = History()
    hook = LoopHook(weight.optimizer, [ReduceOnPlateau("loss", 0.5, 1), history], epochs=2, steps_per_epoch=3)
    for step in hook.steps():
        if step == 4 and is_diverged:
            weight.weights[0].data.fill_(math.nan)
        hook.step_end(torch.tensor(math.nan if step == 4 else 6.0 - step))
    assert history.metrics["loss"] == pytest.approx([5, math.nan if is_diverged else 2], nan_ok=True)
    assert len(history.changes) == is_diverged


def test_users_write_is_not_attributed_to_a_callback():
    history = History()
    hook = LoopHook(Weight().optimizer, [history, StopOnNaN()], steps=4)
    for step in hook.steps():
        hook.step_end(1.0)
        if step == 1:
            hook.ctx.session.set_learning_rate(0.05)
    assert [change.cause for change in history.changes] == ["the user's code"]


def test_deferred_action_is_attributed_to_its_callback():
    def defer_cut(ctx):
        ctx.defer(lambda: ctx.session.set_learning_rate(0.05))

    history = History()
    hook = LoopHook(Weight().optimizer, [LambdaCallback(name="cut", step_end=defer_cut), history], steps=1)
    break_steps(hook)
    assert [change.cause for change in history.changes] == ["LambdaCallback(name=cut)"]


@pytest.mark.parametrize("schedule", [schedules.cosine(warmup="1 epoch"), schedules.step("1 epoch", 0.5)])
def test_rejected_hook_leaves_the_running_hook_intact(schedule):
    weight = Weight()
    hook = LoopHook(weight.optimizer, [LRScheduler(schedules.linear())], steps=10)
    for step in hook.steps():
        if step == 2:
            with pytest.raises(ValueError, match="epoch"):
                next(LoopHook(weight.optimizer, [LRScheduler(schedule)], steps=10).steps())
        if step == 5:
            weight.optimizer.param_groups[0]["lr"] /= 2
        weight.train(hook, 1)
    assert weight.moves == rates(0.1 * (1 - step / 10) * 0.5 ** (step >= 5) for step in range(10))


class MisnamedHook(Callback):
    def step_end(self, ctx):
        self.on_improvement()

    def on_improvement(self):
        pass

    def on_train_epoch_start(self, ctx):
        pass


def test_misnamed_hook_beside_a_valid_one_is_rejected():
    with pytest.raises(
        TypeError, match=r"on_train_epoch_start would never be called.*epoch_begin\(self, ctx\)"
    ):
        LoopHook(Weight().optimizer, [MisnamedHook()])


def test_calling_step_names_step_end():
    hook = LoopHook(Weight().optimizer, steps=2)
    assert hook.step.bit_length() == 0
    with pytest.raises(TypeError, match=r"call hook\.step_end\(\)"):
        hook.step()


def test_bare_callback_under_lightning_names_the_adapter():
    from host_lightning import lightning_fit
    from hosts import Job

    with pytest.raises(TypeError, match=r"History is an epochend callback.*LightningCallback"):
        lightning_fit(Job(), [History()])


@pytest.mark.parametrize("framework", ["torch", "paddle"])
def test_accumulation_across_an_epoch_boundary_resumes_exactly(framework):
    def create_weight_and_optimizer():
        if framework == "torch":
            weight = torch.nn.Parameter(torch.zeros(1))
            return weight, torch.optim.SGD([weight], 1.0)
        library = pytest.importorskip("paddle")
        weight = library.create_parameter(
            [1], "float32", default_initializer=library.nn.initializer.Constant(0)
        )
        return weight, library.optimizer.SGD(1.0, [weight])

    def train(last_epoch):
        weight, optimizer = create_weight_and_optimizer()
        hook = LoopHook(optimizer, [Checkpoint("run")], epochs=2, resume=Checkpoint.latest("run"))
        for epoch in hook.epochs():
            if epoch == last_epoch:
                break
            for value in hook.batches([1.0, 2.0, 4.0]):
                (weight * value).sum().backward()
                if (3 * epoch + hook.batch) % 2:
                    optimizer.step()
                    optimizer.zero_grad() if framework == "torch" else optimizer.clear_grad()
                    hook.step_end()
        return weight.item()

    assert [train(last_epoch=1), train(last_epoch=None)] == [-3, -14]
