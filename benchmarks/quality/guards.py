"""Runs with an injected fault, under GradientGuard and Rollback and under the peers' rules."""

from functools import partial

from baselines import (
    compute_reduction,
    compute_score,
    get_baseline,
    get_best_rate,
    load_or_compute,
    train_plain,
)
from faults import FAULT_NAMES, create_fault
from peer_rules import FixedClipping, SkipStep, ZClip

from epochend.callbacks import GradientGuard, LoopHook, LRScheduler, Rollback
from epochend.core import TrainingAborted, schedules

CONDITIONS = ("No fault", *FAULT_NAMES)
MAX_SCORE_DROP = 3
PEERS = {
    "Clipping to 1, skipping NaN": FixedClipping,
    "ZClip": ZClip,
    "Skip-step": SkipStep,
    "No guard": lambda: None,
}


def train_with_callbacks(task, lr, seed, callbacks, fault=None, extra_steps=0):
    """The loss reduction of a run with `callbacks` and the schedule of the baselines. 0 if it aborts."""
    network, optimizer = task.build(seed, lr)
    initial_loss = task.measure_loss(network)
    scheduler = LRScheduler(schedules.cosine(warmup=f"{task.steps // 10} steps"))
    batches = task.sample_batches(seed, task.steps + extra_steps)
    hook = LoopHook(optimizer, [scheduler, *callbacks], steps=len(batches), model=network)
    try:
        for step in hook.steps():
            inputs, targets = batches[step]
            optimizer.zero_grad()
            if fault is None:
                loss = task.compute_loss(network(inputs), targets)
            else:
                loss = fault.compute_loss(task, network, inputs, targets, step)
            loss.backward()
            optimizer.step()
            hook.step_end(loss)
    except TrainingAborted:
        return 0.0
    return compute_reduction(initial_loss, task.measure_loss(network))


def train_with_peer(task, seed, peer, condition):
    lr = get_best_rate(task)
    fault = create_fault(condition, task, seed)
    rule = PEERS[peer]()
    if fault is None and rule is None:
        return get_baseline(task, lr, seed)
    return load_or_compute(
        (peer, condition, task.name, lr, seed), lambda: train_plain(task, lr, seed, fault, rule)
    )


def compute_score_change(task, reduction, seed):
    """The points gained against the run with no fault and no guard."""
    return compute_score(task, reduction - get_baseline(task, get_best_rate(task), seed), seed)


def measure_peer(peer, task, seed, condition):
    return compute_score_change(task, train_with_peer(task, seed, peer, condition), seed)


def measure_callbacks(classes, task, seed, condition):
    callbacks = [callback_class() for callback_class in classes]
    fault = create_fault(condition, task, seed)
    return compute_score_change(
        task, train_with_callbacks(task, get_best_rate(task), seed, callbacks, fault), seed
    )


OUR_METHODS = {"`GradientGuard()`, `Rollback()`": partial(measure_callbacks, [GradientGuard, Rollback])}
PEER_METHODS = {peer: partial(measure_peer, peer) for peer in PEERS}
