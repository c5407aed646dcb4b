"""optimizers.get for torch and paddle parameters."""

import paddle
import pytest
import torch

from epochend.callbacks import LoopHook, LRScheduler
from epochend.core import optimizers, schedules

frameworks = pytest.mark.parametrize("framework", ["torch", "paddle"])


def get_weight(framework):
    if framework == "torch":
        return torch.nn.Parameter(torch.ones(1, dtype=torch.float64))
    return paddle.create_parameter([1], "float64", default_initializer=paddle.nn.initializer.Constant(1))


def train(weight, optimizer, schedule, steps, loss_of):
    """The weight after each step."""

    def closure():
        optimizer.zero_grad() if isinstance(weight, torch.Tensor) else optimizer.clear_grad()
        loss = loss_of(weight).sum()
        loss.backward()
        return loss

    hook, seen = LoopHook(optimizer, [LRScheduler(schedule)], steps=steps), []
    for _ in hook.steps():
        if type(optimizer).__name__ == "LBFGS":
            optimizer.step(closure)
        else:
            closure()
            optimizer.step()
        hook.step_end()
        seen.append(weight.item())
    return seen


@frameworks
@pytest.mark.parametrize("name", ["adam", "sgd", "rmsprop", "adamw"])
def test_each_name_builds_its_class_and_follows_its_decay(framework, name):
    weight = get_weight(framework)
    optimizer, schedule = optimizers.get(iter([weight]), name, 0.01, ("step", 1, 0), weight_decay=0.1)
    assert (type(optimizer).__module__.split(".")[0], type(optimizer).__name__.lower()) == (framework, name)
    first, second = train(weight, optimizer, schedule, 2, lambda w: w)
    assert first == second < 1
    assert not optimizers.is_external_optimizer(name)


@pytest.mark.parametrize(
    ("framework", "decay", "expected"),
    [
        ("torch", 0.5, 0.625**2),
        ("torch", ["l2", 0.5], 0.625**2),
        ("paddle", 0.5, 0.625**2),
        ("paddle", paddle.regularizer.L2Decay(0.5), 0.625**2),
        ("paddle", ("l1", 0.5), 0.25),
    ],
)
def test_weight_decay(framework, decay, expected):
    weight = get_weight(framework)
    optimizer, schedule = optimizers.get([weight], "sgd", 0.75, weight_decay=decay)
    first, second = train(weight, optimizer, schedule, 2, lambda w: w * 0)
    assert (first, second) == pytest.approx((0.625, expected))


@frameworks
@pytest.mark.parametrize("name", ["L-BFGS", "L-BFGS-B"])
def test_lbfgs_has_deepxdes_options_and_runs_under_the_hook(framework, name, caplog):
    weight = get_weight(framework)
    optimizer, schedule = optimizers.get([weight], name, learning_rate=1e-3, decay=("exponential", 0.5))
    assert "ignored" in caplog.text
    assert optimizers.is_external_optimizer(name)
    expected = {
        "history_size": 100,
        "tolerance_change": 0,
        "tolerance_grad": 1e-8,
        "max_iter": 1000,
        "max_eval": 1250,
        "line_search_fn": "strong_wolfe",
    }
    assert expected.items() <= (optimizer.defaults if framework == "torch" else vars(optimizer)).items()
    assert train(weight, optimizer, schedule, 2, lambda w: (w - 3) ** 2) == pytest.approx([3, 3])


def test_lbfgs_options():
    optimizer, _ = optimizers.get([get_weight("torch")], "L-BFGS", options={"maxiter": 8, "maxls": 0})
    assert [optimizer.defaults[key] for key in ("lr", "max_eval", "line_search_fn")] == [1, 10, None]


def test_optimizer_is_passed_through():
    ready = torch.optim.Adagrad([get_weight("torch")])
    assert optimizers.get(None, ready) == (ready, schedules.constant())
    assert optimizers.get(None, ready, decay=schedules.cosine()) == (ready, schedules.cosine())


@frameworks
@pytest.mark.parametrize(
    ("name", "arguments", "message"),
    [
        ("adam", {}, "needs a learning rate"),
        ("adam", {"learning_rate": float("nan")}, "finite"),
        ("adma", {"learning_rate": 1}, "Did you mean 'adam'"),
        ("adam", {"learning_rate": 1, "decay": ("steps", 1, 1)}, "Did you mean 'step'"),
        ("adam", {"learning_rate": 1, "options": {"maxiter": 1}}, "for L-BFGS"),
        ("adamw", {"learning_rate": 1}, "L2 weight decay"),
        ("adamw", {"learning_rate": 1, "weight_decay": ("l1", 0.1)}, "weight decay"),
        ("L-BFGS", {"weight_decay": 0.1}, "no weight decay"),
        ("L-BFGS", {"options": {"max_iter": 1}}, "Did you mean 'maxiter'"),
    ],
)
def test_bad_arguments(framework, name, arguments, message):
    with pytest.raises(ValueError, match=message):
        optimizers.get([get_weight(framework)], name, **arguments)


@pytest.mark.parametrize("params", [[], [optimizers.Parameter(1.0)]])
def test_other_parameters_are_rejected(params):
    with pytest.raises(ValueError, match="torch or paddle parameters"):
        optimizers.get(params, "sgd", 0.1)
