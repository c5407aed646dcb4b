"""`History`: rates, losses, scalars and status, in memory and in its file."""

import gc
import json
import math
import os
import pickle
import subprocess
import sys
import weakref
from contextlib import nullcontext
from pathlib import Path

import numpy as np
import pytest
import torch
from hosts import by_epoch, every_host, rates, run
from one_weight import Weight
from torch.overrides import TorchFunctionMode

from epochend.callbacks import (
    Checkpoint,
    EarlyStopping,
    History,
    LoopHook,
    LRScheduler,
    Preemption,
    ReduceOnPlateau,
    TorchScheduler,
)
from epochend.core import LambdaCallback, optimizers, schedules
from epochend.core.utils.errors import InvalidArgumentError


def create_optimizer():
    return optimizers.SGD([optimizers.Parameter(np.zeros(1))], 0.1)


def run_script(path="history.jsonl", **job):
    history = History(path)
    callbacks = [
        LRScheduler(schedules.linear()),
        ReduceOnPlateau("val_loss", 0.5, 1),
        Checkpoint("run"),
        history,
    ]
    run(
        "numpy",
        callbacks,
        batches=2,
        val=by_epoch([1, math.nan, 0.5], 2),
        resume=Checkpoint.latest("run"),
        **job,
    )
    return history


EXPECTED = [(0.1 if step < 4 else 0.05) * (1 - step / 8) for step in range(8)]


def test_file_is_strict_json_and_loads():
    history = run_script()
    for line in Path("history.jsonl").read_text().splitlines():
        json.loads(line, parse_constant=pytest.fail)
    for each in (history, History.load("history.jsonl"), pickle.loads(pickle.dumps(history))):
        assert np.array(each.lr) == rates(EXPECTED)
        assert each.changes[0] == (4, 0.1, 0.05, "ReduceOnPlateau(val_loss)")
        assert each.metrics["val_loss"] == pytest.approx([1, math.nan, 0.5, 0.5], nan_ok=True)
        assert (each.metric_steps["loss"], each.epoch_starts) == ([2, 4, 6, 8], {0: 0, 1: 2, 2: 4, 3: 6})


def test_unterminated_last_line_is_dropped():
    run_script(kill_at=5)
    with Path("history.jsonl").open("a") as file:
        file.write('{"type": "st')
    assert len(History.load("history.jsonl").lr) == 5
    assert run_script().lr[:] == rates(EXPECTED)


def test_resume_without_file_starts_at_resumed_step():
    run_script(None, kill_at=5)
    history = run_script(None)
    assert (history.first_step, history.lr[:]) == (4, rates(EXPECTED[4:]))


def test_existing_files_are_not_overwritten():
    Path("notes.jsonl").write_text('{"mine": 1}\n')
    with pytest.raises(FileExistsError, match="choose another path"):
        run("numpy", [History("notes.jsonl")])
    assert Path("notes.jsonl").read_text() == '{"mine": 1}\n'
    for epochs in (1, 2):
        run("numpy", [History("history.jsonl")], epochs=epochs)
    assert [len(History.load(name).lr) for name in ("history.1.jsonl", "history.jsonl")] == [4, 8]


def test_directory_is_rejected_as_path():
    os.mkdir("run")
    with pytest.raises(FileExistsError, match="not a regular file"):
        run("numpy", [History("run")])


def test_url_is_rejected_without_its_credentials():
    with pytest.raises(InvalidArgumentError, match=r"'s3://bucket/h\.jsonl'") as raised:
        History("s3://key:secret@bucket/h.jsonl?token=secret")
    assert raised.value.parameter == "path"
    assert "secret" not in str(raised.value)


def test_step_takes_at_most_20_bytes():
    history = History()
    hook = LoopHook(create_optimizer(), [history])
    for _ in range(100_000):
        hook.step_end(1.0)
    assert len(history.lr) == len(history.loss) == 100_000
    assert 16 <= (sys.getsizeof(history.lr.values) + sys.getsizeof(history.loss.values)) / 100_000 <= 20


@every_host
def test_losses_and_scalars_have_no_gap_or_duplicate_after_resumes(host):
    for kill_at in (4, 5, 11, None):
        history = History("history.jsonl")
        logger = LambdaCallback(step_end=lambda ctx: ctx.log("index", ctx.step))
        job = {
            "batches": 8,
            "accumulate": 2,
            "loss": lambda done, batch: done + batch % 2,
            "kill_at": kill_at,
        }
        run(host, [history, logger, Checkpoint("run", "3 steps")], resume=Checkpoint.latest("run"), **job)
    for each in (history, History.load("history.jsonl")):
        assert each.loss[:] == pytest.approx([step + 0.5 for step in range(16)])
        assert each.metrics["index"] == list(range(16))
        assert each.metric_steps["index"] == list(range(1, 17))
        assert each.epoch_starts == {0: 0, 1: 4, 2: 8, 3: 12}
        assert each.status == "finished"
    assert sorted(os.listdir()) == ["history.jsonl", "run"]


def test_missing_and_nonfinite_losses():
    history = History("history.jsonl")
    with LoopHook(create_optimizer(), [history]) as hook:
        for loss in (1.0, None, math.inf, math.nan):
            hook.step_end(loss)
    records = [json.loads(line, parse_constant=pytest.fail) for line in history.path.read_text().splitlines()]
    assert [record.get("loss") for record in records if record["type"] == "step"] == [1.0, None, "inf", "nan"]
    for each in (history, History.load("history.jsonl")):
        assert each.loss[:] == pytest.approx([1, math.nan, math.inf, math.nan], nan_ok=True)


def test_rate_goes_to_host_logger_and_not_into_metrics():
    history = History(name="body")
    logged = []
    hook = LoopHook(create_optimizer(), [history], steps=1, log=lambda *entry: logged.append(entry))
    for _ in hook.steps():
        hook.step_end()
    assert logged == [("lr-body", 0.1)]
    assert history.metrics == {}


def test_scalars_in_host_memory_are_written_in_batches():
    hook = LoopHook(create_optimizer(), [History("history.jsonl")], steps=600)
    for step in hook.steps():
        hook.log("index", step)
        hook.step_end(1.0)
    assert len(Path("history.jsonl").read_text().splitlines()) < 650
    history = History.load("history.jsonl")
    assert history.metrics["index"] == history.metric_steps["index"] == list(range(600))


@pytest.mark.parametrize("losses", [[1.0, math.inf, 3e-9], [None] * 3, [1.0, None, 2.0], [None, 1.0, None]])
@pytest.mark.parametrize("sort_keys", [False, True])
def test_steps_load_alike_in_every_layout(losses, sort_keys):
    hook = LoopHook(create_optimizer(), [History("history.jsonl")], steps=3)
    for step in hook.steps():
        hook.step_end(losses[step])
    path = Path("history.jsonl")
    records = map(json.loads, path.read_text().splitlines())
    path.write_text("".join(f"{json.dumps(record, sort_keys=sort_keys)}\n" for record in records))
    history = History.load(path)
    assert [None if math.isnan(loss) else loss for loss in history.loss] == losses
    assert (history.lr[:], history.status) == ([0.1] * 3, "finished")


def test_scalars_logged_before_and_after_the_loop_are_recorded():
    history = History("history.jsonl")
    hook = LoopHook(create_optimizer(), [history], steps=2)
    hook.log("score", 1)
    for _ in hook.steps():
        hook.step_end()
    hook.log("score", 2)
    for each in (history, History.load("history.jsonl")):
        assert (each.metrics, each.metric_steps) == ({"score": [1, 2]}, {"score": [0, 2]})
        assert each.status == "finished"


class DeviceTensor(torch.Tensor):
    """Stands for a tensor on a device: the session reads only plain CPU tensors at once."""


class ReadCounter(TorchFunctionMode):
    count = 0

    def __torch_function__(self, function, types, args=(), kwargs=None):
        self.count += getattr(function, "__name__", "") in ("item", "tolist", "cpu", "__float__", "__bool__")
        return function(*args, **(kwargs or {}))


@pytest.mark.parametrize("has_loss", [True, False])
def test_device_values_are_read_in_batches(has_loss):
    history = History("history.jsonl")
    hook = LoopHook(Weight().optimizer, [history], steps=601)
    buffer = torch.zeros(()).as_subclass(DeviceTensor)
    hook.begin()
    with ReadCounter() as reads:
        for step in range(600):
            hook.log("negative", buffer.fill_(-step))
            hook.log("mixed", buffer.fill_(step) if step % 2 else step)
            hook.step_end(buffer.fill_(step) if has_loss else None)
            assert len(history.lr) == step + 1
    assert reads.count == 2
    assert history.metrics["mixed"] == history.metric_steps["mixed"] == list(range(600))
    hook.end()
    for each in (history, History.load("history.jsonl")):
        assert each.metrics["negative"] == [-step for step in range(600)]
        assert each.loss[:] == pytest.approx(range(600) if has_loss else [math.nan] * 600, nan_ok=True)


@pytest.mark.parametrize("is_reformatted", [False, True])
def test_device_values_have_no_gap_or_duplicate_after_resume(is_reformatted):
    path = Path("history.jsonl")
    state = None
    for end_step in (4, 6):
        history = History(path)
        hook = LoopHook(Weight().optimizer, [history])
        if state is not None:
            hook.load_state_dict(state)
        while hook.step < end_step:
            value = torch.tensor(float(hook.step)).as_subclass(DeviceTensor)
            hook.log("before", value)
            hook.step_end(value)
            if hook.step == 2:
                state = hook.state_dict()
            hook.log("after", value)
        hook.close()
        if is_reformatted:
            path.write_text(path.read_text().replace(", ", ","))
    for each in (history, History.load(path)):
        assert each.loss[:] == each.metrics["before"] == each.metrics["after"] == list(range(6))


def raise_at_step_5(ctx):
    if ctx.step == 5:
        raise OSError("cannot read s3://key:secret@bucket/data")


@every_host
@pytest.mark.parametrize(
    ("create_callback", "error", "status", "cause"),
    [
        (lambda: EarlyStopping("val_loss", 9), None, "finished", None),
        (lambda: EarlyStopping("val_loss", 1), None, "stopped", "EarlyStopping(val_loss)"),
        (lambda: Preemption(after="5 steps"), SystemExit, "preempted", "Preemption: after 5 steps"),
        (
            lambda: LambdaCallback(step_end=raise_at_step_5),
            OSError,
            "failed",
            "OSError: cannot read s3://bucket/data",
        ),
    ],
    ids=["finished", "stopped", "preempted", "failed"],
)
def test_status(host, create_callback, error, status, cause):
    history = History("history.jsonl")
    statuses = set()
    observer = LambdaCallback(
        epoch_begin=lambda ctx: statuses.add((history.status, History.load(history.path).status))
    )
    with pytest.raises(error) if error else nullcontext():
        run(host, [history, observer, create_callback(), Checkpoint("run")], val=lambda done: 1.0)
    assert statuses == {("running", "running")}
    for each in (history, History.load("history.jsonl")):
        assert (each.status, each.status_cause) == (status, cause)


@pytest.mark.parametrize(
    ("loop", "status", "cause"),
    [
        ("for step in hook.steps(): hook.step_end(1 / (3 - step))", "failed", "ZeroDivisionError"),
        ("for step in range(9): hook.step_end(1 / (3 - step))", "failed", "ZeroDivisionError"),
        ("for step in range(3): hook.step_end(1.0)", "stopped", "the script did not call end()"),
    ],
)
def test_status_is_written_at_interpreter_exit(loop, status, cause):
    script = (
        "import numpy\nfrom epochend.callbacks import History, LoopHook\n"
        "from epochend.core import optimizers\n"
        "hook = LoopHook(optimizers.SGD([optimizers.Parameter(numpy.ones(1))], 0.1), [History('h.jsonl')])\n"
    )
    subprocess.run([sys.executable, "-c", script + loop], capture_output=True)
    history = History.load("h.jsonl")
    assert (len(history.lr), history.status) == (3, status)
    assert history.status_cause.startswith(cause)


@pytest.mark.parametrize(("step_count", "status"), [(2, "stopped"), (3, "finished")])
def test_run_that_is_never_ended_is_finished_only_at_its_length(step_count, status):
    scheduler = TorchScheduler(Weight().optimizer, [History("history.jsonl")], steps=3)
    for step in range(step_count):
        scheduler.hook.log("index", step)
        scheduler.step()
    del scheduler
    gc.collect()
    history = History.load("history.jsonl")
    assert (history.status, history.metrics["index"]) == (status, list(range(step_count)))


def test_closed_history_does_not_keep_the_optimizer_alive():
    history = History("history.jsonl")
    optimizer = Weight().optimizer
    with LoopHook(optimizer, [history]) as hook:
        hook.step_end(torch.ones(()).as_subclass(DeviceTensor))
    reference = weakref.ref(optimizer)
    del optimizer, hook
    gc.collect()
    assert (reference(), history.loss[:]) == (None, [1])
