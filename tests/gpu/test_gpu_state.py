"""Staging, weight averaging and the gradient guard with the model on a CUDA device."""

import gc
import math
from pathlib import Path

import pytest
import torch
from on_gpu import GPU, create_batches, create_network, detect_waits, needs_gpu, read_weights, update_weights
from state_models import assert_equal

from epochend.callbacks import EMA, Checkpoint, GradientGuard, LoopHook
from epochend.core.backends.staging import get_leaves

pytestmark = needs_gpu
DELAY_CYCLES = 200_000_000
"""About a tenth of a second, during which the host runs ahead of the device."""


def create_large_model(dtype=torch.float32):
    """Its first weight needs registered memory, and its other tensors come from torch's pinned allocator."""
    model = torch.nn.Sequential(torch.nn.Conv2d(256, 256, 3), torch.nn.BatchNorm2d(256))
    return model.to(GPU, dtype, memory_format=torch.channels_last)


def fill_state(model, value):
    for tensor in model.state_dict().values():
        tensor.fill_(value)


def create_session(model):
    return LoopHook(torch.optim.SGD(model.parameters(), 0.1), steps=9, model=model).ctx.session


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("uses_side_stream", [False, True])
def test_snapshot_is_ordered_between_writes_without_a_wait(dtype, uses_side_stream):
    model = create_large_model(dtype)
    session = create_session(model)
    old = session.snapshot()
    addresses = {each.data_ptr() for each in old["weights"].values()}
    torch.cuda.synchronize()
    torch.cuda.reset_peak_memory_stats()
    allocated = torch.cuda.memory_allocated()
    with torch.cuda.stream(torch.cuda.Stream() if uses_side_stream else None), detect_waits("error"):
        torch.cuda._sleep(10 * DELAY_CYCLES)
        fill_state(model, 1)
        snapshot = session.snapshot(reuse=old)
        fill_state(model, 2)
        assert not torch.cuda.current_stream().query()
    assert torch.cuda.max_memory_allocated() == allocated
    assert {each.data_ptr() for each in snapshot["weights"].values()} == addresses
    assert all(each.is_pinned() for each in snapshot["weights"].values())
    torch.cuda.synchronize()
    session.restore(snapshot)
    assert all((each == 1).all() for each in model.state_dict().values())


def test_checkpoint_waits_for_pending_snapshot_and_ignores_later_writes():
    model = create_large_model()
    session = create_session(model)
    old = session.snapshot()
    session.capture_checkpoint(copy=True)
    torch.cuda._sleep(DELAY_CYCLES)
    fill_state(model, 1)
    session.persistent_snapshots["best"] = session.snapshot(reuse=old)
    fill_state(model, 2)
    write = session.capture_checkpoint(copy=True)
    fill_state(model, 3)
    write(Path("saved.pt"))
    saved = torch.load("saved.pt")
    assert all((each == 1).all() for each in saved["kept"]["best"]["weights"].values())
    assert all((each == 2).all() for each in saved["model"].values())


def test_snapshot_can_be_freed_during_its_copy_and_survives_loader_workers():
    model = create_large_model()
    session = create_session(model)
    kept = session.snapshot()
    expected = read_weights(model[1])
    torch.cuda._sleep(DELAY_CYCLES)
    session.snapshot()
    gc.collect()
    loader = torch.utils.data.DataLoader(range(4), num_workers=1, multiprocessing_context="fork")
    assert [each.item() for each in loader] == [0, 1, 2, 3]
    fill_state(model, 5)
    session.restore(kept)
    assert read_weights(model[1]) == expected


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("value", [math.nan, -math.inf])
def test_nonfinite_weight_is_detected(dtype, value):
    model = create_large_model(dtype)
    session = create_session(model)
    fill_state(model, 1000)
    assert session.is_state_finite()
    model[0].weight.data[7, 7, 1, 1] = value
    assert not session.is_state_finite()


def test_trainable_only_checkpoint_resumes_on_the_cpu():
    models = [create_network(), create_network(device="cpu")]
    for model in models:
        model[0].requires_grad_(False)
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        callbacks = [Checkpoint("run", "1 step", trainable_only=True)]
        hook = LoopHook(optimizer, callbacks, steps=2, model=model, resume=Checkpoint.latest("run"))
        for step in hook.steps():
            hook.step_end(update_weights(model, optimizer, create_batches(2)[step]))
    assert read_weights(models[1]) == read_weights(models[0])


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_average_equals_formula_with_no_wait_and_evaluation_adds_no_device_memory(dtype):
    model = create_network().to(dtype)
    data = create_batches(12).to(dtype)
    optimizer = torch.optim.SGD(model.parameters(), 0.05)
    hook = LoopHook(optimizer, [EMA("3 steps")], steps=13, model=model)
    history = []
    for step in range(12):
        with detect_waits("error" if step else "default"):
            hook.step_end(update_weights(model, optimizer, data[step]))
        history.append(model[0].weight.detach().double())
    factors = [0.5 ** ((11 - step) / 3) for step in range(12)]
    expected = sum(factor * each for factor, each in zip(factors, history, strict=True)) / sum(factors)
    averages = hook.ctx.session.export_snapshots()["weight average"]["weights"]
    assert all(each.is_cuda and each.dtype == torch.float32 for each in get_leaves(averages))
    torch.cuda.reset_peak_memory_stats()
    with hook.evaluation():
        assert torch.cuda.max_memory_allocated() <= torch.cuda.memory_allocated()
        torch.testing.assert_close(model[0].weight.data, expected.to(dtype))
    assert_equal(model[0].weight.detach().double(), history[-1])


@pytest.mark.parametrize("fused", [True, False])
def test_guard_skips_nan_gradient_and_repairs_statistics(fused):
    """Only a fused optimizer can skip with no wait. The guard reads its norms after steps 19 and 29."""
    model = torch.nn.Sequential(create_network(), torch.nn.BatchNorm1d(1, device=GPU))
    data = create_batches(30)
    data[23] = math.nan
    optimizer = torch.optim.AdamW(model.parameters(), 0.01, fused=fused)
    hook = LoopHook(optimizer, [guard := GradientGuard()], steps=30, model=model)
    for step in hook.steps():
        before = [each.clone() for each in (model[0][0].weight.data, model[1].running_var)]
        with detect_waits("error" if fused and 21 <= step <= 28 else "default"):
            hook.step_end(update_weights(model, optimizer, data[step]))
        is_unchanged = list(map(torch.equal, before, (model[0][0].weight, model[1].running_var)))
        assert is_unchanged == [step == 23] * 2
    assert guard.skip_count == 1
    assert optimizer.state[model[0][0].weight]["step"] == 29


def test_guard_clips_on_the_device_as_on_the_cpu():
    def train(device):
        model = create_network(device=device)
        data = create_batches(40, device)
        data[33] *= 100
        optimizer = torch.optim.SGD(model.parameters(), 0.01, fused=True)
        hook = LoopHook(optimizer, [guard := GradientGuard()], steps=40, model=model)
        for step in hook.steps():
            hook.step_end(update_weights(model, optimizer, data[step]))
        assert guard.clip_count >= 1
        return read_weights(model)

    assert train(GPU) == pytest.approx(train("cpu"), abs=1e-4)
