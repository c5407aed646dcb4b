"""Fits under Lightning's strategies that start their own workers, and prints what the parent then holds."""

import json

from host_lightning import Module, lightning_fit
from hosts import Job

from epochend.callbacks import (
    Checkpoint,
    EarlyStopping,
    History,
    LightningCallback,
    LossMonitor,
    LRScheduler,
    ReduceOnPlateau,
    StopOnNaN,
)
from epochend.core import UPDATE, Callback, schedules


class Verbose(Callback):
    """Records more than a pipe holds, and keeps something of the worker's."""

    def begin(self, ctx):
        self.notes, self.model = "x" * 200_000, ctx.session.model


class Disagreeing(Module):
    def validation_step(self, batch, index):
        self.log("val_loss", 5.0 + (-1) ** self.global_rank * self.current_epoch, batch_size=1)


def return_one(*_):
    return 1.0


def fit(strategy, callbacks, resume=None):
    job = Job(epochs=6, batches=8, val=return_one, loss=return_one, resume=resume)
    lightning_fit(job, [LightningCallback(callbacks)], Disagreeing(job), strategy=strategy, devices=2)
    return job.weight


if __name__ == "__main__":
    history, monitor, verbose = History("history.jsonl"), LossMonitor(), Verbose()
    stopping = EarlyStopping("val_loss", patience=2)
    callbacks = [LRScheduler(schedules.cosine()), ReduceOnPlateau("val_loss", 0.5, 1), stopping, StopOnNaN()]
    callbacks += [history, monitor, verbose, Checkpoint("saved")]
    result = {"weight": fit("ddp_spawn", callbacks), "lr": history.lr[:], "stop": history.stop}
    result |= {"losses": monitor.losses, "notes": len(verbose.notes), "model": hasattr(verbose, "model")}
    stopping.patience = 3
    callbacks.append(LRScheduler(lambda lr, epoch: UPDATE(lr)))  # a fork needs no pickle
    result |= {"resumed weight": fit("ddp_fork", callbacks, Checkpoint.latest("saved")), "all": history.lr[:]}
    print("FOUND", json.dumps(result))
