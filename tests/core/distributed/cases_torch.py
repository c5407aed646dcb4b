"""Hand-written torch loops on two ranks: DDP, sharding and wrappers."""

import copy
import math
import os
import pickle
import shutil
import time
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from accelerate import Accelerator
from hosts import cosine, rates, run
from lightning import Fabric
from small_net import STEPS, adamw, by_hand, loss_of, network, score, train
from torch.distributed.algorithms.model_averaging.averagers import PeriodicModelAverager
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from torch.distributed.optim import PostLocalSGDOptimizer, ZeroRedundancyOptimizer
from torch.nn.parallel import DistributedDataParallel

from epochend.callbacks import (
    EMA,
    AccuracyMonitor,
    Checkpoint,
    EarlyStopping,
    History,
    LambdaCallback,
    LoopHook,
    LRScheduler,
    Rollback,
)
from epochend.callbacks.checkpointing.state_reader import read_states
from epochend.core import TrainingAborted, schedules
from epochend.core.backends.torch import communicator as torch_ranks
from epochend.core.distributed import watchdog

EXPECTED_LOSSES = by_hand()


@pytest.fixture(scope="module")
def mesh():
    return init_device_mesh("cpu", (2,))


def create_sharded_model(mesh):
    model = network()
    for module in (model[0], model):
        fully_shard(module, mesh=mesh)
    return model


def create_flat_model(**options):
    return FullyShardedDataParallel(network(), device_id=torch.device("cpu"), **options)


def create_zero_optimizer(model, **options):
    return adamw(model, ZeroRedundancyOptimizer, optimizer_class=torch.optim.AdamW, **options)


def build_setup(kind, mesh):
    """A model, its optimizer, and options of `train`."""
    if kind == "accelerate":
        accelerator, model = Accelerator(cpu=True), network()
        return *accelerator.prepare(model, adamw(model)), {"backward": accelerator.backward}
    if kind == "fabric":
        fabric, model = Fabric(accelerator="cpu", strategy="ddp", devices=2), network()
        fabric.launch()
        return *fabric.setup(model, create_zero_optimizer(model)), {"backward": fabric.backward}
    if kind in ("fully_shard", "flat", "flat_original"):
        model = (
            create_sharded_model(mesh)
            if kind == "fully_shard"
            else create_flat_model(use_orig_params=kind != "flat")
        )
        return model, adamw(model), {}
    model = DistributedDataParallel(network())
    if kind == "local_sgd":
        return model, PostLocalSGDOptimizer(adamw(model), PeriodicModelAverager(period=4)), {}
    return model, create_zero_optimizer(model) if kind == "zero" else adamw(model), {}


KINDS = ["ddp", "zero", "local_sgd", "fully_shard", "flat", "flat_original", "accelerate", "fabric"]


@pytest.mark.parametrize("kind", KINDS)
def test_trains_and_resumes(kind, rank, mesh):
    """Rank 0 alone validates. The directory "half" is left for one rank to resume."""

    def run_job(directory, **options):
        model, optimizer, more = build_setup(kind, mesh)
        return train(
            model, optimizer, [Checkpoint(directory, "7 steps")], rank=rank, size=2, **more, **options
        )

    assert run_job("half", until=9)[:9] == rates(EXPECTED_LOSSES[:9])
    latest = Checkpoint.latest("half")
    assert latest.suffix == (".dcp" if kind.startswith(("fully", "flat")) else ".pt")
    assert run_job("rest", resume=latest) == rates(EXPECTED_LOSSES[7:])


def test_accelerate_does_not_run_a_curve_faster_on_two_ranks():
    accelerator, model, moves = Accelerator(cpu=True), torch.nn.Linear(1, 1, bias=False).double(), []
    weight, data = model.weight, torch.utils.data.DataLoader(torch.ones(16, 1, dtype=torch.float64))
    model, optimizer, data = accelerator.prepare(model, torch.optim.SGD([weight], 0.1), data)
    hook = LoopHook(optimizer, [LRScheduler(schedules.cosine())], epochs=1, steps_per_epoch=len(data))
    for batch in hook.batches(data):
        before = weight.item()
        accelerator.backward(model(batch).sum())
        optimizer.step()
        optimizer.zero_grad()
        hook.step_end()
        moves.append(before - weight.item())
    assert moves == rates(0.1 * cosine(step, 8) for step in range(8))


def test_sharded_run_saved_before_its_first_update_resumes_exactly(rank, mesh):
    model = create_sharded_model(mesh)
    optimizer = adamw(model)
    LoopHook(optimizer, [Checkpoint("saved", "1 step")], steps=STEPS, model=model).end()
    assert not optimizer.state
    model = create_sharded_model(mesh)
    assert train(model, adamw(model), rank=rank, size=2, resume=Checkpoint.latest("saved")) == rates(
        EXPECTED_LOSSES
    )


def test_sharded_checkpoint_holds_further_sharded_state_and_added_groups(rank, mesh):
    def run_job(**options):
        model, average = create_sharded_model(mesh), create_sharded_model(mesh)
        optimizer = torch.optim.SGD(model[2].parameters(), 0.1, momentum=0.9)
        saver = Checkpoint("saved", "3 steps", keep=None)
        hook = LoopHook(optimizer, [saver], steps=5, model=model, state={"average": average}, **options)
        first = list(model[0].parameters())
        for step in hook.steps():
            if step == 1:
                optimizer.add_param_group({"params": first, "lr": 0.01})
            loss_of(model, step, rank, 2).backward()
            optimizer.step()
            model.zero_grad()
            for mean, weight in zip(average.parameters(), model.parameters(), strict=True):
                mean.detach().lerp_(weight.detach(), 0.5)
            hook.step_end()
        return [score(model, 0), score(average, 0)]

    expected = run_job()
    assert run_job(resume=next(Path("saved").glob("step-00000003*"))) == rates(expected)


@pytest.mark.parametrize("kind", ["zero", "fully_shard", "flat"])
def test_rollback_restores_every_ranks_part(kind, rank, mesh):
    def run_job(callbacks, batches):
        model, optimizer, _ = build_setup(kind, mesh)
        hook = LoopHook(optimizer, callbacks, steps=len(batches), model=model)
        for step in hook.steps():
            loss = loss_of(model, batches[step], rank, 2) * (
                math.nan if (batches[step], rank) == (4, 1) else 1
            )
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            hook.step_end(loss)
        return score(model, 0)

    assert run_job([Rollback("3 steps", check_every="1 step")], range(7)) == pytest.approx(
        run_job([], [0, 1, 2, 5, 6])
    )


@pytest.mark.parametrize("kind", ["ddp", "fully_shard", "flat", "flat_original"])
def test_weight_average_equals_that_of_one_rank_across_resume_and_rollback(kind, rank, mesh):
    def train_with_average(model, optimizer, callbacks, rank=0, size=1, **options):
        callbacks = [EMA("2 steps"), *callbacks]
        hook = LoopHook(optimizer, callbacks, steps=6, model=model, **options)
        scores = []
        for step in hook.steps():
            snapshot = hook.ctx.session.snapshot() if step == 4 else None
            loss_of(model, step, rank, size).backward()
            optimizer.step()
            optimizer.zero_grad()
            hook.step_end()
            if snapshot is not None:
                hook.ctx.session.restore(snapshot)
            with hook.evaluation():
                scores.append(score(model, 0))
            hook.eval_end({"val_loss": abs(hook.step - 3)})
        return [*scores, score(model, 1)]

    plain = network()
    expected = train_with_average(plain, adamw(plain), [])
    saver = Checkpoint("saved", "2 steps", keep=None, monitor="val_loss")
    assert train_with_average(*build_setup(kind, mesh)[:2], [saver], rank, 2) == rates(expected)
    best = Checkpoint.best("saved")
    assert train_with_average(*build_setup(kind, mesh)[:2], [], rank, 2, resume=best) == rates(expected[3:])
    plain = network()
    assert train_with_average(plain, adamw(plain), [], resume=best) == rates(expected[3:])
    if best.is_dir():
        dcp.load({"model": plain.state_dict()}, checkpoint_id=best, no_dist=True)
        assert score(plain, 0) == pytest.approx(expected[2])


def test_sharded_snapshots_and_checkpoints_omit_frozen_parameters(rank, mesh):
    def train_head(**options):
        model = network()
        model[0].requires_grad_(False)
        optimizer = adamw(fully_shard(model, mesh=mesh))
        return model, train(model, optimizer, rank=rank, size=2, **options)

    _, expected = train_head(more=[Checkpoint("saved", "7 steps", trainable_only=True)])
    path = next(Path("saved").glob("step-00000007*"))
    keys = dcp.FileSystemReader(path).read_metadata().state_dict_metadata
    assert "model.2.weight" in keys and not [key for key in keys if key.endswith("0.weight")]
    assert train_head(resume=path)[1] == rates(expected[7:])


@pytest.mark.parametrize("idle_step_count", [0, 4])
def test_sharded_run_with_two_optimizers_resumes(idle_step_count, rank, mesh):
    """With idle steps, the second optimizer has no state when the checkpoint is saved."""

    def run_job(**options):
        model = create_sharded_model(mesh)
        optimizers = [adamw(model[0]), adamw(model[2])]
        hook = LoopHook(optimizers, [Checkpoint("saved", "3 steps")], steps=6, model=model, **options)
        for step in hook.steps():
            loss_of(model, step, rank, 2).backward()
            if step < idle_step_count:
                optimizers[1].zero_grad()
            for optimizer in optimizers:
                optimizer.step()
            model.zero_grad()
            hook.step_end()
        return score(model, 0)

    expected = run_job()
    assert run_job(resume=next(Path("saved").glob("step-00000003*"))) == pytest.approx(expected, rel=1e-12)


def test_one_rank_can_check_a_sharded_state_alone(rank, mesh):
    model = create_sharded_model(mesh)
    session = LoopHook(adamw(model), steps=2, model=model).ctx.session
    expected = score(model, 0)  # the root module keeps its gathered parameters
    assert rank == 0 or session.is_state_finite()
    assert score(model, 0) == expected


def test_sharded_write_makes_no_collective_call_and_holds_its_own_step(rank, mesh):
    model = create_sharded_model(mesh)
    session = LoopHook(adamw(model), steps=2, model=model).ctx.session
    write = session.capture_checkpoint(copy=True)
    for parameter in model.parameters():
        parameter.detach().zero_()
    for writing_rank in range(2):
        if rank == writing_rank:
            result = write(Path("saved.dcp"))
        dist.barrier()
    results = session.gather(result)
    session.run_on_rank_zero(lambda: write.finalize(Path("saved.dcp"), results))
    LoopHook(adamw(model), steps=2, model=model, resume="saved.dcp")
    assert score(model, 0) == pytest.approx(score(network(), 0))


def test_sharded_checkpoint_is_torchs_own_format_and_runs_no_code(rank, mesh):
    class Payload:
        def __reduce__(self):
            return os.mkdir, ("ran",)

    model = create_sharded_model(mesh)
    LoopHook(adamw(model), [Checkpoint("saved", "1 step")], steps=2, model=model).end()
    copied = shutil.copytree(Checkpoint.latest("saved"), f"copy-{rank}.dcp")
    plain = {name: torch.zeros_like(value) for name, value in network().state_dict().items()}
    dcp.load({"model": plain}, checkpoint_id=copied, no_dist=True)
    torch.testing.assert_close(plain, dict(network().state_dict()))
    assert read_states(copied)["run"]["position"]["step"] == 0
    Path(copied, ".metadata").write_bytes(pickle.dumps(Payload()))
    with pytest.raises(ValueError, match="cannot be read"):
        LoopHook(adamw(model), steps=2, model=model, resume=copied)
    assert not os.path.exists("ran")


@pytest.mark.parametrize("kind", ["fully_shard", "flat", "zero"])
def test_persistent_snapshot_of_a_sharded_run_is_restored(kind, rank, mesh):
    """Flat moments are not saved, and ZeRO's only from rank 0. The others start afresh."""

    def run_job(**options):
        model, optimizer, _ = build_setup(kind, mesh)
        hook = LoopHook(optimizer, [Checkpoint("saved", "2 steps")], steps=4, model=model, **options)
        session = hook.ctx.session
        for step in hook.steps():
            if step == 1:
                session.persistent_snapshots["early"] = session.snapshot()
            if step == 3:
                session.restore(session.persistent_snapshots["early"])
                if not options and (kind == "flat" or (kind, rank) == ("zero", 1)):
                    getattr(optimizer, "optim", optimizer).state.clear()
            loss_of(model, step, rank, 2).backward()
            optimizer.step()
            optimizer.zero_grad()
            hook.step_end()
        return score(model, 0)

    expected = run_job()
    assert run_job(resume=next(Path("saved").glob("step-00000002*"))) == pytest.approx(expected, rel=1e-9)


def test_directory_that_the_ranks_do_not_share_is_rejected(rank, mesh, monkeypatch):
    Path(f"disk-{rank}").mkdir()
    monkeypatch.chdir(f"disk-{rank}")
    model = create_sharded_model(mesh)
    with pytest.raises((OSError, TrainingAborted), match=r"all ranks share|Another"):
        LoopHook(adamw(model), [Checkpoint("saved", "1 step")], steps=2, model=model).end()
    assert Checkpoint.latest("saved") is None


def test_sharded_checkpoint_of_another_model_does_not_fit(mesh):
    model = create_sharded_model(mesh)
    LoopHook(adamw(model), [Checkpoint("saved", "1 step")], steps=2, model=model).end()
    other = fully_shard(torch.nn.Sequential(torch.nn.Linear(5, 6), *network()[1:]).double(), mesh=mesh)
    with pytest.raises(ValueError, match="does not fit"):
        LoopHook(adamw(other), steps=2, model=other, resume=Checkpoint.latest("saved"))


def test_accuracy_counts_all_ranks_predictions_across_a_resume(rank):
    def run_job(**options):
        monitor = AccuracyMonitor(show=False)
        callbacks = [monitor, Checkpoint("saved", "1 step")]
        hook = LoopHook(adamw(network()), callbacks, epochs=1, steps_per_epoch=2, **options)
        for step in hook.steps():
            rows = 1 + 2 * rank * step
            hook.step_end(1.0, outputs=torch.eye(3)[:rows], labels=torch.zeros(rows))
        return monitor.accuracies

    assert run_job() == [4 / 6]
    assert run_job(resume=next(Path("saved").glob("step-00000001*"))) == [4 / 6]


def test_rank_0_may_save_the_state_alone(rank):
    def create_hook(optimizer):
        return LoopHook(optimizer, [LRScheduler(schedules.ramp(1, 0, "100 tokens")), History()], steps=4)

    hook = create_hook(adamw(network()))
    for step in hook.steps():
        hook.step_end(tokens=1 + 9 * rank)
        if (step, rank) == (1, 0):
            torch.save(hook.state_dict(), "state.pt")
    hook = create_hook(optimizer := adamw(network()))
    hook.load_state_dict(torch.load("state.pt"))
    assert optimizer.param_groups[0]["lr"] == pytest.approx(0.05 * (1 - 22 / 100))


def test_loop_that_all_ranks_leave_can_still_be_ended(rank):
    history = History()
    hook = LoopHook(adamw(network()), [history, Checkpoint("saved", "100 steps")], steps=9)
    for step in hook.steps():
        hook.step_end(float(rank))
        if step == 2:
            break
    hook.end()
    assert history.metrics == {"loss": [0.5]}
    assert Checkpoint.latest("saved").name.startswith("step-00000003")


def test_each_rank_restores_its_own_random_state(rank):
    def draw_numbers(**options):
        model = network()
        torch.manual_seed(rank)
        hook = LoopHook(adamw(model), [Checkpoint("saved", "2 steps")], steps=4, model=model, **options)
        return [(torch.rand(()).item(), hook.step_end())[0] for _ in hook.steps()]

    expected = draw_numbers()
    assert draw_numbers(resume=next(Path("saved").glob("step-00000002*"))) == expected[2:]


def test_exchanges_work_in_inference_mode(rank):
    history = History()
    hook = LoopHook(adamw(network()), [history], steps=1)
    with hook, torch.inference_mode():
        hook.eval_end({"val_loss": torch.tensor(1.0 + rank), f"only_{rank}": 7})
    assert history.metrics == {"val_loss": [1.5], "only_0": [7], "only_1": [7]}


# Set-ups that are rejected


def assert_rejected(model, optimizer, match, callback=None):
    with pytest.raises(ValueError, match=match):
        LoopHook(optimizer, [callback or Checkpoint("saved", "1 step")], steps=2, model=model).begin()


def test_checkpoint_that_would_lack_a_ranks_part_is_rejected(rank, mesh):
    assert_rejected(None, adamw(create_sharded_model(mesh)), "Give the hook model=")
    model = create_sharded_model(mesh)
    assert_rejected(model[0], adamw(model), "outermost module")
    model = create_flat_model()
    assert_rejected(model.module, adamw(model), "model=")
    assert_rejected(network(), adamw(network()), "none of the model's parameters")
    stage = network()[2 * rank]
    assert_rejected(stage, adamw(stage), "ranks differ in the parameters")
    assert not os.path.exists("saved")


def test_optimizer_that_steps_inside_backward_is_rejected():
    model = DistributedDataParallel(network())
    assert_rejected(
        model,
        create_zero_optimizer(model, overlap_with_ddp=True),
        "overlap_with_ddp",
        LRScheduler(schedules.cosine()),
    )


def test_unsharded_checkpoint_does_not_fit_a_sharded_model(mesh):
    model = network()
    LoopHook(adamw(model), [Checkpoint("saved", "1 step")], steps=2, model=model).end()
    model = create_sharded_model(mesh)
    with pytest.raises(ValueError, match="this model is sharded"):
        LoopHook(adamw(model), steps=2, model=model, resume=Checkpoint.latest("saved"))


def test_resume_on_one_rank_only_is_rejected(rank):
    run("torch", [Checkpoint("saved")], epochs=1)
    with pytest.raises(ValueError, match="step to start from: rank 0 has 4, and rank 1 has 0"):
        run("torch", [Checkpoint("saved")], resume=None if rank else Checkpoint.latest("saved"))


def test_validation_that_one_rank_does_not_report_is_an_error(rank):
    with pytest.raises(TrainingAborted, match=r"rank 0 has reached eval_end at step 4.*eval_end\(\{\}\)"):
        run("torch", [History()], val=None if rank else lambda done: 1.0)


def test_rank_0_logs_what_it_waits_for(rank, monkeypatch, caplog):
    monkeypatch.setattr(watchdog, "WAIT_WARNING_SECONDS", 0.01)
    with LoopHook(adamw(network()), [History()], steps=1) as hook:
        hook.step_end()
        if rank:
            wait_for("warned")
        else:
            monkeypatch.setattr(caplog.handler, "emit", lambda record: mark("in eval_end", record, "warned"))
        hook.eval_end({})
    assert os.path.exists("warned")


def mark(text, record, name):
    if text in record.getMessage():
        Path(name).touch()


def wait_for(name):
    for _ in range(3000):
        if not os.path.exists(name):
            time.sleep(0.01)


# A rank that fails


@pytest.mark.parametrize("failing", [0, 1])
@pytest.mark.parametrize("late", [False, True])
def test_error_in_the_loop_releases_the_other_rank(rank, failing, late, monkeypatch):
    """If the other rank is `late`, the failing one gives up waiting for it, and it still hears."""
    if late:
        monkeypatch.setattr(torch_ranks, "FAILURE_TIMEOUT", 0.05)
    hook = LoopHook(adamw(network()), [EarlyStopping("val_loss")], steps=4)
    with pytest.raises(ZeroDivisionError if rank == failing else TrainingAborted):
        for step in hook.steps():
            if step == 2 and rank == failing:
                raise ZeroDivisionError
            if step == 2 and late:
                wait_for("gone")
            hook.step_end()
    Path("gone").touch()
    assert run("torch", [History()], epochs=1).moves == rates([0.1] * 4)


@pytest.mark.parametrize("failing", [0, 1])
@pytest.mark.parametrize("kind", ["ddp", "fully_shard"])
def test_save_that_fails_on_one_rank_keeps_the_last_checkpoint(rank, failing, kind, mesh):
    class Counter:
        def state_dict(self):
            if (save_steps[-1:], rank) == ([6], failing):
                raise OSError("No space left on device")
            return {}

        load_state_dict = copy.copy

    save_steps = []
    recorder = LambdaCallback(before_checkpoint=lambda ctx: save_steps.append(ctx.step))
    callbacks = [Checkpoint("saved", "3 steps"), recorder]
    model, optimizer, _ = build_setup(kind, mesh)
    with pytest.raises(OSError if rank == failing else TrainingAborted):
        train(model, optimizer, callbacks, rank=rank, size=2, state={"count": Counter()})
    dist.barrier()
    assert [path.name[:13] for path in Path("saved").iterdir()] == ["step-00000003"]


@pytest.mark.parametrize(
    "create_callback", [History, lambda: LRScheduler(schedules.linear())], ids=["history", "curve"]
)
def test_rate_written_on_one_rank_is_an_error_by_the_next_exchange(rank, create_callback):
    optimizer = adamw(network())
    hook = LoopHook(optimizer, [create_callback()], steps=4)
    with pytest.raises(TrainingAborted, match="different learning rates"):
        for step in hook.steps():
            if (step, rank) == (2, 1):
                optimizer.param_groups[0]["lr"] = 0.001
            hook.step_end()


def test_rate_written_on_every_rank_is_adopted(rank):
    optimizer = adamw(network())
    hook = LoopHook(optimizer, [History()], steps=4)
    for step in hook.steps():
        hook.step_end()
        if step == 1:
            optimizer.param_groups[0]["lr"] = 0.001
            assert rank or hook.lr == 0.001  # rank 0 alone reads it early
            hook.eval_end({"val_loss": 1.0})
    assert hook.lr == 0.001
