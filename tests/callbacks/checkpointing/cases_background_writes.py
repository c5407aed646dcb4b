"""Two ranks write their shards in the background, and commit only when both have written."""

import errno
import threading
from pathlib import Path

import pytest
import torch
from operating import get_saved_step, get_step, list_saved_steps
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

from epochend.callbacks import Checkpoint, LoopHook
from epochend.callbacks.checkpointing.entries import select_checkpoint_names
from epochend.callbacks.checkpointing.stores import open_store, parse_location
from epochend.callbacks.checkpointing.stores.local import LocalStore
from epochend.callbacks.checkpointing.stores.remote import RemoteStore
from epochend.core import TrainingAborted


def train(directory, on_step=lambda step: None, sharded=True, **options):
    """Returns this rank's part of a weight that grows by 1 at every step."""
    model = torch.nn.Linear(1, 2, bias=False)
    torch.nn.init.zeros_(model.weight)
    if sharded:
        fully_shard(model, mesh=init_device_mesh("cpu", (2,)))
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    with LoopHook(optimizer, [Checkpoint(directory, "2 steps")], steps=6, model=model, **options) as hook:
        for step in hook.steps():
            model.weight.detach().add_(1)
            on_step(step)
            hook.step_end()
    return (model.weight.to_local() if sharded else model.weight)[0].item()


def run_before_each_write(monkeypatch, action):
    """Calls `action(name)` in the thread that is about to write this rank's part."""
    for store_class in (LocalStore, RemoteStore):

        def stage(store, name, original=store_class.stage):
            action(name)
            return original(store, name)

        monkeypatch.setattr(store_class, "stage", stage)


@pytest.mark.parametrize("protocol", ["", "local://"], ids=["path", "url"])
@pytest.mark.parametrize(("sharded", "slow_rank"), [(True, 1), (False, 0)])
def test_checkpoint_appears_when_the_slowest_rank_has_written(
    rank, monkeypatch, protocol, sharded, slow_rank
):
    location = f"{protocol}{Path.cwd()}/run"
    store = open_store(parse_location(location))
    may_write = threading.Event()
    observed = []

    def observe(step):
        if step == 2:
            observed.append(select_checkpoint_names(store.list_names()))
            torch.distributed.barrier()
            may_write.set()
            observed.append(get_saved_step(location))

    run_before_each_write(monkeypatch, lambda name: rank != slow_rank or may_write.wait(60))
    assert (train(location, observe, sharded), observed) == (6, [[], 2])
    first = min(select_checkpoint_names(store.list_names()))
    assert (get_step(first), train("resumed", sharded=sharded, resume=store.get_path(first))) == (2, 6)


@pytest.mark.parametrize("failing_rank", [0, 1])
def test_write_that_fails_on_one_rank_ends_both_and_commits_nothing(rank, monkeypatch, failing_rank):
    def fail_second_write(name):
        if (rank, get_step(name)) == (failing_rank, 4):
            raise OSError(errno.ENOSPC, "No space left on device")

    run_before_each_write(monkeypatch, fail_second_write)
    with pytest.raises((OSError, TrainingAborted), match="No space" if rank == failing_rank else "[Rr]ank"):
        train("run")
    torch.distributed.barrier()
    assert (list_saved_steps(), len(list(Path("run").iterdir()))) == ([2], 1)


def test_only_a_sharded_run_needs_a_shared_directory(rank):
    with pytest.raises(OSError, match="a directory that all ranks share"):
        train(f"disk-{rank}", lambda step: pytest.fail("The run was not rejected at begin."))
    train(f"disk-{rank}", sharded=False)
    assert list_saved_steps("disk-0") == [2, 4, 6]
