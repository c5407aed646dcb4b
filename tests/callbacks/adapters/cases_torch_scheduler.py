"""`TorchScheduler` under accelerate, whose wrapper would step a scheduler once for each rank."""

import pytest
import torch
from accelerate import Accelerator
from accelerate.state import GradientState
from hosts import cosine, rates

from epochend.callbacks import TorchScheduler
from epochend.core import schedules


@pytest.mark.parametrize("accumulation", [2, 1])
def test_prepared_scheduler_steps_once_for_each_update(accumulation):
    GradientState._reset_state()
    accelerator = Accelerator(cpu=True, gradient_accumulation_steps=accumulation)
    model = torch.nn.Linear(1, 1, bias=False).double()
    weight = model.weight
    optimizer = torch.optim.SGD([weight], 0.1)
    step_count = 8 // accumulation
    scheduler = TorchScheduler(optimizer, schedules.cosine(), steps=step_count)
    loader = torch.utils.data.DataLoader(torch.ones(16, 1, dtype=torch.float64))
    model, optimizer, loader, scheduler = accelerator.prepare(model, optimizer, loader, scheduler)
    moves = []
    for batch in loader:
        before = weight.item()
        with accelerator.accumulate(model):
            accelerator.backward(model(batch).sum())
            optimizer.step()
            scheduler.step()
            optimizer.zero_grad()
        if accelerator.sync_gradients:
            moves.append(before - weight.item())
    assert moves == rates(0.1 * cosine(step, step_count) for step in range(step_count))
