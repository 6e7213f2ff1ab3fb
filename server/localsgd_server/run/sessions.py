"""The coordinator's dealings with single clients: their joins, and what each is asked."""

import time
from collections.abc import Callable
from pathlib import Path

from torch import Tensor

from localsgd_common.errors import ModelError, ProtocolError
from localsgd_common.limits import MAX_CLIENTS, MAX_EXAMPLES
from localsgd_common.model.framing import Framings
from localsgd_common.model.layout import Layout
from localsgd_protos import training_pb2 as pb
from localsgd_server.learning.learner import framings_for
from localsgd_server.run.answers import Intake, Request
from localsgd_server.run.round import Rounds
from localsgd_server.storage.models import initial_weights
from localsgd_server.storage.recorder import Journal
from localsgd_server.transport.connection import Peer, Stream


class Desk:
    """Turns what clients send into events of the state machine, and calls `wake` after each."""

    def __init__(
        self, rounds: Rounds, journal: Journal, directory: Path, wake: Callable[[], None]
    ) -> None:
        self.rounds = rounds
        self.journal = journal
        self.peers: dict[str, Peer] = {}
        self.framings: Framings | None = None
        self.layout_is_fixed = False
        self.initial: Tensor | None = None
        """The `init` file's weights, in the layout of the clients that have joined."""
        self.request: Request | None = None
        self.ending: pb.End | None = None
        """Set once the run is over, for those who join or answer after that."""
        self.intake = Intake(rounds, journal, directory, wake)
        self._wake = wake

    # Coming and going

    def peer(self, name: str) -> Peer:
        if name not in self.peers:
            self.peers[name] = Peer(name, lambda name: self.rounds.moved(name, time.monotonic()))
        return self.peers[name]

    def join(self, name: str, stream: Stream, join: pb.Join) -> Peer:
        if not 1 <= join.examples <= MAX_EXAMPLES:
            raise ProtocolError(f"`examples` must be between 1 and {MAX_EXAMPLES:.0e}")
        if name not in self.peers and len(self.peers) >= MAX_CLIENTS:
            raise ProtocolError(f"the run already has {MAX_CLIENTS:,} clients, which is the limit")
        self._agree_on_layout(name, join.layout)
        peer, request = self.peer(name), self.request
        if peer.stream:
            peer.stream.cut()
        peer.stream, peer.examples, peer.device = stream, join.examples, join.device[:64]
        peer.plain_rate, peer.holds, peer.ticket = join.plain_rate, join.holds, join.ticket
        peer.partial = (join.partial_version, join.partial_patch, join.partial_chunks)
        peer.download_progress = 1.0
        member = self.rounds.members.get(name)
        if member is None or member.presence in ("lost", "left"):
            self.journal.note("joined", name, f"joined with {join.examples:,} examples")
        behind = join.stepping and request is not None and join.ticket != request.ticket
        self.rounds.join(name, time.monotonic(), instance=stream.instance, behind=behind)
        stream.send(pb.ServerMessage(joined=True))
        if self.ending:
            self._dismiss(peer, self.ending)
        elif name in self.rounds.rejected:
            self.intake.repeat_rejection(peer, join)
        else:
            self.dispatch([name])
        self._wake()
        return peer

    def disconnect(self, peer: Peer, stream: Stream, *, for_good: str | None = None) -> None:
        """A stream ended. With a reason `for_good`, no round waits for the client to return."""
        if peer.stream is not stream:
            return
        peer.stream = None
        if for_good and not self.ending:
            self.rounds.leave(peer.name)
            self.journal.note("left", peer.name, for_good)
        else:
            self.rounds.lose(peer.name, time.monotonic())
        self._wake()

    def _agree_on_layout(self, name: str, message: pb.Layout) -> None:
        if self.framings and message == self.framings.layout.message:
            return
        settings = self.rounds.settings
        others = any(peer.stream for peer in self.peers.values() if peer.name != name)
        layout = Layout(message, settings.max_model_mb * 1e6)
        if self.framings and (self.layout_is_fixed or others):
            self.framings.layout.require_same(layout)
        elif self.ending:
            raise ModelError("the run was stopped before it had a model")
        else:
            if settings.init:
                self.initial = initial_weights(settings.init, layout, settings.private)
            self.framings = framings_for(layout, settings)

    # One round

    def open(self, request: Request) -> None:
        """Forget the last round's answers, and send `request` to whoever is asked."""
        assert self.framings is not None
        self.request = request
        self.intake.open(request, self.framings)
        for peer in self.peers.values():
            peer.round_bytes_down = 0
        self.dispatch(sorted(self.rounds.asked))

    def dispatch(self, names: list[str]) -> None:
        for name in names:
            peer, request = self.peer(name), self.request
            if not (request and peer.stream and self.rounds.owes(name)):
                continue
            if peer.ticket == request.ticket:
                wanted = pb.Wanted()
                if upload := peer.upload:
                    wanted.upload_id, wanted.upload_chunks = upload.report.upload_id, upload.chunks
                peer.stream.send(pb.ServerMessage(wanted=wanted))
            else:
                peer.ticket = request.ticket
                request.send(peer)

    def finish(self, cause: pb.End.Cause, reason: str) -> None:
        """Tell the clients that the run is over."""
        self.ending = pb.End(cause=cause, reason=reason)
        if cause != pb.End.FINISHED:
            self.request = None
        for peer in self.peers.values():
            self._dismiss(peer, self.ending)
        self.intake.close()

    def _dismiss(self, peer: Peer, ending: pb.End) -> None:
        """A client that lacks the final model gets it first."""
        if peer.stream:
            if self.request and peer.ticket != self.request.ticket:
                self.request.send(peer)
            peer.stream.end(ending.cause, ending.reason)
