"""A site's stream, and what the coordinator remembers of its transfers from stream to stream."""

import asyncio
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

from localsgd_protos import training_pb2 as pb


class SupersededError(Exception):
    """A transfer cannot be completed. Its stream ends, and the site rejoins with what it has."""


@dataclass
class Stream:
    """One live gRPC call. The service writes out whatever is queued; None closes it."""

    cut: Callable[[], object]
    """Ends the call at once."""
    outbox: asyncio.Queue[Iterable[bytes] | None] = field(default_factory=asyncio.Queue)
    instance: int = 0
    """Tells one process from the next under a site's name."""
    signs_of_life: int = 0

    def send(self, message: pb.ServerMessage) -> None:
        self.outbox.put_nowait([message.SerializeToString()])

    def end(self, ending: pb.End) -> None:
        self.send(pb.ServerMessage(end=ending))
        self.outbox.put_nowait(None)


class CutDownload(NamedTuple):
    """How far a download had got when its stream ended."""

    version: int = 0
    is_patch: bool = False
    chunks: int = 0


class Connection:
    """One site's side of the wire. Its fields change only through its own methods."""

    def __init__(
        self, name: str, on_progress: Callable[[str], None], bytes_up: int = 0, bytes_down: int = 0
    ) -> None:
        """`on_progress` is called with the name whenever a transfer of this site moves."""
        self.name = name
        self.stream: Stream | None = None
        self.holds = 0
        """The version of the model that the site has whole."""
        self.ticket = 0
        """The request that it was last sent."""
        self.download_progress = 1.0
        self.bytes_up, self.bytes_down = bytes_up, bytes_down
        self.request_bytes_down = 0
        """Those downloaded since it was last sent a request."""
        self._cut_download = CutDownload()
        self._on_progress = on_progress

    def attach(self, stream: Stream, join: pb.Join) -> None:
        """Go on with `stream`, from where its Join says that the site has got to."""
        if self.stream:
            self.stream.cut()
        self.stream, self.holds, self.ticket = stream, join.holds, join.ticket
        self.download_progress = 1.0
        self._cut_download = CutDownload(
            join.partial_version, join.partial_patch, join.partial_chunks
        )

    def detach(self) -> None:
        self.stream = None

    def send(self, frames: Iterable[bytes]) -> None:
        if self.stream:
            self.stream.outbox.put_nowait(frames)

    def tell(self, message: pb.ServerMessage) -> None:
        if self.stream:
            self.stream.send(message)

    def hand_ticket(self, ticket: int) -> None:
        self.ticket, self.request_bytes_down = ticket, 0

    def reject(self, ticket: int, rejected: pb.Rejected) -> None:
        """Say that the answer to `ticket` does not count. The site then waits for a new Start."""
        if ticket == self.ticket:
            self.ticket = 0
        self.tell(pb.ServerMessage(rejected=rejected))

    def take_cut_download(self) -> CutDownload:
        """Return what the site has of a download that was cut. Only the next one can use it."""
        cut, self._cut_download = self._cut_download, CutDownload()
        return cut

    def downloaded(self, size: int, progress: float) -> None:
        self.bytes_down += size
        self.request_bytes_down += size
        self.download_progress = progress
        self._on_progress(self.name)

    def now_holds(self, version: int) -> None:
        self.holds = version

    def uploaded(self, size: int) -> None:
        self.bytes_up += size
        self._on_progress(self.name)
