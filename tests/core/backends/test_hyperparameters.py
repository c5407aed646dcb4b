"""`ParamScheduler` and one-cycle's momentum, measured by how the weights move."""

import paddle
import pytest
import torch
from hosts import every_host, rates, run
from one_weight import Weight

from epochend.callbacks import LoopHook, LRScheduler, ParamScheduler
from epochend.core import schedules

DECAY = schedules.ramp(0.04, 0.4, "10 steps")


def compute_decayed_weights(decays):
    """Return the weights after each step, from 1, with no gradient and rate 0.1."""
    weights = [1.0]
    for decay in decays:
        weights.append(weights[-1] * (1 - 0.1 * decay))
    return weights[1:]


def train_torch(kind, callbacks, gradients, **options):
    weight = torch.nn.Parameter(torch.ones((), dtype=torch.float64))
    optimizer = kind([weight], 0.1, **options)
    weights = []
    hook = LoopHook(optimizer, callbacks, steps=len(gradients))
    for step in hook.steps():
        weight.grad = torch.full_like(weight, gradients[step])
        optimizer.step()
        hook.step_end()
        weights.append(weight.item())
    return weights


def train_paddle(kind, callbacks, gradients, **options):
    weight = paddle.create_parameter([], "float64", default_initializer=paddle.nn.initializer.Constant(1))
    optimizer = kind(0.1, parameters=[weight], **options)
    weights = []
    hook = LoopHook(optimizer, callbacks, steps=len(gradients))
    for step in hook.steps():
        (weight * gradients[step]).backward()
        optimizer.step()
        optimizer.clear_grad()
        hook.step_end()
        weights.append(weight.item())
    return weights


@pytest.mark.parametrize(
    ("train", "kind"),
    [
        (train_torch, torch.optim.SGD),
        (train_torch, torch.optim.AdamW),
        (train_paddle, paddle.optimizer.SGD),
        (train_paddle, paddle.optimizer.Momentum),
        (train_paddle, paddle.optimizer.AdamW),
    ],
)
def test_weight_decay(train, kind):
    options = {"momentum": 0.0} if kind is paddle.optimizer.Momentum else {}
    weights = train(kind, [ParamScheduler("weight_decay", DECAY)], [0.0] * 10, **options)
    assert weights == pytest.approx(
        compute_decayed_weights(0.04 + 0.036 * step for step in range(10)), rel=1e-6
    )
    assert (1 - weights[5] / weights[4]) / 0.1 == pytest.approx(0.22, rel=1e-5)


@pytest.mark.parametrize(
    ("train", "kind"), [(train_torch, torch.optim.SGD), (train_paddle, paddle.optimizer.Momentum)]
)
def test_momentum(train, kind):
    weights = train(kind, [ParamScheduler("momentum", schedules.ramp(0.5, 0.9, "4 steps"))], [1.0] * 3)
    assert weights == pytest.approx([0.9, 0.9 - 0.16, 0.74 - 0.1 * (1 + 0.7 * 1.6)], rel=1e-6)


@pytest.mark.parametrize(("kind", "options"), [(torch.optim.SGD, {"momentum": 0.9}), (torch.optim.Adam, {})])
def test_one_cycle_moves_the_weights_as_torch_does(kind, options):
    gradients = [1.0, -2.0, 0.5, 3.0, -1.0] * 2
    callback = LRScheduler(schedules.get("OneCycleLR", max_lr=0.3, total_steps=10, interval="step"))
    weight = torch.nn.Parameter(torch.ones((), dtype=torch.float64))
    optimizer = kind([weight], 0.1, **options)
    scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.3, 10)
    for gradient in gradients:
        weight.grad = torch.full_like(weight, gradient)
        optimizer.step()
        scheduler.step()
    assert train_torch(kind, [callback], gradients, **options)[-1] == pytest.approx(weight.item(), rel=1e-12)


def test_group_at_zero_stays_at_zero_across_a_resume():
    def create_run():
        weight = Weight(0.1, 0.1)
        weight.optimizer.param_groups[0]["weight_decay"] = 0.1
        callback = ParamScheduler("weight_decay", schedules.ramp(0, 0.4, "4 steps"))
        return weight, LoopHook(weight.optimizer, [callback])

    weight, hook = create_run()
    resumed, resumed_hook = create_run()
    resumed.optimizer.load_state_dict(weight.optimizer.state_dict())
    resumed_hook.load_state_dict(hook.state_dict())
    assert resumed.train(resumed_hook, 2)[1] == rates([0.1 * (1 - 0.1 * 0.1), 0.1])


def test_paddle_optimizer_without_weight_decay_is_skipped_in_a_list():
    weights = [paddle.create_parameter([1], "float32") for _ in range(2)]
    members = [
        paddle.optimizer.AdamW(parameters=[weight], weight_decay=decay)
        for weight, decay in zip(weights, (0.1, 0.0), strict=True)
    ]
    hook = LoopHook(members, [ParamScheduler("weight_decay", schedules.ramp(0, 0.4, "2 steps"))], steps=2)
    hook.step_end()
    assert hook.ctx.session.backend.optimizer.read_hyperparameter("weight_decay") == rates([0.2, 0])


@every_host
def test_custom_setter_receives_the_value_of_each_step(host):
    received = []
    used = []
    callback = ParamScheduler(received.append, schedules.ramp(0, 0.4, "100%"))
    run(host, [callback], epochs=1, loss=lambda done, batch: used.append(received[-1]) or 1.0)
    assert used == rates([0, 0.1, 0.2, 0.3])


def test_beta_of_one_and_paddle_groups_are_rejected():
    with pytest.raises(ValueError, match="beta2 must stay below 1"):
        train_torch(torch.optim.Adam, [ParamScheduler("beta2", schedules.constant())], [1.0])
    with pytest.raises(ValueError, match="one optimizer and one hook for each"):
        train_paddle(paddle.optimizer.SGD, [LRScheduler(schedules.linear(), groups=[0])], [1.0])


def test_set_hyperparameter_skips_a_group_at_zero():
    weights = [torch.nn.Parameter(torch.ones(())) for _ in range(2)]
    groups = [{"params": [weights[0]], "weight_decay": 0.1}, {"params": [weights[1]]}]
    optimizer = torch.optim.SGD(groups, 1.0)
    session = LoopHook(optimizer, [], steps=2).ctx.session

    def update():
        for weight in weights:
            weight.grad = torch.zeros(())
        optimizer.step()
        return [weight.item() for weight in weights]

    session.set_hyperparameter("weight_decay", 0.5)
    assert update() == [0.5, 1]
    session.set_hyperparameter("weight_decay", 0.25, groups=[1])
    assert update() == [0.25, 0.75]
    with pytest.raises(ValueError, match="weight_decay"):
        session.set_hyperparameter("weight_decay", -1)
    assert session.get_hyperparameter("weight_decay") == 0.5
