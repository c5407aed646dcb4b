"""Every host moves the weight by the same amount at every update."""

import json
import math
from pathlib import Path

import pytest
import reference_job
from hosts import HOSTS, Recorder, by_epoch, cosine, every_host, rates, run

from epochend.callbacks import (
    Checkpoint,
    EarlyStopping,
    History,
    LRScheduler,
    MultiplicativeLRLambda,
    ReduceOnPlateau,
    StepLRLambda,
)
from epochend.core import DONT_UPDATE, UPDATE, LambdaCallback, TrainingAborted, schedules

MINDSPORE = json.loads((Path(__file__).parents[1] / "reference/mindspore_lite.json").read_text())["cases"]


@every_host
@pytest.mark.parametrize("case", MINDSPORE, ids=lambda case: case["name"])
def test_rules_match_mindspore_reference(host, case):
    config = case["config"]
    if config["lambda"] == "step":
        rule = StepLRLambda(config["step_size"], config["gamma"])
    else:
        rule = MultiplicativeLRLambda(config["factor"])
    scheduler = LRScheduler(rule, every=f"{config['step']} epochs")
    job = run(host, [scheduler], lr=config["learning_rate"], epochs=len(case["lr"]), batches=1)
    assert job.moves == pytest.approx(case["lr"], rel=1e-5, abs=1e-15)


@every_host
def test_reference_job_rates_and_history(host):
    history = History()
    job = run(host, [*reference_job.callbacks(), Checkpoint("run"), history], **reference_job.JOB)
    assert history.lr[:] == rates(job.moves)
    assert job.moves == rates(reference_job.expected())
    assert [(change.step, change.cause) for change in history.changes] == [
        (6, "LRScheduler #2"),
        *[(step, "ReduceOnPlateau(val_loss)") for step in (9, 15, 18, 21)],
    ]
    assert history.stop == (21, "EarlyStopping(val_loss)")


@pytest.mark.paddle
def test_callback_list_is_reusable_across_hosts():
    callbacks = reference_job.callbacks()
    for host in HOSTS:
        assert run(host, callbacks, **reference_job.JOB).moves == rates(reference_job.expected())


@every_host
def test_schedule_counts_updates_not_batches(host):
    job = run(host, [LRScheduler(schedules.cosine())], epochs=1, batches=32, accumulate=4)
    assert job.moves[:4] == pytest.approx([0.1, 0.0962, 0.0854, 0.0691], abs=1e-4)
    assert len(job.moves) == 8


@every_host
def test_plateau_reduction_is_applied(host):
    job = run(
        host, [ReduceOnPlateau("val_loss", factor=0.5, patience=1)], batches=1, val=lambda update_count: 1.0
    )
    assert job.moves == rates([0.1, 0.1, 0.05, 0.025])


@every_host
def test_reduction_during_warmup_persists(host):
    halving_rule = LRScheduler(lambda lr, step: UPDATE(lr / 2) if step == 4 else DONT_UPDATE, every="1 step")
    job = run(host, [halving_rule, LRScheduler(schedules.cosine(warmup="2 epochs"))])
    assert job.moves == rates((0.1 if step < 5 else 0.05) * cosine(step, 16, 8) for step in range(16))


@every_host
@pytest.mark.parametrize(
    ("every", "expected_indices"),
    [("2 epochs", [1, 3]), ("5 steps", [4, 9, 14]), ("25%", [3, 7, 11, 15]), ("1.5 epochs", [5, 11])],
)
def test_rule_is_called_once_per_period(host, every, expected_indices):
    indices = []
    run(host, [LRScheduler(lambda lr, index: indices.append(index) or DONT_UPDATE, every)])
    assert indices == expected_indices


@every_host
def test_rate_set_in_step_begin_applies_to_that_step(host):
    setter = LambdaCallback(step_begin=lambda ctx: ctx.session.set_learning_rate(ctx.step + 1))
    history = History()
    assert run(host, [history, setter], epochs=1, batches=6, accumulate=2).moves == rates([1, 2, 3])
    assert history.lr == [1, 2, 3]


@every_host
def test_schedules_multiply_and_step_decay_follows_epochs(host):
    schedulers = [LRScheduler(schedules.linear()), LRScheduler(schedules.step("1 epoch", 0.5))]
    assert run(host, schedulers).moves == rates(
        0.1 * (1 - step / 16) * 0.5 ** (step // 4) for step in range(16)
    )


@every_host
def test_token_schedule_uses_count_before_the_step(host):
    curve = LRScheduler(schedules.linear(length="100 tokens"))
    job = run(host, [curve], epochs=2, batches=4, accumulate=2, tokens=lambda batch: 5 * (batch + 1))
    assert job.moves == rates([0.1, 0.085, 0.05, 0.035])


@every_host
def test_time_schedule_follows_the_clock(host, monkeypatch):
    now = [0.0]
    monkeypatch.setattr("time.monotonic", lambda: now[0])
    clock = LambdaCallback(step_begin=lambda ctx: now.__setitem__(0, now[0] + 6))
    job = run(host, [clock, LRScheduler(schedules.linear(length="1 min"))], epochs=1)
    assert job.moves == rates([0.1, 0.09, 0.08, 0.07])


@every_host
def test_wrong_declared_length_is_corrected_after_first_epoch(host, caplog):
    job = run(host, [LRScheduler(schedules.linear())], epochs=3, adapter={"steps_per_epoch": 8})
    assert job.moves == rates(0.1 * (1 - step / (24 if step < 4 else 12)) for step in range(12))
    assert sum("plan is corrected to 12 steps" in message for message in caplog.messages) == 1


@every_host
def test_epoch_mean_loss_can_be_monitored(host):
    plateau = ReduceOnPlateau("loss", 0.5, 1)
    job = run(
        host, [plateau], batches=2, loss=lambda update_count, batch: [4, 2, 1, 1, 0, 4, 0, 0][update_count]
    )
    assert job.moves == rates([0.1] * 6 + [0.05] * 2)


@every_host
@pytest.mark.parametrize("invalid_rate", [-0.1, math.nan, math.inf, "0.1", None])
def test_invalid_rate_aborts_the_run(host, invalid_rate):
    recorder = Recorder()
    with pytest.raises(TrainingAborted, match=r"must be a finite number, 0 or more.*stays 0.1"):
        run(host, [LRScheduler(lambda lr, epoch: UPDATE(invalid_rate)), recorder])
    assert (recorder.names()[-1], recorder.closed) == ("step_end", 1)


@every_host
def test_misspelled_monitor_raises_within_one_epoch(host):
    recorder = Recorder()
    with pytest.raises(ValueError, match=r"'val_los'.*Did you mean 'val_loss'\?.*It produces: .*val_loss"):
        run(host, [recorder, EarlyStopping("val_los", mode="min")], val=by_epoch([1]))
    assert recorder.names().count("step_end") <= 4


@every_host
def test_validation_monitor_without_validation_raises(host):
    with pytest.raises(ValueError, match=r"'val_loss', which this run does not produce.*It produces: loss"):
        run(host, [EarlyStopping("val_loss")])


@every_host
def test_lr_argument_overrides_optimizer_rate(host):
    assert run(host, [LRScheduler(schedules.linear())], epochs=1, adapter={"lr": 2}).moves == rates(
        [2, 1.5, 1, 0.5]
    )
