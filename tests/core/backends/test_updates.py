"""`before_update`, the gradient norm and skipped updates, measured by how the weights move."""

import copy
import math
from functools import partial

import host_lightning
import lightning
import numpy as np
import pytest
import schedulefree
import torch
from accelerate import Accelerator
from accelerate.state import AcceleratorState, GradientState
from hosts import Job, every_host, run
from lightning import Fabric
from lightning.pytorch.plugins import MixedPrecision
from one_weight import Weight
from timm.optim import Lookahead
from torch._dynamo.testing import CompileCounter
from torch.distributed.optim import _apply_optimizer_in_backward

from epochend.callbacks import History, LightningCallback, LoopHook, LRScheduler
from epochend.core import SKIP_UPDATE, Callback, optimizers, schedules
from epochend.core.backends.torch.optimizer import cuda_graphs
from epochend.core.session import create_session


class Inspector(Callback):
    """Records each norm, multiplies the gradients by `factor`, and skips the steps in `skips`."""

    def __init__(self, skips=(), factor=1.0):
        self.skips = skips
        self.factor = factor
        self.norms = []
        self.counts = []

    def prepare(self, ctx):
        ctx.session.track_updates()

    def before_update(self, ctx):
        self.norms.append(ctx.grad_norm)
        ctx.session.scale_gradients(self.factor)
        return SKIP_UPDATE if ctx.step in self.skips else None

    def step_end(self, ctx):
        self.counts.append(ctx.session.get_update_count())


@pytest.fixture(autouse=True)
def _reset_accelerate():
    yield
    AcceleratorState._reset_state(reset_partial_state=True)
    GradientState._reset_state()


def create_weights(count=1, size=2):
    return [torch.nn.Parameter(torch.ones(size)) for _ in range(count)]


@every_host
def test_handler_scales_and_skips_in_every_host(host):
    inspector = Inspector(skips=[1], factor=0.5)
    result = run(host, [inspector], epochs=1)
    assert [move for move in result.moves if move] == pytest.approx([0.05] * 3)
    assert inspector.norms == pytest.approx([1] * 4)
    assert inspector.counts == [1, 1, 2, 3]


@pytest.mark.parametrize(("name", "is_scaled"), [("SGD", False), ("SGD", True), ("LBFGS", False)])
def test_lightning_handler_follows_accumulation_and_clipping(name, is_scaled):
    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            (self.weight,) = create_weights(size=1)

        def training_step(self, batch, index):
            return (self.weight * (1 + 2 * index)).sum()

        def configure_optimizers(self):
            if name == "LBFGS":
                return torch.optim.LBFGS(self.parameters(), 1.0, max_iter=1)
            return torch.optim.SGD(self.parameters(), 1.0)

    inspector = Inspector(skips=[0])
    scaler = MixedPrecision("16-mixed", "cpu", torch.amp.GradScaler("cpu", init_scale=8))
    options = {"plugins": [scaler]} if is_scaled else {}
    module = Module()
    job = Job(epochs=1, accumulate=2)
    trainer = host_lightning.trainer(job, [LightningCallback([inspector])], gradient_clip_val=4, **options)
    trainer.fit(module, torch.utils.data.DataLoader(range(4)))
    assert inspector.norms == pytest.approx([2, 4])
    assert module.weight.item() == pytest.approx(0 if name == "LBFGS" else -3, abs=1e-5)


def test_run_without_handler_does_not_patch_step():
    weight = Weight()
    hook = LoopHook(weight.optimizer, [LRScheduler(schedules.linear())], steps=2)
    weight.train(hook, 1)
    assert "step" not in vars(weight.optimizer) and not weight.optimizer._optimizer_step_pre_hooks
    with LoopHook(weight.optimizer, [Inspector()], steps=2) as hook:
        weight.train(hook, 1)
    assert "step" not in vars(weight.optimizer) and not weight.optimizer._optimizer_step_pre_hooks


def create_schedule_free(weights):
    optimizer = schedulefree.AdamWScheduleFree(weights, 0.1)
    optimizer.train()
    return optimizer


@pytest.mark.parametrize("call", ["step", "closure", "earlier reference", "earlier reference with closure"])
@pytest.mark.parametrize(
    "create_optimizer",
    [
        partial(torch.optim.AdamW, lr=0.1),
        partial(torch.optim.SGD, lr=0.1, momentum=0.9, fused=True),
        create_schedule_free,
    ],
    ids=["AdamW", "fused SGD", "schedule-free"],
)
def test_skipped_update_equals_no_update(create_optimizer, call):
    def train(inspector, gradients):
        (weight,) = create_weights()
        optimizer = create_optimizer([weight])
        earlier_step = optimizer.step
        hook = LoopHook(optimizer, [inspector], steps=len(gradients))
        for step in hook.steps():
            update = earlier_step if "earlier" in call else optimizer.step
            closure = partial(setattr, weight, "grad", torch.full((2,), gradients[step]))
            if "closure" in call:
                update(closure)
            else:
                closure()
                update()
            assert weight.grad is not None
            hook.step_end()
        return weight.tolist()

    inspector = Inspector(skips=[0, 2])
    assert train(inspector, [math.nan, 1.0, math.inf, 2.0]) == train(Inspector(), [1.0, 2.0])
    assert inspector.counts == [0, 1, 1, 2]


@pytest.mark.parametrize(
    "create_optimizer",
    [
        partial(torch.optim.LBFGS, lr=0.1, max_iter=3),
        partial(schedulefree.AdamWScheduleFreeClosure, lr=0.1),
        lambda weights: Lookahead(torch.optim.SGD(weights, 0.1), k=2),
    ],
    ids=["L-BFGS", "schedule-free closure", "Lookahead"],
)
def test_closure_is_evaluated_as_without_a_handler(create_optimizer):
    def train(callbacks, step_count):
        (weight,) = create_weights()
        optimizer = create_optimizer([weight])
        losses = []

        def closure():
            weight.grad = 4 * weight.detach() ** 3
            losses.append(weight.detach().pow(4).sum())
            return losses[-1]

        hook = LoopHook(optimizer, callbacks, steps=step_count)
        for _ in hook.steps():
            first_index = len(losses)
            assert optimizer.step(closure) is losses[first_index]
            hook.step_end()
        return weight.tolist(), len(losses)

    inspector = Inspector(skips=[3])
    expected, evaluation_count = train([], 4)
    assert train([inspector], 5) == (expected, evaluation_count + 1)
    assert len(inspector.norms) == 5


@pytest.mark.parametrize("library", ["torch", "accelerate", "fabric"])
@pytest.mark.parametrize("fused", [False, True])
@pytest.mark.parametrize("optimizer_count", [1, 2])
def test_gradients_are_unscaled(library, fused, optimizer_count):
    weights = create_weights(optimizer_count, size=4 // optimizer_count)
    scaler = torch.amp.GradScaler("cpu", init_scale=1024)
    members = [torch.optim.SGD([weight], 0.1, fused=fused) for weight in weights]
    if library == "accelerate":
        accelerator = Accelerator(cpu=True)
        accelerator.scaler = scaler
        members = [accelerator.prepare_optimizer(each) for each in members]
    elif library == "fabric":
        members = [Fabric(accelerator="cpu").setup_optimizers(each) for each in members]
    inspector = Inspector(skips=[1], factor=0.5)
    hook = LoopHook(members, [inspector], steps=3)
    for _ in hook.steps():
        scaler.scale(sum(weight.sum() for weight in weights)).backward()
        for optimizer in members:
            if library == "accelerate":
                optimizer.step()
            else:
                scaler.step(getattr(optimizer, "optimizer", optimizer))
            optimizer.zero_grad()
        if library != "accelerate":
            scaler.update()
        hook.step_end()
    assert inspector.norms == pytest.approx([2] * 3)
    assert torch.cat(weights).tolist() == pytest.approx([0.9] * 4)


@pytest.mark.parametrize("fused", [False, True])
def test_overflow_is_not_counted_as_an_update(fused):
    (weight,) = create_weights()
    scaler = torch.amp.GradScaler("cpu")
    optimizer = torch.optim.AdamW([weight], 0.1, fused=fused)
    inspector = Inspector()
    hook = LoopHook(optimizer, [inspector], steps=3)
    for step in hook.steps():
        optimizer.zero_grad()
        scaler.scale(weight.sum() * (math.inf if step == 1 else 1)).backward()
        scaler.step(optimizer)
        scaler.update()
        hook.step_end()
    assert inspector.counts == [1, 1, 2]


def test_handler_fires_after_the_scaler_skipped_each_optimizer_in_turn():
    weights = create_weights(2)
    members = [torch.optim.SGD([weight], 0.1) for weight in weights]
    inspector = Inspector()
    hook = LoopHook(members, [inspector], steps=2)
    for step in hook.steps():
        weights[step].grad = torch.ones(2)
        members[step].step()
        hook.step_end()
    assert len(inspector.norms) == 2


@pytest.mark.parametrize(
    ("create_optimizer", "expected"),
    [
        (partial(torch.optim.AdamW, fused=True), [True] * 4),
        (partial(torch.optim.SGD, momentum=0.9, fused=True), [False, False, True, True]),
        (torch.optim.AdamW, [False] * 4),
    ],
)
def test_device_flag_skips_exactly_or_is_refused(create_optimizer, expected):
    class Skipper(Inspector):
        def before_update(self, ctx):
            flag = torch.tensor(ctx.step in self.skips)
            accepted.append(ctx.session.skip_update_if(flag))
            return SKIP_UPDATE if flag and not accepted[-1] else None

    def train(skipper, gradients):
        (weight,) = create_weights()
        optimizer = create_optimizer([weight], lr=0.1)
        hook = LoopHook(optimizer, [skipper], steps=len(gradients))
        for step in hook.steps():
            weight.grad = torch.full((2,), gradients[step])
            optimizer.step()
            hook.step_end()
        assert not hasattr(optimizer, "found_inf")
        return weight.tolist(), skipper.counts[-1]

    accepted = []
    assert train(Skipper([0, 2]), [math.nan, 1.0, math.nan, 2.0]) == train(Skipper(), [1.0, 2.0])
    assert accepted[:4] == expected


def test_norm_covers_sparse_half_and_complex_gradients():
    embedding = torch.nn.Embedding(4, 1, sparse=True)
    half = torch.nn.Parameter(torch.zeros(4, dtype=torch.float16))
    complex_weight = torch.nn.Parameter(torch.zeros(1, dtype=torch.complex64))
    optimizer = torch.optim.SGD([embedding.weight, half, complex_weight, *create_weights()], 1.0)
    inspector = Inspector(factor=0.5)
    hook = LoopHook(optimizer, [inspector], steps=1)
    (1e4 * embedding(torch.tensor([1, 1, 1])).sum()).backward()
    half.grad = torch.full_like(half, 40000)
    complex_weight.grad = torch.tensor([3e4 + 4e4j])
    optimizer.step()
    hook.step_end()
    assert inspector.norms == pytest.approx([math.hypot(3e4, 8e4, 5e4)])
    assert (half[0].item(), embedding.weight.grad.to_dense()[1].item()) == (-20000, 15000)


def test_norm_is_computed_once_and_follows_scaling(monkeypatch):
    calls = []
    foreach_norm = torch._foreach_norm
    monkeypatch.setattr(torch, "_foreach_norm", lambda *a, **k: calls.append(1) or foreach_norm(*a, **k))
    weight = Weight()
    first = Inspector(factor=0.25)
    second = Inspector()
    hook = LoopHook(weight.optimizer, [first, second], steps=1)
    weight.train(hook, 1)
    assert (first.norms, second.norms, len(calls)) == ([1], [0.25], 1)
    with pytest.raises(RuntimeError, match="only in a callback's before_update"):
        hook.ctx.session.scale_gradients(0.5)


def test_numpy_gradient_arrays_are_not_modified():
    gradient = np.array([3.0, 4.0])
    weight = optimizers.Parameter(np.zeros(2))
    optimizer = optimizers.SGD([weight], 1.0)
    inspector = Inspector(skips=[0], factor=0.5)
    hook = LoopHook(optimizer, [inspector], steps=2)
    for _ in hook.steps():
        optimizer.step(lambda: setattr(weight, "grad", gradient))
        hook.step_end()
    assert (inspector.norms, weight.data.tolist(), gradient.tolist()) == ([5, 5], [-1.5, -2], [3, 4])


@pytest.mark.parametrize("is_compiled_first", [True, False])
def test_compiled_step_is_intercepted_without_recompiling(is_compiled_first):
    torch._dynamo.reset()
    counter = CompileCounter()
    compiled = Weight(torch.tensor(0.1), kind=torch.optim.AdamW)
    eager = Weight(0.1, kind=torch.optim.AdamW)
    update = torch.compile(compiled.optimizer.step, backend=counter)
    hook = LoopHook(compiled.optimizer, [LRScheduler(schedules.cosine()), Inspector([2])], steps=12)
    if not is_compiled_first:
        update = torch.compile(compiled.optimizer.step, backend=counter)
    frame_counts = []
    for _ in hook.steps():
        compiled.update(update)
        hook.step_end()
        frame_counts.append(counter.frame_count)
    eager.train(LoopHook(eager.optimizer, [LRScheduler(schedules.cosine()), Inspector([2])], steps=12), 12)
    assert compiled.moves == pytest.approx(eager.moves, rel=1e-4, abs=1e-8)
    assert 1 <= frame_counts[3] == frame_counts[-1] <= 2


def test_run_can_begin_inside_a_call_through_an_earlier_reference():
    weight = Weight()
    earlier_step = weight.optimizer.step
    history = History()
    hook = LoopHook(weight.optimizer, [LRScheduler(schedules.linear()), Inspector([1]), history], steps=4)
    for _ in range(3):
        weight.update(earlier_step)
        hook.step_end()
    assert weight.moves == pytest.approx([0.1, 0, 0.05])
    assert history.lr[:] == pytest.approx([0.1, 0.075, 0.05])


def test_optimizer_can_be_copied_while_intercepted():
    weight = Weight()
    inspector = Inspector()
    LoopHook(weight.optimizer, [inspector], steps=2).begin()
    copy.deepcopy(weight.optimizer).step()
    assert not inspector.norms


def test_one_shot_action_runs_before_the_next_update_only():
    weight = Weight()
    backend = create_session(weight.optimizer).backend.optimizer
    seen = []
    backend.call_before_next_update(lambda: seen.append(weight.weights[0].item()))
    backend.call_before_next_update(lambda: seen.append("cancelled"))()
    weight.update()
    weight.update()
    assert seen == [0] and "step" not in vars(weight.optimizer)


def create_deepspeed_optimizer():
    inner = Weight().optimizer
    return type("ZeroOptimizer", (), {"__module__": "deepspeed.runtime", "optimizer": inner})()


def create_hook_optimizer():
    weight = Weight()

    def update(_):
        weight.optimizer.step()
        weight.optimizer.zero_grad()

    weight.weights[0].register_post_accumulate_grad_hook(update)
    return weight.optimizer


def create_in_backward_optimizer():
    weight = Weight()
    _apply_optimizer_in_backward(torch.optim.SGD, weight.weights, {"lr": 0.1})
    return weight.optimizer


@pytest.mark.parametrize(
    ("create_optimizer", "message"),
    [
        (create_deepspeed_optimizer, "DeepSpeed keeps them"),
        (create_hook_optimizer, "inside the backward pass"),
        (create_in_backward_optimizer, "inside the backward pass"),
        (lambda: Weight(kind=torch.optim.Adam, capturable=True).optimizer, "CUDA graph"),
    ],
)
def test_inaccessible_gradients_are_rejected_at_begin(create_optimizer, message):
    with pytest.raises(ValueError, match=message):
        LoopHook(create_optimizer(), [Inspector()], steps=1).begin()


def test_capture_of_a_float_rate_is_rejected(monkeypatch):
    monkeypatch.setattr(cuda_graphs, "has_cuda_parameters", lambda parameters: True)
    scheduled = Weight()
    constant = Weight()
    hook = LoopHook(scheduled.optimizer, [LRScheduler(schedules.linear())], steps=4)
    other_hook = LoopHook(constant.optimizer, [], steps=4)
    scheduled.train(hook, 1)
    constant.train(other_hook, 1)
    monkeypatch.setattr(cuda_graphs, "is_capturing", lambda: True)
    with pytest.raises(ValueError, match=r"CUDA graph .* would freeze"):
        scheduled.update()
    constant.update()
    with pytest.raises(ValueError, match=r"CUDA graph .* would freeze"):
        other_hook.ctx.session.set_learning_rate(0.01)
    with pytest.raises(ValueError, match="CUDA graph, which freezes its momentum"):
        other_hook.ctx.session.set_hyperparameter("momentum", 0.5)
