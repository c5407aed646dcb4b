"""An option that changed in the code takes effect on a resume. One that the run changed is kept."""

import host_lightning
import numpy as np
import pytest
import torch
from hosts import Job, rates
from one_weight import Weight

from epochend.callbacks import Checkpoint, LightningCallback, LoopHook
from epochend.core import optimizers


def resume(weight, saved, saved_hook, order):
    """Load the optimizer and the hook's state, and create the hook, in the given order."""
    hook = None
    for action in order.split():
        if action == "create":
            hook = LoopHook(weight.optimizer, steps=9)
        elif action == "optimizer":
            weight.optimizer.load_state_dict(saved.optimizer.state_dict())
        else:
            hook.load_state_dict(saved_hook.state_dict())
    hook.begin()
    return hook


@pytest.mark.parametrize(
    "order", ["create optimizer state", "create state optimizer", "optimizer create state"]
)
@pytest.mark.parametrize("weight_decay", [0.01, 0.3])
def test_code_change_applies_and_run_change_is_kept(order, weight_decay, caplog):
    saved = Weight(kind=torch.optim.AdamW, weight_decay=0.01)
    hook = LoopHook(saved.optimizer, steps=9)
    saved.train(hook, 2)
    hook.ctx.session.set_hyperparameter("beta1", 0.5)
    for _ in range(2):  # the second resume finds no further change
        weight = Weight(kind=torch.optim.AdamW, weight_decay=weight_decay)
        hook = resume(weight, saved, hook, order)
        group = weight.optimizer.param_groups[0]
        assert (group["weight_decay"], group["betas"]) == (weight_decay, (0.5, 0.999))
        saved = weight
    expected = ["Resuming at step 2 with a changed plan: weight_decay changed from 0.01 to 0.3."]
    assert caplog.messages == (expected if weight_decay == 0.3 else [])


def test_value_written_after_the_load_is_kept():
    saved = Weight(momentum=0.9)
    saved_hook = LoopHook(saved.optimizer, steps=9)
    saved.train(saved_hook, 1)
    weight = Weight(momentum=0.9)
    hook = LoopHook(weight.optimizer, steps=9)
    weight.optimizer.load_state_dict(saved.optimizer.state_dict())
    hook.load_state_dict(saved_hook.state_dict())
    weight.optimizer.param_groups[0]["momentum"] = 0.5
    assert weight.train(hook, 2) == rates([0.15, 0.175])


def test_rmsprop_gains_momentum():
    saved = Weight(kind=torch.optim.RMSprop)
    saved_hook = LoopHook(saved.optimizer, steps=9)
    saved.train(saved_hook, 1)
    weight = Weight(kind=torch.optim.RMSprop, momentum=0.9)
    hook = resume(weight, saved, saved_hook, "create optimizer state")
    first, second = weight.train(hook, 2)
    assert second > first


def create_job(framework, momentum):
    """Return an optimizer with rate 1, and a function that updates with gradient 1 and returns the weight."""
    if framework == "paddle":
        import paddle

        weight = paddle.create_parameter(
            [1], "float64", default_initializer=paddle.nn.initializer.Constant(0)
        )
        optimizer = paddle.optimizer.Momentum(1.0, momentum, [weight])
    elif framework == "torch":
        weight = torch.nn.Parameter(torch.zeros(1, dtype=torch.float64))
        optimizer = torch.optim.SGD([weight], 1.0, momentum)
    else:
        weight = optimizers.Parameter(np.zeros(1))
        optimizer = optimizers.SGD([weight], 1.0, momentum)

    def update():
        if framework == "numpy":
            weight.grad = np.ones(1)
        else:
            getattr(optimizer, "clear_grad", getattr(optimizer, "zero_grad", None))()
            weight.sum().backward()
        optimizer.step()
        return weight.data.item()

    return optimizer, update


@pytest.mark.parametrize("framework", ["torch", "numpy", "paddle"])
@pytest.mark.parametrize(("momentum", "expected"), [(0.5, 0.75), (0.25, 0.25)])
def test_momentum_after_a_checkpoint(framework, momentum, expected):
    optimizer, update = create_job(framework, 0.5)
    with LoopHook(optimizer, [Checkpoint("run", "1 step")], steps=1) as hook:
        hook.begin()
        hook.ctx.session.set_hyperparameter("momentum", 0.75)
        update()
        hook.step_end()
    optimizer, update = create_job(framework, momentum)
    LoopHook(optimizer, steps=2, resume=Checkpoint.latest("run")).begin()
    assert update() == pytest.approx(-2 - expected)


def test_lightning_resume_applies_weight_decay(caplog):
    class Module(host_lightning.Module):
        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.5, weight_decay=weight_decay)

    for weight_decay, steps in (0.0, 2), (0.5, 3):  # noqa: B007
        job = Job(steps=steps, resume=Checkpoint.latest("run"))
        host_lightning.lightning_fit(job, [LightningCallback([Checkpoint("run", "1 step")])], Module(job))
    assert job.moves == rates([0.5 * (1 - 0.5)])
    assert "weight_decay changed from 0 to 0.5" in caplog.text


def test_damaged_settings_are_rejected():
    weight = Weight()
    state = LoopHook(weight.optimizer).state_dict()
    state["rates"]["settings"]["applied"] = [{"momentum": "high"}]
    with pytest.raises(ValueError, match=r"rates\.settings\.applied is invalid"):
        hook = LoopHook(weight.optimizer)
        hook.load_state_dict(state)
        hook.begin()


@pytest.mark.parametrize(
    ("kind", "options", "flag"),
    [
        (torch.optim.SGD, {"momentum": 0.9}, "nesterov"),
        (torch.optim.Adam, {}, "maximize"),
        (torch.optim.Adam, {"weight_decay": 0.1}, "decoupled_weight_decay"),
        (torch.optim.AdamW, {}, "amsgrad"),
        (torch.optim.RMSprop, {}, "centered"),
    ],
)
@pytest.mark.parametrize("order", ["create optimizer state", "optimizer create state"])
def test_changed_flag_applies(kind, options, flag, order, caplog):
    saved = Weight(kind=kind, **options)
    saved_hook = LoopHook(saved.optimizer, steps=9)
    saved.train(saved_hook, 1)
    weight = Weight(kind=kind, **options, **{flag: True})
    moves = weight.train(resume(weight, saved, saved_hook, order), 2)
    assert weight.optimizer.param_groups[0][flag] is True
    assert caplog.messages == [f"Resuming at step 1 with a changed plan: {flag} changed from False to True."]
    if flag == "nesterov":
        assert moves == rates([0.271, 0.3439])
