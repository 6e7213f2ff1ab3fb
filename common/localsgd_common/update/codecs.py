"""Lossy codes for a flat piece of an update.

Every codec is a contraction: what it loses is shorter than what it was given, so the error that
the caller feeds back into the next round stays bounded. Decoding never rounds, so every machine
gets the same bits from the same bytes. Zero decodes as zero, so a frozen tensor stays still. NaN
and values beyond the range of float32 decode as non-finite, so the coordinator sees them.

Pieces are small enough that the cost of a call matters, so NumPy, whose calls are cheaper, does
the slicing and the bit work. Torch does bfloat16 and the passes over blocks, at which it is faster.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from localsgd_common.errors import ProtocolError
from localsgd_common.model.framing import Framings
from localsgd_common.model.layout import Layout, padded
from localsgd_common.update.lookup import find

Array = NDArray[Any]


def _bfloat16(field: Array) -> Tensor:
    return torch.from_numpy(field.view(np.int16)).view(torch.bfloat16)


class Codec(ABC):
    """Turns contiguous 1-D float32 or float64 CPU values into a fixed number of bytes, and back."""

    name: str
    """Its value of the `compression` setting."""

    def __init__(self, top_k: float) -> None:
        self._share = top_k
        """The share of values to send, for a codec that sends only some."""

    def size(self, count: int) -> int:
        """Return the encoded bytes of `count` values, a multiple of 8."""
        return padded(sum(self._fields(count)))

    def encode(self, values: Tensor, out: Tensor) -> None:
        """Write `values` into `out`, a uint8 tensor of `size(len(values))`."""
        if count := values.numel():
            *fields, padding = self._split(out, count)
            padding.fill(0)
            self._encode(values, fields)

    def decode(self, data: Tensor, out: Tensor) -> None:
        """Overwrite `out` with the values that `data` stands for."""
        count = out.numel()
        if data.numel() != self.size(count):
            raise ProtocolError(
                f"{count} compressed values take {self.size(count)} bytes, not {data.numel()}"
            )
        if count:
            self._decode(self._split(data, count)[:-1], out)

    def _split(self, data: Tensor, count: int) -> list[Array]:
        fields, rest = [], data.numpy()
        for size in self._fields(count):
            fields.append(rest[:size])
            rest = rest[size:]
        return [*fields, rest]

    @abstractmethod
    def _fields(self, count: int) -> list[int]:
        """Return the bytes of each field, widest type first so that all are aligned."""

    @abstractmethod
    def _encode(self, values: Tensor, fields: list[Array]) -> None:
        """Fill the `fields`, which are arrays of bytes, and leave `values` as they are."""

    @abstractmethod
    def _decode(self, fields: list[Array], out: Tensor) -> None:
        """Fill `out`. Raise `ProtocolError` if the bytes stand for no values."""


class BFloat16(Codec):
    """Each value rounded to the nearest bfloat16."""

    name = "bf16"

    def _fields(self, count: int) -> list[int]:
        return [2 * count]

    def _encode(self, values: Tensor, fields: list[Array]) -> None:
        _bfloat16(fields[0]).copy_(values)

    def _decode(self, fields: list[Array], out: Tensor) -> None:
        out.copy_(_bfloat16(fields[0]))


class BlockQuantizer(Codec):
    """Each value as the nearest 8-bit or 4-bit multiple of its block's bfloat16 scale.

    A code times a scale has at most 16 significant bits, so it is exact in float32.
    """

    BLOCK = 128
    # Below this numbers are subnormal, and some machines flush them to zero.
    SMALLEST_SCALE = torch.finfo(torch.float32).tiny
    _bits: int
    _largest_code: int

    def _fields(self, count: int) -> list[int]:
        return [2 * math.ceil(count / self.BLOCK), math.ceil(count * self._bits / 8)]

    def _encode(self, values: Tensor, fields: list[Array]) -> None:
        scales, packed = _bfloat16(fields[0]), fields[1].view(np.int8)
        if missing := -values.numel() % self.BLOCK:
            values = torch.nn.functional.pad(values, (0, missing))
        blocks = values.view(-1, self.BLOCK)
        work = blocks.abs()
        # Rounding to bfloat16 shrinks a scale by under 1/256, so no code reaches 127.5.
        exact_scales = work.amax(dim=1).numpy() / self._largest_code
        scales.copy_(torch.from_numpy(np.maximum(exact_scales, self.SMALLEST_SCALE)))
        torch.div(blocks, scales.unsqueeze(1), out=work)
        with np.errstate(invalid="ignore"):  # Such a block's scale is not finite, which tells.
            codes = work.round_().numpy().ravel().astype(np.int8)
        half = len(packed)
        if self._bits == 4:
            # The first half of the codes fills the low nibbles, offset by 8; the rest the high.
            np.add(codes[:half] + 8, codes[half : 2 * half] * 16, out=packed)
        else:
            packed[:] = codes[:half]

    def _decode(self, fields: list[Array], out: Tensor) -> None:
        scales, packed = _bfloat16(fields[0]).to(out.dtype).numpy(), fields[1].view(np.int8)
        values = out.numpy()
        if self._bits == 4:
            values[: len(packed)] = (packed & 15) - 8
            values[len(packed) :] = packed[: len(values) - len(packed)] >> 4
        else:
            values[:] = packed
        whole, rest = divmod(len(values), self.BLOCK)
        blocks = values[: whole * self.BLOCK].reshape(whole, self.BLOCK)
        torch.from_numpy(blocks).mul_(torch.from_numpy(scales[:whole, None]))
        if rest:
            torch.from_numpy(values[-rest:]).mul_(torch.from_numpy(scales[-1:]))


class Int8(BlockQuantizer):
    name, _bits, _largest_code = "int8", 8, 127


class Int4(BlockQuantizer):
    name, _bits, _largest_code = "int4", 4, 7


class TopK(Codec):
    """The largest `top_k` share of the values as bfloat16, and zero for the rest.

    Positions ascend, so each needs only its low 16 bits, beside a count for every 65,536 values.
    """

    name = "top-k"
    SPAN = 1 << 16
    # Held back, a value overshoots when it is sent, and a small model can oscillate for ever. This
    # many still fit in one packet, so sending fewer would gain nothing.
    AT_LEAST = 256

    def _fields(self, count: int) -> list[int]:
        kept = max(math.ceil(count * self._share), min(count, self.AT_LEAST))
        return [4 * math.ceil(count / self.SPAN), 2 * kept, 2 * kept]

    def _encode(self, values: Tensor, fields: list[Array]) -> None:
        counts, offsets = fields[0].view(np.uint32), fields[1].view(np.uint16)
        kept = len(offsets)
        # As integers, magnitudes keep their order and NaN is the largest, so it is always sent.
        magnitudes = np.abs(values.float().numpy()).view(np.int32)
        threshold = np.partition(magnitudes, -kept)[-kept]
        positions = np.flatnonzero(magnitudes >= threshold)
        if len(positions) > kept:
            ties = np.flatnonzero(magnitudes[positions] == threshold)
            positions = np.delete(positions, ties[kept - len(positions) :])
        counts[:] = np.diff(positions.searchsorted(np.arange(len(counts) + 1) * self.SPAN))
        offsets[:] = positions & (self.SPAN - 1)
        _bfloat16(fields[2]).copy_(torch.from_numpy(values.numpy()[positions]))

    def _decode(self, fields: list[Array], out: Tensor) -> None:
        counts, offsets = fields[0].view(np.uint32), fields[1].view(np.uint16)
        values = out.numpy()
        if sum(counts.tolist()) != len(offsets):
            raise ProtocolError(f"a top-k piece must list {len(offsets)} positions")
        positions = np.arange(0, len(values), self.SPAN).repeat(counts) + offsets
        if positions[-1] >= len(values) or (positions[1:] <= positions[:-1]).any():
            raise ProtocolError("the positions of a top-k piece are out of range or out of order")
        values.fill(0)
        values[positions] = _bfloat16(fields[2]).to(out.dtype).numpy()


def make_framings(
    layout: Layout, compression: str, top_k: float, sections: Sequence[str], narrow_sections: bool
) -> Framings:
    """Return a run's framings, from what its Welcome says."""
    section_codec = BFloat16(top_k) if narrow_sections else None
    return Framings(layout, make_codec(compression, top_k), sections, section_codec)


def make_codec(name: str, top_k: float) -> Codec | None:
    """Return the codec that the `compression` setting names, or None for lossless transfer."""
    return None if name == "none" else find(Codec, name)(top_k)  # type: ignore[type-abstract]
