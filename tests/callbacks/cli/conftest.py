"""The fixture that runs the `epochend` command in this process."""

from pathlib import Path

import pytest
from command_line import PLAN

from epochend.callbacks.cli import main


@pytest.fixture
def epochend(capsys, monkeypatch):
    """Runs the command and checks its exit code. Returns stdout, or stderr if `code` is not 0."""
    Path("plan.yaml").write_text(PLAN)
    monkeypatch.setenv("COLUMNS", "110")
    for name in ("FORCE_COLOR", "NO_COLOR", "TTY_COMPATIBLE"):
        monkeypatch.delenv(name, raising=False)

    def run_command(*arguments, code=0):
        capsys.readouterr()
        try:
            exit_code = main([str(argument) for argument in arguments])
        except SystemExit as error:
            exit_code = error.code
        stdout, stderr = capsys.readouterr()
        assert exit_code == code, stderr
        assert not (code and stdout)
        return stderr if code else stdout

    return run_command
