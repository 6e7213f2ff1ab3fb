"""An update on its way in, and the checks that it must pass before it may count."""

import math
import threading
import time

import numpy as np
import torch
from torch import Tensor

from localsgd_common import wire
from localsgd_common.errors import ProtocolError
from localsgd_common.limits import (
    LARGEST_SQUARE,
    MAX_EXAMPLES,
    MAX_LOCAL_STEPS,
    MAX_METRIC_NAME,
    MAX_METRICS,
    MAX_REASON,
)
from localsgd_common.model.framing import PIECE_VALUES, SECTION, Framing, Piece
from localsgd_common.model.layout import BUFFER, FROZEN, Layout
from localsgd_protos import training_pb2 as pb
from localsgd_server.learning.updates import Payload, SquaredLengths
from localsgd_server.transport.spool import Buffer

_NUMPY_DTYPES = {torch.float32: np.float32, torch.float64: np.float64}
_scratch = threading.local()


class BadUpdateError(Exception):
    """The update cannot count. Its sender is told why, and stays in the run."""

    def __init__(self, reason: str, *, diverged: bool = False) -> None:
        super().__init__(reason)
        self.diverged = diverged


def check_report(report: pb.Report, expected_bytes: int, *, trained: bool) -> None:
    if report.fault:
        raise BadUpdateError(report.fault[:MAX_REASON], diverged=True)
    if report.total_bytes != expected_bytes:
        fault = "truncated" if report.total_bytes < expected_bytes else "oversized"
        raise BadUpdateError(f"{fault}: {report.total_bytes} bytes, not {expected_bytes}")
    if trained and not 1 <= report.steps <= MAX_LOCAL_STEPS:
        raise BadUpdateError(f"it claims {report.steps} steps")
    if not 0 <= report.correction_norm_squared < LARGEST_SQUARE:
        raise BadUpdateError("non-finite values in its control variate", diverged=True)
    if not 0 <= report.gradient_scale < math.inf:
        raise BadUpdateError("non-finite values in its optimizer's state", diverged=True)
    times = (report.compute_seconds, report.overlapped_seconds, report.download_seconds)
    if (
        not all(0 <= seconds < 1e9 for seconds in times)
        or not (report.step_sum == 0 or 1e-30 < report.step_sum < 1e30)
        or not (0 <= report.effort < math.inf and 0 <= report.peak_rate < math.inf)
        or not 0 <= report.noise_squared < LARGEST_SQUARE
        or report.evaluation_examples > MAX_EXAMPLES
    ):
        raise BadUpdateError("its times, step sizes or counts are out of range")
    for metrics in (report.metrics, report.evaluation):
        if len(metrics) > MAX_METRICS or any(len(m.name) > MAX_METRIC_NAME for m in metrics):
            raise BadUpdateError(
                f"more than {MAX_METRICS} metrics, or a name over {MAX_METRIC_NAME} characters"
            )


class Upload:
    """One update as its chunks arrive. It outlives a stream, so that a cut one can be resumed."""

    def __init__(
        self,
        report: pb.Report,
        layout: Layout,
        framing: Framing,
        buffer: Buffer,
        model: Tensor | None,
    ) -> None:
        """`model` is the bytes that the round started from, unless these are the first weights."""
        self.report = report
        self.layout = layout
        self.framing = framing
        self.buffer = buffer
        self.chunks = 0
        self.lengths = SquaredLengths()
        self.started = self.ended = time.monotonic()
        self._model = model
        self._model_bytes = None if model is None else model.numpy()

    @property
    def complete(self) -> bool:
        return self.chunks == len(self.framing.chunks)

    def add(self, message: pb.ClientMessage, data: memoryview) -> None:
        """Take the next chunk. After an OSError it may be given again."""
        chunk = self.framing.chunks[self.chunks]
        if len(data) != (size := chunk.stop - chunk.start):
            fault = "truncated" if len(data) < size else "oversized"
            raise BadUpdateError(f"{fault}: chunk {self.chunks} has {len(data)} bytes, not {size}")
        if not wire.intact(message, data, self.chunks):
            raise BadUpdateError(f"damaged: chunk {self.chunks} fails its checksum")
        self.buffer.write(chunk.start, data)
        for piece in chunk.pieces:
            if piece.kind != FROZEN and piece.dtype.is_floating_point:
                arrived = data[piece.wire.start - chunk.start : piece.wire.stop - chunk.start]
                square = self._quick_square(piece, arrived)
                if not square < LARGEST_SQUARE:
                    square = checked_square(piece, self.buffer, self.layout, self._model)
                self.lengths.add(piece.kind, square)
        self.chunks += 1
        self.ended = time.monotonic()

    def _quick_square(self, piece: Piece, arrived: memoryview) -> float:
        """Return the squared length of an ordinary piece's change, from its bytes as they came.

        NaN says that the piece is unusual, or is not finite.
        """
        if piece.codec or (dtype := _NUMPY_DTYPES.get(piece.dtype)) is None:
            return math.nan
        change = np.frombuffer(arrived, dtype)
        with np.errstate(all="ignore"):
            if self._model_bytes is not None and piece.kind != SECTION:
                if not hasattr(_scratch, "room"):
                    _scratch.room = np.empty(8 * PIECE_VALUES, np.uint8)
                room = _scratch.room[: len(arrived)].view(dtype)
                change = np.subtract(change, self._model_bytes[piece.raw].view(dtype), room)
            return float(change @ change)


def checked_square(piece: Piece, payload: Payload, layout: Layout, model: Tensor | None) -> float:
    """Return the squared length of any piece's change. Raise unless it is finite."""
    if piece.codec:
        values = torch.empty(piece.count, dtype=layout.working_dtype)
        try:
            piece.codec.decode(payload.read(piece.wire, torch.uint8), values)
        except ProtocolError as error:
            raise BadUpdateError(f"misshapen: {error}") from None
    else:
        sent = payload.read(piece.wire, piece.dtype)
        values = sent.to(torch.promote_types(piece.dtype, torch.float32))
        before = None if model is None else piece.view(model)
        if before is not None and piece.kind != SECTION:
            values = values - before
        if piece.kind == BUFFER:
            # An attention mask holds −∞ on purpose, so what the model already has may stay.
            values = values.masked_fill(sent == (sent if before is None else before), 0)
    # A dot product finds NaN forty times sooner than `isfinite` does.
    if (square := float(values.dot(values))) < LARGEST_SQUARE:
        return square
    worst = int(values.abs().nan_to_num(torch.inf).argmax())
    offset = piece.raw.start + worst * piece.dtype.itemsize
    names = [s.name for s in layout.slots if s.offset <= offset < s.offset + s.size]
    where = f"`{names[0]}`" if names and offset < layout.nbytes else "its control variate"
    fault = "huge" if values[worst].isfinite() else "non-finite"
    raise BadUpdateError(f"{fault} values in {where}", diverged=True)
