"""Resumes, mixed precision and snapshots with the model on a device."""

import math
from pathlib import Path

import lightning
import pytest
import torch
from host_lightning import lightning_fit, trainer
from hosts import Job, rates
from on_gpu import (
    GPU,
    compute_loss,
    create_batches,
    create_network,
    detect_waits,
    needs_gpu,
    read_weights,
    update_weights,
)
from reference_job import JOB, callbacks, expected

from epochend.callbacks import Checkpoint, LightningCallback, LoopHook, LRFinder, LRScheduler, Rollback
from epochend.core import schedules

pytestmark = needs_gpu


def test_reference_job_under_lightning_resumes_from_every_step():
    def train(resume=None):
        adapter = LightningCallback([*callbacks(), Checkpoint("run", "1 step", keep=None)])
        lightning_fit(job := Job(**JOB, resume=resume), [adapter], accelerator=GPU, devices=1)
        return job.moves

    assert train() == rates(expected())
    saved = sorted(Path("run").rename("first").glob("step-*"))
    assert len(saved) == 21
    for step, path in enumerate(saved, 1):
        assert train(path) == rates(expected()[step:])
        if Path("run").exists():
            Path("run").rename(f"from-{step}")


@pytest.mark.parametrize("fused", [True, False])
def test_mixed_precision_run_with_dropout_resumes_to_the_same_weights(fused):
    def train(resume=None):
        model, data, scaler, guard = (
            create_network(0.5),
            create_batches(60),
            torch.amp.GradScaler(GPU, 2.0**20),
            Rollback(),
        )
        optimizer = torch.optim.AdamW(
            model.parameters(), torch.tensor(0.01, device=GPU) if fused else 0.01, fused=fused
        )
        callback_list = [LRScheduler(schedules.cosine(warmup="5%")), guard, Checkpoint("run", "35 steps")]
        hook = LoopHook(
            optimizer, callback_list, steps=60, model=model, state={"scaler": scaler}, resume=resume
        )
        for step in hook.steps():
            with torch.autocast(GPU, torch.float16):
                loss = compute_loss(model, data[step]) * (math.inf if step == 42 else 1)
            optimizer.zero_grad()
            scaler.scale(loss).backward()
            scaler.step(optimizer)
            scaler.update()
            hook.step_end(loss)
        assert guard.incidents == 0 and scaler.get_scale() < 2**19
        return read_weights(model)

    uninterrupted = train()
    Checkpoint.latest("run").unlink()
    assert train(Checkpoint.latest("run")) == uninterrupted


@pytest.mark.parametrize(("first", "second"), [(GPU, "cpu"), ("cpu", GPU)])
def test_run_resumes_on_another_device(first, second):
    def train(device, resume=None):
        model, data = create_network(device=device), create_batches(12, device)
        optimizer = torch.optim.AdamW(model.parameters(), torch.tensor(0.01, device=device), foreach=False)
        curve = LRScheduler(schedules.get("OneCycleLR", max_lr=0.1, total_steps=12, interval="step"))
        hook = LoopHook(
            optimizer, [curve, Checkpoint("run", "7 steps")], steps=12, model=model, resume=resume
        )
        for step in hook.steps():
            hook.step_end(update_weights(model, optimizer, data[step]))
        return read_weights(model)

    uninterrupted = train(first)
    Checkpoint.latest("run").unlink()
    assert train(second, Checkpoint.latest("run")) == pytest.approx(uninterrupted, abs=1e-4)


def test_sweep_leaves_the_weights_and_the_devices_random_state_as_they_were():
    def train(*finders):
        model, data = create_network(0.1), create_batches(100)
        optimizer = torch.optim.Adam(model.parameters(), 0.01)
        for callback_list, steps in [*(([each], 100) for each in finders), ([], 5)]:
            hook = LoopHook(optimizer, callback_list, steps=steps, model=model)
            for step in hook.steps():
                hook.step_end(update_weights(model, optimizer, data[step]))
        return read_weights(model)

    assert train(finder := LRFinder()) == train()
    assert 0.003 < finder.suggestion < 1


@pytest.mark.parametrize("options", [{}, {"fused": True}, {"capturable": True}], ids=str)
def test_snapshot_takes_no_device_memory_and_restores_a_state_that_needs_no_wait(options):
    model, data = create_network(), create_batches(2)
    optimizer = torch.optim.Adam(model.parameters(), 0.01, **options)
    session = LoopHook(optimizer, [], steps=9, model=model).ctx.session
    update_weights(model, optimizer, data[0])
    used = torch.cuda.memory_allocated()
    snapshot = session.snapshot(random=True)
    assert torch.cuda.memory_allocated() <= used
    update_weights(model, optimizer, data[1])
    after = read_weights(model)
    optimizer.state.clear()
    session.restore(snapshot)
    with detect_waits("error"):
        update_weights(model, optimizer, data[1])
    assert read_weights(model) == after


class OverflowingModule(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.net, self.data = create_network(), create_batches(50)

    def training_step(self, index, _):
        return compute_loss(self.net, self.data[index]) * (math.inf if index == 33 else 1)

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), 0.01)


@pytest.mark.parametrize(("precision", "incidents"), [("16-mixed", 0), ("bf16-mixed", 1), ("bf16-true", 1)])
def test_lightning_rolls_back_an_overflow_unless_a_scaler_skipped_it(precision, incidents):
    guard, module = Rollback(), OverflowingModule()
    module.data = module.data.bfloat16() if precision == "bf16-true" else module.data
    adapter = LightningCallback([guard, Checkpoint("run")])
    trainer(Job(epochs=1), [adapter], accelerator=GPU, devices=1, precision=precision).fit(module, range(50))
    assert guard.incidents == incidents and all(map(math.isfinite, read_weights(module)))
