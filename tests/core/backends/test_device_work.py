"""Counts the device reads of a step, and the compilations of a compiled step."""

import pytest
import torch
from hosts import cosine, rates
from one_weight import Weight
from torch._dynamo.testing import CompileCounter
from torch.overrides import TorchFunctionMode

from epochend.callbacks import (
    Checkpoint,
    EarlyStopping,
    History,
    LoopHook,
    LRScheduler,
    ParamScheduler,
    ReduceOnPlateau,
    StopOnNaN,
)
from epochend.core import schedules


class DeviceTensor(torch.Tensor):
    """Simulates a tensor on a device, since the session reads only plain CPU tensors immediately."""


class ReadCounter(TorchFunctionMode):
    """Counts the calls that would wait for a device."""

    count = 0

    def __torch_function__(self, function, types, args=(), kwargs=None):
        blocking_names = ("item", "tolist", "cpu", "numpy", "__float__", "__int__", "__bool__")
        self.count += getattr(function, "__name__", "") in blocking_names
        return function(*args, **(kwargs or {}))


@pytest.mark.parametrize(
    ("callbacks", "read_count"),
    [
        ([], 0),
        ([History(), ReduceOnPlateau("val_loss"), EarlyStopping("val_loss")], 512 // 256),
        ([ReduceOnPlateau("val_loss"), ParamScheduler("beta1", schedules.ramp(0.8, 0.9, "100%"))], 0),
        ([ReduceOnPlateau("loss")], 512 // 256),
        ([StopOnNaN()], 512 // 50),
    ],
)
def test_reads_in_512_steps(callbacks, read_count):
    weight = Weight(torch.tensor(0.1), kind=torch.optim.AdamW)
    loss = torch.ones(()).as_subclass(DeviceTensor)
    hook = LoopHook(weight.optimizer, [LRScheduler(schedules.cosine(warmup="5%")), *callbacks], steps=512)
    hook.begin()
    with ReadCounter() as counter:
        for _ in range(512):
            hook.step_end(loss, tokens=loss)
    assert counter.count == read_count


def test_tensor_rate_is_filled_in_place_also_after_a_load():
    rate = torch.tensor(0.1, dtype=torch.float64)
    weight = Weight(rate)
    hook = LoopHook(weight.optimizer, [LRScheduler(schedules.linear())], steps=4)
    weight.train(hook, 2)
    weight.optimizer.load_state_dict(weight.optimizer.state_dict())
    weight.add()
    assert weight.train(hook, 1) == [rates([0.05, 0.05])]
    assert weight.optimizer.param_groups[0]["lr"] is rate


def test_float32_rate_is_read_as_its_shortest_decimal(caplog):
    weight = Weight(torch.tensor(0.1))
    history = History()
    weight.train(LoopHook(weight.optimizer, [LRScheduler(schedules.cosine()), history], steps=9), 9)
    assert history.lr[:] == rates(0.1 * cosine(step, 9) for step in range(9))
    assert weight.moves == pytest.approx(history.lr[:], rel=1e-6)
    assert not caplog.messages


@pytest.mark.parametrize(
    "callbacks",
    [
        [
            LRScheduler(schedules.cosine(warmup="3 steps")),
            ParamScheduler("beta1", schedules.ramp(0.8, 0.9, "100%")),
            History(),
        ],
        [LRScheduler(schedules.get("OneCycleLR", max_lr=0.1, total_steps=12, interval="step"))],
    ],
    ids=["cosine and beta1", "one-cycle"],
)
def test_compiled_step_compiles_once(callbacks):
    torch._dynamo.reset()
    compiled, eager = (Weight(lr, kind=torch.optim.AdamW) for lr in (torch.tensor(0.1), 0.1))
    counter = CompileCounter()
    for weight, step in ((compiled, torch.compile(compiled.optimizer.step, backend=counter)), (eager, None)):
        hook = LoopHook(weight.optimizer, callbacks, steps=12)
        for _ in hook.steps():
            weight.update(step)
            hook.step_end()
    assert counter.frame_count == 1
    assert compiled.moves == pytest.approx(eager.moves, rel=1e-4, abs=1e-8)


@pytest.mark.parametrize("lr", [0.1, torch.tensor(0.1)], ids=["float", "tensor in host memory"])
@pytest.mark.parametrize(
    "callback",
    [
        LRScheduler(schedules.cosine()),
        ReduceOnPlateau("loss"),
        ParamScheduler("weight_decay", schedules.ramp(0.1, 0.2, "100%")),
        ParamScheduler("beta1", schedules.ramp(0.8, 0.9, "100%")),
    ],
)
def test_values_that_a_cuda_graph_would_freeze_are_rejected(callback, lr):
    optimizer = Weight(lr, kind=torch.optim.AdamW, capturable=True).optimizer
    with pytest.raises(ValueError, match="a CUDA graph would freeze"):
        LoopHook(optimizer, [callback], epochs=1, steps_per_epoch=9).begin()
    LoopHook(optimizer, [History()], steps=9).begin()


@pytest.mark.parametrize("name", ["Adam", "NAdam", "RMSprop"])
def test_capturable_optimizer_keeps_its_tensors_through_a_restore_and_a_resume(name):
    def create_weight():
        weight = Weight(kind=getattr(torch.optim, name))
        weight.optimizer.defaults["capturable"] = True  # the groups' flag would need a device
        return weight

    def get_tensors(weight):
        return list(weight.optimizer.state[weight.weights[0]].values())

    first = create_weight()
    second = create_weight()
    hook = LoopHook(first.optimizer, [Checkpoint("run", "2 steps")], steps=9)
    empty = hook.ctx.session.snapshot()
    moves = first.train(hook, 3)
    original_tensors = get_tensors(first)
    hook.ctx.session.restore(empty)
    first.update()
    assert first.moves[-1] == moves[0] and list(map(id, get_tensors(first))) == list(
        map(id, original_tensors)
    )
    second.update()
    original_tensors = get_tensors(second)
    resumed = LoopHook(second.optimizer, [], steps=9, resume=Checkpoint.latest("run"))
    assert second.train(resumed, 1) == moves[2:] and list(map(id, get_tensors(second))) == list(
        map(id, original_tensors)
    )
