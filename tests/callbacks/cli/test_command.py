"""The `epochend` command's arguments, exit codes and dependencies."""

import os
import subprocess
import sys
from importlib.metadata import version
from pathlib import Path

import pytest
from command_line import BASE_INSTALL, EXAMPLE
from hosts import run

from epochend.callbacks import (
    from_config,
)


@pytest.mark.parametrize(
    ("arguments", "code", "message"),
    [
        ("", 2, "COMMAND"),
        ("previw plan.yaml", 2, "preview"),
        ("inspect absent.pt", 1, "absent.pt: No such file"),
        ("inspect plan.yaml", 1, "not a checkpoint"),
        ("inspect .", 1, "holds no checkpoint"),
        ("inspect", 2, "PATH"),
    ],
)
def test_bad_arguments_give_message_and_exit_code(epochend, arguments, code, message):
    assert message in epochend(*arguments.split(), code=code)


def test_help_and_version(epochend):
    assert epochend("--version") == f"epochend {version('epochend')}\n"
    for name in ("preview", "inspect", "list", "steer"):
        assert name in epochend("--help") and f"usage: epochend {name}" in epochend(name, "--help")
    Path("help.yaml").write_text(epochend("preview", "--help").split("file:\n")[-1].rpartition("\n\n")[0])
    assert "10,000 steps in 20 epochs" in epochend("preview", "help.yaml")


def test_command_runs_without_frameworks(epochend):
    run("torch", from_config("plan.yaml"), epochs=6, val=lambda done: 1.0, kill_at=15)
    script = BASE_INSTALL + (
        "assert not {'yaml', 'rich', 'plotext', 'pydantic', 'numpy'} & set(sys.modules)\n"
        "assert main(['preview', 'plan.yaml', '--resume', 'run']) == main(['inspect', 'run']) == 0\n"
        "assert main(['list']) == 0\n"
        "assert main(['preview', 'plan.yaml', '--plot', 'a.png']) == 0\n"
    )
    environment = {**os.environ, "PYTHONIOENCODING": "ascii"}
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, env=environment)
    assert result.returncode == 0, result.stderr
    assert (
        "14 of 24" in result.stdout
        and "***" in result.stdout
        and "\\u" not in result.stdout.split("Callbacks")[0]
    )
    assert Path("a.png").exists()


def test_closed_pipe_exits_silently():
    command = [sys.executable, "-c", BASE_INSTALL + "sys.exit(main())", "preview", EXAMPLE, "--csv"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as child:
        assert child.stdout.readline().strip() == b"step,epoch,lr"
        child.stdout.close()
        assert (child.stderr.read(), child.wait()) == (b"", 141)
