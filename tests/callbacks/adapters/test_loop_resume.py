"""A hand-written loop with checkpoints of its own: at any on_save_point, and loaded in any order."""

import copy
import io
import itertools
import json
import random
from pathlib import Path

import numpy as np
import pytest
import reference_job
import torch
from hosts import Killed, cosine, rates
from one_weight import Weight
from torch.utils.data import DataLoader, TensorDataset

from epochend.callbacks import Checkpoint, LoopHook, LRScheduler
from epochend.core import LambdaCallback, schedules
from epochend.core.callback import EVENTS

ORDERS = ["optimizer, make, hook", "make, optimizer, hook", "make, hook, optimizer", "make, hook"]


def create_run(saved=None, order=ORDERS[0], lr=0.1, callbacks=reference_job.callbacks, **length):
    weight = Weight(lr)
    hook = None
    for action in order.split(", "):
        if action == "make":
            hook = LoopHook(weight.optimizer, callbacks(), **(length or {"epochs": 10, "steps_per_epoch": 3}))
        elif saved is not None:
            (hook if action == "hook" else weight.optimizer).load_state_dict(copy.deepcopy(saved[action]))
    return weight, hook


def save_state(weight, hook):
    """Return the state after a round trip through json and a weights-only load."""
    file = io.BytesIO()
    state = json.loads(json.dumps(hook.state_dict(), allow_nan=False))
    torch.save({"hook": state, "optimizer": weight.optimizer.state_dict(), "done": len(weight.moves)}, file)
    return torch.load(io.BytesIO(file.getvalue()), weights_only=True)


def loop_with_generators(weight, hook, on_save_point):
    for epoch in hook.epochs():
        on_save_point()
        for _ in hook.batches(range(3)):
            on_save_point()
            weight.update()
            hook.step_end(1.0)
            on_save_point()
        on_save_point()
        hook.eval_end({"val_loss": reference_job.VALUES[epoch]})
        on_save_point()


def loop_with_events(weight, hook, on_save_point):
    hook.begin()
    while not hook.should_stop:
        epoch = hook.epoch
        on_save_point()
        hook.epoch_begin()
        while hook.step < 3 * (epoch + 1):
            hook.step_begin()
            on_save_point()
            weight.update()
            hook.step_end(1.0)
            on_save_point()
        hook.eval_end({"val_loss": reference_job.VALUES[epoch]})
        on_save_point()
        hook.epoch_end()
    hook.end()


@pytest.mark.parametrize("order", ORDERS)
@pytest.mark.parametrize("loop", [loop_with_generators, loop_with_events])
def test_saved_at_any_point_and_loaded_in_any_order(loop, order, caplog):
    weight, hook = create_run()
    states = [save_state(weight, hook)]
    loop(weight, hook, lambda: states.append(save_state(weight, hook)))
    assert weight.moves == rates(reference_job.expected())
    for saved in [*states, save_state(weight, hook)]:
        resumed, resumed_hook = create_run(saved, order)
        loop(resumed, resumed_hook, lambda: None)
        assert resumed.moves == rates(reference_job.expected()[saved["done"] :]), saved["hook"]["position"]
    assert not caplog.messages


@pytest.mark.parametrize("event", EVENTS)
@pytest.mark.parametrize("index", [0, 2, 4])
def test_saved_inside_any_hook(event, index):
    states = []

    def callbacks(keep=lambda ctx: states.append(save_state(weight, hook))):
        given = reference_job.callbacks()
        return [*given[:index], LambdaCallback(**{event: keep}), *given[index:]]

    weight, hook = create_run(callbacks=callbacks)
    loop_with_generators(weight, hook, lambda: None)
    for saved in states:
        resumed, resumed_hook = create_run(saved, callbacks=lambda: callbacks(lambda ctx: None))
        loop_with_generators(resumed, resumed_hook, lambda: None)
        assert resumed.moves == rates(reference_job.expected()[saved["done"] :]), saved["hook"]["position"]


@pytest.mark.parametrize("order", ORDERS)
def test_a_new_rate_in_any_load_order(order, caplog):
    options = {"callbacks": lambda: [LRScheduler(schedules.cosine())], "steps": 10}
    weight, hook = create_run(**options)
    weight.train(hook, 5)
    resumed, resumed_hook = create_run(save_state(weight, hook), order, lr=0.01, **options)
    assert resumed.train(resumed_hook, 5) == rates(0.01 * cosine(step, 10) for step in range(5, 10))
    assert ["from 0.1 to 0.01" in message for message in caplog.messages] == [True]


def test_a_rate_that_may_be_a_checkpoints_is_not_taken_as_new(caplog):
    def create_hook(weight, **options):
        return LoopHook(weight.optimizer, [LRScheduler(schedules.linear())], steps=10, **options)

    weight = Weight(0.1, 0.01, default=1.0)
    hook = create_hook(weight)
    weight.train(hook, 2)
    older = copy.deepcopy(weight.optimizer.state_dict())
    weight.train(hook, 3)
    for options, rate in (({}, 0.05), ({"lr": 0.2}, 0.1)):
        resumed = Weight(0.1, 0.01, default=1.0)
        resumed.optimizer.load_state_dict(copy.deepcopy(older))
        resumed_hook = create_hook(resumed, **options)
        resumed_hook.load_state_dict(hook.state_dict())
        assert resumed.train(resumed_hook, 1) == [rates([rate, rate / 10])]
    assert "give the adapter lr=" in caplog.messages[0]


@pytest.mark.parametrize("order", ["hook", "hook, optimizer", "optimizer, hook"])
def test_a_hook_can_load_an_earlier_state(order, caplog):
    weight, hook = create_run(callbacks=lambda: [LRScheduler(schedules.linear())], steps=10)
    weight.train(hook, 2)
    saved = save_state(weight, hook)
    weight.train(hook, 5)
    for part in order.split(", "):
        (hook if part == "hook" else weight.optimizer).load_state_dict(saved[part])
    assert weight.train(hook, 2) == rates([0.08, 0.07])
    assert not caplog.messages


def create_plain_loader(data):
    return DataLoader(data, 4, shuffle=True), {}


def create_seeded_loader(data):
    return DataLoader(data, 4, shuffle=True, generator=torch.Generator().manual_seed(1)), {}


class StatefulLoader:
    """A loader that saves its own order and position."""

    def __init__(self, data):
        self.data = data
        self.remaining = []

    def __len__(self):
        return 3

    def __iter__(self):
        self.remaining = self.remaining or torch.randperm(12).reshape(3, 4).tolist()
        while self.remaining:
            yield self.data[self.remaining.pop()]

    def state_dict(self):
        return {"remaining": list(self.remaining)}

    def load_state_dict(self, state):
        self.remaining = list(state["remaining"])


def create_stateful_loader(data):
    return (loader := StatefulLoader(data)), {"loader": loader}


def run_with_noise(create_loader, callbacks=(), resume=None, seed=0, kill_at=None):
    """Adam, dropout, a scaler, shuffling, and noise from all three generators."""
    data = TensorDataset(torch.linspace(-1, 1, 24).reshape(12, 2), torch.linspace(0, 1, 12))
    for seeder in (torch.manual_seed, np.random.seed, random.seed):
        seeder(seed)
    net = torch.nn.Sequential(torch.nn.Linear(2, 8), torch.nn.Dropout(0.3), torch.nn.Linear(8, 1))
    optimizer = torch.optim.Adam(net.parameters(), 0.05)
    scaler = torch.amp.GradScaler("cpu", growth_interval=2)
    (loader, state) = create_loader(data)
    hook = LoopHook(
        optimizer,
        [LRScheduler(schedules.cosine(warmup="2 steps")), *callbacks],
        epochs=3,
        steps_per_epoch=3,
        model=net,
        state={"scaler": scaler, **state},
        resume=resume,
    )
    for _ in hook.epochs():
        for x, y in hook.batches(loader):
            if hook.step == kill_at:
                raise Killed
            loss = (net(x + np.random.rand() + random.random()).squeeze() - y).square().mean()
            optimizer.zero_grad()
            scaler.scale(loss).backward()
            scaler.step(optimizer)
            scaler.update()
            hook.step_end(loss)
        hook.eval_end({"val_loss": torch.rand(())})
    return [each.tolist() for each in net.parameters()], scaler.get_scale()


@pytest.mark.parametrize("create_loader", [create_plain_loader, create_seeded_loader, create_stateful_loader])
def test_the_final_weights_are_identical_from_every_checkpoint(create_loader):
    expected = run_with_noise(create_loader, [Checkpoint("run", "1 step", keep=None)])
    assert expected == run_with_noise(create_loader)
    files = sorted(Path("run").iterdir())
    assert len(files) == 9
    for path in files:
        assert run_with_noise(create_loader, resume=path, seed=7) == expected, path.name
    for kill_at in range(1, 9):
        with pytest.raises(Killed):
            run_with_noise(
                create_loader, [Checkpoint("chain", "1 step")], Checkpoint.latest("chain"), 0, kill_at
            )
    assert run_with_noise(create_loader, resume=Checkpoint.latest("chain"), seed=7) == expected


@pytest.mark.parametrize("style", ["steps", "batches", "step_end"])
def test_step_only_loops_resume_from_each_checkpoint(style):
    def run_script(kill_at=None):
        weight = Weight()
        callbacks = [LRScheduler(schedules.linear()), Checkpoint("run", "1 step")]
        hook = LoopHook(weight.optimizer, callbacks, steps=6, resume=Checkpoint.latest("run"))
        iterables = {
            "steps": hook.steps(),
            "batches": hook.batches(itertools.count()),
            "step_end": range(hook.step, 6),
        }
        for step in iterables[style]:
            if step == kill_at:
                break
            assert step == hook.step
            weight.update()
            hook.step_end()
        return weight.moves

    assert [move for kill_at in (1, 2, 5, None, None) for move in run_script(kill_at)] == rates(
        0.1 * (1 - step / 6) for step in range(6)
    )
