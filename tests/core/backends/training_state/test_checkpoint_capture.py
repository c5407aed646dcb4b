"""What a captured checkpoint contains, whatever happens to the run before it is written."""

import math
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import fsspec
import pytest
import torch
from hosts import every_host, rates, run
from schedulefree import AdamWScheduleFree
from small_net import adamw, by_hand, network, train
from state_models import (
    assert_equal,
    compute_loss,
    copy_weights,
    create_model,
    create_session,
    train_model,
    update_weights,
)
from torch import nn

from epochend.callbacks import Checkpoint, EarlyStopping, LoopHook, Rollback
from epochend.core import Callback
from epochend.core.backends import staging
from epochend.core.backends.training_state import checkpoint_request

SHARDED_SAMPLE = Path(__file__).parents[3] / "formats/1/sharded"


class LateWriter(Callback):
    """Captures a checkpoint after step 6, and writes it in another thread when the run ends."""

    def prepare(self, ctx):
        ctx.session.enable_checkpoints()

    def step_end(self, ctx):
        if ctx.step in (1, 5):  # the second capture reuses the buffers of the first
            ctx.defer(lambda: setattr(self, "write", ctx.session.capture_checkpoint(copy=True)))

    def end(self, ctx):
        self.path = Path(f"late{ctx.session.suffix}")
        assert self.write.is_detached
        with ThreadPoolExecutor(1) as executor:
            self.write.finalize(self.path, [executor.submit(self.write, self.path).result()])


@every_host
def test_late_write_holds_the_state_of_its_step(host):
    writer = LateWriter()
    run(host, [writer])
    job = run(host, [], resume=writer.path)
    assert job.moves == rates([0.1] * 10)
    assert job.weight == pytest.approx(-1.6)


def test_overwriting_the_state_does_not_change_a_captured_copy():
    model = create_model(batch_norm=True)
    optimizer = torch.optim.Adam(model.parameters(), 0.01)
    average = create_model()
    session = create_session(model, optimizer, state={"average": average})
    update_weights(model, optimizer, 0)
    best = session.persistent_snapshots["best"] = session.snapshot_scored_weights()
    session.capture_checkpoint()(Path("expected.pt"))
    write = session.capture_checkpoint(copy=True)
    live = [model.state_dict(), average.state_dict(), optimizer.state_dict(), best]
    for tensor in filter(torch.is_tensor, staging.get_leaves(live)):
        tensor.fill_(77)
    optimizer.param_groups[0]["lr"] = 77
    write(Path("actual.pt"))
    actual = torch.load("actual.pt")
    expected = torch.load("expected.pt")
    for key in ("model", "state", "optimizer", "kept"):
        assert repr(actual[key]) == repr(expected[key])


def test_capture_does_not_copy_when_memory_is_short(monkeypatch):
    model = create_model()
    session = create_session(model)
    monkeypatch.setattr(checkpoint_request, "fits_in_host_memory", lambda byte_count: False)
    write = session.capture_checkpoint(copy=True)
    assert not write.is_detached
    write(Path("saved.pt"))
    assert_equal(dict(torch.load("saved.pt")["model"]), copy_weights(model))


def test_memory_limit_of_a_parent_cgroup_applies(monkeypatch):
    Path("groups/job/task").mkdir(parents=True)
    files = {
        "membership": "0::/job/task\n",
        "groups/job/task/memory.max": "max\n",
        "groups/job/memory.max": "1000\n",
        "groups/job/memory.current": "900\n",
        "groups/job/memory.stat": "anon 500\nactive_file 100\ninactive_file 300\n",
    }
    for name, text in files.items():
        Path(name).write_text(text)
    monkeypatch.setattr(staging, "_CGROUP_MEMBERSHIP", Path("membership"))
    monkeypatch.setattr(staging, "_CGROUP_ROOT", Path("groups"))
    assert staging.fits_in_host_memory(400)
    assert not staging.fits_in_host_memory(401)


def test_checkpoint_without_model_keeps_buffers():
    def train_until(steps):
        model = create_model(batch_norm=True)
        optimizer = torch.optim.SGD(model.parameters(), 0.01)
        hook = LoopHook(
            optimizer, [Checkpoint("run", "2 steps")], steps=steps, resume=Checkpoint.latest("run")
        )
        for step in hook.steps():
            hook.step_end(update_weights(model, optimizer, step))
        return copy_weights(model)

    expected = train_until(6)
    shutil.rmtree("run")
    train_until(4)
    assert_equal(train_until(6), expected)


@pytest.mark.parametrize("is_saved_compiled", [True, False])
def test_resume_does_not_depend_on_compiled_submodules(is_saved_compiled):
    models = [nn.Sequential(create_model()), nn.Sequential(torch.compile(create_model(), backend="eager"))]
    saved, resumed = reversed(models) if is_saved_compiled else models
    nn.init.ones_(next(saved.parameters()))
    LoopHook(
        torch.optim.SGD(saved.parameters(), 0.1), [Checkpoint("run", "1 step")], steps=1, model=saved
    ).end()
    create_session(resumed, torch.optim.SGD(resumed.parameters(), 0.1), resume=Checkpoint.latest("run"))
    assert_equal(list(resumed.parameters()), list(saved.parameters()))
    nn.Sequential(create_model()).load_state_dict(torch.load(Checkpoint.latest("run"))["model"])


@pytest.mark.parametrize("style", ["report inside block", "report after block", "manual modes"])
def test_best_checkpoint_holds_scored_weights_and_resumes_exactly(style):
    def train_schedule_free(directory, **options):
        model = create_model()
        optimizer = AdamWScheduleFree(model.parameters(), 0.05)
        scored = {}

        def validate(hook):
            metrics = {"val_loss": abs(hook.step - 4)}
            if style == "manual modes":
                optimizer.eval()
                scored[hook.step] = copy_weights(model)
                hook.eval_end(metrics)
                optimizer.train()
                return
            with hook.evaluation():
                scored[hook.step] = copy_weights(model)
                if style == "report inside block":
                    hook.eval_end(metrics)
            if style == "report after block":
                hook.eval_end(metrics)

        optimizer.train()
        callbacks = [
            Checkpoint(directory, "50 steps", monitor="val_loss"),
            EarlyStopping("val_loss", 99, restore_best_weights=True),
        ]
        train_model(model, optimizer, callbacks, 8, after_step=validate, **options)
        optimizer.eval()
        return scored, copy_weights(model)

    scored, final = train_schedule_free("run")
    assert_equal(final, scored[4])
    assert_equal(dict(torch.load(Checkpoint.best("run"))["model"]), scored[4])
    resumed_scored, resumed_final = train_schedule_free("resumed", resume=Checkpoint.best("run"))
    assert_equal([resumed_scored[8], resumed_final], [scored[8], final])


def test_best_checkpoint_stores_equal_weights_once():
    model = create_model()
    session = create_session(model)
    session.capture_checkpoint(scored_weights=session.snapshot_scored_weights())(Path("best.pt"))
    assert torch.load("best.pt")["kept"] == {}


def train_with_frozen_layer(steps, directory="run", unfrozen_step=None, shift=0.0, has_model=True):
    model = create_model(batch_norm=True)
    model[0].weight.data[0, 0] += shift
    model[0].requires_grad_(False)
    optimizer = torch.optim.Adam(model.parameters(), 0.01)
    hook = LoopHook(
        optimizer,
        [Checkpoint(directory, "3 steps", trainable_only=True)],
        steps=steps,
        model=model if has_model else None,
        resume=Checkpoint.latest(directory),
    )
    for step in hook.steps():
        model[0].bias.requires_grad_(step == unfrozen_step)
        hook.step_end(update_weights(model, optimizer, step))
    return copy_weights(model)


@pytest.mark.parametrize("has_model", [True, False])
@pytest.mark.parametrize("unfrozen_step", [None, 1, 4])
def test_trainable_only_checkpoint_resumes_exactly(unfrozen_step, has_model):
    options = {"unfrozen_step": unfrozen_step, "has_model": has_model}
    expected = train_with_frozen_layer(8, "uninterrupted", **options)
    train_with_frozen_layer(3, **options)
    train_with_frozen_layer(6, **options)
    assert_equal(train_with_frozen_layer(8, **options), expected)
    weights = torch.load(Checkpoint.latest("run"))["model"]
    assert "0.weight" not in weights if has_model else weights[0] is None


@pytest.mark.parametrize("is_first_run_partial", [True, False])
def test_layer_that_was_trained_before_a_resume_is_saved_although_frozen(is_first_run_partial):
    def train_until(steps, trainable_only=True):
        model = create_model()
        model[0].requires_grad_(False)
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        callbacks = [Checkpoint("run", "2 steps", trainable_only=trainable_only)]
        hook = LoopHook(optimizer, callbacks, steps=steps, model=model, resume=Checkpoint.latest("run"))
        for step in hook.steps():
            model[0].requires_grad_(step == 0)
            hook.step_end(update_weights(model, optimizer, step))
        return model[0].weight

    trained = train_until(2, is_first_run_partial)
    train_until(4)
    assert_equal(train_until(6), trained)


def test_trainable_only_checkpoint_rejects_other_frozen_weights():
    train_with_frozen_layer(3)
    with pytest.raises(ValueError, match=r"frozen parameter '0\.weight' differs"):
        train_with_frozen_layer(6, shift=1e-6)


def test_nonpersistent_buffer_is_restored_and_saved_only_if_training_changes_it():
    def train_until(steps, constant, nan_step=None):
        model = create_model()
        model.register_buffer("total", torch.zeros(()), persistent=False)
        model.register_buffer("constant", torch.tensor(constant), persistent=False)
        optimizer = torch.optim.SGD(model.parameters(), 0.01)
        callbacks = [Rollback("2 steps"), Checkpoint("run", "2 steps")]
        hook = LoopHook(optimizer, callbacks, steps=steps, model=model, resume=Checkpoint.latest("run"))
        for step in hook.steps():
            model.total += math.nan if step == nan_step else 1
            hook.step_end(update_weights(model, optimizer, step, math.nan if step == nan_step else 1))
        return model.total.item(), model.constant.item()

    assert train_until(6, 1.0, nan_step=3) == (4, 1)
    assert train_until(8, 2.0) == (6, 2)


def test_resume_reads_a_url(tmp_path):
    model = create_model()
    train_model(model, torch.optim.SGD(model.parameters(), 0.01), [Checkpoint("run", "2 steps")], 2)
    url = f"memory://{tmp_path.name}/saved.pt"
    fsspec.filesystem("memory").pipe(url, Checkpoint.latest("run").read_bytes())
    resumed = create_model()
    create_session(resumed, torch.optim.SGD(resumed.parameters(), 0.01), resume=url)
    assert compute_loss(resumed, 0) == compute_loss(model, 0)
    with pytest.raises(FileNotFoundError, match=r"memory://absent/x\.pt does not exist"):
        create_session(resumed, resume="memory://absent/x.pt?token=secret")


def test_sharded_sample_of_format_1_resumes_on_one_rank():
    """Version 0.1.0 wrote it at step 7 of `small_net.train`, on two ranks under `fully_shard`."""
    model = network()
    assert train(model, adamw(model), resume=Checkpoint.latest(SHARDED_SAMPLE)) == rates(by_hand()[7:])
