"""Writing a large file past the kernel's cache.

A checkpoint is flushed at once and hardly ever read. Caching it would cost a copy into fresh
memory, and a run's slots would crowd out the uploads that wait in the spool's file.
"""

import os
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from typing import BinaryIO

from localsgd_common.model.layout import allocate, bytes_of

BLOCK_BYTES = 4 << 20


def write_all(file: BinaryIO, data: memoryview) -> None:
    while data:
        data = data[file.write(data) :]


def write_uncached(file: BinaryIO, parts: Iterable[memoryview]) -> None:
    """Write `parts` to an unbuffered file. They must start on a page of it, and end on one."""
    block, filled = bytes_of(allocate(BLOCK_BYTES)), 0  # The memory must start on a page too.
    with _direct(file.fileno()):
        for part in parts:
            while size := min(len(part), BLOCK_BYTES - filled):
                block[filled : filled + size], part = part[:size], part[size:]
                if (filled := filled + size) == BLOCK_BYTES:
                    write_all(file, block)
                    filled = 0
        write_all(file, block[:filled])


@contextmanager
def _direct(fileno: int) -> Iterator[None]:
    """Other systems, and file systems that refuse the flag, write through the cache as usual."""
    if sys.platform != "linux":
        yield
        return
    import fcntl

    flags = fcntl.fcntl(fileno, fcntl.F_GETFL)
    with suppress(OSError):
        fcntl.fcntl(fileno, fcntl.F_SETFL, flags | os.O_DIRECT)
    try:
        yield
    finally:
        fcntl.fcntl(fileno, fcntl.F_SETFL, flags)
