"""`TorchScheduler` in scripts and libraries that expect a torch scheduler."""

import io

import pytest
import torch
from hosts import Job, cosine, rates
from one_weight import Weight

from epochend.callbacks import LRScheduler, ReduceOnPlateau, StepLRLambda, TorchScheduler
from epochend.core import schedules


def train(weight, scheduler, step_count):
    for _ in range(step_count):
        weight.update()
        scheduler.step()
    return weight.moves


def test_replaces_a_torch_scheduler():
    reference = Weight(0.1, 0.3)
    expected = train(reference, torch.optim.lr_scheduler.CosineAnnealingLR(reference.optimizer, 8), 6)
    weight = Weight(0.1, 0.3)
    scheduler = TorchScheduler(weight.optimizer, schedules.cosine(), steps=8)
    assert isinstance(scheduler, torch.optim.lr_scheduler.LRScheduler)
    assert train(weight, scheduler, 6) == [rates(moves) for moves in expected]
    assert scheduler.get_last_lr() == rates(group["lr"] for group in reference.optimizer.param_groups)
    assert (scheduler.last_epoch, scheduler.base_lrs) == (6, [0.1, 0.3])


@pytest.mark.parametrize("order", [1, -1], ids=["optimizer first", "scheduler first"])
def test_state_dict_resumes(order):
    def create():
        weight = Weight()
        return weight, TorchScheduler(weight.optimizer, schedules.cosine(warmup="2 steps"), steps=8)

    weight, scheduler = create()
    train(weight, scheduler, 3)
    torch.save([weight.optimizer.state_dict(), scheduler.state_dict()], file := io.BytesIO())
    file.seek(0)
    weight, scheduler = create()
    for target, state in list(zip([weight.optimizer, scheduler], torch.load(file), strict=True))[::order]:
        target.load_state_dict(state)
    assert train(weight, scheduler, 5) == rates(0.1 * cosine(step, 8, 2) for step in range(3, 8))


@pytest.mark.parametrize("calls_epoch_end", [False, True])
def test_rules_and_plateaus_act_on_epochs(calls_epoch_end):
    weight = Weight()
    callbacks = [LRScheduler(StepLRLambda(2, 0.1)), ReduceOnPlateau("val_loss", 0.5, 2)]
    scheduler = TorchScheduler(weight.optimizer, callbacks, epochs=4, steps_per_epoch=2)
    for _ in range(4):
        train(weight, scheduler, 2)
        scheduler.hook.eval_end({"val_loss": 1.0})
        if calls_epoch_end:
            scheduler.hook.epoch_end()
    assert weight.moves == rates([0.1] * 4 + [0.01] * 2 + [0.005] * 2)


def test_lightning_steps_it():
    from host_lightning import Module, lightning_fit

    class ScheduledModule(Module):
        def configure_optimizers(self):
            optimizer = super().configure_optimizers()
            scheduler = TorchScheduler(optimizer, schedules.cosine(), steps=8)
            return [optimizer], [{"scheduler": scheduler, "interval": "step"}]

    job = Job(epochs=2)
    lightning_fit(job, [], ScheduledModule(job))
    assert job.moves == rates(0.1 * cosine(step, 8) for step in range(8))


def test_metric_passed_to_step_is_rejected():
    scheduler = TorchScheduler(Weight().optimizer, schedules.linear(), steps=4)
    with pytest.raises(TypeError, match=r"hook\.eval_end"):
        scheduler.step(0.3)
