"""Two ranks exit, anneal and apply commands at the same step, with few collective calls."""

import signal
from functools import partial

import pytest
from hosts import cosine, rates, run
from operating import Clock, compute_anneal_rates, get_causes, get_saved_step, inject_actions, take_replies

from epochend.callbacks import Checkpoint, History, LRScheduler, Preemption, Steering, TimeBudget
from epochend.core import Callback, schedules


class StepBarrier(Callback):
    """Makes the ranks wait for each other after every step, as a gradient exchange would."""

    def step_end(self, ctx):
        pass


class CollectiveCounter(Callback):
    """Counts the exchanges from the first step's start to the end of the last."""

    lockstep = True
    count = 0

    def begin(self, ctx):
        communicator = ctx.session.communicator
        original = communicator.sum

        def count_sum(values):
            self.count += 1
            return original(values)

        communicator.sum = count_sum

    def step_begin(self, ctx):
        self.count = self.count if ctx.step else 0

    def step_end(self, ctx):
        self.total = self.count


def test_sigterm_to_one_rank_saves_both_and_loses_no_update(host, rank):
    clock = Clock()
    history = History()
    callbacks = [clock, history, LRScheduler(schedules.cosine()), Preemption(), Checkpoint("run", "9 epochs")]
    actions = {2: partial(signal.raise_signal, signal.SIGTERM)} if rank == 1 else {}
    with pytest.raises(SystemExit) as exit_info:
        run(host, callbacks, epochs=2, batches=8, loss=inject_actions(actions, clock.advance_on_call(0.25)))
    assert (exit_info.value.code, get_saved_step()) == (75, 5)
    assert get_causes(history) == [(5, "Preemption: SIGTERM on rank 1")]
    resumed = run(host, callbacks, epochs=2, batches=8, resume=Checkpoint.latest("run"))
    expected = [0.1 * cosine(step, 16) for step in range(16)]
    assert (resumed.moves, -resumed.weight) == (rates(expected[5:]), pytest.approx(sum(expected)))


def test_ranks_with_different_clocks_anneal_and_stop_at_the_same_step(host, rank):
    def run_attempt(**job):
        clock = Clock()
        callbacks = [clock, TimeBudget("33 s", "6 s"), Checkpoint("run", "29 steps")]
        loss = clock.advance_on_call(0.5 + rank)
        return run(
            host, callbacks, epochs=1, batches=50, loss=loss, resume=Checkpoint.latest("run"), **job
        ).moves

    assert run_attempt(kill_at=29) + run_attempt() == rates([0.1] * 27 + compute_anneal_rates(0.1, 6))


def test_commands_are_applied_at_the_same_step_on_both_ranks(host, rank):
    def run_attempt(actions, **job):
        clock = Clock()
        callbacks = [clock, Steering("run", "2 steps"), Checkpoint("run", "1 step"), StepBarrier()]
        loss = inject_actions(actions if rank == 1 else {}, clock.advance_on_call(0.5 + rank))
        return run(host, callbacks, loss=loss, resume=Checkpoint.latest("run"), **job).moves

    actions = {0: ["--scale", 0.5], 2: ["--anneal", "9 tokens"], 4: ["--anneal", "5 s"]}
    moves = run_attempt(actions, kill_at=8) + run_attempt({})
    assert moves == rates([0.1] * 2 + [0.05] * 4 + compute_anneal_rates(0.05, 5))
    if rank == 0:
        assert [reply.applied for reply in take_replies()] == [True, False, True]


def test_idle_callback_costs_one_sum_in_ten_steps(host):
    totals = []
    for index, callback in enumerate([Preemption(), Steering("run"), TimeBudget("1 h")]):
        clock = Clock()
        counter = CollectiveCounter()
        callbacks = [clock, callback, Checkpoint(f"run{index}"), counter]
        run(host, callbacks, epochs=1, batches=40, loss=clock.advance_on_call(0.01))
        totals.append(counter.total)
    poll_count = 40 // 10
    first_poll = 1
    assert totals == [poll_count, poll_count, first_poll + poll_count]
