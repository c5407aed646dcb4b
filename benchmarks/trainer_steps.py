"""What a schedule adds to a step of transformers' Trainer, beside what the Trainer's own scheduler adds.

Each job trains one weight and returns its median step time. The baseline, which is subtracted from both
sides, is a Trainer whose scheduler does nothing. The floor is that baseline with an empty callback.
"""

import gc
import statistics
import tempfile
from functools import partial
from itertools import pairwise
from time import perf_counter

import torch
from timing import compare, show
from transformers import PrinterCallback, Trainer, TrainerCallback, TrainingArguments

from epochend.callbacks import EarlyStopping, History, LRScheduler, ReduceOnPlateau, TransformersCallback
from epochend.core import schedules

STEP_COUNT = 60
ROUND_COUNT = 101


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.zeros(()))
        self.timestamps = []

    def forward(self, labels):
        if self.training:
            self.timestamps.append(perf_counter())
        return {"loss": self.weight * 1}


class IdleScheduler:
    def step(self):
        pass

    def get_last_lr(self):
        return [0.1]


class UnscheduledTrainer(Trainer):
    def create_scheduler(self, *args, **kwargs):
        self.lr_scheduler = IdleScheduler()


def measure_step(create_callbacks=list, trainer_class=Trainer, **settings):
    model = Model()
    batch = {"labels": torch.zeros(1)}
    with tempfile.TemporaryDirectory() as directory:
        arguments = TrainingArguments(
            directory,
            use_cpu=True,
            optim="sgd",
            num_train_epochs=1,
            per_device_train_batch_size=1,
            eval_strategy="epoch",
            save_strategy="no",
            disable_tqdm=True,
            remove_unused_columns=False,
            **settings,
        )
        trainer = trainer_class(
            model, arguments, lambda _: batch, range(STEP_COUNT), range(1), callbacks=create_callbacks()
        )
        trainer.remove_callback(PrinterCallback)
        trainer.train()
    return statistics.median(after - before for before, after in pairwise(model.timestamps))


def create_adapter(*others):
    return [TransformersCallback([LRScheduler(schedules.cosine(warmup="5%")), *others])]


def create_full_adapter():
    return create_adapter(ReduceOnPlateau("val_loss"), EarlyStopping("val_loss"), History())


def rows():
    gc.freeze()  # each `train` call starts with a full collection
    baseline = partial(measure_step, trainer_class=UnscheduledTrainer)
    peer = partial(measure_step, lr_scheduler_type="cosine", warmup_steps=0.05)
    jobs = {
        "Trainer: a curve": partial(measure_step, create_adapter),
        "Trainer: the floor, an empty callback": partial(baseline, lambda: [TrainerCallback()]),
        "Trainer: curve, plateau, early stop, history": partial(measure_step, create_full_adapter),
    }
    for work, job in jobs.items():
        yield compare(work, job, "its own cosine with warm-up", peer, floor=baseline, rounds=ROUND_COUNT)
    gc.unfreeze()


if __name__ == "__main__":
    show(rows())
