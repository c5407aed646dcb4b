"""A scheduled step under `LoopHook`, beside the schedulers that a torch loop would otherwise call.

No job calls the optimizer, whose cost is the same on both sides.
"""

import warnings
from functools import partial
from time import perf_counter

import torch
from timing import compare, show
from timm.scheduler import CosineLRScheduler
from torch.optim import lr_scheduler
from transformers import get_cosine_schedule_with_warmup

from epochend.callbacks import EarlyStopping, History, LoopHook, LRScheduler, ReduceOnPlateau, TorchScheduler
from epochend.core import schedules

LOSS = torch.tensor(1.0, requires_grad=True) * 1
warnings.filterwarnings("ignore", "Detected call of `lr_scheduler.step")


def create_optimizer(groups, lr=0.1):
    param_groups = [
        {"params": torch.nn.Parameter(torch.zeros(1)), "lr": lr * 0.999**i} for i in range(groups)
    ]
    return torch.optim.SGD(param_groups, lr)


def create_curve():
    return [LRScheduler(schedules.cosine(warmup="5%"))]


def create_four_callbacks():
    return [*create_curve(), ReduceOnPlateau("val_loss"), EarlyStopping("val_loss", 100), History()]


def create_nested_curve(depth=20):
    """Sequences inside sequences, with a product at every fourth level."""
    schedule = schedules.cosine(length="4%")
    for level in range(depth):
        schedule = schedules.sequence(schedule, schedules.linear(length="4%", final=0.5))
        schedule = schedule * schedules.constant(length="4%") if level % 4 == 3 else schedule
    return [LRScheduler(schedules.sequence(schedule, schedules.cosine()))]


def time_step_end(callbacks, groups, steps, lr=0.1, **counts):
    """`step_end` in the place of `scheduler.step()`."""
    hook = LoopHook(create_optimizer(groups, lr), callbacks(), steps=steps + 2)
    hook.step_end(LOSS, **counts)
    start = perf_counter()
    if counts:
        for _ in range(steps):
            hook.step_end(LOSS, tokens=counts["tokens"])
    else:
        for _ in range(steps):
            hook.step_end(LOSS)
    seconds = perf_counter() - start
    hook.close()
    return seconds


def time_batches(callbacks, groups, steps):
    hook = LoopHook(create_optimizer(groups), callbacks(), epochs=2, steps_per_epoch=steps)
    for _ in hook.epochs():
        start = perf_counter()
        for _ in hook.batches(range(steps)):
            hook.step_end(LOSS)
        return perf_counter() - start


def time_steps(callbacks, groups, steps):
    hook = LoopHook(create_optimizer(groups), callbacks(), steps=steps + 1)
    iterator = hook.steps()
    next(iterator)
    hook.step_end(LOSS)
    start = perf_counter()
    for _ in iterator:
        hook.step_end(LOSS)
    return perf_counter() - start


def time_torch_scheduler_object(groups, steps):
    return time_scheduler(
        TorchScheduler(create_optimizer(groups), schedules.cosine(warmup="5%"), steps=steps), steps
    )


def time_two_optimizers(groups, steps):
    hook = LoopHook([create_optimizer(groups), create_optimizer(groups)], create_curve(), steps=steps + 1)
    hook.step_end(LOSS)
    start = perf_counter()
    for _ in range(steps):
        hook.step_end(LOSS)
    return perf_counter() - start


def time_two_sequential_lrs(groups, steps):
    return time_sequential_lr(groups, steps) + time_sequential_lr(groups, steps)


def time_scheduler(scheduler, steps):
    start = perf_counter()
    for _ in range(steps):
        scheduler.step()
    return perf_counter() - start


def time_sequential_lr(groups, steps, lr=0.1):
    optimizer, warmup = create_optimizer(groups, lr), steps // 20
    phases = [
        lr_scheduler.LinearLR(optimizer, 0.01, 1, warmup),
        lr_scheduler.CosineAnnealingLR(optimizer, steps - warmup),
    ]
    return time_scheduler(lr_scheduler.SequentialLR(optimizer, phases, [warmup]), steps)


def time_chained_scheduler(groups, steps):
    optimizer = create_optimizer(groups)
    return time_scheduler(
        lr_scheduler.ChainedScheduler([lr_scheduler.CosineAnnealingLR(optimizer, steps) for _ in range(20)]),
        steps,
    )


def time_transformers(groups, steps):
    return time_scheduler(
        get_cosine_schedule_with_warmup(create_optimizer(groups), steps // 20, steps), steps
    )


def time_timm(groups, steps):
    scheduler = CosineLRScheduler(create_optimizer(groups), steps, warmup_t=steps // 20, t_in_epochs=False)
    start = perf_counter()
    for step in range(steps):
        scheduler.step_update(step)
    return perf_counter() - start


def measure_row(
    work, job, target, groups=1, steps=None, peer=time_sequential_lr, name="torch SequentialLR", rounds=15
):
    steps = steps or max(200, 20_000 // groups)
    work = f"{work}, {groups:,} group{'s' * (groups > 1)}"
    own_job, peer_job = partial(job, groups, steps), partial(peer, groups, steps)
    return compare(work, own_job, name, peer_job, count=steps, target=target, rounds=rounds)


def rows():
    plain = partial(time_step_end, create_curve)
    for groups in (1, 2, 10, 200, 1000):
        yield measure_row("warm-up and cosine", plain, 0.5, groups)
    for groups in (1, 200):
        yield measure_row(
            "warm-up and cosine", plain, 0.5, groups, peer=time_transformers, name="transformers"
        )
        yield measure_row("warm-up and cosine", plain, 0.7, groups, peer=time_timm, name="timm")
    yield measure_row("the same through batches()", partial(time_batches, create_curve), 0.5)
    yield measure_row("the same through steps()", partial(time_steps, create_curve), 0.5)
    for groups in (1, 200):
        yield measure_row("TorchScheduler.step()", time_torch_scheduler_object, 0.5, groups)
        yield measure_row(
            "two optimizers",
            time_two_optimizers,
            0.5,
            groups,
            peer=time_two_sequential_lrs,
            name="two SequentialLR",
        )
    yield measure_row("a run of 1,000 steps", plain, 0.5, steps=1000)
    yield measure_row("a run of 2 million steps", plain, 0.5, steps=2 * 10**6, rounds=3)
    for groups in (1, 50):
        tensor = {"lr": torch.tensor(0.1)}
        yield measure_row(
            "tensor rates", partial(plain, **tensor), 0.5, groups, 2000, partial(time_sequential_lr, **tensor)
        )
    in_tokens = partial(
        time_step_end, lambda: [LRScheduler(schedules.cosine(warmup="1K tokens", length="1B tokens"))]
    )
    yield measure_row("a curve in tokens", partial(in_tokens, tokens=100), 0.5)
    yield measure_row("a curve nested 20 deep", partial(time_step_end, create_nested_curve), 0.5)
    twenty = partial(time_step_end, lambda: [create_curve()[0] for _ in range(20)])
    yield measure_row(
        "20 schedules multiplied", twenty, 0.5, 1, 2000, time_chained_scheduler, "torch ChainedScheduler"
    )
    for groups in (2, 200):
        chosen = partial(time_step_end, lambda: [LRScheduler(schedules.cosine(warmup="5%"), groups=[0])])
        yield measure_row("a curve for one group", chosen, 0.5, groups)
    for groups in (1, 200):
        yield measure_row(
            "curve, plateau, early stop and history", partial(time_step_end, create_four_callbacks), 1, groups
        )


if __name__ == "__main__":
    show(rows())
