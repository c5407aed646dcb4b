"""A run that is killed and resumed from `Checkpoint.latest` equals the uninterrupted run."""

import json
from pathlib import Path

import pytest
import reference_job
from hosts import HOSTS, Recorder, by_epoch, cosine, every_host, rates, run
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from epochend.callbacks import Checkpoint, EarlyStopping, History, LRScheduler, ReduceOnPlateau, StopOnNaN
from epochend.core import STOP_TRAINING, UPDATE, LambdaCallback, TrainingAborted, schedules


def run_or_resume(host, callbacks, directory="run", every="1 step", **job):
    """Start or resume a run. `Checkpoint` is first, so an early save would miss the others' changes."""
    return run(host, [Checkpoint(directory, every), *callbacks], resume=Checkpoint.latest(directory), **job)


def read_records(path):
    return [json.loads(line) for line in Path(path).read_text().splitlines()[1:]]


@every_host
def test_resume_after_kill_at_each_step(host, caplog):
    uninterrupted = run_or_resume(
        host,
        [*reference_job.callbacks(), History("uninterrupted.jsonl")],
        "uninterrupted",
        **reference_job.JOB,
    )
    moves = []
    for kill_at in [*range(1, 21), None]:
        history = History("history.jsonl")
        job = run_or_resume(host, [*reference_job.callbacks(), history], kill_at=kill_at, **reference_job.JOB)
        moves += job.moves
    assert moves == rates(reference_job.expected())
    assert job.weight == uninterrupted.weight
    assert read_records("history.jsonl") == read_records("uninterrupted.jsonl")
    assert history.lr[:] == rates(moves)
    assert not [record for record in caplog.records if record.name == "epochend"]


@every_host
def test_steps_after_last_checkpoint_are_repeated_and_recorded_once(host):
    for kill_at in (5, 11, 16, None):
        callbacks = [*reference_job.callbacks(), History("history.jsonl")]
        job = run_or_resume(host, callbacks, every="4 steps", kill_at=kill_at, **reference_job.JOB)
    assert job.moves == rates(reference_job.expected()[16:])
    assert History.load("history.jsonl").lr[:] == rates(reference_job.expected())


@every_host
@pytest.mark.parametrize("event", ["epoch_begin", "step_begin", "step_end", "eval_end", "epoch_end"])
def test_resume_after_stop_at_each_event(host, event):
    """Each run stops at the first `event` after an update, and the next run resumes there."""
    moves = []
    recorder = Recorder()

    def request_stop(ctx):
        return STOP_TRAINING if ctx.step > len(moves) - (event == "step_end") else None

    for _ in range(21):
        if len(moves) >= 21:
            break
        stopper = LambdaCallback(**{event: request_stop})
        job = run_or_resume(
            host, [*reference_job.callbacks(), stopper, recorder], every="9 epochs", **reference_job.JOB
        )
        moves += job.moves
    run_or_resume(host, [*reference_job.callbacks(), recorder], every="9 epochs", **reference_job.JOB)
    assert moves == rates(reference_job.expected())
    assert [step for name, step, _ in recorder.events if name == "eval_end"] == list(range(3, 22, 3))
    assert [step for name, step, _ in recorder.events if name == "epoch_begin"] == list(range(0, 21, 3))


@pytest.mark.paddle
@settings(
    max_examples=25, derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck)
)
@given(
    host=st.sampled_from(HOSTS),
    batches=st.integers(1, 5),
    accumulate=st.integers(1, 3),
    values=st.lists(st.sampled_from([1.0, 2.0, 3.0, float("nan")]), min_size=4, max_size=4),
    every=st.sampled_from(["1 step", "2 steps", "1 epoch", "30%"]),
    kills=st.lists(st.integers(0, 12), max_size=2).map(sorted),
)
def test_random_jobs_resume_exactly_after_random_kills(
    tmp_path_factory, host, batches, accumulate, values, every, kills
):
    def create_callbacks(path):
        return [
            ReduceOnPlateau("val_loss", 0.5, 1, cooldown=1),
            LRScheduler(schedules.linear(warmup="10%", length="200 tokens")),
            ReduceOnPlateau("loss", 0.9, 1),
            LRScheduler(lambda lr, step: UPDATE(lr * 1.1), "3 steps"),
            History(path),
        ]

    directory = tmp_path_factory.mktemp("job")
    size = -(-batches // accumulate)
    job = {
        "batches": batches,
        "accumulate": accumulate,
        "val": by_epoch(values, size),
        "tokens": lambda b: b + 3,
    }
    job["loss"] = lambda update_count, batch: float(update_count * 7 % 5)
    uninterrupted = run("numpy", create_callbacks(directory / "uninterrupted.jsonl"), **job)
    for kill_at in [*kills, None]:
        last = run_or_resume(
            host,
            create_callbacks(directory / "parts.jsonl"),
            directory / "run",
            every,
            kill_at=kill_at,
            **job,
        )
    assert last.weight == pytest.approx(uninterrupted.weight, rel=1e-12)
    assert History.load(directory / "parts.jsonl").lr[:] == rates(uninterrupted.moves)


def get_warnings(caplog):
    return [record.getMessage() for record in caplog.records if record.name == "epochend"]


@every_host
def test_new_rate_applies_and_reductions_are_kept(host, caplog):
    def create_callbacks():
        return [LRScheduler(schedules.cosine()), ReduceOnPlateau("val_loss", 0.5, 3), history]

    history = History()
    job = {"epochs": 10, "batches": 1, "val": lambda update_count: min(0, 4 - update_count)}
    run_or_resume(host, create_callbacks(), kill_at=5, **job)
    assert run_or_resume(host, create_callbacks(), lr=0.01, **job).moves == rates(
        0.005 * cosine(t, 10) for t in range(5, 10)
    )
    assert get_warnings(caplog) == [
        "Resuming at step 5 with a changed plan: the learning rate changed from 0.1 to 0.01."
    ]
    assert history.changes[-1] == (5, 0.05, 0.005, "new rate on resume")


@every_host
@pytest.mark.parametrize(("short", "long"), [({"epochs": 2}, {"epochs": 4}), ({"steps": 10}, {"steps": 20})])
def test_finished_run_can_be_extended(host, caplog, short, long):
    job = {"epochs": None, "batches": 5 if "epochs" in short else 4}
    run_or_resume(host, [LRScheduler(schedules.cosine())], **{**job, **short})
    assert run_or_resume(host, [LRScheduler(schedules.cosine())], **{**job, **short}).moves == []
    longer = run_or_resume(host, [LRScheduler(schedules.cosine())], **{**job, **long})
    assert longer.moves == rates(0.1 * cosine(step, 20) for step in range(10, 20))
    assert ["length changed from 10 to 20 steps" in message for message in get_warnings(caplog)] == [True]


@every_host
def test_early_stop_persists_until_patience_is_increased(host, caplog):
    job = {"epochs": 20, "batches": 1, "val": lambda update_count: 1.0}
    assert len(run_or_resume(host, [EarlyStopping("val_loss", 2)], **job).moves) == 3
    files = sorted(Path("run").iterdir())
    recorder = Recorder()
    assert run_or_resume(host, [EarlyStopping("val_loss", 2), recorder], **job).moves == []
    assert (recorder.names(), sorted(Path("run").iterdir())) == (["begin", "end"], files)
    assert len(run_or_resume(host, [EarlyStopping("val_loss", 10)], **job).moves) == 8
    assert ["patience changed from 2 to 10" in message for message in get_warnings(caplog)] == [True]


@every_host
def test_callbacks_are_matched_by_class_and_monitor(host, caplog):
    job = {"epochs": 6, "batches": 1, "val": lambda update_count: 1.0}
    before = [ReduceOnPlateau("val_loss", 0.5, 3), ReduceOnPlateau("loss", 0.1, 4), EarlyStopping("loss", 4)]
    run_or_resume(host, [LRScheduler(schedules.constant()), *before], kill_at=3, **job)
    after = [
        ReduceOnPlateau("loss", 0.1, 4),
        EarlyStopping("val_loss", 3),
        ReduceOnPlateau("val_loss", 0.5, 3),
    ]
    moves = run_or_resume(host, [*after, LRScheduler(schedules.linear())], **job).moves
    assert moves == rates([0.1 * 3 / 6, 0.05 * 2 / 6, 0.005 / 6])
    (message,) = get_warnings(caplog)
    assert all(part in message for part in ("(val_loss) was added", "(loss) was removed", "to linear()"))


@every_host
def test_best_weights_are_saved_and_last_checkpoint_has_last_weights(host):
    def create_callbacks(restore=True):
        return [EarlyStopping("val_loss", 3, restore_best_weights=restore)]

    job = {"epochs": 9, "batches": 1, "val": by_epoch([3, 1, 2], 1)}
    run_or_resume(host, create_callbacks(), kill_at=3, **job)
    assert run_or_resume(host, create_callbacks(), **job).weight == pytest.approx(-0.2)
    assert run_or_resume(host, create_callbacks(restore=False), **job).weight == pytest.approx(-0.5)


@every_host
def test_pruning_keeps_best_checkpoint(host):
    def create_checkpoint():
        return [Checkpoint("run", keep=2, monitor="val_loss")]

    job = {"epochs": 7, "batches": 2, "val": by_epoch([3, 1, 2], 2)}
    run(host, create_checkpoint(), kill_at=7, **job)
    run(host, create_checkpoint(), resume=Checkpoint.latest("run"), **job)
    assert [int(path.name.split("-")[1]) for path in sorted(Path("run").iterdir())] == [4, 12, 14]
    assert len(run(host, [], resume=Checkpoint.best("run"), **job).moves) == 10


@every_host
def test_new_run_is_rejected_in_used_directory(host):
    run_or_resume(host, [], epochs=1)
    files = sorted(Path("run").rglob("*"))
    with pytest.raises(FileExistsError, match=r"another run.*Checkpoint.latest\('run'\)"):
        run(host, [Checkpoint("run")])
    assert sorted(Path("run").rglob("*")) == files


@every_host
def test_step_with_nan_loss_is_not_saved(host):
    with pytest.raises(TrainingAborted, match="the loss was nan at step 6"):
        run_or_resume(
            host, [StopOnNaN()], loss=lambda update_count, batch: float("nan") if update_count == 6 else 1.0
        )
    assert Checkpoint.latest("run").name.startswith("step-00000006")


@every_host
def test_checkpoint_period_in_time(host, monkeypatch):
    now = [0.0]
    monkeypatch.setattr("time.monotonic", lambda: now[0])
    clock = LambdaCallback(step_begin=lambda ctx: now.__setitem__(0, now[0] + 25))
    for kill_at in (6, None):
        now[0] += 1000
        checkpoint = Checkpoint("run", "1 min", keep=None)
        run(host, [clock, checkpoint], epochs=3, kill_at=kill_at, resume=Checkpoint.latest("run"))
    assert [int(path.name.split("-")[1]) for path in sorted(Path("run").iterdir())] == [3, 5, 8, 10, 12]
