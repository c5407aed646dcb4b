"""A preview against stepping torch's scheduler, and the command's start against `import torch`."""

import os
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path
from time import perf_counter

import torch
from timing import compare, show
from torch.optim import lr_scheduler

from epochend.callbacks import EarlyStopping, LRScheduler, ReduceOnPlateau, preview
from epochend.core import schedules

MILLION, EPOCH = 10**6, 10**4
PLAN = str(Path(__file__).parents[1] / "examples" / "plan.yaml")
COMMAND = "import sys; from epochend.callbacks.cli import main; sys.exit(main())"


def run_preview(schedule, steps):
    callbacks = [LRScheduler(schedule), ReduceOnPlateau("val_loss", 0.9, 5), EarlyStopping("val_loss", 10**4)]
    result = preview(callbacks, 0.1, steps // EPOCH, EPOCH, {"val_loss": 1.0})
    assert len(result.lr) == steps


def time_scheduler(create_scheduler):
    """The least that torch needs: it keeps no rate and makes no update."""
    optimizer = torch.optim.SGD([torch.zeros(1, requires_grad=True)], 0.1)
    step = create_scheduler(optimizer).step
    optimizer.step()
    start = perf_counter()
    for _ in range(MILLION):
        step()
    return perf_counter() - start


def run_child(cache, code, *arguments):
    """Both sides run from compiled files, as an installed package does."""
    environment = {**os.environ, "PYTHONDONTWRITEBYTECODE": "", "PYTHONPYCACHEPREFIX": cache}
    subprocess.run(
        [sys.executable, "-c", code, *arguments], check=True, stdout=subprocess.DEVNULL, env=environment
    )


def rows():
    cosine = partial(run_preview, schedules.cosine())
    peers = {
        "cosine": (schedules.cosine(), partial(lr_scheduler.CosineAnnealingLR, T_max=MILLION)),
        "staircase": (schedules.step("30 epochs", 0.1), partial(lr_scheduler.StepLR, step_size=30 * EPOCH)),
    }
    for name, (schedule, create_scheduler) in peers.items():
        ours, peer = partial(run_preview, schedule, MILLION), partial(time_scheduler, create_scheduler)
        work = f"Preview of 1M steps: {name}, plateau and early stop"
        yield compare(work, ours, create_scheduler.func.__name__, peer, count=MILLION, target=0.5, rounds=3)

    def run_ten_previews():
        for _ in range(10):
            cosine(MILLION)

    long = partial(cosine, 10 * MILLION)
    work = "Preview of 10M steps"
    yield compare(work, long, "ten of 1M", run_ten_previews, count=10 * MILLION, target=1.1, rounds=3)

    with tempfile.TemporaryDirectory() as cache:
        peer = partial(run_child, cache, "import torch")
        for work, arguments, target in [
            ("`epochend --help`", ["--help"], 0.33),
            ("`epochend preview examples/plan.yaml`, all of it", ["preview", PLAN], 0.33),
        ]:
            ours = partial(run_child, cache, COMMAND, *arguments)
            yield compare(work, ours, "`import torch`", peer, target=target, rounds=5)


if __name__ == "__main__":
    show(rows())
