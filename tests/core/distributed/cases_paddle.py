"""paddle's DataParallel on two ranks."""

import numpy as np
import paddle
import pytest
from hosts import cosine, rates

from epochend.callbacks import Checkpoint, EarlyStopping, History, LoopHook, LRScheduler, PaddleCallback
from epochend.core import schedules
from epochend.core.backends.paddle import communicator as paddle_ranks


def train(rank, callbacks, before_step=lambda step: None, **options):
    paddle.seed(0)
    model = paddle.DataParallel(paddle.nn.Linear(3, 1))
    optimizer = paddle.optimizer.Adam(0.1, parameters=model.parameters())
    hook = LoopHook(optimizer, callbacks, steps=12, model=model, **options)
    for step in hook.steps():
        before_step(step)
        loss = model(paddle.to_tensor(np.random.default_rng([step, rank]).random((2, 3), "float32"))).square()
        loss.mean().backward()
        optimizer.step()
        optimizer.clear_grad()
        hook.step_end(loss.mean(), tokens=1 + rank)
        if hook.step % 2 == 0:
            hook.eval_end({} if rank else {"val_loss": 1.0})
    return hook, [each.numpy().tolist() for each in model.parameters()]


def test_paddle_weights_stay_equal_and_resume_exactly(rank):
    def callbacks():
        curve = LRScheduler(schedules.ramp(1, 0, "60 tokens"))
        return [curve, EarlyStopping("val_loss", patience=3), Checkpoint("saved", "3 steps")]

    hook, weights = train(rank, callbacks())
    assert (hook.step, hook.lr) == (8, pytest.approx(0.1 * (1 - 24 / 60)))
    assert hook.ctx.session.gather(weights) == [weights] * 2
    earlier = next(Checkpoint.latest("saved").parent.glob("step-00000003*"))
    assert train(rank, callbacks()[:2], resume=earlier)[1] == weights


def test_hapi_splits_a_dataset_and_the_curve_ends_with_the_run():
    net = paddle.nn.Linear(1, 1, bias_attr=False)
    model = paddle.Model(net)
    history = History()
    model.prepare(paddle.optimizer.SGD(0.1, net.parameters()), loss=lambda output, label: output.mean())
    data = paddle.io.TensorDataset([paddle.ones([8, 1])] * 2)
    before = net.weight.item()
    callbacks = [PaddleCallback([LRScheduler(schedules.cosine()), history])]
    model.fit(data, data, epochs=2, verbose=0, callbacks=callbacks)
    expected = [0.1 * cosine(step, 8) for step in range(8)]
    assert history.lr[:] == rates(expected)
    assert before - net.weight.item() == pytest.approx(sum(expected), rel=1e-5)
    assert history.metrics["val_loss"][-1] == pytest.approx(net.weight.item())


def test_paddle_parameters_that_are_split_over_the_ranks_are_not_saved():
    model = paddle.nn.Linear(3, 1)
    model.weight.is_distributed = True  # as fleet's tensor-parallel layers mark theirs
    with pytest.raises(ValueError, match="split over the ranks"):
        LoopHook(paddle.optimizer.SGD(0.1, model.parameters()), [Checkpoint("saved")], model=model).begin()


def raise_during_gradient_reduction(rank):
    paddle_ranks.FAILURE_TIMEOUT = 0.2
    train(rank, [History()], lambda step: 1 / ((step, rank) != (3, 1)))
