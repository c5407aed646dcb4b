"""Reference results: runs with no callback and no fault, over a grid of peak learning rates."""

import math
import os
from functools import cache
from pathlib import Path
from statistics import mean

from joblib import Memory

GOOD_SCORE = 95
SELECTION_SEEDS = (0, 1)

_DEFAULT_CACHE = Path(__file__).resolve().parents[2] / "runs" / "quality"
_memory = Memory(os.environ.get("QUALITY_CACHE", _DEFAULT_CACHE), verbose=0)


@_memory.cache(ignore=["compute"])
def load_or_compute(key, compute):
    """The result of `compute()`, cached on disk under `key`. For runs that use no epochend callback."""
    return compute()


def compute_factor(step, steps):
    """A linear warm-up over a tenth of the run, then cosine decay."""
    warmup = steps // 10
    if step < warmup:
        return (step + 1) / warmup
    return (1 + math.cos(math.pi * (step - warmup) / (steps - warmup))) / 2


def compute_reduction(initial_loss, final_loss):
    """The decrease of the loss, or 0 for a run that diverged."""
    return initial_loss - final_loss if final_loss < initial_loss else 0.0


def train_plain(task, lr, seed, fault=None, rule=None):
    """The loss reduction of a run without epochend. `rule(parameters, loss)` returns False to skip."""
    network, optimizer = task.build(seed, lr)
    parameters = list(network.parameters())
    initial_loss = task.measure_loss(network)
    for step, (inputs, targets) in enumerate(task.sample_batches(seed, task.steps)):
        optimizer.param_groups[0]["lr"] = lr * compute_factor(step, task.steps)
        optimizer.zero_grad()
        if fault is None:
            loss = task.compute_loss(network(inputs), targets)
        else:
            loss = fault.compute_loss(task, network, inputs, targets, step)
        loss.backward()
        if rule is None or rule(parameters, loss):
            optimizer.step()
            if not math.isfinite(loss.item()):
                return 0.0
    return compute_reduction(initial_loss, task.measure_loss(network))


@cache
def get_baseline(task, lr, seed):
    """The loss reduction of the run with no guard and no fault."""
    return load_or_compute(("baseline", task.name, lr, seed), lambda: train_plain(task, lr, seed))


@cache
def search_grid(task):
    """The loss reduction at each rate for seed 0. The grid grows each way until it passes the good rates."""
    density = task.rates_per_decade

    def evaluate(index):
        return get_baseline(task, 10 ** (index / density), 0)

    reductions = {index: evaluate(index) for index in range(-2 * density - 1, -2 * density + 2)}
    for find_edge, direction in ((max, 1), (min, -1)):
        while abs(index := find_edge(reductions)) < 9 * density:
            best = max(reductions.values())
            is_past_best = max(reductions[index], reductions[index - direction]) < 0.95 * best
            if is_past_best or (direction > 0 and not best):
                break
            reductions[index + direction] = evaluate(index + direction)
    return {10 ** (index / density): reductions[index] for index in sorted(reductions)}


def get_candidate_rates(task):
    """The three best rates of the grid."""
    reductions = search_grid(task)
    return sorted(reductions, key=reductions.get)[-3:]


def get_best_rate(task):
    """The candidate with the largest mean loss reduction."""
    return max(
        get_candidate_rates(task),
        key=lambda lr: mean(get_baseline(task, lr, seed) for seed in SELECTION_SEEDS),
    )


def compute_score(task, reduction, seed):
    """`reduction` in points: 100 is the best candidate's, for the same initial weights and batches."""
    return 100 * reduction / max(get_baseline(task, lr, seed) for lr in get_candidate_rates(task))
