"""The job under Lightning's Trainer."""

import logging
from functools import partial

import lightning
import torch

from epochend.callbacks import LightningCallback

for _name in ("lightning.pytorch", "lightning.fabric", "pytorch_lightning"):
    logging.getLogger(_name).setLevel(logging.WARNING)


class Behaviour:
    def __init__(self, job):
        super().__init__()
        self.job = job
        self.w = torch.nn.Parameter(torch.zeros((), dtype=torch.float64))
        self.register_buffer("done", torch.zeros((), dtype=torch.int64))

    def training_step(self, batch, index):
        return self.w - self.w.detach() + self.job.loss(self.done.item(), index)

    def on_before_optimizer_step(self, optimizer):
        self.w.grad = torch.ones_like(self.w)

    def optimizer_step(self, *args):
        self.job.update(self.done.item(), self.w.item, partial(super().optimizer_step, *args))
        self.done += 1

    def validation_step(self, batch, index):
        self.log("val_loss", float(self.job.val(self.done.item())), batch_size=1)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), self.job.lr)


class Module(Behaviour, lightning.LightningModule):
    pass


def trainer(job, callbacks, package=lightning, **options):
    defaults = {
        "logger": False,
        "enable_progress_bar": False,
        "enable_model_summary": False,
        "accelerator": "cpu",
    }
    saves = any(isinstance(each, lightning.pytorch.callbacks.ModelCheckpoint) for each in callbacks)
    limits = {
        "max_epochs": job.epochs or -1,
        "max_steps": job.steps or -1,
        "accumulate_grad_batches": job.accumulate,
    }
    return package.Trainer(
        callbacks=callbacks, **{**defaults, **limits, "enable_checkpointing": saves, **options}
    )


def lightning_fit(job, callbacks, module=None, data=None, **options):
    module = module or Module(job)
    fit_trainer = trainer(job, callbacks, **options)
    data = torch.utils.data.DataLoader(range(job.batches)) if data is None else data
    fit_trainer.fit(module, data, torch.utils.data.DataLoader([0]) if job.val else None, ckpt_path=job.resume)
    job.weight = module.w.item()
    return fit_trainer


def run_lightning(job, callbacks):
    counters = {"tokens": lambda batch: job.tokens(batch.item())} if job.tokens else {}
    lightning_fit(job, [LightningCallback(callbacks, **counters, **job.adapter)])
