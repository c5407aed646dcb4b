"""What each built-in callback costs under `LoopHook`, and what the package costs to import and to keep."""

import contextlib
import io
import os
import statistics
import subprocess
import sys
import tempfile
import tracemalloc
from functools import partial
from time import perf_counter

import torch
from loop_steps import LOSS, create_curve, create_optimizer, time_sequential_lr
from timing import compare, show

from epochend.callbacks import (
    AccuracyMonitor,
    Checkpoint,
    EarlyStopping,
    History,
    LambdaCallback,
    LoopHook,
    LossMonitor,
    LRScheduler,
    ParamScheduler,
    ReduceOnPlateau,
    StepLRLambda,
    StopOnNaN,
)
from epochend.core import schedules

EPOCHS, STEPS = 10, 2000
SCORES, LABELS = torch.randn(32, 10), torch.randint(10, (32,))
CALLBACKS = {
    "a rule every epoch": lambda: [LRScheduler(StepLRLambda(3, 0.5))],
    "a rule every step": lambda: [LRScheduler(StepLRLambda(3000, 0.5), "1 step")],
    "ReduceOnPlateau": lambda: [ReduceOnPlateau("val_loss")],
    "EarlyStopping": lambda: [EarlyStopping("val_loss")],
    "History": lambda: [History()],
    "History with a file": lambda: [History("history.jsonl")],
    "LossMonitor": lambda: [LossMonitor()],
    "StopOnNaN": lambda: [StopOnNaN()],
    "ParamScheduler": lambda: [ParamScheduler("weight_decay", schedules.ramp(0.04, 0.4, "100%"))],
    "Checkpoint, between saves": lambda: [Checkpoint("run", "1M steps")],
    "Checkpoint by time, between saves": lambda: [Checkpoint("run", "1 h")],
    "20 callbacks with a step_end": lambda: [LambdaCallback(step_end=lambda ctx: None) for _ in range(20)],
}


@contextlib.contextmanager
def enter_temporary_directory():
    before = os.getcwd()
    with tempfile.TemporaryDirectory() as directory, contextlib.redirect_stdout(io.StringIO()):
        os.chdir(directory)
        try:
            yield
        finally:
            os.chdir(before)


def time_epochs(callbacks):
    """Epochs with their validation. The end of the run, with its checkpoint, is left out."""
    with enter_temporary_directory():
        hook = LoopHook(
            create_optimizer(1), [*create_curve(), *callbacks()], epochs=EPOCHS, steps_per_epoch=STEPS
        )
        hook.begin()
        start = perf_counter()
        for epoch in hook.epochs():
            for _ in hook.batches(range(STEPS)):
                hook.step_end(LOSS)
            hook.eval_end({"val_loss": -epoch})
            seconds = perf_counter() - start
        return seconds


def count_correct(ours):
    hook, correct_count = LoopHook(create_optimizer(1), [AccuracyMonitor(show=False)]), 0
    for _ in range(STEPS):
        if ours:
            hook.step_end(outputs=SCORES, labels=LABELS)
        else:
            correct_count += (SCORES.argmax(-1) == LABELS).sum()


def run_validations(ours):
    optimizer = create_optimizer(1)
    hook = LoopHook(optimizer, [ReduceOnPlateau("val_loss")]) if ours else None
    scheduler = None if ours else torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer)
    for step in range(STEPS):
        hook.eval_end({"val_loss": -1.0 - step}) if ours else scheduler.step(-1.0 - step)


def rows():
    steps = EPOCHS * STEPS
    for name, callbacks in CALLBACKS.items():
        ours, peer = partial(time_epochs, callbacks), partial(time_sequential_lr, 1, steps)
        yield compare(f"a curve and {name}", ours, "torch SequentialLR alone", peer, count=steps)
    for work, peer, job, count in (
        ("AccuracyMonitor, 32 x 10", "counting by hand", count_correct, STEPS),
        ("a validation with ReduceOnPlateau", "torch ReduceLROnPlateau", run_validations, STEPS),
    ):
        yield compare(work, partial(job, True), peer, partial(job, False), count=count)


def measure_import_ms(statement):
    code = f"import time; start = time.perf_counter(); {statement}; print(time.perf_counter() - start)"
    return 1000 * statistics.median(
        float(subprocess.check_output([sys.executable, "-c", code])) for _ in range(15)
    )


def measure_bytes_per_step(callbacks, steps):
    hook = LoopHook(create_optimizer(1), callbacks, steps=steps)
    hook.step_end()
    tracemalloc.start()
    for _ in range(steps):
        hook.step_end()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return peak / steps


def measure_imports_and_memory():
    for statement in (
        "import epochend.core, epochend.callbacks",
        "from epochend.callbacks import LoopHook, LRScheduler",
    ):
        yield f"`{statement}` takes {measure_import_ms(statement):.0f} ms."
    yield f"A curve allocates {measure_bytes_per_step(create_curve(), 10**6):.3f} bytes a step."
    held = measure_bytes_per_step([*create_curve(), History()], 10**7)
    yield f"History holds {held:.1f} bytes a step at 10 million steps."


if __name__ == "__main__":
    show(rows())
    print("", *measure_imports_and_memory(), sep="\n")
