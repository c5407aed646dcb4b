"""The reference job, and its rates computed without the package."""

from hosts import by_epoch, cosine

from epochend.callbacks import EarlyStopping, LRScheduler, ReduceOnPlateau
from epochend.core import DONT_UPDATE, UPDATE, schedules

VALUES = [3.0, 2.0, 2.5, 1.0, 1.5, 1.5, 1.5, 0.1]
JOB = {"epochs": 10, "batches": 5, "accumulate": 2, "val": by_epoch(VALUES, 3)}


def triple_after_epoch_1(lr, epoch):
    return UPDATE(lr * 3) if epoch == 1 else DONT_UPDATE


def callbacks():
    return [
        LRScheduler(schedules.cosine(warmup="5%")),
        LRScheduler(triple_after_epoch_1),
        ReduceOnPlateau("val_loss", factor=0.5, patience=1),
        EarlyStopping("val_loss", patience=3),
    ]


def expected(total=30):
    """Return the rates of 7 epochs of 3 steps, halved after epochs 2, 4 and 5."""
    peaks = [0.1, 0.1, 0.3, 0.15, 0.15, 0.075, 0.0375]
    return [peaks[step // 3] * cosine(step, total, warmup=int(total * 0.05 + 0.5)) for step in range(21)]
