"""Incoming updates: which may count, where they wait, and what their senders are told."""

import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from torch import Tensor

from localsgd_common.limits import MAX_METRICS
from localsgd_common.model.framing import Framing, Framings
from localsgd_protos import training_pb2 as pb
from localsgd_server.learning.diagnostics import Update
from localsgd_server.run.round import Rounds
from localsgd_server.storage.recorder import Journal
from localsgd_server.transport.connection import Peer
from localsgd_server.transport.spool import Spool
from localsgd_server.transport.upload import BadUpdateError, Upload, check_report


@dataclass(frozen=True)
class Request:
    """What the open round asks of a client."""

    ticket: int
    framing: Framing | None
    """That of the answer. The final round has none."""
    send: Callable[[Peer], None]
    model: Tensor | None = None
    """The bytes that the round starts from. Round 0 has none."""


class Intake:
    """Holds the open round's answers, and calls `wake` when one changes the state machine."""

    def __init__(
        self, rounds: Rounds, journal: Journal, directory: Path, wake: Callable[[], None]
    ) -> None:
        self.reports: dict[str, pb.Report] = {}
        """Those that count, by sender."""
        self._rounds = rounds
        self._journal = journal
        self._directory = directory
        self._wake = wake
        self._request: Request | None = None
        self._framings: Framings | None = None
        self._senders: dict[str, Peer] = {}
        self._faults: dict[str, BadUpdateError] = {}
        self._spool: Spool | None = None
        self._spool_size = 0
        self._metric_names: set[str] = set()

    def open(self, request: Request, framings: Framings) -> None:
        """Forget the last round's answers."""
        self._discard_all()
        self._request, self._framings = request, framings
        self.reports, self._faults = {}, {}

    def close(self) -> None:
        """Take no more answers."""
        self._request = None
        self._close_spool()

    def updates(self, names: list[str]) -> list[Update]:
        found = []
        for peer in (self._senders[name] for name in names):
            upload = peer.upload
            assert upload is not None
            seconds, received = upload.ended - upload.started, peer.round_bytes_down
            found.append(
                Update(peer.name, peer.examples, upload.report, upload.buffer, seconds, received)
            )
        return found

    async def begin(self, peer: Peer, report: pb.Report) -> Upload | bool:
        """Return where this report's chunks go; or, if it needs none, whether it was asked for."""
        request, framings, rounds = self._request, self._framings, self._rounds
        if not (request and framings and report.ticket == request.ticket):
            return self._turn_away(peer, report)
        if not rounds.owes(peer.name):
            return self._turn_away(peer, report)
        if request.framing is None:
            self._take_receipt(peer, report)
            return True
        try:
            check_report(report, request.framing.nbytes, trained=rounds.round > 0)
            if report.first_chunk:
                return _resumed(peer.upload, report)
        except BadUpdateError as error:
            self.reject(peer, report, error)
            return True
        self._discard(peer)
        spool = self._spool_for(framings)
        buffer = await self._journal.persist("an upload", spool.take)
        if self._request is not request or not rounds.owes(peer.name):
            spool.give_back(buffer)
            return self._turn_away(peer, report)
        self._senders[peer.name] = peer
        peer.upload = Upload(report, framings.layout, request.framing, buffer, request.model)
        return peer.upload

    async def add_chunk(
        self, peer: Peer, upload: Upload, message: pb.ClientMessage, data: memoryview
    ) -> bool:
        """Store and check a chunk. Return whether more are wanted."""

        def store() -> bool:
            # Once a round has closed, the fold may be reading the spool.
            if wanted := peer.upload is upload and self._rounds.owes(peer.name):
                upload.add(message, data)
            return wanted

        try:
            if not await self._journal.persist("an upload", store):
                return self._turn_away(peer, upload.report)
        except BadUpdateError as error:
            self.reject(peer, upload.report, error)
            return False
        peer.bytes_up += len(data)
        peer.moved(peer.name)
        if upload.complete:
            self._count(peer, upload.report)
        return not upload.complete

    def reject(self, peer: Peer, report: pb.Report, error: BadUpdateError) -> None:
        """The client's answer to the open round is bad, so the round goes on without it."""
        self._rounds.reject(peer.name, str(error), time.monotonic())
        self._faults[peer.name] = error.with_traceback(None)
        self._discard(peer)
        self._journal.note("rejected", peer.name, f"round {self._rounds.round}: {error}")
        _tell(peer, report, error)
        self._wake()

    def withdraw(self, peer: Peer) -> None:
        """The client has been shut out, so its answer to the open round must not count."""
        if self._rounds.withdraw(peer.name):
            self.reports.pop(peer.name, None)
            self._discard(peer)

    def repeat_rejection(self, peer: Peer, join: pb.Join) -> None:
        """The first telling may have been lost with the client's last stream."""
        _tell(
            peer, pb.Report(ticket=join.ticket, upload_id=join.upload_id), self._faults[peer.name]
        )

    def _take_receipt(self, peer: Peer, report: pb.Report) -> None:
        """The client has the final model. A bad report costs it only its evaluation."""
        kept = pb.Report()
        with suppress(BadUpdateError):
            check_report(report, 0, trained=False)
            kept = report
        self._count(peer, kept)

    def _turn_away(self, peer: Peer, report: pb.Report) -> bool:
        """The report answers nothing that is open. Any earlier answer stands."""
        rounds, name, request = self._rounds, peer.name, self._request
        current = request is not None and report.ticket == request.ticket
        answered = current and (name in rounds.reported or name in rounds.rejected)
        reason = "repeated: it has answered this round" if answered else "stale: its round is over"
        if not rounds.final:
            self._journal.note("rejected", name, reason)
            _tell(peer, report, BadUpdateError(reason))
        rounds.caught_up(name, time.monotonic())
        self._wake()
        return False

    def _count(self, peer: Peer, report: pb.Report) -> None:
        if self._rounds.report(peer.name, time.monotonic(), report.compute_seconds):
            self._limit_metrics(report)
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
        initial = self._rounds.round == 0
        size = (framings.initial if initial else framings.change(framings.sections)).nbytes
        if self._spool is None or self._spool_size != size:
            self._close_spool()
            self._spool = Spool(self._directory, size, self._rounds.settings.spool_mb * 10**6)
            self._spool_size = size
        return self._spool

    def _close_spool(self) -> None:
        self._discard_all()
        if self._spool:
            self._spool.close()
        self._spool = None

    def _discard_all(self) -> None:
        while self._senders:
            self._discard(self._senders.popitem()[1])

    def _discard(self, peer: Peer) -> None:
        if peer.upload and self._spool:
            self._spool.give_back(peer.upload.buffer)
        peer.upload = None


def _resumed(upload: Upload | None, report: pb.Report) -> Upload:
    if upload and (upload.report.upload_id, upload.chunks) == (
        report.upload_id,
        report.first_chunk,
    ):
        return upload
    raise BadUpdateError("truncated: its first chunks were never received")


def _tell(peer: Peer, report: pb.Report, error: BadUpdateError) -> None:
    if report.ticket == peer.ticket:
        peer.ticket = 0
    if peer.stream:
        rejected = pb.Rejected(reason=str(error), diverged=error.diverged)
        rejected.upload_id = report.upload_id
        peer.stream.send(pb.ServerMessage(rejected=rejected))
