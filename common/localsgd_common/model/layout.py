"""A model as both ends see it: named tensors at fixed places in one run of bytes.

Parameters come first, then buffers. What follows them depends on the transfer: frozen tensors in
the first upload, and sections such as control variates in a round.
"""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import groupby

import numpy as np
import torch
import xxhash
from torch import Tensor

from localsgd_common.errors import ModelError
from localsgd_common.limits import MAX_DIMENSIONS, MAX_TENSOR_NAME, MAX_TENSORS
from localsgd_protos import training_pb2 as pb

PARAMETER, BUFFER, FROZEN = pb.TensorSpec.PARAMETER, pb.TensorSpec.BUFFER, pb.TensorSpec.FROZEN
KIND_NAMES: dict[int, str] = {PARAMETER: "trainable", BUFFER: "a buffer", FROZEN: "frozen"}
FLOAT_NAMES = ("float64", "float32", "bfloat16", "float16")
DTYPES: dict[str, torch.dtype] = {
    name: getattr(torch, name)
    for name in (*FLOAT_NAMES, "int64", "int32", "int16", "int8", "uint8", "bool")
}
PAGE_BYTES = 4096


def padded(size: int) -> int:
    """Round up, so that a value of any dtype that follows is aligned."""
    return -(-size // 8) * 8


def allocate(size: int) -> Tensor:
    """Return zeroed bytes that start on a page, and cost no memory until they are written."""
    block = np.zeros(size + PAGE_BYTES, np.uint8)
    start = -block.ctypes.data % PAGE_BYTES
    return torch.from_numpy(block[start : start + size])


def bytes_of(tensor: Tensor) -> memoryview:
    """Return the tensor's values in row-major order; a view if it is contiguous and on the CPU."""
    if tensor.numel() == 0:
        return memoryview(b"")
    return tensor.detach().cpu().contiguous().view(-1).view(torch.uint8).numpy().data


def digest(tensor: Tensor) -> int:
    return xxhash.xxh3_64_intdigest(bytes_of(tensor))


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


@dataclass(frozen=True)
class Slot:
    """Where one tensor lies."""

    name: str
    ties: tuple[str, ...]
    kind: int
    dtype: torch.dtype
    shape: tuple[int, ...]
    digest: int
    offset: int
    size: int

    def view(self, data: Tensor, base: int = 0) -> Tensor:
        """Return this tensor within `data`, whose first byte is the layout's byte `base`."""
        start = self.offset - base
        return data[start : start + self.size].view(self.dtype).view(self.shape)


@dataclass(frozen=True)
class Segment:
    """Neighbouring tensors of one kind and dtype, which are handled as one vector."""

    kind: int
    dtype: torch.dtype
    offset: int
    size: int


class Layout:
    """The places of a model's tensors. The order in which they were listed makes no difference."""

    def __init__(
        self, message: pb.Layout, max_bytes: float = math.inf, *, may_be_empty: bool = False
    ) -> None:
        """`may_be_empty` is for one rank's part of a sharded model."""
        _check(message, max_bytes)
        self.message = message
        self.slots: list[Slot] = []
        self.segments: list[Segment] = []
        self.nbytes = offset = 0
        ordered = sorted(message.tensors, key=lambda spec: (spec.kind, spec.dtype, spec.name))
        for (kind, name), specs in groupby(ordered, lambda spec: (spec.kind, spec.dtype)):
            dtype, start = DTYPES[name], offset
            for spec in specs:
                shape, ties = tuple(spec.shape), tuple(sorted(spec.ties))
                size = math.prod(shape) * dtype.itemsize
                slot = Slot(spec.name, ties, kind, dtype, shape, spec.digest, offset, size)
                self.slots.append(slot)
                offset += size
            if kind != FROZEN or not message.frozen_stay:
                self.segments.append(Segment(kind, dtype, start, offset - start))
            offset = padded(offset)
            if kind != FROZEN:
                self.nbytes = offset
        self.frozen_bytes = 0 if message.frozen_stay else offset - self.nbytes
        """Those that travel in the first upload, and that the run stores."""
        self.parameters = [slot for slot in self.slots if slot.kind == PARAMETER]
        self.variances = [
            slot
            for slot in self.slots
            if slot.kind == BUFFER and slot.name.endswith("running_var") and slot.size
        ]
        """Those of BatchNorm layers."""
        self.parameter_count = sum(math.prod(slot.shape) for slot in self.parameters)
        if self.parameter_count == 0 and not may_be_empty:
            raise ModelError("the model has no trainable parameters to share")
        dtypes = {slot.dtype for slot in self.parameters}
        # Sums and optimizer state use this dtype, so small steps on 16-bit weights add up.
        self.working_dtype = torch.float64 if torch.float64 in dtypes else torch.float32
        self.uniform = dtypes == {self.working_dtype}
        self.vector_bytes = self.parameter_count * self.working_dtype.itemsize

    def parameter_vector(self, data: Tensor) -> Tensor:
        """Return all parameters as one vector: a view of `data` if `uniform`, else a copy."""
        if self.uniform:
            return data[: self.vector_bytes].view(self.working_dtype)
        runs = (segment for segment in self.segments if segment.kind == PARAMETER)
        parts = [data[run.offset : run.offset + run.size].view(run.dtype) for run in runs]
        return torch.cat([part.to(self.working_dtype) for part in parts])

    def split(self, vector: Tensor) -> list[Tensor]:
        """Return views of a parameter vector, one for each of `parameters`."""
        parts = vector.split([math.prod(slot.shape) for slot in self.parameters])
        return [part.view(slot.shape) for part, slot in zip(parts, self.parameters, strict=True)]

    def require_same(self, other: "Layout") -> None:
        """Raise, naming the tensors, unless a client's layout `other` equals this one."""
        if differences := list(_differences(self, other)):
            raise mismatch("this model differs from the run's", differences)


def mismatch(headline: str, differences: Iterable[str]) -> ModelError:
    found = list(differences)
    more = f"; and {len(found) - 5} more" if len(found) > 5 else ""
    return ModelError(f"{headline}: {'; '.join(found[:5])}{more}")


def _differences(run: Layout, client: Layout) -> Iterator[str]:
    expected = {slot.name: slot for slot in run.slots}
    given = {slot.name: slot for slot in client.slots}
    for name in sorted(expected.keys() | given.keys()):
        ours, theirs = expected.get(name), given.get(name)
        if theirs is None:
            yield f"`{name}` is missing"
        elif ours is None:
            yield f"`{name}` is not in the run's model"
        elif ours.shape != theirs.shape:
            yield f"`{name}` has shape {theirs.shape}, not {ours.shape}"
        elif ours.dtype != theirs.dtype:
            yield f"`{name}` is {dtype_name(theirs.dtype)}, not {dtype_name(ours.dtype)}"
        elif ours.kind != theirs.kind:
            yield f"`{name}` is {KIND_NAMES[theirs.kind]}, not {KIND_NAMES[ours.kind]}"
        elif ours.ties != theirs.ties:
            yield f"`{name}` is tied to {list(theirs.ties)}, not {list(ours.ties)}"
        elif theirs.digest not in (0, ours.digest):  # 0 is for values that play no part.
            yield f"`{name}` is frozen at other values"


def _check(message: pb.Layout, max_bytes: float) -> None:
    count = sum(1 + len(spec.ties) for spec in message.tensors)
    if count > MAX_TENSORS:
        raise ModelError(f"the model has {count:,} tensors; the limit is {MAX_TENSORS:,}")
    seen = {"__metadata__"}  # safetensors keeps this name for itself.
    total = 0
    for spec in message.tensors:
        for name in (spec.name, *spec.ties):
            if len(name) > MAX_TENSOR_NAME:
                raise ModelError(
                    f"the tensor name that begins {name[:80]!r} has {len(name):,} characters; "
                    f"the limit is {MAX_TENSOR_NAME}"
                )
            if not name or name in seen or not name.isprintable():
                raise ModelError(f"the tensor name {name[:80]!r} is repeated or not allowed")
            seen.add(name)
        allowed = FLOAT_NAMES if spec.kind == PARAMETER else DTYPES
        if spec.dtype not in allowed or spec.kind not in KIND_NAMES:
            raise ModelError(f"`{spec.name}` has dtype {spec.dtype[:20]!r}, which cannot be shared")
        if len(spec.shape) > MAX_DIMENSIONS:
            raise ModelError(
                f"`{spec.name}` has {len(spec.shape):,} dimensions; the limit is {MAX_DIMENSIONS}"
            )
        if min(spec.shape, default=0) < 0:
            raise ModelError(f"`{spec.name}` has a negative size in its shape {tuple(spec.shape)}")
        size = math.prod(spec.shape) * DTYPES[spec.dtype].itemsize
        if size == 0 and math.prod(filter(None, spec.shape)) >= 2**48:
            raise ModelError(f"`{spec.name}` has the impossible shape {tuple(spec.shape)}")
        # Ties count, because an export writes a copy under each name.
        if spec.kind != FROZEN or not message.frozen_stay:
            total += size * (1 + len(spec.ties))
    if total > max_bytes:
        raise ModelError(
            f"the model takes {total:,} bytes, and the coordinator's `max_model_mb` is "
            f"{max_bytes / 1e6:,.0f}; it would have to be at least {-(-total // 10**6):,}"
        )
