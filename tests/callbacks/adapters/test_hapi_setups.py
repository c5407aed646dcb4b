"""The adapter with hapi's metrics, optimizers, precisions and own callbacks."""

import re
from pathlib import Path

import numpy as np
import paddle
import pytest
from host_paddle import hapi_fit, hapi_model
from hosts import Job, Recorder, rates

from epochend.callbacks import (
    Checkpoint,
    History,
    LRScheduler,
    PaddleCallback,
    ParamScheduler,
    ReduceOnPlateau,
)
from epochend.core import SKIP_UPDATE, STOP_TRAINING, Callback, schedules


def create_linear_scheduler():
    return LRScheduler(schedules.linear())


def get_linear_rates(total):
    return [0.1 * (1 - step / total) for step in range(total)]


class Constant(paddle.metric.Metric):
    """Two names, and values of NumPy's kinds."""

    def name(self):
        return ["error", "other"]

    def accumulate(self):
        return [np.ones(1), np.float32(2)]

    def update(self, *args):
        pass

    def reset(self):
        pass


def create_model_with_metric(job):
    model = hapi_model(job)
    model.prepare(model._optimizer, lambda loss: loss, Constant())
    return model


def create_plateau():
    return ReduceOnPlateau("error", 0.5, 1, mode="min")


def test_a_metric_with_several_names():
    job = Job(epochs=3, batches=1, val=lambda done: 3.0)
    recorder = Recorder()
    hapi_fit(job, create_model_with_metric(job), [PaddleCallback([create_plateau(), recorder])])
    values = {"loss": 1, "error": 1, "other": 2, "val_loss": 3, "val_error": 1, "val_other": 2}
    assert (job.moves, recorder.of("epoch_end", "metrics")) == (rates([0.1, 0.1, 0.05]), [values] * 3)


@pytest.mark.parametrize("event", ["on_train_batch_end", "on_epoch_end", None])
def test_an_epochs_training_metric_survives_a_resume_before_its_end(event):
    settings = {"epochs": 3, "batches": 1, "val": float}
    saved = []
    first = Job(**settings)
    resumed_job = Job(**settings)
    saver = paddle.callbacks.Callback()
    adapter = PaddleCallback(
        [create_plateau(), Checkpoint("run"), Recorder({("step_end", 0): STOP_TRAINING})]
    )
    setattr(saver, event or "on_train_end", lambda *args: saved.append(adapter.state_dict()))
    hapi_fit(first, create_model_with_metric(first), [adapter, saver])
    resumed = PaddleCallback([create_plateau()], resume=None if event else Checkpoint.latest("run"))
    if event:
        resumed.load_state_dict(saved[0])
    hapi_fit(resumed_job, create_model_with_metric(resumed_job), [resumed])
    assert first.moves + resumed_job.moves == rates([0.1, 0.1, 0.05])


def test_a_rejected_fit_keeps_its_resume():
    first = Job(epochs=2)
    resumed_job = Job(epochs=2)
    stop = Recorder({("step_end", 2): STOP_TRAINING})
    hapi_fit(first, hapi_model(first), [PaddleCallback([create_linear_scheduler(), Checkpoint("run"), stop])])
    adapter = PaddleCallback(
        [create_linear_scheduler(), ReduceOnPlateau("val_loss")], resume=Checkpoint.latest("run")
    )
    with pytest.raises(ValueError, match="val_loss"):
        hapi_fit(resumed_job, model := hapi_model(resumed_job), [adapter])
    resumed_job.val = float
    hapi_fit(resumed_job, model, [adapter])
    assert first.moves + resumed_job.moves == rates(get_linear_rates(8))


def test_two_adapters_are_rejected():
    job = Job()
    with pytest.raises(ValueError, match="Two PaddleCallbacks"):
        hapi_fit(
            job, model := hapi_model(job), [PaddleCallback([create_linear_scheduler()]), PaddleCallback([])]
        )
    hapi_fit(job, model, [PaddleCallback([create_linear_scheduler()])])
    assert job.moves == rates(get_linear_rates(16))


def test_hapis_early_stopping_fires_the_end_events():
    job = Job(epochs=9, batches=2, val=lambda done: 1.0)
    recorder = Recorder()
    stopper = paddle.callbacks.EarlyStopping(patience=2, verbose=0)
    hapi_fit(
        job,
        hapi_model(job),
        [stopper, PaddleCallback([create_linear_scheduler(), Checkpoint("run", "5 epochs"), recorder])],
        save_dir="own",
    )
    assert recorder.events[-3:] == [("eval_end", 6, 2), ("epoch_end", 6, 2), ("end", 6, 3)]
    assert Path("own/best_model.pdparams").exists()
    resumed_job = Job(epochs=9, batches=2)
    hapi_fit(
        resumed_job,
        hapi_model(resumed_job),
        [PaddleCallback([create_linear_scheduler()], resume=Checkpoint.latest("run"))],
    )
    assert job.moves + resumed_job.moves == rates(get_linear_rates(18))


@pytest.mark.parametrize("val", [None, float])
@pytest.mark.parametrize("stop", [None, 2, 3])
def test_paddles_scheduler_by_epoch_resumes_from_our_checkpoints(stop, val):
    def fit(callbacks, resume=None):
        job = Job(epochs=3, batches=2, val=val)
        model = hapi_model(job, paddle.optimizer.lr.ExponentialDecay(0.1, 0.5))
        stepper = paddle.callbacks.LRScheduler(by_step=False, by_epoch=True)
        hapi_fit(job, model, [stepper, PaddleCallback(callbacks, resume=resume)])
        return job.moves

    fit([Checkpoint("run", "1 step", keep=None), Recorder({("step_end", stop): STOP_TRAINING})])
    for done, path in enumerate(sorted(Path("run").iterdir()), 1):
        assert fit([], path) == rates(0.1 * 0.5 ** (step // 2) for step in range(done, 6))


def test_a_cut_by_hapis_plateau_callback_is_applied():
    job = Job(epochs=3, batches=1, val=lambda done: 1.0)
    reference = paddle.callbacks.ReduceLROnPlateau(factor=0.5, patience=1, verbose=0)
    hapi_fit(job, hapi_model(job), [PaddleCallback([create_linear_scheduler()]), reference])
    assert job.moves == rates([0.1, 0.1 * 2 / 3, 0.05 / 3])


@pytest.mark.parametrize("event", ["begin", "epoch_begin", "step_begin"])
def test_the_progress_bar_handles_an_epoch_of_no_batches(event):
    job = Job(val=float)
    stop = Recorder({(event, 0 if event == "begin" else 4): STOP_TRAINING})
    hapi_fit(job, hapi_model(job), [PaddleCallback([stop])], verbose=3, save_dir="own")
    assert len(job.moves) == (0 if event == "begin" else 4)


def test_a_stop_skips_the_validation():
    validated = []
    job = Job(val=lambda done: validated.append(done) or 1.0)
    hapi_fit(job, hapi_model(job), [PaddleCallback([Recorder({("step_end", 5): STOP_TRAINING})])])
    assert validated == [4]


def test_the_assumptions_about_hapi_hold():
    """The order of its hooks, which batches update, and a loss that is a list and is not divided."""
    job = Job(epochs=1, batches=3, accumulate=2, val=float)
    recorder = []
    other = paddle.callbacks.Callback()
    other.on_train_batch_end = lambda step, logs: recorder.append((logs["loss"], len(job.moves)))
    other.on_epoch_end = lambda *args: recorder.append("epoch")
    other.on_eval_end = lambda *args: recorder.append("eval")
    hapi_fit(job, hapi_model(job), [other])
    assert recorder == [([1], 0), ([1], 1), ([1], 2), "epoch", "eval"]


def test_a_missing_private_name_is_reported():
    job = Job()
    model = hapi_model(job)
    adapter = PaddleCallback([])
    adapter.set_model(model)  # before a fit, the model has no _accumulate
    with pytest.raises(RuntimeError, match=r"lacks Model._accumulate"):
        adapter.on_train_begin()


def create_factory(name, **settings):
    return lambda lr, weights: getattr(paddle.optimizer, name)(lr, parameters=weights, **settings)


ADAMW = create_factory("AdamW", weight_decay=0.1)
OPTIMIZERS = {
    **{
        name: create_factory(name)
        for name in ("Adadelta", "Adagrad", "Adamax", "Lamb", "NAdam", "RAdam", "RMSProp")
    },
    "AdamW": ADAMW,
    "ASGD": create_factory("ASGD", batch_num=2),
    "Momentum": create_factory("Momentum", weight_decay=0.1),
    "multi-tensor": create_factory("Adam", use_multi_tensor=True),
}


def fit_regression(create_optimizer, callbacks, *, compiled=False, accumulate=1, before=None, **options):
    """Two epochs of six batches. Returns the model."""
    paddle.seed(0)
    with paddle.utils.unique_name.guard():
        net = paddle.nn.Linear(2, 1)
        inputs = [paddle.static.InputSpec([None, 2], "float32", "x")]
        model = paddle.Model(paddle.jit.to_static(net, full_graph=True) if compiled else net, inputs)
        model.prepare(create_optimizer(0.1, net.parameters()), paddle.nn.MSELoss(), **options)
        x = paddle.to_tensor(np.random.default_rng(0).normal(size=(6, 2)), "float32")
        if before:
            before(model)
        data = paddle.io.TensorDataset([x, x[:, :1]])
        model.fit(data, epochs=2, verbose=0, callbacks=callbacks, accumulate_grad_batches=accumulate)
    return model


def get_weights(model):
    return np.concatenate([each.numpy().ravel() for each in model.parameters()])


@pytest.mark.parametrize(
    ("name", "options"),
    [
        *((name, {}) for name in OPTIMIZERS),
        ("AdamW", {"amp_configs": "O2"}),
        ("AdamW", {"compiled": True}),
    ],
    ids=str,
)
def test_the_weights_equal_those_under_paddles_scheduler_also_after_a_resume(name, options):
    create_optimizer = OPTIMIZERS[name]
    reference = fit_regression(
        lambda lr, weights: create_optimizer(paddle.optimizer.lr.PolynomialDecay(lr, 12, 0), weights),
        [],
        **options,
    )
    actual = fit_regression(
        create_optimizer,
        [PaddleCallback([create_linear_scheduler(), Checkpoint("run", "7 steps")])],
        **options,
    )
    resumed = fit_regression(
        create_optimizer,
        [PaddleCallback([create_linear_scheduler()], resume=min(Path("run").iterdir()))],
        **options,
    )
    assert get_weights(actual) == pytest.approx(get_weights(reference), rel=1e-5)
    assert np.array_equal(get_weights(resumed), get_weights(actual))


def test_accumulation_and_a_decay_curve_resume_inside_an_epoch():
    def fit(*more, resume=None):
        callbacks = [create_linear_scheduler(), ParamScheduler("weight_decay", schedules.linear()), *more]
        return get_weights(fit_regression(ADAMW, [PaddleCallback(callbacks, resume=resume)], accumulate=4))

    uninterrupted = fit(Checkpoint("run", "1 step", keep=None))
    assert [np.array_equal(fit(resume=path), uninterrupted) for path in Path("run").iterdir()] == [True] * 4


def test_model_load_and_our_state_resume_exactly():
    adapter = PaddleCallback([create_linear_scheduler()])
    saver = paddle.callbacks.ModelCheckpoint(1, "own")
    states = []
    keeper = paddle.callbacks.Callback()
    keeper.on_epoch_end = lambda *args: states.append(adapter.state_dict())
    uninterrupted = fit_regression(ADAMW, [adapter, saver, keeper])
    adapter.load_state_dict(states[0])
    resumed = fit_regression(ADAMW, [adapter], before=lambda model: model.load("own/0"))
    assert np.array_equal(get_weights(resumed), get_weights(uninterrupted))


def test_lookahead_follows_the_curve():
    def create_lookahead(lr, weights):
        return paddle.incubate.LookAhead(paddle.optimizer.SGD(lr, weights), k=3)

    stepper = paddle.callbacks.Callback()
    rate = paddle.optimizer.lr.PolynomialDecay(0.1, 12, 0)
    stepper.on_train_batch_end = lambda *args: rate.step()
    reference = fit_regression(lambda lr, weights: create_lookahead(rate, weights), [stepper])
    actual = fit_regression(
        create_lookahead, [PaddleCallback([create_linear_scheduler(), Checkpoint("run")])]
    )
    assert get_weights(actual) == pytest.approx(get_weights(reference), rel=1e-5)


@pytest.mark.parametrize(("length", "total"), [("6 steps", 6), ("2 epochs", 8), ("60 tokens", 6)])
def test_length_ends_the_run_and_spans_the_curve(length, total, caplog):
    job = Job(epochs=9, val=float)
    hapi_fit(
        job,
        hapi_model(job),
        [PaddleCallback([create_linear_scheduler()], length=length, tokens=lambda batch: 10)],
    )
    assert (job.moves, caplog.messages) == (rates(get_linear_rates(total)), [])


@pytest.mark.parametrize(
    ("length", "amount"), [("9 steps", "4 of its 9 steps"), ("90 tokens", "40 of its 90")]
)
def test_an_epoch_limit_that_precedes_length_is_reported_once(length, amount, caplog):
    job = Job(epochs=1)
    hapi_fit(job, hapi_model(job), [PaddleCallback([], length=length, tokens=lambda batch: 10)])
    assert [amount in message and "epochs=" in message for message in caplog.messages] == [True]


def test_the_applied_rate_reaches_log_and_the_progress_bar(capsys):
    job = Job(epochs=1, val=float)
    logged = []
    history = History()
    adapter = PaddleCallback(
        [create_linear_scheduler(), history], log=lambda name, value: logged.append((name, value))
    )
    hapi_fit(job, hapi_model(job), [adapter], verbose=2, log_freq=1)
    assert [value for name, value in logged if name == "lr"] == rates(job.moves)
    assert re.findall(r"lr: ([\d.]+)", capsys.readouterr().out) == [
        f"{rate:.4f}" for rate in get_linear_rates(4)
    ]
    assert "lr" not in history.metrics


def test_before_update_may_skip_an_update():
    class Skipper(Callback):
        def before_update(self, ctx):
            norms.append(ctx.grad_norm)
            return SKIP_UPDATE

    norms = []
    skipped = fit_regression(ADAMW, [PaddleCallback([Skipper()])], accumulate=2)
    untrained = fit_regression(ADAMW, [PaddleCallback([Recorder({("begin", 0): STOP_TRAINING})])])
    assert [norm > 0 for norm in norms] == [True] * 6
    assert np.array_equal(get_weights(skipped), get_weights(untrained))


def test_a_later_fit_without_the_adapter_trains_in_full():
    job = Job(epochs=2, batches=2)
    model = hapi_model(job)
    hapi_fit(
        job, model, [PaddleCallback([create_linear_scheduler(), Recorder({("step_end", 0): STOP_TRAINING})])]
    )
    hapi_fit(job, model, [])
    assert len(job.moves) == 1 + 4
    assert job.moves[-1] > 0


def test_a_bare_callback_names_the_adapter():
    job = Job()
    with pytest.raises(TypeError, match="PaddleCallback"):
        hapi_fit(job, hapi_model(job), [create_linear_scheduler()])
