"""What every host must do on two ranks. Both check their moves against the same formula."""

import math
import time
from pathlib import Path

import pytest
from hosts import Recorder, by_epoch, cosine, rates, run

from epochend.callbacks import (
    Checkpoint,
    EarlyStopping,
    History,
    LambdaCallback,
    LossMonitor,
    LRScheduler,
    ReduceOnPlateau,
    StopOnNaN,
)
from epochend.core import DONT_UPDATE, EXIT, STOP_TRAINING, UPDATE, TrainingAborted, schedules


def repeat_for_each_epoch(*values):
    return rates(value for value in values for _ in range(4))


def create_saving_callbacks():
    return [
        LRScheduler(schedules.cosine()),
        ReduceOnPlateau("val_loss", factor=0.5, patience=1),
        History("history.jsonl"),
        Checkpoint("saved", every="3 steps"),
    ]


SAVING_RATES = [0.1 * cosine(step, 16) * 0.5 ** max(0, step // 4 - 1) for step in range(16)]


def test_world_size_does_not_shorten_a_curve(host):
    moves = run(host, [LRScheduler(schedules.cosine())], epochs=2).moves
    assert moves == rates(0.1 * cosine(step, 8) for step in range(8))
    assert moves[4] == pytest.approx(0.05)


def test_plateau_uses_the_mean_over_ranks(host, rank):
    recorder, val = Recorder(), by_epoch([[4, 3, 2, 1], [4]][rank])
    assert run(host, [ReduceOnPlateau("val_loss", 0.5, 1), recorder], val=val).moves == rates([0.1] * 16)
    assert recorder.of("eval_end", "metrics") == [{"val_loss": mean} for mean in (4, 3.5, 3, 2.5)]


def test_cuts_and_the_stop_follow_the_mean(host, rank):
    callbacks = [ReduceOnPlateau("val_loss", 0.5, 1), EarlyStopping("val_loss", patience=3)]
    val = by_epoch([[9, 8, 7, 6, 5, 4], [1, 2, 3, 4, 5, 6]][rank])
    assert run(host, callbacks, epochs=6, val=val).moves == repeat_for_each_epoch(0.1, 0.1, 0.05, 0.025)


def test_step_shows_its_own_loss_and_an_epoch_the_mean(host, rank, capsys):
    recorder = Recorder()
    run(host, [recorder, LossMonitor()], epochs=1, loss=lambda done, batch: done + 10.0 * rank)
    assert recorder.of("step_end", "loss") == [step + 10 * rank for step in range(4)]
    assert recorder.of("epoch_end", "metrics") == [{"loss": 6.5}]
    assert ("loss 6.5" in capsys.readouterr().out) == (rank == 0)


def test_tokens_are_summed(host, rank):
    curve = LRScheduler(schedules.ramp(1, 0, "200 tokens"))
    moves = run(
        host, [curve], epochs=2, accumulate=2, tokens=lambda batch: (batch + 1) * (1 + 3 * rank)
    ).moves
    assert moves == rates(0.1 * (1 - done / 200) for done in (0, 15, 50, 65))


def test_clocks_that_differ_give_one_rate(host, rank, monkeypatch):
    now = [1000.0 * rank]

    def work(done, batch):
        now[0] += (1, 3)[rank]
        return 1.0

    monkeypatch.setattr(time, "monotonic", lambda: now[0])
    moves = run(host, [LRScheduler(schedules.ramp(1, 0, "20 s"))], epochs=2, loss=work).moves
    assert moves == rates(0.1 * (1 - 2 * step / 20) for step in range(8))


@pytest.mark.parametrize(("event", "steps"), [("step_begin", 5), ("step_end", 6)])
def test_stop_on_one_rank_stops_all(host, rank, event, steps):
    recorder = Recorder({(event, 5): STOP_TRAINING} if rank else {})
    assert run(host, [recorder]).moves == rates([0.1] * steps)
    assert recorder.names()[-2:] == ["epoch_end", "end"]


def test_rate_set_on_one_rank_applies_to_all(host, rank):
    def rule(lr, epoch):
        return UPDATE(lr / (2 + rank)) if epoch == 0 or (epoch, rank) == (1, 1) else DONT_UPDATE

    def hook(ctx):
        if (ctx.epoch, rank) == (2, 1):
            ctx.session.set_learning_rate(0.7)

    moves = run(host, [LRScheduler(rule), LambdaCallback(epoch_end=hook)]).moves
    assert moves == repeat_for_each_epoch(0.1, 0.05, 0.05 / 3, 0.7)


def test_nan_on_one_rank_aborts_all_before_it_is_saved(host, rank):
    def loss(done, batch):
        return math.nan if (done, rank) == (5, 1) else 1.0

    with pytest.raises(TrainingAborted, match="nan at step 5"):
        run(host, [StopOnNaN(), Checkpoint("saved")], loss=loss)
    assert Checkpoint.latest("saved").name.startswith("step-00000004")


def test_resume(host, rank):
    val = by_epoch([[1, 2, 3, 4], [4, 3, 2, 1]][rank])
    first = run(host, create_saving_callbacks(), val=val, kill_at=10)
    second = run(host, create_saving_callbacks(), val=val, resume=Checkpoint.latest("saved"))
    assert first.moves[:9] + second.moves == rates(SAVING_RATES)
    assert second.weight == pytest.approx(-sum(SAVING_RATES))
    if rank == 0:
        assert History.load("history.jsonl").lr[:] == rates(SAVING_RATES)
    assert sorted(path.name for path in Path().iterdir()) == ["history.jsonl", "saved"]


def test_leaves_a_run_for_one_rank(host, rank):
    val = by_epoch([[1, 2, 3, 4], [4, 3, 2, 1]][rank])
    assert run(host, create_saving_callbacks(), val=val, kill_at=10).moves == rates(SAVING_RATES[:10])


@pytest.mark.parametrize(("event", "failing"), [("begin", 1), ("step_end", 0), ("epoch_end", 1)])
def test_hook_that_raises_releases_the_other_rank(host, rank, event, failing):
    recorder = Recorder()
    faulty = LambdaCallback(**{event: lambda ctx: None if rank != failing else 1 / 0})
    with pytest.raises(ZeroDivisionError if rank == failing else TrainingAborted):
        run(host, [faulty, StopOnNaN(), recorder])
    assert recorder.closed
    assert "end" not in recorder.names()


def test_exit_on_one_rank_aborts_both(host, rank):
    with pytest.raises(TrainingAborted, match=["Another rank", "EXIT"][rank]):
        run(host, [Recorder({("step_end", 2): EXIT} if rank else {})])


def test_directory_rejected_on_rank_0_is_rejected_on_all(host, rank):
    run(host, [Checkpoint("saved")], epochs=1)
    with pytest.raises([FileExistsError, TrainingAborted][rank]):
        run(host, [Checkpoint("saved")], epochs=1)


DIFFERENCES = {
    "callbacks:": lambda rank: ([History(), LossMonitor()][: 1 + rank], {}),
    "hooks": lambda rank: ([LambdaCallback(end=print, step_end=None if rank else print)], {}),
    "settings": lambda rank: ([EarlyStopping("loss", patience=1 + rank)], {}),
    "length": lambda rank: ([History()], {"batches": 4 + rank}),
    "length of": lambda rank: ([LRScheduler(schedules.cosine())], {"batches": 4 + rank}),
    "rates": lambda rank: ([History()], {"lr": 0.1 + rank}),
}


@pytest.mark.parametrize("difference", DIFFERENCES)
def test_ranks_that_differ_are_rejected_at_begin(host, rank, difference):
    callbacks, job = DIFFERENCES[difference](rank)
    with pytest.raises(ValueError, match=f"ranks differ in the .*{difference}"):
        run(host, callbacks, kill_at=0, **job)
