"""timm's `lr_scale`, and torch's schedulers by name on groups with unequal rates."""

import pytest
from hosts import rates
from one_weight import Weight
from timm.scheduler import CosineLRScheduler

from epochend.callbacks import Checkpoint, History, LoopHook, LRScheduler
from epochend.core import schedules


def create_weight(group_rates, scales, default=1.0):
    weight = Weight(*group_rates, default=default)
    for group, scale in zip(weight.optimizer.param_groups, scales, strict=True):
        if scale is not None:
            group["lr_scale"] = scale
    return weight


def create_hook(weight, *callbacks, **options):
    return LoopHook(weight.optimizer, [LRScheduler(schedules.linear()), *callbacks], steps=4, **options)


@pytest.mark.parametrize(
    ("group_rates", "scales", "expected"),
    [
        ([1, 1, 1], [0.25, 0.5, 1], [0.25, 0.5, 1]),
        ([0.25, 0.5, 1], [0.25, 0.5, 1], [0.25, 0.5, 1]),
        ([0.1, 0.2], [0.25, 0.5], [0.1, 0.2]),
        ([1, 1], [0.1, None], [0.1, 1]),
        ([0.1, 1], [0.1, None], [0.1, 1]),
        ([0.5, 0.5, 1], [0.25, 0.5, None], [0.125, 0.25, 1]),
        ([1, 1], [0, 1], [0, 1]),
    ],
)
def test_lr_scale_is_applied_once(group_rates, scales, expected):
    weight = create_weight(group_rates, scales)
    for _ in range(2):  # the second run is on a used optimizer
        moves = weight.train(create_hook(weight), 3)
        assert (moves[0], moves[2]) == (rates(expected), rates(rate / 2 for rate in expected))


def test_lr_scale_matches_timm():
    weight = create_weight([1, 1], [0.25, 1])
    schedule = schedules.get("CosineAnnealingLR", T_max=4, eta_min=0.1, interval="step")
    weight.train(LoopHook(weight.optimizer, [LRScheduler(schedule)], steps=4), 4)
    expected = create_weight([1, 1], [0.25, 1])
    scheduler = CosineLRScheduler(expected.optimizer, 4, lr_min=0.1)
    for step in range(4):
        scheduler.step(step)
        expected.update()
    assert weight.moves == [rates(moves) for moves in expected.moves]


def test_lr_scale_survives_a_resume_and_applies_to_an_added_group(caplog):
    weight = create_weight([1, 1], [0.25, 1])
    hook = create_hook(weight, Checkpoint("run", "2 steps"))
    weight.train(hook, 2)
    weight.add(lr_scale=0.5)
    assert weight.train(hook, 1) == [rates([0.125, 0.5, 0.25])]
    hook.close()
    resumed = create_weight([1, 1], [0.25, 1])
    hook = create_hook(resumed, Checkpoint("run", "2 steps"), resume=Checkpoint.latest("run"))
    assert resumed.train(hook, 1) == [rates([0.125, 0.5])]
    assert not caplog.messages


def test_lr_scale_has_no_effect_without_a_schedule():
    weight = create_weight([1, 1], [0.25, 1])
    assert weight.train(LoopHook(weight.optimizer, [History()], steps=1), 1) == [[1, 1]]


def test_group_added_under_an_absolute_rate_keeps_its_rate_on_resume(caplog):
    def start(weight):
        schedule = schedules.get("OneCycleLR", max_lr=1.0, cycle_momentum=False, interval="step")
        return LoopHook(weight.optimizer, [LRScheduler(schedule)], steps=10)

    weight = Weight()
    hook = start(weight)
    weight.train(hook, 2)
    weight.add(lr=0.01)
    resumed = Weight()
    resumed.add(lr=0.01)
    resumed_hook = start(resumed)
    resumed_hook.load_state_dict(hook.state_dict())
    assert resumed.train(resumed_hook, 2) == [rates(moves) for moves in weight.train(hook, 2)]
    assert weight.moves[2] == rates([1, 0.01]) and not caplog.messages


def test_added_group_ends_at_eta_min():
    weight = Weight(1.0)
    schedule = schedules.get("CosineAnnealingLR", T_max=4, eta_min=0.1, interval="step")
    hook = LoopHook(weight.optimizer, [LRScheduler(schedule)], steps=5)
    weight.train(hook, 2)
    weight.add(lr=0.5)
    moves = weight.train(hook, 3)
    assert (moves[0], moves[2]) == (rates([0.55, 0.3]), rates([0.1, 0.1]))


def test_invalid_lr_scale_is_rejected():
    with pytest.raises(ValueError, match="lr_scale of parameter group 0"):
        create_hook(create_weight([1, 1], [-1, 1])).begin()


@pytest.mark.parametrize("is_included", [False, True])
def test_changed_scale_applies_on_resume(is_included):
    def train(scale):
        weight = create_weight([0.1 * scale if is_included else 0.1, 0.1], [scale, 1.0], default=0.1)
        callbacks = [LRScheduler(schedules.linear()), Checkpoint("run")]
        with LoopHook(weight.optimizer, callbacks, steps=4, resume=Checkpoint.latest("run")) as hook:
            return weight.train(hook, 1)[0]

    assert train(0.5) == rates([0.05, 0.1])
    assert train(0.2) == rates([0.015, 0.075])
    assert train(0.2) == rates([0.01, 0.05])
