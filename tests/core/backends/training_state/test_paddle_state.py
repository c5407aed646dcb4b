"""The training state of a paddle run."""

import math

import numpy as np
import paddle
import pytest

from epochend.callbacks import EMA, Checkpoint, LoopHook
from epochend.core.backends.staging import get_leaves


def test_parameter_outside_the_model_is_saved():
    def train_until(steps):
        net = paddle.nn.Sequential(paddle.nn.Linear(1, 1))
        scale = paddle.create_parameter([], "float32", default_initializer=paddle.nn.initializer.Constant(0))
        optimizer = paddle.optimizer.SGD(1.0, [scale, *net.parameters()])
        hook = LoopHook(
            optimizer, [Checkpoint("run", "1 step")], steps=steps, model=net, resume=Checkpoint.latest("run")
        )
        for _ in hook.steps():
            (scale * 1).backward()
            optimizer.step()
            optimizer.clear_grad()
            hook.step_end()
        return net, scale.item()

    net, _ = train_until(2)
    assert train_until(3)[1] == -3
    missing, _ = net.set_state_dict(paddle.load(str(Checkpoint.latest("run") / "model.pdparams")))
    assert not missing


def create_model():
    paddle.seed(0)
    model = paddle.nn.Sequential(paddle.nn.Linear(4, 6), paddle.nn.BatchNorm1D(6), paddle.nn.Linear(6, 1))
    model[0].weight.stop_gradient = True
    return model


def update_weights(model, optimizer, step):
    inputs = paddle.to_tensor(np.random.default_rng(step).normal(size=(8, 4)), "float32")
    (model(inputs) - 1).square().mean().backward()
    optimizer.step()
    optimizer.clear_grad()


def copy_weights(model):
    return {name: tensor.numpy().tolist() for name, tensor in model.state_dict().items()}


def test_snapshot_omits_frozen_weight_but_not_running_statistics():
    model = create_model()
    other = paddle.nn.Linear(2, 2)
    optimizer = paddle.optimizer.Adam(0.1, parameters=model.parameters())
    session = LoopHook(optimizer, steps=9, model=model, state={"other": other}).ctx.session
    old = session.snapshot()
    update_weights(model, optimizer, 0)
    expected = [copy_weights(model), copy_weights(other)]
    snapshot = session.snapshot(reuse=old)
    assert "0.weight" not in snapshot["weights"]
    assert set(map(id, get_leaves(old))) >= set(map(id, snapshot["weights"].values()))
    model[0].weight.stop_gradient = False
    update_weights(model, optimizer, 1)
    other.bias.set_value(np.full(2, math.nan, "float32"))
    assert session.has_nonfinite_state()
    session.restore(snapshot)
    assert [copy_weights(model), copy_weights(other)] == expected
    assert session.is_state_finite()


def test_statistics_backup_repairs_nan():
    model = create_model()
    session = LoopHook(paddle.optimizer.SGD(0.1, model.parameters()), steps=9, model=model).ctx.session
    backup = session.create_statistics_backup()
    model[1]._variance.set_value(np.array([math.nan, 2, 2, 2, 2, 2], "float32"))
    assert session.has_nonfinite_state()
    backup.repair()
    assert model[1]._variance.tolist() == [1, 2, 2, 2, 2, 2]


def test_trainable_only_checkpoint_with_average_resumes_exactly():
    def train_until(steps, directory, shift=0.0):
        model = create_model()
        model[0].weight.set_value(model[0].weight + shift)
        optimizer = paddle.optimizer.Adam(0.1, parameters=model.parameters())
        callbacks = [EMA("2 steps"), Checkpoint(directory, "2 steps", trainable_only=True)]
        hook = LoopHook(optimizer, callbacks, steps=steps, model=model, resume=Checkpoint.latest(directory))
        for step in hook.steps():
            update_weights(model, optimizer, step)
            hook.step_end()
        return copy_weights(model)

    train_until(3, "run")
    assert "0.weight" not in paddle.load(str(Checkpoint.latest("run") / "model.pdparams"))
    with pytest.raises(ValueError, match="frozen parameter"):
        train_until(6, "run", shift=1.0)
    assert train_until(6, "run") == train_until(6, "uninterrupted")
