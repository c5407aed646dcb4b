"""Keeps a signal to the whole process group from killing data loader workers.

`torchrun` and `timeout` signal the process group, and the step in progress cannot finish without its
workers. Workers are `multiprocessing`'s daemon processes, so those are moved out of the group.
"""

from __future__ import annotations

import multiprocessing
import os
import threading
import time
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import cache, wraps
from multiprocessing.process import BaseProcess
from typing import Any

from ...core.utils.errors import logger

_instances: weakref.WeakSet[WorkerIsolation] = weakref.WeakSet()


class WorkerIsolation:
    """While an instance exists, each new daemon process starts outside this process's group."""

    def __init__(self) -> None:
        if hasattr(os, "setpgid"):
            _instances.add(self)
            _install_start_hook()

    def isolate_running_workers(self) -> None:
        """Move the daemon processes that were started earlier, and warn of any that cannot be moved."""
        if self not in _instances:
            return
        workers = [each for each in multiprocessing.active_children() if each.daemon]
        if remaining := [each.name for each in workers if not _move_to_own_group(each)]:
            logger.warning(
                "The worker %s was spawned before Preemption was created, so a signal to the whole process "
                "group would kill it. Create Preemption before the first pass over a loader with persistent "
                "workers.",
                remaining[0],
            )

    def __reduce__(self) -> tuple[type[WorkerIsolation], tuple[()]]:
        """A rank that Lightning spawns needs the hook in its own process."""
        return WorkerIsolation, ()


class _ParentMonitor:
    """Unpickling this in a worker makes the worker exit when its parent dies.

    A SIGKILL to the group no longer reaches the worker. torch's own check compares parent process ids, and
    misses the death of a process whose workers are children of a fork server.
    """

    def __reduce__(self) -> tuple[Callable[[], None], tuple[()]]:
        return _start_parent_monitor, ()


def _start_parent_monitor() -> None:
    threading.Thread(target=_exit_with_parent, name="epochend-parent-monitor", daemon=True).start()


def _exit_with_parent() -> None:
    while (parent := multiprocessing.parent_process()) is None:  # it is set after unpickling
        time.sleep(0.1)
    parent.join()
    os._exit(1)


@cache
def _install_start_hook() -> None:
    start = BaseProcess.start

    @wraps(start)
    def start_isolated(process: BaseProcess) -> None:
        if not (_instances and process.daemon):
            start(process)
            return
        vars(process)["_epochend_parent_monitor"] = _ParentMonitor()
        with _launch_outside_group():
            start(process)
        _move_to_own_group(process)

    BaseProcess.start = start_isolated  # type: ignore[method-assign, assignment]


@contextmanager
def _launch_outside_group() -> Iterator[None]:
    """A parent cannot change the group of a child that has called exec, so those start in a new group.

    Workers get a fork server of their own, since the shared one may already be running in our group.
    """
    from multiprocessing import forkserver, util

    server = _get_fork_server(os.getpid())
    server.set_forkserver_preload(vars(forkserver)["_forkserver"]._preload_modules)
    replacements = [
        (util, "spawnv_passfds", _spawn_in_new_group),
        (forkserver, "connect_to_new_process", server.connect_to_new_process),
    ]
    originals = [(module, name, getattr(module, name)) for module, name, _ in replacements]
    for module, name, function in replacements:
        setattr(module, name, function)
    try:
        yield
    finally:
        for module, name, function in originals:
            setattr(module, name, function)


@cache
def _get_fork_server(owner_pid: int) -> Any:
    """One for each process: a forked child cannot use its parent's."""
    from multiprocessing.forkserver import ForkServer

    return ForkServer()


def _spawn_in_new_group(path: bytes, args: Sequence[bytes | str], descriptors: Sequence[int]) -> int:
    import subprocess

    process = subprocess.Popen(args, executable=path, pass_fds=descriptors, process_group=0)
    process.returncode = 0  # `multiprocessing` reaps the child, so `subprocess` must not
    return process.pid


def _move_to_own_group(worker: BaseProcess) -> bool:
    """Returns false if `worker` is still alive in this process's group."""
    with suppress(ProcessLookupError):
        if worker.pid is None or os.getpgid(worker.pid) != os.getpgrp():
            return True
        try:
            os.setpgid(worker.pid, 0)
        except PermissionError:
            return False
        except ProcessLookupError:  # it is not our own child, but a fork server's
            os.getpgid(worker.pid)
            return False
    return True
