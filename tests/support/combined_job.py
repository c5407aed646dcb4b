"""Trains a small network with every stock callback at once, in each host.

The network has batch norm and dropout, the data is shuffled, and the run's length is in tokens. Two
optimizers share the parameters in the hosts that accept several.
"""

from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
from hosts import Killed
from operating import run_steer_command

from epochend.callbacks import (
    EMA,
    Checkpoint,
    EarlyStopping,
    GradientGuard,
    History,
    LoopHook,
    LRFinder,
    LRScheduler,
    Preemption,
    ReduceOnPlateau,
    Rollback,
    Steering,
    TimeBudget,
)
from epochend.core import Callback, schedules

BATCH_SIZE = 8
STEPS_PER_EPOCH = 6
TOKENS_PER_BATCH = 3 * BATCH_SIZE
MAX_EPOCHS = 100
INITIAL_LR = 1e-3

_generator = np.random.default_rng(0)
_inputs = _generator.normal(size=(BATCH_SIZE * (STEPS_PER_EPOCH + 1), 3))
_targets = _inputs @ [[1.0], [-2.0], [0.5]]
_rows = np.hstack([_inputs, _targets]).astype("float32")
TRAIN_ROWS = _rows[:-BATCH_SIZE]
VALIDATION_ROWS = _rows[-BATCH_SIZE:]


@dataclass
class CombinedJob:
    """The settings of a run, and the weights that it ends with."""

    directory: str
    step_count: int = 51
    checkpoint_period: str = "1 step"
    is_reversed: bool = False
    loss_factors: dict = field(default_factory=dict)
    """Multiplies the loss of a step."""
    commands: dict = field(default_factory=dict)
    """The arguments of `epochend steer` to send in a step."""
    kill_at: int | None = None
    weights: dict = field(default_factory=dict)

    @property
    def history_path(self):
        return Path(self.directory, "history.jsonl")

    @property
    def adapter_options(self):
        return {"length": f"{self.step_count * TOKENS_PER_BATCH} tokens", "tokens": count_tokens}

    def create_callbacks(self):
        callbacks = [
            LRFinder(24, min_lr=1e-3, max_lr=10, apply=True),
            LRScheduler(schedules.cosine(warmup="10%")),
            ReduceOnPlateau("val_loss", factor=0.5, patience=1, threshold=0.9, start="10%"),
            EarlyStopping("val_loss", patience=9, restore_best_weights=True),
            EMA("5%"),
            GradientGuard(),
            Rollback("4 steps"),
            History(self.history_path),
            Checkpoint(self.directory, self.checkpoint_period, monitor="val_loss"),
            Preemption(),
            Steering(self.directory, every="1 step"),
            TimeBudget("10 h"),
        ]
        return callbacks[::-1] if self.is_reversed else callbacks


class FaultInjector(Callback):
    """Applies a job's kill and commands, and provides the next forward pass's loss factor."""

    lockstep = True

    def __init__(self, job):
        self.job = job
        self.loss_factor = 1.0

    def step_begin(self, ctx):
        job = self.job
        if ctx.step == job.kill_at:
            raise Killed
        if ctx.step in job.commands and ctx.rank == 0:
            assert run_steer_command(job.directory, *job.commands[ctx.step], "--wait", 0) == 0

    def step_end(self, ctx):
        self.loss_factor = self.job.loss_factors.get(ctx.progress.steps, 1.0)

    begin = step_end


def count_tokens(batch):
    return TOKENS_PER_BATCH


def run_combined_job(host, job):
    """Start or resume `job`, and return it. `Killed` is caught."""
    injector = FaultInjector(job)
    with suppress(Killed):
        network = _RUNNERS[host](job, [injector, *job.create_callbacks()], injector)
        job.weights = {name: value.numpy().tolist() for name, value in network.state_dict().items()}
    return job


def _compute_loss(network, rows, loss_factor):
    return ((network(rows[:, :3]) - rows[:, 3:]) ** 2).mean() * (loss_factor if network.training else 1.0)


def _run_loop(job, callbacks, injector, network, optimizers, loader, validation_rows, clear_gradients):
    resume = Checkpoint.latest(job.directory)
    options = {"model": network, "resume": resume, "length": job.adapter_options["length"]}
    with LoopHook(optimizers, callbacks, steps_per_epoch=STEPS_PER_EPOCH, **options) as hook:
        for _ in hook.epochs():
            network.train()
            for rows in hook.batches(loader):
                loss = _compute_loss(network, rows, injector.loss_factor)
                loss.backward()
                for optimizer in optimizers:
                    optimizer.step()
                    clear_gradients(optimizer)
                hook.step_end(loss, tokens=TOKENS_PER_BATCH)
            if hook.batch + 1 == STEPS_PER_EPOCH:
                network.eval()
                with hook.evaluation():
                    hook.eval_end({"val_loss": _compute_loss(network, validation_rows, 1.0).item()})
    return network


def _create_torch_network():
    import torch
    from torch import nn

    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(3, 8), nn.BatchNorm1d(8), nn.Dropout(0.1), nn.Linear(8, 1))


def _create_torch_optimizers(network):
    import torch

    return [
        torch.optim.AdamW(network[:2].parameters(), INITIAL_LR),
        torch.optim.SGD(network[2:].parameters(), INITIAL_LR / 4, momentum=0.5),
    ]


def _create_torch_loader(rows, shuffle):
    import torch

    return torch.utils.data.DataLoader(torch.from_numpy(rows), BATCH_SIZE, shuffle=shuffle)


def _run_torch(job, callbacks, injector):
    import torch

    network = _create_torch_network()
    optimizers = _create_torch_optimizers(network)
    loader = _create_torch_loader(TRAIN_ROWS, shuffle=True)
    rows = torch.from_numpy(VALIDATION_ROWS)
    return _run_loop(
        job, callbacks, injector, network, optimizers, loader, rows, lambda each: each.zero_grad()
    )


def _run_lightning(job, callbacks, injector):
    import lightning
    from host_lightning import trainer
    from hosts import Job

    from epochend.callbacks import LightningCallback

    network = _create_torch_network()

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.network = network
            self.automatic_optimization = False

        def training_step(self, rows):
            loss = _compute_loss(network, rows, injector.loss_factor)
            self.manual_backward(loss)
            for optimizer in self.optimizers():
                optimizer.step()
                optimizer.zero_grad()
            return loss

        def validation_step(self, rows):
            self.log("val_loss", _compute_loss(network, rows, 1.0), batch_size=len(rows))

        def configure_optimizers(self):
            return _create_torch_optimizers(network)

    adapter = LightningCallback(callbacks, optimizer=[0, 1], **job.adapter_options)
    trainer(Job(epochs=MAX_EPOCHS), [adapter]).fit(
        Module(),
        _create_torch_loader(TRAIN_ROWS, shuffle=True),
        _create_torch_loader(VALIDATION_ROWS, shuffle=False),
        ckpt_path=Checkpoint.latest(job.directory),
    )
    return network


def _run_transformers(job, callbacks, injector):
    import torch
    from host_transformers import create_quiet_trainer

    from epochend.callbacks import TransformersCallback

    class Model(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.network = _create_torch_network()

        def forward(self, labels):
            return {"loss": _compute_loss(self.network, labels, injector.loss_factor)}

    arguments = {
        "output_dir": f"{job.directory}_output",
        "learning_rate": INITIAL_LR,
        "num_train_epochs": MAX_EPOCHS,
        "per_device_train_batch_size": BATCH_SIZE,
        "eval_strategy": "epoch",
        "remove_unused_columns": False,
    }
    trainer = create_quiet_trainer(
        Model(),
        arguments,
        callbacks=[TransformersCallback(callbacks, **job.adapter_options)],
        train_dataset=list(TRAIN_ROWS),
        eval_dataset=list(VALIDATION_ROWS),
        data_collator=lambda rows: {"labels": torch.from_numpy(np.stack(rows))},
    )
    trainer.train(resume_from_checkpoint=Checkpoint.latest(job.directory))
    return trainer.model


def _create_paddle_network():
    import paddle
    from paddle import nn

    paddle.seed(0)
    np.random.seed(0)
    with paddle.utils.unique_name.guard():  # the optimizer's state is keyed by parameter name
        return nn.Sequential(nn.Linear(3, 8), nn.BatchNorm1D(8), nn.Dropout(0.1), nn.Linear(8, 1))


def _create_paddle_loader(rows, shuffle):
    import paddle

    return paddle.io.DataLoader(list(rows), batch_size=BATCH_SIZE, shuffle=shuffle)


def _run_paddle(job, callbacks, injector):
    import paddle

    network = _create_paddle_network()
    optimizers = [
        paddle.optimizer.AdamW(INITIAL_LR, parameters=network[:2].parameters()),
        paddle.optimizer.Momentum(INITIAL_LR / 4, 0.5, parameters=network[2:].parameters()),
    ]
    loader = _create_paddle_loader(TRAIN_ROWS, shuffle=True)
    rows = paddle.to_tensor(VALIDATION_ROWS)
    return _run_loop(
        job, callbacks, injector, network, optimizers, loader, rows, lambda each: each.clear_grad()
    )


def _run_hapi(job, callbacks, injector):
    import paddle

    from epochend.callbacks import PaddleCallback

    class Model(paddle.nn.Layer):
        def __init__(self):
            super().__init__()
            self.network = _create_paddle_network()

        def forward(self, rows):
            return _compute_loss(self.network, rows, injector.loss_factor)

    network = Model()
    model = paddle.Model(network, inputs=[paddle.static.InputSpec([None, 4], "float32", "rows")])
    model.prepare(paddle.optimizer.AdamW(INITIAL_LR, parameters=network.parameters()), loss=lambda loss: loss)
    adapter = PaddleCallback(callbacks, resume=Checkpoint.latest(job.directory), **job.adapter_options)
    model.fit(
        _create_paddle_loader(TRAIN_ROWS, shuffle=True),
        _create_paddle_loader(VALIDATION_ROWS, shuffle=False),
        epochs=MAX_EPOCHS,
        verbose=0,
        callbacks=[adapter],
    )
    return network


_RUNNERS = {
    "torch": _run_torch,
    "lightning": _run_lightning,
    "transformers": _run_transformers,
    "paddle": _run_paddle,
    "hapi": _run_hapi,
}
