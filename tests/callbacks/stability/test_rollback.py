"""Rollback: which updates are kept, when the rate is cut, and what reaches a checkpoint."""

import copy
import gc
import json
import math
import weakref

import pytest
import torch
from guarded import run_scripted
from hosts import Job, cosine, every_host, rates, run

from epochend.callbacks import Checkpoint, History, LambdaCallback, LoopHook, LRScheduler, Rollback
from epochend.core import TrainingAborted, schedules
from epochend.core.backends.staging import get_leaves

NAN = math.nan


def create_network(optimizer_class=torch.optim.Adam, lr=0.01, **options):
    torch.manual_seed(0)
    net = torch.nn.Sequential(torch.nn.Linear(4, 8), torch.nn.BatchNorm1d(8), torch.nn.Linear(8, 1))
    return net, optimizer_class(net.parameters(), lr, **options)


def compute_loss(net, input_scale=1.0):
    x = torch.randn(32, 4)
    return (net(x * input_scale) - x.sum(1, keepdim=True)).square().mean()


def apply_update(optimizer, loss):
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    return loss


@every_host
def test_nan_and_burst_discard_updates_since_snapshot(host):
    rollback = Rollback()
    scheduler = LRScheduler(schedules.cosine())
    job, changes = run_scripted(host, [scheduler, rollback], {30: NAN, 80: 1000, 81: 1000, 82: 1000})
    assert job.moves == rates(cosine(step, 100) for step in range(100))
    kept = [*range(25), *range(31, 56), *range(83, 100)]
    assert job.weight == pytest.approx(-sum(cosine(step, 100) for step in kept))
    assert [(each.step, each.old, each.new) for each in changes] == [
        (step, 1, 1) for step in (31, 81, 82, 83)
    ]
    assert changes[0].cause == "Rollback: a loss of nan at step 30, back to the weights of step 25"
    assert rollback.incidents == 2


@every_host
def test_failed_recovery_restores_older_snapshot_and_cuts_across_resume(host, tmp_path):
    def train(directory, **options):
        checkpoint = Checkpoint(tmp_path / directory, every="62 steps")
        return run_scripted(
            host, [rollback := Rollback(), checkpoint], {60: 1000, 64: 1000}, **options
        ), rollback

    (job, changes), _ = train("whole")
    assert job.moves == rates([1] * 65 + [0.1] * 35) and job.weight == pytest.approx(-25 - 3.5)
    assert [(each.step, each.new) for each in changes] == [(61, 1), (65, 0.1)]
    train("killed", kill_step=63)
    (resumed, _), rollback = train("killed", resume=Checkpoint.latest(tmp_path / "killed"))
    assert resumed.moves == rates(job.moves[62:]) and resumed.weight == pytest.approx(job.weight)
    assert rollback.incidents == 2


@every_host
def test_abort_saves_restored_weights_in_latest_checkpoint(host, tmp_path):
    checkpoint = Checkpoint(tmp_path, every="3 steps", keep=1)
    with pytest.raises(TrainingAborted, match="after 2 failed recoveries"):
        run_scripted(host, [Rollback(max_failures=1), checkpoint], {10: 1000, 12: 1000, 15: 1000})
    job = run_scripted(host, [], {}, resume=Checkpoint.latest(tmp_path), steps=17)[0]
    assert job.moves == rates([0.1]) and job.weight == pytest.approx(-0.1)


def test_healthy_checkpoint_holds_no_snapshot_and_is_restore_point(tmp_path):
    run_scripted("torch", [Rollback(), Checkpoint(tmp_path, every="40 steps")], {}, kill_step=45)
    saved = torch.load(Checkpoint.latest(tmp_path), weights_only=True)
    assert not saved["kept"] and len(json.dumps(saved["run"]["callbacks"], allow_nan=False)) < 3000
    job = run_scripted("torch", [Rollback()], {44: NAN}, resume=Checkpoint.latest(tmp_path))[0]
    assert job.weight == pytest.approx(-95)


def test_checkpoint_during_rising_loss_includes_snapshot(tmp_path):
    rising_losses = {60: 1.6, 61: 2.2, 62: 3.5}
    run_scripted("torch", [Rollback(), Checkpoint(tmp_path, every="62 steps")], rising_losses, kill_step=62)
    job, changes = run_scripted("torch", [Rollback()], rising_losses, resume=Checkpoint.latest(tmp_path))
    assert job.weight == pytest.approx(-25 - 37) and "spike" in changes[0].cause


def test_unread_losses_are_checked_before_checkpoint_and_at_end():
    from host_lightning import lightning_fit
    from lightning.pytorch.callbacks import ModelCheckpoint

    from epochend.callbacks import LightningCallback

    checkpoint = ModelCheckpoint(".", every_n_train_steps=32)
    job = Job(
        lr=1.0, epochs=1, batches=100, steps=34, loss=lambda done, batch: NAN if batch in (31, 33) else 1.0
    )
    lightning_fit(job, [LightningCallback([Rollback(check_every="10 steps", factor=1)]), checkpoint])
    assert torch.load(checkpoint.best_model_path, weights_only=True)["state_dict"]["w"] == -25
    assert job.weight == 0  # the second NaN is a failed recovery, which restores the older snapshot


def test_batched_losses_are_read_before_validation():
    seen = []
    observer = LambdaCallback(eval_end=lambda ctx: seen.append(ctx.metrics["val_loss"]))
    rollback = Rollback(check_every="10 steps")
    changes = run_scripted(
        "numpy", [rollback, observer], {31: NAN, 72: NAN}, batches=37, val=lambda done: done
    )[1]
    assert [each.step for each in changes] == [37, 74] and seen == [25, 50]


def test_bad_data_causes_no_cut_and_aborts_if_it_persists():
    job, changes = run_scripted("numpy", [Rollback()], dict.fromkeys(range(30, 45), NAN))
    assert job.moves == rates([1] * 100) and len(changes) == 15
    assert run_scripted("numpy", [Rollback()], {30: NAN, 45: NAN})[0].moves == rates([1] * 100)
    with pytest.raises(TrainingAborted, match="max_failures=3"):
        run_scripted("numpy", [Rollback()], lambda step: NAN if step > 30 else 1.0)


def test_third_bad_batch_in_recovery_window_cuts_rate():
    job = run_scripted("numpy", [Rollback(factor=0.5)], {30: NAN, 40: NAN, 50: NAN})[0]
    assert job.moves == rates([1] * 51 + [0.5] * 49)


def test_cut_during_warmup_is_relative_to_rate_at_divergence():
    scheduler = LRScheduler(schedules.constant(warmup="40 steps"))
    job = run_scripted("numpy", [scheduler, Rollback()], {9: 1000, 12: 1000})[0]
    assert job.moves[-1] == pytest.approx(0.1 * 10 / 40)


@pytest.mark.parametrize("schedule", [schedules.constant(), schedules.cosine()], ids=repr)
def test_rising_loss_is_spike_at_third_step(schedule):
    changes = run_scripted(
        "numpy", [LRScheduler(schedule), Rollback()], {100: 1.6, 101: 2.2, 102: 3.5}, epochs=4
    )[1]
    assert [each.step for each in changes] == [103] and "spike" in changes[0].cause


def test_stall_restores_initial_weights_once():
    job, changes = run_scripted("numpy", [Rollback()], {8: 1.4, 58: 1.4}, epochs=3)
    assert job.weight == pytest.approx(-100) and len(changes) == 1 and "stall" in changes[0].cause


def test_level_shift_is_accepted():
    job, changes = run_scripted("numpy", [Rollback()], lambda step: 2.0 if step >= 60 else 1.0)
    assert job.moves == rates([1] * 100) and len(changes) == 2 and "accepted" in changes[1].cause


def test_infinite_tolerance_detects_only_nan():
    changes = run_scripted("numpy", [Rollback(tolerance=math.inf)], {3: 9, 30: 1e30, 60: NAN})[1]
    assert [each.step for each in changes] == [61]


def test_optimizer_state_and_buffers_are_restored():
    net, optimizer = create_network()
    hook = LoopHook(optimizer, [Rollback("10 steps")], steps=16, model=net)
    for step in hook.steps():
        if step == 10:
            expected = copy.deepcopy([net.state_dict(), optimizer.state_dict()["state"]])
        hook.step_end(apply_update(optimizer, compute_loss(net, NAN if step == 15 else 1)))
    torch.testing.assert_close([net.state_dict(), optimizer.state_dict()["state"]], expected, rtol=0, atol=0)


@pytest.mark.parametrize("check_every", [None, "10 steps"])
@pytest.mark.parametrize(
    ("loss_scale", "steps", "incidents"), [(math.inf, 3, 0), (1e36, 2, 0), (math.inf, 8, 1)]
)
def test_overflow_skipped_by_scaler_is_no_incident(loss_scale, steps, incidents, check_every):
    net, optimizer = create_network()
    rollback = Rollback(check_every=check_every)
    scaler = torch.amp.GradScaler("cpu")
    hook = LoopHook(optimizer, [rollback], steps=50, model=net)
    for step in hook.steps():
        loss = compute_loss(net) * (loss_scale if 30 <= step < 30 + steps else 1)
        optimizer.zero_grad()
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
        hook.step_end(loss)
    assert scaler.get_scale() == 2 ** (16 - steps) and rollback.incidents == incidents


@pytest.mark.parametrize("steps", [3, 100])
def test_loop_without_loss_is_rejected(steps):
    net, optimizer = create_network()
    hook = LoopHook(optimizer, [Rollback()], steps=steps, model=net)
    with pytest.raises(ValueError, match=r"hook.step_end\(loss\)"):
        for _ in hook.steps():
            apply_update(optimizer, compute_loss(net))
            hook.step_end()
    assert hook.step <= 10


@pytest.mark.parametrize("only_step_end", [False, True])
def test_excessive_rate_is_cut_until_network_learns(only_step_end):
    net, optimizer = create_network(torch.optim.SGD, 10.0)
    hook = LoopHook(optimizer, [Rollback()], steps=150, model=net)
    first = compute_loss(net).item()
    for _ in range(150) if only_step_end else hook.steps():
        hook.step_end(apply_update(optimizer, compute_loss(net)))
    assert hook.lr < 1 and compute_loss(net) < first / 10


@pytest.mark.parametrize("keep", [1, 2])
def test_at_most_keep_snapshots_exist_and_buffers_are_reused(keep, monkeypatch):
    net, optimizer = create_network()
    hook = LoopHook(optimizer, [Rollback("2 steps", keep=keep)], steps=20, model=net)
    alive = weakref.WeakValueDictionary()
    counts = []
    take_snapshot = hook.ctx.session.snapshot

    def count_snapshots(**options):
        snapshot = take_snapshot(**options)
        tensors = {id(each): each for each in get_leaves(snapshot) if isinstance(each, torch.Tensor)}
        if hook.step > 16:
            assert tensors.keys() <= set(alive)
        alive.update(tensors)
        counts.append(len(alive) / len(tensors))
        return snapshot

    monkeypatch.setattr(hook.ctx.session, "snapshot", count_snapshots)
    for step in hook.steps():
        hook.step_end(apply_update(optimizer, compute_loss(net, NAN if step == 9 else 1)))
    gc.collect()
    assert max(counts) == keep and not alive


def test_reused_callback_resets_its_state():
    rollback = Rollback()
    first, second = (run_scripted(host, [rollback], {10: NAN, 12: NAN})[0] for host in ("numpy", "torch"))
    assert second.moves == rates(first.moves) and rollback.incidents == 2


def test_invalid_input_is_rejected_before_first_update():
    for options in ({"every": 50}, {"keep": 0}, {"factor": 2}, {"tolerance": 0}, {"check_every": "0 steps"}):
        with pytest.raises((TypeError, ValueError), match=next(iter(options))):
            Rollback(**options)
    with pytest.raises(ValueError, match="Two Rollbacks"):
        run("numpy", [Rollback(), Rollback(name="second")])
    net, optimizer = create_network()
    net[0].weight.data.fill_(NAN)
    with pytest.raises(TrainingAborted, match="not finite at step 0"):
        LoopHook(optimizer, [Rollback()], steps=5, model=net).begin()


def test_resumed_run_takes_snapshots_at_same_steps(tmp_path):
    expected = run_scripted("numpy", [Rollback()], {80: NAN})[0]
    run_scripted("numpy", [Rollback(), Checkpoint(tmp_path, every="40 steps")], {}, kill_step=45)
    job, changes = run_scripted("numpy", [Rollback()], {80: NAN}, resume=Checkpoint.latest(tmp_path))
    assert job.weight == expected.weight == -94 and changes[-1].cause.endswith("step 75")


@pytest.mark.parametrize("count", [1, 3, 5])
def test_outlying_first_losses_restore_initial_weights(count):
    job, changes = run_scripted("numpy", [Rollback()], dict.fromkeys(range(count), 1000))
    assert job.weight == -92 and [(each.step, each.new) for each in changes] == [(8, 1)]


def test_repeated_drop_from_first_losses_is_accepted():
    job, changes = run_scripted("numpy", [Rollback()], {0: 1000, 8: 1000})
    assert job.weight == -92 and len(changes) == 1


def test_update_is_detected_when_last_parameter_is_frozen():
    net, optimizer = create_network()
    net[-1].bias.requires_grad_(False)
    hook = LoopHook(optimizer, [rollback := Rollback()], steps=40, model=net)
    for step in hook.steps():
        hook.step_end(apply_update(optimizer, compute_loss(net) * (1e5 if step == 30 else 1)))
    assert rollback.incidents == 1


def test_nan_in_optimizer_state_is_detected():
    net, optimizer = create_network(torch.optim.SGD, momentum=0.9)
    hook = LoopHook(optimizer, [rollback := Rollback()], steps=25, model=net)
    for step in hook.steps():
        loss = apply_update(optimizer, compute_loss(net))
        if step == 24:
            optimizer.state[net[0].bias]["momentum_buffer"].fill_(NAN)
        hook.step_end(loss)
    apply_update(optimizer, compute_loss(net))
    assert rollback.incidents == 1 and compute_loss(net).isfinite()


def test_restore_that_leaves_nan_aborts_and_reports_no_recovery():
    class StickyState:
        value = torch.zeros(1)

        def state_dict(self):
            return {"value": self.value}

        def load_state_dict(self, state):
            pass

    net, optimizer = create_network()
    sticky = StickyState()
    hook = LoopHook(
        optimizer, [Rollback(), history := History()], steps=20, model=net, state={"sticky": sticky}
    )
    with pytest.raises(TrainingAborted, match="cannot recover from a loss of nan at step 9"):
        for step in hook.steps():
            loss = apply_update(optimizer, compute_loss(net, NAN if step == 9 else 1))
            sticky.value = loss.detach()
            hook.step_end(loss)
    assert not history.changes
