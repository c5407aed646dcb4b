"""The adapter with Lightning's limits, validation intervals, loggers, precision and manual optimization."""

import csv
import pickle
from pathlib import Path

import lightning
import pytest
import pytorch_lightning
import torch
from host_lightning import Behaviour, Module, lightning_fit, trainer
from hosts import Job, Killed, Recorder, rates
from lightning.pytorch import callbacks as stock
from lightning.pytorch.loggers import CSVLogger, TensorBoardLogger
from lightning.pytorch.plugins import MixedPrecision
from lightning.pytorch.tuner import Tuner
from torch.utils.data import DataLoader

from epochend.callbacks import (
    AccuracyMonitor,
    Checkpoint,
    EarlyStopping,
    History,
    LightningCallback,
    LRScheduler,
    ReduceOnPlateau,
)
from epochend.core import STOP_TRAINING, schedules


def create_linear_scheduler():
    return LRScheduler(schedules.linear())


def get_linear_rates(total, peak=0.1):
    return [peak * (1 - step / total) for step in range(total)]


def test_under_pytorch_lightning():
    class Other(Behaviour, pytorch_lightning.LightningModule):
        pass

    job = Job(epochs=2, val=float)
    lightning_fit(
        job,
        [LightningCallback([create_linear_scheduler(), Checkpoint("run")])],
        Other(job),
        package=pytorch_lightning,
    )
    assert job.moves == rates(get_linear_rates(8))


class Unsized:
    def __iter__(self):
        return iter(torch.arange(4))


def test_an_unsized_loader():
    job = Job(epochs=2)
    with pytest.raises(ValueError, match=r"needs the run's length.*steps="):
        lightning_fit(job, [LightningCallback([LRScheduler(schedules.cosine(warmup="5%"))])], data=Unsized())
    assert job.moves == []
    stairs = LRScheduler(schedules.step("1 epoch", 0.5))
    lightning_fit(job, [LightningCallback([create_linear_scheduler(), stairs], steps=8)], data=Unsized())
    assert job.moves == rates(rate * 0.5 ** (step // 4) for step, rate in enumerate(get_linear_rates(8)))


def test_each_validation_inside_an_epoch_counts():
    job = Job(epochs=1, batches=10, val=lambda done: 1.0)
    lightning_fit(job, [LightningCallback([ReduceOnPlateau("val_loss", 0.5, 1)])], val_check_interval=2)
    assert job.moves[::2] == rates([0.1, 0.1, 0.05, 0.025, 0.0125])


def test_a_validation_never_falls_inside_a_step():
    recorder = Recorder()
    lightning_fit(
        Job(epochs=1, batches=4, accumulate=4, val=float),
        [LightningCallback([recorder])],
        val_check_interval=3,
    )
    assert recorder.names()[2:-2] == ["eval_end", "step_begin", "step_end"]


def test_metrics_are_never_stale():
    recorder = Recorder()
    lightning_fit(Job(val=float, batches=1), [LightningCallback([recorder])], check_val_every_n_epoch=2)
    assert [each.get("val_loss") for each in recorder.of("epoch_end", "metrics")] == [None, 2, None, 4]


def test_a_stop_waits_for_min_epochs(caplog):
    job = Job(epochs=9, batches=1, val=lambda done: 1.0)
    lightning_fit(job, [LightningCallback([EarlyStopping("val_loss", 1)])], min_epochs=4)
    assert len(job.moves) == 4
    assert any("before the host's minimum" in message for message in caplog.messages)
    once = Job(epochs=3)
    lightning_fit(once, [LightningCallback([Recorder({("step_end", 1): STOP_TRAINING})])], min_steps=4)
    assert len(once.moves) == 12


def test_the_validation_that_another_callbacks_stop_causes_is_not_reported():
    class Stopper(lightning.Callback):
        def on_train_batch_end(self, trainer, *args):
            trainer.should_stop = trainer.global_step == 2

    recorder = Recorder()
    lightning_fit(Job(val=float), [Stopper(), LightningCallback([recorder])])
    assert recorder.events[-3:] == [("step_end", 1, 0), ("epoch_end", 2, 0), ("end", 2, 0)]


def test_a_step_with_no_loss_counts():
    class Skipping(Module):
        def training_step(self, batch, index):
            return None if index == 1 else super().training_step(batch, index)

    job = Job(epochs=1)
    recorder = Recorder()
    lightning_fit(job, [LightningCallback([create_linear_scheduler(), recorder])], Skipping(job))
    assert (job.moves, recorder.of("step_end", "loss")) == (rates(get_linear_rates(4)), [1, None, 1, 1])


def test_a_step_that_the_scaler_skips_counts():
    class Overflowing(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.w = torch.nn.Parameter(torch.zeros(()))

        def training_step(self, batch, index):
            return self.w * (float("inf") if index == 1 else 1.0)

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.1)

    job = Job(epochs=1)
    scaled = MixedPrecision("16-mixed", "cpu", torch.amp.GradScaler("cpu"))
    lightning_fit(job, [LightningCallback([create_linear_scheduler()])], Overflowing(), plugins=[scaled])
    assert job.weight == pytest.approx(-(0.1 + 0.05 + 0.025))


def test_lbfgs_closures_are_one_step():
    class QuarticLoss(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.w = torch.nn.Parameter(torch.zeros(()))
            self.rates = {}

        def training_step(self, batch, index):
            self.rates.setdefault(index, []).append(self.trainer.optimizers[0].param_groups[0]["lr"])
            return (self.w - 3) ** 4

        def configure_optimizers(self):
            return torch.optim.LBFGS(self.parameters(), 0.1, max_iter=3)

    module = QuarticLoss()
    lightning_fit(Job(epochs=1), [LightningCallback([create_linear_scheduler()])], module)
    assert list(module.rates.values()) == [rates([rate] * 3) for rate in get_linear_rates(4)]


def test_the_rate_reaches_the_loggers_and_lightnings_monitor():
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    loggers = [CSVLogger("csv"), TensorBoardLogger("board")]
    callbacks = [stock.LearningRateMonitor("step"), LightningCallback([create_linear_scheduler(), History()])]
    lightning_fit(Job(epochs=2, batches=8, accumulate=2), callbacks, logger=loggers, log_every_n_steps=2)
    rows = list(csv.DictReader(Path(loggers[0].log_dir, "metrics.csv").read_text().splitlines()))
    expected = pytest.approx(dict(list(enumerate(get_linear_rates(8)))[1::2]))
    for column in ("lr", "lr-SGD"):
        assert {int(row["step"]): float(row[column]) for row in rows if row[column]} == expected
    events = EventAccumulator(loggers[1].log_dir).Reload().Scalars("lr")
    assert {event.step: event.value for event in events} == expected


def test_a_second_scheduler_is_rejected_only_beside_a_schedule():
    class Scheduled(Module):
        def configure_optimizers(self):
            optimizer = super().configure_optimizers()
            return [optimizer], [torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5)]

    job = Job(epochs=3, batches=1)
    history = History()
    with pytest.raises(
        ValueError, match=r"StepLR from configure_optimizers is a second scheduler.*Remove it"
    ):
        lightning_fit(job, [LightningCallback([create_linear_scheduler()])], Scheduled(job))
    with pytest.raises(ValueError, match="StochasticWeightAveraging is a second scheduler"):
        lightning_fit(
            job, [LightningCallback([create_linear_scheduler()]), stock.StochasticWeightAveraging(0.1)]
        )
    lightning_fit(job, [LightningCallback([history])], Scheduled(job))
    assert job.moves == rates([0.1, 0.05, 0.025])
    assert history.lr[:] == rates(job.moves)


def test_unsupported_setups_are_rejected():
    with pytest.raises(ValueError, match=r"tokens needs them counted. Give the adapter tokens="):
        lightning_fit(Job(), [LightningCallback([LRScheduler(schedules.linear(length="1M tokens"))])])
    with pytest.raises(ValueError, match="AccuracyMonitor got no predictions"):
        lightning_fit(Job(), [LightningCallback([AccuracyMonitor()])])


def test_a_missing_private_name_is_reported(monkeypatch):
    monkeypatch.delattr("lightning.pytorch.loops.fit_loop._FitLoop._can_stop_early")
    with pytest.raises(RuntimeError, match=r"lacks Trainer.*_can_stop_early"):
        lightning_fit(Job(), [LightningCallback([])])


def test_the_tuner_may_run_first():
    job = Job(epochs=1)
    module = Module(job)
    fit_trainer = trainer(job, [LightningCallback([create_linear_scheduler()])])
    module.lr = 0.1
    Tuner(fit_trainer).lr_find(
        module, DataLoader(range(4)), num_training=3, update_attr=False, early_stop_threshold=None
    )
    job.moves.clear()
    fit_trainer.fit(module, DataLoader(range(4)))
    assert job.moves == rates(get_linear_rates(4))


def test_no_patch_remains_on_the_trainers_objects():
    job = Job(epochs=1, loss=max)
    adapter = LightningCallback([create_linear_scheduler(), Checkpoint("run"), History("history.jsonl")])
    fit_trainer = lightning_fit(job, [adapter])
    for owner in (fit_trainer.lightning_module, fit_trainer.strategy, fit_trainer.optimizers[0]):
        assert not [name for name, value in vars(owner).items() if hasattr(value, "_restore_if_undone")]
    assert pickle.loads(pickle.dumps(adapter)).callbacks[2].lr[:] == rates(get_linear_rates(4))


class TwoWeights(lightning.LightningModule):
    def __init__(self, kill_at=None):
        super().__init__()
        self.backbone, self.head = (torch.nn.Linear(1, 1, bias=False, dtype=torch.float64) for _ in range(2))
        self.moves = ([], [])
        self.kill_at = kill_at

    def get_weights(self):
        return self.head.weight, self.backbone.weight

    def training_step(self, batch, index):
        if self.global_step == self.kill_at:
            raise Killed
        return sum(weight.sum() for weight in self.get_weights())

    def on_train_batch_start(self, batch, index):
        self.before = [weight.item() for weight in self.get_weights()]

    def on_train_batch_end(self, outputs, batch, index):
        for moves, before, weight in zip(self.moves, self.before, self.get_weights(), strict=True):
            moves.append(before - weight.item())

    def configure_optimizers(self):
        return torch.optim.SGD(self.head.parameters(), 0.1)


class Unfreeze(stock.BaseFinetuning):
    def freeze_before_training(self, module):
        self.freeze(module.backbone)

    def finetune_function(self, module, epoch, optimizer):
        if epoch == 1:
            self.unfreeze_and_add_param_group(module.backbone, optimizer, initial_denom_lr=10)


@pytest.mark.parametrize("is_adapter_first", [True, False])
def test_a_fine_tuned_group_follows_the_schedule_and_resumes(is_adapter_first):
    def fit(module, resume=None):
        callbacks = [Unfreeze(), LightningCallback([create_linear_scheduler(), Checkpoint("run")])]
        lightning_fit(
            Job(batches=2, resume=resume), callbacks[::-1] if is_adapter_first else callbacks, module
        )

    first = TwoWeights(kill_at=4)
    second = TwoWeights()
    first.w = second.w = torch.zeros(())
    with pytest.raises(Killed):
        fit(first)
    second.configure_optimizers = lambda: torch.optim.SGD(second.head.parameters(), 0.2)
    second.on_train_start = lambda: second.backbone.requires_grad_(True)
    fit(second, Checkpoint.latest("run"))
    assert first.moves == (rates(get_linear_rates(8)[:4]), rates([0, 0, *get_linear_rates(8, 0.01)[2:4]]))
    assert second.moves == (rates(get_linear_rates(8, 0.2)[4:]), rates(get_linear_rates(8, 0.02)[4:]))


class Manual(TwoWeights):
    """The head is updated at every batch, the backbone at every `period`-th."""

    def __init__(self, raw=False, period=1, kill_at=None):
        super().__init__(kill_at)
        self.automatic_optimization = False
        self.raw = raw
        self.period = period
        self.w = torch.zeros(())

    def training_step(self, batch, index):
        if self.trainer.fit_loop.total_batch_idx == self.kill_at:
            raise Killed
        pairs = zip(self.optimizers(not self.raw), self.get_weights(), strict=True)
        for number, (optimizer, weight) in enumerate(pairs):
            if not number or (index + 1) % self.period == 0:
                optimizer.zero_grad()
                self.manual_backward(weight.sum() - weight.sum().detach() + number + 1)
                optimizer.step()

    def configure_optimizers(self):
        return [torch.optim.SGD([weight], 0.1) for weight in self.get_weights()]


@pytest.mark.parametrize("raw", [False, True])
def test_each_optimizer_counts_its_own_updates(raw):
    module = Manual(raw, period=2)
    recorder = [Recorder(), Recorder()]
    adapters = [
        LightningCallback([create_linear_scheduler(), recorder[0]], optimizer=0),
        LightningCallback([create_linear_scheduler(), recorder[1]], optimizer=1, steps_per_epoch=5),
    ]
    lightning_fit(Job(epochs=1, batches=10), adapters, module)
    assert (module.moves[0], module.moves[1][1::2]) == (
        rates(get_linear_rates(10)),
        rates(get_linear_rates(5)),
    )
    assert [each.of("step_end", "loss") for each in recorder] == [[1] * 10, [2] * 5]


def test_two_optimizers_resume_from_one_checkpoint():
    moves = ([], [])
    for kill_at in (1, 3, 4, 7, None):
        module = Manual(kill_at=kill_at)
        adapters = [
            LightningCallback([Checkpoint("run", "1 step"), create_linear_scheduler()], optimizer=0),
            LightningCallback([create_linear_scheduler(), ReduceOnPlateau("loss", 0.5, 1)], optimizer=1),
        ]
        try:
            lightning_fit(Job(epochs=3, batches=3, resume=Checkpoint.latest("run")), adapters, module)
        except Killed:
            assert kill_at is not None
        moves = tuple(old + new for old, new in zip(moves, module.moves, strict=True))
    assert moves == (
        rates(get_linear_rates(9)),
        rates(get_linear_rates(9)[:6] + get_linear_rates(9, 0.05)[6:]),
    )


def test_several_optimizers_need_an_index_and_max_steps_is_not_their_length():
    with pytest.raises(ValueError, match=r"2 optimizers.*optimizer=0"):
        lightning_fit(Job(), [LightningCallback([create_linear_scheduler()])], Manual())
    with pytest.raises(ValueError, match="steps="):
        lightning_fit(Job(steps=6), [LightningCallback([create_linear_scheduler()], optimizer=0)], Manual())


def test_a_stop_under_manual_optimization_prevents_the_update():
    module = Manual()
    lightning_fit(
        Job(), [LightningCallback([Recorder({("step_begin", 2): STOP_TRAINING})], optimizer=0)], module
    )
    assert module.moves[0] == rates([0.1, 0.1, 0])
