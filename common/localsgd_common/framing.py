"""How a transfer is cut up: into pieces for arithmetic, and those into chunks for the wire."""

from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor

from localsgd_common.codecs import Codec
from localsgd_common.layout import BUFFER, FROZEN, PARAMETER, Layout, Segment, padded

CONTROL = -1
"""The kind of a piece of control variates, beside the layout's kinds of tensor."""

# Small enough that the same piece from several clients stays in the processor's cache.
PIECE_VALUES = 1 << 16
CHUNK_BYTES = 1 << 20


@dataclass(frozen=True, slots=True)
class Piece:
    """Up to `PIECE_VALUES` values of one kind and dtype."""

    kind: int
    dtype: torch.dtype
    span: slice
    """Its place in the vector of all parameters, or of all control variates."""
    raw: slice
    """Its bytes in the layout."""
    wire: slice
    """Its bytes in the transfer."""
    codec: Codec | None
    """If set, the transfer holds an encoded change; otherwise the values themselves."""

    @property
    def count(self) -> int:
        return int(self.span.stop - self.span.start)

    def view(self, data: Tensor) -> Tensor:
        return data[self.raw].view(self.dtype)

    def patch(self, data: Tensor, encoded: Tensor, scratch: Tensor) -> None:
        """Apply this piece of a patch. Both ends run this, so they keep the same bits."""
        if self.codec is None:
            data[self.raw] = encoded[self.wire]
        else:
            change = scratch[: self.count]
            self.codec.decode(encoded[self.wire], change)
            self.view(data).add_(change)


@dataclass(slots=True)
class Chunk:
    start: int
    stop: int
    pieces: list[Piece]


class Framing:
    """The pieces and chunks of the model and its `tail`. Without a codec, wire and layout agree."""

    def __init__(
        self,
        layout: Layout,
        tail: Literal["none", "controls", "frozen"],
        codec: Codec | None = None,
    ) -> None:
        segments = [run for run in layout.segments if run.kind != FROZEN or tail == "frozen"]
        if tail == "controls":
            segments.append(
                Segment(CONTROL, layout.working_dtype, layout.nbytes, layout.vector_bytes)
            )
        self.pieces: list[Piece] = []
        self.chunks = [Chunk(0, 0, [])]
        self.nbytes = 0
        placed = dict.fromkeys((PARAMETER, BUFFER, FROZEN, CONTROL), 0)
        for run in segments:
            step = PIECE_VALUES * run.dtype.itemsize
            encoder = codec if run.kind in (PARAMETER, CONTROL) else None
            for start in range(run.offset, run.offset + run.size, step):
                size = min(step, run.offset + run.size - start)
                count = size // run.dtype.itemsize
                span = slice(placed[run.kind], placed[run.kind] + count)
                wire = slice(self.nbytes, self.nbytes + (encoder.size(count) if encoder else size))
                self._add(
                    Piece(run.kind, run.dtype, span, slice(start, start + size), wire, encoder)
                )
                placed[run.kind] += count

    def _add(self, piece: Piece) -> None:
        self.nbytes = padded(piece.wire.stop)
        if self.nbytes - self.chunks[-1].start > CHUNK_BYTES:
            self.chunks.append(Chunk(piece.wire.start, 0, []))
        self.chunks[-1].stop = self.nbytes
        self.chunks[-1].pieces.append(piece)
        self.pieces.append(piece)


class Framings:
    """Every framing that one run uses."""

    def __init__(self, layout: Layout, codec: Codec | None, controls: bool) -> None:
        self.layout = layout
        self.codec = codec
        self.controls = controls
        self.initial = Framing(layout, "frozen")
        self.snapshot = Framing(layout, "controls" if controls else "none")
        self._changes = (Framing(layout, "none", codec), Framing(layout, "controls", codec))

    def change(self, with_controls: bool) -> Framing:
        """Return the framing of an update or a patch."""
        return self._changes[with_controls]
