"""Every host gives the same events, in the same order, with the same contents."""

import pytest
from hosts import Recorder, cosine, every_host, rates, run

from epochend.callbacks import LRScheduler
from epochend.core import CONTINUE, EXIT, STOP_TRAINING, LambdaCallback, TrainingAborted, schedules

pytestmark = every_host


def list_expected_events(epochs, size, validates=True):
    events = [("begin", 0, 0)]
    for epoch in range(epochs):
        first = epoch * size
        last = (epoch + 1) * size
        events.append(("epoch_begin", first, epoch))
        events += [(name, step, epoch) for step in range(first, last) for name in ("step_begin", "step_end")]
        events += [("eval_end", last, epoch)] * validates + [("epoch_end", last, epoch)]
    return [*events, ("end", epochs * size, epochs)]


@pytest.mark.parametrize(("batches", "accumulate", "size"), [(3, 1, 3), (5, 2, 3), (4, 8, 1)])
@pytest.mark.parametrize("validates", [True, False])
def test_event_order(host, batches, accumulate, size, validates):
    recorder = Recorder()
    val = (lambda update_count: 1.0) if validates else None
    job = run(host, [recorder], epochs=2, batches=batches, accumulate=accumulate, val=val)
    assert recorder.events == list_expected_events(2, size, validates)
    assert (job.moves, recorder.closed) == (rates([0.1] * 2 * size), 1)


def test_losses_and_metrics(host):
    recorder = Recorder()
    run(
        host,
        [recorder],
        epochs=2,
        batches=3,
        accumulate=2,
        loss=lambda update_count, batch: 10.0 * update_count + batch,
        val=float,
    )
    assert recorder.of("step_end", "loss") == [0.5, 12, 20.5, 32]
    assert recorder.of("step_begin", "loss") == [None] * 4
    assert recorder.of("eval_end", "metrics") == [{"val_loss": 2}, {"val_loss": 4}]
    assert recorder.of("epoch_end", "metrics") == [
        {"loss": 6.25, "val_loss": 2},
        {"loss": 26.25, "val_loss": 4},
    ]
    assert recorder.of("step_end", "metrics") == [{}] * 4


def test_ctx_lr_is_current_rate_in_step_hooks_and_next_rate_elsewhere(host):
    recorder = Recorder()
    job = run(host, [recorder, LRScheduler(schedules.cosine(warmup="2 steps"))], epochs=2, val=float)
    assert recorder.of("step_begin", "lr") == recorder.of("step_end", "lr") == rates(job.moves)
    assert (
        recorder.of("eval_end", "lr") == recorder.of("epoch_end", "lr") == rates([0.1 * cosine(4, 8, 2), 0])
    )
    assert recorder.of("begin", "lr") == [0.05]


@pytest.mark.parametrize(
    ("event", "step", "updates"),
    [
        ("begin", 0, 0),
        ("epoch_begin", 0, 0),
        ("epoch_begin", 3, 3),
        ("step_begin", 3, 3),
        ("step_begin", 4, 4),
        ("step_end", 3, 4),
        ("step_end", 5, 6),
        ("eval_end", 3, 3),
        ("epoch_end", 3, 3),
    ],
)
def test_stop_completes_event_and_prevents_further_updates(host, event, step, updates):
    requester = Recorder({(event, step): STOP_TRAINING})
    observer = Recorder()
    job = run(host, [requester, observer], epochs=3, batches=6, accumulate=2, val=float)
    all_events = [each[:2] for each in list_expected_events(3, 3)]
    closing = [("epoch_end", updates)] * (event not in ("begin", "epoch_end")) + [("end", updates)]
    assert [each[:2] for each in observer.events] == all_events[
        : all_events.index((event, step)) + 1
    ] + closing
    assert (requester.events, len(job.moves), observer.closed) == (observer.events, updates, 1)


@pytest.mark.parametrize(
    ("event", "step"), [("begin", 0), ("step_end", 1), ("eval_end", 4), ("epoch_end", 4)]
)
def test_exit_prevents_further_events(host, event, step):
    requester = Recorder({(event, step): EXIT})
    observer = Recorder()
    with pytest.raises(TrainingAborted, match=f"Recorder returned EXIT from {event}"):
        run(host, [requester, observer], val=float)
    assert requester.events[-1][:2] == (event, step)
    assert (observer.events, requester.closed, observer.closed) == (requester.events[:-1], 1, 1)


def test_step_limit_inside_epoch_fires_epoch_end(host):
    recorder = Recorder()
    job = run(
        host, [recorder, LRScheduler(schedules.cosine())], epochs=None, steps=6, batches=8, accumulate=2
    )
    assert job.moves == rates(0.1 * cosine(step, 6) for step in range(6))
    assert recorder.events[-3:] == [("step_end", 5, 1), ("epoch_end", 6, 1), ("end", 6, 1)]


def test_close_runs_after_host_error(host):
    recorder = Recorder()
    run(host, [recorder], kill_at=2)
    assert (recorder.names()[-1], recorder.closed) == ("step_begin", 1)


def test_hook_result_must_be_a_signal(host):
    assert len(run(host, [LambdaCallback(step_end=lambda ctx: CONTINUE)], epochs=1).moves) == 4
    with pytest.raises(
        TypeError, match=r"must return None, CONTINUE, STOP_TRAINING or EXIT; it returned True"
    ):
        run(host, [LambdaCallback(step_end=lambda ctx: True)])
