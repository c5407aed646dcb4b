"""What a snapshot of a torch run contains, restores and checks."""

import gc
import math
import weakref

import numpy as np
import pytest
import torch
from state_models import (
    assert_equal,
    compute_loss,
    copy_weights,
    create_model,
    create_session,
    train_model,
    update_weights,
)
from torch import nn
from torch.optim import swa_utils

from epochend.callbacks import Checkpoint, EarlyStopping, LoopHook, Rollback
from epochend.core.backends.staging import get_leaves


class Holder:
    def __init__(self, value):
        self.value = value

    def state_dict(self):
        return {"value": self.value}

    def load_state_dict(self, state):
        self.value = state["value"]


def get_tensors(tree):
    return list(filter(torch.is_tensor, get_leaves(tree)))


def test_rollback_restores_moving_average_in_state():
    model = create_model()
    average = swa_utils.AveragedModel(model, avg_fn=swa_utils.get_ema_avg_fn(0.9))
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    hook = LoopHook(optimizer, [Rollback()], steps=40, model=model, state={"average": average})
    for step in hook.steps():
        loss = update_weights(model, optimizer, step, math.nan if step == 30 else 1)
        average.update_parameters(model)
        hook.step_end(loss)
    assert all(each.isfinite().all() for each in average.parameters())
    assert 0 < average.n_averaged < 40


def test_restore_rewinds_learned_objects_but_not_positions():
    model = create_model()
    other = nn.Linear(4, 1)
    other_optimizer = torch.optim.Adam(other.parameters(), 0.1)
    scheduler = torch.optim.lr_scheduler.ExponentialLR(other_optimizer, 0.5)
    scaler = torch.amp.GradScaler("cpu", 8.0)
    other_hook = LoopHook(torch.optim.SGD(other.parameters(), 0.1), steps=9)
    state = {
        "other": other,
        "optimizer": other_optimizer,
        "scheduler": scheduler,
        "scaler": scaler,
        "hook": other_hook,
        "baseline": Holder(None),
        "center": Holder(torch.zeros(2)),
        "cursor": Holder(0),
    }
    session = create_session(model, state=state)
    expected = copy_weights(other)
    snapshot = session.snapshot()
    trial_snapshot = session.snapshot(random=True)
    for _ in range(2):
        update_weights(other, other_optimizer, 0)
        scheduler.step()
        other_hook.step_end()
        scaler.load_state_dict({**scaler.state_dict(), "scale": 2.0})
        state["baseline"].value = 1.5
        state["center"].value += 1
        state["cursor"].value += 1
        session.restore(snapshot)
    assert_equal(copy_weights(other), expected)
    assert not other_optimizer.state
    assert (state["baseline"].value, state["center"].value.tolist()) == (None, [0, 0])
    assert (state["cursor"].value, other_hook.step, scheduler.last_epoch, scaler.get_scale()) == (2, 2, 2, 2)
    assert other_optimizer.param_groups[0]["lr"] == 0.025
    session.restore(trial_snapshot)
    assert scaler.get_scale() == 8


@pytest.mark.parametrize("part", ["parameter", "buffer", "moment", "object tensor", "object number"])
def test_nan_is_detected_in_each_part_of_the_state(part):
    model = create_model(batch_norm=True)
    model.register_buffer("mask", torch.tensor([-math.inf, math.inf]))
    optimizer = torch.optim.Adam(model.parameters(), 0.01)
    state = {"tensor": Holder(torch.zeros(2)), "number": Holder(0.0), "placeholder": Holder(math.nan)}
    session = create_session(model, optimizer, state=state)
    update_weights(model, optimizer, 0)
    snapshot = session.snapshot()
    checksum = session.compute_checksum()
    assert session.is_state_finite()
    tensors = {
        "parameter": model[0].weight.data,
        "buffer": model[1].running_var,
        "moment": optimizer.state[model[3].bias]["exp_avg"],
        "object tensor": state["tensor"].value,
    }
    if part in tensors:
        tensors[part].view(-1)[-1] = math.nan
    else:
        state["number"].value = math.nan
    assert session.has_nonfinite_state()
    assert session.compute_checksum() != checksum
    session.restore(snapshot)
    assert session.is_state_finite()
    assert session.compute_checksum() == checksum


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32, torch.complex64])
def test_values_whose_sum_overflows_are_finite(dtype):
    weight = nn.Parameter(torch.full((9,), torch.finfo(dtype).max, dtype=dtype))
    session = LoopHook(torch.optim.SGD([weight], 0.1), steps=1).ctx.session
    assert session.is_state_finite()
    weight.data[3] = math.inf
    assert not session.is_state_finite()


def test_state_with_empty_groups_or_sparse_moments_is_finite():
    optimizer = torch.optim.SGD([{"params": []}], 0.1)
    assert LoopHook(optimizer, steps=1).ctx.session.is_state_finite()
    model = nn.Embedding(5, 2, sparse=True)
    optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9)
    session = create_session(model, optimizer)
    model(torch.tensor([1])).sum().backward()
    optimizer.step()
    session.restore(session.snapshot())
    assert session.is_state_finite()


def test_best_weights_include_buffer_created_in_inference_mode():
    model = create_model()
    model.register_buffer("cache", torch.ones(1))

    def validate(hook):
        with torch.inference_mode():
            model.cache = torch.full((1,), float(hook.step))
            hook.eval_end({"val_loss": abs(hook.step - 2)})

    stopping = EarlyStopping("val_loss", 99, restore_best_weights=True)
    train_model(model, torch.optim.SGD(model.parameters(), 0.01), [stopping], 4, after_step=validate)
    assert model.cache.item() == 2


def test_reused_snapshot_keeps_its_buffers_and_tied_weights():
    model = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4), nn.Linear(4, 1))
    model[1].weight = model[0].weight
    optimizer = torch.optim.Adam(model.parameters(), 0.01)
    session = create_session(model, optimizer)
    update_weights(model, optimizer, 0)
    with torch.inference_mode():
        old = session.snapshot()
    addresses = {each.data_ptr() for each in get_tensors(old)}
    update_weights(model, optimizer, 1)
    expected = copy_weights(model)
    new = session.snapshot(reuse=old)
    update_weights(model, optimizer, 2)
    assert {each.data_ptr() for each in get_tensors(new)} == addresses
    assert new["weights"]["0.weight"] is new["weights"]["1.weight"]
    assert_equal(dict(new["weights"]), expected)


def test_released_snapshot_is_freed_without_the_garbage_collector():
    session = create_session(create_model())
    gc.disable()
    try:
        reference = weakref.ref(session.snapshot(reuse=session.snapshot())["weights"]["0.weight"])
        assert reference() is None
    finally:
        gc.enable()


def test_numpy_state_of_a_torch_run_is_checked_and_restored():
    holder = Holder(np.zeros(2, np.float32))
    session = create_session(create_model(), state={"holder": holder})
    snapshot = session.snapshot()
    holder.value += math.nan
    assert session.has_nonfinite_state()
    session.restore(snapshot)
    assert holder.value.tolist() == [0, 0]


def test_restore_keeps_a_cache_that_has_grown():
    model = create_model()
    model.register_buffer("cache", torch.ones(2))
    session = create_session(model)
    snapshot = session.snapshot()
    model.cache = torch.ones(5)
    session.restore(snapshot)
    assert len(model.cache) == 5


def test_rollback_accepts_lazy_module():
    model = nn.Sequential(nn.LazyLinear(1))
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    rollback = Rollback()
    train_model(model, optimizer, [rollback], 32, nan_step=30)
    assert rollback.incidents == 1
    assert model[0].weight.isfinite().all()


def test_snapshot_without_model_restores_buffers():
    model = create_model(batch_norm=True)
    optimizer = torch.optim.SGD(model[0].parameters(), 0.01)
    session = LoopHook(optimizer, steps=9).ctx.session
    expected = copy_weights(model)
    snapshot = session.snapshot()
    update_weights(model, optimizer, 0)
    session.restore(snapshot)
    assert_equal(copy_weights(model), expected)


@pytest.mark.parametrize("has_model", [True, False])
def test_snapshot_omits_frozen_parameter_until_it_is_unfrozen(has_model):
    model = create_model()
    model[0].requires_grad_(False)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    session = LoopHook(optimizer, steps=9, model=model if has_model else None).ctx.session
    update_weights(model, optimizer, 0)
    expected = copy_weights(model)
    snapshot = session.snapshot()
    assert sum(each.numel() for each in get_tensors(snapshot)) == 7
    model[0].requires_grad_(True)
    update_weights(model, optimizer, 1)
    model[0].requires_grad_(False)
    later_expected = copy_weights(model)
    later = session.snapshot()
    session.restore(snapshot)
    assert_equal(copy_weights(model), expected)
    session.restore(later)
    assert_equal(copy_weights(model), later_expected)


def test_snapshot_includes_frozen_teacher():
    model = nn.ModuleDict({"student": create_model(), "teacher": create_model().requires_grad_(False)})
    session = create_session(model)
    expected = copy_weights(model)
    snapshot = session.snapshot()
    model["teacher"][0].weight.data.fill_(math.nan)
    assert session.has_nonfinite_state()
    session.restore(snapshot)
    assert_equal(copy_weights(model), expected)


@pytest.mark.parametrize("resume_step", [3, 6])
def test_best_weights_from_before_unfreezing_survive_a_resume(resume_step):
    def train(steps, **options):
        model = create_model()
        model[0].requires_grad_(False)
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        callbacks = [EarlyStopping("val_loss", 99, restore_best_weights=True), Checkpoint("run", "1 step")]
        hook = LoopHook(optimizer, callbacks, steps=steps, model=model, **options)
        for step in hook.steps():
            model[0].requires_grad_(step >= 4)
            hook.step_end(update_weights(model, optimizer, step))
            hook.eval_end({"val_loss": abs(hook.step - 2)})
        return copy_weights(model)

    expected = train(resume_step)
    assert_equal(expected["0.weight"], create_model()[0].weight.data)
    assert_equal(train(8, resume=Checkpoint.latest("run")), expected)


def test_model_keeps_no_reference_to_a_finished_run():
    model = create_model()
    model[0].requires_grad_(False)
    session = create_session(model)
    session.snapshot()
    reference = weakref.ref(session.training_state)
    del session
    gc.collect()
    assert reference() is None
    assert not model[0].weight._post_accumulate_grad_hooks


def test_statistics_backup_repairs_only_nonfinite_elements():
    assert create_session(create_model()).create_statistics_backup() is None
    model = create_model(batch_norm=True)
    backup = create_session(model).create_statistics_backup()
    compute_loss(model, 0)
    backup.update()
    expected = model[1].running_var.clone()
    model[1].running_var[:2] = torch.tensor([math.nan, 7.0])
    backup.repair()
    expected[1] = 7.0
    assert_equal(model[1].running_var, expected)


def test_any_kind_of_nonpersistent_buffer_can_be_restored():
    model = create_model()
    buffers = [
        torch.ones(4)[::4],
        torch.ones(0, 3),
        torch.eye(3).to_sparse(),
        torch.ones(3, dtype=torch.bool),
        torch.ones(3, dtype=torch.complex64).conj(),
        torch.arange(3).expand(2, 3),
    ]
    for index, buffer in enumerate(buffers):
        model.register_buffer(f"buffer{index}", buffer, persistent=False)
    session = create_session(model)
    checksum = session.compute_checksum()
    session.restore(session.snapshot())
    assert session.is_state_finite()
    assert session.compute_checksum() == checksum


def test_held_values_of_mixed_types_are_read_exactly():
    held = [torch.tensor(1.5, dtype=torch.bfloat16), 0.1, torch.tensor(2**40 + 1), torch.tensor(0.1).double()]
    assert create_session(create_model()).read_losses(held) == [1.5, 0.1, 2**40 + 1, held[3].item()]
