"""One version of the global model on its way out to the clients."""

import secrets
from collections.abc import Iterator
from dataclasses import dataclass, field

from localsgd_common import wire
from localsgd_common.layout import bytes_of
from localsgd_protos import training_pb2 as pb
from localsgd_server.global_model import GlobalModel
from localsgd_server.peers import Peer

_GO = pb.ServerMessage(go=True).SerializeToString()


def new_version() -> int:
    """Versions are random, since a crash can give one round two different results."""
    return secrets.randbits(62) + 1


@dataclass
class Offer:
    model: GlobalModel
    version: int
    previous: int = 0
    """The version to which the model's patch applies, if there is one."""
    patch_has_controls: bool = False
    durable: bool = False
    withdrawn: bool = False
    """The next fold is changing the model's bytes, so no more of them may be read."""
    waiting: list[Peer] = field(default_factory=list)
    """Those who were sent the model before it was durable, and still need their go."""

    @property
    def _patch_is_snapshot(self) -> bool:
        framings = self.model.framings
        return framings.codec is None and self.patch_has_controls == framings.controls

    def send(self, peer: Peer, start: pb.Start) -> None:
        """Queue `start` with as little of the model as this client lacks."""
        start.version = self.version
        framing, source = self.model.framings.snapshot, self.model.published
        # A patch without a codec is written over the model, so a cut one leaves no whole version.
        patching = peer.holds == self.previous or peer.partial[:2] == (self.version, True)
        if peer.holds == self.version:
            start.transfer = pb.Start.NOTHING
        elif self.previous and patching and not self._patch_is_snapshot:
            start.transfer, start.patch_has_controls = pb.Start.PATCH, self.patch_has_controls
            framing, source = self.model.framings.change(self.patch_has_controls), self.model.patch
        else:
            start.transfer = pb.Start.SNAPSHOT
        if peer.partial[:2] == (self.version, start.transfer == pb.Start.PATCH):
            start.first_chunk = min(peer.partial[2], len(framing.chunks))
        chunks = [] if start.transfer == pb.Start.NOTHING else framing.chunks[start.first_chunk :]
        data, go = bytes_of(source), self.durable
        peer.partial = (0, False, 0)

        def frames() -> Iterator[bytes]:
            message = pb.ServerMessage(start=start, go=go and not chunks)
            if go:
                peer.holds = self.version
            if not chunks:
                yield message.SerializeToString()
            for index, chunk in enumerate(chunks, start.first_chunk):
                if self.withdrawn:
                    peer.holds = 0
                    return
                message.go = go and chunk is chunks[-1]
                peer.downloaded(chunk.stop - chunk.start, chunk.stop / framing.nbytes)
                yield wire.pack(message, [data[chunk.start : chunk.stop]], index)
                message = pb.ServerMessage()

        peer.send(frames())
        if not go:
            self.waiting.append(peer)

    def release(self) -> None:
        """The model is on disk, so its clients may train."""
        self.durable = True
        for peer in self.waiting:
            peer.send(self._go(peer))
        self.waiting.clear()

    def _go(self, peer: Peer) -> Iterator[bytes]:
        if not self.withdrawn:
            peer.holds = self.version
            yield _GO
