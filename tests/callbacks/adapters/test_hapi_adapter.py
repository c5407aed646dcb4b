"""The adapter with hapi's limits, evaluation, schedulers and checkpoints."""

import json
from pathlib import Path

import numpy as np
import paddle
import pytest
import reference_job
from host_paddle import batches, hapi_fit, hapi_model
from hosts import Job, Killed, Recorder, cosine, rates

from epochend.callbacks import (
    AccuracyMonitor,
    Checkpoint,
    EarlyStopping,
    History,
    LRScheduler,
    PaddleCallback,
    ReduceOnPlateau,
)
from epochend.core import STOP_TRAINING, LambdaCallback, schedules


@pytest.mark.parametrize("event", ["on_epoch_begin", "on_train_batch_end", "on_epoch_end", "on_eval_end"])
def test_resume_from_state_saved_by_a_callback_earlier_in_the_list(event):
    saved = []
    uninterrupted = Job(**reference_job.JOB)
    model = hapi_model(uninterrupted)
    adapter = PaddleCallback(reference_job.callbacks())
    saver = paddle.callbacks.Callback()

    def save(*args):
        weights = {name: value.numpy() for name, value in model.network.state_dict().items()}
        saved.append((weights, json.dumps(adapter.state_dict())))

    setattr(saver, event, save)
    hapi_fit(uninterrupted, model, [saver, adapter])
    assert len(saved) >= 7
    for weights, state in saved:
        job = Job(**reference_job.JOB)
        resumed = PaddleCallback(reference_job.callbacks())
        fresh = hapi_model(job)
        fresh.network.set_state_dict(weights)
        resumed.load_state_dict(json.loads(state))
        hapi_fit(job, fresh, [resumed])
        assert job.moves == rates(reference_job.expected()[weights["done"].item() :])


def test_val_loss_is_the_mean_over_samples():
    net = paddle.nn.Linear(1, 1)
    recorder = Recorder()
    model = paddle.Model(net)
    model.prepare(
        paddle.optimizer.SGD(0.1, net.parameters()), lambda out, label: out.sum() * 0 + label.mean()
    )
    for values, size in (([10, 10, 10, 1], 1), ([10, 10, 10, 1], 3)):
        column = paddle.to_tensor(values, "float32").reshape([-1, 1])
        data = paddle.io.TensorDataset([column, column])
        model.fit(data, data, batch_size=size, verbose=0, callbacks=[PaddleCallback([recorder])])
    assert recorder.of("eval_end", "metrics") == [{"val_loss": 7.75}] * 2


def test_a_model_that_stopped_early_trains_in_full_from_the_declared_rate():
    job = Job(epochs=5, batches=1, val=lambda done: 1.0)
    model = hapi_model(job)
    hapi_fit(job, model, [PaddleCallback([LRScheduler(schedules.linear()), EarlyStopping("val_loss", 1)])])
    hapi_fit(job, model, [PaddleCallback([LRScheduler(schedules.linear())])])
    assert job.moves == rates([0.1, 0.08, 0.1, 0.08, 0.06, 0.04, 0.02])
    assert "_run_one_epoch" not in vars(model)


def test_evaluation_does_not_count_towards_num_iters():
    job = Job(val=float)
    curve = PaddleCallback([LRScheduler(schedules.cosine())])
    hapi_model(job).fit(batches(4), batches(4), num_iters=12, verbose=0, callbacks=[curve])
    assert job.moves == rates(0.1 * cosine(step, 12) for step in range(12))


def test_a_resume_keeps_epoch_numbers_and_the_phase_of_eval_freq(capsys):
    moves = []
    for kill_at in (7, None):
        job = Job(epochs=6, batches=2, val=lambda done: 1.0, kill_at=kill_at)
        callbacks = [ReduceOnPlateau("val_loss", 0.5, 1), Checkpoint("run", "1 step")]
        adapter = PaddleCallback(callbacks, resume=Checkpoint.latest("run"))
        try:
            hapi_fit(job, hapi_model(job), [adapter], eval_freq=2, save_dir=f"own-{kill_at}", verbose=2)
        except Killed:
            capsys.readouterr()
        moves += job.moves
    assert moves == rates([0.1] * 6 + [0.05] * 4 + [0.025] * 2)
    assert {path.stem for path in Path("own-None").iterdir()} == {"3", "4", "5", "final"}
    assert "Epoch 4/6" in capsys.readouterr().out


def test_evaluate_fires_nothing_even_inside_a_fit():
    job = Job(epochs=1, batches=2, val=float)
    recorder = Recorder()
    model = hapi_model(job)
    adapter = PaddleCallback([recorder])
    other = paddle.callbacks.Callback()
    other.on_epoch_end = lambda *args: model.evaluate(batches(1), verbose=0, callbacks=[adapter])
    model.evaluate(batches(1), verbose=0, callbacks=[adapter])
    hapi_fit(job, model, [adapter, other])
    model.evaluate(batches(1), verbose=0, callbacks=[adapter])
    assert recorder.of("eval_end", "metrics") == [{"val_loss": 2}]


def test_another_callbacks_error_closes_the_callbacks():
    job = Job()
    recorder = Recorder()
    other = paddle.callbacks.Callback()
    other.on_epoch_end = lambda *args: 1 / 0
    model = hapi_model(job)
    with pytest.raises(ZeroDivisionError):
        hapi_fit(job, model, [PaddleCallback([recorder]), other])
    assert recorder.closed == 1
    assert "_run_one_epoch" not in vars(model)


def test_an_unsized_loader():
    class Unsized:
        def __iter__(self):
            return iter(batches(3))

    job = Job()
    curve = [LRScheduler(schedules.linear())]
    with pytest.raises(ValueError, match="steps="):
        hapi_model(job).fit(Unsized(), epochs=2, verbose=0, callbacks=[PaddleCallback(curve)])
    hapi_model(job).fit(Unsized(), epochs=2, verbose=0, callbacks=[PaddleCallback(curve, steps=6)])
    assert job.moves == rates(0.1 * (1 - step / 6) for step in range(6))


def test_paddles_scheduler_is_rejected_beside_a_rule_but_may_be_recorded():
    job = Job(epochs=1, batches=3)
    history = History()
    model = hapi_model(job, paddle.optimizer.lr.ExponentialDecay(0.1, 0.5))
    with pytest.raises(ValueError, match=r"ExponentialDecay is a second scheduler.*schedules.get"):
        hapi_fit(job, model, [PaddleCallback([ReduceOnPlateau("loss")])])
    hapi_fit(job, model, [PaddleCallback([history])])
    assert history.lr[:] == rates(job.moves) == [0.1, 0.05, 0.025]


def test_static_mode_is_rejected():
    job = Job()
    model = hapi_model(job)
    paddle.enable_static()
    try:
        with pytest.raises(ValueError, match=r"static-graph mode.*disable_static"):
            hapi_fit(job, model, [PaddleCallback([])])
    finally:
        paddle.disable_static()


def fit_classifier(callbacks, resume=None, **options):
    """Adam, dropout and shuffling, in a process where paddle's generated names keep changing."""
    paddle.seed(int(resume is not None))
    rng = np.random.default_rng(0)
    x = rng.normal(size=(20, 4)).astype("float32")
    y = rng.integers(0, 3, (20, 1))
    net = paddle.nn.Sequential(paddle.nn.Linear(4, 8), paddle.nn.Dropout(0.3), paddle.nn.Linear(8, 3))
    model = paddle.Model(net)
    optimizer = paddle.optimizer.Adam(0.05, parameters=net.parameters())
    model.prepare(optimizer, paddle.nn.CrossEntropyLoss(), paddle.metric.Accuracy(), **options)
    data = paddle.io.TensorDataset([paddle.to_tensor(x), paddle.to_tensor(y)])
    model.fit(data, data, 6, epochs=3, verbose=0, callbacks=[PaddleCallback(callbacks, resume=resume)])
    return model


@pytest.mark.parametrize("options", [{}, {"amp_configs": "O1"}], ids=["plain", "amp"])
def test_the_final_weights_are_identical_from_every_checkpoint(options):
    uninterrupted = fit_classifier(
        [LRScheduler(schedules.cosine()), Checkpoint("run", "1 step", keep=None)], **options
    )
    for path in sorted(Path("run").iterdir()):
        resumed = fit_classifier([LRScheduler(schedules.cosine())], path, **options)
        for actual, reference in zip(uninterrupted.parameters(), resumed.parameters(), strict=True):
            assert np.array_equal(actual.numpy(), reference.numpy()), path.name


def test_the_weights_load_alone():
    trained = fit_classifier([Checkpoint("run")])
    stop = LambdaCallback(begin=lambda ctx: STOP_TRAINING)
    by_layer = fit_classifier([stop])
    by_model = fit_classifier([stop])
    by_layer.network.set_state_dict(paddle.load(str(Checkpoint.latest("run") / "model.pdparams")))
    by_model.load(str(Checkpoint.latest("run") / "model"))
    for loaded in (by_layer, by_model):
        assert np.array_equal(loaded.parameters()[0].numpy(), trained.parameters()[0].numpy())


def test_accuracy_equals_hapis_metric():
    monitor = AccuracyMonitor(show=False)
    history = History()
    fit_classifier([monitor, history])
    assert monitor.accuracies == pytest.approx(history.metrics["acc"])
    assert set(history.metrics) == {"loss", "acc", "accuracy", "val_loss", "val_acc"}
