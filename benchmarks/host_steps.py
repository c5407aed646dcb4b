"""What a schedule adds to a whole step of Lightning, hapi and a paddle loop, beside what their own add.

Each job trains one weight and gives its median step time. The floor, subtracted from both sides, is the
same job with no schedule. The jobs are short and many, so that both jobs of a pair run under the same load.
"""

import logging
import statistics
import warnings
from functools import partial
from itertools import pairwise
from time import perf_counter

import lightning
import paddle
import torch
from loop_steps import create_curve, create_four_callbacks
from timing import compare, show

from epochend.callbacks import LightningCallback, LoopHook, PaddleCallback

STEPS = 60
ROUNDS = 101
logging.disable(logging.INFO)
warnings.filterwarnings("ignore", module="lightning|paddle")


def get_median_step_time(timestamps):
    return statistics.median(after - before for before, after in pairwise(timestamps))


class Module(lightning.LightningModule):
    def __init__(self, scheduled):
        super().__init__()
        self.w = torch.nn.Parameter(torch.zeros(()))
        self.scheduled = scheduled
        self.timestamps = []

    def training_step(self, batch, index):
        self.timestamps.append(perf_counter())
        return self.w * 1

    def validation_step(self, batch, index):
        self.log("val_loss", 1.0, batch_size=1)

    def configure_optimizers(self):
        optimizer = torch.optim.SGD(self.parameters(), 0.1)
        if not self.scheduled:
            return optimizer
        scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, STEPS)
        return [optimizer], [{"scheduler": scheduler, "interval": "step"}]


def time_lightning(callback, scheduled=False):
    disabled_features = dict.fromkeys(
        ("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"), False
    )
    module = Module(scheduled)
    trainer = lightning.Trainer(accelerator="cpu", max_epochs=1, callbacks=[callback()], **disabled_features)
    trainer.fit(module, range(STEPS), range(1))
    return get_median_step_time(module.timestamps)


class Net(paddle.nn.Layer):
    def __init__(self):
        super().__init__()
        self.w = self.create_parameter([])
        self.timestamps = []

    def forward(self, batch):
        self.timestamps.append(perf_counter())
        return self.w * 1


def create_paddle_scheduler():
    cosine = paddle.optimizer.lr.CosineAnnealingDecay(0.1, STEPS)
    return paddle.optimizer.lr.LinearWarmup(cosine, STEPS // 20, 0, 0.1)


def time_hapi(callbacks=list, rate=lambda: 0.1):
    net = Net()
    model = paddle.Model(net, inputs=[paddle.static.InputSpec([1], "float32", "batch")])
    model.prepare(paddle.optimizer.SGD(rate(), net.parameters()), loss=lambda loss: loss)
    model.fit([[paddle.zeros([1])]] * STEPS, verbose=0, callbacks=callbacks())
    return get_median_step_time(net.timestamps)


class SetsRate(paddle.callbacks.Callback):
    def on_train_batch_end(self, step, logs=None):
        self.model._optimizer.set_lr(0.1 / (step + 1))


def time_paddle_loop(kind):
    net = Net()
    scheduler = create_paddle_scheduler() if kind == "paddle" else None
    optimizer = paddle.optimizer.SGD(scheduler or 0.1, net.parameters())
    hook = LoopHook(optimizer, create_curve(), steps=STEPS) if kind == "ours" else None
    for step in range(STEPS):
        loss = net(None)
        loss.backward()
        optimizer.step()
        optimizer.clear_grad()
        if hook:
            hook.step_end(loss)
        elif scheduler:
            scheduler.step()
        elif kind == "set_lr":
            optimizer.set_lr(0.1 / (step + 1))
    return get_median_step_time(net.timestamps)


def measure_row(work, ours, name, peer, floor, target):
    return compare(work, ours, name, peer, floor=floor, target=target, rounds=ROUNDS)


def rows():
    empty = partial(time_lightning, lightning.Callback)
    peer = ("its step-interval scheduler", partial(empty, scheduled=True), empty)
    for work, callbacks, target in (
        ("a curve", create_curve, 0.25),
        ("curve, plateau, early stop, history", create_four_callbacks, 1),
    ):
        ours = partial(time_lightning, lambda callbacks=callbacks: LightningCallback(callbacks()))
        yield measure_row(f"Lightning, beyond an empty callback: {work}", ours, *peer, target)
    peer = ("paddle's warm-up and cosine", partial(time_hapi, rate=create_paddle_scheduler), time_hapi)
    yield measure_row(
        "hapi: a curve", partial(time_hapi, lambda: [PaddleCallback(create_curve())]), *peer, 0.7
    )
    yield measure_row(
        "hapi: the floor, a callback that calls set_lr", partial(time_hapi, lambda: [SetsRate()]), *peer, None
    )
    peer = (
        "paddle's warm-up and cosine",
        partial(time_paddle_loop, "paddle"),
        partial(time_paddle_loop, None),
    )
    yield measure_row("paddle loop: a curve", partial(time_paddle_loop, "ours"), *peer, 0.7)
    yield measure_row(
        "paddle loop: the floor, set_lr alone", partial(time_paddle_loop, "set_lr"), *peer, None
    )


if __name__ == "__main__":
    show(rows())
