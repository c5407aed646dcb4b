"""What a checkpoint costs a CPU run in each host, beside torch's and Lightning's ways of saving.

Stall is the extra duration of the step that starts a save. Lost time is the extra duration of all steps
until the next save. Both are medians that exclude the first save, which allocates the buffers. Extra memory
is the growth of the process's peak resident size. Each row is measured in a process of its own.
"""

import argparse
import logging
import math
import multiprocessing
import os
import resource
import statistics
import sys
import tempfile
import time
import warnings
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from importlib.util import find_spec
from itertools import pairwise
from pathlib import Path

import lightning
import numpy as np
import torch
import torch.distributed.checkpoint as dcp
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.plugins.io import AsyncCheckpointIO

from epochend.callbacks import Checkpoint, LightningCallback, LoopHook
from epochend.core import optimizers

TENSOR_COUNT = 50
SAVE_COUNT = 4
MIN_PERIOD = 10


class Workload:
    """A step that computes for some milliseconds, and records when it started."""

    def __init__(self, megabytes, period):
        self.element_count = int(megabytes * 1e6 / 4 / TENSOR_COUNT)
        self.period = period
        self.step_count = (SAVE_COUNT + 1) * period + 1
        self._start_times = []
        self._peak_sizes = []
        self._matrix = np.ones((640, 640), np.float32)

    def run_step(self):
        self._start_times.append(time.perf_counter())
        self._peak_sizes.append(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss)
        self._matrix @ self._matrix

    def create_checkpoint(self, **options):
        return Checkpoint("run", f"{self.period} steps", keep=1, **options)

    def summarize(self):
        """Return the seconds of a step, of a stall and of the lost time, and the extra megabytes."""
        durations = [end - start for start, end in pairwise(self._start_times)]
        step = statistics.median(durations[1 : self.period - 1])
        starts = [index * self.period - 1 for index in range(2, SAVE_COUNT + 1)]
        stall = statistics.median(durations[start] - step for start in starts)
        lost = statistics.median(sum(durations[start : start + self.period]) for start in starts)
        growth = (self._peak_sizes[-1] - self._peak_sizes[2]) / (1e6 if sys.platform == "darwin" else 1e3)
        return step, stall, lost - self.period * step, growth


class Module(lightning.LightningModule):
    """Only `weight` has a gradient, so an update takes no time whatever the size of the state."""

    def __init__(self, workload):
        super().__init__()
        self.workload = workload
        self.weight = torch.nn.Parameter(torch.zeros(()))
        self.others = torch.nn.ParameterList(torch.ones(workload.element_count) for _ in range(TENSOR_COUNT))

    def forward(self, x=None):
        self.workload.run_step()
        return {"loss": self.weight * 1}

    def training_step(self, batch, index):
        return self()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)


def run_torch_peer(save, workload):
    model = Module(workload)
    optimizer = model.configure_optimizers()
    pending = None
    for step in range(1, workload.step_count + 1):
        workload.run_step()
        if step % workload.period == 0:
            if pending is not None:
                pending.result()
            pending = save({"model": model.state_dict(), "optimizer": optimizer.state_dict()})
    if pending is not None:
        pending.result()


def save_with_fsync(state):
    with open("plain.pt", "wb") as file:
        torch.save(state, file)
        file.flush()
        os.fsync(file.fileno())


def run_loop(workload, optimizer, model=None, **options):
    callbacks = [workload.create_checkpoint(**options)]
    hook = LoopHook(optimizer, callbacks, steps=workload.step_count, model=model)
    for _ in hook.steps():
        workload.run_step()
        hook.step_end()


def run_torch_loop(workload, **options):
    model = Module(workload)
    run_loop(workload, model.configure_optimizers(), model, **options)


def run_numpy_loop(workload):
    arrays = [np.ones(workload.element_count, np.float32) for _ in range(TENSOR_COUNT)]
    run_loop(workload, optimizers.SGD(map(optimizers.Parameter, arrays), 0.1))


def run_paddle_loop(workload):
    import paddle

    layers = (paddle.nn.Linear(workload.element_count, 1) for _ in range(TENSOR_COUNT))
    model = paddle.nn.Sequential(*layers)
    run_loop(workload, paddle.optimizer.SGD(0.1, model.parameters()), model)


def run_lightning(workload, uses_peer=False):
    if uses_peer:
        saver = ModelCheckpoint("run", every_n_train_steps=workload.period)
    else:
        saver = LightningCallback([workload.create_checkpoint()])
    lightning.Trainer(
        accelerator="cpu",
        max_steps=workload.step_count,
        callbacks=[saver],
        plugins=[AsyncCheckpointIO()] if uses_peer else None,
        enable_checkpointing=uses_peer,
        logger=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    ).fit(Module(workload), range(2 * workload.step_count))


def run_transformers(workload):
    import transformers

    from epochend.callbacks import TransformersCallback

    arguments = transformers.TrainingArguments(
        "output",
        max_steps=workload.step_count,
        per_device_train_batch_size=1,
        optim="sgd",
        save_strategy="no",
        logging_strategy="no",
        disable_tqdm=True,
        use_cpu=True,
    )
    callbacks = [TransformersCallback([workload.create_checkpoint()])]
    data = [{"x": 0}] * 2 * workload.step_count
    trainer = transformers.Trainer(Module(workload), arguments, train_dataset=data, callbacks=callbacks)
    trainer.remove_callback(transformers.PrinterCallback)
    trainer.train()


METHODS = {
    "torch.save with fsync": partial(run_torch_peer, save_with_fsync),
    "dcp.async_save": partial(run_torch_peer, partial(dcp.async_save, checkpoint_id="peer")),
    "Lightning's AsyncCheckpointIO": partial(run_lightning, uses_peer=True),
    "Checkpoint, torch loop": run_torch_loop,
    "Checkpoint(background=False)": partial(run_torch_loop, background=False),
    "Checkpoint, Lightning": run_lightning,
    "Checkpoint, transformers": run_transformers,
    "Checkpoint, NumPy": run_numpy_loop,
    **({"Checkpoint, paddle": run_paddle_loop} if find_spec("paddle") else {}),
}


def run_method(name, workload, parent_directory):
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory(dir=parent_directory) as directory:
        os.chdir(directory)
        METHODS[name](workload)
    return workload.summarize()


def measure_method(name, workload, directory):
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as executor:
        return executor.submit(run_method, name, workload, directory).result()


def show_size(megabytes, directory):
    """The period is long enough for a background write to finish before the next save."""
    plain_name, *other_names = METHODS
    plain = measure_method(plain_name, Workload(megabytes, MIN_PERIOD), directory)
    period = max(2 * MIN_PERIOD, math.ceil(3 * plain[1] / plain[0]))
    for name in (plain_name, *other_names):
        result = plain if name == plain_name else measure_method(name, Workload(megabytes, period), directory)
        _, stall, lost, growth = result
        print(
            f"| {megabytes:,g} | {name} | {stall * 1e3:,.1f} | {stall / plain[1]:.2f} | {lost * 1e3:,.0f} "
            f"| {growth:,.0f} |",
            flush=True,
        )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--megabytes", type=float, nargs="+", default=[1, 100], help="e.g. 1 100 500 2000")
    parser.add_argument("--directory", type=Path, help="where to write; by default the temporary directory")
    options = parser.parse_args()
    print("| State, MB | Method | Stall, ms | Stall / torch.save | Lost time, ms | Extra memory, MB |")
    print("|--:|---|--:|--:|--:|--:|")
    for size in options.megabytes:
        show_size(size, options.directory and options.directory.absolute())
