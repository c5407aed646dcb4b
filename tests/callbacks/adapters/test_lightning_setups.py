"""The Trainer's less common settings, kinds of data, and Lightning's own callbacks beside the adapter."""

import io
from datetime import timedelta
from pathlib import Path

import lightning
import pytest
import torch
from host_lightning import Module, lightning_fit, trainer
from hosts import Job, Recorder, cosine, rates
from lightning.pytorch import callbacks as stock
from lightning.pytorch.cli import LightningCLI
from torch.utils.data import DataLoader
from torchmetrics import MeanMetric

from epochend.callbacks import Checkpoint, EarlyStopping, LightningCallback, LRScheduler, ReduceOnPlateau
from epochend.core import LambdaCallback, schedules


def create_linear_scheduler():
    return LRScheduler(schedules.linear())


def get_linear_rates(total, peak=0.1):
    return [peak * (1 - step / total) for step in range(total)]


class Stream(torch.utils.data.IterableDataset):
    def __iter__(self):
        return iter(range(8))


class SizedStream(Stream):
    def __len__(self):
        return 8


@pytest.mark.parametrize(
    ("data", "options", "size"),
    [
        (range(8), {"limit_train_batches": 0.4}, 3),
        (range(8), {"overfit_batches": 2}, 2),
        (range(8), {"barebones": True}, 8),
        (SizedStream(), {}, 8),
        (Stream(), {"limit_train_batches": 5}, 5),
    ],
)
def test_a_curve_spans_the_batches_that_lightning_runs(data, options, size):
    job = Job(epochs=2, val=float)
    lightning_fit(job, [LightningCallback([create_linear_scheduler()])], data=DataLoader(data), **options)
    assert job.moves == rates(get_linear_rates(2 * size))


def test_fast_dev_run_needs_no_warm_up_and_leaves_no_checkpoint():
    job = Job(val=float)
    recorder = Recorder()
    callbacks = [LRScheduler(schedules.cosine(warmup="500 steps")), Checkpoint("run"), recorder]
    lightning_fit(job, [LightningCallback(callbacks)], fast_dev_run=2)
    assert (job.moves, Checkpoint.latest("run")) == (rates([0.1, 0.1]), None)
    assert recorder.events[-3:] == [("eval_end", 2, 0), ("epoch_end", 2, 0), ("end", 2, 1)]


def test_the_default_of_1000_epochs_is_the_length():
    job = Job(batches=1, val=lambda done: 1.0)
    lightning_fit(
        job, [LightningCallback([create_linear_scheduler(), EarlyStopping("val_loss", 2)])], max_epochs=None
    )
    assert job.moves == rates(get_linear_rates(1000)[:3])


def test_reloaded_data_of_another_size_moves_the_curves_end():
    class Growing(Module):
        def train_dataloader(self):
            return DataLoader(range(2 + 2 * self.current_epoch))

    job = Job(epochs=2)
    trainer(job, [LightningCallback([create_linear_scheduler()])], reload_dataloaders_every_n_epochs=1).fit(
        Growing(job)
    )
    assert job.moves == rates(get_linear_rates(4)[:2] + get_linear_rates(6)[2:])


def test_validation_by_time():
    job = Job(epochs=2, batches=2, val=lambda done: 1.0)
    callbacks = [ReduceOnPlateau("val_loss", 0.5, 1), Checkpoint("run", "1 step")]
    lightning_fit(job, [LightningCallback(callbacks)], val_check_interval=timedelta(microseconds=1))
    assert job.moves == rates([0.1, 0.1, 0.05, 0.025])


def test_max_time_cuts_an_epoch_that_a_resume_finishes():
    job = Job(epochs=2, val=float)
    timer = stock.Timer(timedelta(hours=1))
    timer.time_elapsed = lambda *stage: 600 * len(job.moves)
    lightning_fit(job, [LightningCallback([create_linear_scheduler(), Checkpoint("run")]), timer])
    resumed_job = Job(epochs=2, val=float, resume=Checkpoint.latest("run"))
    lightning_fit(resumed_job, [LightningCallback([create_linear_scheduler()])])
    assert (job.moves, resumed_job.moves) == (rates(get_linear_rates(8)[:6]), rates(get_linear_rates(8)[6:]))


def test_no_validation_runs_at_a_step_limit_inside_an_epoch():
    recorder = Recorder()
    lightning_fit(Job(steps=6, val=float), [LightningCallback([recorder])])
    assert recorder.of("eval_end", "metrics") == [{"val_loss": 4}]


def test_metrics_of_several_loaders_and_of_torchmetrics():
    class Logging(Module):
        def __init__(self, job):
            super().__init__(job)
            self.mean = MeanMetric()

        def training_step(self, batch, index):
            self.mean(index)
            self.log("mean", self.mean, on_step=False, on_epoch=True)
            self.log("both", float(index), on_epoch=True)
            self.log("step_only", 1.0)
            return super().training_step(batch, index)

        def validation_step(self, batch, index, dataloader_idx):
            self.log("val_loss", 1.0 + dataloader_idx)
            self.log(f"own_{dataloader_idx}", 5.0, add_dataloader_idx=False)

        def on_validation_epoch_end(self):
            self.log("overall", 9.0)

    job = Job(epochs=3, batches=2)
    recorder = Recorder()
    adapter = LightningCallback([ReduceOnPlateau("val_loss/dataloader_idx_1", 0.5, 1, mode="min"), recorder])
    trainer(job, [adapter]).fit(Logging(job), DataLoader(range(2)), [DataLoader([0]), DataLoader([0])])
    validation = {"val_loss/dataloader_idx_0": 1, "val_loss/dataloader_idx_1": 2, "own_0": 5, "own_1": 5}
    training = {"loss": 1, "mean": 0.5, "both": 0.5, "both_epoch": 0.5}
    assert recorder.of("epoch_end", "metrics") == [{**validation, "overall": 9, **training}] * 3
    assert job.moves == rates([0.1] * 4 + [0.05] * 2)


class EndsEarly(Module):
    def on_train_batch_start(self, batch, index):
        return -1 if index == 2 else None


class TakesTwo(Module):
    def training_step(self, dataloader_iter):
        next(dataloader_iter), next(dataloader_iter)
        return super().training_step(None, 0)


@pytest.mark.parametrize(
    ("module", "data"), [(EndsEarly, [0, 1, 2, 3]), (TakesTwo, [0, 1, 2, 3]), (Module, [None, 1, 2, None])]
)
def test_epochs_with_fewer_updates_than_batches(module, data):
    def fit(job, *others, **arguments):
        adapter = LightningCallback([create_linear_scheduler(), *others], **arguments)
        lightning_fit(job, [adapter], module(job), DataLoader(data, batch_size=None))
        return job.moves

    assert fit(Job(epochs=3)) == rates(get_linear_rates(12)[:2] + get_linear_rates(6)[2:])
    assert fit(Job(epochs=3), Checkpoint("run"), steps_per_epoch=2) == rates(get_linear_rates(6))
    assert fit(Job(epochs=3, resume=min(Path("run").iterdir())), steps_per_epoch=2) == rates(
        get_linear_rates(6)[2:]
    )


class Tunable(Module):
    lr = 0.1
    batch_size = 1

    def train_dataloader(self):
        return DataLoader(range(16), self.batch_size)

    def val_dataloader(self):
        return DataLoader([0])

    def validation_step(self, batch, index):
        pass

    def on_train_epoch_start(self):
        """Forget the moves of a trial that was undone."""
        self.job.moves[self.global_step :] = []


@pytest.mark.parametrize("update", [False, True])
def test_the_rate_finder_as_a_callback(update):
    job = Job(epochs=1, loss=lambda done, batch: 1 / (done + 1))
    finder = stock.LearningRateFinder(1e-3, 1e-2, 15, update_attr=update)
    trainer(job, [LightningCallback([create_linear_scheduler()]), finder]).fit(module := Tunable(job))
    assert (module.lr != 0.1) == update
    assert job.moves == rates(get_linear_rates(16, module.lr))


def test_the_rate_finder_in_mid_run_does_not_change_the_schedule():
    class Later(stock.LearningRateFinder):
        def on_fit_start(self, trainer, module):
            pass

        def on_train_epoch_start(self, trainer, module):
            if trainer.current_epoch == 1:
                self.lr_find(trainer, module)

    job = Job(epochs=2)
    callbacks = [
        LightningCallback([create_linear_scheduler()]),
        Later(num_training_steps=2, update_attr=False),
    ]
    trainer(job, callbacks).fit(Tunable(job))
    assert job.moves == rates(get_linear_rates(32))


def test_a_finder_that_would_undo_a_resume_is_rejected():
    job = Job(epochs=1)
    trainer(job, [LightningCallback([create_linear_scheduler(), Checkpoint("run")])]).fit(Tunable(job))
    callbacks = [
        LightningCallback([create_linear_scheduler()]),
        stock.LearningRateFinder(num_training_steps=2),
    ]
    with pytest.raises(ValueError, match="Leave the finder out when you resume"):
        trainer(Job(epochs=2), callbacks).fit(Tunable(job), ckpt_path=Checkpoint.latest("run"))


def test_the_batch_size_finder():
    job = Job(epochs=2)
    finder = stock.BatchSizeFinder(steps_per_trial=1, max_trials=1)
    trainer(job, [LightningCallback([create_linear_scheduler()]), finder]).fit(module := Tunable(job))
    assert module.batch_size > 1
    assert job.moves == rates(get_linear_rates(2 * 16 // module.batch_size))


def test_lightnings_early_stopping_and_averaging_are_restored_from_our_checkpoint():
    def fit(job, *callbacks):
        stopper = stock.EarlyStopping("val_loss", patience=3)
        averaging = stock.WeightAveraging()
        lightning_fit(job, [LightningCallback([create_linear_scheduler(), *callbacks]), averaging, stopper])
        return job

    settings = {"epochs": 6, "batches": 2, "val": lambda done: 1.0}
    uninterrupted = fit(Job(**settings), Checkpoint("run", "1 step", keep=None))
    assert uninterrupted.moves == rates(get_linear_rates(12)[:8])
    for done, path in enumerate(sorted(Path("run").iterdir())[:-1], 1):
        resumed_job = fit(Job(**settings, resume=path))
        assert (resumed_job.moves, resumed_job.weight) == (
            rates(uninterrupted.moves[done:]),
            pytest.approx(uninterrupted.weight),
        )


def test_a_callback_may_pickle_the_module_at_any_epoch_end():
    job = Job(epochs=1, loss=max)
    saved = io.BytesIO()
    other = stock.LambdaCallback(on_train_epoch_end=lambda trainer, module: torch.save(module, saved))
    lightning_fit(job, [LightningCallback([create_linear_scheduler()]), other])
    assert torch.load(io.BytesIO(saved.getvalue()), weights_only=False).w.item() == job.weight


def test_a_replaced_optimizer_and_a_second_adapter_are_rejected():
    class Twice(Module):
        def configure_callbacks(self):
            return [LightningCallback([create_linear_scheduler()]), LightningCallback([])]

    job = Job()
    with pytest.raises(ValueError, match="Two LightningCallbacks"):
        lightning_fit(job, [], Twice(job))
    swap = stock.LambdaCallback(
        on_train_epoch_end=lambda fit_trainer, module: fit_trainer.strategy.setup_optimizers(fit_trainer)
    )
    with pytest.raises(ValueError, match="optimizer was replaced"):
        lightning_fit(job, [LightningCallback([create_linear_scheduler()]), swap])
    assert job.moves == rates(get_linear_rates(16)[:4])


class Plain(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.w = torch.nn.Parameter(torch.zeros((), dtype=torch.float64))

    def train_dataloader(self):
        return DataLoader(range(4))

    def training_step(self, batch, index):
        return self.w * 1

    def test_step(self, batch, index):
        self.log("w", self.w)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)


def test_our_files_serve_test_and_load_from_checkpoint():
    class Configured(Plain):
        def configure_callbacks(self):
            best = EarlyStopping("loss", restore_best_weights=True)
            return LightningCallback([create_linear_scheduler(), best, Checkpoint("run", monitor="loss")])

    trainer(Job(epochs=2), []).fit(Configured())
    path = Checkpoint.best("run")
    weight = pytest.approx(-sum(get_linear_rates(8)))
    assert Plain.load_from_checkpoint(path).w.item() == weight
    assert trainer(Job(), []).test(Configured(), DataLoader([0]), path, verbose=False) == [{"w": weight}]


def test_a_compiled_module():
    module = Plain()
    trainer(Job(epochs=3), [LightningCallback([create_linear_scheduler(), Checkpoint("run")])]).fit(
        torch.compile(module, backend="eager")
    )
    assert module.w.item() == pytest.approx(-sum(get_linear_rates(12)))
    assert Plain.load_from_checkpoint(Checkpoint.latest("run")).w.item() == module.w.item()


def test_ctx_log_records_a_value_under_its_step():
    logger = lightning.pytorch.loggers.CSVLogger("csv")
    logged = []
    logger.log_metrics = lambda values, step: logged.append((step, values["twice"]))
    adapter = LightningCallback([LambdaCallback(step_end=lambda ctx: ctx.log("twice", 2 * ctx.step))])
    lightning_fit(Job(epochs=2, accumulate=2), [adapter], logger=logger)
    assert logged == [(step, 2 * step) for step in range(4)]


def test_lightning_cli(monkeypatch):
    monkeypatch.setattr("sys.argv", ["train.py"])
    Path("config.yaml").write_text("""
trainer:
  max_epochs: 2
  barebones: true
  callbacks:
    - class_path: epochend.callbacks.LightningCallback
      init_args:
        lr: 0.2
        callbacks:
          - {type: LRScheduler, schedule: {type: cosine}}
          - {class_path: epochend.callbacks.Checkpoint, init_args: {dir: run, every: 2 epochs}}
""")
    cli = LightningCLI(
        Plain,
        args=["fit", "--config", "config.yaml"],
        seed_everything_default=False,
        save_config_callback=None,
    )
    assert cli.model.w.item() == pytest.approx(-sum(0.2 * cosine(step, 8) for step in range(8)))
    assert len(list(Path("run").iterdir())) == 1
