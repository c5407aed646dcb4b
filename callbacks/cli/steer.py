"""`epochend steer`: send a command to a run that has a `Steering` callback, and wait for its reply."""

from __future__ import annotations

import argparse
import sys
import time

from ...core.utils.errors import escape_text
from ...core.utils.validation import validate_nonnegative
from ..checkpointing.stores import parse_local_directory
from ..operations.command_queue import CommandQueue, Reply, SteeringStatus
from ..operations.steering_command import ACTIONS, Command

APPLIED = 0
REJECTED = 1
NO_REPLY = 3
_POLL_SECONDS = 0.05


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Declare the command's arguments."""
    parser.add_argument("dir", metavar="DIR", help="the directory that the run gave to Steering")
    action = parser.add_mutually_exclusive_group(required=True)
    action.add_argument("--scale", type=float, metavar="FACTOR", help="multiply the learning rate")
    action.add_argument("--lr", type=float, metavar="RATE", help="set the learning rate (a schedule's peak)")
    action.add_argument(
        "--anneal", metavar="DURATION", help='go to rate 0 over "500 steps" or "10 min", and stop'
    )
    action.add_argument("--checkpoint", action="store_true", default=None, help="save now")
    action.add_argument("--stop", action="store_true", default=None, help="save and stop")
    parser.add_argument(
        "--wait",
        type=float,
        default=30.0,
        metavar="SECONDS",
        help="how long to wait for the reply (default: 30); 0 only sends",
    )
    parser.epilog = (
        "Exit status: 0 applied (or sent, with --wait 0), 1 rejected, 2 bad usage, 3 no reply yet."
    )


def run(args: argparse.Namespace) -> int:
    """Send the command, print its outcome, and return the exit status."""
    action, value = next((name, value) for name in ACTIONS if (value := getattr(args, name)) is not None)
    try:
        command = Command(action, None if value is True else value)
        timeout = validate_nonnegative(args.wait, "--wait")
        exit_status, message = _send_command(CommandQueue(parse_local_directory(args.dir)), command, timeout)
    except (ValueError, OSError) as error:
        exit_status = REJECTED
        message = f"Rejected: {error}"
    print(escape_text(message), file=sys.stderr if exit_status else sys.stdout)
    return exit_status


def _send_command(queue: CommandQueue, command: Command, timeout: float) -> tuple[int, str]:
    try:
        marker = queue.read_marker()
    except (FileNotFoundError, NotADirectoryError):
        raise ValueError(
            f"No run has begun with Steering({str(queue.path.parent)!r}) among its callbacks."
        ) from None
    if marker.status is SteeringStatus.ENDED:
        raise ValueError("The run has ended.")
    name = queue.send_command(marker.run_id, command)
    reply = _wait_for_reply(queue, name, timeout) if timeout else None
    if reply is not None:
        if reply.applied:
            return APPLIED, f"Applied {reply.message}"
        return REJECTED, f"Rejected: {reply.message}"
    command_path = queue.inbox / name
    if command_path.exists():
        event = "its next poll" if queue.read_marker().status is SteeringStatus.RUNNING else "its resume"
        progress = (
            f"{command} waits for the run to take it at {event}. To withdraw it, delete {command_path}."
        )
    else:
        progress = f"The run has taken {command}, and replies once it is saved."
    return NO_REPLY if timeout else APPLIED, f"{progress} The reply will be in {queue.replies / name}."


def _wait_for_reply(queue: CommandQueue, name: str, timeout: float) -> Reply | None:
    """The reply, or `None` if `timeout` expires or the run is interrupted first."""
    deadline = time.monotonic() + timeout
    while True:
        status = queue.read_marker().status
        if reply := queue.take_reply(name):
            return reply
        if status is SteeringStatus.ENDED and queue.remove_command(name):
            return Reply(False, "The run has ended.")
        if status is SteeringStatus.INTERRUPTED or time.monotonic() >= deadline:
            return None
        time.sleep(_POLL_SECONDS)
