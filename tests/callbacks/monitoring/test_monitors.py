"""`LossMonitor` and `AccuracyMonitor`."""

import io
from importlib import import_module

import numpy as np
import pytest
import torch
from hosts import every_host, run
from one_weight import Weight

from epochend.callbacks import AccuracyMonitor, Checkpoint, LoopHook, LossMonitor


@every_host
def test_epoch_means_are_recorded_and_printed_across_resume(host, capsys):
    job = {"epochs": 2, "batches": 4, "loss": lambda done, batch: float(done), "val": lambda done: 0.5}
    for kill_at in (6, None):
        monitor = LossMonitor()
        run(
            host,
            [monitor, Checkpoint("run", "1 step")],
            kill_at=kill_at,
            resume=Checkpoint.latest("run"),
            **job,
        )
    assert monitor.losses == [5.5]
    assert capsys.readouterr().out.splitlines() == [
        "epoch 1/2  loss 1.5  val_loss 0.5  lr 0.1",
        "epoch 2/2  loss 5.5  val_loss 0.5  lr 0.1",
    ]


def test_progress_bar_on_terminal_and_metric_names_are_escaped(monkeypatch, capsys):
    terminal = io.StringIO()
    terminal.isatty = lambda: True
    monkeypatch.setattr("sys.stderr", terminal)
    hook = LoopHook(Weight().optimizer, [LossMonitor()], steps=7)
    for _ in hook.steps():
        hook.step_end(1.0)
        hook.eval_end({"a\x1b[2J": 1})
    assert "0/7" in terminal.getvalue()
    assert "step 1  a\\x1b[2J 1" in capsys.readouterr().out


def get_converter(framework):
    return getattr(
        import_module(framework), {"numpy": "array", "torch": "tensor", "paddle": "to_tensor"}[framework]
    )


every_framework = pytest.mark.parametrize("framework", ["numpy", "torch", "paddle"])


@every_framework
@pytest.mark.parametrize(
    "shape", [lambda y: y, lambda y: y[:, None], lambda y: np.eye(3)[y]], ids=["index", "column", "one-hot"]
)
def test_accuracy_is_weighted_by_batch_size(framework, shape):
    convert = get_converter(framework)
    monitor = AccuracyMonitor(show=False)
    hook = LoopHook(Weight().optimizer, [monitor], epochs=1)
    for _ in hook.epochs():
        for predicted, labels in (([0, 1, 2], [0, 1, 2]), ([0], [1])):
            hook.step_end(1.0, outputs=convert(np.eye(3)[predicted]), labels=convert(shape(np.array(labels))))
    assert monitor.accuracies == [0.75]


def test_accuracy_ignores_padding_and_rejects_other_shapes():
    monitor = AccuracyMonitor(show=False)
    hook = LoopHook(Weight().optimizer, [monitor])
    hook.step_end(outputs=torch.eye(3)[None], labels=torch.tensor([[0, 0, -100]]))
    hook.epoch_end()
    assert monitor.accuracies == [0.5]
    with pytest.raises(ValueError, match=r"got the shapes \[4, 1\] and \[4\]"):
        hook.step_end(outputs=torch.zeros(4, 1), labels=torch.zeros(4))


@every_framework
def test_accuracy_over_many_batches_with_reused_buffers_and_changing_shapes(framework):
    convert = get_converter(framework)
    generator = np.random.default_rng(0)
    monitor = AccuracyMonitor(show=False)
    hook = LoopHook(Weight().optimizer, [monitor])
    correct_count = 0
    total_count = 0
    for length in [3] * 300 + [5, 2, 2]:
        outputs = generator.normal(size=(4, length, 3))
        labels = generator.integers(-1, 3, size=(4, length))
        correct_count += (outputs.argmax(-1) == labels).sum()
        total_count += (labels >= 0).sum()
        label_buffer = convert(labels)
        hook.step_end(outputs=convert(outputs), labels=label_buffer)
        label_buffer[:] = -1
    hook.epoch_end()
    assert monitor.accuracies == [correct_count / total_count]
