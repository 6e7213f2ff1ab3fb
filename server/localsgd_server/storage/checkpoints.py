"""Checkpoints: a few safetensors files, called slots, each of which holds one round.

A new round is written in place over one that is no longer wanted. That needs no new blocks and one
flush, where write-and-rename needs three. A write that is cut spoils only that slot, and its
checksum gives it away. The last three rounds always stay, and so does a series of older ones that
thins out towards the start of the run, so keeping a round costs no copy.
"""

import itertools
import json
import os
import shutil
from collections.abc import Collection, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO

import torch
import xxhash
from pydantic_core import to_json
from torch import Tensor

from localsgd_common.errors import StorageError
from localsgd_common.files import flush_file, flush_folder
from localsgd_common.limits import MAX_TENSORS
from localsgd_common.model.layout import PAGE_BYTES, allocate, bytes_of, dtype_name
from localsgd_server.storage.uncached import BLOCK_BYTES, write_all, write_pages

FORMAT_VERSION = 2
FOLDER_NAME = "checkpoints"
RECENT_ROUNDS = 3
SERIES_STRIDE = 5
"""Only every fifth round can join the series, so that most writes reuse a slot's blocks."""
_PENDING_SUM = "masked-sum.safetensors"
_MAX_HEADER_BYTES = 256 * MAX_TENSORS  # `auto` keeps a tensor for each matrix of the model.

State = dict[str, Any]
"""Tensors and JSON values, by name."""


class DamagedError(StorageError):
    """The file is not what was written."""


@dataclass(frozen=True)
class StoredBytes:
    """A tensor that has been checked and left in its file, so that copying it takes no memory."""

    path: Path
    checksum: str
    offset: int
    size: int

    def __len__(self) -> int:
        return self.size

    def __getitem__(self, span: slice) -> bytes:
        """Raise `DamagedError` if the slot has been used again. A write begins with its header."""
        with self.path.open("rb") as file:
            file.seek(self.offset + span.start)
            data = file.read(span.stop - span.start)
        with self.path.open("rb") as file:
            # The checksum comes first. Parsing the rest for each tensor would take quadratic time.
            if f'"{self.checksum}"'.encode() not in file.read(PAGE_BYTES):
                raise DamagedError(f"{self.path} has been overwritten")
        return data


def blocks(data: memoryview | StoredBytes, start: int, stop: int) -> Iterator[bytes | memoryview]:
    for each in range(start, stop, BLOCK_BYTES):
        yield data[each : min(each + BLOCK_BYTES, stop)]


class Checkpoints:
    """A run's slots. One process writes them, and any may read."""

    def __init__(self, directory: Path) -> None:
        self.folder = directory / FOLDER_NAME
        self._writers: dict[int, _Writer] = {}
        self._held = self._scan()
        """The round in each slot, or None if it holds nothing whole."""

    def close(self) -> None:
        while self._writers:
            self._writers.popitem()[1].file.close()

    def rounds(self) -> list[int]:
        """Return the rounds that are kept, in order."""
        return sorted(round for round in list(self._held.values()) if round is not None)

    def save(
        self, round: int, state: Mapping[str, Any], pinned: Collection[int], series: int
    ) -> None:
        """Return once the round is on disk. Keep the `pinned` rounds, and `series` older ones."""
        slot = self._choose_slot(round, pinned, series)
        # A file that someone has deleted would go on taking writes, and keep none of them.
        if slot in self._writers and os.fstat(self._writers[slot].file.fileno()).st_nlink == 0:
            self.close()
            self._held = self._scan()
        self._held[slot] = None
        if slot not in self._writers:
            if len(self._writers) > 2 * RECENT_ROUNDS:
                self.close()
            self._writers[slot] = _Writer(self._path(slot))
        self._writers[slot].write(round, state)
        self._held[slot] = round

    def latest(self, at_most: float = float("inf"), load: bool = True) -> tuple[int, State] | None:
        """Return the last round up to `at_most` that reads back whole, and its state.

        Without `load` its tensors are `StoredBytes`, which hold until the next `save`.
        """
        found = [(round, slot) for slot, round in self._scan().items() if round is not None]
        for round, slot in sorted(found, reverse=True):
            # A running coordinator may have put another round into the slot since the scan.
            with suppress(DamagedError, FileNotFoundError):
                if round <= at_most and (read := _read(self._path(slot), load))[0] == round:
                    return read
        return None

    def discard_after(self, last_round: int) -> None:
        later = [slot for slot, round in self._held.items() if (round or 0) > last_round]
        for slot in later:
            self._delete(slot)
        if later:
            flush_folder(self.folder)

    def _choose_slot(self, round: int, pinned: Collection[int], series: int) -> int:
        held = self.rounds()
        needed = {*pinned, *range(round - RECENT_ROUNDS + 1, round)}
        older = [each for each in held if each % SERIES_STRIDE == 0 and each not in needed]
        wanted = needed.union(_thinned(older, round, series))
        if not (free := [slot for slot, each in self._held.items() if each not in wanted]):
            spare = [slot for slot, each in self._held.items() if each in older]
            if spare and not self._has_room(spare[0]):
                return min(spare, key=lambda slot: self._held[slot] or 0)
            return next(slot for slot in itertools.count() if slot not in self._held)
        for slot in free[2:]:  # `keep_rounds` has been lowered.
            self._delete(slot)
        return free[0]

    def _has_room(self, like: int) -> bool:
        """Whether another slot would leave room for the slots and models that a run must have."""
        try:
            size = self._path(like).stat().st_size
        except FileNotFoundError:
            return True
        return shutil.disk_usage(self.folder).free > 4 * size

    def _delete(self, slot: int) -> None:
        if writer := self._writers.pop(slot, None):
            writer.file.close()
        self._path(slot).unlink(missing_ok=True)
        del self._held[slot]

    def _path(self, slot: int) -> Path:
        return self.folder / f"{slot}.safetensors"

    def _scan(self) -> dict[int, int | None]:
        names = (path.stem for path in self.folder.glob("*.safetensors"))
        held: dict[int, int | None] = dict.fromkeys(sorted(map(int, filter(str.isdecimal, names))))
        for slot in held:
            with suppress(DamagedError, FileNotFoundError), self._path(slot).open("rb") as file:
                held[slot] = _read_header(file)[0]
        return held

    def save_frozen(self, data: Tensor) -> None:
        writer = _Writer(self.folder / "frozen.safetensors")
        with writer.file:
            writer.write(0, {"frozen": data})

    def frozen(self) -> Tensor:
        data: Tensor = _read(self.folder / "frozen.safetensors")[1]["frozen"]
        return data

    def stored_frozen(self) -> StoredBytes:
        data: StoredBytes = _read(self.folder / "frozen.safetensors", load=False)[1]["frozen"]
        return data

    def save_pending_sum(self, round: int, state: Mapping[str, Any]) -> None:
        """Return once a masked sum is on disk, in place of the last one."""
        writer = _Writer(self.folder / _PENDING_SUM)
        with writer.file:
            writer.write(round, state)

    def pending_round(self) -> int | None:
        """Return the round of the last masked sum."""
        with (
            suppress(DamagedError, FileNotFoundError),
            (self.folder / _PENDING_SUM).open("rb") as f,
        ):
            return _read_header(f)[0]
        return None

    def pending_sum(self) -> State | None:
        """Return the last masked sum. One whose write was cut had not been shown to any site."""
        with suppress(DamagedError, FileNotFoundError):
            return _read(self.folder / _PENDING_SUM)[1]
        return None


def _thinned(rounds: list[int], now: int, count: int) -> list[int]:
    """Return `count` of `rounds`: the oldest, and others with gaps that grow with their age."""
    kept = list(rounds)
    while len(kept) > count:
        after = [*kept[1:], now]
        gaps = {i: (after[i] - kept[i - 1]) / (now - kept[i]) for i in range(1, len(kept))}
        del kept[min(gaps, key=lambda place: gaps[place])]
    return kept


class _Writer:
    """One checkpoint file, kept open between the rounds that it serves."""

    def __init__(self, path: Path) -> None:
        path.parent.mkdir(exist_ok=True)
        path.touch()
        flush_folder(path.parent)
        flush_folder(path.parent.parent)
        self._length = 0
        """The bytes after the header, in the last write."""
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
        used = sum(map(len, parts.values())) + len(text)
        least = _whole_pages(used)
        length = min(max(self._length, least), least + 64 * PAGE_BYTES)
        parts["description"] = memoryview(text + b" " * (length - used))
        self.file.seek(0)
        write_all(self.file, memoryview(_header(round, parts)))
        write_pages(self.file, parts.values())
        self._length = length
        if self.file.tell() < os.fstat(self.file.fileno()).st_size:
            self.file.truncate()
        flush_file(self.file.fileno())


def _whole_pages(size: int) -> int:
    return size + -size % PAGE_BYTES


def _checksum(round: int, parts: Mapping[str, memoryview | StoredBytes]) -> str:
    sizes = {name: len(part) for name, part in parts.items()}
    checksum = xxhash.xxh3_64(to_json([round, sizes]))
    for part in parts.values():
        for block in blocks(part, 0, len(part)):
            checksum.update(block)
    return checksum.hexdigest()


def _header(round: int, parts: Mapping[str, memoryview]) -> bytes:
    metadata = {"format": FORMAT_VERSION, "round": round, "checksum": _checksum(round, parts)}
    header: dict[str, Any] = {"__metadata__": {key: str(value) for key, value in metadata.items()}}
    offset = 0
    for name, part in parts.items():
        offsets = [offset, offset := offset + len(part)]
        header[name] = {"dtype": "U8", "shape": [len(part)], "data_offsets": offsets}
    text = to_json(header)
    text = text.ljust(_whole_pages(8 + len(text)) - 8)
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
        if int(metadata["format"]) not in range(1, FORMAT_VERSION + 1):
            raise ValueError
        return int(metadata["round"]), metadata["checksum"], sizes
    except (ValueError, LookupError, TypeError, AttributeError):
        raise DamagedError(f"{file.name} is damaged") from None


def _read(path: Path, load: bool = True) -> tuple[int, State]:
    with path.open("rb") as file:
        round, checksum, sizes = _read_header(file)
        data = {name: allocate(size) for name, size in sizes.items() if load}
        parts: dict[str, memoryview | StoredBytes] = {}
        for name, size in sizes.items():
            if not load:
                parts[name] = StoredBytes(path, checksum, file.seek(size, os.SEEK_CUR) - size, size)
                continue
            parts[name] = room = bytes_of(data[name])
            if size:
                file.readinto(room)
        # A coordinator killed just before its flush leaves a whole file that is not yet on disk.
        with suppress(OSError):
            flush_file(file.fileno())
    if _checksum(round, parts) != checksum:
        raise DamagedError(f"{path} is damaged")
    description = json.loads(bytes(parts["description"][0 : sizes["description"]]))
    state: State = description["values"]
    if not load:
        return round, state | {name: parts[name] for name in description["tensors"]}
    for name, (dtype, shape) in description["tensors"].items():
        kind = getattr(torch, dtype)
        empty = not sizes[name]
        state[name] = torch.empty(shape, dtype=kind) if empty else data[name].view(kind).view(shape)
    return round, state
