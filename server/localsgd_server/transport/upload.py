"""An update on its way in, and the checks that it must pass before it may count."""

import time

import numpy as np
import torch
from torch import Tensor

from localsgd_common import wire
from localsgd_common.errors import ProtocolError
from localsgd_common.limits import MAX_EXAMPLES, MAX_LOCAL_STEPS, MAX_METRIC_NAME, MAX_METRICS
from localsgd_common.model.framing import Chunk, Framing, Piece
from localsgd_common.model.layout import BUFFER, FROZEN, Layout
from localsgd_protos import training_pb2 as pb
from localsgd_server.transport.spool import Buffer

# Below this sum of squares in one piece, nothing that a fold computes can overflow.
_LARGEST_SQUARE = 1e36


class BadUpdateError(Exception):
    """The update cannot count. Its sender is told why, and stays in the run."""

    def __init__(self, reason: str, *, diverged: bool = False) -> None:
        super().__init__(reason)
        self.diverged = diverged


def check_report(report: pb.Report, expected_bytes: int, *, trained: bool) -> None:
    if report.total_bytes != expected_bytes:
        fault = "truncated" if report.total_bytes < expected_bytes else "oversized"
        raise BadUpdateError(f"{fault}: {report.total_bytes} bytes, not {expected_bytes}")
    if trained and not 1 <= report.steps <= MAX_LOCAL_STEPS:
        raise BadUpdateError(f"it claims {report.steps} steps")
    if not 0 <= report.correction_norm_squared < _LARGEST_SQUARE:
        raise BadUpdateError("non-finite values in its control variate", diverged=True)
    times = (report.compute_seconds, report.download_seconds)
    if (
        not all(0 <= seconds < 1e9 for seconds in times)
        or not (report.step_sum == 0 or 1e-30 < report.step_sum < 1e30)
        or report.evaluation_examples > MAX_EXAMPLES
    ):
        raise BadUpdateError("its times, step sizes or counts are out of range")
    for metrics in (report.metrics, report.evaluation):
        if len(metrics) > MAX_METRICS or any(len(m.name) > MAX_METRIC_NAME for m in metrics):
            raise BadUpdateError(
                f"more than {MAX_METRICS} metrics, or a name over {MAX_METRIC_NAME} characters"
            )


def _is_sound_float32(chunk: Chunk, data: memoryview) -> bool:
    """The usual case is settled on the bytes as they arrived, without reading the spool back."""
    if any(piece.codec or piece.dtype != torch.float32 for piece in chunk.pieces):
        return False
    values = np.frombuffer(data, np.float32)
    with np.errstate(all="ignore"):
        return bool(values @ values < _LARGEST_SQUARE)


class Upload:
    """It outlives a stream, so that a client that reconnects sends only the rest."""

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
        self.started = self.ended = time.monotonic()
        self._model = model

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
        if not _is_sound_float32(chunk, data):
            for piece in chunk.pieces:
                if piece.kind != FROZEN and piece.dtype.is_floating_point:
                    self._require_finite(piece)
        self.chunks += 1
        self.ended = time.monotonic()

    def _require_finite(self, piece: Piece) -> None:
        if piece.codec:
            values = torch.empty(piece.count, dtype=self.layout.working_dtype)
            try:
                piece.codec.decode(self.buffer.read(piece.wire, torch.uint8), values)
            except ProtocolError as error:
                raise BadUpdateError(f"misshapen: {error}") from None
        else:
            values = self.buffer.read(piece.wire, piece.dtype)
            if piece.dtype.itemsize < 4:
                values = values.float()
        # A dot product finds NaN forty times sooner than `isfinite` does.
        if values.dot(values).item() < _LARGEST_SQUARE:
            return
        if piece.kind == BUFFER:
            # An attention mask holds −∞ on purpose, so what the model already has may stay.
            kept = values == (values if self._model is None else piece.view(self._model))
            values = values.masked_fill(kept, 0)
            if values.dot(values).item() < _LARGEST_SQUARE:
                return
        worst = int(values.abs().nan_to_num(torch.inf).argmax())
        offset = piece.raw.start + worst * piece.dtype.itemsize
        names = [s.name for s in self.layout.slots if s.offset <= offset < s.offset + s.size]
        where = f"`{names[0]}`" if names and offset < self.layout.nbytes else "its control variate"
        fault = "huge" if values[worst].isfinite() else "non-finite"
        raise BadUpdateError(f"{fault} values in {where}", diverged=True)
