"""LRFinder(apply=True): the sweep, then training at the suggestion over the remaining steps."""

import math

import pytest
import torch
from guarded import VALLEY_UPPER_EDGE, ScriptedGradient, compute_valley_loss, run_sweep
from hosts import Recorder, cosine, every_host, rates
from one_weight import Weight

from epochend.callbacks import (
    Checkpoint,
    EarlyStopping,
    GradientGuard,
    History,
    LoopHook,
    LRFinder,
    LRScheduler,
    Rollback,
)
from epochend.core import schedules

STEPS = 200


def run_applied(host="numpy", others=(), get_loss=compute_valley_loss, **settings):
    scheduler = LRScheduler(schedules.cosine(warmup="10 steps"))
    return run_sweep(get_loss, host, LRFinder(apply=True), [scheduler, *others], **settings)


def compute_expected_moves():
    """The moves of a trial, and then those of the schedule at its suggestion."""
    finder, trial = run_sweep(compute_valley_loss)
    steps = STEPS - len(trial.moves)
    return trial.moves, [finder.suggestion * cosine(step, steps, 10) for step in range(steps)]


@every_host
def test_training_follows_sweep_from_initial_weights(host):
    sweep, training = compute_expected_moves()
    finder, job = run_applied(host, [history := History()], lr=30.0)
    assert job.moves == rates(sweep + training) and job.weight == pytest.approx(-sum(training))
    change = history.changes[-1]
    assert (change.step, change.old, change.new) == (len(sweep), 30, finder.suggestion)


@every_host
def test_resume_does_not_sweep_again(host, tmp_path):
    sweep, training = compute_expected_moves()
    expected, _ = run_applied(host, [Checkpoint(tmp_path, "65 steps", keep=None)], kill_step=135)
    assert [path.name[:13] for path in tmp_path.glob("step-*")] == ["step-00000130"]
    finder, job = run_applied(host, resume=Checkpoint.latest(tmp_path))
    assert job.moves == rates((sweep + training)[130:]) and job.weight == pytest.approx(-sum(training))
    assert (finder.suggestion, finder.losses) == (expected.suggestion, expected.losses)


@pytest.mark.parametrize("step", [10, 50])
def test_resume_from_lightning_checkpoint_continues_sweep(step, tmp_path):
    from guarded import LossLandscape
    from host_lightning import lightning_fit
    from hosts import Job
    from lightning.pytorch.callbacks import ModelCheckpoint

    from epochend.callbacks import LightningCallback

    sweep, training = compute_expected_moves()
    landscape = LossLandscape(compute_valley_loss)
    adapter = LightningCallback(
        [landscape, LRFinder(apply=True), LRScheduler(schedules.cosine(warmup="10 steps"))]
    )
    checkpoint = ModelCheckpoint(tmp_path, "{step}", every_n_train_steps=step, save_top_k=-1)
    lightning_fit(Job(loss=landscape, epochs=5, batches=40), [adapter, checkpoint])
    _, job = run_applied("lightning", resume=tmp_path / f"step={step}.ckpt")
    assert job.moves == rates((sweep + training)[step:]) and job.weight == pytest.approx(-sum(training))


def test_other_callbacks_take_part_after_sweep():
    class SuspendedRecorder(Recorder):
        sits_out_trials = True

    sweep, _ = compute_expected_moves()
    recorder = SuspendedRecorder()
    rollback = Rollback(tolerance=10)
    _, job = run_applied("numpy", [recorder, rollback, EarlyStopping("val_loss", 1)], val=lambda done: 1.0)
    assert len(job.moves) == 160 and rollback.incidents == 0
    assert [step for event, step, _ in recorder.events if event == "step_end"] == list(range(len(sweep), 160))
    assert recorder.names().count("begin") == recorder.names().count("end") == 1


def test_guard_skips_nan_during_sweep_and_clips_only_afterwards():
    factors = {5: math.nan, 30: 1000, 150: 1000}
    guard = GradientGuard()
    finder, job = run_applied("numpy", [ScriptedGradient(factors), guard])
    sweep, training = compute_expected_moves()
    expected = sweep + training
    assert finder.suggestion == pytest.approx(VALLEY_UPPER_EDGE / 2.3, rel=0.15)
    assert [job.moves[step] for step in factors] == rates([0, 1000 * expected[30], expected[150]])


def test_declared_rate_stays_without_suggestion(caplog):
    finder, job = run_applied(get_loss=lambda rate: 1.0)
    training = [0.1 * cosine(step, 100, 10) for step in range(100)]
    assert finder.suggestion is None and "The learning rate stays 0.1" in caplog.text
    assert job.moves[100:] == rates(training) and job.weight == pytest.approx(-sum(training))


@pytest.mark.parametrize("steps", [2, 9, 120])
def test_sweep_takes_at_most_half_of_run(steps):
    finder, job = run_sweep(compute_valley_loss, finder=LRFinder(apply=True), epochs=1, batches=steps)
    lr = finder.suggestion or 0.1
    assert job.moves[steps // 2 :] == rates([lr] * (steps - steps // 2))


@pytest.mark.parametrize("first_tokens", [10, 1], ids=["equal", "short first step"])
def test_sweep_takes_at_most_half_of_length_in_tokens(first_tokens):
    weight = Weight()
    hook = LoopHook(weight.optimizer, [finder := LRFinder(apply=True)], length="1200 tokens")
    for step in hook.steps():
        weight.update()
        hook.step_end(compute_valley_loss(hook.lr), tokens=10 if step else first_tokens)
    training = weight.moves[-60:]
    assert training == rates([finder.suggestion] * 60)
    assert weight.weights[0].item() == pytest.approx(-sum(training))


def test_run_that_ends_during_sweep_is_restored_with_warning(caplog):
    weight = Weight()
    hook = LoopHook(weight.optimizer, [LRFinder(apply=True)], steps=300)
    weight.train(hook, 20, loss=1.0)
    hook.end()
    assert weight.weights[0] == 0 and "the run ended during its sweep" in caplog.text


def test_loop_that_is_left_and_entered_again_continues_sweep():
    sweep, training = compute_expected_moves()
    weight = Weight()
    scheduler = LRScheduler(schedules.cosine(warmup="10 steps"))
    hook = LoopHook(weight.optimizer, [LRFinder(apply=True), scheduler], steps=STEPS)
    for _ in range(STEPS // 25):
        for step in hook.steps():
            weight.update()
            hook.step_end(compute_valley_loss(hook.lr))
            if step % 25 == 24:
                break
        assert hook.step >= len(sweep) or weight.weights[0] == 0
    assert weight.moves == rates(sweep + training) and weight.weights[0].item() == pytest.approx(
        -sum(training)
    )


def test_state_saved_during_sweep_without_snapshot_sweeps_again(caplog):
    weight = Weight()
    hook = LoopHook(weight.optimizer, [LRFinder(apply=True)], steps=300)
    weight.train(hook, 5, loss=1.0)
    state = hook.state_dict()
    weight = Weight()
    hook = LoopHook(weight.optimizer, [finder := LRFinder(apply=True)], steps=300)
    hook.load_state_dict(state)
    for _ in hook.steps():
        weight.update()
        hook.step_end(compute_valley_loss(hook.lr))
    assert "sweeps again" in caplog.text and weight.moves[0] == pytest.approx(1e-9)
    assert weight.moves[-1] == pytest.approx(finder.suggestion)


def test_invalid_input_is_rejected():
    with pytest.raises(ValueError, match="apply must be True or False"):
        LRFinder(apply="yes")
    optimizer = torch.optim.SGD([torch.zeros(1)], 0.1)
    with pytest.raises(TypeError, match="does not take the optimizer; got SGD"):
        LRScheduler(optimizer, schedules.cosine())
