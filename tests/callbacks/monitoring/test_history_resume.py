"""A history file across crashes, branches, reruns and other processes."""

import json
import os
import pickle
import random
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from hosts import every_host, rates, run

from epochend.callbacks import Checkpoint, EarlyStopping, History, LoopHook
from epochend.callbacks.monitoring.recording import reader
from epochend.core import STOP_TRAINING, LambdaCallback, optimizers

SAMPLES = Path(__file__).parents[2] / "formats/1"
PATH = Path("history.jsonl")


def create_hook(history, state=None, lr=0.1, **options):
    hook = LoopHook(optimizers.SGD([optimizers.Parameter(np.zeros(1))], lr), [history], **options)
    if state is not None:
        hook.load_state_dict(state)
    return hook


def train_until(end_step, state=None, loss=1.0, save_steps=()):
    """Train with a constant loss, and crash at `end_step`. Returns the states saved at `save_steps`."""
    hook = create_hook(History(PATH), state)
    states = {}
    while hook.step < end_step:
        hook.step_end(loss)
        if hook.step in save_steps:
            states[hook.step] = hook.state_dict()
    hook.close()
    return states


def list_files():
    return sorted(path.name for path in Path().glob("*.jsonl*"))


@every_host
def test_resume_from_older_checkpoint_archives_the_later_history(host, caplog):
    def train(resume, **job):
        history = History(PATH)
        run(host, [Checkpoint("run", "4 steps", keep=None), history], resume=resume, **job)
        return history

    train(None, kill_at=14)
    checkpoints = sorted(Path("run").glob("step-*"))
    original = PATH.read_bytes()
    assert train(checkpoints[0], lr=0.2, kill_at=6).lr[:] == rates([0.1] * 4 + [0.2] * 2)
    assert Path("history.1.jsonl").read_bytes() == original
    assert "history.1.jsonl" in caplog.text
    assert train(checkpoints[-1]).lr[:] == rates([0.1] * 16)
    assert History.load(PATH).changes == []


def test_finished_run_is_archived_even_without_a_later_checkpoint():
    hook = create_hook(History(PATH), steps=6)
    for step in hook.steps():
        hook.step_end(1.0)
        if step == 1:
            state = hook.state_dict()
    train_until(3, state)
    assert [len(History.load(name).lr) for name in list_files()] == [6, 3]


def test_crashes_leave_no_archive(caplog):
    state = train_until(5, save_steps=[3])[3]
    train_until(4, state)
    state = train_until(8, state, save_steps=[6])[6]
    train_until(9, state)
    assert list_files() == ["history.jsonl"]
    assert len(History.load(PATH).lr) == 9
    assert not caplog.records


@pytest.mark.parametrize("seed", range(5))
def test_every_saved_state_resumes_with_its_own_history(seed):
    generator = random.Random(seed)
    saved = [(None, [])]
    for branch in range(20):
        state, losses = generator.choice(saved[1:] or saved)
        end_step = len(losses) + generator.randint(1, 6)
        save_steps = [generator.randint(len(losses) + 1, end_step)]
        ((step, new_state),) = train_until(end_step, state, float(branch), save_steps).items()
        expected = losses + [branch] * (end_step - len(losses))
        assert History.load(PATH).loss == expected
        saved.append((new_state, expected[:step]))


@every_host
@pytest.mark.parametrize("reason", ["length", "early_stop"])
def test_rerun_of_run_that_ended_in_mid_epoch_keeps_its_record(host, reason):
    def stop_at_step_6(ctx):
        return STOP_TRAINING if ctx.progress.steps >= 6 else None

    contents = []
    for _ in range(3):
        history = History(PATH)
        stopper = [LambdaCallback(begin=stop_at_step_6, step_end=stop_at_step_6)] * (reason == "early_stop")
        job = {"steps": 6 if reason == "length" else None, "loss": lambda done, batch: float(done)}
        run(host, [history, *stopper, Checkpoint("run")], resume=Checkpoint.latest("run"), **job)
        assert (history.metrics["loss"], history.metric_steps["loss"]) == ([1.5, 4.5], [4, 6])
        contents.append(PATH.read_text())
    assert contents == contents[:1] * 3
    assert list_files() == ["history.jsonl"]


def test_rerun_after_early_stopping_between_epoch_ends_keeps_the_partial_epoch():
    for _ in range(2):
        history = History(PATH)
        optimizer = optimizers.SGD([optimizers.Parameter(np.zeros(1))], 0.1)
        callbacks = [history, EarlyStopping("val_loss", 1), Checkpoint("run")]
        hook = LoopHook(optimizer, callbacks, epochs=2, steps_per_epoch=9, resume=Checkpoint.latest("run"))
        for step in hook.steps():
            hook.step_end(float(step))
            hook.eval_end({"val_loss": 1})
        assert history.metrics == History.load(PATH).metrics == {"val_loss": [1, 1], "loss": [0.5]}


@pytest.mark.parametrize("path", [PATH, None])
def test_continued_epoch_replaces_its_partial_mean(path):
    history = History(path)
    state = None
    for steps in (2, 4):
        hook = create_hook(history, state, steps=steps, steps_per_epoch=4)
        for step in hook.steps():
            hook.step_end(float(step))
        state = hook.state_dict()
    assert (history.metrics, history.metric_steps) == ({"loss": [1.5]}, {"loss": [4]})


@pytest.mark.parametrize("path", [PATH, None])
def test_scalars_on_both_sides_of_a_save_are_recorded_once(path):
    history = History(path)
    state = None
    for end_step in (4, 6):
        hook = create_hook(history, state)
        while hook.step < end_step:
            hook.log("before", hook.step)
            hook.step_end()
            if hook.step == 2:
                state = hook.state_dict()
            hook.log("after", hook.step)
        hook.close()
    for each in [history, History.load(path)] if path else [history]:
        assert (
            each.metrics == each.metric_steps == {"before": [0, 1, 2, 3, 4, 5], "after": [1, 2, 3, 4, 5, 6]}
        )


def test_resume_reads_earlier_steps_only_on_demand(monkeypatch):
    state = train_until(3, loss=2.0, save_steps=[3])[3]
    history = History(PATH)
    with monkeypatch.context() as patch:
        patch.setattr(reader, "read_history", lambda *args: pytest.fail("the file was parsed"))
        with create_hook(history, state) as hook:
            hook.step_end(1.0)
        assert history.status == "finished"
    PATH.unlink()
    for each in (pickle.loads(pickle.dumps(history)), history):
        assert (each.first_step, each.loss) == (0, [2, 2, 2, 1])


@pytest.mark.parametrize(
    "rewrite",
    [
        lambda lines: [json.dumps(json.loads(line), sort_keys=True) for line in lines],
        lambda lines: [json.dumps(json.loads(line), separators=(",", ":")) for line in lines],
        lambda lines: [f"{line}\r" for line in lines],
        lambda lines: [f"\ufeff{lines[0]}", "", *lines[1:], ""],
    ],
    ids=["sorted keys", "compact", "crlf", "bom and blank lines"],
)
def test_reformatted_file_loads_and_resumes(rewrite):
    state = train_until(5, loss=2.0, save_steps=[3])[3]
    PATH.write_bytes("".join(f"{line}\n" for line in rewrite(PATH.read_text().splitlines())).encode())
    assert reader.is_history_file(PATH)
    assert History.load(PATH).loss == [2] * 5
    train_until(4, state)
    assert History.load(PATH).loss == [2, 2, 2, 1]


def test_file_that_lost_its_end_resumes_with_a_gap(caplog):
    state = train_until(4, save_steps=[4])[4]
    PATH.write_text("".join(PATH.read_text().splitlines(keepends=True)[:3]))
    train_until(5, state)
    assert History.load(PATH).lr[:] == pytest.approx([0.1, 0.1, np.nan, np.nan, 0.1], nan_ok=True)
    assert "may lack some steps" in caplog.text


def test_release_0_1_file_is_archived_at_most_once():
    shutil.copytree(SAMPLES / "numpy", "run")
    with Path("run/history.jsonl").open("a") as file:
        file.write('{"type": "step", "step": 10, "epoch": 3, "lr": 0.1}\n')
    assert History.load("run/history.jsonl").status is None
    for kill_at in (13, 15, 17):
        callbacks = [Checkpoint("run", "2 steps"), History("run/history.jsonl")]
        run("numpy", callbacks, epochs=10, batches=3, kill_at=kill_at, resume=Checkpoint.latest("run"))
    assert [len(History.load(path).lr) for path in sorted(Path("run").glob("*.jsonl"))] == [11, 17]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("nonsense", "line 5, is not a record"),
        ('{"step": 3}', "line 5, is not a record"),
        ('{"type": "step", "step": 1, "epoch": 0, "lr": 1}', "out of order"),
        ('{"type": "step", "step": 1e12, "epoch": 0, "lr": 1}', "out of order"),
        ('{"type": "step", "step": 3, "epoch": 0, "lr": null}', "damaged"),
        ('{"type": "losses", "steps": [7], "values": [1]}', "damaged"),
        ('{"type": "status", "status": "odd"}', "damaged"),
        pytest.param("x" * 2**21, "line 5, is longer", id="long line"),
    ],
)
def test_damaged_record_is_reported(line, message):
    train_until(3)
    PATH.write_text("\n".join([*PATH.read_text().splitlines()[:4], line, ""]))
    with pytest.raises(ValueError, match=rf"history\.jsonl.*{message}"):
        History.load(PATH)


def test_unknown_record_type_is_skipped_with_a_warning(caplog):
    train_until(3)
    PATH.write_text(PATH.read_text().replace('"type": "step"', '"type": "Step"', 1))
    assert len(History.load(PATH).lr) == 2
    assert "['Step'] were skipped" in caplog.text


def test_second_process_is_rejected_and_a_killed_one_blocks_nobody():
    script = (
        "import numpy\nfrom epochend.callbacks import History, LoopHook\n"
        "from epochend.core import optimizers\n"
        f"hook = LoopHook(optimizers.SGD([optimizers.Parameter(numpy.ones(1))], 0.1), [History('{PATH}')])\n"
        "hook.step_end(); hook.state_dict(); print(flush=True); input()"
    )
    with subprocess.Popen(
        [sys.executable, "-c", script], stdin=subprocess.PIPE, stdout=subprocess.PIPE
    ) as child:
        child.stdout.readline()
        contents = PATH.read_bytes()
        with pytest.raises(FileExistsError, match="another process"):
            train_until(2)
        assert (os.listdir(), PATH.read_bytes()) == ([PATH.name], contents)
        child.kill()
    train_until(2)
    assert [len(History.load(name).lr) for name in list_files()] == [1, 2]


def test_abandoned_hook_in_this_process_cannot_write_after_a_takeover():
    abandoned = create_hook(History(PATH))
    for _ in range(3):
        abandoned.step_end(2.0)
        state = abandoned.state_dict()
    abandoned.step_end(2.0)
    train_until(5, state)
    with pytest.raises(FileExistsError, match="second run in this process"):
        abandoned.step_end(2.0)
        abandoned.state_dict()
    abandoned.close()
    assert History.load(PATH).loss == [2, 2, 2, 1, 1]
