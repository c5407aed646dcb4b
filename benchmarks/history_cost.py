"""What `History` adds to a step, to a resume and to memory, and how long `epochend inspect` takes."""

import argparse
import json
import math
import statistics
import subprocess
import sys
import tempfile
import tracemalloc
from contextlib import chdir
from functools import partial
from time import perf_counter

import torch
from timing import compare, show

from epochend.callbacks import Checkpoint, History, LoopHook, LRScheduler
from epochend.core import schedules

LOSS = torch.tensor(1 / 3)
TIMED_STEP_COUNT = 20_000
INSPECT = "import sys; from epochend.callbacks.cli import main; sys.exit(main())"


def create_optimizer():
    return torch.optim.SGD([torch.nn.Parameter(torch.zeros(1))], 0.1)


def create_hook(callbacks, step_count, **options):
    schedule = LRScheduler(schedules.cosine(warmup="5%"))
    return LoopHook(create_optimizer(), [schedule, *callbacks], steps=step_count, **options)


def time_history_steps(path):
    with tempfile.TemporaryDirectory() as directory, chdir(directory):
        hook = create_hook([History(path)], TIMED_STEP_COUNT + 1)
        hook.begin()
        start = perf_counter()
        for _ in range(TIMED_STEP_COUNT):
            hook.step_end(LOSS)
        seconds = perf_counter() - start
        hook.close()
        return seconds


def time_manual_steps(has_file):
    """The same record from torch's scheduler, kept in two lists, or written with `json.dumps`."""
    optimizer = create_optimizer()
    scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, TIMED_STEP_COUNT)
    optimizer.step()
    rates = []
    losses = []
    with tempfile.TemporaryFile("w") as file:
        start = perf_counter()
        for step in range(TIMED_STEP_COUNT):
            rates.append(scheduler.get_last_lr()[0])
            losses.append(LOSS.item())
            if has_file:
                file.write(json.dumps({"step": step, "lr": rates[-1], "loss": losses[-1]}) + "\n")
            scheduler.step()
        return perf_counter() - start


def create_run(step_count):
    """Leave a run in "run" that is saved after `step_count` steps, half of its length.

    Each step has a loss and a scalar, as with `GradientGuard`.
    """
    hook = create_hook(
        [History("run/history.jsonl"), Checkpoint("run", f"{step_count} steps")], 2 * step_count
    )
    for step in range(step_count + 1):
        hook.log("grad_norm", math.sqrt(step))
        hook.step_end(1 / math.log(step + 3))
    hook.close()


def resume_run(step_count, has_file):
    """Load the checkpoint, begin and make one step."""
    callbacks = [History("run/history.jsonl" if has_file else None), Checkpoint("run", f"{step_count} steps")]
    hook = create_hook(callbacks, 2 * step_count, resume=Checkpoint.latest("run"))
    hook.step_end(LOSS)
    hook.close()


def parse_with_json():
    with open("run/history.jsonl") as file:
        return [record.get("loss") for record in map(json.loads, file)]


def measure_inspect_seconds(*options):
    durations = []
    for _ in range(3):
        start = perf_counter()
        subprocess.run(
            [sys.executable, "-c", INSPECT, "inspect", "run", *options], check=True, capture_output=True
        )
        durations.append(perf_counter() - start)
    return statistics.median(durations)


def measure_bytes_per_step(step_count):
    hook = create_hook([History()], step_count + 2)
    hook.step_end(1.0)
    tracemalloc.start()
    for _ in range(step_count):
        hook.step_end(1.0)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return peak / step_count


def measure_rows(step_count):
    for work, path, peer in (
        ("a curve and History", None, "CosineAnnealingLR and two lists"),
        ("a curve and History with a file", "history.jsonl", "the same and json.dumps"),
    ):
        manual = partial(time_manual_steps, path is not None)
        yield compare(work, partial(time_history_steps, path), peer, manual, count=TIMED_STEP_COUNT)
    resume = partial(resume_run, step_count)
    work = f"resuming with a file of {step_count:,} steps"
    yield compare(work, partial(resume, True), "resuming with no file", partial(resume, False))
    load = partial(History.load, "run/history.jsonl")
    yield compare(
        f"loading {step_count:,} steps", load, "json.loads for each line", parse_with_json, rounds=3
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=10**6, help="the length of the recorded run")
    steps = parser.parse_args().steps
    with tempfile.TemporaryDirectory() as run_directory, chdir(run_directory):
        create_run(steps)
        show(measure_rows(steps))
        print(f"\n`epochend inspect` takes {measure_inspect_seconds():.2f} s for {steps:,} steps,", end=" ")
        print(f"and {measure_inspect_seconds('--plot', 'run.png'):.2f} s with --plot.")
    print(f"History holds {measure_bytes_per_step(steps):.1f} bytes a step.")
