"""`before_update` with paddle's clipping, scaler, sparse gradients and wrappers."""

import math

import paddle
import pytest
from test_updates import Inspector

from epochend.callbacks import LoopHook


def create_weight():
    return paddle.create_parameter([1], "float32", default_initializer=paddle.nn.initializer.Constant(0))


@pytest.mark.parametrize("method", ["step", "minimize", "groups"])
def test_paddle_handler_follows_the_optimizers_clipping(method):
    weights = [create_weight(), create_weight()]
    parameters = [{"params": weights}] if method == "groups" else weights
    optimizer = paddle.optimizer.SGD(1.0, parameters, grad_clip=paddle.nn.ClipGradByGlobalNorm(1.0))
    inspector = Inspector(skips=[1], factor=2.0)
    hook = LoopHook(optimizer, [inspector], steps=2)

    def update():
        loss = 3 * weights[0] + 4 * weights[1]
        loss.backward()
        optimizer.minimize(loss) if method == "minimize" else optimizer.step()
        optimizer.clear_grad()

    for _ in hook.steps():
        update()
        hook.step_end()
    assert inspector.norms == pytest.approx([1, 1])
    assert [each.item() for each in weights] == pytest.approx([-1.2, -1.6])
    update()
    assert [each.item() for each in weights] == pytest.approx([-1.8, -2.4])


@pytest.mark.parametrize("optimizer_count", [1, 2])
def test_paddle_gradients_are_unscaled(optimizer_count):
    weights = [create_weight() for _ in range(optimizer_count)]
    members = [paddle.optimizer.SGD(1.0, [weight]) for weight in weights]
    with pytest.MonkeyPatch.context() as patch:  # paddle disables the scaler on a CPU
        patch.setattr(paddle.base.core.Place, "is_gpu_place", lambda self: True, raising=False)
        patch.setattr(paddle.base.core.CPUPlace, "is_gpu_place", lambda self: True, raising=False)
        scaler = paddle.amp.GradScaler(init_loss_scaling=8, use_dynamic_loss_scaling=False)
    assert scaler.is_enable()
    inspector = Inspector(factor=0.5)
    hook = LoopHook(members, [inspector], steps=3)
    for step in hook.steps():
        scaler.scale(paddle.add_n(weights) * (math.inf if step == 1 else 1)).backward()
        for optimizer in members:
            scaler.step(optimizer)
            optimizer.clear_grad()
        scaler.update()
        hook.step_end()
    assert inspector.norms == pytest.approx([optimizer_count**0.5] * 2)
    assert inspector.counts == [1, 1, 2]
    assert [each.item() for each in weights] == [-1] * optimizer_count


@pytest.mark.parametrize("clip", [None, paddle.nn.ClipGradByGlobalNorm(1.5)])
def test_paddle_sparse_gradients(clip):
    embedding = paddle.nn.Embedding(4, 1, sparse=True, weight_attr=paddle.nn.initializer.Constant(0))
    optimizer = paddle.optimizer.SGD(1.0, embedding.parameters(), grad_clip=clip)
    inspector = Inspector(factor=0.5)
    hook = LoopHook(optimizer, [inspector], steps=1)
    embedding(paddle.to_tensor([1, 1, 1])).sum().backward()
    optimizer.step()
    hook.step_end()
    norm = 1.5 if clip else 3
    assert (inspector.norms, embedding.weight[1].item()) == (pytest.approx([norm]), pytest.approx(-norm / 2))


@pytest.mark.parametrize("name", ["LookAhead", "LBFGS"])
def test_paddle_skipped_update_equals_no_update(name):
    def train(inspector, step_count):
        weight = create_weight()
        if name == "LBFGS":
            optimizer = paddle.optimizer.LBFGS(0.1, max_iter=2, parameters=[weight])
        else:
            optimizer = paddle.incubate.LookAhead(paddle.optimizer.Adam(0.1, parameters=[weight]), k=2)

        def closure():
            optimizer.clear_grad()
            loss = ((weight - 1) ** 4).sum()
            loss.backward()
            return loss

        hook = LoopHook(optimizer, [inspector], steps=step_count)
        for _ in hook.steps():
            optimizer.step(closure) if name == "LBFGS" else (closure(), optimizer.step())
            hook.step_end()
        return weight.item()

    assert train(Inspector(skips=[1]), 5) == train(Inspector(), 4)
