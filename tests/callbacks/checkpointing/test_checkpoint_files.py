"""Checkpoint files under kills, a full disk, damage and unrelated files."""

import contextlib
import errno
import io
import itertools
import os
import pickle
import random
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
import torch
from hosts import every_host, rates, run
from one_weight import Weight
from operating import get_saved_step, list_saved_steps

from epochend.callbacks import Checkpoint, LoopHook, LRScheduler
from epochend.callbacks.averaging.ema import EMA
from epochend.core import schedules
from epochend.core.utils.errors import InvalidArgumentError

FILE_CALLS = {
    "write",
    "replace",
    "fsync",
    "mkdir",
    "unlink",
    "rmdir",
    "open",
    "close",
    "flush",
    "write_record",
}


def run_resumable(host, directory="run", background=True, **job):
    checkpoint = Checkpoint(directory, "1 step", keep=2, monitor="val_loss", background=background)
    job = {"epochs": 2, "batches": 2, "val": float, "resume": Checkpoint.latest(directory), **job}
    return run(host, [LRScheduler(schedules.linear()), checkpoint], **job)


@contextlib.contextmanager
def run_before_each_file_call(action):
    def profile(frame, event, function):
        if event == "c_call" and function.__name__ in FILE_CALLS:
            action()

    sys.setprofile(profile)
    try:
        yield
    finally:
        sys.setprofile(None)


@pytest.mark.parametrize(
    ("host", "kill_count"), [("numpy", 80), ("torch", 60), ("paddle", 40), ("lightning", 20)]
)
def test_run_resumes_after_a_kill_at_any_file_call(host, kill_count):
    """A copy of the directory, taken between two system calls, is what a kill there would leave."""
    run_resumable(host, "warm-up", background=False)
    calls = []
    with run_before_each_file_call(lambda: calls.append(None)):
        run_resumable(host, "counted", background=False)
    kill_indices = set(random.Random(host).sample(range(len(calls)), kill_count))
    call_indices = itertools.count()
    copies = []

    def copy_directory():
        if next(call_indices) in kill_indices:
            copies.append(Path(f"kill-{len(copies)}"))
            if Path("run").exists():
                shutil.copytree("run", copies[-1])

    with run_before_each_file_call(copy_directory):
        expected = run_resumable(host, background=False)
    assert len(copies) == kill_count
    assert any(list(directory.glob(".epochend-partial/*")) for directory in copies)
    saved_steps = [max(list_saved_steps(directory), default=0) for directory in copies]
    assert saved_steps == sorted(saved_steps)
    for directory, step in zip(copies, saved_steps, strict=True):
        job = run_resumable(host, directory)
        assert (job.moves, job.weight) == (rates(expected.moves[step:]), expected.weight)
        assert Checkpoint.best(directory).name.startswith("step-00000002")


CHILD_SCRIPT = """
import numpy as np
from epochend.callbacks import Checkpoint, LoopHook
from epochend.core import optimizers

weight = optimizers.Parameter(np.zeros(200_000))
checkpoint = Checkpoint("run", "1 step", keep=1)
hook = LoopHook(optimizers.SGD([weight], 1.0), [checkpoint], steps=10**4, resume=Checkpoint.latest("run"))
print(hook.step, weight.data.min(), weight.data.max(), flush=True)
for step in hook.steps():
    weight.data += 1
    hook.step_end()
"""


@pytest.mark.skipif(not hasattr(signal, "SIGKILL"), reason="needs SIGKILL")
def test_run_resumes_after_sigkill_at_a_random_time():
    generator = random.Random(0)
    steps = []
    for _ in range(12):
        with subprocess.Popen(
            [sys.executable, "-c", CHILD_SCRIPT], stdout=subprocess.PIPE, text=True
        ) as child:
            try:
                step, low, high = map(float, child.stdout.readline().split())
                while not steps and Checkpoint.latest("run") is None and child.poll() is None:
                    time.sleep(0.01)
                time.sleep(generator.uniform(0.01, 0.08))
            finally:
                child.kill()
        assert (child.returncode, low, high) == (-signal.SIGKILL, step, step)
        steps.append(step)
    assert steps == sorted(steps)
    assert steps[1] > 0


@every_host
@pytest.mark.parametrize("background", [True, False])
def test_full_disk_loses_no_checkpoint(host, background):
    """With a limit on file size, the operating system fails the write part of the way through."""
    resource = pytest.importorskip("resource")
    run_resumable(host, kill_at=2)
    assert get_saved_step() == 2
    before = sorted(Path("run").rglob("*"))
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (1000, limits[1]))
    try:
        with pytest.raises(OSError, match="earlier checkpoints are intact") as failure:
            run_resumable(host, background=background)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert failure.value.errno == errno.EFBIG
    assert sorted(Path("run").rglob("*")) == before
    assert run_resumable(host).moves == rates([0.05, 0.025])


def test_pruning_leaves_other_files_alone():
    other_files = [
        Path("run", name) for name in ("step-00000001.pt", "notes.txt", "step-00000001-0001-0badcafe.npz.bak")
    ]
    Path("run").mkdir()
    for path in other_files:
        path.write_text("mine")
    run("numpy", [Checkpoint("run", "1 step", keep=1)])
    assert set(Path("run").iterdir()) == {*other_files, Checkpoint.latest("run")}
    assert (Checkpoint.latest("nowhere"), Checkpoint.best("run")) == (None, None)


@pytest.mark.parametrize("host", ["torch", "numpy", "paddle", "hapi"])
def test_resume_from_a_damaged_checkpoint_names_it_and_the_remedy(host):
    run_resumable(host, kill_at=3)
    latest = Checkpoint.latest("run")
    os.truncate(latest / "run.npz" if latest.is_dir() else latest, 200)
    with pytest.raises(ValueError, match=f"{latest.name} cannot be read.*earlier one"):
        run_resumable(host, resume=latest)


class MaliciousObject:
    def __reduce__(self):
        return os.mkdir, ("ran",)


@pytest.mark.parametrize("host", ["torch", "paddle"])
def test_loading_runs_no_code(host):
    run_resumable(host, kill_at=3)
    latest = Checkpoint.latest("run")
    file = io.BytesIO()
    (torch.save if host == "torch" else pickle.dump)({"model": MaliciousObject()}, file)
    (latest / "model.pdparams" if latest.is_dir() else latest).write_bytes(file.getvalue())
    with pytest.raises(ValueError, match="cannot be read"):
        run_resumable(host)
    assert not Path("ran").exists()


def test_foreign_and_mismatched_checkpoints_are_rejected():
    torch.save({"model": {}}, "foreign.pt")
    with pytest.raises(ValueError, match=r"foreign.pt holds no epochend state.*load only the weights"):
        LoopHook(Weight().optimizer, resume="foreign.pt")
    run_resumable("torch")
    with pytest.raises(ValueError, match=r"does not fit.*as they were when it was saved"):
        LoopHook(Weight(0.1, 0.2).optimizer, resume=Checkpoint.latest("run"))
    with pytest.raises(ValueError, match=r"Checkpoint.latest\(dir\)"):
        LoopHook(Weight().optimizer, resume="run")


def test_unloadable_state_is_rejected_when_saved():
    class UnloadableState:
        load_state_dict = print

        def state_dict(self):
            return {"path": Path("x")}

    with pytest.raises(TypeError, match=r"would not load.*pathlib"):
        run("torch", [Checkpoint("run")], adapter={"state": {"unloadable": UnloadableState()}})
    assert Checkpoint.latest("run") is None


def test_trainable_only_omits_frozen_parameters_and_keeps_those_frozen_later():
    def train(steps, frozen_value=1.0):
        model = torch.nn.ParameterDict({name: torch.zeros(1) for name in ("base", "early", "head")})
        model["base"].requires_grad_(False).fill_(frozen_value)
        optimizer = torch.optim.SGD([model["early"], model["head"]], 1.0)
        checkpoint = Checkpoint("run", "3 steps", trainable_only=True)
        hook = LoopHook(optimizer, [checkpoint], steps=steps, model=model, resume=Checkpoint.latest("run"))
        for step in hook.steps():
            model["early"].requires_grad_(step == 0)
            optimizer.zero_grad()
            sum(model.values()).sum().backward()
            optimizer.step()
            hook.step_end()
        return [each.item() for each in model.values()]

    train(4)
    assert "base" not in torch.load(Checkpoint.latest("run"))["model"]
    with pytest.raises(ValueError, match="base"):
        train(6, frozen_value=2.0)
    assert train(6) == [1, -1, -6]


def test_best_checkpoint_holds_the_weights_that_were_scored():
    model = torch.nn.Linear(1, 1, bias=False)
    torch.nn.init.zeros_(model.weight)
    callbacks = [Checkpoint("run", "99 steps", monitor="val_loss"), EMA(half_life="1 step")]
    hook = LoopHook(torch.optim.SGD(model.parameters(), 0.1), callbacks, steps=4, model=model)
    scored = []
    for step in hook.steps():
        model.weight.detach().add_(1)
        hook.step_end()
        with hook.evaluation():
            scored.append(model.weight.item())
        hook.eval_end({"val_loss": abs(step - 1)})
    assert torch.load(Checkpoint.best("run"))["model"]["weight"].item() == scored[1] == pytest.approx(5 / 3)


@pytest.mark.parametrize(
    ("arguments", "parameter"),
    [
        ({"dir": ""}, "dir"),
        ({"dir": None}, "dir"),
        ({"keep": 0}, "keep"),
        ({"mode": "min"}, "mode"),
        ({"background": "no"}, "background"),
        ({"trainable_only": 1}, "trainable_only"),
    ],
)
def test_invalid_argument_is_named(arguments, parameter):
    with pytest.raises(InvalidArgumentError) as failure:
        Checkpoint(**{"dir": "run", **arguments})
    assert failure.value.parameter == parameter
