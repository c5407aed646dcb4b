"""A time budget ends a run within a step of its deadline, annealed."""

import random

import numpy as np
import pytest
from hosts import cosine, every_host, rates, run
from operating import Clock, compute_anneal_rates, get_causes, get_saved_step, inject_actions

from epochend.callbacks import (
    Checkpoint,
    History,
    LoopHook,
    LRScheduler,
    Steering,
    TimeBudget,
    from_config,
    to_config,
)
from epochend.core import optimizers, schedules


def run_timed(host, callbacks, step=1.0, validation=None, **job):
    clock = Clock()
    val = None if validation is None else clock.advance_on_call(validation)
    return run(host, [clock, *callbacks], loss=clock.advance_on_call(step), val=val, **{"epochs": 10, **job})


@every_host
def test_budget_anneals_from_the_present_rate_then_saves_and_stops(host):
    history = History()
    callbacks = [history, LRScheduler(schedules.cosine()), TimeBudget("10 s", "40%"), Checkpoint("run")]
    job = run_timed(host, callbacks)
    assert job.moves == rates(
        [0.1 * cosine(t, 40) for t in range(6)] + compute_anneal_rates(0.1 * cosine(6, 40), 4)
    )
    assert list(history.lr) == rates(job.moves)
    assert get_causes(history) == [(6, "TimeBudget: annealing to 0 over the last 4 s")]
    assert (history.stop, get_saved_step()) == ((10, "TimeBudget"), 10)


@every_host
@pytest.mark.parametrize("kill_at", [3, 8, 10])
def test_time_and_anneal_carry_over_a_resume(host, kill_at):
    def run_attempt(**job):
        callbacks = [LRScheduler(schedules.linear()), TimeBudget("12 s", "6 s"), Checkpoint("run", "1 step")]
        return run_timed(host, callbacks, resume=Checkpoint.latest("run"), **job).moves

    moves = run_attempt(kill_at=kill_at) + run_attempt()
    assert moves == rates(compute_anneal_rates(0.1, 40)[:6] + compute_anneal_rates(0.1 * 34 / 40, 6))
    assert run_attempt() == []


@every_host
def test_validation_counts_and_can_use_up_the_time(host):
    job = run_timed(host, [TimeBudget("20 s", "15 s")], validation=6)
    assert job.moves == rates([0.1] * 4 + [0.1 * (20 - now) / 15 for now in (10, 11, 12, 13)])


@pytest.mark.parametrize("seed", range(20))
def test_uneven_steps_end_within_one_of_the_deadline(seed):
    generator = random.Random(seed)
    seconds = [generator.uniform(0.01, 3) for _ in range(400)]
    budget = generator.uniform(5, 100)
    percentage = generator.choice([0, 10, 50, 100])
    job = run_timed("numpy", [TimeBudget(f"{budget} s", f"{percentage}%")], seconds.__getitem__, epochs=100)
    starts = np.cumsum([0, *seconds])[: len(job.moves) + 1]
    assert starts[-2] < budget <= starts[-1]
    factors = [
        min(1, (budget - now) / (budget * percentage / 100)) if percentage else 1 for now in starts[:-1]
    ]
    assert job.moves == pytest.approx([0.1 * each for each in factors], abs=1e-9)


def test_run_whose_steps_end_first_is_still_annealed():
    job = run_timed("numpy", [TimeBudget("100 s", "92 s")], epochs=3)
    assert job.moves == rates([0.1] * 8 + compute_anneal_rates(0.1, 4))


@pytest.mark.parametrize(
    ("budget", "expected"),
    [
        (("14 s", "8 s"), compute_anneal_rates(0.1, 8)[2:]),
        (("14 s", "2 s"), [0.1] * 4 + compute_anneal_rates(0.1, 2)),
        (("5 s", "2 s"), []),
    ],
)
def test_new_budget_takes_effect_on_resume(budget, expected):
    run_timed("numpy", [TimeBudget("10 s", "4 s"), Checkpoint("run")], kill_at=9)
    job = run_timed("numpy", [TimeBudget(*budget), Checkpoint("run")], resume=Checkpoint.latest("run"))
    assert job.moves == rates(expected)


def test_loop_that_only_calls_step_end_resumes_at_the_annealed_rate():
    def run_updates(count, state=None):
        clock = Clock()
        weight = optimizers.Parameter(np.zeros(1))
        optimizer = optimizers.SGD([weight], 0.1)
        hook = LoopHook(optimizer, [clock, TimeBudget("10 s", "100%")])
        hook.load_state_dict(state) if state else hook.begin()
        for _ in range(count):
            weight.grad = np.ones(1)
            clock.now += 1
            optimizer.step()
            hook.step_end()
        return -weight.data[0], hook.state_dict()

    assert run_updates(1, run_updates(4)[1])[0] == pytest.approx(0.1 * (1 - 4 / 10))


def test_groups_keep_their_ratios_and_a_new_run_starts_at_the_declared_rates():
    weights = [optimizers.Parameter(np.zeros(1)) for _ in range(2)]
    optimizer = optimizers.SGD([{"params": weights[:1]}, {"params": weights[1:], "lr": 0.01}], 0.1)
    callbacks = [clock := Clock(), TimeBudget("4 s", "100%")]
    for _ in range(2):
        hook = LoopHook(optimizer, callbacks)
        for _ in hook.steps():
            for weight in weights:
                weight.grad = np.ones(1)
            optimizer.step()
            hook.step_end(clock.advance_on_call(1)(0))
    assert [-weight.data[0] for weight in weights] == rates(
        2 * sum(compute_anneal_rates(lr, 4)) for lr in (0.1, 0.01)
    )


def test_lower_of_two_anneals_applies():
    clock = Clock()
    loss = inject_actions({1: ["--anneal", "20 steps"]}, clock.advance_on_call(1))
    job = run("numpy", [clock, TimeBudget("10 s", "4 s"), Steering("run", "1 step")], loss=loss, epochs=10)
    steered = compute_anneal_rates(0.1, 20)
    assert job.moves == rates([0.1] * 2 + steered[:4] + compute_anneal_rates(steered[4], 4))


def test_before_lightnings_minimum_the_stop_waits_with_one_warning(caplog):
    from host_lightning import lightning_fit
    from hosts import Job

    from epochend.callbacks import LightningCallback

    clock = Clock()
    job = Job(epochs=10, loss=clock.advance_on_call(1))
    lightning_fit(job, [LightningCallback([clock, TimeBudget("2 s", "100%")])], min_steps=7)
    assert job.moves == rates(compute_anneal_rates(0.1, 2) + [0] * 5)
    assert caplog.text.count("asked to stop") == 1


def test_second_scheduler_is_rejected_unless_nothing_is_annealed():
    import torch

    optimizer = torch.optim.SGD([torch.zeros(1, requires_grad=True)], 0.1)
    torch.optim.lr_scheduler.StepLR(optimizer, 1)
    with pytest.raises(ValueError, match="second scheduler"):
        LoopHook(optimizer, [TimeBudget("1 h")]).begin()
    LoopHook(optimizer, [TimeBudget("1 h", "0%")]).begin()


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ((3600,), "must name its unit"),
        (("100 steps",), "must be a time"),
        (("0 s",), "above 0"),
        (("1 h", "2 h"), "within the budget"),
        (("1 h", "10 steps"), "within the budget"),
        (("1 h", 0.1), "must name its unit"),
    ],
)
def test_bad_settings_are_rejected(settings, message):
    with pytest.raises(ValueError, match=message):
        TimeBudget(*settings)


def test_operations_callbacks_round_trip_through_config():
    config = [
        {"type": "TimeBudget", "duration": "600 seconds", "anneal": "20%"},
        {"type": "TimeBudget", "duration": "600 seconds"},
        {"type": "Steering", "dir": "run", "every": "5 steps"},
        {"type": "Preemption", "signals": ["SIGINT"], "after": "60 seconds"},
        {"type": "Preemption"},
    ]
    assert to_config(from_config(config)) == config
