"""Where uploads wait until their round closes: memory within a budget, then a temporary file."""

import os
import tempfile
import threading
from pathlib import Path

import torch
from torch import Tensor

from localsgd_common.model.framing import CHUNK_BYTES
from localsgd_common.model.layout import PAGE_BYTES, allocate, bytes_of


class MemoryBuffer:
    """Room for one upload in memory."""

    def __init__(self, size: int) -> None:
        self._data = allocate(size)
        self._bytes = bytes_of(self._data)
        self._typed: dict[torch.dtype, Tensor] = {}

    def write(self, offset: int, chunk: memoryview) -> None:
        self._bytes[offset : offset + len(chunk)] = chunk

    def read(self, span: slice, dtype: torch.dtype) -> Tensor:
        if dtype not in self._typed:
            self._typed[dtype] = self._data.view(dtype)
        return self._typed[dtype][span.start // dtype.itemsize : span.stop // dtype.itemsize]


class _Window(threading.local):
    """Where reads from the file land. Each thread has its own."""

    def __init__(self) -> None:
        self.buffer = MemoryBuffer(CHUNK_BYTES)


class _SpoolFile:
    """One file for all uploads, which saves open files. It has no name, so a crash leaves none."""

    def __init__(self, directory: Path) -> None:
        self._file = tempfile.TemporaryFile(dir=directory, buffering=0)  # noqa: SIM115
        self._position = threading.Lock()
        self.window = _Window()

    def write(self, offset: int, chunk: memoryview) -> None:
        with self._position:
            self._file.seek(offset)
            while chunk:
                chunk = chunk[self._file.write(chunk) :]

    def read_into(self, target: memoryview, offset: int) -> int:
        if hasattr(os, "preadv"):  # It lets threads read side by side, but Windows lacks it.
            return int(os.preadv(self._file.fileno(), [target], offset))
        with self._position:
            self._file.seek(offset)
            return int(self._file.readinto(target))

    def close(self) -> None:
        self._file.close()


class FileBuffer:
    """Room for one upload in the spool's file, from `start` on."""

    def __init__(self, file: _SpoolFile, start: int) -> None:
        self._file = file
        self._start = start

    def write(self, offset: int, chunk: memoryview) -> None:
        self._file.write(self._start + offset, chunk)

    def read(self, span: slice, dtype: torch.dtype) -> Tensor:
        size = span.stop - span.start
        target = self._file.window.buffer if size <= CHUNK_BYTES else MemoryBuffer(size)
        rest = target._bytes[:size]
        while rest:
            if not (count := self._file.read_into(rest, self._start + span.stop - len(rest))):
                raise OSError("the spool's file is shorter than what was written to it")
            rest = rest[count:]
        return target.read(slice(0, size), dtype)


Buffer = MemoryBuffer | FileBuffer


class Spool:
    """Lends buffers of one size, and keeps them, since touching new memory costs ten rewrites."""

    def __init__(self, directory: Path, size: int, budget: int) -> None:
        self._directory = directory
        self._size = size
        self._room_in_memory = budget // size
        self._file: _SpoolFile | None = None
        self._file_bytes = 0
        self._free_memory: list[Buffer] = []
        self._free_files: list[Buffer] = []

    def take(self) -> Buffer:
        if free := self._free_memory or self._free_files:
            return free.pop()
        if self._room_in_memory:
            self._room_in_memory -= 1
            return MemoryBuffer(self._size)
        self._file = self._file or _SpoolFile(self._directory)
        start = self._file_bytes
        self._file_bytes += self._size + -self._size % PAGE_BYTES
        return FileBuffer(self._file, start)

    def give_back(self, buffer: Buffer) -> None:
        (self._free_files if isinstance(buffer, FileBuffer) else self._free_memory).append(buffer)

    def close(self) -> None:
        if self._file:
            self._file.close()
