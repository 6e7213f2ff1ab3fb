"""A user's model as a layout, and its tensors as that layout's bytes."""

from bisect import bisect_right
from collections.abc import Iterator, Sequence
from fnmatch import fnmatchcase

import torch
from torch import Tensor, nn

from localsgd_common.layout import (
    BUFFER,
    FROZEN,
    PARAMETER,
    Layout,
    bytes_of,
    digest,
    dtype_name,
)
from localsgd_protos import training_pb2 as pb

# A tensor is looked up in its module each round, because modules replace their buffers.
Holder = tuple[dict[str, Tensor | None], str]


class Weights:
    """The tensors of `model` that take part: all but those that match a `private` pattern."""

    def __init__(self, model: nn.Module, private: Sequence[str]) -> None:
        names: dict[int, list[str]] = {}
        holders: dict[str, Holder] = {}
        for name, holder, tensor in _walk(model, ""):
            names.setdefault(id(tensor), []).append(name)
            holders[name] = holder
        specs = []
        self.private: dict[str, Tensor] = {}
        for first, *ties in map(sorted, names.values()):
            tensor = _get(holders[first])
            if any(fnmatchcase(name, pattern) for name in (first, *ties) for pattern in private):
                self.private[first] = tensor
            else:
                specs.append(_describe(first, ties, tensor))
        self.layout = Layout(pb.Layout(tensors=specs))
        self._holders = [holders[slot.name] for slot in self.layout.slots]
        self._offsets = [slot.offset for slot in self.layout.slots]
        self._moving = sum(slot.kind != FROZEN for slot in self.layout.slots)
        self._views: dict[int, tuple[int, memoryview]] = {}
        self._copied: tuple[int, memoryview] | None = None
        self._source: tuple[Tensor, list[Tensor]] | None = None

    def parameters(self) -> list[Tensor]:
        """Return the trainable tensors, in the order of `layout.parameters`."""
        return [_get(holder) for holder in self._holders[: len(self.layout.parameters)]]

    def parameter_vector(self) -> Tensor:
        dtype = self.layout.working_dtype
        return torch.cat([each.detach().reshape(-1).to("cpu", dtype) for each in self.parameters()])

    def parts(self, start: int, stop: int) -> list[memoryview]:
        """Return these bytes of the layout, without a copy wherever the tensors allow it."""
        parts = []
        slots, index = self.layout.slots, max(bisect_right(self._offsets, start) - 1, 0)
        while start < stop:
            slot = slots[index] if index < len(slots) else None
            if slot is None or slot.offset > start:
                end = min(stop, slot.offset) if slot else stop
                parts.append(memoryview(bytes(end - start)))
            else:
                end = max(start, min(stop, slot.offset + slot.size))
                parts.append(self._bytes(index)[start - slot.offset : end - slot.offset])
                index += 1
            start = end
        return parts

    def load(self, data: Tensor) -> None:
        """Copy the layout's bytes into the model."""
        if self._source is None or self._source[0] is not data:
            self._source = data, [slot.view(data) for slot in self.layout.slots[: self._moving]]
        with torch.no_grad():
            targets = [_get(holder) for holder in self._holders[: self._moving]]
            torch._foreach_copy_(targets, self._source[1])
        self._copied = None

    def _bytes(self, index: int) -> memoryview:
        tensor = _get(self._holders[index])
        address, view = self._views.get(index, (None, None))
        if view is not None and address == tensor.data_ptr():
            return view
        if tensor.is_cpu and tensor.is_contiguous():
            self._views[index] = tensor.data_ptr(), bytes_of(tensor)
            return self._views[index][1]
        if self._copied is None or self._copied[0] != index:
            self._copied = index, bytes_of(tensor)
        return self._copied[1]


def _get(holder: Holder) -> Tensor:
    tensor = holder[0][holder[1]]
    assert tensor is not None
    return tensor


def _walk(module: nn.Module, prefix: str) -> Iterator[tuple[str, Holder, Tensor]]:
    """Yield what `state_dict` would, without the names that wrappers add."""
    for store in (module._parameters, module._buffers):
        for key, tensor in store.items():
            if tensor is not None and key not in module._non_persistent_buffers_set:
                yield prefix + key, (store, key), tensor  # type: ignore[misc]
    parallel = isinstance(module, nn.DataParallel | nn.parallel.DistributedDataParallel)
    for key, child in module._modules.items():
        if child is not None:
            wrapped = key == "_orig_mod" or (parallel and key == "module")
            yield from _walk(child, prefix if wrapped else f"{prefix}{key}.")


def _describe(name: str, ties: list[str], tensor: Tensor) -> pb.TensorSpec:
    spec = pb.TensorSpec(name=name, ties=ties, dtype=dtype_name(tensor.dtype), shape=tensor.shape)
    if isinstance(tensor, nn.Parameter):
        spec.kind = PARAMETER if tensor.requires_grad else FROZEN
    else:
        # A buffer that starts out infinite or nearly so is a mask, which cannot be averaged.
        is_mask = tensor.is_floating_point() and not (tensor.abs() < 1e15).all()
        spec.kind = FROZEN if is_mask else BUFFER
    if spec.kind == FROZEN:
        spec.digest = digest(tensor)
    return spec
