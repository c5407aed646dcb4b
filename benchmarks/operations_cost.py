"""What Preemption, TimeBudget and Steering add to a step, how soon they act, and how a save's cost grows."""

import logging
import signal
import tempfile
from functools import partial
from pathlib import Path
from time import perf_counter

import torch
from timing import compare, show

from epochend.callbacks import Checkpoint, LoopHook, Preemption, Steering, TimeBudget
from epochend.core import LambdaCallback

STEP_COUNT = 5000
STEP_SECONDS = 0.01
SAVE_COUNT = 20
IDLE_CALLBACKS = {
    "Preemption, waiting": lambda directory: [Preemption(after="4 h")],
    "TimeBudget, before its anneal": lambda directory: [TimeBudget("4 h")],
    "TimeBudget, annealing": lambda directory: [TimeBudget("4 h", "100%")],
    "Steering, with no command": lambda directory: [Steering(directory)],
}


def busy_wait(seconds):
    end = perf_counter() + seconds
    while perf_counter() < end:
        pass


def create_hook(callbacks, model=None, **options):
    model = model or torch.nn.Linear(2, 1)
    return LoopHook(torch.optim.SGD(model.parameters(), 0.1), callbacks, model=model, **options)


def time_steps(create_callbacks, count=STEP_COUNT, seconds=0.0):
    """The time of `count` steps, without the run's start and its last save."""
    with (
        tempfile.TemporaryDirectory() as directory,
        create_hook([*create_callbacks(directory), Checkpoint(directory, "1M steps")]) as hook,
    ):
        hook.begin()
        start = perf_counter()
        for _ in range(count):
            if seconds:
                busy_wait(seconds)
            hook.step_end()
        return perf_counter() - start


def create_all_callbacks(directory):
    return [Preemption(after="4 h"), TimeBudget("4 h", "100%"), Steering(directory)]


def time_overshoot():
    """How long after the deadline the last update ends."""
    hook = create_hook([TimeBudget("0.205 s", "50%")])
    for _ in hook.steps():
        busy_wait(STEP_SECONDS)
        hook.step_end()
    return hook.ctx.progress.seconds - 0.205


def time_signal_to_exit(model):
    with tempfile.TemporaryDirectory() as directory:
        hook = create_hook([Preemption(), Checkpoint(directory, "1M steps")], model, steps=9)
        try:
            for _ in hook.steps():
                start = perf_counter()
                signal.raise_signal(signal.SIGTERM)
                hook.step_end()
        except SystemExit:
            return perf_counter() - start
    raise AssertionError("The run did not exit.")


def time_torch_save(model):
    with tempfile.TemporaryDirectory() as directory:
        start = perf_counter()
        torch.save(model.state_dict(), Path(directory, "model.pt"))
        return perf_counter() - start


def fill_directory(directory, checkpoint_count):
    """One real checkpoint, after empty files with the names of earlier ones."""
    hook = create_hook([Checkpoint(directory, "1M steps")], steps=checkpoint_count)
    for _ in hook.steps():
        hook.step_end()
    path = Checkpoint.latest(directory)
    for number in range(1, checkpoint_count):
        Path(directory, f"step-{number:08}-{number:04}-{hook.ctx.run_id}.pt").touch()
    path.rename(path.with_name(f"step-{checkpoint_count:08}-{checkpoint_count:04}-{hook.ctx.run_id}.pt"))


def time_saves(directory):
    checkpoint = Checkpoint(directory, "1 step", keep=None, background=False)
    with create_hook([checkpoint], resume=Checkpoint.latest(directory)) as hook:
        hook.begin()
        start = perf_counter()
        for _ in range(SAVE_COUNT):
            hook.step_end()
        return perf_counter() - start


def rows():
    logging.getLogger("epochend").setLevel(logging.ERROR)
    empty = partial(time_steps, lambda directory: [LambdaCallback(step_end=lambda ctx: None)])
    for name, create_callbacks in IDLE_CALLBACKS.items():
        ours = partial(time_steps, create_callbacks)
        yield compare(f"A step: {name}", ours, "an empty callback", empty, count=STEP_COUNT)
    time_slow_steps = partial(time_steps, count=20, seconds=STEP_SECONDS)
    yield compare(
        "A 10 ms step with all three, annealing",
        partial(time_slow_steps, create_all_callbacks),
        "without them",
        partial(time_slow_steps, lambda directory: []),
        count=20,
    )
    yield compare(
        "TimeBudget: past the deadline", time_overshoot, "one step", partial(busy_wait, STEP_SECONDS)
    )
    model = torch.nn.Linear(2000, 1250)
    yield compare(
        "SIGTERM to exit, 10 MB of weights synced to disk",
        partial(time_signal_to_exit, model),
        "torch.save, not synced",
        partial(time_torch_save, model),
    )
    with tempfile.TemporaryDirectory() as full, tempfile.TemporaryDirectory() as small:
        fill_directory(full, 10_000)
        fill_directory(small, 1)
        yield compare(
            "A save beside 10,000 checkpoints",
            partial(time_saves, full),
            "in a new directory",
            partial(time_saves, small),
            count=SAVE_COUNT,
        )


if __name__ == "__main__":
    show(rows())
