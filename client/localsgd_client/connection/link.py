"""The client's connection: a thread that keeps one stream open, and mends it when it breaks."""

import json
import logging
import queue
import random
import secrets
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing
from dataclasses import dataclass
from typing import Any

import grpc

from localsgd_client.connection.endpoint import Endpoint
from localsgd_client.connection.outgoing import Outgoing
from localsgd_client.connection.replica import Replica
from localsgd_common import wire
from localsgd_common.errors import (
    AccessError,
    Error,
    ModelError,
    NetworkError,
    ProtocolError,
    RunFailedError,
)
from localsgd_common.limits import HEARTBEAT_SECONDS
from localsgd_protos import training_pb2 as pb

logger = logging.getLogger("localsgd.client")

# A client that has the final model loses nothing but its last evaluation by giving up.
FINAL_PATIENCE_SECONDS = 15.0
REMIND_SECONDS = 30.0
_OPTIONS = [
    *wire.CHANNEL_OPTIONS,
    ("grpc.use_local_subchannel_pool", 1),  # Clients in one process must not share a connection.
    ("grpc.enable_retries", 0),  # Retries would keep a copy of what has been sent.
]
_ERRORS: dict[int, type[Error]] = {
    pb.End.MODEL_REFUSED: ModelError,
    pb.End.ACCESS_REFUSED: AccessError,
    pb.End.PROTOCOL_BROKEN: ProtocolError,
}
_PONG = pb.ClientMessage(pong=True).SerializeToString()

Outbox = queue.SimpleQueue[Iterable[bytes] | None]
News = pb.Welcome | pb.Start | pb.Rejected | pb.End


@dataclass(frozen=True)
class Patience:
    """Seconds to keep trying, before the first contact and after a break."""

    connect: float
    reconnect: float


def read_config(endpoint: Endpoint, patience: Patience) -> dict[str, Any]:
    """Return the run's `config` table without joining, so a live site of this name carries on."""
    with closing(Link(endpoint, patience)) as link:
        welcome = link.receive()
    assert isinstance(welcome, pb.Welcome)
    return dict(json.loads(welcome.config or "{}"))


class Link:
    """The training thread calls `receive`, `join` once, and `answer` for each Start."""

    def __init__(self, endpoint: Endpoint, patience: Patience) -> None:
        self.endpoint = endpoint
        self.interrupted = False
        """The round under way no longer matters, and `receive` will say why."""
        self._patience = patience
        self._instance = secrets.randbits(64)
        self._inbox: queue.SimpleQueue[News | BaseException] = queue.SimpleQueue()
        self._ready = threading.Event()
        self._closing = threading.Event()
        self._welcome: pb.Welcome | None = None
        self._join = pb.Join()
        self._replica: Replica | None = None
        self._uploaded: tuple[int, int] | None = None
        self._cancel: Callable[[], object] = lambda: None
        self._contact_at = time.monotonic()
        self._reminded_at = -REMIND_SECONDS
        # Both threads use these.
        self._lock = threading.Lock()
        self._outbox: Outbox | None = None
        self._start: pb.Start | None = None
        self._answer: tuple[pb.Report, Outgoing | None] | None = None
        self._answer_was_sent = False
        self._thread = threading.Thread(target=self._keep_connected, name="localsgd", daemon=True)
        self._thread.start()
        wire.keep_freed_chunks()

    @property
    def transfer(self) -> tuple[str, int, int] | None:
        if uploaded := self._uploaded:
            return "upload", *uploaded
        downloaded = self._replica.progress if self._replica else None
        return ("download", *downloaded) if downloaded else None

    def receive(self) -> News:
        """Wait for what the coordinator has to say next. Raise if the link has ended."""
        news = self._inbox.get()
        while isinstance(news, pb.Start) and news is not self._start and not self._inbox.empty():
            news = self._inbox.get()
        if isinstance(news, BaseException):
            self._inbox.put(news)
            raise news
        with self._lock:
            self.interrupted = not self._inbox.empty()
        return news

    def join(self, join: pb.Join, replica: Replica) -> None:
        self._join, self._replica = join, replica
        self._ready.set()

    def answer(self, report: pb.Report, outgoing: Outgoing | None) -> None:
        """Send an update now, and again whenever a restarted coordinator wants it."""
        report.upload_id = secrets.randbits(63) + 1
        report.total_bytes = outgoing.framing.nbytes if outgoing else 0
        with self._lock:
            if self._start and self._start.ticket == report.ticket:
                self._answer = report, outgoing
                self._send_answer(0)

    def close(self) -> None:
        """Leave the run, so that no round waits for this client."""
        self._closing.set()
        self._ready.set()
        with self._lock:
            self._answer = None
            if outbox := self._outbox:
                outbox.put([pb.ClientMessage(leave=True).SerializeToString()])
                outbox.put(None)
        self._thread.join(2.0 if outbox else 0.0)
        self._cancel()
        self._thread.join(2.0)

    # The link's thread

    def _keep_connected(self) -> None:
        try:
            failures = 0
            while not self._closing.is_set():
                began = time.monotonic()
                with self.endpoint.open_channel(_OPTIONS) as channel:
                    cause = self._converse(channel)
                if cause is None or self._closing.is_set() or not self._may_retry(cause):
                    return
                failures = 0 if self._contact_at > began else failures + 1
                self._closing.wait(min(0.02 * 2**failures, 1.0) * random.uniform(0.5, 1.0))
                failures = min(failures, 10)
        except BaseException as error:
            self._deliver(error)

    def _may_retry(self, cause: str) -> bool:
        address, now = self.endpoint.address, time.monotonic()
        waited = now - self._contact_at
        if (
            self._start
            and self._start.plan.task == pb.Plan.FINISH
            and waited > FINAL_PATIENCE_SECONDS
        ):
            self._deliver(pb.End(cause=pb.End.FINISHED))
            return False
        setting = "reconnect" if self._welcome else "connect"
        if waited > getattr(self._patience, setting):
            raise NetworkError(
                f"cannot reach the coordinator at {address} ({cause}); gave up after "
                f"{waited:.0f} s, which `{setting}_timeout` sets"
            )
        if waited > 1 and now > self._reminded_at + REMIND_SECONDS:
            self._reminded_at = now
            logger.warning("waiting for the coordinator at %s (%s)", address, cause)
        return True

    def _converse(self, channel: grpc.Channel) -> str | None:
        """Serve one stream. Return why it broke, or None if the run is over."""
        outbox: Outbox = queue.SimpleQueue()
        hello = pb.Hello(protocol=pb.PROTOCOL_VERSION, instance=self._instance)
        outbox.put([pb.ClientMessage(hello=hello).SerializeToString()])
        session: grpc.StreamStreamMultiCallable[bytes, bytes]
        session = channel.stream_stream(f"/{wire.SERVICE}/{wire.METHOD}")
        call = session(self._drain(outbox), metadata=self.endpoint.metadata)
        self._cancel = call.cancel
        answered = False
        try:
            for frame in call:
                answered = True
                message, data = wire.unpack(pb.ServerMessage, frame)
                if message.HasField("end"):
                    self._end(message.end)
                    return None
                if not self._handle(message, data, outbox):
                    return "a chunk was damaged on the way"
            return "it closed the stream"
        except grpc.RpcError as error:
            if fatal := self.endpoint.diagnose(error):
                raise fatal from None
            if error.code() == grpc.StatusCode.UNIMPLEMENTED and not self._welcome:
                raise NetworkError(f"{self.endpoint.address} is not a coordinator") from None
            if error.code() == grpc.StatusCode.RESOURCE_EXHAUSTED:
                raise ProtocolError(f"a message passed a limit: {error.details()}") from None
            return (error.details() or "no answer").rpartition(": ")[2]
        finally:
            with self._lock:
                self._outbox, self._answer_was_sent = None, False
            outbox.put(None)
            call.cancel()
            if answered:
                self._contact_at = time.monotonic()

    def _drain(self, outbox: Outbox) -> Iterator[bytes]:
        """gRPC runs this in a thread of its own, and would only log an error."""
        try:
            while (frames := self._next_frames(outbox)) is not None:
                yield from frames
        except Exception as error:
            self._deliver(error)

    def _next_frames(self, outbox: Outbox) -> Iterable[bytes] | None:
        try:
            return outbox.get(timeout=HEARTBEAT_SECONDS)
        except queue.Empty:
            # Nothing may overtake the Join, which is queued before `_outbox` is set.
            return [_PONG] if self._outbox is outbox and outbox.empty() else []

    def _handle(self, message: pb.ServerMessage, data: memoryview, outbox: Outbox) -> bool:
        kind = message.WhichOneof("body")
        if kind == "welcome":
            self._introduce(message.welcome, outbox)
            return True
        if self._replica is None:
            raise ProtocolError("the coordinator spoke out of turn")
        if kind == "start":
            self._replica.begin(message.start)
        elif kind == "joined" and self._start is None:
            logger.info("joined the run at %s as %s", self.endpoint.address, self.endpoint.name)
        elif kind == "ping":
            outbox.put([_PONG])
        elif kind == "wanted":
            with self._lock:
                if self._answer and not self._answer_was_sent:
                    begun = message.wanted.upload_id == self._answer[0].upload_id
                    self._send_answer(message.wanted.upload_chunks if begun else 0)
        elif kind == "rejected":
            with self._lock:
                if self._answer and self._answer[0].upload_id == message.rejected.upload_id:
                    self._start = self._answer = None
                    self._inbox.put(message.rejected)
        if data and not self._replica.add(message, data):
            return False
        if message.go:
            start = self._replica.complete()
            with self._lock:
                self._start, self._answer, self._answer_was_sent = start, None, False
            self._deliver(start)
        return True

    def _introduce(self, welcome: pb.Welcome, outbox: Outbox) -> None:
        if self._welcome is None:
            self._welcome = welcome
            self._inbox.put(welcome)
        if welcome.run_id != self._welcome.run_id:
            raise RunFailedError(f"{self.endpoint.address} now serves a different run")
        if _terms(welcome) != _terms(self._welcome):
            raise RunFailedError("the coordinator restarted with other settings; join it again")
        self._ready.wait()
        if self._replica is None:
            return
        message = pb.ClientMessage(join=self._join)
        self._replica.describe(message.join)
        with self._lock:
            if self._start:
                message.join.ticket = self._start.ticket
                message.join.stepping = self._answer is None
                message.join.upload_id = self._answer[0].upload_id if self._answer else 0
            outbox.put([message.SerializeToString()])
            self._outbox = outbox

    def _end(self, end: pb.End) -> None:
        if end.cause in _ERRORS:
            raise _ERRORS[end.cause](f"the coordinator refused {self.endpoint.name}: {end.reason}")
        if end.cause != pb.End.FINISHED:
            raise RunFailedError(f"the run failed: {end.reason}")
        if not (self._start and self._start.plan.task == pb.Plan.FINISH):
            raise RunFailedError(f"the run ended without a final model: {end.reason}")
        self._deliver(end)

    def _deliver(self, news: News | BaseException) -> None:
        with self._lock:
            self._inbox.put(news)
            self.interrupted = True

    def _send_answer(self, first_chunk: int) -> None:
        """Call with the lock held."""
        if self._outbox and self._answer:
            self._answer_was_sent = True
            self._outbox.put(self._frames(self._answer, first_chunk))

    def _frames(self, answer: tuple[pb.Report, Outgoing | None], first: int) -> Iterator[bytes]:
        report, outgoing = answer
        message = pb.ClientMessage(report=report)
        message.report.first_chunk = first
        if outgoing is None:
            yield message.SerializeToString()
            return
        try:
            for index, chunk in enumerate(outgoing.framing.chunks[first:], first):
                frame = wire.pack(message, outgoing.parts(chunk), index)
                # Once the answer is dropped, the training thread may be changing these bytes.
                if self._answer is not answer:
                    return
                self._uploaded = chunk.start, outgoing.framing.nbytes
                yield frame
                message = pb.ClientMessage()
        finally:
            self._uploaded = None


def _terms(welcome: pb.Welcome) -> tuple[object, ...]:
    return list(welcome.private), welcome.compression, welcome.top_k, list(welcome.sections)
