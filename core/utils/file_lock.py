"""An exclusive lock on a file or directory that the operating system releases when its process ends."""

from __future__ import annotations

import errno
import os
import sys
import time
import weakref
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from .errors import logger

LOCK_FILE_NAME = ".epochend-lock"
ACQUIRE_TIMEOUT_SECONDS = 1.0
"""Long enough to outlast an `is_locked` probe, or a newly forked child's copy of the descriptor."""
_RETRY_SECONDS = 0.02
_UNSUPPORTED_ERRNOS = {errno.ENOSYS, errno.ENOLCK, errno.ENOTSUP, errno.EOPNOTSUPP, errno.EINVAL, errno.EBADF}
_NETWORK_FILE_SYSTEMS = ("beegfs", "ceph", "cifs", "fuse", "gpfs", "lustre", "nfs", "panfs", "smb", "wekafs")

_holders: weakref.WeakValueDictionary[tuple[int, int], FileLock] = weakref.WeakValueDictionary()
"""The locks that this process holds, by the device and inode of the locked path."""


class PathInUseError(FileExistsError):
    """Another run that is still alive uses the same file or directory."""


class FileLock:
    """One run's exclusive use of an existing file or directory. It follows the inode through a rename.

    Another process is rejected. In the same process the later lock takes over, because an abandoned hook
    cannot be told from a live one; the earlier lock then raises from `require_held`. On a file system
    without locks, only that takeover is detected.

    Args:
        path: The file or directory. It must exist when `acquire` is called.
    """

    def __init__(self, path: Path) -> None:
        self.path = path.absolute()
        self.is_superseded = False
        """Whether a later lock in this process has taken over."""
        self._key = (0, 0)
        self._descriptor = -1
        self._finalizer: weakref.finalize[..., FileLock] | None = None

    def check_available(self) -> None:
        """Raise `PathInUseError` if another process holds the lock. It creates and changes nothing."""
        if self.path.exists() and _get_key(self.path) not in _holders:
            self._retry_until(lambda: not is_locked(self.path))

    def acquire(self) -> None:
        """Take the lock, unless this object holds it.

        Raises:
            PathInUseError: Another process holds it.
        """
        key = _get_key(self.path)
        holder = _holders.get(key)
        if holder is self:
            return
        self.release()
        if holder is not None:
            holder._yield_to_successor()
        self._retry_until(self._try_acquire)
        self._key = key
        self.is_superseded = False
        _holders[key] = self

    def require_held(self) -> None:
        """Raise `PathInUseError` if a later lock in this process has taken over."""
        if self.is_superseded:
            raise PathInUseError(
                f"A second run in this process began to use {self.path} while this run was still using it. "
                "Give each hook its own path."
            )

    def is_held_in_process(self) -> bool:
        """Whether this lock, or one that has taken over from it, is held."""
        return self._key in _holders

    def release(self) -> None:
        """Release the lock, if this object holds it."""
        if _holders.get(self._key) is self:
            del _holders[self._key]
        if self._finalizer is not None:
            self._finalizer()

    def __reduce__(self) -> tuple[type[FileLock], tuple[Path]]:
        """A copy does not hold the lock."""
        return FileLock, (self.path,)

    def _yield_to_successor(self) -> None:
        self.release()
        self.is_superseded = True

    def _retry_until(self, attempt: Callable[[], bool]) -> None:
        for _ in range(round(ACQUIRE_TIMEOUT_SECONDS / _RETRY_SECONDS) + 1):
            if attempt():
                return
            time.sleep(_RETRY_SECONDS)
        raise PathInUseError(
            f"{self.path} is in use by a run in another process that is still alive. End that run, or give "
            "this one its own path."
        )

    def _try_acquire(self) -> bool:
        from filelock import lock_descriptor

        target = _get_lock_target(self.path)
        lock_file = None if target == self.path else target
        descriptor = os.open(target, os.O_RDONLY if target.is_dir() else os.O_RDWR | os.O_CREAT, 0o666)
        is_acquired = False
        try:
            # The previous holder may have unlinked the lock file between our open and our lock.
            is_acquired = lock_descriptor(descriptor, blocking=False) and _is_same_file(descriptor, target)
        except OSError as error:
            if error.errno not in _UNSUPPORTED_ERRNOS:
                raise
            logger.warning(
                "%s does not support locks, so a second run there would not be detected.", self.path
            )
            is_acquired = True
        finally:
            if not is_acquired:
                os.close(descriptor)
        if is_acquired:
            self._descriptor = descriptor
            self._finalizer = weakref.finalize(self, _unlock, descriptor, lock_file)
        return is_acquired

    def _drop_inherited_descriptor(self) -> None:
        if self._finalizer is not None and self._finalizer.detach():
            os.close(self._descriptor)


def is_locked(path: Path) -> bool | None:
    """Whether any process holds a `FileLock` on `path`, or `None` if its file system cannot tell.

    It needs only read access, creates nothing, and does not make a concurrent `acquire` fail.
    """
    try:
        descriptor = os.open(_get_lock_target(path), os.O_RDONLY)
    except (FileNotFoundError, NotADirectoryError):
        return False
    except OSError:
        return None
    try:
        if sys.platform == "win32":
            from filelock import lock_descriptor

            return not lock_descriptor(descriptor, blocking=False)
        import fcntl

        # filelock has only exclusive locks, with which two probes would report each other as the holder.
        fcntl.flock(descriptor, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except (BlockingIOError, PermissionError):
        return True
    except OSError:
        return None
    finally:
        os.close(descriptor)
    return False


def _get_lock_target(path: Path) -> Path:
    """`path` itself where possible, so that a listing of the directory shows no extra file.

    Windows cannot open a directory, and its locks block readers. A network file system shows other machines
    the lock on a file, but not the lock on a directory.
    """
    if path.is_dir():
        return path / LOCK_FILE_NAME if os.name == "nt" or _is_on_network(path) else path
    return path.with_name(f".{path.name}{LOCK_FILE_NAME}") if os.name == "nt" else path


def _is_on_network(path: Path) -> bool:
    device = path.stat().st_dev
    device_number = f"{os.major(device)}:{os.minor(device)}"
    with suppress(OSError), open("/proc/self/mountinfo", errors="replace") as mounts:
        for line in mounts:
            if line.split()[2] == device_number:
                return line.partition(" - ")[2].startswith(_NETWORK_FILE_SYSTEMS)
    return False


def _get_key(path: Path) -> tuple[int, int]:
    status = path.stat()
    return status.st_dev, status.st_ino


def _is_same_file(descriptor: int, path: Path) -> bool:
    try:
        return os.path.samestat(os.fstat(descriptor), path.stat())
    except FileNotFoundError:
        return False


def _unlock(descriptor: int, lock_file: Path | None) -> None:
    from filelock import unlock_descriptor

    if lock_file is not None:
        with suppress(OSError):  # Windows cannot unlink an open file
            lock_file.unlink()
    with suppress(OSError):
        unlock_descriptor(descriptor)
    os.close(descriptor)


def _drop_inherited_locks() -> None:
    """A forked data loader worker may outlive a killed run, and would keep its lock alive."""
    for lock in list(_holders.values()):
        lock._drop_inherited_descriptor()
    _holders.clear()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_drop_inherited_locks)
