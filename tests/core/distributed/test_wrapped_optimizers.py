"""accelerate's and Fabric's optimizers and a gradient scaler, in one process."""

import math

import pytest
import torch
from accelerate import Accelerator
from accelerate.state import AcceleratorState, GradientState
from host_loops import torch_model
from hosts import Recorder, cosine, rates
from lightning import Fabric

from epochend.callbacks import AccuracyMonitor, Checkpoint, LoopHook, LRScheduler
from epochend.core import schedules


@pytest.fixture(autouse=True)
def _fresh_accelerate():
    yield
    AcceleratorState._reset_state(reset_partial_state=True)
    GradientState._reset_state()


def measure_move(model, update):
    before = model.w.item()
    update()
    return before - model.w.item()


def prepare_with_accelerate(callbacks, accumulate=1, **options):
    accelerator, model = Accelerator(cpu=True, gradient_accumulation_steps=accumulate), torch_model()
    made = model, torch.optim.SGD(model.parameters(), 0.1), torch.utils.data.DataLoader(range(6))
    model, optimizer, data = accelerator.prepare(*made)
    return accelerator, model, optimizer, data, LoopHook(optimizer, callbacks, model=model, **options)


@pytest.mark.parametrize("after_every_batch", [True, False])
def test_accelerate_counts_updates_however_often_step_end_is_called(after_every_batch):
    recorder, moves = Recorder(), []
    callbacks = [LRScheduler(schedules.cosine()), recorder]
    accelerator, model, optimizer, data, hook = prepare_with_accelerate(
        callbacks, 4, epochs=2, steps_per_epoch=2
    )
    for _ in hook.epochs():
        for batch in hook.batches(data):
            with accelerator.accumulate(model):
                model.w.grad = torch.ones_like(model.w)
                moves.append(measure_move(model, optimizer.step))
            if after_every_batch or accelerator.sync_gradients:
                hook.step_end(batch.double(), tokens=10)
    assert [move for move in moves if move] == rates(0.1 * cosine(step, 4) for step in range(4))
    assert recorder.of("step_end", "loss") == ([1.5, 4.5] if after_every_batch else [3, 5]) * 2
    assert hook.state_dict()["clocks"]["tokens"] == (120 if after_every_batch else 40)


def test_accelerates_accumulated_batches_all_count_for_accuracy():
    monitor = AccuracyMonitor(show=False)
    accelerator, model, _, data, hook = prepare_with_accelerate([monitor], 3, epochs=1)
    for _ in hook.epochs():
        for batch in hook.batches(data):
            with accelerator.accumulate(model):
                hook.step_end(1.0, outputs=torch.eye(6)[:1], labels=batch)
    assert monitor.accuracies == [1 / 6]


def test_accelerates_own_checkpoints_resume_inside_an_epoch():
    def go(resume):
        accelerator, model, optimizer, data, hook = prepare_with_accelerate(
            [LRScheduler(schedules.cosine())], steps=6
        )
        accelerator.register_for_checkpointing(hook)
        if resume:
            accelerator.load_state("saved")
        seen = []
        for batch in hook.batches(data):
            model.w.grad = torch.ones_like(model.w)
            seen.append((batch.item(), measure_move(model, optimizer.step)))
            hook.step_end()
            if hook.step == 2:
                accelerator.save_state("saved")
        return seen

    whole = go(resume=False)
    assert [move for _, move in whole] == rates(0.1 * cosine(step, 6) for step in range(6))
    assert go(resume=True) == whole[2:]


def test_fabrics_own_checkpoints_resume():
    def go(resume):
        fabric, model = Fabric(accelerator="cpu"), torch_model()
        model, optimizer = fabric.setup(model, torch.optim.SGD(model.parameters(), 0.1))
        hook, moves = LoopHook(optimizer, [LRScheduler(schedules.cosine())], steps=6, model=model), []
        state = {"model": model, "optimizer": optimizer, "hook": hook}
        if resume:
            fabric.load("saved.ckpt", state)
        for _ in hook.steps():
            fabric.backward(model.w * 1)
            moves.append(measure_move(model, optimizer.step))
            optimizer.zero_grad()
            hook.step_end()
            if hook.step == 2:
                fabric.save("saved.ckpt", state)
        return moves

    assert go(resume=False) == rates(0.1 * cosine(step, 6) for step in range(6))
    assert go(resume=True) == rates(0.1 * cosine(step, 6) for step in range(2, 6))


@pytest.mark.parametrize("library", ["accelerate", "fabric"])
def test_second_scheduler_is_seen_through_a_wrapper(library):
    optimizer = torch.optim.SGD(torch_model().parameters(), 0.1)
    torch.optim.lr_scheduler.StepLR(optimizer, 1)
    wrap = (
        Accelerator(cpu=True).prepare
        if library == "accelerate"
        else Fabric(accelerator="cpu").setup_optimizers
    )
    with pytest.raises(ValueError, match="second scheduler"):
        LoopHook(wrap(optimizer), [LRScheduler(schedules.cosine())], steps=4).begin()


def test_update_that_the_scaler_skips_counts_and_its_scale_is_resumed():
    def go(**options):
        model, scaler = torch_model().float(), torch.amp.GradScaler("cpu", init_scale=8)
        optimizer, moves = torch.optim.SGD(model.parameters(), 0.1), []
        callbacks = [LRScheduler(schedules.cosine()), Checkpoint("saved", "3 steps")]
        hook = LoopHook(optimizer, callbacks, steps=6, model=model, state={"scaler": scaler}, **options)
        for step in hook.steps():
            scaler.scale(model.w * (math.inf if step in (1, 4) else 1)).backward()
            moves.append(measure_move(model, lambda: scaler.step(optimizer)))
            scaler.update()
            optimizer.zero_grad()
            hook.step_end()
        return moves, scaler.get_scale()

    expected = [0 if step in (1, 4) else 0.1 * cosine(step, 6) for step in range(6)]
    assert go() == (pytest.approx(expected, abs=1e-7), 2)
    Checkpoint.latest("saved").unlink()
    assert go(resume=Checkpoint.latest("saved")) == (pytest.approx(expected[3:], abs=1e-7), 2)
