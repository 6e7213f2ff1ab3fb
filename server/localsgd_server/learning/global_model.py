"""The global model, and how a round's combined change is applied to it."""

import os
from collections.abc import Callable, Collection, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import chain
from typing import Any, TypeVar

import torch
from torch import Tensor

from localsgd_common.model.framing import PIECE_VALUES, Framings, Piece
from localsgd_common.model.layout import BUFFER, PARAMETER, allocate
from localsgd_server.learning.combine import Combined
from localsgd_server.learning.outer import OuterFactory

Result = TypeVar("Result")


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
        self.patch = published
        """What turns the previous version into this one, as `publish` last framed it."""
        if framings.codec:
            self.parameters = self.parameters.clone()
            self.sections = {name: vector.clone() for name, vector in self.sections.items()}
            self.patch = allocate(framings.change(framings.sections).nbytes)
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
        squares = _map(apply_piece, trained, combined.terms)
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
        if self.framings.codec is None and self.layout.uniform:
            return
        room = self.parameters.new_empty(PIECE_VALUES)
        for piece in self.framings.change(sections).pieces:
            vector = self.sections[piece.section] if piece.section else self.parameters
            if piece.codec:
                scratch = room[: piece.count]
                # What 16-bit weights cannot hold would otherwise crowd out the rest, every round.
                scratch.copy_(vector[piece.span].to(piece.dtype)).sub_(piece.view(self.published))
                piece.codec.encode(scratch, self.patch[piece.wire])
                piece.patch(self.published, self.patch, scratch)
            elif piece.kind == PARAMETER:
                piece.view(self.published).copy_(vector[piece.span])
            elif self.patch is not self.published:
                self.patch[piece.wire] = self.published[piece.raw]

    def fits_its_dtypes(self) -> bool:
        """Whether the published parameters are finite. A master can outgrow float16."""
        narrow = (slot for slot in self.layout.parameters if slot.dtype == torch.float16)
        return all(slot.view(self.published).isfinite().all() for slot in narrow)

    def state(self) -> dict[str, Any]:
        """Return all that a resumed run needs: tensors, and the outer optimizer's plain values."""
        state: dict[str, Any] = {"published": self.published}
        if self.framings.codec or not self.layout.uniform:
            state["parameters"] = self.parameters
        if self.framings.codec:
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


def _map(work: Callable[[Piece], Result], pieces: list[Piece], terms: int) -> list[Result]:
    """Share the pieces among idle cores. They are independent, so no bit depends on how many.

    Each thread has a piece of every site in hand, so many sites get fewer threads.
    """
    threads = len(pieces) // 16 and min(os.cpu_count() or 1, 4, len(pieces) // 16, 256 // terms)
    if threads <= 1:
        return list(map(work, pieces))
    size = -(-len(pieces) // threads)
    shares = [pieces[start : start + size] for start in range(0, len(pieces), size)]
    with ThreadPoolExecutor(threads) as pool:
        return list(chain.from_iterable(pool.map(lambda share: list(map(work, share)), shares)))
