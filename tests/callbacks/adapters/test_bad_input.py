"""Bad input is rejected early, with the fix, and the optimizer is unchanged."""

import math

import pytest
from one_weight import Weight

from epochend.callbacks import (
    Checkpoint,
    EarlyStopping,
    LoopHook,
    LRScheduler,
    MultiplicativeLRLambda,
    ParamScheduler,
    ReduceOnPlateau,
    StepLRLambda,
)
from epochend.core import DONT_UPDATE, UPDATE, Callback, LambdaCallback, epochs, schedules, steps
from epochend.core.durations import parse_duration


def keep(lr, epoch):
    return DONT_UPDATE


@pytest.mark.parametrize(
    ("create", "message"),
    [
        (lambda: LRScheduler(lambda epoch: 0.1), r"rule\(lr, epoch\).*got <lambda>\(epoch\)"),
        (lambda: LRScheduler(schedules.cosine), r"needs its \(\)"),
        (lambda: LRScheduler(StepLRLambda), r"needs its \(\)"),
        (lambda: LRScheduler(), "one schedule"),
        (lambda: LRScheduler(keep, every="0 steps"), "more than 0"),
        (lambda: LRScheduler(keep, every=2), '"2 steps" or "2 epochs"'),
        (lambda: LRScheduler(schedules.cosine(), every="1 epoch"), "is for rules"),
        (lambda: LRScheduler(keep, groups=[0]), "is for schedules"),
        (lambda: StepLRLambda(0, 0.5), "step_size must be a whole number, 1 or more; got 0"),
        (lambda: MultiplicativeLRLambda(-1), "0 or more; got -1"),
        (lambda: ReduceOnPlateau("val_acc"), 'needs mode="min"'),
        (lambda: ReduceOnPlateau("val_loss", factor=2), "below 1"),
        (lambda: EarlyStopping("val_loss", 0), "1 or more"),
        (lambda: Checkpoint("run", keep=0), "1 or more"),
        (lambda: Checkpoint(""), "dir"),
        (lambda: Checkpoint("run", mode="max"), "monitor="),
        (lambda: ParamScheduler("momentum", 0.9), "needs a schedule"),
        (lambda: LambdaCallback(on_epoch_end=print), "Did you mean 'epoch_end'"),
        (lambda: LambdaCallback(epoch_end=lambda: None), r"epoch_end\(ctx\)"),
        (lambda: LoopHook([], []), "It comes first"),
    ],
)
def test_bad_argument_is_rejected_at_construction(create, message):
    with pytest.raises((TypeError, ValueError), match=message):
        create()


class Unsaveable(Callback):
    def state_dict(self):
        return {"seen": {1, 2}}


def warm():
    return LRScheduler(schedules.constant(warmup="4 steps"))


@pytest.mark.parametrize(
    ("callbacks", "options", "message"),
    [
        ([LRScheduler(schedules.cosine(warmup="5%"))], {"epochs": 3}, "steps="),
        ([LRScheduler(schedules.constant(warmup="1 epoch"))], {}, "steps_per_epoch="),
        ([LRScheduler(schedules.cosine(warmup="11 steps"))], {"steps": 10}, "longer than the run"),
        ([LRScheduler(schedules.linear(), groups=["head"])], {"steps": 10}, "no parameter group 'head'"),
        ([ParamScheduler("weight_decy", schedules.constant())], {}, "Did you mean 'weight_decay'"),
        ([schedules.cosine()], {}, r"inside LRScheduler"),
        ([EarlyStopping("loss"), EarlyStopping("loss")], {}, "its own name="),
        ([Unsaveable()], {}, "plain data.*holds a set"),
        ([Checkpoint("run"), Checkpoint("./run", "5 steps")], {}, "a different dir"),
        ([], {"lr": math.nan}, "lr must be a finite number"),
        ([], {"epochs": 2.5}, "whole number"),
        ([], {"steps_per_epoch": 0}, "1 or more"),
        ([], {"state": {"best": 3}}, "state_dict"),
        ([], {"resume": "missing.pt"}, "does not exist"),
    ],
)
def test_bad_setup_is_rejected_by_begin_with_the_optimizer_unchanged(callbacks, options, message):
    weight = Weight(0.1, 0.01)
    before = weight.optimizer.state_dict()
    with pytest.raises((TypeError, ValueError, FileNotFoundError), match=message):
        LoopHook(weight.optimizer, [warm(), *callbacks], **options).begin()
    assert weight.optimizer.state_dict() == before
    assert weight.train(LoopHook(weight.optimizer, [warm()]), 1) == [pytest.approx([0.025, 0.0025])]


@pytest.mark.parametrize("rate", [-0.1, math.nan, math.inf])
def test_invalid_optimizer_rate_is_rejected(rate):
    weight = Weight(0.1, 0.01)
    weight.optimizer.param_groups[1]["lr"] = rate
    with pytest.raises(ValueError, match="parameter group 1 must be a finite number"):
        LoopHook(weight.optimizer, [warm()]).begin()


@pytest.mark.parametrize("answer", [0.05, None, (True, 0.05), UPDATE])
def test_invalid_rule_result_lists_the_valid_ones(answer):
    weight = Weight()
    hook = LoopHook(weight.optimizer, [LRScheduler(lambda lr, step: answer, "1 step")])
    with pytest.raises(TypeError, match=r"UPDATE\(new_lr\) or DONT_UPDATE"):
        hook.step_end()
    assert weight.optimizer.param_groups[0]["lr"] == 0.1


def test_non_numeric_loss_or_metric_is_rejected():
    for call, message in [
        (lambda hook: hook.eval_end(0.3), "must map names to numbers"),
        (lambda hook: hook.eval_end({"val_loss": [1, 2]}), "'val_loss' must be a single number"),
        (lambda hook: hook.step_end(Weight().weights[0].expand(2)), "The loss must be a single number"),
    ]:
        with pytest.raises(TypeError, match=message):
            call(LoopHook(Weight().optimizer, [EarlyStopping("loss")]))


def test_stateful_callback_in_two_live_runs_is_rejected():
    shared = [ReduceOnPlateau("val_loss")]
    first, second = (LoopHook(Weight().optimizer, shared) for _ in range(2))
    first.begin()
    second.begin()
    with pytest.raises(RuntimeError, match="callbacks of its own"):
        first.eval_end({"val_loss": 1})


@pytest.mark.parametrize(
    ("text", "meant"),
    [
        ("500 steps", steps(500)),
        (" 1_000STEP ", steps(1000)),
        ("10K Steps", steps(10_000)),
        ("1e3 steps", steps(1000)),
        ("2.5 Epochs", epochs(2.5)),
        ("5 %", parse_duration("5%")),
        ("1.1B tokens", parse_duration("1100000000 tokens")),
        ("1M samples", parse_duration("1000k sample")),
        ("1.5 h", parse_duration("5400 s")),
        ("90min", parse_duration("5400 seconds")),
    ],
)
def test_duration_spellings_are_parsed(text, meant):
    assert parse_duration(text) == meant == parse_duration(str(meant))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (500, "bare number 500"),
        ("500", "bare number"),
        ("5 epocs", "Did you mean 'epoch'"),
        ("-1 steps", "0 or more"),
        ("1.5 steps", "Steps are whole"),
        ("150%", "at most 100%"),
        ("1,000 steps", "a number and a unit"),
        ("1e999 tokens", "finite"),
        ("9" * 10**6 + " steps", "a number and a unit"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_invalid_durations_are_rejected(text, message):
    with pytest.raises(ValueError, match=message):
        parse_duration(text)
