"""The guards and LRFinder on two ranks, of which only one sees the fault."""

import math

import pytest
import torch
from guarded import VALLEY_UPPER_EDGE, compute_valley_loss, run_scripted, run_sweep
from hosts import cosine, rates

from epochend.callbacks import Checkpoint, GradientGuard, LoopHook, LRFinder, LRScheduler, Rollback
from epochend.core import schedules


def gather(value):
    values = [None, None]
    torch.distributed.all_gather_object(values, value)
    return values


def train_ddp(rank, callbacks, input_scales):
    """Only rank 1 has faults, and only it reports a loss. Returns the parameters of both ranks."""
    torch.manual_seed(rank)
    net = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(2, 1))
    optimizer = torch.optim.Adam(net.parameters(), 0.01)
    hook = LoopHook(optimizer, callbacks, steps=50, model=net)
    for step in hook.steps():
        optimizer.zero_grad()
        loss = net(torch.randn(32, 2) * (input_scales.get(step, 1) if rank else 1)).square().mean()
        loss.backward()
        optimizer.step()
        hook.step_end(loss if rank else None)
    return gather(torch.nn.utils.parameters_to_vector(net.parameters()).tolist())


def test_ranks_restore_and_cut_at_same_steps(rank):
    job, changes = run_scripted("torch", [Rollback()], {32: math.nan, 41: 1000} if rank else {})
    assert job.moves == rates([1] * 50 + [0.1] * 50) and job.weight == pytest.approx(-5)
    assert [each.step for each in changes] == [40, 50]


def test_nan_from_one_rank_is_rolled_back_on_both(rank):
    first, second = train_ddp(rank, [rollback := Rollback()], {32: math.nan})
    assert rollback.incidents == 1 and all(map(math.isfinite, first)) and first == second


def test_faults_from_one_rank_are_skipped_and_clipped_on_both(rank):
    guard = GradientGuard()
    first, second = train_ddp(rank, [guard, rollback := Rollback()], {12: math.nan, 32: 1000})
    assert (guard.skip_count, guard.clip_count, rollback.incidents) == (1, 1, 0)
    assert all(map(math.isfinite, first)) and first == second


def test_resumed_ranks_restore_snapshot_from_before_checkpoint(rank):
    losses = {60: 2.2, 61: 3.4, 62: 6} if rank else {}
    run_scripted("torch", [Rollback(), Checkpoint("run", every="62 steps")], losses, kill_step=62)
    torch.distributed.barrier()
    job, _ = run_scripted("torch", [Rollback()], losses, resume=Checkpoint.latest("run"))
    assert job.weight == pytest.approx(-25 - 30)


@pytest.mark.parametrize("apply", [False, True])
def test_finder_uses_mean_loss(rank, apply):
    def get_loss(rate):
        return compute_valley_loss(rate) + (1 if rank else -1) * math.sin(1 / rate)

    expected, alone = run_sweep(compute_valley_loss, "torch")
    finder, job = run_sweep(get_loss, "torch", LRFinder(apply=apply), [LRScheduler(schedules.cosine())])
    steps = 200 - len(alone.moves) if apply else 0
    training = [finder.suggestion * cosine(step, steps) for step in range(steps)]
    assert job.moves == rates(alone.moves + training) and job.weight == pytest.approx(-sum(training))
    assert finder.suggestion == pytest.approx(expected.suggestion)
    assert finder.suggestion == pytest.approx(VALLEY_UPPER_EDGE / 2.3, rel=0.15)
