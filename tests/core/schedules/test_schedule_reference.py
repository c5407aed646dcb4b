"""The original systems' recorded rates, and schedules in a live run, measured by the change of a weight."""

import json
from pathlib import Path

import pytest
import torch
from hosts import every_host, rates, run

from epochend.callbacks import LoopHook, LRScheduler, MultiplicativeLRLambda, ReduceOnPlateau, StepLRLambda
from epochend.core import optimizers
from epochend.core import schedules as S


def format_case_id(case):
    """An id that contains "paddle" is skipped where paddle is not installed."""
    return f"{case['name']} {case['config'].get('backend', '')}".strip()


def parametrize_cases(system):
    cases = json.loads((Path(__file__).parents[2] / f"reference/{system}.json").read_text())["cases"]
    return pytest.mark.parametrize("case", cases, ids=format_case_id)


def create_weight(framework):
    if framework == "paddle":
        import paddle

        return paddle.create_parameter([1], "float64")
    return torch.zeros(1, dtype=torch.float64, requires_grad=True)


def measure_update(weight, optimizer):
    """Return the size of one update from 0 with gradient 1."""
    if isinstance(weight, torch.Tensor):
        weight.data.zero_()
        weight.grad = torch.ones_like(weight)
    else:
        import paddle

        weight.set_value(paddle.zeros_like(weight))
        weight.grad = paddle.ones_like(weight)
    optimizer.step()
    return -weight.item()


def measure_run(weight, optimizer, callbacks, **length):
    hook, observed = LoopHook(optimizer, callbacks, **length), []
    for _ in hook.steps():
        observed.append(measure_update(weight, optimizer))
        hook.step_end()
    return observed


def create_sgd(framework, lr, decay=None):
    weight = create_weight(framework)
    return weight, *optimizers.get([weight], "sgd", lr, decay)


def approx_rates(rates):
    return pytest.approx(rates, rel=1e-9, abs=1e-15)


@parametrize_cases("federatedscope")
def test_federatedscope_in_two_rounds_on_one_optimizer(case):
    config = dict(case["config"])
    weight, optimizer, _ = create_sgd("torch", config.pop("learning_rate"))
    callbacks = [LRScheduler(S.get(**config, interval="step"))]
    for _ in range(2):
        assert measure_run(weight, optimizer, callbacks, steps=len(case["lr"])) == approx_rates(case["lr"])


@parametrize_cases("paddle_polynomial")
@pytest.mark.parametrize("framework", ["torch", "paddle"])
def test_polynomial_recipe(case, framework):
    weight, optimizer, _ = create_sgd(framework, 123.0)
    callbacks = [LRScheduler(S.get("Polynomial", **case["config"]))]
    assert measure_run(weight, optimizer, callbacks, steps=len(case["lr"])) == approx_rates(case["lr"])


@parametrize_cases("deepxde")
def test_deepxde(case):
    config = case["config"]
    decay = ("lambda", config["lambda_values"].__getitem__) if "lambda_values" in config else config["decay"]
    weight, optimizer, schedule = create_sgd(
        config["backend"].removeprefix("py"), config["learning_rate"], decay
    )
    assert measure_run(weight, optimizer, [LRScheduler(schedule)], steps=len(case["lr"])) == approx_rates(
        case["lr"]
    )


@parametrize_cases("mindspore_lite")
def test_mindspore_lite(case):
    config = case["config"]
    if config["lambda"] == "step":
        rule = StepLRLambda(config["step_size"], config["gamma"])
    else:
        rule = MultiplicativeLRLambda(config["factor"])
    weight, optimizer, _ = create_sgd("torch", config["learning_rate"])
    callbacks = [LRScheduler(rule, every=f"{config['step']} epochs")]
    observed = measure_run(weight, optimizer, callbacks, epochs=len(case["lr"]), steps_per_epoch=2)
    assert observed[::2] == observed[1::2] == pytest.approx(case["lr"], rel=1e-5)


@pytest.mark.parametrize(("kind", "options"), [(torch.optim.SGD, {"momentum": 0.5}), (torch.optim.Adam, {})])
def test_one_cycle_moves_a_weight_as_torch_does_momentum_included(kind, options):
    actual, reference = create_weight("torch"), create_weight("torch")
    optimizer, expected = kind([reference], lr=1, **options), []
    scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.1, 12)
    for _ in range(12):
        expected.append(measure_update(reference, optimizer))
        scheduler.step()
    callbacks = [LRScheduler(S.get("OneCycleLR", max_lr=0.1, interval="step"))]
    assert measure_run(actual, kind([actual], lr=1, **options), callbacks, steps=12) == approx_rates(expected)


def test_one_schedule_for_each_group_matches_a_max_lr_list():
    peaks = [0.1, 0.4]
    actual, reference = (
        torch.optim.SGD([{"params": [create_weight("torch")]} for _ in peaks], lr=1) for _ in range(2)
    )
    scheduler = torch.optim.lr_scheduler.OneCycleLR(reference, peaks, 8)
    callbacks = [
        LRScheduler(S.get("OneCycleLR", max_lr=p, interval="step"), groups=[i]) for i, p in enumerate(peaks)
    ]
    hook = LoopHook(actual, callbacks, steps=8)
    for _ in hook.steps():
        for group, native in zip(actual.param_groups, reference.param_groups, strict=True):
            assert measure_update(group["params"][0], actual) == approx_rates(
                measure_update(native["params"][0], reference)
            )
        hook.step_end()
        scheduler.step()


def test_step_decay_in_epochs_of_unknown_and_changing_length():
    weight, optimizer, _ = create_sgd("torch", 1.0)
    hook, observed = LoopHook(optimizer, [LRScheduler(S.step("1 epoch", 0.5))], epochs=3), []
    for epoch in hook.epochs():
        for _ in hook.batches(iter(range((2, 3, 1)[epoch]))):
            observed.append(measure_update(weight, optimizer))
            hook.step_end()
    assert observed == [1, 1, 0.5, 0.5, 0.5, 0.25]


@pytest.mark.parametrize("stop", range(1, 7))
def test_phases_in_mixed_units_resume_at_any_step(stop):
    schedule = S.sequence(S.linear(warmup="2 steps", length="140 tokens"), S.ramp(3, 5, "2 steps"))
    tokens, observed, state = (93, 7, 10, 20, 10, 500, 1, 1), [], None
    for last in (stop, len(tokens)):
        weight, optimizer, _ = create_sgd("torch", 1.0)
        hook = LoopHook(optimizer, [LRScheduler(schedule)], steps=len(tokens))
        if state:
            hook.load_state_dict(json.loads(state))
        while hook.step < last:
            hook.step_begin()
            observed.append(measure_update(weight, optimizer))
            hook.step_end(tokens=tokens[hook.step])
        state = json.dumps(hook.state_dict())
    assert observed == [0.5, 1, 1, 0.75, 0.25, 3, 4, 5]


@pytest.mark.parametrize("patience", [0, 1, 3])
def test_plateau_patience_is_one_more_than_in_torch(patience):
    (weight, optimizer, _), (native_weight, native, _) = create_sgd("torch", 1.0), create_sgd("torch", 1.0)
    scheduler = torch.optim.lr_scheduler.ReduceLROnPlateau(native, factor=0.5, patience=patience)
    plateau = ReduceOnPlateau("val_loss", factor=0.5, patience=patience + 1, threshold=1e-4)
    losses = [3, 2, 2, 2.5, 1.99999, 2, 1, 1, 1, 1, 1, 1, 1]
    hook = LoopHook(optimizer, [plateau], epochs=len(losses))
    for epoch in hook.epochs():
        assert measure_update(weight, optimizer) == measure_update(native_weight, native)
        hook.step_end()
        hook.eval_end({"val_loss": losses[epoch]})
        scheduler.step(losses[epoch])
    assert measure_update(weight, optimizer) < 1


@every_host
def test_names_by_the_epoch_and_by_the_step_give_the_same_rates_in_every_host(host):
    step_decay = S.get("StepLR", step_size=1, gamma=0.5, interval="epoch")
    recipe = S.get("Polynomial", learning_rate=0.6, warmup_epoch=1)
    job = run(host, [LRScheduler(step_decay), LRScheduler(recipe)], epochs=3, batches=4, accumulate=2)
    assert job.moves == rates([0, 0.3, 0.6 / 2, 0.5 / 2, 0.4 / 4, 0.3 / 4])
