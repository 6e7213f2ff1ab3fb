"""Writing a large file past the kernel's cache.

A checkpoint is flushed at once and hardly ever read. Caching it would cost a copy into fresh
memory, and a run's slots would crowd out the uploads that wait in the spool's file.
"""

import os
import sys
from collections.abc import Collection
from contextlib import suppress
from typing import BinaryIO

from localsgd_common.model.layout import allocate, bytes_of

BLOCK_BYTES = 4 << 20


def write_all(file: BinaryIO, data: memoryview) -> None:
    while data:
        data = data[file.write(data) :]


def write_pages(file: BinaryIO, parts: Collection[memoryview]) -> None:
    """Write `parts` to an unbuffered file. They must start on a page of it, and end on one."""
    if sum(map(len, parts)) > BLOCK_BYTES:
        start = file.tell()
        # A file system may refuse the flag, or only the writes. A real fault will come again.
        with suppress(OSError):
            _write_uncached(file, parts)
            return
        file.seek(start)
    for part in parts:
        write_all(file, part)


def _write_uncached(file: BinaryIO, parts: Collection[memoryview]) -> None:
    if sys.platform != "linux":
        raise OSError("only Linux has O_DIRECT")
    import fcntl

    flags = fcntl.fcntl(file, fcntl.F_GETFL)
    fcntl.fcntl(file, fcntl.F_SETFL, flags | os.O_DIRECT)
    block, filled = bytes_of(allocate(BLOCK_BYTES)), 0  # The memory must start on a page too.
    try:
        for part in parts:
            while size := min(len(part), BLOCK_BYTES - filled):
                block[filled : filled + size], part = part[:size], part[size:]
                if (filled := filled + size) == BLOCK_BYTES:
                    write_all(file, block)
                    filled = 0
        write_all(file, block[:filled])
    finally:
        fcntl.fcntl(file, fcntl.F_SETFL, flags)
