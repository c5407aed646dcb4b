"""optimizers.SGD against PyTorch Mobile's numbers and torch's own."""

import json
import pickle
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from epochend.core.optimizers import SGD, Parameter

CASES = json.loads((Path(__file__).parents[2] / "reference/mobile_sgd.json").read_text())["cases"]


def build_optimizer(config, values):
    params = [Parameter(np.array(value)) for value in values]
    groups = [{"params": [p], **(g["options"] or {})} for p, g in zip(params, config["groups"], strict=True)]
    return params, SGD(groups, **config["defaults"])


@pytest.mark.parametrize("reloaded", [False, True])
@pytest.mark.parametrize("case", CASES, ids=lambda case: case["name"])
def test_reference(case, reloaded):
    params, optimizer = build_optimizer(
        case["config"], [group["initial"] for group in case["config"]["groups"]]
    )
    for grads, expected in zip(case["grads"], case["params"], strict=True):
        if reloaded:
            saved = json.dumps(optimizer.state_dict(), default=np.ndarray.tolist)
            params, optimizer = build_optimizer(case["config"], [param.data for param in params])
            optimizer.load_state_dict(json.loads(saved))
        for param, grad in zip(params, grads, strict=True):
            param.grad = None if grad is None else np.array(grad)
        optimizer.step()
        for param, values in zip(params, expected, strict=True):
            assert param.data == pytest.approx(values, rel=1e-12)


@settings(derandomize=True, database=None, deadline=None, max_examples=30)
@given(st.lists(st.floats(0, 1), min_size=4, max_size=4), st.booleans(), st.booleans())
def test_against_torch(numbers, nesterov, maximize):
    lr, momentum, dampening, decay = numbers
    nesterov = nesterov and momentum > 0
    options = (lr, momentum, 0 if nesterov else dampening, decay, nesterov)
    start, *grads = np.random.default_rng(0).normal(size=(6, 2, 3))
    ours, theirs = Parameter(start.copy()), torch.tensor(start)
    optimizers = (
        SGD([ours], *options, maximize=maximize),
        torch.optim.SGD([theirs], *options, maximize=maximize),
    )
    for grad in grads:
        ours.grad, theirs.grad = grad, torch.tensor(grad)
        for optimizer in optimizers:
            optimizer.step()
    np.testing.assert_allclose(ours.data, theirs.numpy(), rtol=1e-9, atol=1e-12)


def test_array_is_updated_in_place_and_gradient_is_unchanged():
    weights = np.ones(2, np.float32)
    param = Parameter(weights)
    optimizer = SGD([param], lr=0.5, momentum=0.5)

    def closure():
        param.grad = np.ones(2) if param.grad is None else param.grad
        return 7.0

    assert [optimizer.step(closure), optimizer.step()] == [7.0, None]
    assert (weights.tolist(), param.grad.tolist()) == ([-0.25, -0.25], [1, 1])
    optimizer.zero_grad(set_to_none=False)
    assert param.grad.tolist() == [0, 0]
    optimizer.zero_grad()
    assert param.grad is None


def test_saved_state_and_pickles_are_copies():
    param = Parameter(0)
    optimizer = SGD([param], lr=1, momentum=0.5)
    param.grad = 1.0
    optimizer.step()
    optimizer.hooked = lambda: None
    saved, twin = optimizer.state_dict(), pickle.loads(pickle.dumps(optimizer))
    optimizer.step()
    optimizer.load_state_dict(saved)
    optimizer.step()
    twin.step()
    assert (param.data, twin.param_groups[0]["params"][0].data) == (-4, -2.5)
    assert saved["state"][0]["momentum_buffer"] == 1


ONE = Parameter([1.0])


@pytest.mark.parametrize(
    ("params", "options", "message"),
    [
        ([ONE], {"lr": -1}, "lr must be"),
        ([ONE], {"lr": float("nan")}, "lr must be"),
        ([ONE], {"momentum": -1}, "momentum must be"),
        ([ONE], {"nesterov": True}, "Nesterov"),
        ([ONE], {"nesterov": True, "momentum": 0.9, "dampening": 0.1}, "Nesterov"),
        ([{"params": [ONE], "weight_decay": -1}], {}, "weight_decay must be"),
        ([{"params": [ONE], "momentun": 0.9}], {}, "Did you mean 'momentum'"),
        ([{"params": [ONE]}, {"params": [ONE]}], {}, "appears twice"),
        ([], {}, "no parameters"),
        ([np.ones(2)], {}, r"Parameter\(array\)"),
        ({ONE}, {}, "as a list"),
    ],
)
def test_bad_arguments(params, options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        SGD(params, **options)


def test_gradient_of_the_wrong_shape_updates_nothing():
    good, bad = Parameter([1.0]), Parameter([1.0, 1.0])
    good.grad = bad.grad = np.ones(1)
    with pytest.raises(ValueError, match="shape"):
        SGD([good, bad]).step()
    assert good.data == [1]


def test_state_of_another_model_is_rejected():
    other = Parameter([1.0, 1.0])
    other.grad = np.ones(2)
    source = SGD([other], momentum=0.9)
    source.step()
    with pytest.raises(ValueError, match="same model"):
        SGD([ONE]).load_state_dict(source.state_dict())
    with pytest.raises(ValueError, match="same groups"):
        SGD([ONE, other]).load_state_dict(source.state_dict())
