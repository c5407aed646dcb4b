"""The training state under Lightning: its `WeightAveraging`, its plugins and partial checkpoints."""

import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint, WeightAveraging
from lightning.pytorch.plugins.io import AsyncCheckpointIO, TorchCheckpointIO
from schedulefree import AdamWScheduleFree
from state_models import Module, assert_equal, copy_weights, fit_module
from torch.optim.swa_utils import get_ema_avg_fn

from epochend.callbacks import Checkpoint, EarlyStopping, LightningCallback, LRFinder, Rollback

either_order = pytest.mark.parametrize("order", [1, -1], ids=["adapter first", "adapter last"])


def add_weight_averaging(callbacks, order):
    return [LightningCallback(callbacks), WeightAveraging(avg_fn=get_ema_avg_fn(0.9))][::order]


@either_order
def test_rollback_restores_weight_averaging(order):
    module = Module(nan_step=33)
    fit_module(module, add_weight_averaging([Rollback(check_every="10 steps")], order), 1, 50)
    assert all(each.isfinite().all() for each in module.parameters())


@either_order
def test_best_weights_are_the_scored_average(order):
    def fit(directory, resume=None):
        module = Module(val_losses=[2, 1, 3, 3])
        callbacks = [
            EarlyStopping("val_loss", 9, restore_best_weights=True),
            Checkpoint(directory, monitor="val_loss"),
        ]
        fit_module(module, add_weight_averaging(callbacks, order), 4, resume=resume)
        return module

    module = fit("run")
    assert_equal(copy_weights(module), module.validated_weights[1])
    assert_equal(dict(torch.load(Checkpoint.best("run"))["state_dict"]), module.validated_weights[1])
    assert_equal(fit("resumed", Checkpoint.best("run")).validated_weights[-1], module.validated_weights[-1])


@either_order
def test_finder_leaves_no_trace_in_weight_averaging(order):
    module = Module()
    expected = copy_weights(module)
    callbacks = add_weight_averaging([LRFinder()], order)
    fit_module(module, callbacks, 1, 40)
    assert_equal(copy_weights(module), expected)
    assert callbacks[::order][1]._average_model.n_averaged == 0


def test_best_checkpoints_of_a_schedule_free_run_hold_scored_weights_and_resume_exactly():
    def fit(callbacks, resume=None):
        module = Module(val_losses=[2, 1, 3])
        module.configure_optimizers = lambda: AdamWScheduleFree(module.parameters(), 0.05)
        fit_module(module, callbacks, 3, resume=resume)
        return module.validated_weights

    saver = ModelCheckpoint("host", monitor="val_loss")
    validated = fit([LightningCallback([Checkpoint("run", monitor="val_loss")]), saver])
    for path in (Checkpoint.best("run"), saver.best_model_path):
        assert_equal(dict(torch.load(path)["state_dict"]), validated[1])
        assert_equal(fit([LightningCallback([])], path)[-1], validated[-1])


def test_resume_restores_a_nonpersistent_buffer():
    def fit(epochs, **options):
        module = Module()
        module.register_buffer("count", torch.zeros(()), persistent=False)
        module.on_train_batch_end = lambda *_: module.count.add_(1)
        fit_module(module, [LightningCallback([]), saver], epochs, **options)
        return module.count.item()

    saver = ModelCheckpoint("run")
    fit(1)
    assert fit(2, resume=saver.best_model_path) == 8


def test_trainable_only_checkpoint_resumes_and_checks_frozen_weights():
    def fit(epochs, directory, shift=0.0):
        module = Module()
        module.network[0].requires_grad_(False).bias.add_(shift)
        adapter = LightningCallback([Checkpoint(directory, trainable_only=True)])
        fit_module(module, [adapter], epochs, resume=Checkpoint.latest(directory))
        return copy_weights(module)

    fit(1, "run")
    assert list(torch.load(Checkpoint.latest("run"))["state_dict"]) == ["network.3.weight", "network.3.bias"]
    with pytest.raises(ValueError, match=r"frozen parameter 'network\.0\.bias' differs"):
        fit(2, "run", shift=1.0)
    assert_equal(fit(2, "run"), fit(2, "uninterrupted"))


def test_checkpoint_writes_through_a_custom_plugin_inside_the_asynchronous_one():
    class TaggingIO(TorchCheckpointIO):
        def save_checkpoint(self, checkpoint, path, storage_options=None):
            super().save_checkpoint({**checkpoint, "tag": 1}, path)

    fit_module(Module(), [LightningCallback([Checkpoint("run")])], 2, plugins=AsyncCheckpointIO(TaggingIO()))
    assert torch.load(Checkpoint.latest("run"))["tag"] == 1
