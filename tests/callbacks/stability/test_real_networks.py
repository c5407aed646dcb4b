"""The guards around real networks in paddle's and Lightning's own loops."""

import math

import lightning
import numpy as np
import paddle
import pytest
import torch
from host_lightning import trainer
from hosts import Job
from lightning.pytorch.plugins import MixedPrecision

from epochend.callbacks import GradientGuard, LightningCallback, LRFinder, PaddleCallback, Rollback

X = np.random.default_rng(0).normal(size=(100, 32, 4)).astype("float32")
Y = X.sum(2, keepdims=True)


def fit_hapi(callbacks, *runs):
    """The weights after Adam has trained on each list of batches in turn, the first with `callbacks`."""
    paddle.seed(0)
    net = paddle.nn.Sequential(paddle.nn.Linear(4, 8), paddle.nn.Tanh(), paddle.nn.Linear(8, 1))
    model = paddle.Model(net)
    model.prepare(paddle.optimizer.Adam(0.01, parameters=net.parameters()), paddle.nn.MSELoss())
    for pairs in runs:
        batches = [[paddle.to_tensor(x), paddle.to_tensor(y)] for x, y in pairs]
        model.fit(batches, callbacks=[PaddleCallback(callbacks)], verbose=0)
        callbacks = []
    return [each.tolist() for each in net.parameters()]


def test_paddle_rollback_equals_run_without_discarded_batches():
    good = list(zip(X[:40], Y[:40], strict=True))
    with_nan = [*good[:30], (X[0] * math.nan, Y[0]), *good[30:]]
    assert fit_hapi([Rollback()], with_nan) == fit_hapi([], good[:25] + good[30:])


def test_paddle_training_after_sweep_equals_run_without_it():
    finder = LRFinder()
    pairs = list(zip(X, Y, strict=True))
    assert fit_hapi([finder], pairs, pairs[:5]) == fit_hapi([], pairs[:5])
    assert 0.01 < finder.suggestion < 1


class OverflowModule(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.net = torch.nn.Linear(4, 1)

    def training_step(self, index, _):
        loss = (self.net(torch.tensor(X[index])).float() - torch.tensor(Y[index])).square().mean()
        return loss * math.inf if index in (30, 31) else loss

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), 0.01)


def test_lightning_overflow_is_incident_only_without_scaler():
    for scaled in (True, False):
        guard = Rollback()
        module = OverflowModule()
        plugins = [MixedPrecision("16-mixed", "cpu", torch.amp.GradScaler("cpu", 4.0))] if scaled else None
        trainer(Job(epochs=1), [LightningCallback([guard])], plugins=plugins).fit(module, range(40))
        assert guard.incidents == (0 if scaled else 1) and module.net.weight.isfinite().all()


def test_paddle_skip_equals_run_without_nan_batch():
    batches = list(zip(X[:20], Y[:20], strict=True))
    with_nan = [*batches[:10], (X[0] * math.nan, Y[0]), *batches[10:]]
    assert fit_hapi([GradientGuard(tolerance=math.inf)], with_nan) == fit_hapi([], batches)


@pytest.mark.parametrize("has_scaler", [False, True])
def test_lightning_overflow_is_skipped_by_guard(has_scaler):
    guard = GradientGuard()
    rollback = Rollback()
    module = OverflowModule()
    plugins = [MixedPrecision("16-mixed", "cpu", torch.amp.GradScaler("cpu", 4.0))] if has_scaler else None
    trainer(Job(epochs=1), [LightningCallback([guard, rollback])], plugins=plugins).fit(module, range(40))
    assert (guard.skip_count, rollback.incidents) == (2, 0) and module.net.weight.isfinite().all()
