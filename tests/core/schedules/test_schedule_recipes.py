"""`convert` and `read_recipe`. The expected values are the sources' formulas, worked out for short runs."""

import json
import math
import pickle
import random
from functools import partial

import pytest
from hosts import every_host, rates, run

from epochend.callbacks import LRScheduler, ReduceOnPlateau
from epochend.callbacks.config import from_config, to_config
from epochend.core import schedules as S
from epochend.core.schedules.binding import bind_groups
from epochend.core.schedules.compat.recipes import read_recipe
from epochend.core.units.run_length import RunLength

RUN = {"epochs": 4, "steps_per_epoch": 2, "lr": 1.0}


def compute_cosine(count, length, low=0.0):
    return low + (1 - low) * (1 + math.cos(math.pi * count / length)) / 2


def list_cosine(count, length, low=0.0):
    return [compute_cosine(index, length, low) for index in range(count)]


def repeat_each(values):
    return [value for value in values for _ in range(RUN["steps_per_epoch"])]


def create_block(name, **arguments):
    return {"name": name, "learning_rate": 1.0, **arguments}


ONE_CYCLE = S.get("OneCycleLR", max_lr=1, total_steps=8, interval="step").values()
CASES = {
    "paddleocr": [
        ({"learning_rate": "5e-1", "warmup_epoch": 1}, [0, 0.25, *[0.5] * 6]),
        (create_block("Cosine", warmup_epoch=1), [0, 0.5, *list_cosine(6, 8)]),
        (
            create_block("Linear", end_lr=0.2, epochs=9, step_each_epoch=9),
            [1 - step / 10 for step in range(8)],
        ),
        (
            create_block("LinearWarmupCosine", warmup_steps=2, start_lr=0.2, min_lr=0.1),
            [0.2, 0.6, *list_cosine(6, 8, 0.1)],
        ),
        (
            create_block("Step", step_size=1, gamma=0.5, warmup_epoch=0.5),
            [0, 1, 1, 0.5, 0.5, 0.25, 0.25, 0.125],
        ),
        (create_block("MultiStepDecay", milestones=[1, 3], gamma=0.5), repeat_each([1, 0.5, 0.5, 0.25])),
        (
            {"name": "Piecewise", "decay_epochs": [1], "values": [0.4, 0.8], "warmup_epoch": 1},
            [0, 0.2, *repeat_each([0.4, 0.8, 0.8])],
        ),
        (create_block("CyclicalCosine", cycle=2), list_cosine(4, 4) * 2),
        ({"name": "OneCycle", "max_lr": 1}, ONE_CYCLE),
        (create_block("DecayLearningRate", factor=2), [(1 - step / 8) ** 2 for step in range(8)]),
        (create_block("TwoStepCosine"), list_cosine(8, 400)),
    ],
    "paddleclas": [
        ({"learning_rate": 0.5}, [0.5] * 8),
        (create_block("ConstLR", warmup_epoch=9), [step / 8 for step in range(8)]),
        (
            create_block("Cosine", warmup_epoch=1, warmup_start_lr=0.2, eta_min=0.1),
            [0.2, 0.6, *list_cosine(6, 6, 0.1)],
        ),
        (create_block("Cosine", warmup_epoch=1, by_epoch=True), repeat_each([0, *list_cosine(3, 3)])),
        (create_block("Linear", warmup_epoch=2), [0, 0.25, 0.5, 0.75, 1, 0.75, 0.5, 0.25]),
        (create_block("Step", step_size=1.7, gamma=0.5), [1, 1, 1, 0.5, 0.5, 0.5, 0.25, 0.25]),
        (
            create_block("MultiStepDecay", milestones=[2], by_epoch=True, last_epoch=0),
            repeat_each([1, 0.1, 0.1, 0.1]),
        ),
        ({"name": "Piecewise", "decay_epochs": [3], "values": [0.5, 0.2]}, repeat_each([0.5, 0.5, 0.5, 0.2])),
        (
            {
                "name": "Cyclic",
                "base_learning_rate": 0.2,
                "max_learning_rate": 0.6,
                "step_size_up": 2,
                "warmup_epoch": 1,
            },
            [0, 0.1, 0.2, 0.4, 0.6, 0.4, 0.2, 0.4],
        ),
        ({"name": "OneCycleLR", "max_learning_rate": 1, "end_learning_rate": 4e-6}, ONE_CYCLE),
        (
            create_block("CosineFixmatch", num_warmup_steps=2, num_cycles=1),
            [0, 0.5, 1, math.sqrt(0.75), 0.5, 0, 0, 0],
        ),
    ],
    "transformers": [
        ({}, [1 - step / 8 for step in range(8)]),
        ({"lr_scheduler_type": "cosine", "warmup_ratio": 0.13}, [0, 0.5, *list_cosine(6, 6)]),
        ({"lr_scheduler_type": "cosine", "warmup_steps": 0.13}, [0, 0.5, *list_cosine(6, 6)]),
        (
            {
                "lr_scheduler_type": "constant_with_warmup",
                "warmup_steps": 2,
                "learning_rate": "5e-1",
                "output_dir": "x",
            },
            [0, 0.25, *[0.5] * 6],
        ),
        (
            {"lr_scheduler_type": "cosine_with_min_lr", "lr_scheduler_kwargs": '{"min_lr": 0.1}'},
            list_cosine(8, 8, 0.1),
        ),
    ],
    "mmengine": [
        ({"type": "StepLR", "step_size": 2, "gamma": 0.5}, repeat_each([1, 1, 0.5, 0.5])),
        ({"type": "MultiStepLR", "milestones": [1], "begin": 2}, repeat_each([1, 1, 1, 0.1])),
        ({"type": "ConstantLR", "factor": 0.5, "by_epoch": False, "end": 3}, [0.5, 0.5, *[1] * 6]),
        ({"type": "ExponentialLR", "gamma": 0.5, "by_epoch": False, "end": 3}, [1, 0.5, *[0.25] * 6]),
        ({"type": "PolyLR", "eta_min": 0.3, "by_epoch": False}, [1 - step / 10 for step in range(8)]),
        ({"type": "CosineAnnealingLR", "T_max": 3, "by_epoch": False}, list_cosine(8, 3)),
        ({"type": "OneCycleLR", "eta_max": 1, "by_epoch": False}, ONE_CYCLE),
        (
            {
                "type": "CosineRestartLR",
                "periods": [1, 2],
                "restart_weights": [1, 0.5],
                "eta_min": 0,
                "convert_to_iter_based": True,
            },
            [1, 0.5, *(0.5 * compute_cosine(min(step, 3), 4) for step in range(6))],
        ),
        (
            [
                {"type": "LinearLR", "start_factor": 0.25, "end": 2, "convert_to_iter_based": True},
                {"type": "CosineAnnealingLR", "eta_min_ratio": 0.2, "begin": 2},
            ],
            [0.25, 0.5, 0.75, 1, 1, 1, 0.6, 0.6],
        ),
    ],
}


@pytest.mark.parametrize(
    ("source", "block", "expected"),
    [(source, *case) for source, cases in CASES.items() for case in cases],
    # An id that contains "paddle" would be skipped where paddle is not installed.
    ids=[
        f"{source.removeprefix('paddle')}-{index}"
        for source, cases in CASES.items()
        for index in range(len(cases))
    ],
)
def test_converted_schedule_has_the_source_values_and_round_trips(source, block, expected):
    original = json.dumps(block)
    schedule = S.convert(source, block)
    assert schedule.values(**RUN) == pytest.approx(expected, abs=1e-12)
    assert json.dumps(block) == original
    assert S.from_config(json.loads(json.dumps(schedule.to_config()))) == schedule
    assert pickle.loads(pickle.dumps(schedule)) == eval(repr(schedule), vars(S)) == schedule


@every_host
@pytest.mark.parametrize(("source", "index"), [("paddleclas", 3), ("mmengine", -1)], ids=["by_epoch", "list"])
def test_converted_schedule_trains_from_a_callback_config(host, source, index):
    block, expected = CASES[source][index]
    entries = json.loads(json.dumps(to_config([LRScheduler(S.convert(source, block))])))
    assert run(host, from_config(entries), lr=1.0, epochs=4, batches=2).moves == rates(expected)


def test_piecewise_with_learning_rate_decays_every_30_epochs(caplog):
    schedule = S.convert("paddleclas", create_block("Piecewise", decay_epochs=[5], values=[0.3, 0.2]))
    assert schedule.values(epochs=61, steps_per_epoch=1) == pytest.approx([1] * 30 + [0.1] * 30 + [0.01])
    assert "ignores decay_epochs and values" in caplog.text


@pytest.mark.parametrize(("warmup_epoch", "expected"), [(0, 0), (1, compute_cosine(249, 300))])
def test_two_step_cosine_after_200_epochs(warmup_epoch, expected):
    schedule = S.convert("paddleocr", create_block("TwoStepCosine", warmup_epoch=warmup_epoch))
    assert schedule.at(250, epochs=300, steps_per_epoch=1) == pytest.approx(expected)


def test_last_epoch_of_a_recipe_is_accepted_on_resume():
    schedule = S.convert("paddleclas", create_block("Step", step_size=1, gamma=0.5, last_epoch=0))
    assert (
        schedule.bind(S.Run(RunLength.from_epoch_size(epochs=4, steps_per_epoch=2), resumed=True)).at(1)
        == 0.5
    )


def test_overlapping_mmengine_schedulers_update_in_order_and_evaluate_in_any_order():
    schedule = S.convert(
        "mmengine",
        [
            {"type": "MultiStepLR", "milestones": [2], "gamma": 0.5},
            {"type": "ExponentialLR", "gamma": 0.99, "by_epoch": False, "begin": 5, "end": 30},
            {"type": "CosineAnnealingLR", "eta_min": 0.05, "by_epoch": False},
        ],
    )
    expected = [1.0]
    for step in range(1, 50):
        value = expected[-1] * (0.99 if 5 < step < 30 else 1)
        value = 0.05 + (value - 0.05) * compute_cosine(step, 50) / compute_cosine(step - 1, 50)
        expected.append(value * (0.5 if step == 20 else 1))
    curve = schedule.bind(S.Run(RunLength.from_epoch_size(epochs=5, steps_per_epoch=10), lr=1.0))
    steps = random.Random(0).sample(range(50), 50)
    assert [curve.at(step) for step in steps] == pytest.approx([expected[step] for step in steps])


def test_late_step_of_an_mmengine_list_is_computed_in_closed_form():
    block = [
        {"type": "LinearLR", "by_epoch": False, "end": 9},
        {"type": "CosineAnnealingLR", "by_epoch": False, "begin": 10},
    ]
    assert S.convert("mmengine", block).at(10**12 + 10, 2 * 10**12 + 10) == pytest.approx(0.5)


def test_mmengine_eta_min_is_absolute_for_each_group():
    schedule = S.convert("mmengine", [{"type": "PolyLR", "eta_min": 0.1, "by_epoch": False}])
    curves = bind_groups(schedule, S.Run(RunLength(5)), [0.5, 0.2, 0.5])
    assert [(curve.at(4), indices) for curve, indices in curves] == [(0.2, [0, 2]), (0.5, [1])]


ERRORS = [
    ("paddle", {}, (), "one of paddleocr, paddleclas"),
    ("paddleocr", [], (), "must be a mapping"),
    ("paddleocr", create_block("Cosin"), ("name",), "Did you mean 'Cosine'"),
    ("paddleocr", create_block(["Cosine"]), ("name",), "The supported names"),
    ("paddleocr", create_block("Cosine", eta_min=0.1), ("eta_min",), "has no argument 'eta_min'"),
    ("paddleocr", create_block("DecayLearningRate", warmup_epoch=1), ("warmup_epoch",), "has no argument"),
    (
        "paddleocr",
        create_block("MultiStepDecay", milestones=[2, "x"], gamma=0.1),
        ("milestones", 1),
        "got 'x'",
    ),
    ("paddleclas", {"learning_rate": 1, "warmup_epoch": 5}, ("warmup_epoch",), "has no argument"),
    ("transformers", {"lr_scheduler_type": "cosin"}, ("lr_scheduler_type",), "Did you mean 'cosine'"),
    ("transformers", {"gamma": 0.5}, ("gamma",), "not a scheduler argument"),
    ("transformers", {"output_dir": "x", "warmup_ration": 0.1}, ("warmup_ration",), "mean 'warmup_ratio'"),
    ("transformers", {"warmup_steps": 5, "warmup_ratio": 0.1}, ("warmup_ratio",), "ignores warmup_ratio"),
    ("transformers", {"lr_scheduler_type": "constant", "warmup_steps": 5}, ("warmup_steps",), "no warm-up"),
    (
        "transformers",
        {"lr_scheduler_kwargs": {"min_lr": 0}},
        ("lr_scheduler_kwargs", "min_lr"),
        "no argument",
    ),
    ("transformers", {"lr_scheduler_kwargs": "{"}, ("lr_scheduler_kwargs",), "JSON text"),
    ("mmengine", [], (), "from 1 to 100"),
    ("mmengine", [{"type": "PolyLR"}, {"type": "PolyLr"}], (1, "type"), "Did you mean 'PolyLR'"),
    ("mmengine", [{"type": "PolyLR", "begin": 3, "end": 2}], (0, "end"), "above begin"),
    ("mmengine", [{"type": "LinearMomentum"}], (0, "type"), r"ParamScheduler\('momentum'"),
    ("mmengine", {"generator": [{"type": "PolyLR"}]}, (), "several optimizers"),
]


@pytest.mark.parametrize(("source", "block", "key_path", "message"), ERRORS, ids=range(len(ERRORS)))
def test_unconvertible_block_raises_with_its_key_path(source, block, key_path, message):
    with pytest.raises(ValueError, match=message) as caught:
        S.convert(source, block)
    assert caught.value.key_path == key_path


@pytest.mark.parametrize(
    ("source", "block"),
    [
        ("paddleclas", create_block("ReduceOnPlateau", mode="max", factor=0.5, patience=2, min_lr=0.01)),
        (
            "mmengine",
            [
                {
                    "type": "ReduceOnPlateauLR",
                    "rule": "greater",
                    "factor": 0.5,
                    "patience": 2,
                    "min_value": 0.01,
                }
            ],
        ),
        (
            "transformers",
            {
                "lr_scheduler_type": "reduce_lr_on_plateau",
                "lr_scheduler_kwargs": {"mode": "max", "factor": 0.5, "patience": 2, "min_lr": 0.01},
            },
        ),
    ],
    ids=range(3),
)
def test_metric_driven_block_gives_the_equivalent_callback(source, block):
    with pytest.raises(ValueError, match="follows a metric") as caught:
        S.convert(source, block)
    call = str(caught.value).partition("Use the callback ")[2].partition(", with your")[0]
    expected = ReduceOnPlateau("val_accuracy", 0.5, 3, mode="max", min_lr=0.01, threshold=1e-4)
    assert eval(call, {"ReduceOnPlateau": ReduceOnPlateau}).settings() == expected.settings()


@pytest.mark.parametrize(
    "build",
    [
        *(
            partial(S.get, name)
            for name in ("Cosine", "Linear", "Step", "Piecewise", "PolyLR", "cosine_with_min_lr")
        ),
        partial(S.get, "CosineAnnealingLR", T_max=5, by_epoch=True),
        partial(S.from_config, create_block("Cosine")),
    ],
)
def test_foreign_name_points_to_convert_and_not_to_a_preset(build):
    with pytest.raises(ValueError, match=r"schedules\.convert") as caught:
        build()
    assert "Did you mean" not in str(caught.value)


BLOCK = create_block("Cosine")
MMENGINE_BLOCK = [{"type": "PolyLR"}]


@pytest.mark.parametrize(
    ("source", "config", "block", "expected"),
    [
        ("paddleocr", {"Global": {"epoch_num": 7}, "Optimizer": {"lr": BLOCK}}, BLOCK, (None, 7, None, None)),
        (
            "paddleclas",
            {
                "Global": {"epochs": 7, "iter_per_epoch": 9, "update_freq": 2},
                "Optimizer": [{"Adam": {"lr": BLOCK}}],
            },
            BLOCK,
            (None, 7, None, 4),
        ),
        ("transformers", {"max_steps": 9, "num_train_epochs": 2, "dataset": "x"}, {}, (5e-5, None, 9, None)),
        (
            "transformers",
            {"max_steps": -1, "learning_rate": 0.1},
            {"learning_rate": 0.1},
            (None, 3, None, None),
        ),
        (
            "mmengine",
            {
                "param_scheduler": MMENGINE_BLOCK,
                "optim_wrapper": {"optimizer": {"lr": "1e-2"}},
                "train_cfg": {"max_iters": 9},
            },
            MMENGINE_BLOCK,
            (0.01, None, 9, None),
        ),
    ],
    ids=range(5),
)
def test_read_recipe_finds_the_block_the_rate_and_the_length(source, config, block, expected):
    recipe = read_recipe(source, config)
    assert recipe.schedule == S.convert(source, block)
    assert (recipe.lr, recipe.epochs, recipe.steps, recipe.steps_per_epoch) == expected


@pytest.mark.parametrize(
    ("config", "key_path"),
    [
        ({"Optimizer": 3}, ()),
        ({"Optimizer": {"lr": create_block("Cosine", gamma=1)}}, ("Optimizer", "lr", "gamma")),
        ({"Optimizer": {"lr": BLOCK}, "Global": {"epoch_num": "x"}}, ("Global", "epoch_num")),
    ],
)
def test_read_recipe_error_has_the_key_path_in_the_config(config, key_path):
    with pytest.raises(ValueError) as caught:
        read_recipe("paddleocr", config)
    assert caught.value.key_path == key_path
