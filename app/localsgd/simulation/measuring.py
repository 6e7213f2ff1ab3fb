"""The checks and lengths that the coordinator takes of an upload, for a group of simulated ones."""

import torch
from torch import Tensor

from localsgd_common.limits import LARGEST_SQUARE
from localsgd_common.model.framing import Framing
from localsgd_common.model.layout import BUFFER, Layout
from localsgd_server.learning.updates import Payload, SquaredLengths
from localsgd_server.transport.upload import checked_square


class Measurer:
    """Measures one round's updates: vectors a group at a time, and the rest as uploads are."""

    def __init__(self, layout: Layout, framing: Framing, published: Tensor) -> None:
        self.framing = framing
        self._layout, self._published = layout, published
        self._pieces = [piece for piece in framing.pieces if piece.dtype.is_floating_point]
        self._rest = [piece for piece in self._pieces if piece.codec or piece.kind == BUFFER]

    def begin(self, rows: Tensor) -> list[SquaredLengths]:
        """Measure what travels as it lies in these rows, each of which is like a snapshot."""
        layout, dtype = self._layout, self._layout.working_dtype
        if not self.framing.plain_bytes:
            return [SquaredLengths() for _ in range(len(rows))]
        weights = rows[:, : layout.vector_bytes].view(dtype)
        changes = _squared_lengths(weights - layout.parameter_vector(self._published))
        if self.framing.encoded_pieces or not self.framing.sections:
            return [SquaredLengths(change) for change in changes]
        sections = _squared_lengths(rows[:, layout.nbytes : self.framing.nbytes].view(dtype))
        return [SquaredLengths(c, sections=s) for c, s in zip(changes, sections, strict=True)]

    def finish(self, lengths: SquaredLengths, payload: Payload) -> SquaredLengths:
        """Add the rest of one update. Raise `BadUpdateError` if any of it is huge or not finite."""
        pieces = self._rest
        if not lengths.parameters + lengths.sections < LARGEST_SQUARE:
            lengths, pieces = SquaredLengths(), self._pieces  # To find the tensor at fault.
        for piece in pieces:
            lengths.add(piece.kind, checked_square(piece, payload, self._layout, self._published))
        return lengths


def _squared_lengths(rows: Tensor) -> list[float]:
    return [length * length for length in torch.linalg.vector_norm(rows, dim=1).tolist()]
