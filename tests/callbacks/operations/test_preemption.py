"""Real signals to child processes: the update is finished and saved, and the exit code says so."""

import multiprocessing
import os
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from importlib import import_module
from pathlib import Path

import pytest
from hosts import Job, Recorder, cosine, every_host, rates, run
from operating import Clock, get_causes, get_saved_step, inject_actions

from epochend.callbacks import Checkpoint, History, LoopHook, LRScheduler, Preemption, ReduceOnPlateau
from epochend.core import STOP_TRAINING, schedules
from epochend.core.utils.errors import Preempted

pytestmark = [
    pytest.mark.skipif(not hasattr(os, "fork"), reason="The children are forked, to share the imports."),
    pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning"),
]
JOB = {"epochs": 3, "batches": 8, "accumulate": 4, "val": lambda done: 1.0}


def run_signalled_child(train, host, number=signal.SIGTERM, send=os.kill):
    """Run `train(pause)` in a child that leads a process group, and signal it where it calls `pause`."""
    import_module(
        {"lightning": "host_lightning", "hapi": "host_paddle", "paddle": "host_paddle"}.get(host, "torch")
    )
    connection, child_connection = multiprocessing.Pipe()

    def pause():
        child_connection.send("here")
        assert child_connection.poll(60)

    def main():
        os.setpgid(0, 0)
        train(pause)

    child = multiprocessing.get_context("fork").Process(target=main)
    child.start()
    try:
        assert connection.poll(60)
        send(child.pid, number)
        connection.send("signalled")
        child.join(60)
        return child.exitcode
    finally:
        child.kill()
        child.join()


def create_callbacks():
    return [
        Preemption(),
        Checkpoint("run", "9 epochs"),
        LRScheduler(schedules.cosine()),
        ReduceOnPlateau("val_loss", 0.5, 1),
        History("history.jsonl"),
    ]


@every_host
@pytest.mark.parametrize(
    ("position", "number", "saved"),
    [
        ((0, 1), signal.SIGTERM, 1),
        ((1, 6), signal.SIGTERM, 2),
        ((2, 0), signal.SIGUSR1, 3),
        ((4, None), signal.SIGTERM, 4),
        ((5, 7), signal.SIGTERM, 6),
    ],
    ids=["inside a step", "in an epoch's last step", "SIGUSR1", "in validation", "in the run's last step"],
)
def test_signal_loses_no_update(host, position, number, saved):
    def train(pause):
        def get_value(done, batch=None):
            if (done, batch) == position:
                pause()
            return 1.0

        run(host, create_callbacks(), **{**JOB, "loss": get_value, "val": get_value})

    assert run_signalled_child(train, host, number) == Preemption.EXIT_CODE == 75
    assert get_saved_step() == saved
    resumed = run(host, create_callbacks(), resume=Checkpoint.latest("run"), **JOB)
    expected = [0.1 * cosine(step, 6) * (0.5 if step >= 4 else 1) for step in range(6)]
    assert (resumed.moves, -resumed.weight) == (rates(expected[saved:]), pytest.approx(sum(expected)))
    history = History.load("history.jsonl")
    assert list(history.lr) == rates(expected)
    assert (saved, f"Preemption: {number.name}") in get_causes(history)


def test_signal_in_a_validation_between_the_batches_of_an_update_waits_for_that_update():
    from host_lightning import lightning_fit

    from epochend.callbacks import LightningCallback

    def train(pause):
        job = Job(batches=12, accumulate=4, val=lambda done: pause() or 1.0)
        lightning_fit(
            job, [LightningCallback(create_callbacks())], val_check_interval=6, num_sanity_val_steps=0
        )

    assert (run_signalled_child(train, "lightning"), get_saved_step()) == (75, 2)


@pytest.mark.parametrize("host", ["lightning", "torch", "hapi"])
def test_signal_to_the_process_group_does_not_kill_forked_workers(host):
    def train(pause):
        import numpy as np
        import torch

        from epochend.callbacks import LightningCallback, PaddleCallback, fit

        class Items:
            def __len__(self):
                return 40

            def __getitem__(self, index):
                if index == 18:  # the worker waits here, so the trainer cannot get past this batch
                    pause()
                return np.array(index)

        job = Job(accumulate=4)
        callbacks = [Preemption(), Checkpoint("run")]
        if host == "hapi":
            import paddle
            from host_paddle import hapi_model

            data = paddle.io.DataLoader(type("Data", (Items, paddle.io.Dataset), {})(), num_workers=1)
            hapi_model(job).fit(
                data, accumulate_grad_batches=4, callbacks=[PaddleCallback(callbacks)], verbose=0
            )
        elif host == "lightning":
            from host_lightning import lightning_fit

            lightning_fit(
                job, [LightningCallback(callbacks)], data=torch.utils.data.DataLoader(Items(), num_workers=1)
            )
        else:
            optimizer = torch.optim.SGD([torch.zeros(1, requires_grad=True)], 0.1)
            fit(
                torch.sum, torch.utils.data.DataLoader(Items(), num_workers=1), optimizer, callbacks, epochs=1
            )

    assert run_signalled_child(train, host, send=os.killpg) == 75
    assert 1 <= get_saved_step() <= (19 if host == "torch" else 5)


WORKER_SCRIPT = """
import multiprocessing, os, signal, sys
import numpy as np
from epochend.callbacks import Checkpoint, LoopHook, Preemption
from epochend.core import optimizers

def echo(connection):
    while True:
        connection.send(connection.recv())

def start_worker(context):
    connection, worker_connection = context.Pipe()
    worker = context.Process(target=echo, args=(worker_connection,), daemon=True)
    worker.start()
    connection.send(None)
    connection.recv()
    return worker, connection

if __name__ == "__main__":
    context = multiprocessing.get_context(sys.argv[1])
    start_worker(context)[0].terminate()  # a fork server now runs in this process group
    callbacks = [Preemption(), Checkpoint("run", "99 steps")]
    workers = [start_worker(context)]  # before `begin`, as under Lightning
    hook = LoopHook(optimizers.SGD([optimizers.Parameter(np.zeros(1))], 0.1), callbacks, steps=9)
    for step in hook.steps():
        if step == 1:
            workers.append(start_worker(context))
            os.killpg(os.getpid(), int(sys.argv[2]))
            for worker, connection in workers:
                connection.send(step)
                assert connection.poll(60) and connection.recv() == step and worker.is_alive()
        hook.step_end()
"""


def run_worker_script(script, *arguments):
    """Returns only when every worker has exited, since they inherit the output pipe."""
    Path("script.py").write_text(script)
    command = [sys.executable, "script.py", *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, start_new_session=True, timeout=120)


@pytest.mark.parametrize("start_method", ["fork", "forkserver", "spawn"])
def test_signal_to_the_process_group_saves_under_every_start_method(start_method):
    result = run_worker_script(WORKER_SCRIPT, start_method, int(signal.SIGTERM))
    assert (result.returncode, get_saved_step()) == (75, 2), result.stderr


def test_isolated_workers_exit_when_the_process_group_is_killed():
    script = WORKER_SCRIPT.replace(
        "while True:", "connection.send(connection.recv())\n    while not signal.pause():"
    )
    assert run_worker_script(script, "forkserver", int(signal.SIGKILL)).returncode == -signal.SIGKILL


def test_exit_carries_its_cause():
    with pytest.raises(Preempted) as exit_info:
        run("numpy", [Preemption(after="3 steps"), Checkpoint("run")])
    assert (exit_info.value.code, exit_info.value.cause) == (75, "Preemption: after 3 steps")


def test_killed_worker_does_not_interrupt_the_update():
    def train(pause):
        import torch

        optimizer = torch.optim.SGD([torch.zeros(1, requires_grad=True)], 0.1)
        hook = LoopHook(optimizer, [Preemption(), Checkpoint("run")], epochs=1)
        for _ in hook.batches(torch.utils.data.DataLoader(range(99), num_workers=1)):
            pause()
            (worker,) = multiprocessing.active_children()
            worker.kill()
            os.waitid(os.P_PID, worker.pid, os.WEXITED | os.WNOWAIT)
            hook.step_end()

    assert (run_signalled_child(train, "torch"), get_saved_step()) == (75, 1)


def test_process_forked_during_the_run_can_still_be_terminated():
    codes = []

    def fork():
        codes.append(run_signalled_child(lambda pause: pause(), "numpy"))

    job = run("numpy", [Preemption(), Checkpoint("run")], loss=inject_actions({1: fork}))
    assert (codes, len(job.moves)) == ([-signal.SIGTERM], 16)


@contextmanager
def install_test_handlers():
    """Installs handlers for the default signals, and asserts that they are restored. Yields what they got."""
    caught = []
    numbers = (signal.SIGTERM, signal.SIGUSR1)

    def handler(number, frame):
        caught.append(number)

    previous = [signal.signal(number, handler) for number in numbers]
    try:
        yield caught
        assert [signal.getsignal(number) for number in numbers] == [handler, handler]
    finally:
        for number, each in zip(numbers, previous, strict=True):
            signal.signal(number, each)


def raise_sigterm():
    signal.raise_signal(signal.SIGTERM)


@every_host
def test_handlers_are_restored_however_the_run_ends(host):
    if host in ("paddle", "hapi"):
        import_module("host_paddle")
    preemption = Preemption()
    recorder = Recorder()
    with install_test_handlers() as caught, pytest.raises(SystemExit):
        run(
            host,
            [preemption, Checkpoint("a"), Checkpoint("b"), recorder],
            loss=inject_actions({1: raise_sigterm}),
        )
    assert (caught, get_saved_step("a"), get_saved_step("b")) == ([], 2, 2)
    assert "end" not in recorder.names() and recorder.closed
    with install_test_handlers():
        run(host, [preemption, Checkpoint("killed")], kill_at=2)
    with install_test_handlers():
        assert len(run(host, [preemption, Checkpoint("finished")]).moves) == 16


def test_run_that_is_being_stopped_ends_as_usual(caplog):
    recorder = Recorder({("step_end", 2): STOP_TRAINING})
    with install_test_handlers():
        run("numpy", [Preemption(), Checkpoint("run"), recorder], loss=inject_actions({2: raise_sigterm}))
    assert (get_saved_step(), recorder.names()[-1]) == (3, "end")
    assert "SIGTERM came as the run was ending" in caplog.text


@every_host
@pytest.mark.parametrize("after", ["10 s", "5 steps", "500 tokens"])
def test_after_counts_from_each_resume(host, after):
    def run_attempt():
        clock = Clock()
        callbacks = [clock, Preemption(after=after), Checkpoint("run", "9 epochs")]
        job = {"epochs": 3, "batches": 5, "loss": clock.advance_on_call(2), "tokens": lambda batch: 100}
        return run(host, callbacks, resume=Checkpoint.latest("run"), **job)

    for done in (5, 10):
        with pytest.raises(SystemExit, match="75"):
            run_attempt()
        assert get_saved_step() == done
    assert run_attempt().weight == pytest.approx(-0.1 * 15)


@every_host
def test_preemption_without_a_checkpoint_is_rejected(host):
    with pytest.raises(ValueError, match="needs a Checkpoint"):
        run(host, [Preemption()], kill_at=0)


def test_signals_need_the_main_thread_and_after_does_not():
    with ThreadPoolExecutor(1) as pool:
        with pytest.raises(RuntimeError, match="main thread"):
            pool.submit(run, "numpy", [Preemption(), Checkpoint("run")]).result()
        error = pool.submit(run, "numpy", [Preemption((), "3 steps"), Checkpoint("run")]).exception()
    assert (error.code, get_saved_step()) == (75, 3)


def test_arguments_are_parsed_and_validated():
    assert Preemption(["term", signal.SIGINT, int(signal.SIGTERM)]).signals == ("SIGTERM", "SIGINT")
    for settings, message in [
        ({"signals": "SIGKILL"}, "can catch"),
        ({"signals": ["SIGTREM"]}, "Did you mean 'SIGTERM'"),
        ({"signals": 999}, "can catch"),
        ({"signals": ()}, "nothing to act on"),
        ({"after": 3600}, "must name its unit"),
        ({"after": "0 s"}, "more than 0"),
    ]:
        with pytest.raises(ValueError, match=message):
            Preemption(**settings)
    with pytest.raises(ValueError, match="Two Preemptions"):
        run("numpy", [Preemption(), Preemption(), Checkpoint("run")])
