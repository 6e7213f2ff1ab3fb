"""Where uploads wait until their round closes: memory within a budget, then unlinked files."""

import os
import tempfile
import threading
from pathlib import Path

import torch
from torch import Tensor

from localsgd_common.model.framing import CHUNK_BYTES
from localsgd_common.model.layout import allocate, bytes_of


class MemoryBuffer:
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

    def close(self) -> None:
        """Memory needs no closing."""


class _Window(threading.local):
    """Where reads from files land. Each thread has its own."""

    def __init__(self) -> None:
        self.buffer = MemoryBuffer(CHUNK_BYTES)


class FileBuffer:
    """A file without a name, so a crash leaves nothing behind."""

    def __init__(self, directory: Path, window: _Window) -> None:
        self._file = tempfile.TemporaryFile(dir=directory, buffering=0)  # noqa: SIM115
        self._window = window

    def write(self, offset: int, chunk: memoryview) -> None:
        self._file.seek(offset)
        while chunk:
            chunk = chunk[self._file.write(chunk) :]

    def read(self, span: slice, dtype: torch.dtype) -> Tensor:
        size = span.stop - span.start
        target = self._window.buffer if size <= CHUNK_BYTES else MemoryBuffer(size)
        rest = target._bytes[:size]
        while rest:
            if not (count := os.preadv(self._file.fileno(), [rest], span.stop - len(rest))):
                raise OSError("a spool file is shorter than what was written to it")
            rest = rest[count:]
        return target.read(slice(0, size), dtype)

    def close(self) -> None:
        self._file.close()


Buffer = MemoryBuffer | FileBuffer


class Spool:
    """Lends buffers of one size, and keeps them, since touching new memory costs ten rewrites."""

    def __init__(self, directory: Path, size: int, budget: int) -> None:
        self._directory = directory
        self._size = size
        self._room = budget // size
        self._window = _Window()
        self._all: list[Buffer] = []
        self._free_memory: list[Buffer] = []
        self._free_files: list[Buffer] = []

    def take(self) -> Buffer:
        if free := self._free_memory or self._free_files:
            return free.pop()
        in_memory = len(self._all) < self._room
        buffer = (
            MemoryBuffer(self._size) if in_memory else FileBuffer(self._directory, self._window)
        )
        self._all.append(buffer)
        return buffer

    def give_back(self, buffer: Buffer) -> None:
        (self._free_files if isinstance(buffer, FileBuffer) else self._free_memory).append(buffer)

    def close(self) -> None:
        for buffer in self._all:
            buffer.close()
