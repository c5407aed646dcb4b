"""A run's directory loses no work: branches, locks, non-finite state, damage, and the final save."""

import errno
import json
import math
import multiprocessing
import os
import random
import stat
import struct
from pathlib import Path

import numpy as np
import pytest
from hosts import by_epoch, every_host, rates, run
from operating import get_saved_step, get_step, inject_actions, list_saved_steps

from epochend.callbacks import Checkpoint, LambdaCallback, LoopHook, Steering
from epochend.callbacks.checkpointing.stores.local import LocalStore
from epochend.core import optimizers
from epochend.core.utils import file_lock

pytestmark = pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")


def read_files(directory="run"):
    return {path: path.read_bytes() for path in Path(directory).rglob("*") if path.is_file()}


def create_hook(callbacks, **options):
    weight = optimizers.Parameter(np.zeros(1))
    return LoopHook(optimizers.SGD([weight], 0.1), callbacks, **options), weight


def train(callbacks, steps, values=None, **options):
    """`values` maps a step to the weight after it."""
    hook, weight = create_hook(callbacks, steps=steps, **options)
    for step in hook.steps():
        weight.data[0] = (values or {}).get(step, weight.data[0] + 1)
        hook.step_end()
    return weight.data[0]


# Branches


@every_host
def test_branch_keeps_the_later_checkpoints_and_names_them(host, caplog):
    run(host, [Checkpoint("run", "4 steps")])
    original = read_files()
    last = Checkpoint.latest("run")
    run(host, [Checkpoint("run", "1 step", keep=1)], resume=min(Path("run").iterdir()), kill_at=11)
    assert (get_saved_step(), caplog.text.count("starts a branch")) == (11, 1)
    assert last.name in caplog.text
    run(host, [Checkpoint("run", "1 step", keep=1)], resume=Checkpoint.latest("run"), epochs=5)
    assert original.items() <= read_files().items()
    assert (list_saved_steps(), caplog.text.count("starts a branch")) == ([8, 12, 16, 20], 1)


def test_latest_follows_a_branch_from_its_first_step():
    run("numpy", [Checkpoint("run")])
    run("numpy", [Checkpoint("run")], resume=min(Path("run").iterdir()), kill_at=10)
    assert get_saved_step() == 9


@pytest.mark.parametrize("seed", range(10))
def test_resume_from_any_but_the_newest_checkpoint_deletes_nothing(seed):
    generator = random.Random(seed)
    train([Checkpoint("run", "2 steps", keep=2)], 4)
    for _ in range(8):
        before = read_files()
        source = generator.choice(sorted(before))
        is_newest = source == Checkpoint.latest("run")
        steps = get_step(source) + generator.choice([2, 4, 6])
        assert train([Checkpoint("run", "2 steps", keep=2)], steps, resume=source) == steps
        assert get_saved_step() == steps
        assert is_newest or before.items() <= read_files().items()


# Locks


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
@pytest.mark.parametrize("create_callback", [lambda: Checkpoint("run", "2 steps"), lambda: Steering("run")])
@pytest.mark.parametrize("pause_step", [0, 5])
def test_second_process_is_rejected_until_the_first_is_killed(create_callback, pause_step, monkeypatch):
    monkeypatch.setattr(file_lock, "ACQUIRE_TIMEOUT_SECONDS", 0.0)
    connection, child_connection = multiprocessing.Pipe()

    def pause():
        child_connection.send(Checkpoint.latest("run"))
        child_connection.poll(60)

    def train_first():
        run("numpy", [create_callback()], loss=inject_actions({pause_step: pause}))

    first = multiprocessing.get_context("fork").Process(target=train_first)
    first.start()
    try:
        assert connection.poll(60)
        before = read_files()
        with pytest.raises(FileExistsError, match="in use by a run in another process"):
            run("numpy", [create_callback()], resume=Checkpoint.latest("run"))
        assert read_files() == before
    finally:
        first.kill()
        first.join()
    assert run("numpy", [create_callback()], resume=Checkpoint.latest("run")).weight == pytest.approx(-1.6)


def test_abandoned_hook_does_not_block_the_next_and_cannot_save_again():
    abandoned, _ = create_hook([Checkpoint("run", "2 steps", background=False)], steps=9)
    for _ in range(3):
        abandoned.step_end()
    train([Checkpoint("run", "2 steps")], 9, resume=Checkpoint.latest("run"))
    before = read_files()
    with pytest.raises(FileExistsError, match="second run in this process"):
        abandoned.step_end()
    assert read_files() == before


def test_rejected_hook_does_not_displace_the_live_one():
    def begin_second_run():
        with pytest.raises(FileExistsError, match="another run"):
            run("numpy", [Steering("run"), Checkpoint("run")])

    run("numpy", [Checkpoint("run"), Steering("run")], loss=inject_actions({5: begin_second_run}))
    assert list_saved_steps() == [8, 12, 16]


# Non-finite state


@pytest.mark.parametrize("value", [math.nan, math.inf])
def test_nonfinite_checkpoints_do_not_evict_finite_ones(value, caplog):
    train([Checkpoint("run", "4 steps", keep=2)], 40, {21: value})
    assert list_saved_steps() == [16, 20, 36, 40]
    assert caplog.text.count("is not finite after 24 steps") == 1
    assert train([Checkpoint("run", "4 steps", keep=2)], 44, resume=Checkpoint.latest("run")) == 44
    assert "is skipped: its state is not finite" in caplog.text
    assert get_saved_step() == 44


def test_state_that_is_never_finite_still_resumes():
    train([Checkpoint("run", "2 steps", keep=1)], 6, {0: -math.inf})
    assert (list_saved_steps(), get_saved_step()) == ([6], 6)


# Damage


def truncate(file):
    os.truncate(file, file.stat().st_size // 2)


def zero_middle(file):
    data = bytearray(file.read_bytes())
    start = len(data) // 4
    data[start : 3 * start] = bytes(2 * start)
    file.write_bytes(data)


DAMAGES = [truncate, zero_middle, lambda file: file.write_bytes(b""), lambda file: file.write_bytes(b"junk")]


@every_host
@pytest.mark.parametrize("damage", DAMAGES, ids=["truncated", "zeroed", "empty", "overwritten"])
def test_damaged_latest_is_skipped_with_a_warning(host, damage, caplog):
    run(host, [Checkpoint("run")], epochs=3, batches=1)
    damaged = Checkpoint.latest("run")
    member = "optimizer.pt" if host == "transformers" else "run.npz"
    damage(damaged / member if damaged.is_dir() else damaged)
    job = run(host, [Checkpoint("run")], epochs=4, batches=1, resume=Checkpoint.latest("run"))
    assert (job.moves, job.weight) == (rates([0.1] * 2), pytest.approx(-0.4))
    assert f"{damaged.name} in run is skipped: it is damaged" in caplog.text
    assert "branch" not in Checkpoint.latest("run").name


def save_sharded(path):
    import torch
    import torch.distributed.checkpoint as dcp

    dcp.save({"weight": torch.ones(100)}, checkpoint_id=path, no_dist=True)
    torch.save({}, path / "run.pt")


def save_trainer_directory(path):
    header = json.dumps({"w": {"dtype": "U8", "shape": [99], "data_offsets": [0, 99]}}).encode()
    path.mkdir()
    (path / "model.safetensors").write_bytes(struct.pack("<Q", len(header)) + header + bytes(99))
    for name in ("trainer_state.json", "epochend.json"):
        (path / name).write_text('{"step": 1}')


@pytest.mark.parametrize(
    ("suffix", "save", "member", "damage"),
    [
        (".dcp", save_sharded, "__0_0.distcp", truncate),
        (".dcp", save_sharded, "__0_0.distcp", Path.unlink),
        (".dcp", save_sharded, ".metadata", truncate),
        (".dcp", save_sharded, "run.pt", Path.unlink),
        (".hf", save_trainer_directory, "model.safetensors", truncate),
        (".hf", save_trainer_directory, "trainer_state.json", truncate),
        (".hf", save_trainer_directory, "epochend.json", Path.unlink),
    ],
)
def test_damaged_member_of_a_directory_is_detected(suffix, save, member, damage):
    path = Path(f"step-00000001-0001-0badcafe{suffix}")
    save(path)
    assert Checkpoint.latest(".") == path
    damage(path / member)
    assert Checkpoint.latest(".") is None


def test_new_run_is_rejected_if_every_checkpoint_is_damaged():
    train([Checkpoint("run", "1 step", keep=1)], 2)
    truncate(Checkpoint.latest("run"))
    with pytest.raises(FileExistsError, match="All of them are damaged"):
        train([Checkpoint("run", "1 step")], 4, resume=Checkpoint.latest("run"))


def test_damaged_best_is_skipped_and_replaced(caplog):
    job = {"batches": 1, "val": by_epoch([3, 1, 2], 1)}
    run("numpy", [Checkpoint("run", monitor="val_loss")], epochs=3, **job)
    truncate(Checkpoint.best("run"))
    assert get_step(Checkpoint.best("run")) == 1
    assert "is damaged" in caplog.text
    run("numpy", [Checkpoint("run", monitor="val_loss")], epochs=5, resume=Checkpoint.latest("run"), **job)
    assert get_step(Checkpoint.best("run")) == 4


@pytest.mark.parametrize("options", [{"monitor": "loss"}, {"monitor": "val_loss", "mode": "max"}, {}])
def test_old_best_survives_a_new_monitor(options):
    job = {"batches": 1, "val": by_epoch([3, 1, 2, 4, 2], 1)}
    run("numpy", [Checkpoint("run", keep=1, monitor="val_loss")], epochs=3, **job)
    old_best = Checkpoint.best("run")
    run("numpy", [Checkpoint("run", keep=1, **options)], epochs=9, resume=Checkpoint.latest("run"), **job)
    assert (old_best.exists(), get_step(Checkpoint.best("run"))) == (True, 4 if options else 2)
    if "mode" not in options:
        assert Checkpoint.best("run", monitor="val_loss") == old_best


# File systems


def test_directory_without_fsync_support_is_usable(monkeypatch):
    real_fsync = os.fsync

    def fsync(descriptor):
        if stat.S_ISDIR(os.fstat(descriptor).st_mode):
            raise OSError(errno.EINVAL, "Invalid argument")
        real_fsync(descriptor)

    monkeypatch.setattr(os, "fsync", fsync)
    train([Checkpoint("run", "2 steps")], 6)
    assert list_saved_steps() == [2, 4, 6]


def test_unusable_directory_fails_at_begin():
    Path("file").touch()
    hook, _ = create_hook([Checkpoint("file/run", "9 steps")], steps=9)
    with pytest.raises(NotADirectoryError):
        hook.begin()


@pytest.mark.parametrize("keep", [None, 3])
def test_saves_do_not_list_the_directory(keep, monkeypatch):
    """So their cost is independent of the number of checkpoints."""
    hook, _ = create_hook([Checkpoint("run", "1 step", keep)], steps=20)
    hook.begin()
    monkeypatch.delattr(LocalStore, "list_names")
    for _ in hook.steps():
        hook.step_end()
    assert list_saved_steps() == list(range(1, 21))[-(keep or 20) :]


# The final save


@pytest.mark.parametrize("style", ["zip", "break", "step_end", "step_begin and step_end", "batches"])
def test_completed_run_is_saved_once_however_its_loop_is_written(style):
    hook, _ = create_hook([Checkpoint("run", "100 steps")], steps=10)
    loops = {
        "zip": lambda: zip(range(10), hook.steps(), strict=False),
        "break": hook.steps,
        "batches": lambda: hook.batches(range(99)),
    }
    for _ in loops.get(style, lambda: range(10))():
        if "step_begin" in style:
            hook.step_begin()
        hook.step_end()
        if style in ("break", "batches") and hook.step == 10:
            break
    assert [path.name[:18] for path in Path("run").iterdir()] == ["step-00000010-0001"]


@every_host
def test_ordinary_run_saves_its_last_step_once(host):
    counter = LambdaCallback()
    saved_steps = []
    counter.before_checkpoint = lambda ctx: saved_steps.append(ctx.step)
    run(host, [Checkpoint("run", "3 epochs"), counter], val=float)
    assert saved_steps == [12, 16]
