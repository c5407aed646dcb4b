"""`EMA` against its formula, in every host, across resumes and rollbacks."""

import math
import random
from itertools import accumulate
from pathlib import Path

import pytest
import torch
from hosts import by_epoch, every_host, rates, run
from lightning.pytorch.callbacks import ModelCheckpoint
from schedulefree import AdamWScheduleFree
from state_models import (
    Module,
    assert_equal,
    copy_weights,
    create_model,
    fit_module,
    train_model,
    update_weights,
)

from epochend.callbacks import EMA, Checkpoint, EarlyStopping, LightningCallback, LoopHook, LRFinder, Rollback
from epochend.core.utils.errors import InvalidArgumentError

WEIGHTS = list(accumulate([-0.1] * 16))
"""The weight of `hosts.run` after each step."""


def compute_average(values, half_life):
    factors = [0.5 ** (age / half_life) for age in reversed(range(len(values)))]
    return sum(factor * value for factor, value in zip(factors, values, strict=True)) / sum(factors)


def assert_average(model, history, half_life):
    for name, tensor in model.state_dict().items():
        values = [each[name] for each in history]
        expected = compute_average(values, half_life) if tensor.is_floating_point() else values[-1]
        torch.testing.assert_close(tensor, expected)


@every_host
def test_final_weight_equals_formula_and_training_is_unchanged(host):
    job = run(host, [EMA("25%", start="3 steps")], val=lambda done: 1.0)
    assert job.moves == rates([0.1] * 16)
    assert job.weight == pytest.approx(compute_average(WEIGHTS[3:], 4), rel=1e-12)


@every_host
@pytest.mark.parametrize("first_run", [{"kill_at": 7}, {"epochs": 2}], ids=["killed", "finished"])
def test_resume_restores_average_and_training_weights(host, first_run):
    def create_callbacks():
        return [EMA("3 steps"), Checkpoint("run", "3 steps")]

    run(host, create_callbacks(), **first_run)
    job = run(host, create_callbacks(), resume=Checkpoint.latest("run"))
    assert job.weight == pytest.approx(compute_average(WEIGHTS, 3), rel=1e-12)


@every_host
@pytest.mark.parametrize("order", [1, -1])
def test_best_weights_are_the_scored_average_and_best_file_resumes_exactly(host, order):
    validate = by_epoch([2, 1, 3])
    callbacks = [
        EMA("3 steps"),
        EarlyStopping("val_loss", 9, restore_best_weights=True),
        Checkpoint("run", monitor="val_loss"),
    ]
    job = run(host, callbacks[::order], val=validate)
    assert job.weight == pytest.approx(compute_average(WEIGHTS[:8], 3), rel=1e-12)
    job = run(host, [EMA("3 steps")], val=validate, resume=Checkpoint.best("run"))
    assert job.weight == pytest.approx(compute_average(WEIGHTS, 3), rel=1e-12)


@pytest.mark.parametrize("seed", range(5))
def test_average_of_network_equals_formula(seed):
    """It covers batch-norm statistics, a layer that is unfrozen later, and evaluations at any step."""
    generator = random.Random(seed)
    half_life = generator.randint(1, 9)
    start = generator.randint(0, 4)
    unfreeze_step = generator.randint(1, 10)
    model = create_model(batch_norm=True)
    model[0].requires_grad_(False)
    history = []

    def after_step(hook):
        history.append(copy_weights(model))
        model[0].requires_grad_(hook.step >= unfreeze_step)
        if hook.step > start and generator.random() < 0.5:
            with hook.evaluation():
                assert_average(model, history[start:], half_life)
            assert_equal(copy_weights(model), history[-1])

    ema = EMA(f"{half_life} steps", f"{start} steps")
    train_model(model, torch.optim.Adam(model.parameters(), 0.05), [ema], 14, after_step=after_step)
    assert_average(model, history[start:], half_life)


def test_half_life_in_tokens_weights_steps_by_their_tokens():
    weight = torch.nn.Parameter(torch.zeros(()))
    hook = LoopHook(torch.optim.SGD([weight], 0.1), [EMA("10 tokens")], steps=3)
    for step in hook.steps():
        weight.data.fill_(step + 1)
        hook.step_end(tokens=[5, 10, 20][step])
    assert weight.item() == pytest.approx((1 / 8 + 2 / 4 + 3) / (1 / 8 + 1 / 4 + 1))


def test_average_of_bfloat16_weights_does_not_round_updates_away():
    weight = torch.nn.Parameter(torch.ones((), dtype=torch.bfloat16))
    hook = LoopHook(torch.optim.SGD([weight], 0.1), [EMA("200 steps")], steps=600)
    values = [1.0] * 400 + [1.25] * 200
    for step in hook.steps():
        weight.data.fill_(values[step])
        hook.step_end()
    assert weight.item() == pytest.approx(compute_average(values, 200), abs=2**-8)


def test_frozen_parameters_and_infinite_masks_have_no_average():
    model = create_model()
    model[0].requires_grad_(False)
    model.register_buffer("mask", torch.tensor([0, -math.inf]))
    hook = train_model(model, torch.optim.SGD(model.parameters(), 0.1), [EMA("2 steps")], 3)
    assert list(hook.ctx.session.export_snapshots()["weight average"]["weights"]) == ["3.weight", "3.bias"]
    assert model.mask.tolist() == [0, -math.inf]


@pytest.mark.parametrize("order", [1, -1])
@pytest.mark.parametrize(("nan_step", "restored_step"), [(2, 0), (7, 5)])
def test_rollback_restores_average_exactly(order, nan_step, restored_step):
    model = create_model(batch_norm=True)
    callbacks = [EMA("3 steps"), Rollback("5 steps", check_every="1 step")][::order]
    train_model(model, torch.optim.Adam(model.parameters(), 0.01), callbacks, 10, nan_step=nan_step)

    expected = create_model(batch_norm=True)
    optimizer = torch.optim.Adam(expected.parameters(), 0.01)
    batches = [*range(restored_step), *range(nan_step + 1, 10)]
    hook = LoopHook(optimizer, [EMA("3 steps")], steps=len(batches), model=expected)
    for step in hook.steps():
        hook.step_end(update_weights(expected, optimizer, batches[step]))
    assert_equal(copy_weights(model), copy_weights(expected))


def test_error_inside_evaluation_leaves_the_training_weights():
    model = create_model()
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    hook = LoopHook(optimizer, [EMA("3 steps")], steps=9, model=model)
    for step in range(3):
        hook.step_end(update_weights(model, optimizer, step))
    expected = copy_weights(model)
    with pytest.raises(ZeroDivisionError), hook.evaluation(), hook.evaluation():
        assert not torch.equal(model[0].weight, expected["0.weight"])
        raise ZeroDivisionError
    assert_equal(copy_weights(model), expected)
    with pytest.raises(RuntimeError, match=r"Step 3 ran inside hook\.evaluation"), hook.evaluation():
        hook.step_end(update_weights(model, optimizer, 3))
    assert_equal(copy_weights(model), expected)


@pytest.mark.parametrize("copy", [True, False])
def test_checkpoint_inside_evaluation_holds_the_training_weights(copy):
    model = create_model()
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    hook = LoopHook(optimizer, [EMA("3 steps")], steps=9, model=model)
    for step in range(3):
        hook.step_end(update_weights(model, optimizer, step))
    expected = copy_weights(model)
    with hook.evaluation():
        average = copy_weights(model)
        hook.ctx.session.capture_checkpoint(copy=copy)(Path("saved.pt"))
        assert_equal(copy_weights(model), average)
    assert_equal(dict(torch.load("saved.pt")["model"]), expected)


def test_evaluation_switches_schedule_free_optimizer_without_changing_the_run():
    def train(evaluates):
        model = create_model()
        optimizer = AdamWScheduleFree(model.parameters(), 0.05)
        optimizer.train()

        def evaluate(hook):
            with hook.evaluation():
                assert not optimizer.param_groups[0]["train_mode"]

        train_model(model, optimizer, [], 9, after_step=evaluate if evaluates else None)
        return copy_weights(model)

    assert_equal(train(evaluates=True), train(evaluates=False))


def test_validation_outside_evaluation_and_a_lost_average_are_reported(caplog):
    model = create_model()
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    hook = train_model(model, optimizer, [EMA()], 3, after_step=lambda hook: hook.eval_end({"val_loss": 1}))
    assert caplog.text.count("inside `with hook.evaluation():`") == 1
    resumed = LoopHook(optimizer, [EMA()], steps=3, model=model)
    resumed.load_state_dict(hook.state_dict())
    resumed.begin()
    assert "EMA starts at step 3" in caplog.text


def test_average_starts_after_a_sweep_also_on_a_resume(caplog):
    def train(directory, **options):
        model = create_model()
        callbacks = [LRFinder(24, apply=True), EMA("3 steps"), Checkpoint(directory, "1 step", keep=None)]
        train_model(model, torch.optim.SGD(model.parameters(), 0.01), callbacks, 30, **options)
        return copy_weights(model)

    expected = train("run")
    assert_equal(train("resumed", resume=min(Path("run").glob("step-*"))), expected)
    assert "EMA starts" not in caplog.text


def test_users_own_checkpoint_can_hold_the_average():
    def train_until(steps, saved=None):
        model = create_model()
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        hook = LoopHook(optimizer, [EMA("3 steps")], steps=steps, model=model)
        if saved is not None:
            model.load_state_dict(saved["model"])
            hook.load_state_dict(saved["hook"])
            hook.ctx.session.load_persistent_snapshots(saved["snapshots"])
        for step in hook.steps():
            hook.step_end(update_weights(model, optimizer, step))
        snapshots = hook.ctx.session.export_snapshots()
        return {"model": model.state_dict(), "hook": hook.state_dict(), "snapshots": snapshots}

    assert_equal(train_until(9, train_until(4))["model"], train_until(9)["model"])


def test_invalid_settings_are_rejected():
    with pytest.raises(InvalidArgumentError, match="half_life must be more than 0"):
        EMA("0 steps")
    with pytest.raises(ValueError, match="two EMA callbacks"):
        LoopHook(torch.optim.SGD(create_model().parameters(), 0.1), [EMA(), EMA("2%")], steps=9).begin()


@pytest.mark.parametrize("weights_only", [False, True])
def test_lightnings_own_best_checkpoint_holds_the_validated_average(weights_only):
    module = Module(val_losses=[2, 1, 3])
    saver = ModelCheckpoint("run", monitor="val_loss", save_weights_only=weights_only)
    fit_module(module, [LightningCallback([EMA("3 steps")]), saver], 3)
    assert_equal(copy_weights(module), module.validated_weights[2])
    assert_equal(dict(torch.load(saver.best_model_path)["state_dict"]), module.validated_weights[1])
    if not weights_only:
        resumed = Module(val_losses=[2, 1, 3])
        fit_module(resumed, [LightningCallback([EMA("3 steps")])], 3, resume=saver.best_model_path)
        assert_equal(copy_weights(resumed), copy_weights(module))
