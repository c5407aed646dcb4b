"""The gradient norm, clipping and skipping on two ranks, against one process with all the data."""

import pytest
import torch
from small_net import adamw, loss_of, network, score
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, ShardingStrategy, fully_shard
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.nn.parallel import DistributedDataParallel

from epochend.callbacks import Checkpoint, LoopHook
from epochend.core import SKIP_UPDATE, Callback

MAX_NORM = 0.1
SKIPPED_STEP = 1


class Clipper(Callback):
    def __init__(self):
        self.norms = []

    def before_update(self, ctx):
        self.norms.append(ctx.grad_norm)
        ctx.session.scale_gradients(MAX_NORM / (ctx.grad_norm + 1e-6))
        return SKIP_UPDATE if ctx.step == SKIPPED_STEP and ctx.rank == 1 else None


def create_model(kind):
    if kind in ("fully_shard", "replicated mesh", "two optimizers"):
        shape = (2, 1) if kind == "replicated mesh" else (1, 2)
        model = network()
        fully_shard(model, mesh=init_device_mesh("cpu", shape, mesh_dim_names=("replicate", "shard")))
        return model
    if kind.startswith("flat"):
        strategy = ShardingStrategy.NO_SHARD if kind == "flat unsharded" else ShardingStrategy.FULL_SHARD
        return FullyShardedDataParallel(
            network(),
            device_id=torch.device("cpu"),
            use_orig_params=kind == "flat original",
            sharding_strategy=strategy,
        )
    return DistributedDataParallel(network())


def train_in_one_process():
    model = network()
    optimizer = adamw(model, eps=0.1)
    norms = []
    for step in range(4):
        optimizer.zero_grad()
        loss_of(model, step).backward()
        norms.append(torch.nn.utils.clip_grad_norm_(model.parameters(), MAX_NORM).item())
        if step != SKIPPED_STEP:
            optimizer.step()
    return [*norms, score(model, 0)]


@pytest.mark.parametrize(
    "kind",
    [
        "ddp",
        "zero",
        "fully_shard",
        "replicated mesh",
        "two optimizers",
        "flat",
        "flat original",
        "flat unsharded",
    ],
)
def test_norm_is_global_and_one_rank_skips_for_all(kind, rank):
    model = create_model(kind)
    if kind == "zero":
        members = [adamw(model, ZeroRedundancyOptimizer, optimizer_class=torch.optim.AdamW, eps=0.1)]
    elif kind == "two optimizers":
        members = [adamw(model[0], eps=0.1), adamw(model[2], eps=0.1)]
    else:
        members = [adamw(model, eps=0.1)]
    clipper = Clipper()
    hook = LoopHook(members, [clipper], steps=4, model=model)
    for step in hook.steps():
        loss_of(model, step, rank, 2).backward()
        for optimizer in members:
            optimizer.step()
            optimizer.zero_grad()
        hook.step_end()
    assert [*clipper.norms, score(model, 0)] == pytest.approx(train_in_one_process(), rel=1e-9)


@pytest.mark.parametrize("kind", ["ddp", "fully_shard"])
def test_two_optimizers_resume(kind, rank):
    def train(**options):
        model = create_model(kind)
        parameters = list(model.parameters())
        members = [torch.optim.SGD(parameters[:2], 0.1, 0.9), torch.optim.AdamW(parameters[2:], 0.01)]
        hook = LoopHook(members, steps=4, model=model, **options)
        for step in hook.steps():
            loss_of(model, step, rank, 2).backward()
            for optimizer in members:
                optimizer.step()
                optimizer.zero_grad()
            if step == 3:  # before the step is reported, so that the latest checkpoint is that of step 2
                return score(model, 0)
            hook.step_end()

    expected = train(callbacks=[Checkpoint("run", "2 steps")])
    assert train(resume=Checkpoint.latest("run")) == expected
