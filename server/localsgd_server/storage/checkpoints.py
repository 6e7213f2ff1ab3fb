"""Checkpoints: three safetensors files, each rewritten in place every third round.

Rewriting a file needs no new blocks and one flush, where write-and-rename needs three. A write that
is cut spoils only the oldest of the three, and its checksum gives it away.
"""

import json
import os
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, BinaryIO

import torch
import xxhash
from pydantic_core import to_json
from torch import Tensor

from localsgd_common.errors import StorageError
from localsgd_common.model.layout import PAGE_BYTES, allocate, bytes_of, dtype_name

FORMAT_VERSION = 1
FOLDER_NAME = "checkpoints"
SLOTS = 3
_MAX_HEADER_BYTES = 1 << 20
_flush = getattr(os, "fdatasync", os.fsync)  # macOS has only the latter.

State = dict[str, Any]
"""Tensors and JSON values, by name."""


class DamagedError(StorageError):
    """The file is not what was written."""


class Checkpoints:
    def __init__(self, directory: Path) -> None:
        self.folder = directory / FOLDER_NAME
        self._writers: dict[int, _Writer] = {}

    def close(self) -> None:
        while self._writers:
            self._writers.popitem()[1].file.close()

    def save(self, round: int, state: Mapping[str, Any]) -> None:
        """Return once the round is on disk."""
        # A file that someone has deleted would go on taking writes, and keep none of them.
        if any(os.fstat(each.file.fileno()).st_nlink == 0 for each in self._writers.values()):
            self.close()
        if (slot := round % SLOTS) not in self._writers:
            self._writers[slot] = _Writer(self.folder / f"{slot}.safetensors")
        self._writers[slot].write(round, state)

    def latest(self) -> tuple[int, State] | None:
        """Return the last round that reads back whole, and its state."""
        found = []
        for slot in range(SLOTS):
            path = self.folder / f"{slot}.safetensors"
            with suppress(DamagedError, FileNotFoundError), path.open("rb") as file:
                found.append((_read_header(file)[0], path))
        for _, path in sorted(found, reverse=True):
            with suppress(DamagedError):
                return _read(path)
        return None

    def save_frozen(self, data: Tensor) -> None:
        writer = _Writer(self.folder / "frozen.safetensors")
        with writer.file:
            writer.write(0, {"frozen": data})

    def frozen(self) -> Tensor:
        data: Tensor = _read(self.folder / "frozen.safetensors")[1]["frozen"]
        return data


def flush_folder(folder: Path) -> None:
    """Make a new or renamed file's name survive a power cut."""
    if os.name == "posix":
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


class _Writer:
    """One checkpoint file, kept open between the rounds that it serves."""

    def __init__(self, path: Path) -> None:
        path.parent.mkdir(exist_ok=True)
        path.touch()
        flush_folder(path.parent)
        flush_folder(path.parent.parent)
        self._length = path.stat().st_size
        self.file = path.open("r+b", buffering=0)

    def write(self, round: int, state: Mapping[str, Any]) -> None:
        parts: dict[str, memoryview] = {}
        description: dict[str, State] = {"values": {}, "tensors": {}}
        for name, value in state.items():
            if isinstance(value, Tensor):
                parts[name] = bytes_of(value)
                description["tensors"][name] = [dtype_name(value.dtype), value.shape]
            else:
                description["values"][name] = value
        text = to_json(description, inf_nan_mode="constants")
        # Spaces fill the file to its old length, since a change of length slows the flush.
        used = PAGE_BYTES + sum(map(len, parts.values())) + len(text)
        length = min(max(self._length, used + -used % PAGE_BYTES), used + 64 * PAGE_BYTES)
        parts["description"] = memoryview(text + b" " * (length - used))
        self.file.seek(0)
        for part in (memoryview(_header(round, parts)), *parts.values()):
            while part:
                part = part[self.file.write(part) :]
        if length != self._length:
            self._length = self.file.truncate()
        _flush(self.file.fileno())


def _checksum(round: int, parts: Mapping[str, memoryview]) -> str:
    sizes = {name: len(part) for name, part in parts.items()}
    checksum = xxhash.xxh3_64(to_json([round, sizes]))
    for part in parts.values():
        checksum.update(part)
    return checksum.hexdigest()


def _header(round: int, parts: Mapping[str, memoryview]) -> bytes:
    metadata = {"format": FORMAT_VERSION, "round": round, "checksum": _checksum(round, parts)}
    header: dict[str, Any] = {"__metadata__": {key: str(value) for key, value in metadata.items()}}
    offset = 0
    for name, part in parts.items():
        offsets = [offset, offset := offset + len(part)]
        header[name] = {"dtype": "U8", "shape": [len(part)], "data_offsets": offsets}
    text = to_json(header).ljust(PAGE_BYTES - 8)
    return len(text).to_bytes(8, "little") + text


def _read_header(file: BinaryIO) -> tuple[int, str, dict[str, int]]:
    """Return the round, the checksum and the size of each part."""
    try:
        length = min(int.from_bytes(file.read(8), "little"), _MAX_HEADER_BYTES)
        header = json.loads(file.read(length))
        metadata = header.pop("__metadata__")
        sizes = {name: int(entry["shape"][0]) for name, entry in header.items()}
        if min(sizes.values()) < 0 or sum(sizes.values()) > os.fstat(file.fileno()).st_size:
            raise ValueError
        # A folder from a newer version is refused by its history, before this is reached.
        if int(metadata["format"]) != FORMAT_VERSION:
            raise ValueError
        return int(metadata["round"]), metadata["checksum"], sizes
    except (ValueError, LookupError, TypeError, AttributeError):
        raise DamagedError(f"{file.name} is damaged") from None


def _read(path: Path) -> tuple[int, State]:
    with path.open("rb") as file:
        round, checksum, sizes = _read_header(file)
        data = {name: allocate(size) for name, size in sizes.items()}
        parts = {name: bytes_of(tensor) for name, tensor in data.items()}
        for part in filter(None, parts.values()):
            file.readinto(part)
        # A coordinator killed just before its flush leaves a whole file that is not yet on disk.
        with suppress(OSError):
            os.fsync(file.fileno())
    if _checksum(round, parts) != checksum:
        raise DamagedError(f"{path} is damaged")
    description = json.loads(bytes(parts["description"]))
    state: State = description["values"]
    for name, (dtype, shape) in description["tensors"].items():
        kind = getattr(torch, dtype)
        empty = not sizes[name]
        state[name] = torch.empty(shape, dtype=kind) if empty else data[name].view(kind).view(shape)
    return round, state
