"""The global model, and the fold that turns a round's updates into the next one."""

import os
import threading
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from itertools import chain
from typing import Any, Protocol, TypeVar

import torch
from torch import Tensor

from localsgd_common.model.framing import PIECE_VALUES, SECTION, Framing, Framings, Piece
from localsgd_common.model.layout import BUFFER, PARAMETER, allocate
from localsgd_common.update.controls import CONTROLS
from localsgd_server.learning.aggregates import Aggregate, Aggregates
from localsgd_server.learning.outer import OuterFactory

SAMPLE_VALUES = 1 << 15

Result = TypeVar("Result")


class Payload(Protocol):
    """The bytes of one update."""

    def read(self, span: slice, dtype: torch.dtype) -> Tensor:
        """Return these bytes as values. They are valid until this thread's next read."""


@dataclass(frozen=True)
class Geometry:
    """How the clients' changes Δ_m lie around the combined change Δ."""

    norms_squared: list[float]
    dots: list[float]
    """⟨Δ_m, Δ⟩ for each client."""
    combined_norm_squared: float
    sample: Tensor | None
    """Evenly spaced values of Δ, if asked for: enough to compare its direction with another's."""


class GlobalModel:
    """`published` is what every client holds. The master parameters are the exact ones.

    The two are one tensor unless weights are 16-bit or transfers are compressed. Whatever rounding
    or compression leaves out stays in the master, and goes out in a later round.
    """

    def __init__(self, framings: Framings, published: Tensor, outer: OuterFactory | None) -> None:
        layout = self.layout = framings.layout
        self.framings = framings
        self.published = published
        self.parameters = layout.parameter_vector(published)
        has_controls = framings.sections
        self.controls = (
            framings.section(CONTROLS, published) if has_controls else self.parameters[:0]
        )
        self.patch = published
        """What turns the previous version into this one, in the framing of the last fold."""
        if framings.codec:
            self.parameters, self.controls = self.parameters.clone(), self.controls.clone()
            self.patch = allocate(framings.change(has_controls).nbytes)
        self.outer = outer([self.parameters]) if outer else None
        if self.outer:
            self.parameters.grad = torch.zeros_like(self.parameters)
        self._scratch = threading.local()

    def norms(self, payloads: Sequence[Payload], framing: Framing) -> Tensor:
        """Return the length of each client's change."""
        squares = torch.zeros(len(payloads), dtype=torch.float64)
        for piece in framing.pieces:
            if piece.kind == PARAMETER:
                squares += torch.linalg.vector_norm(self._changes(payloads, piece), dim=1) ** 2
        return squares.sqrt()

    def fold(
        self,
        payloads: Sequence[Payload],
        framing: Framing,
        weights: Tensor,
        scales: Tensor | None,
        aggregates: Aggregates,
        rate: float,
        sample: bool = False,
    ) -> Geometry:
        """Combine the updates, each change first multiplied by its `scales`, and take a step.

        Without an outer optimizer the step is `rate` times the combined change.
        """
        stride = self.layout.parameter_count // SAMPLE_VALUES | 1

        def fold_piece(piece: Piece) -> tuple[Tensor, Tensor, float, Tensor | None]:
            changes = self._changes(payloads, piece)
            scaled = changes if scales is None else changes * scales[:, None]
            combined = aggregates.parameters(scaled, weights)
            if self.parameters.grad is None:
                self.parameters[piece.span].add_(combined, alpha=rate)
            else:
                torch.neg(combined, out=self.parameters.grad[piece.span])
            return (
                torch.linalg.vector_norm(changes, dim=1),
                changes @ combined,
                combined.dot(combined).item(),
                combined[::stride].clone() if sample else None,
            )

        pieces = [piece for piece in framing.pieces if piece.kind == PARAMETER]
        norms, dots, squares, samples = zip(*_map(fold_piece, pieces, len(payloads)), strict=True)
        for piece in framing.pieces:
            if piece.kind == BUFFER:
                self._average_buffer(payloads, piece, weights, aggregates.buffers)
        if self.outer:
            self.outer.step()
        return Geometry(
            torch.stack(norms).double().square_().sum(0).tolist(),
            torch.stack(dots).sum(0, dtype=torch.float64).tolist(),
            sum(squares),
            torch.cat(samples) if sample else None,
        )

    def fold_controls(
        self, payloads: Sequence[Payload], weights: Tensor, before: float, added: float
    ) -> None:
        """Keep c the mean of the c_m. Newcomers, of weight `added`, began at the published c."""
        total = before + added
        for piece in self.framings.change([CONTROLS]).pieces:
            if piece.kind == SECTION:
                controls = self.controls[piece.span]
                if added:
                    controls.lerp_(piece.view(self.published), added / total)
                controls.addmv_(self._changes(payloads, piece).T, weights, alpha=1 / total)

    def publish(self, framing: Framing) -> None:
        """Bring `published` as near to the master as its dtypes and the codec allow."""
        if self.framings.codec is None and self.layout.uniform:
            return
        for piece in framing.pieces:
            master = (self.controls if piece.kind == SECTION else self.parameters)[piece.span]
            if piece.codec:
                scratch = self._rows(1, piece.count)[0]
                # What 16-bit weights cannot hold would otherwise crowd out the rest, every round.
                scratch.copy_(master.to(piece.dtype)).sub_(piece.view(self.published))
                piece.codec.encode(scratch, self.patch[piece.wire])
                piece.patch(self.published, self.patch, scratch)
            elif piece.kind == PARAMETER:
                piece.view(self.published).copy_(master)
            elif self.patch is not self.published:
                self.patch[piece.wire] = self.published[piece.raw]

    def state(self) -> dict[str, Any]:
        """Return all that a resumed run needs: tensors, and the outer optimizer's plain values."""
        state: dict[str, Any] = {"published": self.published}
        if self.framings.codec or not self.layout.uniform:
            state["parameters"] = self.parameters
        if self.framings.codec:
            state["controls"] = self.controls
        if self.outer:
            state |= {f"outer.{k}": v for k, v in self.outer.state[self.parameters].items()}
        return state

    def restore(self, state: Mapping[str, Any]) -> None:
        """Take over a `state` whose `published` this model was built on."""
        for name, value in state.items():
            if name in ("parameters", "controls"):
                getattr(self, name).copy_(value)
            elif self.outer and name.startswith("outer."):
                self.outer.state[self.parameters][name.removeprefix("outer.")] = value

    def _rows(self, rows: int, count: int) -> Tensor:
        values: Tensor | None = getattr(self._scratch, "values", None)
        if values is None or len(values) < rows * count:
            width = min(PIECE_VALUES, self.layout.parameter_count)
            values = self._scratch.values = self.parameters.new_empty(rows * width)
        return values[: rows * count].view(rows, count)

    def _changes(self, payloads: Sequence[Payload], piece: Piece) -> Tensor:
        changes = self._rows(len(payloads), piece.count)
        start = piece.view(self.published).to(changes.dtype)
        for payload, row in zip(payloads, changes.unbind(), strict=True):
            if piece.codec:
                piece.codec.decode(payload.read(piece.wire, torch.uint8), row)
            elif piece.kind == SECTION:
                row.copy_(payload.read(piece.wire, piece.dtype))
            else:
                torch.sub(payload.read(piece.wire, piece.dtype), start, out=row)
        return changes

    def _average_buffer(
        self, payloads: Sequence[Payload], piece: Piece, weights: Tensor, aggregate: Aggregate
    ) -> None:
        wide = torch.float64 if piece.dtype.is_floating_point else torch.int64
        rows = [payload.read(piece.wire, piece.dtype).to(wide, copy=True) for payload in payloads]
        values = torch.stack(rows)
        # Working from a value that a client sent keeps a constant exact and a variance positive.
        base = values.median(0).values if len(rows) > 2 else rows[0]
        # A mask may hold an infinity on purpose, and infinity minus itself is NaN.
        change = aggregate((values - base).double().nan_to_num_(0, 0, 0), weights.double())
        piece.view(self.published).copy_(
            base + (change if piece.dtype.is_floating_point else change.round().long())
        )


def _map(work: Callable[[Piece], Result], pieces: list[Piece], clients: int) -> list[Result]:
    """Clients wait during a fold, so it uses idle cores. Pieces are independent, so no bit changes.

    Each thread has a piece of every client in hand, so many clients get fewer threads.
    """
    threads = min(os.cpu_count() or 1, 4, len(pieces) // 16, 256 // clients)
    if threads <= 1:
        return list(map(work, pieces))
    size = -(-len(pieces) // threads)
    shares = [pieces[start : start + size] for start in range(0, len(pieces), size)]
    with ThreadPoolExecutor(threads) as pool:
        return list(chain.from_iterable(pool.map(lambda share: list(map(work, share)), shares)))
