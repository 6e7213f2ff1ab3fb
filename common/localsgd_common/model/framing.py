"""How a transfer is cut up: into pieces for arithmetic, and those into chunks for the wire."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor

from localsgd_common.model.layout import FROZEN, PARAMETER, Layout, Segment, padded

SECTION = -1
"""The kind of a piece of a section, beside the layout's kinds of tensor. A section is a named
vector with one value for each parameter, which follows the model in a transfer."""

# Small enough that the same piece from several clients stays in the processor's cache.
PIECE_VALUES = 1 << 16
CHUNK_BYTES = 1 << 20


class PieceCodec(Protocol):
    """What a framing needs of a lossy code. `update/codecs.py` has the codes themselves."""

    def size(self, count: int) -> int: ...

    def encode(self, values: Tensor, out: Tensor) -> None: ...

    def decode(self, data: Tensor, out: Tensor) -> None: ...


@dataclass(frozen=True, slots=True)
class Piece:
    """Up to `PIECE_VALUES` values of one kind and dtype."""

    kind: int
    dtype: torch.dtype
    span: slice
    """Its place in the vector of all parameters, or in its section."""
    raw: slice
    """Its bytes in the layout."""
    wire: slice
    """Its bytes in the transfer."""
    codec: PieceCodec | None
    """If set, the transfer holds an encoded change; otherwise the values themselves."""
    section: str | None = None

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
    """The pieces and chunks of one transfer. Without a codec, wire and layout agree."""

    def __init__(
        self,
        segments: Sequence[tuple[str | None, Segment]],
        codecs: Mapping[int, PieceCodec | None] | None = None,
    ) -> None:
        """Each segment comes with the name of its section, if it is one. `codecs` are by kind."""
        self.sections = tuple(section for section, _ in segments if section)
        self.pieces: list[Piece] = []
        self.chunks = [Chunk(0, 0, [])]
        self.nbytes = 0
        placed: Counter[tuple[int, str | None]] = Counter()
        for section, run in segments:
            step = PIECE_VALUES * run.dtype.itemsize
            encoder = codecs.get(run.kind) if codecs else None
            for start in range(run.offset, run.offset + run.size, step):
                size = min(step, run.offset + run.size - start)
                count, first = size // run.dtype.itemsize, placed[run.kind, section]
                span, raw = slice(first, first + count), slice(start, start + size)
                wire = slice(self.nbytes, self.nbytes + (encoder.size(count) if encoder else size))
                self._add(Piece(run.kind, run.dtype, span, raw, wire, encoder, section))
                placed[run.kind, section] += count
        starts = (piece.wire.start for piece in self.pieces if piece.codec)
        self.plain_bytes = next(starts, self.nbytes)
        """The transfer begins with this many of a snapshot's bytes, which need no copy."""
        self.encoded_pieces = [each for each in self.pieces if each.wire.start >= self.plain_bytes]
        """The rest of it, which is made in a buffer, at the same places as on the wire."""

    def halves(self, chunk: Chunk) -> tuple[slice, slice]:
        """Return the chunk's plain bytes and its encoded ones. Either may be empty."""
        middle = min(max(chunk.start, self.plain_bytes), chunk.stop)
        return slice(chunk.start, middle), slice(middle, chunk.stop)

    def _add(self, piece: Piece) -> None:
        self.nbytes = padded(piece.wire.stop)
        if self.nbytes - self.chunks[-1].start > CHUNK_BYTES:
            self.chunks.append(Chunk(piece.wire.start, 0, []))
        self.chunks[-1].stop = self.nbytes
        self.chunks[-1].pieces.append(piece)
        self.pieces.append(piece)


class Framings:
    """Every framing that one run uses. `sections` are all that its transfers may hold."""

    def __init__(
        self,
        layout: Layout,
        codec: PieceCodec | None,
        sections: Sequence[str] = (),
        section_codec: PieceCodec | None = None,
    ) -> None:
        """A `codec` takes the place of the `section_codec`, and float64 models do without it."""
        self.layout = layout
        self.codec = codec
        self.section_codec = codec or (
            section_codec if layout.working_dtype == torch.float32 else None
        )
        self.sections = tuple(sections)
        size, step = layout.vector_bytes, padded(layout.vector_bytes)
        self._places = {
            name: Segment(SECTION, layout.working_dtype, layout.nbytes + index * step, size)
            for index, name in enumerate(sections)
        }
        self._changes: dict[tuple[str, ...], Framing] = {}
        self.initial = Framing([(None, run) for run in layout.segments])
        """The first upload: the model with any frozen tensors that travel."""
        self.snapshot = Framing(self._segments(sections))
        """The global model and every section, without loss."""
        self.bare = Framing(self._segments(()))
        """A snapshot whose sections hold only zeros, and are left out."""

    def change(self, sections: Sequence[str] = ()) -> Framing:
        """Return the framing of an update or a patch that holds these sections."""
        if (key := tuple(sections)) not in self._changes:
            codecs = {PARAMETER: self.codec, SECTION: self.section_codec}
            self._changes[key] = Framing(self._segments(key), codecs)
        return self._changes[key]

    def section(self, name: str, snapshot: Tensor) -> Tensor:
        """Return a view of one section within the bytes of a snapshot."""
        place = self._places[name]
        return snapshot[place.offset : place.offset + place.size].view(place.dtype)

    def _segments(self, sections: Sequence[str]) -> list[tuple[str | None, Segment]]:
        model = [(None, run) for run in self.layout.segments if run.kind != FROZEN]
        return [*model, *((name, self._places[name]) for name in sections)]
