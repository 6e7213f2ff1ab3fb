"""Writing files so that they survive a crash or a power cut."""

import glob
import hashlib
import os
import secrets
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO
from urllib.parse import quote

import platformdirs

ABANDONED_AFTER_SECONDS = 3600
IN_USE_SECONDS = 5.0
_LONGEST_NAME = 255 - len("..01234567.partial")


def default_state_folder() -> Path:
    """Return where a site keeps what must outlast it, unless it is given a `state_dir`."""
    return platformdirs.user_state_path("localsgd", appauthor=False)


def make_private_folder(path: Path) -> None:
    """Make a folder, and any above it that are missing, so that only their owner can enter."""
    if not path.parent.exists() and path.parent != path:
        make_private_folder(path.parent)
    path.mkdir(mode=0o700, exist_ok=True)


def file_name(site: str, ending: str) -> str:
    """Return a site's file's name. Quoting can make 27 letters too long for a file system."""
    stem, ending = quote(site, safe=""), quote(ending, safe="")
    if len(stem + ending) > _LONGEST_NAME:
        stem = hashlib.sha256(site.encode()).hexdigest()[:32]
    return stem + ending


def flush_file(fileno: int) -> None:
    """Return once the file's content is on the disk. Windows needs it open for writing."""
    if sys.platform == "darwin":
        import fcntl

        # There `fsync` stops at the drive's cache. Network file systems offer nothing more.
        with suppress(OSError):
            fcntl.fcntl(fileno, fcntl.F_FULLFSYNC)
            return
    getattr(os, "fdatasync", os.fsync)(fileno)


def flush_folder(path: Path) -> None:
    """Make the names of new or renamed files in a folder survive a power cut."""
    # Windows cannot open a folder, and nor can anyone who may only write to it.
    with suppress(PermissionError):
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yield a temporary path to write and close, which then replaces `path` in one step.

    An error or a crash leaves the old file. Of two writers at once, one wins whole.
    """
    _remove_abandoned(path)
    temporary = path.with_name(f".{path.name}.{secrets.token_hex(4)}.partial")
    try:
        yield temporary
        with temporary.open("rb+") as file:
            flush_file(file.fileno())
        _rename(temporary, path)
        flush_folder(path.parent)
    finally:
        temporary.unlink(missing_ok=True)


def write_private(path: Path, content: bytes) -> None:
    """Replace `path` in one step, with a file that only its owner could ever read."""
    with replacing(path) as temporary:
        temporary.touch(0o600, exist_ok=False)
        temporary.write_bytes(content)


def open_to_discard(path: Path) -> BinaryIO:
    """Open a file for reading that is about to be deleted, which Windows must be told."""
    windows = getattr(os, "O_TEMPORARY", 0)
    return open(path, "rb", opener=lambda name, flags: os.open(name, flags | windows))


def _rename(source: Path, target: Path) -> None:
    """Windows refuses while either file is open, as a reader or a virus scanner may have it."""
    deadline = time.monotonic() + IN_USE_SECONDS
    while sys.platform == "win32" and time.monotonic() < deadline:
        with suppress(PermissionError):
            source.replace(target)
            return
        time.sleep(0.05)
    source.replace(target)


def _remove_abandoned(path: Path) -> None:
    """Delete the temporary files of writers that were killed."""
    for temporary in path.parent.glob(f".{glob.escape(path.name)}.*partial"):
        with suppress(OSError):
            if temporary.stat().st_mtime < time.time() - ABANDONED_AFTER_SECONDS:
                temporary.unlink()
