"""What the coordinator keeps about each client, across its connections."""

import asyncio
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field

from localsgd_protos import training_pb2 as pb
from localsgd_server.transport.upload import Upload


class SupersededError(Exception):
    """A transfer cannot be completed. Its stream ends, and the client rejoins with what it has."""


@dataclass
class Stream:
    """One live connection. The gRPC front writes out whatever is queued; None closes it."""

    cut: Callable[[], object]
    """Ends the connection at once."""
    outbox: asyncio.Queue[Iterable[bytes] | None] = field(default_factory=asyncio.Queue)
    instance: int = 0
    signs_of_life: int = 0

    def send(self, message: pb.ServerMessage) -> None:
        self.outbox.put_nowait([message.SerializeToString()])

    def end(self, cause: pb.End.Cause, reason: str) -> None:
        self.send(pb.ServerMessage(end=pb.End(cause=cause, reason=reason)))
        self.outbox.put_nowait(None)


@dataclass
class Peer:
    name: str
    moved: Callable[[str], None]
    """Called whenever a transfer of this client makes progress."""
    stream: Stream | None = None
    examples: int = 0
    device: str = ""
    plain_rate: float = 0.0
    holds: int = 0
    """The version of the model that it has whole."""
    ticket: int = 0
    """The request that it was last sent."""
    partial: tuple[int, bool, int] = (0, False, 0)
    """A download that was cut: its version, whether it was a patch, and the chunks that arrived."""
    upload: Upload | None = None
    download_progress: float = 1.0
    bytes_up: int = 0
    bytes_down: int = 0
    round_bytes_down: int = 0

    def send(self, frames: Iterable[bytes]) -> None:
        if self.stream:
            self.stream.outbox.put_nowait(frames)

    def downloaded(self, size: int, progress: float) -> None:
        self.bytes_down += size
        self.round_bytes_down += size
        self.download_progress = progress
        self.moved(self.name)
