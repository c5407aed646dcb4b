"""The files through which commands reach a run, and replies come back.

    steering/run.json           the run's id and its `SteeringStatus`
    steering/inbox/NAME.json    a command, until the run takes it
    steering/replies/NAME.json  the reply, until the sender takes it

Each is written atomically. The process that unlinks a command's file owns it, so none is applied twice.
"""

from __future__ import annotations

import json
import os
import time
from contextlib import suppress
from enum import Enum
from pathlib import Path
from typing import Any, NamedTuple

from .steering_command import Command

_MAX_FILE_BYTES = 4096
_MAX_COMMANDS_PER_POLL = 100
_MAX_MESSAGE_LENGTH = 600


class SteeringStatus(Enum):
    """The `state` in `run.json`."""

    RUNNING = "running"
    INTERRUPTED = "interrupted"
    ENDED = "ended"


class RunMarker(NamedTuple):
    """The latest run to use the queue."""

    run_id: str
    status: SteeringStatus


class Reply(NamedTuple):
    """The outcome of a command."""

    applied: bool
    message: str


class CommandQueue:
    """The `steering` directory inside a run's directory."""

    def __init__(self, directory: Path) -> None:
        self.path = directory.absolute() / "steering"
        self.inbox = self.path / "inbox"
        self.replies = self.path / "replies"
        self._marker = self.path / "run.json"

    def read_marker(self) -> RunMarker:
        """The id and status of the latest run to use the queue."""
        marker = _read_json(self._marker, "run", "state")
        return RunMarker(marker["run"], SteeringStatus(marker["state"]))

    # The run's side

    def create_directories(self) -> None:
        """Create the queue, if it does not exist."""
        for directory in (self.inbox, self.replies):
            directory.mkdir(parents=True, exist_ok=True)

    def write_marker(self, run_id: str, status: SteeringStatus) -> None:
        """Tell senders which run uses the queue, and its status."""
        _write_json(self._marker, {"run": run_id, "state": status.value})

    def take_commands(self, run_id: str) -> list[tuple[str, Command]]:
        """Remove and return the waiting commands with their names, oldest first. Invalid ones get a reply."""
        with os.scandir(self.inbox) as entries:
            names = sorted(each.name for each in entries if _is_command(each))
        if not names or self.read_marker().run_id != run_id:  # a newer run uses the queue
            return []
        commands = []
        for name in names[:_MAX_COMMANDS_PER_POLL]:
            try:
                command = self._read_command(name, run_id)
            except (ValueError, OSError) as error:
                if self.remove_command(name):
                    with suppress(OSError):  # the commands already taken must not be lost
                        self.write_reply(name, Reply(False, str(error)))
            else:
                if self.remove_command(name):
                    commands.append((name, command))
        return commands

    def write_reply(self, name: str, reply: Reply) -> None:
        """Leave a reply for the sender of the command `name`."""
        message = reply.message[:_MAX_MESSAGE_LENGTH]
        _write_json(self.replies / name, {"applied": reply.applied, "message": message})

    def _read_command(self, name: str, run_id: str) -> Command:
        content = _read_json(self.inbox / name, "run", "action", "value")
        if content["run"] != run_id:
            raise ValueError(
                "The command was sent to an earlier run in this directory. Send it again if it still applies."
            )
        return Command(content["action"], content["value"])

    # The sender's side

    def send_command(self, run_id: str, command: Command) -> str:
        """Leave a command for a run, and return its name."""
        name = f"{time.time_ns():020}-{os.urandom(4).hex()}.json"
        _write_json(self.inbox / name, {"run": run_id, "action": command.action, "value": command.value})
        return name

    def remove_command(self, name: str) -> bool:
        """Remove a waiting command. Returns whether this call was the one to remove it."""
        try:
            (self.inbox / name).unlink()
        except OSError:
            return False
        return True

    def take_reply(self, name: str) -> Reply | None:
        """Remove and return the reply to the command `name`, if there is one yet."""
        try:
            reply = _read_json(self.replies / name, "applied", "message")
        except FileNotFoundError:
            return None
        with suppress(OSError):
            (self.replies / name).unlink()
        return Reply(reply["applied"] is True, str(reply["message"]))


def _is_command(entry: os.DirEntry[str]) -> bool:
    return entry.name.endswith(".json") and entry.is_file(follow_symlinks=False)


def _read_json(path: Path, *keys: str) -> dict[str, Any]:
    with path.open("rb") as file:
        data = file.read(_MAX_FILE_BYTES + 1)
    if len(data) > _MAX_FILE_BYTES:
        raise ValueError(
            f"{path.name} is larger than the limit of {_MAX_FILE_BYTES} bytes for a steering file."
        )
    try:
        content = json.loads(data.decode())
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{path.name} is half written, or is not JSON ({error}).") from None
    if not isinstance(content, dict) or content.keys() != set(keys):
        raise ValueError(f"{path.name} must hold exactly the keys {', '.join(keys)}; got {content!r:.80}.")
    return content


def _write_json(path: Path, content: dict[str, Any]) -> None:
    temporary = path.with_name(f".{os.urandom(8).hex()}.partial")
    try:
        temporary.write_bytes(json.dumps(content, ensure_ascii=False).encode(errors="replace"))
        os.replace(temporary, path)
    finally:
        temporary.unlink(missing_ok=True)
