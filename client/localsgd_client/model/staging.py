"""Host memory through which tensors on an accelerator reach the network, and come back."""

import weakref
from collections.abc import Sequence

import torch
from torch import Tensor

from localsgd_common.model.layout import Slot, allocate, bytes_of, padded

_EVERY_DEVICE = 1  # cudaHostRegisterPortable


def needs_staging(tensor: Tensor) -> bool:
    return not tensor.is_cpu


class Staging:
    """Host copies of a device's tensors. The training thread waits once for each transfer."""

    def __init__(self, slots: Sequence[Slot], tensors: Sequence[Tensor]) -> None:
        self._devices = {tensor.device for tensor in tensors if tensor.is_cuda}
        size = sum(padded(slot.size) for slot in slots)
        memory = allocate(size)
        if self._devices and size:
            weakref.finalize(self, _unpin, _pin(memory)).atexit = False
        self._copies, offset = [], 0
        for slot in slots:
            self._copies.append(slot.view(memory, slot.offset - offset))
            offset += padded(slot.size)
        self.bytes = [bytes_of(copy) for copy in self._copies]
        """What `fetch` brought. Any thread may read it."""

    def fetch(self, tensors: Sequence[Tensor]) -> None:
        for copy, tensor in zip(self._copies, tensors, strict=True):
            copy.copy_(tensor.detach(), non_blocking=tensor.is_cuda)
        self._wait()

    def deliver(self, values: Sequence[Tensor], tensors: Sequence[Tensor]) -> None:
        for value, copy, tensor in zip(values, self._copies, tensors, strict=True):
            tensor.copy_(copy.copy_(value), non_blocking=tensor.is_cuda)
        self._wait()

    def _wait(self) -> None:
        for device in self._devices:
            torch.cuda.current_stream(device).synchronize()


def _pin(memory: Tensor) -> Tensor:
    """Pin exactly these bytes. `pin_memory=True` would round them up to a power of two."""
    runtime = torch.cuda.cudart()
    torch.cuda.check_error(runtime.cudaHostRegister(memory.data_ptr(), len(memory), _EVERY_DEVICE))
    return memory


def _unpin(memory: Tensor) -> None:
    torch.cuda.cudart().cudaHostUnregister(memory.data_ptr())
