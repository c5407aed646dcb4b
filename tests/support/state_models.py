"""Small torch models and a loop, for the tests of snapshots, checkpoints and weight averaging."""

import math

import lightning
import torch
from torch import nn

from epochend.callbacks import LoopHook


def create_model(batch_norm=False):
    torch.manual_seed(0)
    normalization = nn.BatchNorm1d(6) if batch_norm else nn.Identity()
    return nn.Sequential(nn.Linear(4, 6), normalization, nn.Tanh(), nn.Linear(6, 1))


def compute_loss(model, step):
    inputs = torch.randn(16, 4, generator=torch.Generator().manual_seed(int(step)))
    return (model(inputs) - inputs.sum(1, keepdim=True)).square().mean()


def update_weights(model, optimizer, step, scale=1.0):
    optimizer.zero_grad()
    loss = compute_loss(model, step) * scale
    loss.backward()
    optimizer.step()
    return loss


def train_model(model, optimizer, callbacks, steps, *, nan_step=None, after_step=None, **options):
    """Run a loop, and return its hook. `after_step(hook)` follows each `step_end`."""
    hook = LoopHook(optimizer, callbacks, steps=steps, **{"model": model, **options})
    for step in hook.steps():
        hook.step_end(update_weights(model, optimizer, step, math.nan if step == nan_step else 1.0))
        if after_step is not None:
            after_step(hook)
    return hook


def create_session(model, optimizer=None, **options):
    optimizer = optimizer or torch.optim.Adam(model.parameters(), 0.01)
    return LoopHook(optimizer, steps=9, **{"model": model, **options}).ctx.session


def copy_weights(model):
    return {name: tensor.clone() for name, tensor in model.state_dict().items()}


def assert_equal(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


class Module(lightning.LightningModule):
    """Records each validation's loss and weights. `val_losses` replaces the real losses."""

    def __init__(self, nan_step=None, val_losses=()):
        super().__init__()
        self.network = create_model()
        self.nan_step = nan_step
        self.val_losses = val_losses
        self.validated_weights = []

    def training_step(self, batch, index):
        scale = math.nan if self.global_step == self.nan_step else 1.0
        return compute_loss(self.network, self.global_step) * scale

    def validation_step(self, batch, index):
        self.validated_weights.append(copy_weights(self))
        self.log("val_loss", float(self.val_losses[self.current_epoch]), batch_size=1)

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), 0.02)


def fit_module(module, callbacks, epochs, batch_count=4, resume=None, **options):
    saves = any(isinstance(each, lightning.pytorch.callbacks.ModelCheckpoint) for each in callbacks)
    trainer = lightning.Trainer(
        callbacks=callbacks,
        max_epochs=epochs,
        accelerator="cpu",
        logger=False,
        enable_checkpointing=saves,
        enable_progress_bar=False,
        enable_model_summary=False,
        num_sanity_val_steps=0,
        **options,
    )
    validation = torch.utils.data.DataLoader([0]) if module.val_losses else None
    trainer.fit(module, torch.utils.data.DataLoader(range(batch_count)), validation, ckpt_path=resume)
    return trainer
