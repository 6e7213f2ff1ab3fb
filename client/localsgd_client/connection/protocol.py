"""A site's side of the training protocol, as a state machine without I/O, threads or timers.

Two things change independently, so there are two phases, each with its table of transitions.

`StreamPhase` is how far the present connection has come: the handshake, and then one download after
another. Any stream may be lost, and the next begins again with a Hello.

`WorkPhase` is what has become of the last request, and it outlives streams. So a cut costs no
work: the Join of the next stream says what the site holds and what it is doing, and the coordinator
replies with Wanted if it still needs that answer, or else with a new Start. A request is known by
its ticket alone. Round numbers may repeat after a restart, and go back after a rollback.

A Start brings a model, but that model is not yet on the coordinator's disk; `go` says that it is.
Only then is the request offered to the trainer, and only then is the previous answer dropped,
because a coordinator that crashes in between will want that answer again. Work that is unfinished
when a Start arrives is abandoned at once, since the download overwrites the model that it began
from. Under `overlap` the trainer steps on after its answer, and takes the Start when it is ready.

The steps of a secure sum belong to the stream, since the coordinator repeats the open one on the
next. A masked update is made from the weights and the global model as it is sent, so a Start ends
it: the same masks over other values would give the update away.

The transport reports `connect`, `receive`, `lose` and `conclude`; the trainer calls `join`,
`take`, `answer`, `reply` and `leave`. What they return as Frames goes out on the present stream.
An event that a table does not list raises ProtocolError.
"""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass

from localsgd_client.connection.outgoing import Outgoing
from localsgd_client.connection.phases import (
    STREAM_TRANSITIONS,
    WORK_TRANSITIONS,
    StreamPhase,
    WorkPhase,
    after,
)
from localsgd_client.connection.replica import Replica
from localsgd_common import wire
from localsgd_common.errors import AccessError, Error, ModelError, ProtocolError, RunFailedError
from localsgd_common.text import printable
from localsgd_protos import training_pb2 as pb
from localsgd_protos.secure_pb2 import SumRequest

Frames = Iterable[bytes]
News = pb.Welcome | pb.Start | pb.Rejected | pb.End | SumRequest


_REFUSALS: dict[int, type[Error]] = {
    pb.End.MODEL_REFUSED: ModelError,
    pb.End.ACCESS_REFUSED: AccessError,
    pb.End.PROTOCOL_BROKEN: ProtocolError,
}
# The fields of Welcome that decide a site's layout and the bytes of its transfers.
_FIXED_TERMS = ("private", "compression", "top_k", "sections", "frozen_stay")
_PONG = pb.ClientMessage(pong=True).SerializeToString()
_LEAVE = pb.ClientMessage(leave=True).SerializeToString()


class DamagedChunkError(Exception):
    """A chunk failed its checksum. A new stream resumes the download from that chunk."""


@dataclass(frozen=True)
class _Answer:
    report: pb.Report
    outgoing: Outgoing | None


class SiteProtocol:
    """One process's place in a run. `instance` is a random number that tells it from others."""

    def __init__(self, name: str, instance: int) -> None:
        self.stream = StreamPhase.DOWN
        self.work = WorkPhase.IDLE
        self.interrupted = False
        """The work under way no longer matters, and `take` will say what comes next."""
        self.has_final_model = False
        self.holds_update = False
        """The weights and the global model are still those of the last answer."""
        self.keeps_model = False
        """The trainer steps on after its answer, so the next download sets the model aside."""
        self.offered: pb.Start | None = None
        """The Start among the news."""
        self.waiting = ""
        """Why the run stands still, in the coordinator's words; empty once it moves again."""
        self.check_run: Callable[[pb.Welcome], None] = lambda _: None
        """Sees each Welcome first, and raises to refuse it."""
        self._name = name
        self._instance = instance
        self._welcome: pb.Welcome | None = None
        self._join = pb.Join()
        self._replica: Replica | None = None
        self._ticket = 0
        self._answer: _Answer | None = None
        self._step: SumRequest | None = None
        self._reply: _Answer | None = None
        self._uploaded: tuple[int, int] | None = None
        self._news: deque[News] = deque()
        self._outcome: pb.End | BaseException | None = None

    @property
    def has_news(self) -> bool:
        """Whether `take` has something to return or raise."""
        return bool(self._news) or self._outcome is not None

    @property
    def can_send(self) -> bool:
        """Whether the Join has gone out on the present stream. Nothing may overtake it."""
        return self.stream in (StreamPhase.JOINING, StreamPhase.JOINED, StreamPhase.DOWNLOADING)

    @property
    def transfer(self) -> tuple[str, int, int] | None:
        """The direction, bytes done and bytes in all of a transfer under way."""
        if uploaded := self._uploaded:
            return "upload", *uploaded
        downloaded = self._replica.progress if self._replica else None
        return ("download", *downloaded) if downloaded else None

    # What the transport reports

    def connect(self) -> Frames:
        """A new stream has opened."""
        self._move_stream("connect")
        hello = pb.Hello(protocol=pb.PROTOCOL_VERSION, instance=self._instance)
        return [pb.ClientMessage(hello=hello).SerializeToString()]

    def receive(self, frame: bytes) -> Frames:
        """A frame has arrived. Raise an Error if it ends this site's part in the run."""
        if self.stream is StreamPhase.CLOSED:
            return ()
        message, data = wire.unpack(pb.ServerMessage, frame)
        reply: Frames = ()
        if kind := message.WhichOneof("body"):
            self._move_stream(kind)
            reply = self._read_body(kind, message)
        elif not (data or message.go):
            self._move_stream("heartbeat")
        if data:
            self._move_stream("chunk")
            assert self._replica
            if not self._replica.add(message, data):
                raise DamagedChunkError("a chunk was damaged on the way")
        if message.go:
            self._go()
        return reply

    def heartbeat(self) -> Frames:
        """The site has been silent for a while."""
        return [_PONG] if self.can_send else ()

    def lose(self) -> None:
        """The stream has ended."""
        self._step = self._reply = None
        if self.stream is not StreamPhase.CLOSED:
            self._move_stream("lose")
        if self.work is WorkPhase.SENT:
            self._move_work("lose")

    def conclude(self, outcome: pb.End | BaseException) -> None:
        """There will be no more streams. After any other news, `take` gives `outcome` for ever."""
        self.stream, self._answer, self.interrupted = StreamPhase.CLOSED, None, True
        self._step = self._reply = None
        if self._outcome is None:
            self._outcome = outcome

    # What the trainer does

    def join(self, join: pb.Join, replica: Replica) -> Frames:
        """Describe the site, once it has taken the Welcome."""
        self._join, self._replica = join, replica
        return self._send_join() if self.stream is StreamPhase.WELCOMED else ()

    def take(self) -> News | None:
        """Return the next thing that the trainer must act on, or None if there is none yet."""
        if not self._news:
            if isinstance(self._outcome, BaseException):
                raise self._outcome
            return self._outcome
        news = self._news.popleft()
        if isinstance(news, pb.Start):
            assert self._replica
            self._move_work("take")
            self._replica.displaced, self.offered, self.keeps_model = None, None, False
            self.interrupted = self._outcome is not None
        return news

    def answer(self, report: pb.Report, outgoing: Outgoing | None) -> Frames:
        """Answer the Start that was taken last. It is kept for as long as it may be wanted."""
        if self.stream is StreamPhase.CLOSED:
            return ()
        self._move_work("answer")
        if self.work is not WorkPhase.HELD:
            return ()
        report.total_bytes = outgoing.framing.nbytes if outgoing else 0
        self._answer, self.holds_update = _Answer(report, outgoing), True
        return self._send_answer(self._answer, 0) if self.can_send else ()

    def reply(self, step: SumRequest, report: pb.Report, outgoing: Outgoing | None) -> Frames:
        """Answer a step of a secure sum, unless something else has come since."""
        if step is not self._step or (outgoing and not self.holds_update):
            return ()
        report.total_bytes = outgoing.framing.nbytes if outgoing else 0
        self._reply = _Answer(report, outgoing)
        return self._frames(self._reply, step.first_chunk)

    def leave(self) -> Frames:
        """Go on purpose, so that no round waits for this site."""
        farewell = [_LEAVE] if self.can_send else ()
        self.conclude(RunFailedError("this site has left the run"))
        return farewell

    # The coordinator's messages

    def _read_body(self, kind: str, message: pb.ServerMessage) -> Frames:
        answer, reply = self._answer, self._reply
        match kind:
            case "welcome":
                return self._greet(message.welcome)
            case "start":
                self._start(message.start)
            case "sum":
                self._step, self._reply, self.waiting = message.sum, None, ""
                self._news.append(self._step)
            # An answer that came in the middle of a secure sum was turned away.
            case "wanted" if answer and (self.work is WorkPhase.HELD or not answer.outgoing):
                begun = message.wanted.upload_id == answer.report.upload_id
                return self._send_answer(answer, message.wanted.upload_chunks if begun else 0)
            case "rejected" if answer and message.rejected.upload_id == answer.report.upload_id:
                self._move_work("rejected")
                self._answer, self._reply, self.holds_update = None, None, False
                self._news.append(message.rejected)
            case "rejected" if reply and message.rejected.upload_id == reply.report.upload_id:
                self._reply = None  # The rest of a masked upload would count as a flood.
            case "ping":
                return [_PONG]
            case "waiting":
                self.waiting = printable(message.waiting)
            case "end":
                self._end(message.end)
        return ()

    def _greet(self, welcome: pb.Welcome) -> Frames:
        self.check_run(welcome)
        if self._welcome is None:
            self._welcome = welcome
            self._news.append(welcome)
        if welcome.run_id != self._welcome.run_id:
            raise RunFailedError("the coordinator's address now serves a different run")
        if bool(welcome.secure_sites) != bool(self._welcome.secure_sites):
            raise RunFailedError("the coordinator restarted with another `secure_aggregation`")
        for term in _FIXED_TERMS:
            if getattr(welcome, term) != getattr(self._welcome, term):
                raise RunFailedError(
                    f"the coordinator restarted with other settings ({term}); join it again"
                )
        return self._send_join() if self._replica else ()

    def _start(self, start: pb.Start) -> None:
        assert self._replica
        if self.work is WorkPhase.OFFERED:
            self._news = deque(each for each in self._news if not isinstance(each, pb.Start))
            self.offered = None
        self._step, self._reply, self.holds_update = None, None, False
        if self.work is WorkPhase.WORKING or (self.keeps_model and self._replica.displaced is None):
            self._replica.set_aside()
        self._move_work("start")
        # If a model was called final, a further request means that it may not be.
        self.interrupted, self.has_final_model = True, False
        self._replica.begin(start)

    def _go(self) -> None:
        self._move_stream("go")
        assert self._replica
        start = self._replica.complete()
        self._move_work("go")
        self._ticket, self._answer, self.waiting = start.ticket, None, ""
        self.has_final_model = start.plan.task == pb.Plan.FINISH
        self._news.append(start)
        self.offered = start

    def _end(self, end: pb.End) -> None:
        end.reason = printable(end.reason)
        if end.cause in _REFUSALS:
            raise _REFUSALS[end.cause](f"the coordinator refused {self._name}: {end.reason}")
        if end.cause != pb.End.FINISHED:
            raise RunFailedError(f"the run failed: {end.reason}")
        if not self.has_final_model:
            raise RunFailedError(f"the run ended without a final model: {end.reason}")
        self.conclude(end)

    # The site's messages

    def _send_join(self) -> Frames:
        assert self._replica
        self._move_stream("join")
        message = pb.ClientMessage(join=self._join)
        self._replica.describe(message.join)
        if self.work is not WorkPhase.IDLE:
            message.join.ticket = self._ticket
            message.join.stepping = self._answer is None
            message.join.upload_id = self._answer.report.upload_id if self._answer else 0
        return [message.SerializeToString()]

    def _send_answer(self, answer: _Answer, first_chunk: int) -> Frames:
        self._move_work("send")
        return self._frames(answer, first_chunk)

    def _frames(self, answer: _Answer, first_chunk: int) -> Frames:
        message = pb.ClientMessage(report=answer.report)
        message.report.first_chunk = first_chunk
        if answer.outgoing is None:
            return [message.SerializeToString()]
        return self._upload(answer, answer.outgoing, message)

    def _upload(
        self, answer: _Answer, outgoing: Outgoing, message: pb.ClientMessage
    ) -> Iterator[bytes]:
        """Yield each chunk straight from the site's weights, when the transport is ready for it."""
        first = message.report.first_chunk
        try:
            for index, chunk in enumerate(outgoing.framing.chunks[first:], first):
                frame = wire.pack(message, outgoing.parts(chunk), index)
                # Once the answer is dropped, the trainer may be changing these bytes.
                if answer is not self._answer and answer is not self._reply:
                    return
                self._uploaded = chunk.start, outgoing.framing.nbytes
                yield frame
                message = pb.ClientMessage()
        finally:
            self._uploaded = None

    def _move_stream(self, event: str) -> None:
        self.stream = after(event, self.stream, STREAM_TRANSITIONS)

    def _move_work(self, event: str) -> None:
        self.work = after(event, self.work, WORK_TRANSITIONS)
