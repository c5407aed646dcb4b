"""Lightning's own samplers, checkpoints and strategies on two ranks."""

from pathlib import Path

import lightning
import pytest
import torch
from host_lightning import lightning_fit, trainer
from hosts import Job, cosine, rates
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.strategies import ModelParallelStrategy, SingleDeviceStrategy
from ordered_data import compute_loss, create_loader, create_network, get_weights, seed_everything
from small_net import adamw, loss_of, network, score
from torch.distributed.fsdp import fully_shard

from epochend.callbacks import (
    Checkpoint,
    EarlyStopping,
    History,
    LightningCallback,
    LoopHook,
    LRScheduler,
    ReduceOnPlateau,
    StopOnNaN,
)
from epochend.callbacks.checkpointing.state_reader import read_states
from epochend.core import schedules

DDP = {"strategy": "ddp", "devices": 2}


def get_constant_loss(done):
    return 1.0


def test_the_sampler_halves_the_run_and_model_checkpoints_resume_it(rank):
    def fit(resume=None):
        job = Job(batches=8, val=lambda done: 5.0 + (-1) ** rank * done, resume=resume)
        adapter = LightningCallback([LRScheduler(schedules.cosine()), ReduceOnPlateau("val_loss", 0.5, 1)])
        saver = ModelCheckpoint("saved", "{step}", every_n_train_steps=2, save_top_k=-1)
        lightning_fit(job, [adapter, saver], **DDP)
        return job.moves

    expected = [0.1 * cosine(step, 16) * 0.5 ** max(0, step // 4 - 1) for step in range(16)]
    assert fit() == rates(expected)
    for step in (6, 8):
        assert fit(Path("saved", f"step={step}.ckpt")) == rates(expected[step:])


def test_an_error_in_one_ranks_module_releases_the_other(rank):
    job = Job(val=lambda done: 1 / (1 - rank))
    with pytest.raises([RuntimeError, ZeroDivisionError][rank], match=["Another rank", "zero"][rank]):
        lightning_fit(job, [LightningCallback([History()])], num_sanity_val_steps=0, **DDP)


def test_a_trainer_of_one_device_runs_alone_inside_a_larger_world(rank):
    lightning_fit(
        job := Job(val=get_constant_loss), [LightningCallback([EarlyStopping("val_loss", patience=1 + rank)])]
    )
    assert job.moves == rates([0.1] * 4 * (2 + rank))


def test_validation_by_time_is_rejected():
    with pytest.raises(ValueError, match="val_check_interval"):
        lightning_fit(
            Job(val=get_constant_loss),
            [LightningCallback([History()])],
            val_check_interval="00:00:10:00",
            **DDP,
        )


def test_ranks_that_cannot_be_reached_may_follow_schedules_only():
    def fit(callback):
        strategy = SingleDeviceStrategy("cpu")
        job = Job(epochs=1)
        strategy.world_size = 8
        lightning_fit(job, [LightningCallback([callback])], strategy=strategy)
        return job.moves

    assert fit(LRScheduler(schedules.cosine())) == rates(0.1 * cosine(step, 4) for step in range(4))
    with pytest.raises(ValueError, match="does not join them"):
        fit(EarlyStopping("loss"))


class Sharded(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = network()
        self.losses = []

    def configure_model(self):
        fully_shard(self.net, mesh=self.device_mesh["data_parallel"])

    def training_step(self, batch, index):
        self.losses.append(score(self.net, self.global_step))
        return loss_of(self.net, self.global_step, self.global_rank, 2)

    def configure_optimizers(self):
        return adamw(self.net)


def test_a_sharded_module_resumes_from_a_checkpoint():
    def fit(resume=None):
        callbacks = [LRScheduler(schedules.cosine()), StopOnNaN(), Checkpoint("saved")]
        callbacks += [EarlyStopping("loss", 9, restore_best_weights=True)]
        module = Sharded()
        strategy = ModelParallelStrategy(data_parallel_size=2, tensor_parallel_size=1)
        fit_trainer = trainer(Job(epochs=2), [LightningCallback(callbacks)], strategy=strategy, devices=2)
        fit_trainer.fit(module, torch.utils.data.DataLoader(range(6)), ckpt_path=resume)
        return module.losses

    expected = fit()
    assert read_states("saved")["epochend"]["position"]["step"] == 6
    assert fit(next(Path("saved").glob("step-00000003*"))) == rates(expected[3:])


class Shuffling(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.network = create_network()
        self.samples = []

    def training_step(self, batch, index):
        self.samples.append(batch.tolist())
        return compute_loss(self.network, batch)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)


def test_each_rank_resumes_its_own_samples_and_dropout(rank):
    def fit(seed, path=None):
        seed_everything(seed + rank)
        module = Shuffling()
        saver = ModelCheckpoint("saved", "{step}", every_n_train_steps=2, save_top_k=-1)
        callbacks = [LightningCallback([]), *([] if path else [saver])]
        trainer(Job(epochs=2), callbacks, **DDP).fit(module, create_loader(shuffle=True), ckpt_path=path)
        return module.samples, get_weights(module)

    samples, weights = fit(0)
    for step in (2, 4):
        assert fit(7, f"saved/step={step}.ckpt") == (samples[step:], weights)


def test_different_batch_counts_are_rejected(rank):
    message = "rank 0 has 4 batches and rank 1 has 5"
    with pytest.raises(ValueError, match=r"rank 0 has .*4.* rank 1 has .*5"):
        lightning_fit(Job(batches=4 + rank), [LightningCallback([])], use_distributed_sampler=False, **DDP)
    hook = LoopHook(adamw(network()), epochs=1)
    with pytest.raises(ValueError, match=message), hook:
        next(hook.batches(enumerate(torch.utils.data.DataLoader(range(4 + rank)))))
