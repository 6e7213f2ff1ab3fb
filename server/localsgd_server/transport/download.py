"""One version of the global model on its way out to the clients."""

import secrets
from collections.abc import Iterator

from localsgd_common import wire
from localsgd_common.model.framing import Chunk
from localsgd_protos import training_pb2 as pb
from localsgd_server.learning.global_model import GlobalModel
from localsgd_server.transport.connection import Peer, Stream, SupersededError

_CHUNKS_KEPT = 8
_GO = pb.ServerMessage(go=True).SerializeToString()


def new_version() -> int:
    """Versions are random, since a crash can give one round two different results."""
    return secrets.randbits(62) + 1


class Offer:
    """`previous` is the version to which the model's patch applies, if it has one."""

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
        self.withdrawn = False
        """The next fold is changing the model's bytes, so no more of them may be read."""
        framings = model.framings
        patch_is_snapshot = framings.codec is None and patch_sections == framings.sections
        self._previous = 0 if patch_is_snapshot else previous
        self._patch_sections = patch_sections
        self._waiting: list[tuple[Peer, Stream | None]] = []
        self._packed: dict[tuple[bool, int], bytes] = {}

    def send(self, peer: Peer, start: pb.Start) -> None:
        """Queue `start` with as little of the model as this client lacks."""
        peer.send(self._frames(peer, peer.stream, start, self.durable))
        if not self.durable:
            self._waiting.append((peer, peer.stream))

    def _choose_transfer(self, peer: Peer, start: pb.Start) -> None:
        """Call once all before it has gone out: only then is it known what the client holds."""
        start.version = self.version
        # A patch without a codec is written over the model, so a cut one leaves no whole version.
        has_base = peer.holds == self._previous or peer.partial[:2] == (self.version, True)
        if peer.holds == self.version:
            start.transfer = pb.Start.NOTHING
        elif self._previous and has_base:
            start.transfer = pb.Start.PATCH
            start.patch_sections.extend(self._patch_sections)
        else:
            start.transfer = pb.Start.SNAPSHOT
        if peer.partial[:2] == (self.version, start.transfer == pb.Start.PATCH):
            start.first_chunk = peer.partial[2]
        peer.partial = (0, False, 0)

    def release(self) -> None:
        """The model is on disk, so its clients may train."""
        self.durable = True
        for peer, stream in self._waiting:
            if peer.stream is stream:
                peer.send(self._go(peer, stream))
        self._waiting.clear()

    def _require_wanted(self, peer: Peer, stream: Stream | None) -> None:
        if self.withdrawn or peer.stream is not stream:
            raise SupersededError

    def _go(self, peer: Peer, stream: Stream | None) -> Iterator[bytes]:
        self._require_wanted(peer, stream)
        peer.holds = self.version
        yield _GO

    def _frames(
        self, peer: Peer, stream: Stream | None, start: pb.Start, go: bool
    ) -> Iterator[bytes]:
        self._require_wanted(peer, stream)
        self._choose_transfer(peer, start)
        patch = start.transfer == pb.Start.PATCH
        framings = self.model.framings
        framing = framings.change(self._patch_sections) if patch else framings.snapshot
        chunks = [] if start.transfer == pb.Start.NOTHING else framing.chunks[start.first_chunk :]
        # Serialised messages that are joined end to end parse as one, with the fields of all.
        extra = pb.ServerMessage(start=start).SerializeToString()
        for index, chunk in enumerate(chunks or [None], start.first_chunk):
            self._require_wanted(peer, stream)
            frame = self._pack(patch, index, chunk) if chunk else b""
            if chunk:
                peer.downloaded(chunk.stop - chunk.start, chunk.stop / framing.nbytes)
            if go and (chunk is None or chunk is chunks[-1]):
                peer.holds, extra = self.version, extra + _GO
            yield frame + extra if extra else frame
            extra = b""

    def _pack(self, patch: bool, index: int, chunk: Chunk) -> bytes:
        """Clients on like links move in step, so the last few chunks serve them all."""
        if (patch, index) not in self._packed:
            if len(self._packed) >= _CHUNKS_KEPT:
                del self._packed[next(iter(self._packed))]
            source = self.model.patch if patch else self.model.published
            data = source.numpy().data[chunk.start : chunk.stop]
            self._packed[patch, index] = wire.pack(pb.ServerMessage(), [data], index)
        return self._packed[patch, index]
