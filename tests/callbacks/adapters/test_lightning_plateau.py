"""Lightning's own plateau scheduler steps once in each epoch, wherever a fit is resumed."""

from pathlib import Path

import lightning
import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from torch.utils.data import DataLoader

from epochend.callbacks import Checkpoint, LightningCallback
from epochend.core import STOP_TRAINING, LambdaCallback

EXPECTED_WEIGHT = -2 * (1 + 1 + 0.5 + 0.25)
"""Each of 4 epochs has 2 steps, and every validation but the first halves the rate."""


class Module(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.zeros(()))

    def training_step(self, batch, index):
        return self.weight + 0

    def validation_step(self, batch, index):
        self.log("val_loss", 1.0, batch_size=1)

    def configure_optimizers(self):
        optimizer = torch.optim.SGD(self.parameters(), 1.0)
        scheduler = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, factor=0.5, patience=0)
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": scheduler, "monitor": "val_loss"}}


def fit(callbacks=(), others=(), path=None):
    module = Module()
    trainer = lightning.Trainer(
        callbacks=[LightningCallback(list(callbacks)), *others],
        accelerator="cpu",
        max_epochs=4,
        logger=False,
        enable_progress_bar=False,
        enable_model_summary=False,
        enable_checkpointing=bool(others),
    )
    trainer.fit(module, DataLoader(range(2)), DataLoader(range(1)), ckpt_path=path)
    return module.weight.item()


@pytest.mark.parametrize(
    "options", [{}, {"every_n_train_steps": 1}, {"save_on_train_epoch_end": False}], ids=str
)
def test_resume_from_model_checkpoint(options):
    assert fit(others=[ModelCheckpoint("run", save_top_k=-1, **options)]) == EXPECTED_WEIGHT
    paths = sorted(Path("run").glob("epoch=1-*"))
    assert {fit(path=path) for path in paths} == {EXPECTED_WEIGHT}


@pytest.mark.parametrize(
    ("event", "step"), [("step_end", 2), ("step_end", 3), ("eval_end", 4), ("epoch_end", 4)]
)
def test_resume_after_a_stop(event, step):
    fit(
        [
            Checkpoint("run"),
            LambdaCallback(**{event: lambda ctx: STOP_TRAINING if ctx.step == step else None}),
        ]
    )
    assert fit(path=Checkpoint.latest("run")) == EXPECTED_WEIGHT
