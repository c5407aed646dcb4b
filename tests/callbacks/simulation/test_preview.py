"""A preview gives the rates of a real run, and has no side effects."""

import copy
import io
import math
import os
import random
import signal
import threading

import numpy as np
import pytest
from hosts import Recorder, cosine, every_host, rates, run

from epochend.callbacks import (
    Checkpoint,
    EarlyStopping,
    History,
    LambdaCallback,
    LoopHook,
    LossMonitor,
    LRFinder,
    LRScheduler,
    MultiplicativeLRLambda,
    ParamScheduler,
    Preemption,
    ReduceOnPlateau,
    Rollback,
    Steering,
    StepLRLambda,
    StopOnNaN,
    TimeBudget,
    preview,
)
from epochend.callbacks.cli import main
from epochend.core import DONT_UPDATE, STOP_TRAINING, UPDATE, Callback, optimizers, schedules

SIZE = {"lr": 0.1, "epochs": 4, "steps_per_epoch": 4}


def by_step(values, size):
    return lambda done: values[min(math.ceil(done / size), len(values)) - 1]


def create_random_case(seed):
    """Callbacks, the job that trains with them, and the preview's arguments for that job."""
    draw = random.Random(seed)
    epochs, size = draw.randint(4, 8), draw.randint(2, 5)
    values = [draw.choice([1.0, 1.0, 2.0, 0.5, 0.25, math.nan]) for _ in range(draw.randint(1, epochs))]
    stop_at, cut_at = draw.randint(0, 60), draw.randint(0, 12)
    pool = [
        LRScheduler(schedules.cosine(warmup=f"{draw.randint(0, 30)}%", final=draw.random())),
        LRScheduler(schedules.step("2 epochs", 0.5)),
        LRScheduler(schedules.linear(length="200 tokens", final=0.2)),
        LRScheduler(StepLRLambda(2, 0.7)),
        LRScheduler(MultiplicativeLRLambda(0.9), every=f"{draw.randint(1, 5)} steps"),
        LRScheduler(lambda lr, epoch, ctx: UPDATE(lr + 0.01) if ctx.metrics["val_loss"] < 1 else DONT_UPDATE),
        ReduceOnPlateau("val_loss", 0.5, draw.randint(1, 2), cooldown=draw.randint(0, 1), min_lr=0.02),
        EarlyStopping("val_loss", draw.randint(2, 4), restore_best_weights=draw.random() < 0.5),
        LambdaCallback(step_end=lambda ctx: STOP_TRAINING if ctx.step == stop_at else None),
        LambdaCallback(
            step_begin=lambda ctx: ctx.session.set_learning_rate(0.3) if ctx.step == cut_at else None
        ),
        StopOnNaN(),
        Rollback(),
    ]
    steps = draw.choice([None, None, draw.randint(4, 30)])
    job = {"epochs": epochs, "batches": size, "steps": steps, "val": by_step(values, size)}
    imagined = {"epochs": epochs, "steps_per_epoch": size, "steps": steps, "metrics": {"val_loss": values}}
    callbacks = draw.sample(pool, draw.randint(1, 7))
    return callbacks, {**job, "tokens": lambda batch: 8}, {**imagined, "lr": 0.1, "tokens_per_step": 8}


@pytest.mark.parametrize(("host", "seeds"), [("numpy", range(200)), ("torch", range(200, 230))])
def test_random_callbacks_preview_as_they_train(host, seeds):
    cut = stopped = 0
    for seed in seeds:
        callbacks, job, imagined = create_random_case(seed)
        result, real = preview(callbacks, **imagined), History()
        assert run(host, [*callbacks, real], **job).moves == rates(result.lr), seed
        assert (result.lr, result.changes, result.stop) == (real.lr, real.changes, real.stop), seed
        assert result.epoch_starts == real.epoch_starts
        assert preview(callbacks, **imagined).lr == result.lr, "callbacks that have trained start afresh"
        cut, stopped = cut + bool(result.changes), stopped + bool(result.stop)
    assert cut > len(seeds) / 3 and stopped > len(seeds) / 10


def test_random_resumes_preview_as_they_train():
    resumed = 0
    for seed in range(48):
        callbacks, job, imagined = create_random_case(seed)
        saver = Checkpoint(f"run{seed}", every=["1 step", "1 epoch"][seed % 2])
        run("numpy", [*callbacks, saver], kill_at=3 + seed % 9, **job)
        if (latest := Checkpoint.latest(saver.dir)) is None:
            continue
        lr = [0.1, 0.1, 0.04][seed % 3]
        result = preview([*callbacks, saver], **{**imagined, "lr": lr}, resume=latest)
        assert run("numpy", callbacks, resume=latest, lr=lr, **job).moves == rates(result.lr), seed
        resumed += bool(result.lr)
    assert resumed > 24


@every_host
def test_changed_plan_previews_from_each_hosts_checkpoint(host, caplog):
    def callbacks():
        curve = LRScheduler(schedules.cosine())
        return [curve, ReduceOnPlateau("val_loss", 0.5, 2), Checkpoint("run", "3 steps"), History("h.jsonl")]

    run(host, callbacks(), val=lambda done: 1.0, epochs=6, kill_at=16)
    flat, caplog_before = {"val_loss": 1.0}, len(caplog.records)

    unchanged = preview(callbacks(), metrics=flat, resume="run")
    assert unchanged.first_step == 15
    assert unchanged.lr == rates((0.05 if t < 20 else 0.025) * cosine(t, 24) for t in range(15, 24))
    assert len(caplog.records) == caplog_before

    changed = preview(callbacks(), lr=0.02, epochs=7, metrics=flat, resume=Checkpoint.latest("run"))
    assert "learning rate changed from 0.1 to 0.02" in caplog.text and "from 24 to 28 steps" in caplog.text
    assert changed.lr == rates((0.01 if t < 20 else 0.005) * cosine(t, 28) for t in range(15, 28))
    real = run(host, callbacks(), val=lambda done: 1.0, epochs=7, lr=0.02, resume=Checkpoint.latest("run"))
    assert real.moves == rates(changed.lr)


@pytest.mark.parametrize("validated", [False, True])
def test_state_saved_around_a_validation_counts_it_once(validated):
    plateau = [ReduceOnPlateau("val_loss", 0.5, 1)]
    hook = LoopHook(
        optimizers.SGD([optimizers.Parameter(np.zeros(1))], 0.1), plateau, epochs=4, steps_per_epoch=4
    )
    for _ in range(4):
        hook.step_end()
    if validated:
        hook.eval_end({"val_loss": 1.0, "val_other": 3.0})
    result = preview(plateau, metrics={"val_loss": 1.0}, resume=hook.state_dict())
    assert result.lr == [0.1] * 4 + [0.05] * 4 + [0.025] * 4


def test_resumed_preview_finishes_a_steered_anneal():
    def send(ctx):
        if ctx.step == 3:
            assert main(["steer", "run", "--anneal", "8 steps", "--wait", "0"]) == 0

    callbacks = [Steering("run", "1 step"), Checkpoint("run", "1 step")]
    run("numpy", [LambdaCallback(step_begin=send), *callbacks], kill_at=7)
    result = preview(callbacks, resume="run")
    assert result.lr == rates(0.1 * (12 - step) / 8 for step in range(7, 12))
    assert run("numpy", callbacks, resume=Checkpoint.latest("run")).moves == rates(result.lr)


def test_preview_has_no_side_effects(capsys):
    set_values, recorder, handler = [], Recorder(), signal.getsignal(signal.SIGTERM)
    plateau = ReduceOnPlateau("val_loss", 0.5, 1)
    run("numpy", [plateau], val=lambda done: 1.0)
    learned, history = plateau.state_dict(), History("history.jsonl")
    outside = [Checkpoint("run"), LossMonitor(), Preemption(), Steering("run")]
    setter = ParamScheduler(set_values.append, schedules.linear())
    handlers = []
    watch = LambdaCallback(step_end=lambda ctx: handlers.append(signal.getsignal(signal.SIGTERM)))
    untouched = copy.deepcopy(vars(recorder))

    result = preview(
        [plateau, recorder, history, setter, watch, *outside], **SIZE, metrics={"val_loss": [3, 2]}
    )

    assert result.lr == [0.1] * 12 + [0.05] * 4
    assert result.left_out == ["Checkpoint", "LossMonitor", "Preemption", "Steering"]
    assert (os.listdir(), set_values, history.lr, capsys.readouterr()) == ([], [], [], ("", ""))
    assert plateau.state_dict() == learned and vars(recorder) == untouched and set(handlers) == {handler}


def test_preview_inside_a_run_does_not_affect_it():
    plateau, result = ReduceOnPlateau("val_loss", 0.5, 1), []
    look = LambdaCallback(
        epoch_end=lambda ctx: result.append(preview([plateau], **SIZE, metrics={"val_loss": 1}))
    )
    job = run("numpy", [plateau, look], val=lambda done: 1.0)
    assert len(result) == 4 and all(job.moves == rates(each.lr) for each in result)


def test_metrics_in_every_form():
    plateau = [ReduceOnPlateau("val_loss", 0.5, 1)]
    halved = [0.1] * 12 + [0.05] * 4
    for values in ([2, 1], (2, 1, 1, 1, 1, 1), np.array([2.0, 1.0]), [1, None, 1], range(2, 0, -1)):
        assert preview(plateau, **SIZE, metrics={"val_loss": values}).lr == halved
    assert preview([ReduceOnPlateau("loss", 0.5, 1)], **SIZE, metrics={"loss": [2, 1]}).lr == halved
    assert preview(plateau, **SIZE, metrics={"val_loss": [2, 1, 0]}).metrics == {"val_loss": [2, 1, 0, 0]}


def test_validate_every_sets_the_validation_period():
    given = {"callbacks": [ReduceOnPlateau("val_loss", 0.5, 1)], "metrics": {"val_loss": [2, 1]}}
    thirds = [0.1] * 9 + [0.05] * 3 + [0.025] * 3 + [0.0125]
    assert preview(**given, **SIZE, validate_every="3 steps").lr == thirds
    assert preview(**given, lr=0.1, steps=16, validate_every="3 steps").lr == thirds
    sparse = preview(**given, lr=0.1, epochs=8, steps_per_epoch=2, validate_every="2 epochs")
    assert sparse.lr == [0.1] * 12 + [0.05] * 4


def test_monitor_without_metrics_is_inactive_and_warns(caplog):
    result = preview([ReduceOnPlateau("val_loss", 0.5, 1), EarlyStopping("loss", 1)], **SIZE)
    assert (result.lr, result.stop) == ([0.1] * 16, None)
    assert "no cut or stop by ReduceOnPlateau(val_loss), EarlyStopping(loss)" in caplog.text


def test_groups_and_hyperparameters():
    decays = []
    callbacks = [
        LRScheduler(schedules.linear(), groups="head"),
        ParamScheduler("weight_decay", schedules.ramp(0.0, 1.6, "100%")),
        LambdaCallback(step_end=lambda ctx: decays.append(ctx.session.get_hyperparameter("weight_decay"))),
    ]
    result = preview(callbacks, **{**SIZE, "lr": {"body": 0.01, "head": 0.1}})
    assert result.lr == rates(0.1 * (1 - step / 16) for step in range(16))
    assert decays == rates(step / 10 for step in range(16))


def test_schedule_that_names_its_rate_needs_no_lr():
    named = schedules.get("OneCycleLR", max_lr=0.5, total_steps=16, interval="step")
    assert preview([LRScheduler(named)], steps=16).lr == rates(named.values(16))


def test_time_budget_is_a_length():
    result = preview([TimeBudget("20 s", "50%")], lr=0.1, seconds_per_step=2)
    assert result.lr == rates(0.1 * min(1, (20 - 2 * step) / 10) for step in range(10))
    assert result.stop == (10, "TimeBudget")


def test_phases():
    result = preview([LRScheduler(schedules.wsd(warmup="10%", decay="20%"))], lr=1, steps=100)
    assert result.phases == [(0, "warm-up"), (10, "stable"), (80, "decay")]


class Locked(Callback):
    def __init__(self):
        self.lock = threading.Lock()


@pytest.mark.parametrize(
    ("callbacks", "changes", "message"),
    [
        ([], {"lr": None}, "needs lr"),
        ([], {"lr": -1}, "lr must be a finite"),
        ([], {"lr": []}, "lr must be a finite"),
        ([], {"epochs": None}, "needs the run's length"),
        ([], {"steps_per_epoch": None}, "needs steps_per_epoch"),
        ([], {"epochs": 10**15}, "at most 20,000,000 steps"),
        ([], {"epochs": 10**400}, "at most 20,000,000 steps"),
        ([], {"epochs": 2 * 10**6}, "at most 1,000,000 epochs"),
        (
            [],
            {"steps_per_epoch": 10**6, "metrics": {"a": 1}, "validate_every": "1 step"},
            "1,000,000 validations",
        ),
        ([TimeBudget("9 days")], {"epochs": None, "seconds_per_step": 0.001}, "at most 20,000,000 steps"),
        ([], {"metrics": [1, 2]}, "metrics must map names"),
        ([], {"metrics": {"a": []}}, "no value for 'a'"),
        ([], {"metrics": {"a": ["high"]}}, "single number"),
        ([], {"epochs": None, "steps_per_epoch": None, "steps": 9, "metrics": {"a": 1}}, "validate_every"),
        ([], {"resume": {"step": 3}}, "holds no epochend state"),
        ([EarlyStopping("val_loss")], {"metrics": {"val_los": 1}}, "Did you mean 'val_los'"),
        ([LRScheduler(schedules.constant(warmup="1K tokens"))], {}, "needs tokens_per_step"),
        ([TimeBudget("1 h")], {}, "needs seconds_per_step"),
        ([LRScheduler(schedules.linear(), groups="head")], {}, "a rate for each group"),
        ([LRFinder()], {}, "real losses"),
        ([Locked()], {}, "acts_outside = True"),
    ],
)
def test_bad_input_is_rejected(callbacks, changes, message):
    with pytest.raises((ValueError, TypeError), match=message):
        preview(callbacks, **{**SIZE, **changes})


def test_picture_has_its_axes_and_causes():
    from matplotlib.image import imread

    callbacks = [ReduceOnPlateau("val_loss", 0.5, 1), EarlyStopping("val_loss", 2)]
    result = preview(callbacks, **SIZE, metrics={"val_loss": 1})
    figure = result.plot("rates.svg", log=True)
    top, bottom = figure.axes
    assert (top.get_ylabel(), top.get_yscale()) == ("applied learning rate", "log")
    assert (bottom.get_ylabel(), bottom.get_xlabel()) == ("val_loss", "step")
    assert list(top.lines[0].get_ydata()[:-1]) == result.lr
    assert [text.get_text() for text in figure.legends[0].get_texts()] == [
        "A   step 8: ReduceOnPlateau(val_loss) (x0.5)",
        "B   step 12: ReduceOnPlateau(val_loss) (x0.5); stopped by EarlyStopping(val_loss)",
    ]
    assert os.path.getsize("rates.svg") and imread(io.BytesIO(result._repr_png_())).std() > 0


def test_long_runs_picture_keeps_every_peak_and_few_marks():
    spike = LRScheduler(schedules.from_function(lambda step: 9.0 if step == 12_345 else 1.0))
    result = preview([spike, LRScheduler(MultiplicativeLRLambda(0.999), "100 steps")], lr=1, steps=30_000)
    figure = result.plot()
    steps, values = figure.axes[0].lines[0].get_data()
    assert len(steps) < 5000 and (steps[np.argmax(values)], max(values)) == (12_345, max(result.lr))
    assert [text.get_text()[-12:] for text in figure.legends[0].get_texts()] == ["first of 300"]
