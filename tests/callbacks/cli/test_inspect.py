"""`epochend inspect`."""

import json
import math
import os
import pickle
import subprocess
import sys
import zipfile
from pathlib import Path

import fsspec
import numpy as np
import pytest
from command_line import RATES, get_column, split_lines
from hosts import by_epoch, every_host, rates, run

from epochend.callbacks import (
    Checkpoint,
    EarlyStopping,
    History,
    LambdaCallback,
    LoopHook,
    LRScheduler,
    Preemption,
    ReduceOnPlateau,
    from_config,
)
from epochend.callbacks.cli import run_summary
from epochend.core import optimizers, schedules

SAMPLES = Path(__file__).parents[2] / "formats/1"


@every_host
def test_inspect_and_resume_each_hosts_checkpoint(epochend, host):
    run(host, from_config("plan.yaml"), epochs=6, val=lambda done: 1.0, kill_at=15)
    lines = split_lines(epochend("inspect", "run"))
    assert lines == split_lines(epochend("inspect", Checkpoint.latest("run")))
    assert {
        "steps done 14 of 24 (58%)",
        "epochs done 3 of 6, and 2 steps of the next",
        "learning rate 0.05 (declared as 0.1)",
        f"next applied rate {RATES[14]:.6g}",
        "latest changes step 12, ReduceOnPlateau(val_loss): lr 0.1 to 0.05",
        "best 1; 2 values counted as no better",
    } <= set(lines)
    table = epochend("preview", "plan.yaml", "--resume", "run", "--csv")
    assert get_column(table) == rates(RATES[14:]) and get_column(table, "epoch") == [3, 3, 4, 4, 4, 4]
    assert f"14 3 {RATES[14]:.4g} in cosine" in split_lines(
        epochend("preview", "plan.yaml", "--resume", "run")
    )


@pytest.mark.parametrize(("kill_at", "status", "step"), [(None, "finished", 6), (5, "unknown", 4)])
def test_length_in_tokens_replaces_the_hosts_limit(epochend, kill_at, status, step):
    job = {"epochs": 9, "tokens": lambda index: 10, "adapter": {"length": "60 tokens"}, "kill_at": kill_at}
    run("numpy", [Checkpoint("run", "2 steps")], **job)
    (summary,) = json.loads(epochend("inspect", "run", "--json"))
    assert (summary["status"], summary["step"], summary["planned_steps"]) == (status, step, None)
    assert {f"steps done {step}", "length 60 tokens"} <= set(split_lines(epochend("inspect", "run")))


def test_history_causes_are_escaped(epochend):
    cause = "[bold]\x1b[2J:smile: $a^$"
    recorder = LambdaCallback(epoch_end=lambda ctx: ctx.record(cause) if ctx.epoch == 0 else None)
    callbacks = [
        ReduceOnPlateau("val_loss", 0.5, 1),
        EarlyStopping("val_loss", 2),
        recorder,
        History("h.jsonl"),
    ]
    run("numpy", callbacks, val=lambda done: 1.5)
    text = epochend("inspect", "h.jsonl", "--plot", "h.png")
    assert "\x1b" not in text and os.path.getsize("h.png")
    assert {
        "h.jsonl: 12 steps in 3 epochs",
        r"4 1 0.1 A [bold]\x1b[2J:smile: $a^$",
        "8 2 0.05 B ReduceOnPlateau(val_loss): lr 0.1 to 0.05",
        "12 C stopped by EarlyStopping(val_loss)",
        "Latest metrics: val_loss 1.5, loss 1",
    } <= set(split_lines(text))


def create_state():
    optimizer = optimizers.SGD([optimizers.Parameter(np.zeros(1))], 0.1)
    hook = LoopHook(optimizer, [LRScheduler(schedules.linear())], steps=4)
    hook.step_end()
    return hook.state_dict()


class RunsCode:
    def __reduce__(self):
        return os.mkdir, ("ran",)


def test_user_saved_states_are_found_and_run_no_code(epochend):
    import argparse
    import collections

    import torch

    others = [RunsCode(), argparse.Namespace(a=1), np.ones(2), {1, 2}, collections.deque([1]), Path("a"), int]
    contents = {"model": torch.nn.Linear(2, 2), "others": others, RunsCode(): 1, "hook": create_state()}
    torch.save(collections.OrderedDict(contents), "own.pt")
    Path("own.pkl").write_bytes(pickle.dumps(contents))
    Path("own.json").write_text(json.dumps(create_state()))
    os.mkdir("sharded.dcp")
    torch.save({"run": create_state()}, "sharded.dcp/run.pt")
    for name in ("own.pt", "own.pkl", "own.json", "sharded.dcp"):
        assert {"steps done 1 of 4 (25%)", "next applied rate 0.075"} <= set(
            split_lines(epochend("inspect", name))
        )
    torch.save({"model": RunsCode()}, "other.pt")
    assert "holds no epochend state" in epochend("inspect", "other.pt", code=1)
    assert not os.path.exists("ran")


def test_damaged_files_are_reported(epochend):
    run("numpy", [Checkpoint("run")], epochs=1)
    whole, state = Checkpoint.latest("run").read_bytes(), create_state()
    cycle = {**state, "callbacks": {}}
    cycle["callbacks"]["self"] = cycle
    np.savez("foreign.npz", a=np.ones(1))
    with zipfile.ZipFile("huge.pt", "w") as archive:
        archive.writestr("a/data.pkl", b"")
        archive.infolist()[0].file_size = 10**9
    files = {
        "empty.pt": b"",
        "cut.npz": whole[: len(whole) // 2],
        "cut.pkl": pickle.dumps(state)[:-30],
        "cycle.pkl": pickle.dumps(cycle),
        "deep.json": b"[" * 100_000,
        "newer.json": json.dumps({**state, "epochend": 99}).encode(),
        "short.json": json.dumps({**state, "rates": {}}).encode(),
        "odd.json": json.dumps({**state, "settings": [3]}).encode(),
        "history.jsonl": b'{"type": "run", "epochend": 1, "id": "a"}\nnonsense\n',
        "newer.jsonl": b'{"type": "run", "epochend": 99, "id": "a"}\n{"type": "step"}\n',
    }
    for name, content in files.items():
        Path(name).write_bytes(content)
    for name in [*files, "foreign.npz", "huge.pt"]:
        assert (message := epochend("inspect", name, code=1)).startswith(f"epochend: {name}")
        assert ("pgrade" in message) == name.startswith("newer")
        assert name in epochend("preview", "plan.yaml", "--resume", name, code=1)


def train(directory, *callbacks, **job):
    recorders = [Checkpoint(directory, monitor="val_loss"), History(f"{directory}/history.jsonl")]
    run("numpy", [*callbacks, *recorders], val=by_epoch([3, 2, 2.5, 2.5]), **job)


def inspect_as_json(epochend, *paths):
    return json.loads(epochend("inspect", "--json", *paths), parse_constant=pytest.fail)


def test_status_and_best_come_first(epochend):
    train("run", EarlyStopping("val_loss", 1))
    expected = ["Best: val_loss 2 at step 8", f"Best file: {Checkpoint.best('run')}"]
    lines = split_lines(epochend("inspect", "run", "--plot", "run.png"))
    assert lines[:3] == ["Status: stopped, at step 12 of 16: EarlyStopping(val_loss)", *expected]
    assert lines.index("training loss") < lines.index("applied learning rate")
    lines = split_lines(epochend("inspect", "run/history.jsonl"))
    assert lines[:3] == ["Status: stopped, at step 12: EarlyStopping(val_loss)", *expected]


def test_several_runs_are_compared(epochend):
    train("a")
    with pytest.raises(SystemExit):
        train("b", Preemption(after="6 steps"), lr=0.2)
    with pytest.raises(ZeroDivisionError):
        train("c", LambdaCallback(step_end=lambda ctx: 1 / 0 if ctx.step == 2 else None))
    lines = split_lines(epochend("inspect", "a", "b", "c", "--plot", "all.png"))
    assert lines[:4] == [
        "run status step recent loss rate best",
        "a finished 16 of 16 1 0.1 val_loss 2 at step 8",
        "b preempted 6 of 16 1 0.2 val_loss 3 at step 4",
        "c failed 2 1 0.1",
    ]
    assert "c, failed: ZeroDivisionError: division by zero" in lines
    assert lines.count("applied learning rate") == 1
    assert os.path.getsize("all.png")


def test_json(epochend):
    train("run", ReduceOnPlateau("val_loss", 0.5, 2), loss=lambda done, batch: math.inf)
    assert inspect_as_json(epochend, "run") == [
        {
            "path": "run",
            "status": "finished",
            "cause": None,
            "step": 16,
            "planned_steps": 16,
            "lr": 0.1,
            "loss": "inf",
            "metrics": {"val_loss": 2.5, "loss": "nan"},
            "best": {
                "monitor": "val_loss",
                "mode": "min",
                "value": 2,
                "step": 8,
                "file": str(Checkpoint.best("run")),
            },
            "changes": [{"step": 16, "old": 0.1, "new": 0.05, "cause": "ReduceOnPlateau(val_loss)"}],
            "checkpoint": str(Checkpoint.latest("run")),
            "history": str(Path("run/history.jsonl")),
        }
    ]


def test_live_run_is_told_from_killed_run(epochend, monkeypatch):
    script = (
        "import numpy\nfrom epochend.callbacks import Checkpoint, History, LoopHook\n"
        "from epochend.core import optimizers\n"
        "callbacks = [Checkpoint('run', '1 step', background=False), History('history.jsonl')]\n"
        "hook = LoopHook(optimizers.SGD([optimizers.Parameter(numpy.ones(1))], 0.1), callbacks)\n"
        "hook.step_end(); print(flush=True); input()"
    )

    def get_statuses():
        return [each["status"] for each in inspect_as_json(epochend, "run", "history.jsonl")]

    with subprocess.Popen(
        [sys.executable, "-c", script], stdin=subprocess.PIPE, stdout=subprocess.PIPE
    ) as child:
        child.stdout.readline()
        assert get_statuses() == ["live", "live"]
        child.kill()
    assert get_statuses() == ["killed", "killed"]
    monkeypatch.setattr(run_summary, "is_locked", lambda path: None)
    assert get_statuses() == ["unknown", "unknown"]


def test_status_without_history_or_from_release_0_1(epochend):
    run("numpy", [Checkpoint("finished")])
    run("numpy", [Checkpoint("crashed")], kill_at=6)
    summaries = inspect_as_json(epochend, "finished", "crashed", SAMPLES / "numpy")
    assert [(each["status"], each["step"]) for each in summaries] == [
        ("finished", 16),
        ("unknown", 4),
        ("unknown", 10),
    ]
    assert "needs a History file" in epochend("inspect", "crashed", "--plot", "a.png", code=1)


def test_best_follows_the_monitor_and_the_branch(epochend):
    for resume, values in ((None, [1, 3, 2, 2]), (0, [0, 0, 5, 2])):
        callbacks = [Checkpoint("run", keep=None, monitor="val_loss", mode="max"), History("run/h.jsonl")]
        checkpoint = None if resume is None else min(Path("run").glob("step-*"))
        run("numpy", callbacks, val=by_epoch(values), resume=checkpoint)
    branch, original = (each["best"] for each in inspect_as_json(epochend, "run", "run/h.1.jsonl"))
    assert (branch["value"], branch["step"], branch["file"]) == (5, 12, str(Checkpoint.best("run")))
    assert (original["value"], original["step"], original["file"]) == (3, 8, None)


def test_history_with_reordered_keys_is_read(epochend):
    train("run")
    records = map(json.loads, Path("run/history.jsonl").read_text().splitlines())
    Path("sorted.jsonl").write_text("".join(f"{json.dumps(record, sort_keys=True)}\n" for record in records))
    assert epochend("inspect", "sorted.jsonl").startswith(
        "Status: finished, at step 16\nBest: val_loss 2 at step 8"
    )


def test_urls_are_read(epochend):
    train("run")
    url = f"memory://{Path.cwd().name}/run"
    fsspec.filesystem("memory").put("run", url, recursive=True)
    directory, history = inspect_as_json(epochend, url, f"{url}/history.jsonl")
    assert directory["status"] == history["status"] == "finished"
    assert directory["best"]["file"] == f"{url}/{Checkpoint.best('run').name}"
    assert history["best"]["step"] == 8
