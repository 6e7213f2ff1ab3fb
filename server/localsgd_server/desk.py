"""The coordinator's dealings with single clients: joins, requests and incoming updates."""

import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from torch import Tensor

from localsgd_common.errors import ModelError, ProtocolError
from localsgd_common.framing import Framing, Framings
from localsgd_common.layout import Layout
from localsgd_common.limits import MAX_CLIENTS, MAX_EXAMPLES, MAX_METRICS
from localsgd_protos import training_pb2 as pb
from localsgd_server.diagnostics import Update
from localsgd_server.journal import Journal
from localsgd_server.learner import framings_for
from localsgd_server.model_files import initial_weights
from localsgd_server.peers import Peer, Stream
from localsgd_server.rounds import Rounds
from localsgd_server.spool import Spool
from localsgd_server.uploads import BadUpdateError, Upload, check_report


@dataclass(frozen=True)
class Request:
    """What the open round asks of a client."""

    ticket: int
    framing: Framing | None
    """That of the answer. The final round has none."""
    send: Callable[[Peer], None]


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
        self.reports: dict[str, pb.Report] = {}
        self.ending: pb.End | None = None
        """Set once the run is over, for those who join or answer after that."""
        self._directory = directory
        self._wake = wake
        self._spool: Spool | None = None
        self._spool_size = 0
        self._metric_names: set[str] = set()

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
        self.rounds.join(name, time.monotonic(), behind=behind)
        stream.send(pb.ServerMessage(joined=True))
        if self.ending and request:
            request.send(peer)
        elif self.ending:
            stream.end(self.ending.cause, self.ending.reason)
        elif name in self.rounds.rejected:
            unanswered = pb.Report(ticket=join.ticket, upload_id=join.upload_id)
            self._tell(peer, unanswered, BadUpdateError(self.rounds.rejected[name]))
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
        settings = self.rounds.settings
        others = any(peer.stream for peer in self.peers.values() if peer.name != name)
        if self.framings and message == self.framings.layout.message:
            return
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
        for peer in self.peers.values():
            self._discard_upload(peer)
            peer.round_bytes_down = 0
        self.request, self.reports = request, {}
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

    def updates(self, names: list[str]) -> list[Update]:
        found = []
        for peer in map(self.peer, names):
            upload = peer.upload
            assert upload is not None
            seconds, received = upload.ended - upload.started, peer.round_bytes_down
            found.append(
                Update(peer.name, peer.examples, upload.report, upload.buffer, seconds, received)
            )
        return found

    def finish(self, cause: pb.End.Cause, reason: str) -> None:
        """Tell the clients that the run is over. One still fetching the result may go on."""
        self.ending = pb.End(cause=cause, reason=reason)
        if cause != pb.End.FINISHED:
            self.request = None
        for peer in self.peers.values():
            if peer.stream and (self.request is None or peer.name in self.reports):
                peer.stream.end(cause, reason)
        self.close()

    def close(self) -> None:
        for peer in self.peers.values():
            self._discard_upload(peer)
        if self._spool:
            self._spool.close()
        self._spool = None

    # Incoming updates

    async def begin_upload(self, peer: Peer, report: pb.Report) -> Upload | bool:
        """Return where this report's chunks go; or, if it needs none, whether it was asked for."""
        request, name = self.request, peer.name
        if request and self.ending and report.ticket == request.ticket and peer.stream:
            peer.stream.end(self.ending.cause, self.ending.reason)
            return True
        if request is None or report.ticket != request.ticket or not self.rounds.owes(name):
            self._turn_away(peer, report)
            return False
        try:
            expected = request.framing.nbytes if request.framing else 0
            check_report(report, expected, trained=self.rounds.round > 0 and not self.rounds.final)
            self._limit_metrics(report)
            if request.framing is None:
                self._count(peer, report)
                return True
            if report.first_chunk:
                upload = peer.upload
                begun = upload and upload.report.upload_id == report.upload_id
                if upload and begun and upload.chunks == report.first_chunk:
                    return upload
                raise BadUpdateError("truncated: its first chunks were never received")
        except BadUpdateError as error:
            self.reject(peer, report, error)
            return True
        self._discard_upload(peer)
        assert self.framings is not None
        spool = self._spool_for(self.framings)
        buffer = await self.journal.persist("an upload", spool.take)
        if self.request is not request or not self.rounds.owes(name):
            spool.give_back(buffer)
            return False
        peer.upload = Upload(
            report, self.framings.layout, request.framing, buffer, time.monotonic()
        )
        return peer.upload

    async def add_chunk(
        self, peer: Peer, upload: Upload, message: pb.ClientMessage, data: memoryview
    ) -> bool:
        """Store and check a chunk. Return whether more are wanted."""

        def store() -> bool:
            # Once a round has closed, the fold may be reading the spool.
            if wanted := peer.upload is upload and self.rounds.owes(peer.name):
                upload.add(message, data)
            return wanted

        try:
            if not await self.journal.persist("an upload", store):
                self._turn_away(peer, upload.report)
                return False
        except BadUpdateError as error:
            self.reject(peer, upload.report, error)
            return False
        peer.bytes_up += len(data)
        peer.moved(peer.name)
        if upload.complete:
            upload.ended = time.monotonic()
            self._count(peer, upload.report)
        return not upload.complete

    def reject(self, peer: Peer, report: pb.Report, error: BadUpdateError) -> None:
        """The client's answer to the open round is bad, so the round goes on without it."""
        self.rounds.reject(peer.name, str(error), time.monotonic())
        self._discard_upload(peer)
        self.journal.note("rejected", peer.name, f"round {self.rounds.round}: {error}")
        self._tell(peer, report, error)
        self._wake()

    def _turn_away(self, peer: Peer, report: pb.Report) -> None:
        """The report answers nothing that is open. Any earlier answer stands."""
        name, current = peer.name, self.request is not None and report.ticket == self.request.ticket
        answered = current and (name in self.rounds.reported or name in self.rounds.rejected)
        reason = "repeated: it has answered this round" if answered else "stale: its round is over"
        if not self.rounds.final:
            self.journal.note("rejected", name, reason)
            self._tell(peer, report, BadUpdateError(reason))
        if self.rounds.members[name].late:
            self.rounds.heard(name, time.monotonic())
            self.rounds.join(name, time.monotonic())
            self._wake()

    def _tell(self, peer: Peer, report: pb.Report, error: BadUpdateError) -> None:
        if report.ticket == peer.ticket:
            peer.ticket = 0
        if peer.stream:
            rejected = pb.Rejected(reason=str(error), diverged=error.diverged)
            rejected.upload_id = report.upload_id
            peer.stream.send(pb.ServerMessage(rejected=rejected))

    def _count(self, peer: Peer, report: pb.Report) -> None:
        if self.rounds.report(peer.name, time.monotonic()):
            self.reports[peer.name] = report
            self._wake()

    def _limit_metrics(self, report: pb.Report) -> None:
        """Drop metrics whose names would take the run past its limit."""
        for metrics in (report.metrics, report.evaluation):
            for metric in [each for each in metrics if each.name not in self._metric_names]:
                if len(self._metric_names) < 2 * MAX_METRICS:
                    self._metric_names.add(metric.name)
                else:
                    metrics.remove(metric)

    def _spool_for(self, framings: Framings) -> Spool:
        framing = framings.initial if self.rounds.round == 0 else framings.change(framings.controls)
        if self._spool is None or self._spool_size != framing.nbytes:
            self.close()
            budget = self.rounds.settings.spool_mb * 10**6
            self._spool = Spool(self._directory, framing.nbytes, budget)
            self._spool_size = framing.nbytes
        return self._spool

    def _discard_upload(self, peer: Peer) -> None:
        if peer.upload and self._spool:
            self._spool.give_back(peer.upload.buffer)
        peer.upload = None
