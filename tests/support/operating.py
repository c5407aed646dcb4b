"""Shared by the tests of long runs: a simulated clock, and the sender of steering commands."""

import argparse
from pathlib import Path

from epochend.callbacks import Checkpoint
from epochend.callbacks.cli import steer
from epochend.callbacks.operations.command_queue import CommandQueue
from epochend.core import Callback


class Clock(Callback):
    """Replaces the run's clock."""

    lockstep = True
    reads_epoch_loss = False

    def __init__(self):
        self.now = 1000.0

    def prepare(self, ctx):
        ctx.host.clock = lambda: self.now

    def advance_on_call(self, seconds):
        """A job's `loss` or `val` that advances the clock by `seconds`, or by `seconds(step)`."""

        def advance(step, batch=None):
            self.now += seconds(step) if callable(seconds) else seconds
            return 1.0

        return advance


def run_steer_command(*arguments):
    """The exit status of `epochend steer`."""
    parser = argparse.ArgumentParser()
    steer.add_arguments(parser)
    return steer.run(parser.parse_args([str(argument) for argument in arguments]))


def inject_actions(actions, get_loss=lambda step, batch: 1.0):
    """A job's `loss` that runs each action once, inside its step. A list of arguments steers "run"."""
    actions = dict(actions)

    def loss(step, batch):
        action = actions.pop(step, None)
        if callable(action):
            action()
        elif action:
            assert run_steer_command("run", *action, "--wait", 0) == 0
        return get_loss(step, batch)

    return loss


def take_replies(directory="run"):
    """The replies that no sender has taken, oldest first."""
    queue = CommandQueue(Path(directory))
    return [queue.take_reply(path.name) for path in sorted(queue.replies.iterdir())]


def get_causes(history):
    return [(change.step, change.cause) for change in history.changes]


def get_step(checkpoint):
    return int(Path(checkpoint).name.split("-")[1])


def get_saved_step(directory="run"):
    return get_step(Checkpoint.latest(directory))


def list_saved_steps(directory="run"):
    """The steps of the checkpoints in a local directory, in ascending order."""
    return [get_step(path) for path in sorted(Path(directory).glob("step-*"))]


def compute_anneal_rates(start, length):
    return [start * (1 - step / length) for step in range(length)]
