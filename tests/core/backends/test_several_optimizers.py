"""Optimizers that step together act as one whose groups are theirs in order."""

import numpy as np
import pytest
import torch
from hosts import rates
from one_weight import Weight

from epochend.callbacks import Checkpoint, History, LoopHook, LRScheduler, ParamScheduler, ReduceOnPlateau
from epochend.core import optimizers, schedules


class Pair:
    """Two optimizers, with the rates [0.1, 0.01] and [0.02] by default."""

    def __init__(self, first=(0.1, 0.01), second=0.02, **options):
        self.members = [Weight(*first, **options), Weight(second, **options)]
        self.optimizers = [member.optimizer for member in self.members]

    def create_hook(self, *callbacks, **options):
        return LoopHook(self.optimizers, [LRScheduler(schedules.linear()), *callbacks], steps=10, **options)

    def train(self, hook, step_count):
        """Return the last update's move in each group."""
        for _ in range(step_count):
            for member in self.members:
                member.update()
            hook.step_end()
        return np.hstack([member.moves[-1] for member in self.members]).tolist()


@pytest.mark.parametrize("convert", [float, lambda rate: torch.tensor(rate, dtype=torch.float64)])
def test_schedule_and_cut_cover_all_groups(convert):
    pair = Pair(second=convert(0.02))
    history = History()
    hook = pair.create_hook(ReduceOnPlateau("val_loss", 0.5, 1), history)
    assert pair.train(hook, 3) == rates([0.08, 0.008, 0.016])
    for _ in range(2):
        hook.eval_end({"val_loss": 1})
        moves = pair.train(hook, 1)
    assert moves == rates([0.03, 0.003, 0.006])
    assert history.lr[:] == rates([0.1, 0.09, 0.08, 0.07, 0.03])


@pytest.mark.parametrize("groups", [[1, 2], ["g1", -1]])
def test_groups_are_selected_across_optimizers(groups):
    pair = Pair()
    hook = pair.create_hook(LRScheduler(schedules.ramp(0.5, 0.5, "100%"), groups=groups))
    assert pair.train(hook, 2) == rates([0.09, 0.0045, 0.009])


def test_outside_write_and_new_group_of_the_last_optimizer_are_adopted():
    pair = Pair()
    hook = pair.create_hook()
    pair.train(hook, 5)
    pair.optimizers[1].param_groups[0]["lr"] *= 2
    pair.members[1].add(lr=0.06)
    assert pair.train(hook, 2) == rates([0.04, 0.004, 0.016, 0.024])
    with pytest.raises(ValueError, match="Only the last optimizer"):
        pair.members[0].add()


def test_hyperparameter_is_set_where_it_exists_and_is_used():
    members = [Weight(kind=torch.optim.SGD), Weight(kind=torch.optim.AdamW, weight_decay=0.1)]
    callbacks = [
        ParamScheduler("weight_decay", schedules.ramp(0.2, 0.4, "2 steps")),
        ParamScheduler("beta2", schedules.ramp(0.8, 0.9, "2 steps")),
    ]
    hook = LoopHook([member.optimizer for member in members], callbacks, steps=2)
    hook.step_end()
    first, second = hook.ctx.session.optimizer.param_groups
    assert [first["weight_decay"], second["weight_decay"], second["betas"][1]] == rates([0, 0.3, 0.85])
    with pytest.raises(ValueError, match="SGD has no hyperparameter 'beta2'"):
        hook.ctx.session.set_hyperparameter("beta2", 0.5, groups=[0])


def test_checkpoint_and_snapshot_cover_all_optimizers():
    pair = Pair(momentum=0.9)
    hook = pair.create_hook(Checkpoint("run", "3 steps"))
    pair.train(hook, 3)
    snapshot = hook.ctx.session.snapshot()
    expected = pair.train(hook, 1)
    hook.close()
    resumed = Pair(momentum=0.9)
    hook = resumed.create_hook(resume=Checkpoint.latest("run"))
    resumed.members[1].update()
    hook.ctx.session.restore(snapshot)
    assert resumed.train(hook, 1) == expected
    resumed = Pair(momentum=0.9)
    assert resumed.train(resumed.create_hook(resume=Checkpoint.latest("run")), 1) == expected
    with pytest.raises(ValueError, match="holds 2 optimizers, and this run has 1"):
        LoopHook(Weight(0.1, 0.01, 0.02).optimizer, resume=Checkpoint.latest("run"))


@pytest.mark.parametrize("is_loaded_first", [True, False])
def test_new_rate_of_one_optimizer_takes_effect_on_resume(is_loaded_first):
    saved = Pair()
    saved_hook = saved.create_hook()
    saved.train(saved_hook, 5)
    pair = Pair(second=0.04)
    hook = None if is_loaded_first else pair.create_hook()
    for optimizer, source in zip(pair.optimizers, saved.optimizers, strict=True):
        optimizer.load_state_dict(source.state_dict())
    hook = hook or pair.create_hook()
    hook.load_state_dict(saved_hook.state_dict())
    assert pair.train(hook, 1) == rates([0.05, 0.005, 0.02])


def test_later_run_on_one_optimizer_starts_from_its_declared_rate():
    pair = Pair()
    pair.train(pair.create_hook(), 5)
    second = pair.members[1]
    assert second.train(LoopHook(second.optimizer, [LRScheduler(schedules.linear())], steps=2), 1) == rates(
        [0.02]
    )
    assert pair.train(pair.create_hook(), 1) == rates([0.1, 0.01, 0.02])


def test_numpy_optimizers():
    weights = [optimizers.Parameter(np.zeros(1)) for _ in range(2)]
    members = [optimizers.SGD([weight], rate) for weight, rate in zip(weights, (1.0, 0.1), strict=True)]
    hook = LoopHook(members, [LRScheduler(schedules.linear())], steps=2)
    for _ in hook.steps():
        for weight, optimizer in zip(weights, members, strict=True):
            weight.grad = np.ones(1)
            optimizer.step()
        hook.step_end()
    assert [weight.data[0] for weight in weights] == rates([-1.5, -0.15])


def test_invalid_lists_are_rejected():
    weight = Weight()
    with pytest.raises(ValueError, match="is in optimizer 0 and in optimizer 1"):
        LoopHook([weight.optimizer, torch.optim.Adam(weight.weights)])
    with pytest.raises(TypeError, match="of one framework"):
        LoopHook([weight.optimizer, optimizers.SGD([optimizers.Parameter(np.zeros(1))])])
    with pytest.raises(TypeError, match=r"got \[\]"):
        LoopHook([])
    pair = Pair()
    torch.optim.lr_scheduler.StepLR(pair.optimizers[1], 1)
    with pytest.raises(ValueError, match="second scheduler"):
        pair.create_hook().begin()
