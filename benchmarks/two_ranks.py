"""What the callbacks cost on two ranks joined over gloo on loopback, beside the same job done by hand.

The times are rank 0's. Only the last row calls the optimizer.
"""

import math
import sys
import tempfile
import warnings
from dataclasses import asdict
from functools import partial
from pathlib import Path
from time import perf_counter

import torch
import torch.distributed as dist
from timing import Row, compare, show
from torch.nn.parallel import DistributedDataParallel
from torch.optim import lr_scheduler

from epochend.callbacks import EarlyStopping, History, LoopHook, LRScheduler, ReduceOnPlateau, StopOnNaN
from epochend.core import schedules

STEPS, TOKENS = 200, 4096
LOSS = torch.tensor(1.0)
warnings.filterwarnings("ignore", "Detected call of `lr_scheduler.step")


def create_sgd(model=None):
    return torch.optim.SGD((model or torch.nn.Linear(1, 1)).parameters(), 0.01)


def time_calls(step, count=STEPS):
    step()
    dist.barrier()
    start = perf_counter()
    for _ in range(count):
        step()
    return perf_counter() - start


def time_hook(callbacks, step, count=STEPS, optimizer=None):
    with LoopHook(optimizer or create_sgd(), callbacks(), steps=count + 2) as hook:
        return time_calls(partial(step, hook), count)


def all_reduce(value):
    total = torch.tensor([value], dtype=torch.float64)
    dist.all_reduce(total)
    return total.item()


def create_step_curve():
    return [LRScheduler(schedules.cosine())]


def create_token_curve():
    return [LRScheduler(schedules.cosine(length="1B tokens"))]


def time_manual_tokens():
    (group,), done = create_sgd().param_groups, 0

    def step():
        nonlocal done
        done += all_reduce(TOKENS)
        group["lr"] = 0.01 * (1 + math.cos(math.pi * done / 1e9)) / 2

    return time_calls(step)


def time_manual_plateau():
    scheduler = lr_scheduler.ReduceLROnPlateau(create_sgd())
    return time_calls(lambda: scheduler.step(all_reduce(1.0) / 2))


def time_training(with_hook):
    layers = [torch.nn.Linear(256, 256), torch.nn.ReLU(), torch.nn.Linear(256, 1)]
    model, batch = DistributedDataParallel(torch.nn.Sequential(*layers)), torch.ones(64, 256)
    optimizer = create_sgd(model)

    def update():
        loss = model(batch).square().mean()
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return loss

    def callbacks():
        return [
            *create_step_curve(),
            ReduceOnPlateau("val_loss"),
            EarlyStopping("val_loss"),
            StopOnNaN(),
            History(),
        ]

    if with_hook:
        return time_hook(callbacks, lambda hook: hook.step_end(update()), 50, optimizer)
    scheduler = lr_scheduler.CosineAnnealingLR(optimizer, 50)
    return time_calls(lambda: (update(), scheduler.step()), 50)


def measure_on_rank(rank):
    def step(hook):
        hook.step_end(LOSS)

    many = 20 * STEPS
    measured = [
        compare(
            "Two ranks: a cosine step",
            partial(time_hook, create_step_curve, step, many),
            "CosineAnnealingLR",
            lambda: time_calls(lr_scheduler.CosineAnnealingLR(create_sgd(), many).step, many),
            count=many,
        ),
        compare(
            "Two ranks: a cosine step in tokens",
            partial(time_hook, create_token_curve, lambda hook: hook.step_end(LOSS, tokens=TOKENS)),
            "all_reduce and the formula",
            time_manual_tokens,
            count=STEPS,
        ),
        compare(
            "Two ranks: a step watched for NaN",
            partial(time_hook, lambda: [StopOnNaN()], step),
            "all_reduce of the loss",
            lambda: time_calls(lambda: math.isfinite(all_reduce(LOSS.item()))),
            count=STEPS,
        ),
        compare(
            "Two ranks: a validation for a plateau",
            partial(
                time_hook,
                lambda: [ReduceOnPlateau("val_loss")],
                lambda hook: hook.eval_end({"val_loss": 1.0}),
            ),
            "all_reduce and ReduceLROnPlateau",
            time_manual_plateau,
            count=STEPS,
        ),
        compare(
            "Two ranks: a whole DDP step of a small MLP, five callbacks",
            partial(time_training, with_hook=True),
            "the same with CosineAnnealingLR",
            partial(time_training, with_hook=False),
            count=50,
        ),
    ]
    return [asdict(row) for row in measured]


def rows():
    sys.path.append(str(Path(__file__).parents[1] / "tests/support"))
    from launch import results

    with tempfile.TemporaryDirectory() as directory:
        measured, _ = results("two_ranks:measure_on_rank", timeout=600, cwd=directory)
    for row in measured:
        yield Row(**row)


if __name__ == "__main__":
    show(rows())
