"""LRFinder: the rates that it applies, what it suggests, and that the trial is undone."""

import math
import random
from contextlib import nullcontext
from itertools import pairwise

import numpy as np
import pytest
import torch
from guarded import VALLEY_UPPER_EDGE, LossLandscape, compute_valley_loss, run_sweep
from hosts import Killed, cosine, every_host, rates, run

from epochend.callbacks import (
    Checkpoint,
    EarlyStopping,
    History,
    LoopHook,
    LRFinder,
    LRScheduler,
    ParamScheduler,
    Rollback,
    StopOnNaN,
)
from epochend.core import optimizers, schedules


def create_network(optimizer_class=torch.optim.Adam, **options):
    torch.manual_seed(0)
    layers = torch.nn.Linear(4, 16), torch.nn.BatchNorm1d(16), torch.nn.Dropout(0.1), torch.nn.Linear(16, 1)
    net = torch.nn.Sequential(*layers)
    groups = [{"params": net[:2].parameters(), "lr": 0.001}, {"params": net[2:].parameters()}]
    return net, optimizer_class(groups, lr=0.003, **options)


def apply_update(net, optimizer):
    x = torch.randn(32, 4) + (random.random() + np.random.rand()) / 100
    optimizer.zero_grad()
    loss = (net(x) - x.sum(1, keepdim=True)).square().mean()
    loss.backward()
    optimizer.step()
    return loss


def capture_state(net, optimizer):
    state = optimizer.state_dict()
    tensors = [net.state_dict(), *state["state"].values(), {"random": torch.get_rng_state()}]
    values = [{name: tensor.tolist() for name, tensor in each.items()} for each in tensors]
    return values, state["param_groups"], random.getstate(), np.random.get_state()[1].tolist()


@every_host
def test_coarse_and_fine_sweeps_are_geometric_and_undone(host):
    history = History()
    finder, job = run_sweep(compute_valley_loss, host, others=[history], val=lambda done: 1.0)
    coarse_steps = next(step for step, (a, b) in enumerate(pairwise(job.moves), 1) if b < a)
    assert job.moves[:coarse_steps] == rates(10 ** (step / 2 - 9) for step in range(coarse_steps))
    fine_rates = job.moves[coarse_steps:]
    assert [b / a for a, b in pairwise(fine_rates)] == pytest.approx(
        [fine_rates[1] / fine_rates[0]] * (len(fine_rates) - 1)
    )
    assert len(job.moves) <= 100 and job.weight == 0
    assert finder.rates == rates(fine_rates) and history.lr == rates(job.moves)
    assert finder.losses == pytest.approx([compute_valley_loss(rate) for rate in fine_rates])
    assert finder.suggestion == pytest.approx(VALLEY_UPPER_EDGE / 2.3, rel=0.15) and finder.reason is None
    assert [(each.step, each.old, each.new) for each in history.changes] == [
        (coarse_steps, 0.1, 0.1),
        (len(job.moves), 0.1, 0.1),
    ]
    assert f"{finder.suggestion:.2g}" in history.changes[-1].cause and history.stop.cause == "LRFinder"


def test_optimizer_with_state_gets_larger_margin():
    optimizer = optimizers.SGD([w := optimizers.Parameter(np.zeros(1))], 1.0, momentum=0.9)
    finder = LRFinder()
    hook = LoopHook(optimizer, [finder])
    for _ in zip(hook.steps(), range(101), strict=False):
        w.grad = np.ones(1)
        optimizer.step()
        hook.step_end(compute_valley_loss(hook.lr))
    assert finder.suggestion == pytest.approx(VALLEY_UPPER_EDGE / 5.6, rel=0.15)


@pytest.mark.parametrize(("scale", "offset"), [(1e-9, 0), (1e9, 0), (1, -50), (1, -1.5), (3, 1e3)])
def test_suggestion_is_invariant_to_loss_scale_sign_and_offset(scale, offset):
    moved = run_sweep(lambda rate: scale * compute_valley_loss(rate) + offset)[0]
    assert moved.suggestion == pytest.approx(run_sweep(compute_valley_loss)[0].suggestion)


@pytest.mark.parametrize("shift", [1e-4, 1e3])
def test_suggestion_scales_with_valley(shift):
    assert run_sweep(lambda rate: compute_valley_loss(rate / shift))[0].suggestion == pytest.approx(
        shift * VALLEY_UPPER_EDGE / 2.3, rel=0.15
    )


@pytest.mark.parametrize("beyond", [math.nan, math.inf, 2.0])
def test_sweep_handles_nonfinite_or_bounded_loss(beyond):
    finder, job = run_sweep(lambda rate: compute_valley_loss(rate) if rate < 0.5 else beyond)
    assert finder.suggestion == pytest.approx(VALLEY_UPPER_EDGE / 2.3, rel=0.15)
    assert all(map(math.isfinite, finder.losses)) and job.weight == 0


@pytest.mark.parametrize(
    ("get_loss", "job", "reason"),
    [
        (lambda rate: 0.3, {}, "did not fall"),
        (lambda rate: 1 + rate, {}, "did not fall"),
        (lambda rate: math.nan, {}, "no step gave a finite loss"),
        (compute_valley_loss, {"steps": 8}, "more steps"),
        (compute_valley_loss, {"steps": 1}, "more steps"),
    ],
)
def test_missing_suggestion_has_reason(get_loss, job, reason, caplog):
    finder, job = run_sweep(get_loss, **job)
    assert finder.suggestion is None and reason in finder.reason and reason in caplog.text
    assert job.weight == 0 and len(job.moves) <= 100


def test_single_spike_ends_sweep():
    finder, job = run_sweep(
        lambda rate: compute_valley_loss(rate) if rate < 0.5 else 500 if rate < 2 else 2.5
    )
    assert max(job.moves) < 2 and finder.suggestion == pytest.approx(VALLEY_UPPER_EDGE / 2.3, rel=0.15)


def test_decrease_in_first_steps_of_fine_sweep_counts():
    def loss(done, batch):
        return 100.0 if landscape.ctx.lr > 0.5 else 0.5 if done and landscape.ctx.progress.steps > 18 else 1.0

    landscape = LossLandscape(None)
    finder = LRFinder()
    run("numpy", [landscape, finder], loss=loss, epochs=1, batches=100)
    assert finder.losses[0] == 1 and finder.losses[3] == 0.5 and finder.suggestion is not None


def test_second_valley_is_ignored():
    finder = run_sweep(lambda rate: 1.2 if 0.12 < rate < 0.5 else compute_valley_loss(rate))[0]
    assert max(finder.rates) > 0.25 and finder.suggestion == pytest.approx(VALLEY_UPPER_EDGE / 2.3, rel=0.15)


def test_valley_without_upper_edge_is_measured_from_lower_edge():
    finder = run_sweep(lambda rate: 2.0 if rate < 1e-3 else 1.0, finder=LRFinder(min_lr=2e-4, max_lr=1))[0]
    assert finder.suggestion == pytest.approx(1e-3 * 40 / 2.3, rel=0.15)


def test_noise_rarely_gives_suggestion():
    noise = random.Random(0)
    found = [run_sweep(lambda rate: noise.gauss(0, 1))[0].suggestion for _ in range(40)]
    assert found.count(None) >= 36


def test_sweep_respects_run_length_and_bounds():
    finder, job = run_sweep(compute_valley_loss, epochs=1, batches=60)
    assert len(job.moves) <= 60 and finder.suggestion == pytest.approx(VALLEY_UPPER_EDGE / 2.3, rel=0.3)
    finder, job = run_sweep(compute_valley_loss, finder=LRFinder(31, min_lr=1e-4, max_lr=0.1))
    assert job.moves == rates(10 ** (step / 10 - 4) for step in range(31))


@pytest.mark.parametrize("host", ["lightning", "hapi", "torch"])
def test_training_callbacks_are_excluded_and_reusable(host, tmp_path):
    others = [LRScheduler(schedules.cosine()), Checkpoint(tmp_path / "run", every="1 step"), StopOnNaN()]
    others += [EarlyStopping("val_loss", patience=1), Rollback()]
    job = run_sweep(compute_valley_loss, host, others=others, val=lambda done: 1.0, epochs=10, batches=10)[1]
    assert job.moves == rates(run_sweep(compute_valley_loss)[1].moves) and not (tmp_path / "run").exists()
    job = run(host, others, val=lambda done: -done, epochs=1)
    assert job.moves == rates(0.1 * cosine(step, 4) for step in range(4))


@pytest.mark.parametrize("ending", ["finished", "error", "break", "only step_end"])
def test_weights_optimizer_and_random_state_are_restored(ending):
    net, optimizer = create_network()
    apply_update(net, optimizer)
    before = capture_state(net, optimizer)
    finder = LRFinder()
    hook = LoopHook(optimizer, [finder, ParamScheduler("beta1", schedules.linear())], steps=500, model=net)

    def train():
        for step in range(101) if ending == "only step_end" else hook.steps():
            hook.step_end(apply_update(net, optimizer))
            if step == 40 and ending == "error":
                raise Killed
            if hook.should_stop if ending == "only step_end" else (step == 40 and ending == "break"):
                break

    with pytest.raises(Killed) if ending == "error" else nullcontext():
        train()
    assert capture_state(net, optimizer) == before
    assert (finder.suggestion is None) == (finder.reason is not None) == (ending in ("error", "break"))


def test_suggestion_trains_network_and_groups_keep_ratio():
    net, optimizer = create_network(torch.optim.SGD, momentum=0.9)
    finder = LRFinder()
    hook = LoopHook(optimizer, [finder], steps=100, model=net)
    for _ in hook.steps():
        assert [group["lr"] for group in optimizer.param_groups] == rates([hook.lr / 3, hook.lr])
        hook.step_end(apply_update(net, optimizer))
    hook = LoopHook(optimizer, [LRScheduler(schedules.cosine())], steps=60, model=net, lr=finder.suggestion)
    assert hook.lr == pytest.approx(finder.suggestion)
    losses = []
    for _ in hook.steps():
        losses.append(apply_update(net, optimizer).item())
        hook.step_end(losses[-1])
    assert np.mean(losses[-10:]) < losses[0] / 4


def test_lightning_may_postpone_stop():
    from host_lightning import lightning_fit
    from hosts import Job

    from epochend.callbacks import LightningCallback

    finder = LRFinder()
    landscape = LossLandscape(compute_valley_loss)
    job = Job(loss=landscape, epochs=3, batches=60)
    lightning_fit(job, [LightningCallback([landscape, finder])], min_epochs=2)
    assert (
        len(job.moves) >= 120
        and job.weight == 0
        and finder.suggestion == run_sweep(compute_valley_loss)[0].suggestion
    )


def test_reused_finder_resets_and_plots(tmp_path):
    finder = run_sweep(compute_valley_loss)[0]
    (axes,) = finder.plot(tmp_path / "curve.png").axes
    assert list(axes.lines[0].get_ydata()) == finder.losses and axes.get_xscale() == "log"
    assert axes.lines[-1].get_xdata()[0] == finder.suggestion and (tmp_path / "curve.png").stat().st_size
    assert run_sweep(lambda rate: 1.0, finder=finder)[0].suggestion is None and set(finder.losses) == {1.0}


def test_invalid_input_is_rejected_before_first_update():
    for options, message in [
        ({"steps": 5}, "20 or more"),
        ({"min_lr": 0}, "above 0"),
        ({"max_lr": -1}, "max_lr"),
    ]:
        with pytest.raises(ValueError, match=message):
            LRFinder(**options)
    with pytest.raises(RuntimeError, match="no sweep has run"):
        LRFinder().plot()
    with pytest.raises(ValueError, match="which is 0"):
        run_sweep(compute_valley_loss, lr=0.0)
    with pytest.raises(ValueError, match="run of its own"):
        run_sweep(compute_valley_loss, others=[LRFinder()])
    _, optimizer = create_network()
    torch.optim.lr_scheduler.StepLR(optimizer, 1)
    with pytest.raises(ValueError, match="Leave it out"):
        LoopHook(optimizer, [LRFinder()], steps=100).begin()
