"""One version of the global model on its way out to the sites."""

import secrets
from collections.abc import Iterator

from localsgd_common import wire
from localsgd_common.model.framing import Chunk
from localsgd_protos import training_pb2 as pb
from localsgd_server.learning.global_model import GlobalModel
from localsgd_server.transport.connection import Connection, Stream, SupersededError

_CHUNKS_KEPT = 8
_GO = pb.ServerMessage(go=True).SerializeToString()


def new_version() -> int:
    """Versions are random, since a crash can give one round two different results."""
    return secrets.randbits(62) + 1


class Publication:
    """A version of the global model, which each site gets whole or as a patch to its last one.

    `previous` is the version to which the model's patch applies, and `patch_sections` are the
    sections that the patch holds.
    """

    def __init__(
        self,
        model: GlobalModel,
        version: int,
        previous: int = 0,
        patch_sections: tuple[str, ...] = (),
    ) -> None:
        self.model = model
        self.version = version
        self.durable = False
        self._withdrawn = False
        framings = model.framings
        patch_is_snapshot = framings.codec is None and patch_sections == framings.sections
        self._previous = 0 if patch_is_snapshot else previous
        self._patch_sections = patch_sections
        self._waiting: list[tuple[Connection, Stream | None]] = []
        self._packed: dict[tuple[bool, int], bytes] = {}

    def send(self, connection: Connection, start: pb.Start) -> None:
        """Queue `start` with as little of the model as this site lacks."""
        connection.send(self._frames(connection, connection.stream, start, self.durable))
        if not self.durable:
            self._waiting.append((connection, connection.stream))

    def _choose_transfer(self, connection: Connection, start: pb.Start) -> None:
        """Call once all before it has gone out: only then is it known what the site holds."""
        start.version = self.version
        # A patch without a codec is written over the model, so a cut one leaves no whole version.
        cut = connection.take_cut_download()
        has_base = connection.holds == self._previous or cut[:2] == (self.version, True)
        if connection.holds == self.version:
            start.transfer = pb.Start.NOTHING
        elif self._previous and has_base:
            start.transfer = pb.Start.PATCH
            start.patch_sections.extend(self._patch_sections)
        else:
            start.transfer = pb.Start.SNAPSHOT
        if cut[:2] == (self.version, start.transfer == pb.Start.PATCH):
            start.first_chunk = cut.chunks

    def withdraw(self) -> None:
        """The model's bytes are about to change, so no more of them may be read."""
        self._withdrawn = True

    def release(self) -> None:
        """The model is on disk, so the sites may train."""
        self.durable = True
        for connection, stream in self._waiting:
            if connection.stream is stream:
                connection.send(self._go(connection, stream))
        self._waiting.clear()

    def _require_wanted(self, connection: Connection, stream: Stream | None) -> None:
        if self._withdrawn or connection.stream is not stream:
            raise SupersededError

    def _go(self, connection: Connection, stream: Stream | None) -> Iterator[bytes]:
        self._require_wanted(connection, stream)
        connection.now_holds(self.version)
        yield _GO

    def _frames(
        self, connection: Connection, stream: Stream | None, start: pb.Start, go: bool
    ) -> Iterator[bytes]:
        self._require_wanted(connection, stream)
        self._choose_transfer(connection, start)
        patch = start.transfer == pb.Start.PATCH
        framings = self.model.framings
        framing = framings.change(self._patch_sections) if patch else framings.snapshot
        chunks = [] if start.transfer == pb.Start.NOTHING else framing.chunks[start.first_chunk :]
        # Serialised messages that are joined end to end parse as one, with the fields of all.
        extra = pb.ServerMessage(start=start).SerializeToString()
        for index, chunk in enumerate(chunks or [None], start.first_chunk):
            self._require_wanted(connection, stream)
            frame = self._pack(patch, index, chunk) if chunk else b""
            if chunk:
                connection.downloaded(chunk.stop - chunk.start, chunk.stop / framing.nbytes)
            if go and (chunk is None or chunk is chunks[-1]):
                connection.now_holds(self.version)
                extra += _GO
            yield frame + extra if extra else frame
            extra = b""

    def _pack(self, patch: bool, index: int, chunk: Chunk) -> bytes:
        """Sites on like links move in step, so the last few chunks serve them all."""
        if (patch, index) not in self._packed:
            if len(self._packed) >= _CHUNKS_KEPT:
                del self._packed[next(iter(self._packed))]
            source = self.model.patch if patch else self.model.published
            data = source.numpy().data[chunk.start : chunk.stop]
            self._packed[patch, index] = wire.pack(pb.ServerMessage(), [data], index)
        return self._packed[patch, index]
