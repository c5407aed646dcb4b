"""Edge cases of hand-written loops: shared callbacks, unusual stops, branches and usage errors."""

import contextlib
from pathlib import Path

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
    ParamScheduler,
    fit,
)
from epochend.core import Callback, schedules


def create_halving_rule(every=None):
    return LRScheduler(MultiplicativeLRLambda(0.5), every)


def run_fit(weight, callbacks, data="ab", **options):
    fit(lambda batch: weight.update(), data, weight.optimizer, callbacks, **options)
    return weight.moves


def run_steps(weight, callbacks, **options):
    hook = LoopHook(weight.optimizer, callbacks, **options)
    for _ in hook.steps():
        weight.train(hook, 1)
    return weight


def test_each_pass_is_an_epoch_inside_with_and_after_a_resume():
    def script(saved=None):
        weight, recorder, states = Weight(), Recorder(), []
        hook = LoopHook(weight.optimizer, [create_halving_rule(), recorder], epochs=3, steps_per_epoch=2)
        hook.load_state_dict(saved or hook.state_dict())
        with hook:
            for _ in range(hook.epoch, 3):
                for _ in hook.batches("ab"):
                    weight.train(hook, 1)
                states.append(hook.state_dict())
                hook.eval_end({"val_loss": 1.0})
        return weight.moves, recorder.names().count("eval_end"), states

    *whole, states = script()
    assert whole == [rates([0.1, 0.1, 0.05, 0.05, 0.025, 0.025]), 3]
    assert script(states[1])[:2] == (rates([0.025, 0.025]), 2)


def test_loop_that_closes_no_epoch_warns_and_ends(caplog):
    weight = Weight()
    hook = LoopHook(weight.optimizer, [create_halving_rule()], epochs=3, steps_per_epoch=2)
    while not hook.should_stop and hook.step < 20:
        weight.train(hook, 1)
    assert hook.step == 6
    assert ["Call epoch_end()" in message for message in caplog.messages] == [True]


def test_epoch_with_no_update_is_reported_once(caplog):
    assert len(run_fit(Weight(), [], iter("ab"), epochs=4)) == 2
    assert ["Epoch 1 made no update" in message for message in caplog.messages] == [True]


def test_break_after_a_stop_still_ends_the_run():
    weight = Weight()
    callbacks = [EarlyStopping("val_loss", 1, restore_best_weights=True), Checkpoint("run")]
    hook = LoopHook(weight.optimizer, callbacks, epochs=5)
    for _ in hook.epochs():
        weight.train(hook, 2)
        hook.eval_end({"val_loss": 1.0})
        if hook.should_stop:
            break
    assert weight.weights[0].item() == pytest.approx(-0.2)
    assert Checkpoint.latest("run").name.startswith("step-00000004")


def test_stop_between_an_update_and_its_step_end_keeps_the_step():
    weight, history = Weight(), History()
    hook = LoopHook(weight.optimizer, [history], steps=9)
    for step in hook.steps():
        weight.update()
        if step == 2:
            hook.stop()
        hook.step_end()
    assert history.lr == rates(weight.moves)
    assert hook.step == 3


@pytest.mark.parametrize("index", range(4))
def test_interrupt_between_group_writes_is_not_an_outside_write(index, caplog):
    class Interrupting(dict):
        def __setitem__(self, key, value):
            if armed:
                raise armed.pop()
            super().__setitem__(key, value)

    weight, armed = Weight(0.1, 0.1, 0.1, 0.1), []
    weight.optimizer.param_groups[index] = Interrupting(weight.optimizer.param_groups[index])
    hook = LoopHook(weight.optimizer, [LRScheduler(schedules.linear())], steps=10)
    weight.train(hook, 4)
    armed.append(KeyboardInterrupt)
    with contextlib.suppress(KeyboardInterrupt):
        weight.train(hook, 1)
    weight = Weight(0.1, 0.1, 0.1, 0.1)
    again = LoopHook(weight.optimizer, [LRScheduler(schedules.linear())], steps=10)
    again.load_state_dict(hook.state_dict())
    assert weight.train(again, 1) == [rates([0.05] * 4)]
    assert not caplog.messages


def alternate_steps(callbacks, first, second):
    hooks = [LoopHook(weight.optimizer, callbacks, steps=6) for weight in (first, second)]
    for _ in range(6):
        first.train(hooks[0], 1, tokens=1)
        second.train(hooks[1], 1, tokens=1)


def test_two_optimizers_may_share_a_rule():
    first, second = Weight(), Weight()
    alternate_steps([create_halving_rule("2 steps")], first, second)
    assert first.moves == second.moves == rates(0.1 * 0.5 ** (step // 2) for step in range(6))


@pytest.mark.parametrize(
    "create_callback",
    [History, lambda: Checkpoint("run", "2 steps"), lambda: create_halving_rule("2 tokens")],
)
def test_exclusive_callback_in_two_live_runs_is_rejected(create_callback):
    with pytest.raises(RuntimeError, match="callbacks of its own"):
        alternate_steps([create_callback()], Weight(), Weight())


def test_two_live_runs_on_one_optimizer_are_rejected():
    weight = Weight()
    first = LoopHook(weight.optimizer, [LRScheduler(schedules.linear())], steps=10)
    weight.train(first, 5)
    second = LoopHook(weight.optimizer, [LRScheduler(schedules.linear())], steps=10)
    assert first.state_dict()["rates"]["peaks"] == [0.1]
    weight.train(second, 1)
    with pytest.raises(RuntimeError, match="Give all callbacks to one hook"):
        first.step_end()


def test_branch_from_an_older_checkpoint_saves_its_own_end():
    run_steps(Weight(), [Checkpoint("run", "2 steps")], steps=6)
    run_steps(Weight(0.2), [Checkpoint("run", "100 steps")], steps=6, resume=min(Path("run").iterdir()))
    assert torch.load(Checkpoint.latest("run"))["model"][0].item() == pytest.approx(-(2 * 0.1 + 4 * 0.2))


def test_rejected_run_leaves_the_history_unchanged():
    run_fit(Weight(), [History("run/history.jsonl"), Checkpoint("run")], epochs=2)
    before = {path: path.read_bytes() for path in Path("run").iterdir()}
    with pytest.raises(FileExistsError):
        run_fit(Weight(), [History("run/history.jsonl"), Checkpoint("run")], epochs=2)
    assert {path: path.read_bytes() for path in Path("run").iterdir()} == before


def test_new_batch_size_in_mid_epoch_ends_the_curve_with_the_run(caplog):
    def callbacks():
        return [LRScheduler(schedules.linear()), Checkpoint("run", "1 step")]

    run_fit(Weight(), callbacks(), range(8), epochs=3, steps=13)
    moves = run_fit(Weight(), callbacks(), range(4), epochs=3, resume=Checkpoint.latest("run"))
    assert moves == rates(0.1 * (1 - step / 17) for step in range(13, 17))
    assert len(caplog.messages) == 1


def test_parameters_outside_the_model_are_saved_and_restored():
    def script(epochs):
        weight, values = Weight(), iter([1.0, 2.0])
        callbacks = [Checkpoint("run"), EarlyStopping("val_loss", restore_best_weights=epochs == 3)]
        options = {"model": torch.nn.Linear(1, 1), "resume": Checkpoint.latest("run")}
        run_fit(
            weight, callbacks, epochs=epochs, validate=lambda: {"val_loss": next(values) - epochs}, **options
        )
        return weight.weights[0].item()

    assert [script(1), script(3)] == rates([-0.2, -0.4])


def test_mismatched_optimizer_or_state_objects_are_reported(caplog):
    run_fit(Weight(), [Checkpoint("run")], epochs=1, state={"ema": torch.nn.Linear(1, 1)})
    with pytest.raises(ValueError, match="another kind of optimizer"):
        LoopHook(Weight(kind=torch.optim.Adam).optimizer, resume=Checkpoint.latest("run"))
    LoopHook(Weight().optimizer, state={"EMA": torch.nn.Linear(1, 1)}, resume=Checkpoint.latest("run"))
    assert "state['EMA'] starts afresh" in caplog.text


def test_added_group_has_scheduled_values_from_its_first_step():
    weight = Weight()
    hook = LoopHook(weight.optimizer, [ParamScheduler("weight_decay", schedules.ramp(0, 1, "100%"))], steps=4)
    weight.train(hook, 2)
    weight.add(weight_decay=0.01)
    weight.weights[1].data.fill_(1.0)
    assert weight.train(hook, 1)[0][1] == pytest.approx(0.1 * (1 + 0.5))


def test_validation_metric_is_not_reported_as_misspelled():
    stopper = EarlyStopping("val_accuracy", 1, mode="max")
    with LoopHook(Weight().optimizer, [stopper], epochs=9) as hook:
        while not hook.should_stop:
            hook.step_end()
            if hook.epoch % 2:
                hook.eval_end({"val_accuracy": 0.5})
            hook.epoch_end({"accuracy": 0.5})
    assert hook.step == 4


def test_curve_on_a_rate_of_zero_is_reported(caplog):
    run_steps(Weight(0.0), [LRScheduler(schedules.linear())], steps=1)
    assert "rate is 0" in caplog.text


def test_history_rates_concatenate_like_lists():
    history = History()
    run_steps(Weight(), [history], steps=1)
    assert [1.0] + (history.lr + history.lr) + history.lr == [1.0, 0.1, 0.1, 0.1]


class NoContext(Callback):
    def end(self):
        pass


class KerasNames(Callback):
    def on_epoch_end(self, ctx):
        pass


@pytest.mark.parametrize(
    ("misuse", "message"),
    [
        (lambda: LoopHook(Weight().optimizer, [NoContext()]), r"like end\(self, ctx\)"),
        (lambda: LoopHook(Weight().optimizer, [KerasNames()]), "on_epoch_end would never be called"),
        (lambda: LoopHook(Weight().optimizer).ctx.session.set_learning_rate(1), "has not begun"),
        (lambda: run_fit(Weight(), [], epochs=1, validate=[1]), "must be functions"),
        (lambda: run_fit(Weight(), [Checkpoint("run")], epochs=1, model=[]), "any others in state="),
        (lambda: run_fit(Weight(), [EarlyStopping("loss")], epochs=1), "a loss from each step"),
        (lambda: run_steps(Weight(), [EarlyStopping("val_loss")], steps=2), "does not produce"),
    ],
)
def test_usage_error_names_its_cause(misuse, message):
    with pytest.raises((TypeError, ValueError, RuntimeError), match=message):
        misuse()
