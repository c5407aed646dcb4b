"""How often a run waits for a real device, as torch itself counts it."""

import lightning
import pytest
import torch
from host_lightning import trainer
from hosts import Job
from on_gpu import GPU, compute_loss, create_batches, create_network, detect_waits, needs_gpu, update_weights

from epochend.callbacks import (
    AccuracyMonitor,
    Checkpoint,
    EarlyStopping,
    History,
    LightningCallback,
    LoopHook,
    LRScheduler,
    ParamScheduler,
    Preemption,
    ReduceOnPlateau,
    Rollback,
    Steering,
    StopOnNaN,
    TimeBudget,
)
from epochend.core import UPDATE, schedules

pytestmark = needs_gpu


def create_scheduler():
    return LRScheduler(schedules.cosine(warmup="5%"))


NEVER_WAIT = {
    "curve": lambda: [create_scheduler()],
    "one-cycle": lambda: [
        LRScheduler(schedules.get("OneCycleLR", max_lr=0.1, total_steps=50, interval="step"))
    ],
    "tokens": lambda: [LRScheduler(schedules.cosine(length="1K tokens"))],
    "rule": lambda: [create_scheduler(), LRScheduler(lambda lr, count: UPDATE(lr / 2), every="5 steps")],
    "weight decay": lambda: [ParamScheduler("weight_decay", schedules.ramp(0.1, 0.2, "100%"))],
    "metrics": lambda: [ReduceOnPlateau("val_loss"), EarlyStopping("val_loss"), AccuracyMonitor()],
    "operations": lambda: [
        Checkpoint("run", "99 steps"),
        Preemption(),
        Steering("run"),
        TimeBudget("9 hours"),
    ],
}


def test_torch_detects_a_wait():
    loss = torch.ones((), device=GPU)
    with pytest.raises(RuntimeError, match="synchronizing"), detect_waits("error"):
        loss.item()


@pytest.mark.parametrize("kind", NEVER_WAIT)
@pytest.mark.parametrize("options", [{}, {"fused": True}], ids=["float rate", "tensor rate"])
def test_steps_never_wait(kind, options):
    model, data, scores = create_network(), create_batches(40), torch.eye(3, device=GPU)
    optimizer = torch.optim.AdamW(
        model.parameters(), torch.tensor(0.01, device=GPU) if options else 0.01, **options
    )
    with LoopHook(optimizer, NEVER_WAIT[kind](), epochs=1, steps_per_epoch=50, model=model) as hook:
        hook.begin()
        with detect_waits("error"):
            for batch in data:
                hook.step_end(
                    update_weights(model, optimizer, batch), tokens=10, outputs=scores, labels=scores
                )
        assert hook.step == 40


@pytest.mark.parametrize(
    ("callback", "every"),
    [(History(), 256), (ReduceOnPlateau("loss"), 256), (StopOnNaN(), 50), (Rollback("999 steps"), 10)],
)
def test_losses_are_read_at_the_documented_interval(callback, every):
    model, loss = create_network(), torch.ones((), device=GPU)
    hook = LoopHook(torch.optim.SGD(model.parameters(), 0.1), [callback], steps=600, model=model)
    hook.begin()
    with detect_waits("warn") as waits:
        for _ in range(512):
            hook.step_end(loss)
    hook.close()
    assert waits() == 512 // every


class WaitCountingModule(lightning.LightningModule):
    def __init__(self, waits):
        super().__init__()
        self.net, self.data, self.waits, self.seen = create_network(), create_batches(40), waits, []

    def training_step(self, index, _):
        self.seen.append(self.waits())
        return compute_loss(self.net, self.data[index])

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), torch.tensor(0.01, device=GPU), fused=True)


@pytest.mark.parametrize("accumulate", [1, 2])
def test_no_wait_is_added_to_lightnings_steps(accumulate):
    def count_waits(callbacks):
        with detect_waits("warn") as waits:
            module = WaitCountingModule(waits)
            trainer(Job(epochs=1, accumulate=accumulate), callbacks, accelerator=GPU, devices=1).fit(
                module, range(40)
            )
        return module.seen[-1] - module.seen[0]

    assert count_waits([LightningCallback([create_scheduler(), History()])]) == count_waits([])
    assert count_waits([LightningCallback([Rollback()])]) > count_waits([])
