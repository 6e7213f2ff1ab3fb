"""A user's model as a layout, and its tensors as that layout's bytes."""

from bisect import bisect_right
from collections.abc import Sequence
from operator import getitem, is_
from typing import Protocol

import torch
from torch import Tensor, nn

from localsgd_client.model import staging
from localsgd_client.model.sharded import fsdp_modules, is_sharded, local
from localsgd_client.model.tensors import KEEP_PRIVATE, Entry, find_tensors
from localsgd_common.errors import ModelError
from localsgd_common.model.layout import (
    BUFFER,
    DTYPES,
    FROZEN,
    PARAMETER,
    Layout,
    Slot,
    allocate,
    bytes_of,
    digest,
    dtype_name,
)
from localsgd_protos import training_pb2 as pb


class Source(Protocol):
    """A whole model, as an upload reads it. `Weights` describes each method."""

    layout: Layout

    def capture(self) -> None: ...

    def parts(self, start: int, stop: int) -> list[memoryview]: ...

    def parameter_vector(self) -> Tensor: ...


class Weights:
    """The tensors of `model` that take part: all but those that match a `private` pattern.

    Each round is `capture`, any number of `parts`, and `load`. Of a sharded tensor, the layout
    has only this rank's part.
    """

    def __init__(self, model: nn.Module, private: Sequence[str], frozen_stay: bool = False) -> None:
        shared, self.private = find_tensors(model, private, frozen_stay)
        self.is_sharded = any(is_sharded(entry.tensor) for entry in (*shared, *self.private))
        self._fsdp_modules = fsdp_modules(model) if self.is_sharded else []
        message = pb.Layout(tensors=map(_describe, shared), frozen_stay=frozen_stay)
        self.layout = Layout(message, may_be_empty=self.is_sharded)
        by_name = {entry.name: entry for entry in shared}
        self._digests = {
            slot.name: slot.digest or digest(local(by_name[slot.name].tensor))
            for slot in self.layout.slots
            if slot.kind == FROZEN
        }
        entries = [by_name[slot.name] for slot in self.layout.slots]
        self._stores, self._keys = [e.store for e in entries], [e.key for e in entries]
        self._offsets = [slot.offset for slot in self.layout.slots]
        self._moving = sum(slot.kind != FROZEN for slot in self.layout.slots)
        # A module that is swapped for another would leave its old tensors in `_stores`.
        links = [(m._modules, key) for m in model.modules() for key in m._modules]
        self._parents, self._child_keys = [link[0] for link in links], [link[1] for link in links]
        self._children = [parent[key] for parent, key in links]
        self._held = self._tensors = [entry.tensor for entry in entries]
        """As the model holds them, and their values on this rank."""
        self._addresses: list[int] = []
        self._frozen_marks: list[object] = [None] * (len(entries) - self._moving)
        self._captures = 0
        self._views: list[memoryview | None] = []
        self._staged: list[int] = []
        self._staging: staging.Staging | None = None
        self._parts: dict[tuple[int, int], list[memoryview]] = {}
        self._frozen_copies: dict[int, memoryview] = {}
        self._copied: tuple[int, memoryview] | None = None
        self._source: tuple[Tensor, list[Tensor]] | None = None
        self._gathered: Tensor | None = None
        self._locate()

    def parameters(self) -> list[Tensor]:
        """Return the trainable tensors, in the order of `layout.parameters`."""
        return self._held[: len(self.layout.parameters)]

    def others(self) -> list[Tensor]:
        """Return the buffers, and then the frozen tensors."""
        return self._held[len(self.layout.parameters) :]

    def moving(self) -> list[Tensor]:
        """Return the values that a round can change: the trainable ones, and then the buffers."""
        self._locate()
        return self._tensors[: self._moving]

    def frozen(self) -> list[Tensor]:
        return self._held[self._moving :]

    def parameter_vector(self) -> Tensor:
        """Return the parameters as `capture` found them, in memory that the next call reuses."""
        last = self.layout.parameters[-1]
        if self._gathered is None:
            self._gathered = allocate(last.offset + last.size)
        room, position = bytes_of(self._gathered), 0
        for part in self.parts(0, len(room)):
            room[position : position + len(part)] = part
            position += len(part)
        return self.layout.parameter_vector(self._gathered)

    def capture(self) -> None:
        """Check that this is still the model that joined, and make its bytes ready for `parts`."""
        self._locate()
        self._check_frozen()
        self._copied = None
        if self._staging:
            self._staging.fetch([self._tensors[index] for index in self._staged])
        if self._source is None and self.layout.frozen_bytes:
            # With no global model yet this is the first upload, which holds the frozen tensors.
            # They leave the device now, because `parts` runs in gRPC's thread.
            frozen = enumerate(self.frozen(), self._moving)
            self._frozen_copies = {i: bytes_of(t) for i, t in frozen if staging.needs_staging(t)}

    def parts(self, start: int, stop: int) -> list[memoryview]:
        """Return these bytes of the layout, without a copy wherever the tensors allow it."""
        if (known := self._parts.get((start, stop))) is not None:
            return known.copy()
        parts, position, lasting = [], start, True
        slots, index = self.layout.slots, max(bisect_right(self._offsets, start) - 1, 0)
        while position < stop:
            slot = slots[index] if index < len(slots) else None
            if slot is None or slot.offset > position:
                end = min(stop, slot.offset) if slot else stop
                parts.append(memoryview(bytes(end - position)))
            else:
                end = max(position, min(stop, slot.offset + slot.size))
                if (view := self._views[index]) is None:
                    view, lasting = self._copy(index), False
                parts.append(view[position - slot.offset : end - slot.offset])
                index += 1
            position = end
        if lasting:
            self._parts[start, stop] = parts.copy()
        return parts

    def load(self, data: Tensor) -> None:
        """Copy the layout's bytes into the model."""
        self._locate()
        if self._source is None or self._source[0] is not data:
            self._source = data, [slot.view(data) for slot in self.layout.slots[: self._moving]]
        values, targets = self._source[1], self._tensors[: self._moving]
        with torch.inference_mode():  # A tensor made in this mode can be written only in it.
            if self._staging:
                staged = self._staged
                self._staging.deliver([values[i] for i in staged], [targets[i] for i in staged])
                on_host = sorted(set(range(self._moving)).difference(staged))
                values, targets = [values[i] for i in on_host], [targets[i] for i in on_host]
            if targets:
                torch._foreach_copy_(targets, values)
        self._copied, self._frozen_copies = None, {}

    def _locate(self) -> None:
        """Follow tensors that have been replaced or moved. When none has, this is quick."""
        for module in self._fsdp_modules:  # A forward pass may have left whole copies in place.
            module.reshard()
        try:
            children = map(getitem, self._parents, self._child_keys)
            same_modules = all(map(is_, children, self._children))
            held = list(map(getitem, self._stores, self._keys))
            tensors = list(map(local, held)) if self.is_sharded else held
            addresses = list(map(Tensor.data_ptr, tensors))
        except (KeyError, TypeError):
            same_modules = False
        if not same_modules:
            raise ModelError("a module or tensor was replaced or removed after `join`")
        if not all(map(is_, held, self.parameters())):
            # The optimizer still holds the old one.
            slot = self.layout.slots[list(map(is_, held, self._held)).index(False)]
            raise ModelError(f"`{slot.name}` was replaced after `join`; copy into it instead")
        self._held, self._tensors = held, tensors
        if addresses != self._addresses:
            self._map_bytes(addresses)

    def _map_bytes(self, addresses: list[int]) -> None:
        """A view keeps its memory alive, so an equal address always means the same memory."""
        slots, tensors, old = self.layout.slots, self._tensors, self._addresses
        views = self._views or [None] * len(slots)
        for index, (slot, tensor) in enumerate(zip(slots, tensors, strict=True)):
            if not old or old[index] != addresses[index]:
                _require_unchanged(slot, tensor)
                direct = tensor.is_contiguous() and not staging.needs_staging(tensor)
                views[index] = bytes_of(tensor) if direct else None
        staged = [i for i in range(self._moving) if staging.needs_staging(tensors[i])]
        if staged != self._staged:
            chosen = [slots[i] for i in staged], [tensors[i] for i in staged]
            self._staged, self._staging = staged, staging.Staging(*chosen) if staged else None
        for index, view in zip(staged, self._staging.bytes if self._staging else (), strict=True):
            views[index] = view
        self._addresses, self._views, self._parts = addresses, views, {}

    def _check_frozen(self) -> None:
        """Hash a frozen tensor only if it may have changed."""
        self._captures += 1
        if not (frozen := self.frozen()):
            return
        marks: list[object] = [
            (t.is_inference() or t._version, local(t).data_ptr()) for t in frozen
        ]
        # A write through `.data` or to an inference tensor leaves no mark, so some rounds hash all.
        thorough = self._captures in (1, 2, 100, 10_000)
        slots = self.layout.slots[self._moving :]
        for slot, tensor, now, then in zip(slots, frozen, marks, self._frozen_marks, strict=True):
            suspect = thorough or now != then or tensor.requires_grad
            if suspect and digest(local(tensor)) != self._digests[slot.name]:
                raise ModelError(
                    f"`{slot.name}` was frozen at `join` and has changed, so the other clients "
                    f"would never see it; make it trainable before joining, or {KEEP_PRIVATE}"
                )
        self._frozen_marks = marks

    def _copy(self, index: int) -> memoryview:
        """A tensor that is not in row-major order is copied when it is read, one at a time."""
        if index in self._frozen_copies:
            return self._frozen_copies[index]
        copied = self._copied
        if copied is None or copied[0] != index:
            copied = self._copied = index, bytes_of(self._tensors[index])
        return copied[1]


def _require_unchanged(slot: Slot, tensor: Tensor) -> None:
    if tensor.dtype != slot.dtype or tensor.shape != slot.shape:
        raise ModelError(
            f"`{slot.name}` was {dtype_name(slot.dtype)} {slot.shape} at `join`, and is now "
            f"{dtype_name(tensor.dtype)} {tuple(tensor.shape)}"
        )


def _describe(entry: Entry) -> pb.TensorSpec:
    name, tensor, dtype = entry.name, local(entry.tensor), dtype_name(entry.tensor.dtype)
    if dtype not in DTYPES:
        raise entry.refusal(f"is {dtype}, which cannot travel")
    if entry.key in ("min_val", "max_val") and tensor.isinf().all():
        raise ModelError(f"`{name}` is an observer's, and has seen no data; run one batch first")
    spec = pb.TensorSpec(name=name, ties=entry.names[1:], dtype=dtype, shape=tensor.shape)
    if isinstance(entry.tensor, nn.Parameter):
        spec.kind = FROZEN if entry.frozen else PARAMETER
    else:
        spec.kind = FROZEN if _is_constant(tensor) else BUFFER
    if spec.kind == FROZEN and not entry.replaced:
        spec.digest = digest(tensor)
    return spec


def _is_constant(buffer: Tensor) -> bool:
    """An expanded buffer cannot be written, and one that is nearly infinite is a mask."""
    if any(n > 1 and stride == 0 for n, stride in zip(buffer.shape, buffer.stride(), strict=True)):
        return True
    return buffer.is_floating_point() and not (buffer.abs() < 1e15).all()
