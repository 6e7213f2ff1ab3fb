"""The bytes of a client's update: its weights as they lie, or their compressed change."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from localsgd_client.connection.replica import Replica
from localsgd_client.model.weights import Weights
from localsgd_common.model.framing import PIECE_VALUES, SECTION, Chunk, Framing, Piece
from localsgd_common.model.layout import allocate, bytes_of
from localsgd_common.update.controls import CONTROLS


@dataclass(frozen=True)
class Outgoing:
    """It can be read any number of times, until the next model is loaded."""

    framing: Framing
    parts: Callable[[Chunk], list[memoryview]]


class Encoder:
    def __init__(self, weights: Weights, replica: Replica) -> None:
        self._weights = weights
        self._replica = replica
        framings, layout = replica.framings, weights.layout
        residual_bytes = layout.vector_bytes if framings.codec else 0
        self.residual = allocate(residual_bytes).view(layout.working_dtype)
        """What compression has left out so far. It is added to the next update."""
        self._encoded = allocate(framings.change(framings.sections).nbytes if framings.codec else 0)

    def initial(self) -> Outgoing:
        return Outgoing(self._replica.framings.initial, self._raw_parts)

    def update(self, control_change: Tensor | None) -> Outgoing:
        """Under compression, `control_change` is overwritten with what the coordinator will see."""
        framing = self._replica.framings.change(() if control_change is None else [CONTROLS])
        if self._replica.framings.codec:
            self._compress(framing, control_change)
            encoded = bytes_of(self._encoded)
            return Outgoing(framing, lambda chunk: [encoded[chunk.start : chunk.stop]])
        if control_change is None:
            return Outgoing(framing, self._raw_parts)
        split, tail = self._weights.layout.nbytes, bytes_of(control_change)

        def parts(chunk: Chunk) -> list[memoryview]:
            found = self._weights.parts(chunk.start, min(chunk.stop, split))
            found.append(tail[max(chunk.start - split, 0) : max(chunk.stop - split, 0)])
            return [*found, memoryview(bytes(max(chunk.stop - split - len(tail), 0)))]

        return Outgoing(framing, parts)

    def _raw_parts(self, chunk: Chunk) -> list[memoryview]:
        return self._weights.parts(chunk.start, chunk.stop)

    def _compress(self, framing: Framing, control_change: Tensor | None) -> None:
        scratch = self.residual.new_empty(PIECE_VALUES)
        for piece in framing.pieces:
            encoded = self._encoded[piece.wire]
            if piece.codec is None:
                bytes_of(encoded)[:] = self._own_bytes(piece)
            elif piece.kind == SECTION:
                # No residual: c_m moves only by what is sent, so the next change includes the rest.
                assert control_change is not None
                piece.codec.encode(control_change[piece.span], encoded)
                piece.codec.decode(encoded, control_change[piece.span])
            else:
                owed, sent = self.residual[piece.span], scratch[: piece.count]
                own = torch.frombuffer(self._own_bytes(piece), dtype=piece.dtype).to(owed.dtype)
                owed += own.sub_(piece.view(self._replica.data))
                piece.codec.encode(owed, encoded)
                piece.codec.decode(encoded, sent)
                owed -= sent

    def _own_bytes(self, piece: Piece) -> bytearray:
        """Return a copy of the model's bytes in this piece, which may span several tensors."""
        return bytearray().join(self._weights.parts(piece.raw.start, piece.raw.stop))
