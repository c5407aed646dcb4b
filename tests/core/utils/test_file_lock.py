"""`FileLock` between processes, within one process, and on file systems without locks."""

import copy
import errno
import gc
import multiprocessing
import os
from contextlib import contextmanager
from pathlib import Path

import pytest

from epochend.core.utils import file_lock
from epochend.core.utils.file_lock import FileLock, PathInUseError, is_locked

fcntl = pytest.importorskip("fcntl")
pytestmark = pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")


@pytest.fixture(params=["file", "directory", "network directory"])
def path(request, monkeypatch):
    monkeypatch.setattr(file_lock, "ACQUIRE_TIMEOUT_SECONDS", 0.0)
    monkeypatch.setattr(file_lock, "_is_on_network", lambda path: request.param == "network directory")
    path = Path("run")
    path.touch() if request.param == "file" else path.mkdir()
    return path


@contextmanager
def hold_in_child(path):
    """Yields a process that holds the lock. Its own forked worker lives until the block ends."""
    connection, child_connection = multiprocessing.Pipe()

    def hold():
        connection.close()
        lock = FileLock(path)
        lock.acquire()
        if os.fork() == 0:
            child_connection.send("locked")
        child_connection.poll(60)
        os._exit(0)

    child = multiprocessing.get_context("fork").Process(target=hold)
    child.start()
    try:
        assert connection.poll(60)
        yield child
    finally:
        connection.close()
        child.join()


def test_live_process_blocks_and_killed_process_does_not(path):
    lock = FileLock(path)
    with hold_in_child(path) as child:
        assert is_locked(path)
        for attempt in (lock.check_available, lock.acquire):
            with pytest.raises(PathInUseError, match="another process"):
                attempt()
        child.kill()
        child.join()
        assert is_locked(path) is False
        lock.acquire()
    assert is_locked(path)
    lock.release()
    assert (is_locked(path), list(Path().rglob("*"))) == (False, [path])


def test_later_lock_in_same_process_takes_over(path):
    first = FileLock(path)
    second = FileLock(path)
    first.acquire()
    second.check_available()
    first.require_held()
    second.acquire()
    with pytest.raises(PathInUseError, match="second run in this process"):
        first.require_held()
    first.release()
    copy.deepcopy(second).release()
    assert is_locked(path)
    del second
    gc.collect()
    assert is_locked(path) is False


@pytest.mark.parametrize("code", [errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP])
def test_file_system_without_locks_is_usable(path, code, monkeypatch, caplog):
    def fail(descriptor, operation):
        raise OSError(code, os.strerror(code))

    monkeypatch.setattr(fcntl, "flock", fail)
    lock = FileLock(path)
    lock.acquire()
    assert is_locked(path) is None
    lock.release()
    assert "does not support locks" in caplog.text
    assert list(Path().rglob("*")) == [path]
