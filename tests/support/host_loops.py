"""Runs a `Job` in hand-written loops."""

import numpy as np

from epochend.callbacks import LoopHook
from epochend.core import optimizers


def loop(job, callbacks, optimizer, model, update, get_update_count, get_weight, to_loss=float):
    hook = LoopHook(
        optimizer,
        callbacks,
        epochs=job.epochs,
        steps=job.steps,
        model=model,
        resume=job.resume,
        **{"steps_per_epoch": job.steps_per_epoch, **job.adapter},
    )
    losses = []
    tokens = 0
    for _ in hook.epochs():
        for batch in hook.batches(range(job.batches)):
            losses.append(job.loss(get_update_count(), batch))
            tokens += job.tokens(batch) if job.tokens else 0
            if (hook.batch + 1) % job.accumulate == 0 or hook.batch + 1 == job.batches:
                job.update(get_update_count(), get_weight, update)
                hook.step_end(to_loss(sum(losses) / len(losses)), tokens=tokens if job.tokens else None)
                losses = []
                tokens = 0
        if job.val and hook.batch + 1 == job.batches:
            hook.eval_end({"val_loss": job.val(get_update_count())})
    job.weight = get_weight()


def torch_model():
    import torch

    model = torch.nn.Module()
    model.w = torch.nn.Parameter(torch.zeros((), dtype=torch.float64))
    model.register_buffer("done", torch.zeros((), dtype=torch.int64))
    return model


def run_torch(job, callbacks):
    import torch

    model = torch_model()
    optimizer = torch.optim.SGD(model.parameters(), job.lr)

    def update():
        model.w.grad = torch.ones_like(model.w)
        optimizer.step()
        model.done += 1

    def to_loss(value):
        return torch.tensor(value, dtype=torch.float64)

    loop(job, callbacks, optimizer, model, update, model.done.item, model.w.item, to_loss)


def run_numpy(job, callbacks):
    w = optimizers.Parameter(np.zeros(1))
    done = optimizers.Parameter(np.zeros(1))
    optimizer = optimizers.SGD([w, done], job.lr)

    def update():
        w.grad = np.ones(1)
        optimizer.step()
        done.data += 1

    loop(job, callbacks, optimizer, None, update, lambda: int(done.data[0]), lambda: float(w.data[0]))
