"""Background writes: what does not wait for the file, what does, and what a failure or a kill leaves."""

import errno
import json
import signal
import subprocess
import sys
import threading
from pathlib import Path

import pytest
from hosts import every_host, run
from operating import get_saved_step, get_step, inject_actions, list_saved_steps, take_replies

from epochend.callbacks import Checkpoint, LambdaCallback, Preemption, Steering
from epochend.callbacks.checkpointing.background_write import BackgroundWrite
from epochend.callbacks.checkpointing.stores.local import LocalStore


@pytest.fixture
def commit_threads(monkeypatch):
    """The thread of each commit. A background commit is delayed until something waits for it."""
    threads = []
    may_commit = threading.Event()
    commit = LocalStore.commit

    def delay_commit(store, name):
        threads.append(threading.current_thread())
        if threads[-1] is not threading.main_thread():
            assert may_commit.wait(60)
            may_commit.clear()
        commit(store, name)

    def release_before(wait):
        def release_and_wait(write, *args):
            may_commit.set()
            wait(write, *args)
            may_commit.clear()

        return release_and_wait

    monkeypatch.setattr(LocalStore, "commit", delay_commit)
    for name in ("wait", "drain", "finish_commit"):
        monkeypatch.setattr(BackgroundWrite, name, release_before(getattr(BackgroundWrite, name)))
    return threads


@every_host
def test_training_continues_during_a_write_and_latest_waits_for_it(host, commit_threads):
    observed = []
    actions = {6: lambda: observed.extend([list_saved_steps(), get_saved_step(), list_saved_steps()])}
    run(host, [Checkpoint("run")], loss=inject_actions(actions))
    assert observed == [[], 4, [4]]
    assert [thread is threading.main_thread() for thread in commit_threads] == [False, False, False, True]
    assert list_saved_steps() == [8, 12, 16]


def test_best_waits_for_the_write(commit_threads):
    observed = []
    actions = {6: lambda: observed.append(get_step(Checkpoint.best("run")))}
    run("numpy", [Checkpoint("run", "9 epochs", monitor="val_loss")], val=float, loss=inject_actions(actions))
    assert observed == [4]


def test_background_false_writes_on_the_training_thread(commit_threads):
    run("numpy", [Checkpoint("run", background=False)])
    assert commit_threads == [threading.main_thread()] * 4


@every_host
def test_error_in_training_waits_for_the_write(host, commit_threads):
    run(host, [Checkpoint("run")], kill_at=6)
    assert get_saved_step() == 4


def test_preemption_exits_after_the_files_are_complete(commit_threads):
    with pytest.raises(SystemExit):
        run("numpy", [Checkpoint("run", "2 steps"), Preemption((), "4 steps")])
    assert list_saved_steps() == [2, 4]


def test_steering_replies_after_the_file_is_complete(commit_threads):
    observed = []
    actions = {2: ["--checkpoint"], 3: lambda: observed.extend([list_saved_steps(), len(take_replies())])}
    run("numpy", [Checkpoint("run", "2 steps"), Steering("run", "1 step")], loss=inject_actions(actions))
    assert observed == [[2, 3], 1]


@pytest.mark.parametrize("host", ["torch", "numpy"])
def test_two_checkpoints_write_one_at_a_time_with_the_state_of_their_own_steps(host):
    run(host, [Checkpoint("a", "2 steps", None), Checkpoint("b", "3 steps", None)], epochs=2)
    paths = sorted(Path().glob("*/step-*"))
    assert [get_step(path) for path in paths] == [2, 4, 6, 8, 3, 6, 8]
    for path in paths:
        assert run(host, [], epochs=2, resume=path).weight == pytest.approx(-0.8)


@pytest.fixture
def failing_commit(monkeypatch):
    def raise_disk_full(store, name):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(LocalStore, "commit", raise_disk_full)


@every_host
def test_failed_write_ends_the_run_at_the_next_step(host, failing_commit):
    steps = []
    recorder = LambdaCallback(step_begin=lambda ctx: steps.append(ctx.step))
    loss = inject_actions({4: lambda: Checkpoint.latest("run")})
    with pytest.raises(OSError, match=r"step 4 could not be written to run \(No space") as failure:
        run(host, [Checkpoint("run"), recorder], loss=loss)
    assert (failure.value.errno, steps[-1], list(Path("run").iterdir())) == (errno.ENOSPC, 4, [])


def test_failed_write_does_not_hide_the_error_that_ends_the_run(failing_commit, caplog):
    def diverge():
        raise ZeroDivisionError

    with pytest.raises(ZeroDivisionError):
        run("numpy", [Checkpoint("run")], loss=inject_actions({4: diverge}))
    assert "step 4 could not be written" in caplog.text


def run_script(script):
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, timeout=300)
    assert result.returncode == 0, result.stderr
    return result.stdout


EXIT_SCRIPT = """
import time
from concurrent.futures import ThreadPoolExecutor
import numpy as np
from epochend.callbacks import Checkpoint, LoopHook
from epochend.callbacks.checkpointing.stores.local import LocalStore
from epochend.core import optimizers

def commit_late(store, name, commit=LocalStore.commit):
    time.sleep(0.2)
    ThreadPoolExecutor().submit(commit, store, name).result()  # as the client of an object store does

LocalStore.commit = commit_late
hook = LoopHook(optimizers.SGD([optimizers.Parameter(np.zeros(1))], 1.0), [Checkpoint("run", "1 step")])
hook.step_end()
"""


def test_interpreter_exit_waits_for_the_write():
    run_script(EXIT_SCRIPT)
    assert list_saved_steps() == [1]


KILL_SCRIPT = """
import json, os, random, signal, threading
from pathlib import Path
import filelock
import numpy as np
from epochend.callbacks import Checkpoint, LoopHook
from epochend.core import optimizers

FILE_CALLS = {"write", "replace", "fsync", "mkdir", "unlink", "rmdir", "open", "close", "flush"}

def train(directory, steps):
    weight = optimizers.Parameter(np.zeros(20_000))
    callbacks = [Checkpoint(directory, "1 step", keep=1)]
    resume = Checkpoint.latest(directory)
    hook = LoopHook(optimizers.SGD([weight], 1.0), callbacks, steps=steps, resume=resume)
    for _ in hook.steps():
        weight.data += 1
        hook.step_end()

def kill_at_file_call(index):
    def profile(frame, event, function):
        nonlocal index
        if event == "c_call" and function.__name__ in FILE_CALLS:
            index -= 1
            if index < 0:
                os.kill(os.getpid(), signal.SIGKILL)
    threading.setprofile(profile)  # not the training thread

train("warm-up", 2)
generator = random.Random(0)
for _ in range(200):
    index = generator.randrange(100)
    if (pid := os.fork()) == 0:
        try:
            kill_at_file_call(index)
            train("run", 10**4)
        finally:
            os._exit(1)
    exit_code = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
    record = {"exit_code": exit_code, "interrupted": Path("run/.epochend-partial").exists()}
    record["visible"] = [path.name for path in sorted(Path("run").glob("step-*"))]
    if latest := Checkpoint.latest("run"):
        weight = optimizers.Parameter(np.zeros(20_000))
        step = LoopHook(optimizers.SGD([weight], 1.0), resume=latest).step
        record["loaded"] = [latest.name, step, weight.data.min(), weight.data.max()]
    print(json.dumps(record), flush=True)
"""


@pytest.mark.skipif(not hasattr(signal, "SIGKILL"), reason="needs fork and SIGKILL")
def test_newest_checkpoint_loads_after_each_of_200_kills_during_background_writes():
    records = [json.loads(line) for line in run_script(KILL_SCRIPT).splitlines()]
    assert [record["exit_code"] for record in records] == [-signal.SIGKILL] * 200
    assert sum(record["interrupted"] for record in records) > 150
    steps = []
    for record in records:
        step = get_step(record["visible"][-1]) if record["visible"] else 0
        assert not step or record["loaded"] == [record["visible"][-1], step, step, step]
        steps.append(step)
    assert steps == sorted(steps)
    assert len(set(steps)) > 50
