"""Commands reach a run through its directory, are applied once, and get a reply."""

import json
import shutil
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from hosts import Job, cosine, every_host, rates, run
from one_weight import Weight
from operating import (
    Clock,
    compute_anneal_rates,
    get_causes,
    get_saved_step,
    inject_actions,
    run_steer_command,
    take_replies,
)

from epochend.callbacks import Checkpoint, History, LoopHook, LRScheduler, Steering
from epochend.callbacks.operations.command_queue import CommandQueue, SteeringStatus
from epochend.core import LambdaCallback, schedules

INBOX = Path("run/steering/inbox")


def create_steering():
    return Steering("run", "1 step")


def run_resumable(host, **job):
    return run(
        host, [create_steering(), Checkpoint("run", "2 steps")], resume=Checkpoint.latest("run"), **job
    ).moves


def format_command(**fields):
    return json.dumps(
        {"run": CommandQueue(Path("run")).read_marker().run_id, "action": "scale", "value": 0.5, **fields}
    )


def wait_until(condition):
    for _ in range(6000):
        if condition():
            return
        time.sleep(0.01)
    raise TimeoutError


@every_host
def test_each_command_is_applied_once_recorded_and_acknowledged(host):
    commands = {1: ["--scale", 0.5], 4: ["--lr", 0.2], 6: ["--checkpoint"], 9: ["--stop"]}
    history = History()
    callbacks = [
        create_steering(),
        history,
        LRScheduler(schedules.cosine()),
        Checkpoint("run", "9 epochs", None),
    ]
    job = run(host, callbacks, loss=inject_actions(commands), batches=8, accumulate=2, val=lambda step: 1.0)
    assert job.moves == rates(lr * cosine(t, 16) for t, lr in enumerate([0.1] * 2 + [0.05] * 3 + [0.2] * 5))
    assert history.changes == [
        (2, 0.1, 0.05, "Steering: --scale 0.5"),
        (5, 0.05, 0.2, "Steering: --lr 0.2"),
        (7, 0.2, 0.2, "Steering: --checkpoint"),
        (10, 0.2, 0.2, "Steering: --stop"),
    ]
    assert history.stop == (10, "Steering")
    assert [reply.applied for reply in take_replies()] == [True] * 4
    assert sorted(int(path.name.split("-")[1]) for path in Path("run").glob("step-*")) == [2, 5, 7, 10]


@every_host
def test_interrupted_anneal_is_finished_on_resume_and_stays_finished(host, caplog):
    commands = {0: ["--scale", 0.5], 2: ["--anneal", "2 epochs"]}
    moves = run_resumable(host, loss=inject_actions(commands), kill_at=6) + run_resumable(host)
    assert moves == rates([0.1, 0.05, 0.05, *compute_anneal_rates(0.05, 8)])
    assert (get_saved_step(), run_resumable(host)) == (11, [])
    assert "annealed to 0 by a steering command" in caplog.text


@every_host
def test_stopped_run_resumes_with_its_cut_and_without_its_stop(host):
    moves = run_resumable(host, loss=inject_actions({0: ["--scale", 0.5], 4: ["--stop"]}))
    assert (moves, run_resumable(host)) == (rates([0.1] + [0.05] * 4), rates([0.05] * 11))


@every_host
@pytest.mark.parametrize("length", ["10 s", "500 tokens"])
def test_anneal_in_time_or_tokens_survives_a_resume(host, length):
    def run_attempt(commands, **job):
        clock = Clock()
        callbacks = [clock, create_steering(), Checkpoint("run", "1 step")]
        loss = inject_actions(commands, clock.advance_on_call(2))
        resume = Checkpoint.latest("run")
        return run(host, callbacks, loss=loss, tokens=lambda batch: 100, resume=resume, **job).moves

    assert run_attempt({1: ["--anneal", length]}, kill_at=5) + run_attempt({}) == rates(
        [0.1] * 2 + compute_anneal_rates(0.1, 5)
    )


def test_anneal_starts_from_the_curve_takes_cuts_and_can_be_replaced():
    commands = {3: ["--anneal", "50%"], 5: ["--scale", 0.5], 7: ["--anneal", "100 steps"]}
    job = run("numpy", [LRScheduler(schedules.cosine()), create_steering()], loss=inject_actions(commands))
    first = compute_anneal_rates(0.1 * cosine(4, 16), 8)
    assert job.moves[4:] == rates(
        [*first[:2], first[2] / 2, first[3] / 2, *compute_anneal_rates(first[4] / 2, 8)]
    )
    assert "8 steps that the run has left" in take_replies()[-1].message


def test_new_name_discards_a_finished_anneal():
    run_resumable("numpy", loss=inject_actions({0: ["--anneal", "2 steps"]}))
    job = run("numpy", [Steering("run", name="again")], resume=Checkpoint.latest("run"))
    assert job.moves == rates([0.1] * 13)


@pytest.mark.parametrize(
    ("every", "seconds", "applied_at"),
    [(None, 0.01, 11), (None, 0.25, 5), (None, 30, 3), ("1 epoch", 1, 4), ("7 s", 1, 7), ("6 steps", 1, 6)],
)
def test_polling_interval(every, seconds, applied_at):
    clock = Clock()
    loss = inject_actions({2: ["--scale", 0.5]}, clock.advance_on_call(seconds))
    job = run("numpy", [clock, Steering("run", every)], loss=loss)
    assert job.moves == rates([0.1] * applied_at + [0.05] * (16 - applied_at))


def test_command_waits_for_its_own_run_and_no_other(capsys):
    run_resumable("numpy", kill_at=2)
    assert run_steer_command("run", "--scale", 0.5) == 3
    assert "its resume" in capsys.readouterr().err
    assert run_resumable("numpy", kill_at=4) == rates([0.1, 0.05])
    assert run_steer_command("run", "--stop", "--wait", 0) == 0
    assert run("numpy", [create_steering()]).moves == rates([0.1] * 16)
    applied, old = take_replies()
    assert applied.applied and not old.applied and "earlier run" in old.message


def test_unpolled_command_is_rejected_when_the_run_ends(capsys):
    run("numpy", [Steering("run", "99 steps")], loss=inject_actions({3: ["--stop"]}))
    assert take_replies() == [(False, "The run has ended.")]
    assert run_steer_command("run", "--stop") == 1
    assert "has ended" in capsys.readouterr().err and not list(INBOX.iterdir())


def test_command_is_not_acknowledged_if_its_save_fails():
    def raise_disk_full(ctx):
        raise OSError("The disk is full")

    guard = LambdaCallback()
    guard.before_checkpoint = raise_disk_full
    with pytest.raises(OSError, match="full"):
        run(
            "numpy", [create_steering(), Checkpoint("run"), guard], loss=inject_actions({1: ["--checkpoint"]})
        )
    assert take_replies() == [(False, "The run took the command, but failed before saving it.")]


INVALID_COMMANDS = [
    (lambda: "", "half written"),
    (lambda: format_command()[:-9], "half written"),
    (lambda: "[" * 4000, "not JSON"),
    (lambda: b"\xff\xfe{}", "not JSON"),
    (lambda: format_command(value="9" * 10**6), "larger than"),
    (lambda: "[1]", "exactly the keys"),
    (lambda: format_command(more=1), "exactly the keys"),
    (lambda: format_command(action="sacle"), "Did you mean 'scale'"),
    (lambda: format_command(action=["scale"]), "Unknown command"),
    *[
        (lambda action=action, value=value: format_command(action=action, value=value), "above 0")
        for action in ("scale", "lr")
        for value in (-1, 0, float("nan"), float("inf"), 10**400, True, "0.5", None, [0.5])
    ],
    (lambda: format_command(value=5e-324), "above 0"),
    (lambda: format_command(action="stop", value=False), "takes no value"),
    (lambda: format_command(action="anneal", value=500), "must name its unit"),
    (lambda: format_command(action="anneal", value="-5 steps"), "0 or more"),
    (lambda: format_command(action="anneal", value="0 steps"), "more than 0"),
    (lambda: format_command(action="anneal", value="5 tokens"), "counts no tokens"),
    (lambda: format_command(action="checkpoint", value=None), "no Checkpoint"),
]


@every_host
def test_bad_commands_are_rejected_to_their_senders_and_change_nothing(host):
    def send():
        for index, (make, _) in enumerate(INVALID_COMMANDS):
            data = make()
            (INBOX / f"{index:02}.json").write_bytes(data if isinstance(data, bytes) else data.encode())
        (INBOX / "directory.json").mkdir()
        (INBOX / ".unfinished.partial").write_text(format_command())

    history = History()
    assert run(host, [create_steering(), history], loss=inject_actions({2: send})).moves == rates([0.1] * 16)
    assert history.changes == []
    for reply, (_, reason) in zip(take_replies(), INVALID_COMMANDS, strict=True):
        assert not reply.applied and reason in reply.message


def test_rate_commands_are_rejected_beside_a_torch_scheduler():
    import torch

    optimizer = torch.optim.SGD([torch.zeros(1, requires_grad=True)], 0.1)
    torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 1)
    hook = LoopHook(optimizer, [create_steering()], steps=9)
    loss = inject_actions({0: ["--scale", 0.5], 1: ["--anneal", "3 steps"], 2: ["--stop"]})
    for step in hook.steps():
        hook.step_end(loss(step, 0))
    assert ["second scheduler" in reply.message for reply in take_replies()] == [True, True, False]
    assert (hook.step, optimizer.param_groups[0]["lr"]) == (3, 0.1)


def test_stop_waits_for_lightnings_minimum():
    from host_lightning import lightning_fit

    from epochend.callbacks import LightningCallback

    job = Job(loss=inject_actions({1: ["--stop"]}))
    lightning_fit(job, [LightningCallback([create_steering()])], min_steps=7)
    assert len(job.moves) == 7 and "minimum" in take_replies()[0].message


def test_training_continues_if_the_directory_is_deleted(caplog):
    job = run("numpy", [create_steering()], loss=inject_actions({2: lambda: shutil.rmtree("run")}))
    assert job.moves == rates([0.1] * 16)
    assert caplog.text.count("cannot use its directory") == 1


def test_older_run_does_not_take_commands_of_a_newer_run():
    def start_newer_run():
        run("numpy", [create_steering()], kill_at=1)
        run_steer_command("run", "--scale", 0.5, "--wait", 0)

    history = History()
    run("numpy", [create_steering(), history], loss=inject_actions({2: start_newer_run}))
    assert get_causes(history) == [] and len(list(INBOX.iterdir())) == 1
    assert CommandQueue(Path("run")).read_marker().status is SteeringStatus.INTERRUPTED


@pytest.mark.parametrize(
    ("arguments", "status", "expected_output"),
    [
        (["--scale", 0.5], 0, "Applied --scale 0.5 after 3 steps: the learning rate goes from 0.1 to 0.05."),
        (["--checkpoint"], 1, "Rejected: This run has no Checkpoint"),
    ],
)
def test_sender_waits_for_the_reply(arguments, status, expected_output, capsys):
    with ThreadPoolExecutor(1) as executor:
        futures = []

        def send():
            futures.append(executor.submit(run_steer_command, "run", *arguments))
            wait_until(lambda: list(INBOX.glob("*.json")))

        run("numpy", [create_steering()], loss=inject_actions({2: send}))
    assert futures[0].result() == status
    assert expected_output in capsys.readouterr()[status] and take_replies() == []


def test_command_stays_queued_after_a_timeout(capsys):
    statuses = []
    job = run(
        "numpy",
        [create_steering()],
        loss=inject_actions({2: lambda: statuses.append(run_steer_command("run", "--stop", "--wait", 0.01))}),
    )
    assert (statuses, len(job.moves)) == ([3], 3)
    assert "To withdraw it, delete" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("arguments", "expected_output"),
    [
        (["run", "--scale", "-1"], "above 0"),
        (["run", "--lr", "nan"], "above 0"),
        (["run", "--lr", "0"], "above 0"),
        (["run", "--anneal", "500"], "must name its unit"),
        (["run", "--anneal", ""], "a number and a unit"),
        (["run", "--stop", "--wait", "nan"], "--wait must be"),
        (["else\x1b[2Jwhere", "--stop"], "No run has begun"),
    ],
)
def test_invalid_arguments_are_rejected_before_sending(arguments, expected_output, capsys):
    run("numpy", [create_steering()], kill_at=1)
    assert run_steer_command(*arguments) == 1
    output = capsys.readouterr().err
    assert expected_output in output and "\x1b" not in output
    assert not list(INBOX.iterdir()) and [path.name for path in Path().iterdir()] == ["run"]


def test_command_line_imports_nothing_heavy():
    code = "import sys, epochend.callbacks.cli.steer; print(*sys.modules)"
    loaded = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout
    assert not {"numpy", "torch", "paddle", "lightning", "pydantic", "rich", "yaml"} & set(loaded.split())


def test_two_hooks_with_one_directory_are_rejected():
    hooks = [LoopHook(Weight().optimizer, [create_steering()], steps=9) for _ in range(2)]
    for hook in hooks:
        hook.begin()
    with pytest.raises(ValueError, match="Two hooks have a Steering"):
        hooks[0].step_end()
    hooks[1].close()
    with pytest.raises(ValueError, match="Two Steering callbacks"):
        run("numpy", [Steering("run"), Steering("./run", name="second")])


def test_url_is_rejected_at_construction_without_its_credentials():
    with pytest.raises(ValueError, match="mounted file system; got the URL 's3://bucket/run'"):
        Steering("s3://key:secret@bucket/run")
