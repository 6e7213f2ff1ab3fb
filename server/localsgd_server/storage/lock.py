"""The lock by which one coordinator at a time holds a folder."""

from pathlib import Path

import filelock

from localsgd_common.errors import StorageError


def lock_folder(directory: Path) -> filelock.BaseFileLock:
    """Make the folder if need be, and return its lock, which the caller must release."""
    lock = filelock.FileLock(directory / "lock", timeout=2, thread_local=False)
    try:
        directory.mkdir(mode=0o700, parents=True, exist_ok=True)
        lock.acquire()
    except filelock.Timeout:
        raise StorageError(f"another coordinator is using {directory}") from None
    except OSError as error:
        raise StorageError(f"cannot use {directory} for a run: {error.strerror}") from None
    return lock
