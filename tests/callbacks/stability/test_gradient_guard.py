"""GradientGuard: which updates are skipped or clipped, what is recorded, and its use with Rollback."""

import json
import logging
import math
import random

import pytest
import torch
from guarded import ScriptedGradient, run_scripted
from hosts import every_host, rates
from one_weight import Weight

from epochend.callbacks import Checkpoint, GradientGuard, History, LoopHook, Rollback, preview
from epochend.callbacks.stability.clip_threshold import ClipThreshold
from epochend.core import TrainingAborted
from epochend.core.session import Session

NAN = math.nan
# The paddle job forces each gradient to 1 inside its optimizer, so a clip does not show in its moves.
clipping_hosts = pytest.mark.parametrize("host", ["lightning", "torch", "numpy"])


def run_guarded(host, factors, *others, guard=None, losses=None, **settings):
    callbacks = [ScriptedGradient(factors), guard or GradientGuard(), *others]
    return run_scripted(host, callbacks, losses or {}, **settings)


def train_network(callbacks, faults, steps=40, scaler=None, omitted_steps=(), **options):
    """Returns the state of a batch-norm network and of Adam. `faults` multiplies the inputs by step."""
    torch.manual_seed(0)
    net = torch.nn.Sequential(torch.nn.Linear(4, 8), torch.nn.BatchNorm1d(8), torch.nn.Linear(8, 1))
    optimizer = torch.optim.Adam(net.parameters(), 0.01, **options)
    scaler = scaler or torch.amp.GradScaler("cpu", enabled=False)
    hook = LoopHook(optimizer, callbacks, steps=steps, model=net)
    for step in hook.steps():
        x = torch.randn(32, 4)
        loss = None
        if step not in omitted_steps:
            loss = (net(x * faults.get(step, 1)) - x.sum(1, keepdim=True)).square().mean()
            optimizer.zero_grad()
            scaler.scale(loss).backward()
            scaler.step(optimizer)
            scaler.update()
        hook.step_end(loss)
    weights = {name: value for name, value in net.state_dict().items() if value.is_floating_point()}
    return [weights, optimizer.state_dict()["state"]]


@every_host
@pytest.mark.parametrize("factor", [NAN, math.inf])
def test_nonfinite_gradient_is_skipped_and_step_counts(host, factor):
    job, changes = run_guarded(host, {0: factor, 12: factor}, epochs=1, batches=20)
    assert [move for move in job.moves if move] == rates([1] * 18) and job.weight == pytest.approx(-18)
    assert [each.cause for each in changes] == [
        f"GradientGuard: skipped a non-finite gradient at step {step}" for step in (0, 12)
    ]


@clipping_hosts
def test_outlier_is_clipped_by_formula(host):
    guard = GradientGuard()
    job, _ = run_guarded(host, {1: 1000, 60: 2.0, 70: 3.0, 80: 1000}, guard=guard)
    threshold = 2 * (1 + 1 / 50)
    assert job.moves == rates({60: 2.0, 70: threshold**2 / 3}.get(step, 1) for step in range(100))
    assert (guard.clip_count, guard.skip_count) == (3, 0)


def test_threshold_adapts_to_lasting_increase_and_ignores_zeros():
    factors = {**dict.fromkeys(range(60), 0.0), **dict.fromkeys(range(100, 200), 10.0)}
    job, _ = run_guarded("numpy", factors, epochs=4)
    assert job.moves[60:101] == rates([1] * 41) and job.moves[140:] == rates([10] * 60)


def test_tolerance_multiplies_threshold():
    assert run_guarded("numpy", {60: 5}, guard=GradientGuard(tolerance=3))[0].moves[60] == pytest.approx(5)
    job, _ = run_guarded("numpy", {60: 1e9, 70: NAN}, guard=GradientGuard(tolerance=math.inf))
    assert (job.moves[60], job.moves[70]) == (1e9, 0)


@pytest.mark.parametrize("seed", range(3))
def test_device_factor_equals_host_factor(seed):
    generator = random.Random(seed)
    threshold = ClipThreshold()
    for norm in [0.0, *(generator.lognormvariate(0, 2) for _ in range(100)), 0.0]:
        factor = threshold.compute_factor(torch.tensor(norm, dtype=torch.float64))
        assert float(factor) == pytest.approx(threshold.compute_factor(norm))
        assert factor == 1 or threshold.decile * 0.999 < norm * factor <= threshold.value
        threshold.add_norm(norm)
        threshold.update(1.0)


@clipping_hosts
def test_resume_makes_same_decisions(host, tmp_path):
    generator = random.Random(0)
    factors = {step: generator.choice([NAN, 50, *[generator.uniform(0.2, 2)] * 8]) for step in range(100)}
    expected_guard = GradientGuard()
    expected, _ = run_guarded(host, factors, guard=expected_guard)
    run_guarded(host, factors, Checkpoint(tmp_path, "37 steps"), kill_step=45)
    guard = GradientGuard()
    job, _ = run_guarded(host, factors, guard=guard, resume=Checkpoint.latest(tmp_path))
    assert job.moves == rates(expected.moves[37:]) and guard.state_dict() == expected_guard.state_dict()


@pytest.mark.parametrize("options", [{}, {"fused": True}], ids=["default", "fused"])
@pytest.mark.parametrize("has_scaler", [False, True])
def test_skip_preserves_optimizer_state_and_batch_norm_statistics(options, has_scaler):
    guard = GradientGuard(tolerance=math.inf)
    scaler = torch.amp.GradScaler("cpu", 4.0, enabled=has_scaler)
    state = train_network(
        [rollback := Rollback(), guard], dict.fromkeys((0, 25, 39), NAN), scaler=scaler, **options
    )
    torch.testing.assert_close(state, train_network([], {}, omitted_steps=(0, 25, 39), **options))
    assert (guard.skip_count, rollback.incidents) == (3, 0)


def test_healthy_run_is_unchanged():
    state = train_network([GradientGuard()], {})
    torch.testing.assert_close(state, train_network([], {}), rtol=0, atol=0)


def test_held_norms_give_same_run_and_are_read_every_tenth_step(monkeypatch):
    faults = {0: NAN, 23: NAN, 24: 1000, 37: NAN}
    expected_guard = GradientGuard()
    expected = train_network([expected_guard], faults, fused=True)
    get_norm = Session.get_gradient_norm
    read_values = Session.read_losses
    read_sizes = []

    def count_reads(session, held):
        read_sizes.append(len(held))
        return read_values(session, held)

    monkeypatch.setattr(Session, "get_gradient_norm", lambda session: torch.tensor(get_norm(session)))
    monkeypatch.setattr(Session, "read_losses", count_reads)
    guard = GradientGuard()
    torch.testing.assert_close(train_network([guard], faults, fused=True), expected)
    assert (guard.skip_count, guard.clip_count) == (3, expected_guard.clip_count)
    assert read_sizes == [1] * 11 + [9, 10, 10]


def test_consecutive_skips_abort():
    with pytest.raises(TrainingAborted, match=r"5 consecutive updates up to step 24 .*max_skips=5"):
        run_guarded(
            "numpy", dict.fromkeys([1, 2, 3, 4, *range(20, 100)], NAN), guard=GradientGuard(max_skips=5)
        )


def test_norm_is_logged_and_frequent_events_are_summarized(caplog):
    caplog.set_level(logging.INFO, "epochend")
    guard = GradientGuard()
    history = History()
    factors = {step: NAN if step % 50 else 100 for step in range(25, 3000, 25)}
    _, changes = run_guarded("numpy", factors, history, guard=guard, epochs=1, batches=3000)
    assert (guard.skip_count, guard.clip_count) == (60, 59)
    counts = [each.cause.partition(" at ")[2].split()[0] for each in changes]
    assert sum(1 if count == "step" else int(count) for count in counts) == 119
    assert (
        len(changes) == len(caplog.records) < 60
        and len(json.dumps(guard.state_dict(), allow_nan=False)) < 1000
    )
    assert history.metrics["grad_norm"][49:52] == [1, 100, 1]


@clipping_hosts
@pytest.mark.parametrize("guard_is_first", [True, False])
def test_handled_steps_are_no_incident(host, guard_is_first):
    faults = {**dict.fromkeys(range(30, 40), NAN), 60: 1000, 61: 1000, 62: 1000, 80: 3, 81: 3, 82: 3}
    rollback = Rollback()
    callbacks = [GradientGuard(), rollback][:: 1 if guard_is_first else -1]
    job, _ = run_scripted(host, [ScriptedGradient(faults), *callbacks], faults)
    assert rollback.incidents == 0 and job.weight == pytest.approx(-sum(job.moves))


@pytest.mark.parametrize("factors", [{}, {60: 1000}], ids=["clipped by host", "clipped by guard"])
def test_leap_with_bounded_update_is_no_incident(factors):
    run_guarded("numpy", factors, rollback := Rollback(), losses={59: 1.6, 60: 1000})
    assert rollback.incidents == 0


def test_lasting_anomaly_is_incident():
    run_guarded("numpy", {}, rollback := Rollback(), losses=dict.fromkeys(range(60, 71), 1000))
    assert rollback.incidents == 1
    faults = dict.fromkeys(range(60, 85), NAN)
    _, changes = run_guarded("numpy", faults, Rollback(), losses=faults)
    assert [each.cause for each in changes if "Rollback" in each.cause] == [
        "Rollback: a loss of nan at step 80, back to the weights of step 50"
    ]


def test_damaged_weights_are_restored_although_steps_are_clipped():
    losses = {60 + index: 1 + 4 * 0.9**index for index in range(13)}
    _, changes = run_guarded("numpy", dict.fromkeys(losses, 100), Rollback(), losses=losses)
    (cause,) = (each.cause for each in changes if "Rollback" in each.cause)
    assert cause.endswith("at step 72, back to the weights of step 50")


def test_loop_that_only_calls_step_end_is_guarded_from_first_update():
    weight = Weight(1.0)
    hook = LoopHook(weight.optimizer, [ScriptedGradient({0: NAN}), GradientGuard(), Rollback()], steps=3)
    assert weight.train(hook, 3, loss=1.0) == [0, 1, 1]


def test_preview_accepts_guards():
    assert preview([GradientGuard(), Rollback()], steps=100, lr=0.1).lr == [0.1] * 100


def test_invalid_input_is_rejected():
    for options in ({"tolerance": 0}, {"tolerance": NAN}, {"max_skips": 0}):
        with pytest.raises(ValueError, match=next(iter(options))):
            GradientGuard(**options)
    with pytest.raises(ValueError, match="Two GradientGuard"):
        run_guarded("numpy", {}, GradientGuard(name="second"))
