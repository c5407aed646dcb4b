"""Resumes after errors, from the files of resumed runs, and over loaders that are unsized or stateful."""

import signal
from datetime import timedelta
from pathlib import Path

import pytest
import torch
from host_lightning import Module, lightning_fit, trainer
from hosts import Job, Killed, Recorder, rates
from lightning.pytorch import callbacks as stock
from torch.utils.data import DataLoader
from torchdata.stateful_dataloader import StatefulDataLoader

from epochend.callbacks import Checkpoint, LightningCallback, LRScheduler, ReduceOnPlateau
from epochend.core import STOP_TRAINING, UPDATE, schedules

JOB = {"epochs": 3, "batches": 4, "accumulate": 2, "val": lambda done: 1.0}
EXPECTED_RATES = [0.1 * (1 - step / 6) * 0.9 ** (step // 2) * (0.5 if step > 3 else 1) for step in range(6)]


def create_adapter(*others, **arguments):
    rule = LRScheduler(lambda lr, epoch: UPDATE(lr * 0.9))
    return LightningCallback(
        [LRScheduler(schedules.linear()), rule, ReduceOnPlateau("val_loss", 0.5, 1), *others], **arguments
    )


def create_failing_callback(hook, call, error=Killed):
    """Return a callback that raises in this call of a hook."""
    calls = []

    def count(*args):
        calls.append(args)
        if len(calls) == call:
            raise error

    return stock.LambdaCallback(**{hook: count})


@pytest.mark.parametrize("is_adapter_first", [True, False])
@pytest.mark.parametrize(
    ("hook", "call"),
    [
        ("on_train_epoch_start", 2),
        ("on_train_batch_start", 1),
        ("on_train_batch_end", 1),
        ("on_train_batch_end", 2),
        ("on_train_batch_end", 4),
        ("on_validation_end", 1),
        ("on_train_epoch_end", 1),
    ],
)
def test_a_chain_of_errors_with_save_on_exception(hook, call, is_adapter_first):
    """Each run resumes from the file that the previous one wrote when it failed."""
    moves = []
    for attempt, other in enumerate(
        [
            create_failing_callback("on_train_batch_end", 4),
            create_failing_callback(hook, call),
            create_failing_callback(hook, call),
            None,
        ]
    ):
        job = Job(**JOB, resume=f"{attempt - 1}/last.ckpt" if attempt else None)
        saver = stock.ModelCheckpoint(str(attempt), save_last=True, save_on_exception=True)
        callbacks = [create_adapter(), other or stock.Callback()]
        try:
            lightning_fit(job, [*callbacks[:: 1 if is_adapter_first else -1], saver], num_sanity_val_steps=0)
        except Killed:
            assert "on_train_epoch_end" not in vars(saver)
        moves += job.moves
    assert moves == rates(EXPECTED_RATES)


def test_an_error_after_a_manual_update_loses_no_step():
    class Manual(Module):
        automatic_optimization = False

        def training_step(self, batch, index):
            self.w.grad = torch.ones_like(self.w)
            self.job.update(self.global_step, self.w.item, self.optimizers().step)

    first = Job(epochs=2)
    resumed_job = Job(epochs=2, resume="files/last.ckpt")
    curve = [LRScheduler(schedules.linear())]
    saver = stock.ModelCheckpoint("files", save_last=True, save_on_exception=True)
    with pytest.raises(Killed):
        lightning_fit(
            first,
            [create_failing_callback("on_train_batch_end", 3), LightningCallback(curve), saver],
            Manual(first),
        )
    lightning_fit(resumed_job, [LightningCallback(curve)], Manual(resumed_job))
    assert first.moves + resumed_job.moves == rates(0.1 * (1 - step / 8) for step in range(8))


def test_a_fit_continues_after_ctrl_c():
    job = Job(**JOB)
    handler = signal.getsignal(signal.SIGINT)
    module = Module(job)
    fit_trainer = trainer(
        job, [create_failing_callback("on_train_batch_end", 6, KeyboardInterrupt), create_adapter()]
    )
    with pytest.raises(SystemExit):
        fit_trainer.fit(module, DataLoader(range(4)), DataLoader([0]))
    signal.signal(signal.SIGINT, handler)
    fit_trainer.fit(module, DataLoader(range(4)), DataLoader([0]))
    assert job.moves == rates(EXPECTED_RATES)


def test_a_stop_before_the_first_batch_after_a_resumed_epoch_loses_no_epoch():
    moves = []
    for stop in (("step_end", 1), ("epoch_begin", 2), None):
        job = Job(**JOB, resume="last" if moves else None)
        saver = stock.ModelCheckpoint("files", save_last=True, enable_version_counter=False)
        fit_trainer = lightning_fit(job, [create_adapter(Recorder({stop: STOP_TRAINING})), saver])
        fit_trainer.save_checkpoint("files/last.ckpt", weights_only=False)
        moves += job.moves
    assert moves == rates(EXPECTED_RATES)


class Unsized:
    def __iter__(self):
        return iter(torch.arange(4))


@pytest.mark.parametrize(
    ("arguments", "options"),
    [({"steps": 6}, {}), ({"steps_per_epoch": 2}, {}), ({}, {"limit_train_batches": 4})],
)
def test_an_unsized_loader_adds_no_steps(arguments, options):
    first = Job(**JOB, kill_at=1)
    with pytest.raises(Killed):
        lightning_fit(
            first, [create_adapter(Checkpoint("run", "1 step"), **arguments)], data=Unsized(), **options
        )
    resumed_job = Job(**JOB, resume=Checkpoint.latest("run"))
    lightning_fit(resumed_job, [create_adapter(**arguments)], data=Unsized(), **options)
    assert first.moves + resumed_job.moves == rates(EXPECTED_RATES)


@pytest.mark.parametrize("limit", [{}, {"epochs": None, "steps": 6}])
def test_torchdatas_loader_gives_each_batch_once(limit):
    moves = []
    batches = []
    counted = stock.LambdaCallback(on_train_batch_end=lambda *args: batches.append(args[3].item()))
    for stop in (0, 1, 3, 4, None):
        job = Job(**{**JOB, **limit}, resume=Checkpoint.latest("run"))
        adapter = create_adapter(Checkpoint("run"), Recorder({("step_end", stop): STOP_TRAINING}))
        lightning_fit(job, [adapter, counted], data=StatefulDataLoader(range(4)))
        moves += job.moves
    assert (moves, batches) == (rates(EXPECTED_RATES), [0, 1, 2, 3] * 3)


@pytest.mark.parametrize("kind", [{"every_n_train_steps": 2}, {"save_on_train_epoch_end": False}])
def test_an_epochs_training_metric_survives_a_resume_before_its_end(kind):
    class Logging(Module):
        def training_step(self, batch, index):
            self.log("error", 1.0, on_step=False, on_epoch=True)
            return super().training_step(batch, index)

    def fit(job, *others):
        plateau = ReduceOnPlateau("error", 0.5, 1, mode="min")
        lightning_fit(job, [LightningCallback([plateau]), *others], Logging(job))
        return job.moves

    fit(Job(**JOB), stock.ModelCheckpoint("files", "{step}", save_top_k=-1, **kind))
    assert fit(Job(**JOB, resume="files/step=2.ckpt")) == rates([0.1, 0.1, 0.05, 0.05])


def test_files_by_time_or_from_inside_an_accumulation_resume_at_the_same_rates():
    def save(fit_trainer, *args):
        fit_trainer.save_checkpoint(f"files/{fit_trainer.fit_loop.total_batch_idx}.ckpt", weights_only=False)

    timed = stock.ModelCheckpoint("files", save_top_k=-1, train_time_interval=timedelta(microseconds=1))
    lightning_fit(Job(**JOB), [stock.LambdaCallback(on_train_batch_end=save), create_adapter(), timed])
    for path in Path("files").iterdir():
        job = Job(**JOB, resume=path)
        lightning_fit(job, [create_adapter()])
        assert job.moves == rates(EXPECTED_RATES[torch.load(path)["global_step"] :]), path.name


def test_backbone_finetuning_resumes_at_the_rates_it_would_have_had():
    class Tuned(Module):
        def __init__(self, job):
            super().__init__(job)
            self.backbone = torch.nn.Linear(1, 1, False, dtype=torch.float64)
            self.backbone_moves = []

        def on_train_start(self):
            self.backbone.requires_grad_(self.current_epoch > 1)  # Lightning freezes it again on a resume

        def training_step(self, batch, index):
            self.before = self.backbone.weight.item()
            return super().training_step(batch, index) + self.backbone.weight.sum()

        def on_train_batch_end(self, *args):
            self.backbone_moves.append(self.before - self.backbone.weight.item())

        def configure_optimizers(self):
            return torch.optim.SGD([self.w], 0.1)

    def fit(job, *others):
        adapter = LightningCallback([LRScheduler(schedules.linear()), *others])
        lightning_fit(job, [adapter, stock.BackboneFinetuning(1, verbose=False)], module := Tuned(job))
        return job.moves, module.backbone_moves

    head, backbone_moves = fit(Job(batches=2), Checkpoint("run", "1 step", keep=None))
    assert head == rates(0.1 * (1 - step / 8) for step in range(8))
    assert backbone_moves[::2] == rates([0, 0.0075, 0.015, head[6]])
    for done in (4, 5):
        path = sorted(Path("run").iterdir())[done - 1]
        assert fit(Job(batches=2, resume=path)) == (rates(head[done:]), rates(backbone_moves[done:]))
