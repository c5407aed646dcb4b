"""`MetricMonitor`, through `ReduceOnPlateau` and `EarlyStopping`."""

import math

import pytest
import torch
from hosts import by_epoch, every_host, rates, run
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from one_weight import Weight

from epochend.callbacks import Checkpoint, EarlyStopping, LoopHook, LRScheduler, ReduceOnPlateau, from_config
from epochend.core import schedules
from epochend.core.utils.errors import InvalidArgumentError


def measure_moves(callbacks, values):
    return run("numpy", callbacks, epochs=len(values) + 1, batches=1, val=by_epoch(values, 1)).moves


@settings(
    max_examples=150, derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck)
)
@given(
    values=st.lists(st.sampled_from([1.0, 1.01, 1.3, 2.0, 3.1, math.nan]), min_size=1, max_size=12),
    patience=st.integers(1, 3),
    options=st.fixed_dictionaries(
        {
            "mode": st.sampled_from(["min", "max"]),
            "cooldown": st.integers(0, 2),
            "min_lr": st.sampled_from([0, 0.03]),
            "threshold": st.sampled_from([0, 0.05]),
            "threshold_mode": st.sampled_from(["rel", "abs"]),
        }
    ),
)
def test_plateau_equals_torch_scheduler_with_patience_minus_one(values, patience, options):
    weight = Weight()
    torch_scheduler = torch.optim.lr_scheduler.ReduceLROnPlateau(
        weight.optimizer, factor=0.5, patience=patience - 1, **options
    )
    for value in [*values, 0]:
        weight.update()
        torch_scheduler.step(value)
    assert measure_moves([ReduceOnPlateau("val_loss", 0.5, patience, **options)], values) == rates(
        weight.moves
    )


@pytest.mark.parametrize(
    ("values", "options", "epochs"),
    [
        ([3, 2, 2, 1, 1, 1, 0], {}, 6),
        ([math.nan, math.nan, 1], {}, 2),
        ([math.inf, 1, 1, 1, 0], {}, 4),
        ([-100, -101, -102, -200], {"threshold": 0.1}, 3),
        ([-100, -99, -98, 0], {"threshold": 0.1, "mode": "max"}, 3),
    ],
)
def test_early_stopping_epoch_count(values, options, epochs):
    assert len(measure_moves([EarlyStopping("val_loss", 2, **options)], values)) == epochs


def test_min_lr_bounds_the_peak_and_never_raises_a_rate():
    curve = LRScheduler(schedules.linear())
    assert measure_moves([curve, ReduceOnPlateau("val_loss", 0.1, 1, min_lr=0.04)], [1] * 3) == rates(
        [0.1, 0.075, 0.02, 0.01]
    )
    assert measure_moves([ReduceOnPlateau("val_loss", 0.1, 1, min_lr=0.5)], [1] * 3) == rates([0.1] * 4)


def test_each_value_is_observed_once_among_several_validations():
    weight = Weight()
    hook = LoopHook(weight.optimizer, [ReduceOnPlateau("val_loss", 0.5, 2)], epochs=6)
    for epoch in hook.epochs():
        weight.train(hook, 1)
        hook.eval_end({"bleu": 1})
        if epoch != 2:
            hook.eval_end({"val_loss": 1})
    assert weight.moves == rates([0.1] * 4 + [0.05] * 2)


WARMUP_VALUES = [1, 5, 4, 3, 3, 3, 3, 3]
"""The first value is never improved on, so without `start=` a monitor acts during the warm-up."""


@every_host
@pytest.mark.parametrize("start", ["3 epochs", "2.5 epochs", "12 steps", "30%", "120 tokens"])
def test_values_before_start_are_ignored_across_resume(host, start):
    moves = []
    for kill_at in (6, 14, None):
        callbacks = [
            ReduceOnPlateau("val_loss", 0.5, 1, start=start),
            EarlyStopping("val_loss", 2, start=start),
            Checkpoint("run", "1 step"),
        ]
        job = {"epochs": 10, "val": by_epoch(WARMUP_VALUES), "tokens": lambda batch: 10}
        moves += run(host, callbacks, kill_at=kill_at, resume=Checkpoint.latest("run"), **job).moves
    assert moves == rates([0.1] * 20 + [0.05] * 4)


@pytest.mark.parametrize(("start", "step_count"), [(None, 2), ("0 steps", 2), ("2 steps", 3), ("3 steps", 4)])
def test_value_at_start_is_the_first_that_counts(start, step_count):
    assert len(measure_moves([EarlyStopping("val_loss", 1, start=start)], [1] * 9)) == step_count


def test_start_in_epochs_of_unknown_length():
    hook = LoopHook(Weight().optimizer, [EarlyStopping("loss", 1, start="3 epochs")], epochs=9)
    for _ in hook.epochs():
        for _ in hook.batches(iter(range(2))):
            hook.step_end(1.0)
    assert hook.step == 8


def test_start_is_validated_and_read_from_config():
    with pytest.raises(InvalidArgumentError, match="start must name its unit") as raised:
        EarlyStopping("val_loss", start=3)
    assert raised.value.parameter == "start"
    (plateau,) = from_config([{"type": "ReduceOnPlateau", "monitor": "val_loss", "start": "5%"}])
    assert str(plateau.start) == "5%"


@every_host
def test_monitor_named_eval_x_reads_val_x(host):
    callbacks = [EarlyStopping("eval_loss", 1), Checkpoint("run", monitor="eval_loss")]
    assert len(run(host, callbacks, val=by_epoch([2, 1, 3, 0])).moves) == 12
    assert Checkpoint.best("run").name.startswith("step-00000008")


def test_monitor_named_eval_x_ignores_val_x_if_the_run_produces_both():
    hook = LoopHook(Weight().optimizer, [EarlyStopping("eval_loss", 2)], steps=9)
    for step in hook.steps():
        hook.step_end()
        hook.eval_end({"val_loss": 0})
        hook.eval_end({"eval_loss": max(5 - step, 2)})
    assert hook.step == 6


def test_restore_best_weights_gives_the_scored_weights():
    schedulefree = pytest.importorskip("schedulefree")
    torch.manual_seed(0)
    model = torch.nn.Linear(4, 1)
    inputs = torch.randn(32, 4)
    optimizer = schedulefree.AdamWScheduleFree(model.parameters(), 0.05)
    hook = LoopHook(
        optimizer, [EarlyStopping("val_loss", 2, restore_best_weights=True)], steps=20, model=model
    )
    scored_weights = []
    optimizer.train()
    for step in hook.steps():
        optimizer.zero_grad()
        model(inputs).square().mean().backward()
        optimizer.step()
        hook.step_end()
        with hook.evaluation():
            scored_weights.append(model.weight.detach().clone())
        hook.eval_end({"val_loss": abs(step - 5)})
    assert hook.step == 8
    torch.testing.assert_close(model.weight.detach(), scored_weights[5])
