"""Lossy codes for a flat piece of an update.

Every codec is a contraction: what it loses is shorter than what it was given, so the error that
the caller feeds back into the next round stays bounded. Decoding never rounds, so every machine
gets the same bits from the same bytes. Values beyond the range of float32 decode as non-finite.
"""

import math
from abc import ABC, abstractmethod

import numpy as np
import torch
from torch import Tensor

from localsgd_common.errors import ProtocolError
from localsgd_common.settings import CompressionName

_ALIGNMENT = 8


class Codec(ABC):
    """Turns 1-D float32 or float64 CPU values into a fixed number of bytes, and back."""

    def size(self, count: int) -> int:
        """Return the encoded bytes of `count` values, a multiple of 8."""
        return math.ceil(sum(self._fields(count)) / _ALIGNMENT) * _ALIGNMENT

    def encode(self, values: Tensor, out: Tensor) -> None:
        """Write `values` into `out`, a uint8 tensor of `size(len(values))`."""
        if len(values):
            *fields, padding = self._split(out, len(values))
            padding.zero_()
            self._encode(values, fields)

    def decode(self, data: Tensor, out: Tensor) -> None:
        """Overwrite `out` with the values that `data` stands for."""
        if len(data) != self.size(len(out)):
            raise ProtocolError(
                f"{len(out)} compressed values take {self.size(len(out))} bytes, not {len(data)}"
            )
        if len(out):
            self._decode(self._split(data, len(out))[:-1], out)

    def _split(self, data: Tensor, count: int) -> list[Tensor]:
        sizes = self._fields(count)
        return list(data.split_with_sizes([*sizes, self.size(count) - sum(sizes)]))

    @abstractmethod
    def _fields(self, count: int) -> list[int]:
        """Return the bytes of each field, widest type first so that all are aligned."""

    @abstractmethod
    def _encode(self, values: Tensor, fields: list[Tensor]) -> None: ...

    @abstractmethod
    def _decode(self, fields: list[Tensor], out: Tensor) -> None: ...


class BFloat16(Codec):
    """Each value rounded to the nearest bfloat16."""

    def _fields(self, count: int) -> list[int]:
        return [2 * count]

    def _encode(self, values: Tensor, fields: list[Tensor]) -> None:
        fields[0].view(torch.bfloat16).copy_(values)

    def _decode(self, fields: list[Tensor], out: Tensor) -> None:
        out.copy_(fields[0].view(torch.bfloat16))


class BlockQuantizer(Codec):
    """Each value as the nearest 8-bit or 4-bit multiple of its block's bfloat16 scale.

    A code times a scale has at most 16 significant bits, so it is exact in float32.
    """

    BLOCK = 128

    def __init__(self, bits: int) -> None:
        self._bits = bits
        self._largest_code: int = 2 ** (bits - 1) - 1

    def _fields(self, count: int) -> list[int]:
        return [2 * math.ceil(count / self.BLOCK), math.ceil(count * self._bits / 8)]

    def _encode(self, values: Tensor, fields: list[Tensor]) -> None:
        scales, packed = fields[0].view(torch.bfloat16), fields[1].view(torch.int8)
        if missing := -len(values) % self.BLOCK:
            values = torch.nn.functional.pad(values, (0, missing))
        blocks = values.reshape(-1, self.BLOCK)
        work = blocks.abs()
        # Rounding to bfloat16 shrinks a scale by under 1/256, so no code passes 127.5. The floor
        # keeps out subnormal numbers, which some machines flush to zero. NaN passes through.
        peaks = work.amax(dim=1)
        scales.copy_(peaks.div_(self._largest_code).clamp_min_(torch.finfo(torch.float32).tiny))
        torch.div(blocks, scales.to(work.dtype)[:, None], out=work)
        codes = work.round_().view(-1)
        if self._bits == 4:
            # The first half of the codes fills the low nibbles, offset by 8; the rest the high.
            low, high = codes[: len(packed)], codes[len(packed) : 2 * len(packed)]
            codes = low.add_(8).add_(high, alpha=16)
        np.copyto(packed.numpy(), codes[: len(packed)].nan_to_num_().numpy(), casting="unsafe")

    def _decode(self, fields: list[Tensor], out: Tensor) -> None:
        scales = fields[0].view(torch.bfloat16).to(out.dtype)
        packed = fields[1].view(torch.int8)
        if self._bits == 4:
            out[: len(packed)] = (packed & 15).sub_(8)
            out[len(packed) :] = packed[: len(out) - len(packed)] >> 4
        else:
            out.copy_(packed)
        whole = len(out) // self.BLOCK
        out[: whole * self.BLOCK].view(whole, self.BLOCK).mul_(scales[:whole, None])
        out[whole * self.BLOCK :].mul_(scales[-1])


class TopK(Codec):
    """The largest `share` of the values as bfloat16, and zero for the rest.

    Positions ascend, so each needs only its low 16 bits, beside a count for every 65,536 values.
    """

    SPAN = 1 << 16

    def __init__(self, share: float) -> None:
        self._share = share

    def _kept(self, count: int) -> int:
        return math.ceil(count * self._share)

    def _fields(self, count: int) -> list[int]:
        return [4 * math.ceil(count / self.SPAN), 2 * self._kept(count), 2 * self._kept(count)]

    def _encode(self, values: Tensor, fields: list[Tensor]) -> None:
        counts, offsets = fields[0].numpy().view(np.uint32), fields[1].numpy().view(np.uint16)
        kept = len(offsets)
        # As integers, magnitudes keep their order and NaN is the largest, so it is always sent.
        magnitudes = values.float().abs().numpy().view(np.int32)
        threshold = np.partition(magnitudes, -kept)[-kept]
        chosen = magnitudes > threshold
        ties = np.flatnonzero(magnitudes == threshold)
        chosen[ties[: kept - np.count_nonzero(chosen)]] = True
        positions = np.flatnonzero(chosen)
        counts[:] = np.bincount(positions // self.SPAN, minlength=len(counts))
        offsets[:] = positions % self.SPAN
        fields[2].view(torch.bfloat16).copy_(values[torch.from_numpy(positions)])

    def _decode(self, fields: list[Tensor], out: Tensor) -> None:
        counts, offsets = fields[0].numpy().view(np.uint32), fields[1].numpy().view(np.uint16)
        if counts.sum(dtype=np.uint64) != len(offsets):
            raise ProtocolError(f"a top-k piece must list {len(offsets)} positions")
        positions = np.repeat(np.arange(len(counts)) * self.SPAN, counts) + offsets
        if positions[-1] >= len(out) or (positions[1:] <= positions[:-1]).any():
            raise ProtocolError("the positions of a top-k piece are out of range or out of order")
        out.zero_()
        out.numpy()[positions] = fields[2].view(torch.bfloat16).float().numpy()


def make_codec(name: CompressionName, top_k: float) -> Codec | None:
    """Return the codec that the `compression` setting names, or None for lossless transfer."""
    match name:
        case "none":
            return None
        case "bf16":
            return BFloat16()
        case "int8":
            return BlockQuantizer(8)
        case "int4":
            return BlockQuantizer(4)
        case "top-k":
            return TopK(top_k)
