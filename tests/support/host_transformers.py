"""Runs a `Job` under transformers' Trainer."""

import os
from tempfile import TemporaryDirectory
from types import SimpleNamespace

import accelerate.utils.memory
import torch
from transformers import PrinterCallback, Trainer, TrainingArguments

from epochend.callbacks import TransformersCallback

# Each `train` call starts with a full garbage collection, which takes longer than a whole test.
accelerate.utils.memory.gc = SimpleNamespace(collect=lambda: None)

QUIET_ARGUMENTS = {
    "output_dir": "trainer_output",
    "use_cpu": True,
    "report_to": "none",
    "disable_tqdm": True,
    "logging_strategy": "no",
    "save_strategy": "no",
    "dataloader_pin_memory": False,
}


class OneWeightModel(torch.nn.Module):
    def __init__(self, job):
        super().__init__()
        self.job = job
        self.w = torch.nn.Parameter(torch.zeros((), dtype=torch.float64))
        self.register_buffer("done", torch.zeros((), dtype=torch.int64))

    def forward(self, labels):
        """`labels` holds the batch's index."""
        done = self.done.item()
        value = self.job.loss(done, labels.item()) if self.training else self.job.val(done)
        return {"loss": self.w - self.w.detach() + value}


def set_gradient_to_one(weight):
    weight.grad.fill_(1)


class MeasuredSGD(torch.optim.SGD):
    def __init__(self, parameters, lr, network):
        super().__init__(parameters, lr)
        self.network = network
        network.w.register_post_accumulate_grad_hook(set_gradient_to_one)

    def step(self, closure=None):
        network = self.network
        network.job.update(network.done.item(), network.w.item, super().step)
        network.done += 1


def create_quiet_trainer(
    model, arguments, trainer_class=Trainer, arguments_class=TrainingArguments, **options
):
    trainer = trainer_class(model, arguments_class(**QUIET_ARGUMENTS | arguments), **options)
    trainer.remove_callback(PrinterCallback)
    return trainer


def create_trainer(job, callbacks, arguments=None, **options):
    """Return a Trainer for `job`. `callbacks` are the Trainer's, and `arguments` its TrainingArguments."""
    model = OneWeightModel(job)
    world_size = int(os.environ.get("WORLD_SIZE", 1))
    defaults = {
        "learning_rate": job.lr,
        "lr_scheduler_type": "constant",
        "num_train_epochs": job.epochs or 1,
        "max_steps": job.steps or -1,
        "gradient_accumulation_steps": job.accumulate,
        "per_device_train_batch_size": 1,
        "per_device_eval_batch_size": 1,
        "train_sampling_strategy": "sequential",
        "eval_strategy": "epoch" if job.val else "no",
        "max_grad_norm": 0,
        "remove_unused_columns": False,
    }
    if job.epochs and job.steps:  # the Trainer ignores num_train_epochs beside max_steps
        defaults["max_steps"] = min(job.steps, job.epochs * job.steps_per_epoch)
    default_options = {
        "callbacks": callbacks,
        "train_dataset": [index // world_size for index in range(job.batches * world_size)],
        "eval_dataset": [0] * world_size if job.val else None,
        "data_collator": lambda indices: {"labels": torch.tensor(indices)},
        "optimizer_cls_and_kwargs": (MeasuredSGD, {"lr": job.lr, "network": model}),
    }
    if "optimizers" in options:
        del default_options["optimizer_cls_and_kwargs"]
        options["optimizers"] = options["optimizers"](model)
    return create_quiet_trainer(model, defaults | (arguments or {}), **default_options | options)


def train_job(job, callbacks, arguments=None, **options):
    """Train, and return the Trainer."""
    trainer = create_trainer(job, callbacks, arguments, **options)
    trainer.train(resume_from_checkpoint=job.resume)
    job.weight = trainer.model.w.item()
    return trainer


def run_transformers(job, callbacks):
    counters = {"tokens": lambda batch: job.tokens(batch["labels"].item())} if job.tokens else {}
    adapter = TransformersCallback(callbacks, **counters | job.adapter)
    with TemporaryDirectory() as output_directory:
        train_job(
            job,
            [adapter],
            {"output_dir": output_directory},
            optimizers=lambda model: (MeasuredSGD([model.w], job.lr, model), None),
        )
