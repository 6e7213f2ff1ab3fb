"""The stage that encodes an update with the run's codecs, and feeds back what they lose."""

from collections.abc import Iterable, Mapping
from itertools import accumulate, pairwise
from typing import Any

import torch
from torch import Tensor

from localsgd_common.model.framing import PIECE_VALUES, Framings, Piece
from localsgd_common.model.layout import allocate, bytes_of
from localsgd_common.update.stage import Briefing, Draft, Stage, Term

_WORDS: dict[int, Any] = {2: "H", 4: "I", 8: "Q"}


class Compression(Stage):
    """sent = codec(change + residual), and then residual += change − sent.

    A tensor that the site left as it was arrives as exactly zero change, so that the coordinator
    can tell that it is frozen. Its residual waits until it moves again.
    """

    def __init__(self, framings: Framings) -> None:
        super().__init__(framings)
        layout = framings.layout
        self._residual = allocate(layout.vector_bytes if framings.codec else 0).view(
            layout.working_dtype
        )
        self._encoded = allocate(framings.change(framings.sections).nbytes)

    def begin(self, briefing: Briefing, term: Term) -> Term:
        if not briefing.counted:
            self._residual.zero_()  # It belongs to an update that was left out, and may be NaN.
        return term

    def send(self, draft: Draft) -> None:
        if not draft.framing.encoded_pieces:
            return
        still = list(self._unchanged(draft)) if self.framings.codec else []
        scratch = self._residual.new_empty(min(PIECE_VALUES, len(self._residual)))
        for piece in draft.framing.encoded_pieces:
            encoded = self._encoded[piece.wire]
            if piece.codec is None:
                bytes_of(encoded)[:] = _own_bytes(draft, piece)
            elif piece.section:
                # No residual: the section's owner sees what arrives, and sends the rest next time.
                values = draft.sections[piece.section][piece.span]
                piece.codec.encode(values, encoded)
                piece.codec.decode(encoded, values)
            else:
                owed, sent = self._residual[piece.span], scratch[: piece.count]
                own = torch.frombuffer(_own_bytes(draft, piece), dtype=piece.dtype).to(owed.dtype)
                owed += own.sub_(piece.view(draft.snapshot))
                piece.codec.encode(_without(still, owed, piece.span), encoded)
                piece.codec.decode(encoded, sent)
                owed -= sent
        draft.encoded = self._encoded[: draft.framing.nbytes]

    def state(self) -> dict[str, Any]:
        return {"residual": self._residual} if self.framings.codec else {}

    def restore(self, state: Mapping[str, Any]) -> None:
        if self.framings.codec:
            self._residual.copy_(state["residual"])

    def _unchanged(self, draft: Draft) -> Iterable[tuple[int, int]]:
        """Yield where each tensor with the global model's bits lies in the parameter vector."""
        slots, before = self.framings.layout.parameters, bytes_of(draft.snapshot)
        places = accumulate((slot.size // slot.dtype.itemsize for slot in slots), initial=0)
        for slot, place in zip(slots, pairwise(places), strict=True):
            if slot.size:
                stop, word = slot.offset + slot.size, _WORDS[slot.dtype.itemsize]
                # Memory views stop comparing at the first difference, so this is usually free.
                own = draft.read(slot.offset, stop)[-1]
                if own.cast(word) == before[slot.offset : stop].cast(word):
                    yield place


def _own_bytes(draft: Draft, piece: Piece) -> bytearray:
    """Return a copy of the model's bytes in this piece, which may span several tensors."""
    return bytearray().join(draft.read(piece.raw.start, piece.raw.stop))


def _without(places: list[tuple[int, int]], values: Tensor, span: slice) -> Tensor:
    """Return `values`, which are `span` of a vector, with zeros at these `places` of the vector."""
    if inside := [
        (start, stop) for start, stop in places if start < span.stop and stop > span.start
    ]:
        values = values.clone()
        for start, stop in inside:
            values[max(start - span.start, 0) : stop - span.start] = 0
    return values
