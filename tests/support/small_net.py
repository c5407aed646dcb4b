"""A small network under AdamW, whose run is the same however its batches are split over the ranks."""

import torch
from torch import nn

from epochend.callbacks import EarlyStopping, LoopHook, LRScheduler, ParamScheduler, ReduceOnPlateau
from epochend.core import schedules

STEPS = 12
VALIDATIONS = {2: 3.0, 4: 1.0, 6: 2.0, 8: 2.0, 10: 2.0, 12: 2.0}


def network():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(5, 7), nn.Tanh(), nn.Linear(7, 3)).double()


def adamw(model, kind=torch.optim.AdamW, **options):
    return kind(model.parameters(), lr=0.05, **options)


def loss_of(model, step, rank=0, size=1):
    data = torch.randn(4, 8, generator=torch.Generator().manual_seed(step), dtype=torch.float64)[rank::size]
    return (model(data[:, :5]) - data[:, 5:]).square().mean()


def train(
    model, optimizer, more=(), *, rank=0, size=1, until=STEPS, backward=torch.Tensor.backward, **options
):
    """Gives the loss on all data before each update, and last that of the best weights: those of step 4."""
    callbacks = [
        LRScheduler(schedules.ramp(1, 0, "200 tokens")),
        ParamScheduler("weight_decay", schedules.ramp(0.1, 0.5, "12 steps")),
        ReduceOnPlateau("val_loss", 0.5, 2),
        EarlyStopping("val_loss", 9, restore_best_weights=True),
    ]
    hook, losses = LoopHook(optimizer, [*callbacks, *more], steps=STEPS, model=model, **options), []
    for step in hook.steps():
        if step == until:
            break
        losses.append(score(model, step))
        backward(loss := loss_of(model, step, rank, size))
        optimizer.step()
        optimizer.zero_grad()
        hook.step_end(loss, tokens=12 // size)
        if hook.step in VALIDATIONS:
            score(model, 0)  # leaves a sharded model showing whole weights, as a validation does
            hook.eval_end({} if rank else {"val_loss": VALIDATIONS[hook.step]})
    return [*losses, score(model, STEPS)]


def score(model, step):
    with torch.no_grad():
        return loss_of(model, step).item()


def by_hand():
    """What `train` must give, with no callback."""
    model, losses = network(), []
    optimizer = adamw(model)
    for step in range(STEPS):
        cuts = step >= 8
        optimizer.param_groups[0]["lr"] = 0.05 * (1 - 12 * step / 200) * 0.5**cuts
        optimizer.param_groups[0]["weight_decay"] = 0.1 + 0.4 * step / 12
        if step == 4:
            best = score(model, STEPS)
        losses.append(score(model, step))
        loss_of(model, step).backward()
        optimizer.step()
        optimizer.zero_grad()
    return [*losses, best]
