"""The site's copy of the global model, and the download that brings it up to date."""

import time

import torch

from localsgd_common import wire
from localsgd_common.errors import ProtocolError
from localsgd_common.model.framing import PIECE_VALUES, Framing, Framings
from localsgd_common.model.layout import allocate, bytes_of
from localsgd_protos import training_pb2 as pb


class Replica:
    """The bytes of the global model, apart from the user's model, which still holds its update."""

    def __init__(self, framings: Framings) -> None:
        self.framings = framings
        self.data = allocate(framings.snapshot.nbytes)
        self.version = 0
        """What `data` holds whole; 0 while it is being overwritten."""
        self.displaced: torch.Tensor | None = None
        """The model that the site is working from, if a download has taken its place in `data`."""
        self.seconds = 0.0
        """How long the last download took."""
        self.completed_at = 0.0
        self._bytes = bytes_of(self.data)
        self._patch = allocate(framings.change(framings.sections).nbytes)
        self._start: pb.Start | None = None
        self._earlier: list[pb.Patch] = []
        """The patches that are still to come before the Start's own. The first is under way."""
        self._framing: Framing | None = None
        self._chunks = 0
        self._began = 0.0

    @property
    def progress(self) -> tuple[int, int] | None:
        """The bytes done and in all, while a download is under way."""
        framing, index = self._framing, self._chunks
        if framing is None or index >= len(framing.chunks):
            return None
        return framing.chunks[index].start, framing.nbytes

    def describe(self, join: pb.Join) -> None:
        """Fill in what the site already has, so that it is not sent again."""
        join.holds = self.version
        if self._start and self._framing:
            join.partial_version = (
                self._earlier[0].version if self._earlier else self._start.version
            )
            join.partial_chunks = self._chunks
            join.partial_patch = self._start.transfer == pb.Start.PATCH

    def set_aside(self) -> None:
        """Copy the model, before a download that comes while the site may still go back to it."""
        self.displaced = self.data[: self.framings.layout.nbytes].clone()

    def begin(self, start: pb.Start) -> None:
        """Prepare for the chunks that follow `start`."""
        if start.transfer == pb.Start.NOTHING and start.version != self.version:
            raise ProtocolError("the coordinator sent no model, and this site lacks it")
        self._start, self._chunks = start, start.first_chunk
        self._began, self.seconds = time.monotonic(), 0.0
        self._earlier, self._framing = list(start.earlier_patches), None
        if self._earlier and not (self.version and self.framings.codec):
            raise ProtocolError("the coordinator sent patches to a model that this site lacks")
        if start.transfer == pb.Start.SNAPSHOT:
            self._framing = self.framings.bare if start.blank_sections else self.framings.snapshot
        elif start.transfer == pb.Start.PATCH:
            self._expect_patch()
            self._apply_earlier()

    def add(self, message: pb.ServerMessage, data: memoryview) -> bool:
        """Take the next chunk. Return False if it was damaged on the way."""
        if self._framing is None or self.progress is None:
            raise ProtocolError("the coordinator sent a chunk outside a transfer")
        chunk = self._framing.chunks[self._chunks]
        if len(data) != chunk.stop - chunk.start or not wire.intact(message, data, self._chunks):
            return False
        plain, encoded = self._framing.halves(chunk)
        if size := plain.stop - plain.start:
            self.version = 0
            self._bytes[plain] = data[:size]
        if size < len(data):
            bytes_of(self._patch)[encoded] = data[size:]
        self._chunks += 1
        self._apply_earlier()
        self.seconds = time.monotonic() - self._began
        return True

    def complete(self) -> pb.Start:
        """The coordinator said go. Return the Start that this model came with."""
        start = self._start
        if start is None or self.progress is not None:
            raise ProtocolError("the coordinator said go before the model was whole")
        self._apply()
        self.version, self._start, self._framing = start.version, None, None
        self.completed_at = time.monotonic()
        return start

    def _expect_patch(self) -> None:
        assert self._start is not None
        sections = self._earlier[0].sections if self._earlier else self._start.patch_sections
        self._framing = self.framings.change(sections)

    def _apply_earlier(self) -> None:
        """Apply an earlier patch once it is whole. Its round is on disk, so it needs no go."""
        if self._earlier and self.progress is None:
            self._apply()
            self.version, self._chunks = self._earlier.pop(0).version, 0
            self._expect_patch()

    def _apply(self) -> None:
        """Add the encoded changes. Not before now, because a download may be sent twice."""
        if self._framing is self.framings.bare:
            self.data[self._framing.nbytes :] = 0
        elif self._framing and self._framing.encoded_pieces:
            scratch = torch.empty(PIECE_VALUES, dtype=self.framings.layout.working_dtype)
            for piece in self._framing.encoded_pieces:
                piece.patch(self.data, self._patch, scratch)
