"""The values of an `LRFinder(apply=True)` sweep do not count as results of the run."""

import math

import pytest
from hosts import cosine, rates, run

from epochend.callbacks import (
    Checkpoint,
    EarlyStopping,
    History,
    LRFinder,
    LRScheduler,
    preview,
)
from epochend.callbacks.cli.run_summary import summarize_run
from epochend.core import schedules

SWEEP_END = 20


@pytest.mark.parametrize("kill_at", [None, 2])
def test_epoch_mean_with_sweep_steps_is_not_the_best_loss(kill_at):
    """The sweep ends 4 steps before the end of epoch 2. `kill_at` counts the updates after it."""
    steps = []

    def create_callbacks():
        return [LRFinder(SWEEP_END, apply=True), EarlyStopping("loss", 1), Checkpoint("run", "1 step")]

    def compute_loss(update_count, batch_index):
        steps.append(len(steps))
        if kill_at is not None and len(steps) == SWEEP_END + kill_at:
            raise InterruptedError
        return 0.5 if len(steps) <= SWEEP_END else 40 / len(steps)

    job = {"epochs": 6, "batches": 8, "loss": compute_loss}
    if kill_at is not None:
        with pytest.raises(InterruptedError):
            run("numpy", create_callbacks(), **job)
    history = History()
    run("numpy", [*create_callbacks(), history], resume=Checkpoint.latest("run"), **job)
    assert history.status == "finished"


def test_best_value_and_picture_exclude_the_sweep():
    values = iter([0.1, 0.2, 3.0, 1.0, 2.0])
    history = History("history.jsonl")
    callbacks = [LRFinder(SWEEP_END, apply=True), EarlyStopping("val_loss"), history]
    run("numpy", callbacks, epochs=5, batches=8, val=lambda update_count: next(values))
    assert summarize_run("history.jsonl").best == ("val_loss", "min", 1.0, 32)
    assert max(history.lr) > 1
    _, rate_axes, metric_axes = history.plot().axes
    assert set(rate_axes.lines[0].get_ydata()) == {0.1}
    assert list(metric_axes.lines[0].get_xdata()) == [24, 32, 40]


def test_preview_has_no_rates_in_the_sweep_and_lays_the_schedule_over_the_rest():
    callbacks = [LRFinder(SWEEP_END, apply=True), LRScheduler(schedules.cosine())]
    history = preview(callbacks, lr=0.1, steps=50)
    assert all(map(math.isnan, history.lr[:SWEEP_END]))
    assert history.lr[SWEEP_END:] == rates(0.1 * cosine(step, 30) for step in range(30))


def test_previewed_sweep_takes_at_most_half_of_a_length_in_tokens():
    history = preview([LRFinder(apply=True)], lr=0.1, length="600 tokens", tokens_per_step=10)
    assert [math.isnan(rate) for rate in history.lr] == [True] * 30 + [False] * 30
