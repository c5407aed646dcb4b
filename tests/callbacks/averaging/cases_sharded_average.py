"""`EMA` and best weights under Lightning's sharded strategy, on two ranks."""

import lightning
import pytest
import torch
from host_lightning import trainer
from hosts import Job, rates
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.strategies import ModelParallelStrategy
from small_net import adamw, loss_of, network, score
from torch.distributed.fsdp import fully_shard

from epochend.callbacks import EMA, Checkpoint, EarlyStopping, LightningCallback


class Module(lightning.LightningModule):
    """Records the score of each validation, and reports the second as the best."""

    def __init__(self):
        super().__init__()
        self.net = network()
        self.scores = []

    def configure_model(self):
        if self.trainer.world_size > 1:
            fully_shard(self.net, mesh=self.device_mesh["data_parallel"])

    def training_step(self, batch, index):
        return loss_of(self.net, self.global_step, self.global_rank, self.trainer.world_size)

    def validation_step(self, batch, index):
        self.scores.append(score(self.net, 0))
        self.log("val_loss", abs(self.current_epoch - 1.0), batch_size=1)

    def configure_optimizers(self):
        return adamw(self.net)


def fit(callbacks, host_callbacks=(), resume=None, **options):
    """Return the score of each validation, and then that of the final weights."""
    module = Module()
    callbacks = [EMA("2 steps"), EarlyStopping("val_loss", 9, restore_best_weights=True), *callbacks]
    options |= {"use_distributed_sampler": False, "num_sanity_val_steps": 0}
    host = trainer(Job(epochs=3), [LightningCallback(callbacks), *host_callbacks], **options)
    host.fit(
        module, torch.utils.data.DataLoader(range(3)), torch.utils.data.DataLoader([0]), ckpt_path=resume
    )
    return [*module.scores, score(module.net, 0)]


@pytest.mark.parametrize("is_directory", [True, False])
def test_sharded_run_equals_unsharded_run_and_resumes_from_best_checkpoints(is_directory):
    def fit_sharded(*arguments, **options):
        strategy = ModelParallelStrategy(2, 1, save_distributed_checkpoint=is_directory)
        return fit(*arguments, strategy=strategy, devices=2, **options)

    expected = fit([])
    assert expected[-1] == expected[1]
    saver = ModelCheckpoint("host", monitor="val_loss")
    assert fit_sharded([Checkpoint("saved", monitor="val_loss")], [saver]) == rates(expected)
    for path in (Checkpoint.best("saved"), saver.best_model_path):
        assert fit_sharded([], resume=path) == rates(expected[2:])
