"""The job in a paddle loop and in hapi."""

from functools import partial

import numpy as np
import paddle
from host_loops import loop

from epochend.callbacks import PaddleCallback


class Net(paddle.nn.Layer):
    def __init__(self, job):
        super().__init__()
        self.job = job
        self.w = self.create_parameter(
            [1], dtype="float64", default_initializer=paddle.nn.initializer.Constant(0)
        )
        self.register_buffer("done", paddle.zeros([1], "int64"))

    def forward(self, batch):
        done = self.done.item()
        value = self.job.loss(done, batch.item()) if self.training else self.job.val(done)
        return (self.w - self.w.detach()).sum() + paddle.to_tensor(value, "float64")


class MeasuredSGD(paddle.optimizer.SGD):
    def __init__(self, net, lr=None):
        one = paddle.nn.ClipGradByValue(max=1.0, min=1.0)
        super().__init__(net.job.lr if lr is None else lr, net.parameters(), grad_clip=one)
        self.net = net

    def minimize(self, loss):
        self.net.job.update(self.net.done.item(), self.net.w.item, self.step_and_count)

    def step_and_count(self):
        self.step()
        self.net.done.set_value(self.net.done + 1)


def batches(count):
    return [[paddle.to_tensor(np.array([index]))] for index in range(count)]


def hapi_model(job, lr=None):
    net = Net(job)
    model = paddle.Model(net, inputs=[paddle.static.InputSpec([1], "int64", "batch")])
    model.prepare(MeasuredSGD(net, lr), loss=lambda loss: loss)
    return model


def hapi_fit(job, model, callbacks, **options):
    epoch_count, step_count = divmod(job.steps or 0, job.steps_per_epoch)
    limited = job.steps is not None and (job.epochs is None or job.steps < job.epochs * job.steps_per_epoch)
    model.fit(
        batches(job.batches),
        batches(1) if job.val else None,
        epochs=job.epochs or 1,
        accumulate_grad_batches=job.accumulate,
        num_iters=epoch_count * job.batches + step_count * job.accumulate if limited else None,
        callbacks=callbacks,
        **{"verbose": 0, **options},
    )
    job.weight = model.network.w.item()


def run_hapi(job, callbacks):
    counting = {"tokens": lambda batch: job.tokens(batch[0].item())} if job.tokens else {}
    hapi_fit(job, hapi_model(job), [PaddleCallback(callbacks, resume=job.resume, **counting, **job.adapter)])


def run_paddle(job, callbacks):
    net = Net(job)
    optimizer = MeasuredSGD(net)

    def update():
        net.w.sum().backward()
        optimizer.step_and_count()
        optimizer.clear_grad()

    loop(
        job,
        callbacks,
        optimizer,
        net,
        update,
        net.done.item,
        net.w.item,
        partial(paddle.to_tensor, dtype="float64"),
    )
