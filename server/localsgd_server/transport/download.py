"""One version of the global model on its way out to the sites.

Under compression every site must apply the same patches in the same order, to keep the same bits.
So a site that has sat out rounds gets the patches of those rounds, as long as they come to less
than a snapshot. That also bounds the memory in which they are kept.
"""

import secrets
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import accumulate, dropwhile

from torch import Tensor

from localsgd_common import wire
from localsgd_common.model.framing import Framing
from localsgd_protos import training_pb2 as pb
from localsgd_server.learning.global_model import GlobalModel
from localsgd_server.transport.connection import Connection, Stream, SupersededError

_CHUNKS_KEPT = 8
_GO = pb.ServerMessage(go=True).SerializeToString()


def new_version() -> int:
    """Versions are random, since a crash can give one round two different results."""
    return secrets.randbits(62) + 1


@dataclass(frozen=True)
class Transfer:
    """Bytes that give a site `version`: a patch to the version `base`, or else a snapshot."""

    version: int
    framing: Framing
    data: Tensor
    """Holds the framing's encoded pieces."""
    base: int = 0


class Publication:
    """A version of the global model, which each site gets whole or as patches to its last one.

    `previous` is the version to which the model's patch applies, and `patch_sections` are the
    sections that the patch holds. `earlier` is what that version's `patches_to_keep` returned.
    """

    def __init__(
        self,
        model: GlobalModel,
        version: int,
        previous: int = 0,
        patch_sections: tuple[str, ...] = (),
        earlier: Sequence[Transfer] = (),
    ) -> None:
        self.model = model
        self.version = version
        self.durable = False
        self._withdrawn = False
        framings = model.framings
        self._patches: list[Transfer] = []
        """Oldest first. Each leads to the base of the next."""
        if previous and (framings.section_codec or patch_sections != framings.sections):
            latest = Transfer(version, framings.change(patch_sections), model.patch, previous)
            self._patches = [*self._worth_sending(earlier, latest.framing.nbytes), latest]
        self._waiting: list[tuple[Connection, Stream | None]] = []
        self._packed: dict[tuple[int, int], bytes] = {}

    def send(self, connection: Connection, start: pb.Start) -> None:
        """Queue `start` with as little of the model as this site lacks."""
        connection.send(self._frames(connection, connection.stream, start, self.durable))
        if not self.durable:
            self._waiting.append((connection, connection.stream))

    def patches_to_keep(self, connections: Iterable[Connection]) -> list[Transfer]:
        """Return the patches that sites which are behind may yet use, before the model changes."""
        if self.model.framings.codec is None:  # A patch then holds the weights themselves.
            return []
        usable = self._worth_sending(self._patches, self.model.framings.change().nbytes)
        if kept := _from_base(usable, {connection.holds for connection in connections}):
            kept[-1] = replace(kept[-1], data=kept[-1].data[: kept[-1].framing.nbytes].clone())
        return kept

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

    @cached_property
    def _snapshot(self) -> Transfer:
        model = self.model
        framing = model.framings.bare if model.has_blank_sections() else model.framings.snapshot
        return Transfer(self.version, framing, model.published)

    def _require_wanted(self, connection: Connection, stream: Stream | None) -> None:
        if self._withdrawn or connection.stream is not stream:
            raise SupersededError

    def _go(self, connection: Connection, stream: Stream | None) -> Iterator[bytes]:
        self._require_wanted(connection, stream)
        connection.now_holds(self.version)
        yield _GO

    def _worth_sending(self, patches: Sequence[Transfer], later_bytes: int) -> list[Transfer]:
        """Return the last of `patches` that, with `later_bytes`, are less than a snapshot."""
        room = self.model.framings.snapshot.nbytes - later_bytes
        totals = accumulate(patch.framing.nbytes for patch in reversed(patches))
        return list(patches[len(patches) - sum(total < room for total in totals) :])

    def _choose_transfers(self, connection: Connection, start: pb.Start) -> list[Transfer]:
        """Call once all before it has gone out: only then is it known what the site holds."""
        start.version, cut = self.version, connection.take_cut_download()
        if connection.holds == self.version:
            start.transfer = pb.Start.NOTHING
            return []
        patches = _from_base(self._patches, {connection.holds})
        # A patch's plain bytes are written over the model, so a cut one leaves no whole version.
        if cut[:2] == (self.version, True):
            patches = self._patches[-1:]
        transfers = patches or [self._snapshot]
        start.transfer = pb.Start.PATCH if patches else pb.Start.SNAPSHOT
        if patches:
            start.patch_sections.extend(patches[-1].framing.sections)
        else:
            start.blank_sections = self._snapshot.framing is self.model.framings.bare
        for patch in patches[:-1]:
            start.earlier_patches.add(version=patch.version, sections=patch.framing.sections)
        if cut[:2] == (transfers[0].version, bool(patches)):
            start.first_chunk = cut.chunks
        return transfers

    def _frames(
        self, connection: Connection, stream: Stream | None, start: pb.Start, go: bool
    ) -> Iterator[bytes]:
        self._require_wanted(connection, stream)
        transfers = self._choose_transfers(connection, start)
        chunks = [
            (transfer, index)
            for transfer in transfers
            for index in range(len(transfer.framing.chunks))
            if transfer is not transfers[0] or index >= start.first_chunk
        ]
        # Serialised messages that are joined end to end parse as one, with the fields of all.
        extra = pb.ServerMessage(start=start).SerializeToString()
        for done, place in enumerate(chunks or [None], 1):
            self._require_wanted(connection, stream)
            frame = b""
            if place:
                transfer, index = place
                frame, chunk = self._pack(transfer, index), transfer.framing.chunks[index]
                progress = (start.first_chunk + done) / (start.first_chunk + len(chunks))
                connection.downloaded(chunk.stop - chunk.start, progress)
                if transfer.base:  # The site applies each earlier patch as soon as it is whole.
                    connection.now_holds(transfer.base)
            if go and done >= len(chunks):
                connection.now_holds(self.version)
                extra += _GO
            yield frame + extra if extra else frame
            extra = b""

    def _pack(self, transfer: Transfer, index: int) -> bytes:
        """Sites on like links move in step, so the last few chunks serve them all."""
        if (key := (transfer.base, index)) not in self._packed:
            if len(self._packed) >= _CHUNKS_KEPT:
                del self._packed[next(iter(self._packed))]
            plain, encoded = transfer.framing.halves(transfer.framing.chunks[index])
            parts = [self.model.published.numpy().data[plain], transfer.data.numpy().data[encoded]]
            self._packed[key] = wire.pack(pb.ServerMessage(), parts, index)
        return self._packed[key]


def _from_base(patches: list[Transfer], versions: set[int]) -> list[Transfer]:
    """Return `patches` from the first that applies to one of these versions."""
    return list(dropwhile(lambda patch: patch.base not in versions, patches))
