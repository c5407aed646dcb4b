"""Optimizer steps that are captured in a CUDA graph, or compiled for the device."""

import math
from functools import partial

import pytest
import torch
from hosts import cosine
from on_gpu import (
    GPU,
    capture_graph,
    create_batches,
    create_network,
    detect_waits,
    needs_gpu,
    read_weights,
    update_weights,
)
from torch._dynamo.testing import CompileCounterWithBackend

from epochend.callbacks import Checkpoint, LoopHook, LRScheduler, ReduceOnPlateau, Rollback
from epochend.core import schedules

pytestmark = needs_gpu
OPTIMIZERS = {
    "Adam": (torch.optim.Adam, {"capturable": True}),
    "fused Adam": (torch.optim.Adam, {"capturable": True, "fused": True}),
    "fused SGD": (torch.optim.SGD, {"fused": True}),
}


def create_rate(value=0.1):
    return torch.tensor(value, device=GPU)


@pytest.mark.parametrize("name", OPTIMIZERS)
@pytest.mark.parametrize("hook_first", [True, False])
def test_graph_follows_schedule_cut_and_resume(name, hook_first):
    """Every gradient is 1, so under Adam too the weight moves by the rate."""

    def train(resume=None):
        weight, (kind, options) = torch.nn.Parameter(torch.zeros(1, device=GPU)), OPTIMIZERS[name]
        optimizer, weight.grad = kind([weight], create_rate(), **options), torch.ones_like(weight)
        callbacks = [LRScheduler(schedules.cosine(warmup="3 steps")), ReduceOnPlateau("val_loss", 0.5, 1)]
        graph = None if hook_first or resume else capture_graph(optimizer.step)
        hook = LoopHook(optimizer, [*callbacks, Checkpoint("run", "7 steps")], steps=12, resume=resume)
        graph, moves = graph or capture_graph(optimizer.step), []
        for step in hook.steps():
            before = weight.item()
            graph.replay()
            moves.append(before - weight.item())
            hook.step_end()
            if step in (2, 4):
                hook.eval_end({"val_loss": 1.0})
        return moves

    expected = [0.1 * cosine(step, 12, warmup=3) * (0.5 if step > 4 else 1) for step in range(12)]
    assert train() == pytest.approx(expected, rel=1e-3)
    Checkpoint.latest("run").unlink()
    assert train(Checkpoint.latest("run")) == pytest.approx(expected[7:], rel=1e-3)


@pytest.mark.parametrize("hook_first", [True, False])
def test_graph_that_would_freeze_a_float_rate_is_rejected(hook_first):
    weight = torch.nn.Parameter(torch.zeros(1, device=GPU))
    weight.grad = torch.ones_like(weight)
    optimizer = torch.optim.SGD([weight], 0.1)
    graphs = [] if hook_first else [capture_graph(optimizer.step)]
    with pytest.raises(ValueError, match="CUDA graph"):
        LoopHook(optimizer, [LRScheduler(schedules.cosine())], steps=12).begin()
        graphs.append(capture_graph(optimizer.step) if hook_first else None)


def create_one_cycle(**options):
    return [LRScheduler(schedules.get("OneCycleLR", max_lr=0.1, total_steps=12, interval="step", **options))]


def train_with_torch_one_cycle(kind=torch.optim.AdamW, **options):
    model = create_network()
    optimizer = kind(model.parameters())
    scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.1, total_steps=12, **options)
    for batch in create_batches(12):
        update_weights(model, optimizer, batch)
        scheduler.step()
    return pytest.approx(read_weights(model), abs=1e-4)


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_captured_step_follows_schedule_with_no_wait_and_resumes_into_its_graph(name):
    kind, options = OPTIMIZERS[name]
    kind = partial(kind, momentum=0.5) if kind is torch.optim.SGD else kind

    def train(resume=None):
        model, data = create_network(), create_batches(12)
        optimizer, batch = kind(model.parameters(), create_rate(0.1 / 25), **options), data[0].clone()
        graph = capture_graph(
            lambda: update_weights(model, optimizer, batch)
        )  # its warm-up is a new run's first step
        callbacks = [*create_one_cycle(cycle_momentum=False), Checkpoint("run", "7 steps")]
        hook = LoopHook(optimizer, callbacks, steps=12, model=model, resume=resume)
        for step in hook.steps():
            with detect_waits("default" if step in (6, 11) else "error"):  # a save has to wait
                if step:
                    batch.copy_(data[step])
                    graph.replay()
                hook.step_end()
        return read_weights(model)

    assert (expected := train()) == train_with_torch_one_cycle(kind, cycle_momentum=False)
    Checkpoint.latest("run").unlink()
    assert train(Checkpoint.latest("run")) == expected


@pytest.mark.parametrize("device", [GPU, "cpu"])
def test_compiled_step_follows_one_cycle_with_one_compile_and_no_wait(device):
    torch._dynamo.reset()
    model, counter = create_network(), CompileCounterWithBackend("inductor")
    optimizer = torch.optim.AdamW(model.parameters(), torch.tensor(0.1, device=device))
    optimizer.step = torch.compile(optimizer.step, backend=counter)
    hook = LoopHook(optimizer, create_one_cycle(), steps=12)
    for batch in hook.batches(create_batches(12)):
        with detect_waits("error" if hook.step else "default"):
            hook.step_end(update_weights(model, optimizer, batch))
    assert counter.frame_count == 1
    assert read_weights(model) == train_with_torch_one_cycle()


def test_scheduled_momentum_adds_no_wait_to_a_step_that_is_not_compiled():
    def count_waits(callbacks):
        model, data = create_network(), create_batches(12)
        optimizer = torch.optim.AdamW(model.parameters(), create_rate())
        hook = LoopHook(optimizer, callbacks, steps=12)
        with detect_waits("warn") as waits:
            for step in hook.steps():
                hook.step_end(update_weights(model, optimizer, data[step]))
        return waits()

    assert count_waits(create_one_cycle()) == count_waits(create_one_cycle(cycle_momentum=False))


@pytest.mark.parametrize("name", ["Adam", "NAdam", "RAdam", "Adamax", "Adadelta", "RMSprop", "SGD"])
@pytest.mark.parametrize(("nan_step", "kept"), [(9, 0), (29, 25)])
def test_graph_continues_from_rollback(name, nan_step, kept):
    """The snapshot of step 0 is from before the optimizer had a state."""
    model, plain, data = create_network(), create_network(), create_batches(40)
    data[nan_step] = math.nan
    options = {"momentum": 0.5, "fused": True} if name == "SGD" else {"capturable": True}
    kind = partial(getattr(torch.optim, name), **options)
    optimizer, batch, loss = kind(model.parameters(), create_rate(0.01)), data[0].clone(), create_rate()
    hook = LoopHook(optimizer, [Rollback()], steps=40, model=model)
    hook.begin()
    graph = capture_graph(lambda: loss.copy_(update_weights(model, optimizer, batch)))
    hook.step_end(loss)
    for step in hook.steps():
        batch.copy_(data[step])
        graph.replay()
        hook.step_end(loss)
    optimizer = kind(plain.parameters(), create_rate(0.01))
    for each in [*data[:kept], *data[nan_step + 1 :]]:
        update_weights(plain, optimizer, each)
    assert read_weights(model) == pytest.approx(read_weights(plain), abs=1e-5)
