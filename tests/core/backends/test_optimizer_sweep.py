"""Every optimizer of torch, timm and schedulefree: a curve, a resume, the finder and a rollback."""

import math
from functools import partial

import prodigyopt
import pytest
import schedulefree
import timm.optim
import torch
from hosts import cosine
from timm.optim.kron import Kron

from epochend.callbacks import Checkpoint, LoopHook, LRFinder, LRScheduler, Rollback
from epochend.core import schedules

RATE = 0.01
STEP_COUNT = 8
REJECTED = ("Rprop", "ASGD")
UNTESTED = ("SparseAdam", "Optimizer")


def list_classes(module):
    classes = {value for value in vars(module).values() if isinstance(value, type)}
    return sorted((each for each in classes if issubclass(each, torch.optim.Optimizer)), key=repr)


def create_kron(parameters, lr):
    """Kron compiles its helper functions, which would take seconds."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(torch, "compile", lambda function, **_: function)
        return Kron(parameters, lr, preconditioner_update_probability=0.5, deterministic=True)


FACTORIES = {
    f"{each.__module__.partition('.')[0]}.{each.__name__}": each
    for module in (torch.optim, timm.optim, schedulefree)
    for each in list_classes(module)
    if each.__name__ not in (*REJECTED, *UNTESTED)
} | {
    "torch.SGD": partial(torch.optim.SGD, momentum=0.9),
    "torch.LBFGS": partial(torch.optim.LBFGS, max_iter=2),
    "timm.Kron": create_kron,
    "timm.Lookahead": lambda parameters, lr: timm.optim.Lookahead(torch.optim.Adam(parameters, lr), k=3),
    "Prodigy": lambda parameters, lr: prodigyopt.Prodigy(parameters, lr, d0=0.1),
    "ScheduleFreeWrapper": lambda parameters, lr: schedulefree.ScheduleFreeWrapper(
        torch.optim.SGD(parameters, lr, 0.5)
    ),
}
every_optimizer = pytest.mark.parametrize("name", FACTORIES)


class Job:
    """A linear regression whose data depend only on the step."""

    def __init__(self, name):
        torch.manual_seed(0)
        self.model = torch.nn.Linear(3, 2, bias=False)
        self.optimizer = FACTORIES[name](list(self.model.parameters()), lr=RATE)
        getattr(self.optimizer, "train", lambda: None)()

    def update(self, step, scale=1.0):
        inputs = (torch.arange(12.0) * (step + 1)).sin().reshape(4, 3)
        losses = []

        def closure():
            self.model.zero_grad()
            with torch.enable_grad():
                losses.append(scale * (self.model(inputs) - inputs[:, :2]).pow(2).mean())
                is_second_order = getattr(self.optimizer, "is_second_order", False)
                (self.model.weight.grad,) = torch.autograd.grad(
                    losses[-1], self.model.weight, create_graph=is_second_order
                )
            return losses[-1]

        self.optimizer.step(closure)
        return losses[0].detach()

    def train(self, callbacks, steps=STEP_COUNT, nan_step=None, **options):
        hook = LoopHook(self.optimizer, callbacks, steps=steps, model=self.model, **options)
        for step in hook.steps():
            hook.step_end(self.update(step, math.nan if step == nan_step else 1.0))
        return self.model.weight.tolist()


@every_optimizer
def test_curve_and_resume_equal_rates_written_by_hand(name):
    job = Job(name)
    for step in range(STEP_COUNT):
        job.optimizer.param_groups[0]["lr"] = RATE * cosine(step, STEP_COUNT)
        job.update(step)
    whole = Job(name).train([LRScheduler(schedules.cosine()), Checkpoint("run", "5 steps")])
    torch.testing.assert_close(torch.tensor(whole), job.model.weight.detach())
    Checkpoint.latest("run").unlink()
    assert Job(name).train([LRScheduler(schedules.cosine())], resume=Checkpoint.latest("run")) == whole


@every_optimizer
def test_finder_leaves_no_trace(name):
    job = Job(name)
    job.train([], 2)
    job.train([LRFinder(20, min_lr=1e-4, max_lr=1)], 20)
    expected = Job(name)
    expected.train([], 2)
    assert job.train([]) == expected.train([])


@every_optimizer
def test_snapshot_undoes_a_nan_update(name):
    def train(is_disturbed):
        job = Job(name)
        session = LoopHook(job.optimizer, [], model=job.model).ctx.session
        for step in range(5):
            if is_disturbed and step in (0, 2):
                snapshot = session.snapshot()
                job.update(step + 1)
                job.update(step, math.nan)
                session.restore(snapshot)
            job.update(step)
        return job.model.weight.tolist()

    assert train(is_disturbed=True) == train(is_disturbed=False)


@every_optimizer
def test_rollback_recovers_from_a_nan_batch(name):
    job = Job(name)
    weights = job.train([Rollback()], 12, nan_step=6)
    assert not LoopHook(job.optimizer, [], model=job.model).ctx.session.has_nonfinite_state()
    assert job.train([], 2) != weights


@pytest.mark.parametrize("name", ["schedulefree.AdamWScheduleFree", "ScheduleFreeWrapper"])
def test_snapshot_from_evaluation_mode_is_restored_in_training_mode(name):
    job = Job(name)
    expected = job.train([], 3)
    session = LoopHook(job.optimizer, [], model=job.model).ctx.session
    job.optimizer.eval()
    snapshot = session.snapshot()
    job.optimizer.train()
    job.update(3)
    session.restore(snapshot)
    torch.testing.assert_close(job.model.weight.detach(), torch.tensor(expected))
    job.update(3)


def test_restore_keeps_hyperparameters():
    job = Job("Prodigy")
    session = LoopHook(job.optimizer, [], model=job.model).ctx.session
    snapshot = session.snapshot()
    job.update(0)
    session.set_hyperparameter("weight_decay", 0.5)
    session.restore(snapshot)
    group = job.optimizer.param_groups[0]
    assert (group["k"], group["weight_decay"]) == (0, 0.5)
