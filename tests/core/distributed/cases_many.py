"""Five ranks: enough for sums to pass through other ranks, in a tree that is not full."""

import math
import random

import pytest
import torch
from torch.nn.parallel import DistributedDataParallel

from epochend.callbacks import History, LambdaCallback, LoopHook
from epochend.core import TrainingAborted
from epochend.core.backends.torch import communicator as torch_communicator
from epochend.core.session import create_session

WORLD_SIZE = 5


def create_sgd(model=None):
    return torch.optim.SGD((model or torch.nn.Linear(1, 1)).parameters(), 0.1)


@pytest.mark.parametrize("count", [0, 1, 5, 6, 27, 28, 300])
def test_sums_are_correct_and_bitwise_equal_on_all_ranks(rank, count):
    session = create_session(create_sgd())
    table = [
        [random.Random(f"{index_of_rank} {index}").gauss(0, 1) for index in range(count)]
        for index_of_rank in range(5)
    ]
    means = session.mean(table[rank])
    assert means == pytest.approx([math.fsum(column) / 5 for column in zip(*table, strict=True)])
    assert session.gather(means) == [means] * 5


def test_values_of_any_size_are_gathered_in_order(rank):
    values = [None, b"\xff" * 100_001, {"a": -1.5}, "", list(range(7))]
    assert create_session(create_sgd()).gather(values[rank]) == values


@pytest.mark.parametrize("failing", [0, 2, 3])
def test_one_ranks_error_reaches_all(rank, failing):
    hook = LoopHook(create_sgd(), [LambdaCallback(step_end=lambda ctx: None if rank != failing else 1 / 0)])
    with pytest.raises(ZeroDivisionError if rank == failing else TrainingAborted):
        hook.step_end()


@pytest.mark.parametrize("failing", [0, 3])
def test_failure_reaches_all_ranks_after_its_timeout(rank, failing, monkeypatch):
    monkeypatch.setattr(torch_communicator, "FAILURE_TIMEOUT", 0.05)
    hook = LoopHook(create_sgd(), [History()])
    hook.step_end()
    if rank == failing:
        hook.close()
    torch.distributed.barrier()
    if rank != failing:
        with pytest.raises(TrainingAborted, match="Another rank failed"):
            hook.eval_end({})


def test_hook_created_before_the_process_group_is_rejected(monkeypatch):
    with monkeypatch.context() as before:
        before.setattr(torch.distributed, "is_initialized", lambda: False)
        hook = LoopHook(create_sgd(), [History()])
    with pytest.raises(ValueError, match="after init_process_group"):
        hook.begin()


def raise_during_gradient_reduction(rank):
    torch_communicator.FAILURE_TIMEOUT = 0.2
    model = DistributedDataParallel(torch.nn.Linear(1, 1))
    hook = LoopHook(create_sgd(model), [History()], steps=5)
    for step in hook.steps():
        if (step, rank) == (2, 3):
            raise ZeroDivisionError
        model(torch.ones(1)).backward()
        hook.step_end()
