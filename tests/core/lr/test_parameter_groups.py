"""Parameter groups, outside writes and other schedulers, under a torch optimizer."""

import math

import pytest
import torch
from hosts import rates
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from one_weight import Weight
from torch.optim import lr_scheduler

from epochend.callbacks import (
    Checkpoint,
    EarlyStopping,
    History,
    LoopHook,
    LRFinder,
    LRScheduler,
    ReduceOnPlateau,
    Rollback,
)
from epochend.core import schedules


def create_linear_hook(weight, *callbacks, steps=10, **options):
    return LoopHook(weight.optimizer, [LRScheduler(schedules.linear()), *callbacks], steps=steps, **options)


def test_groups_keep_their_ratios_to_the_largest_rate():
    weight = Weight(0.01, 0.1, 0.0)
    hook = create_linear_hook(weight)
    weight.train(hook, 5)
    assert (hook.ctx.session.get_learning_rate(), hook.lr) == (0.1, 0.05)
    hook.ctx.session.set_learning_rate(0)
    assert weight.train(hook, 1) == [[0, 0, 0]]
    hook.ctx.session.set_learning_rate(0.2)
    assert weight.train(hook, 1) == [rates([0.008, 0.08, 0])]


@pytest.mark.parametrize("groups", [[1], ["g1"], "g1", -1])
def test_schedule_applies_to_selected_groups(groups):
    weight = Weight(0.1, 0.01)
    hook = create_linear_hook(weight, LRScheduler(schedules.constant(warmup="4 steps"), groups=groups))
    assert weight.train(hook, 2) == [rates([0.1, 0.0025]), rates([0.09, 0.0045])]


@pytest.mark.parametrize(("new_groups", "rate"), [("peak", 0.005), ("current", 0.00625)])
def test_added_group_follows_the_schedule(new_groups, rate):
    weight = Weight()
    hook = create_linear_hook(weight, new_groups=new_groups)
    weight.train(hook, 2)
    weight.add(lr=0.01)
    moves = weight.train(hook, 4)
    assert (moves[0], moves[3]) == (rates([0.08, rate * 1.6]), rates([0.05, rate]))
    assert not any("initial_lr" in group for group in weight.optimizer.param_groups)


@pytest.mark.parametrize("adds_again", [False, True])
def test_added_group_is_restored_from_a_checkpoint(adds_again):
    def train_until(last_step):
        net = torch.nn.ParameterList([torch.zeros((), dtype=torch.float64) for _ in range(2)])
        weight = Weight()
        weight.weights = list(net)
        weight.optimizer = torch.optim.SGD([net[0]], 0.1)
        hook = create_linear_hook(
            weight, Checkpoint("run", "1 step"), model=net, resume=Checkpoint.latest("run")
        )
        first = hook.step
        for step in hook.steps():
            if step == last_step:
                break
            if step == 2 or (adds_again and step == first > 2):
                weight.optimizer.add_param_group({"params": [net[1]], "lr": 0.01})
            weight.train(hook, 1)
        return weight.moves

    moves = train_until(2) + train_until(4) + train_until(5) + train_until(None)
    assert moves == [rates([0.1 - step / 100, (0.01 - step / 1000) * (step >= 2)]) for step in range(10)]


def test_outside_write_is_adopted_proportionally(caplog):
    weight = Weight()
    history = History()
    hook = create_linear_hook(weight, history)
    weight.train(hook, 5)
    weight.optimizer.param_groups[0]["lr"] /= 2
    assert weight.train(hook, 2) == rates([0.025, 0.02])
    assert history.changes == [(5, 0.1, 0.05, "outside write")]
    assert history.lr[:] == rates(weight.moves)
    assert ["from outside" in message for message in caplog.messages] == [True]


def test_invalid_outside_write_is_reverted():
    weight = Weight()
    hook = create_linear_hook(weight)
    weight.train(hook, 5)
    weight.optimizer.param_groups[0]["lr"] = math.nan
    with pytest.raises(ValueError, match="written to parameter group 0"):
        hook.step_end()
    assert weight.optimizer.param_groups[0]["lr"] == 0.05


@settings(
    max_examples=100, derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck)
)
@given(
    uses_tensors=st.booleans(),
    has_group_schedule=st.booleans(),
    actions=st.lists(
        st.tuples(st.sampled_from(["write", "set", "add", "load", "none"]), st.integers(0, 9)), max_size=8
    ),
)
def test_random_actions_follow_the_formula(uses_tensors, has_group_schedule, actions):
    peaks = [0.1, 0.03]
    weight = Weight(*(torch.tensor(lr, dtype=torch.float64) if uses_tensors else lr for lr in peaks))
    hook = create_linear_hook(
        weight, *[LRScheduler(schedules.ramp(0.5, 0.5, "100%"), groups=[1])] * has_group_schedule, steps=20
    )
    hook.begin()
    earlier_state = weight.optimizer.state_dict()
    for index, (action, value) in enumerate(actions):
        groups = weight.optimizer.param_groups
        if action == "write":
            groups[value % len(peaks)]["lr"] *= 1.5
            peaks[value % len(peaks)] *= 1.5
        elif action == "set":
            hook.ctx.session.set_learning_rate(value + 1)
            peaks = [peak * (value + 1) / max(peaks) for peak in peaks]
        elif action == "add":
            weight.add(lr=0.2)
            peaks.append(0.2)
            earlier_state = weight.optimizer.state_dict()
        elif action == "load":
            weight.optimizer.load_state_dict(earlier_state)
        for step in (2 * index, 2 * index + 1):
            expected = [
                peak * (1 - step / 20) * (0.5 if has_group_schedule and i == 1 else 1)
                for i, peak in enumerate(peaks)
            ]
            assert weight.train(hook, 1) == [rates(expected)]


def test_second_scheduler_is_rejected():
    weight = Weight()
    lr_scheduler.StepLR(weight.optimizer, 1)
    with pytest.raises(ValueError, match=r"second scheduler.*Remove it"):
        create_linear_hook(weight).begin()
    weight = Weight()
    hook = create_linear_hook(weight)
    with pytest.raises(ValueError, match="4 steps in a row is a second scheduler"):
        for _ in hook.steps():
            weight.optimizer.param_groups[0]["lr"] = 0.03
            weight.train(hook, 1)
    assert len(weight.moves) == 4


@pytest.mark.parametrize("is_scheduler_first", [True, False])
def test_torch_scheduler_is_recorded_and_cut_without_a_schedule(is_scheduler_first):
    weight = Weight()
    history = History()
    scheduler = lr_scheduler.ExponentialLR(weight.optimizer, 0.9)
    hook = LoopHook(weight.optimizer, [history, ReduceOnPlateau("val_loss", 0.5, 1)], steps=4)
    for _ in hook.steps():
        weight.update()
        for call in (scheduler.step, hook.step_end)[:: 1 if is_scheduler_first else -1]:
            call()
        hook.eval_end({"val_loss": 1})
    assert weight.moves == rates([0.1, 0.09, 0.081 / 2, 0.0729 / 4])
    assert history.lr[:] == rates(weight.moves)


@pytest.mark.parametrize("kind", [torch.optim.Rprop, torch.optim.ASGD])
def test_optimizer_that_ignores_the_rate_is_rejected(kind):
    with pytest.raises(ValueError, match=f"{kind.__name__} .*Use another optimizer"):
        create_linear_hook(Weight(kind=kind)).begin()


def test_new_run_on_a_used_optimizer_starts_from_the_declared_rate():
    weight = Weight(0.1, 0.01)
    for _ in range(2):
        hook = create_linear_hook(weight, steps=2)
        assert weight.train(hook, 2) == [rates([0.1, 0.01]), rates([0.05, 0.005])]
        hook.ctx.session.set_learning_rate(0.07)
    weight.optimizer.param_groups[0]["lr"] = 0.3
    assert weight.train(create_linear_hook(weight), 1) == [rates([0.3, 0.01])]


def test_lbfgs_applies_the_rate_of_each_step():
    weight = Weight(kind=torch.optim.LBFGS, max_iter=1, history_size=1)
    hook = create_linear_hook(weight, steps=4)
    for _ in hook.steps():
        weight.update(lambda: weight.optimizer.step(lambda: weight.weights[0].detach()))
        hook.step_end()
    assert weight.moves == rates([0.1, 0.075, 0.05, 0.025])


def test_step_skipped_by_the_scaler_is_counted():
    weight = torch.nn.Parameter(torch.zeros(()))
    scaler = torch.amp.GradScaler("cpu")
    optimizer = torch.optim.SGD([weight], 0.1)
    hook = LoopHook(optimizer, [LRScheduler(schedules.linear())], steps=4)
    for step in hook.steps():
        optimizer.zero_grad()
        scaler.scale(weight * (math.inf if step == 1 else 1)).backward()
        scaler.step(optimizer)
        scaler.update()
        hook.step_end()
    assert weight.item() == pytest.approx(-(0.1 + 0.05 + 0.025))


@pytest.mark.parametrize(
    "callback", [Rollback(), LRFinder(), EarlyStopping("loss", restore_best_weights=True)], ids=repr
)
def test_snapshots_are_rejected_under_an_engine_with_master_weights(callback):
    inner = Weight().optimizer
    attributes = {"__module__": "deepspeed.runtime", "optimizer": inner, "step": inner.step}
    with pytest.raises(ValueError, match="DeepSpeed keeps master copies"):
        LoopHook(type("ZeroOptimizer", (), attributes)(), [callback]).begin()


@pytest.mark.parametrize(
    "create_scheduler",
    [
        lambda optimizer: lr_scheduler.LambdaLR(optimizer, lambda step: 1.0),
        lambda optimizer: lr_scheduler.OneCycleLR(optimizer, 0.1, 10),
        lambda optimizer: lr_scheduler.ChainedScheduler(
            [lr_scheduler.CosineAnnealingWarmRestarts(optimizer, 5)]
        ),
    ],
)
def test_scheduler_that_overwrites_a_cut_is_rejected_beside_a_plateau(create_scheduler):
    weight = Weight()
    history = History()
    scheduler = create_scheduler(weight.optimizer)
    with pytest.raises(ValueError, match=r"ReduceOnPlateau sets the learning rate, but .* would undo that"):
        LoopHook(weight.optimizer, [ReduceOnPlateau("val_loss")]).begin()
    hook = LoopHook(weight.optimizer, [history], steps=1)
    for _ in hook.steps():
        weight.train(hook, 1)
        scheduler.step()
    assert history.lr[:] == rates(weight.moves)
