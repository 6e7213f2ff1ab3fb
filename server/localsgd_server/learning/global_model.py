"""The global model, and how a round's combined change is applied to it."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from localsgd_common.model.framing import Framings, Piece
from localsgd_common.model.layout import BUFFER, PARAMETER, allocate
from localsgd_server.learning.combine import Combined
from localsgd_server.learning.cores import map_pieces
from localsgd_server.learning.outer import OuterFactory


class GlobalModel:
    """`published` is what every site holds. The master copies are the exact values.

    The two are one tensor unless weights are 16-bit or transfers are compressed. Whatever rounding
    or compression leaves out stays in the master, and goes out in a later round.
    """

    def __init__(self, framings: Framings, published: Tensor, outer: OuterFactory | None) -> None:
        layout = self.layout = framings.layout
        self.framings = framings
        self.published = published
        self.parameters = layout.parameter_vector(published)
        self.sections = {name: framings.section(name, published) for name in framings.sections}
        self.patch = allocate(framings.change(framings.sections).nbytes)
        """The encoded pieces that turn the previous version into this one."""
        if framings.codec:
            self.parameters = self.parameters.clone()
        if framings.section_codec:
            self.sections = {name: vector.clone() for name, vector in self.sections.items()}
        self.outer = outer([self.parameters]) if outer else None
        if self.outer:
            self.parameters.grad = torch.zeros_like(self.parameters)

    def length(self) -> float:
        """Return the length of the parameters, which is not finite if any of them is not."""
        return float(self.parameters.dot(self.parameters).sqrt())

    def apply(self, combined: Combined, rate: float) -> float:
        """Take in the combined change and buffers, and return the change's squared length.

        Without an outer optimizer the model moves by `rate` times the change. With one, the change
        becomes its gradient, and the model moves at `step`.
        """
        gradient = self.parameters.grad

        def apply_piece(piece: Piece) -> float:
            change = combined.parameter_change(piece)
            if gradient is None:
                self.parameters[piece.span].add_(change, alpha=rate)
            else:
                torch.neg(change, out=gradient[piece.span])
            return change.dot(change).item()

        pieces = self.framings.change().pieces
        trained = [piece for piece in pieces if piece.kind == PARAMETER]
        squares = map_pieces(apply_piece, trained, combined.terms)
        for piece in pieces:
            if piece.kind == BUFFER:
                piece.view(self.published).copy_(combined.buffer_values(piece))
        return sum(squares)

    def step(self, idle: Collection[int]) -> None:
        """Take the outer optimizer's step, if there is one.

        The `idle` tensors, by their place in `layout.parameters`, are those that no site is
        training any more.
        """
        if self.outer and (gradient := self.parameters.grad) is not None:
            still = self._still(idle, gradient)
            self.outer.step()
            for tensor, values in still:
                tensor.copy_(values)

    def publish(self, sections: Sequence[str]) -> None:
        """Bring `published` as near to the master as its dtypes and the codec allow."""
        framing = self.framings.change(sections)
        if not (self.framings.codec or self.layout.uniform):
            for piece in framing.pieces:
                if piece.kind == PARAMETER:
                    piece.view(self.published).copy_(self.parameters[piece.span])
        for piece in framing.encoded_pieces:
            self._encode(piece)

    def has_blank_sections(self) -> bool:
        """Whether there are sections, and they hold only zeros, as at the start of a run."""
        data, pieces = self.published.numpy(), self.framings.snapshot.pieces
        return bool(self.sections) and not any(data[p.raw].any() for p in pieces if p.section)

    def fits_its_dtypes(self) -> bool:
        """Whether the published parameters are finite. A master can outgrow float16."""
        narrow = (slot for slot in self.layout.parameters if slot.dtype == torch.float16)
        return all(slot.view(self.published).isfinite().all() for slot in narrow)

    def state(self) -> dict[str, Any]:
        """Return all that a resumed run needs: tensors, and the outer optimizer's plain values."""
        state: dict[str, Any] = {"published": self.published}
        if self.framings.codec or not self.layout.uniform:
            state["parameters"] = self.parameters
        if self.framings.section_codec:
            state |= self.sections
        if self.outer:
            state |= {f"outer.{k}": v for k, v in self.outer.state[self.parameters].items()}
        return state

    def restore(self, state: Mapping[str, Any]) -> None:
        """Take over a `state` whose `published` this model was built on."""
        masters = {"parameters": self.parameters} | self.sections
        for name, value in state.items():
            if name in masters:
                masters[name].copy_(value)
            elif self.outer and name.startswith("outer."):
                self.outer.state[self.parameters][name.removeprefix("outer.")] = value

    def _encode(self, piece: Piece) -> None:
        if piece.codec is None:
            self.patch[piece.wire] = self.published[piece.raw]
            return
        vector = self.sections[piece.section] if piece.section else self.parameters
        # What 16-bit weights cannot hold would otherwise crowd out the rest, every round.
        change = vector[piece.span].to(piece.dtype).to(vector.dtype) - piece.view(self.published)
        piece.codec.encode(change, self.patch[piece.wire])
        piece.patch(self.published, self.patch, change)

    def _still(self, idle: Collection[int], gradient: Tensor) -> list[tuple[Tensor, Tensor]]:
        """Return each idle tensor that did not change, with a copy: momentum must not move it."""
        if not idle:
            return []
        pairs = zip(self.layout.split(self.parameters), self.layout.split(gradient), strict=True)
        return [
            (tensor, tensor.clone())
            for place, (tensor, slope) in enumerate(pairs)
            if place in idle and not slope.any()
        ]
