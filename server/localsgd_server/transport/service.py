"""The gRPC side of the training stream: the handshake, then one reader and one writer a site."""

import asyncio
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import Protocol

import grpc

from localsgd_common import wire
from localsgd_common.errors import AccessError, Error, ModelError, ProtocolError
from localsgd_common.limits import MAX_UNASKED_MESSAGES_PER_SECOND
from localsgd_common.model.framing import Framings
from localsgd_protos import training_pb2 as pb
from localsgd_server.transport.connection import Connection, Stream, SupersededError
from localsgd_server.transport.lanes import Call, Lanes
from localsgd_server.transport.upload import Upload

HELLO_SECONDS = 30.0
# Between Welcome and Join a client hashes its frozen weights, which may be many gigabytes.
JOIN_SECONDS = 600.0
PROBE_SECONDS = 5.0

Context = grpc.aio.ServicerContext[bytes, bytes]
_Ending = asyncio.Future[tuple[grpc.StatusCode, str] | None]

RUN_CLOSED = (grpc.StatusCode.UNAVAILABLE, "the run has been closed")
_CAUSES = {ModelError: pb.End.MODEL_REFUSED, AccessError: pb.End.ACCESS_REFUSED}


class Identities(Protocol):
    """Who may call."""

    async def identify(self, context: Context) -> str:
        """Return the caller's name, or end its call."""

    def objection(self, name: str, context: Context) -> str | None:
        """Return why the invite with which a stream was opened no longer holds, if so."""


class Services(Protocol):
    """Where a service is put: a gRPC server, or one run's share of it."""

    def add_generic_rpc_handlers(self, services: Sequence[grpc.GenericRpcHandler], /) -> None: ...


class Inbox(Protocol):
    """Where a run takes its sites' answers."""

    async def take_report(self, connection: Connection, report: pb.Report) -> Upload | bool: ...

    async def take_chunk(
        self, connection: Connection, upload: Upload, message: pb.ClientMessage, data: memoryview
    ) -> bool: ...

    def break_off(self, connection: Connection, upload: Upload) -> None: ...


class Reception(Protocol):
    """What the service needs of a run. `run/sessions.py` describes each method."""

    @property
    def connections(self) -> Mapping[str, Connection]: ...

    @property
    def answers(self) -> Inbox: ...

    @property
    def framings(self) -> Framings | None: ...

    def welcome(self) -> pb.Welcome: ...

    def join(self, name: str, stream: Stream, join: pb.Join) -> Connection: ...

    def disconnect(self, name: str, stream: Stream, for_good: str | None = None) -> None: ...

    def expel(self, name: str, stream: Stream, why: str) -> None: ...

    def note_refusal(self, name: str, reason: str) -> None: ...


class TrainingService:
    def __init__(self, run: Reception, identities: Identities) -> None:
        self._run = run
        self._identities = identities
        self._live: dict[_Ending, Callable[[], None]] = {}
        """What ends each call, with what checks its invite again."""
        self._is_closed = False
        self._lanes = Lanes(identities.identify)

    def add_to(self, server: Services) -> None:
        wire.keep_freed_chunks()
        handlers: dict[str, grpc.RpcMethodHandler[bytes, bytes]] = {
            wire.METHOD: grpc.stream_stream_rpc_method_handler(self._session),
            wire.LANE_METHOD: grpc.stream_stream_rpc_method_handler(self._lanes.serve),
        }
        service = grpc.method_handlers_generic_handler(wire.SERVICE, handlers)
        server.add_generic_rpc_handlers([service])

    async def expel_revoked(self) -> None:
        """End, within a second, each stream whose invite no longer holds."""
        while True:
            await asyncio.sleep(1)
            for check_invite in list(self._live.values()):
                check_invite()

    async def close(self) -> None:
        """End every call, so that none touches the run once its folder has closed."""
        self._is_closed = True
        while self._live:
            for done in self._live:
                if not done.done():
                    done.set_result(RUN_CLOSED)
            await asyncio.sleep(0)

    async def _session(self, _: object, context: Context) -> None:
        name = await self._identities.identify(context)
        if self._is_closed:
            await context.abort(*RUN_CLOSED)
        done: _Ending = asyncio.get_running_loop().create_future()

        def stop(status: tuple[grpc.StatusCode, str] | None = None) -> None:
            if not done.done():
                done.set_result(status)

        def check_invite() -> None:
            if objection := self._identities.objection(name, context):
                self._run.expel(name, stream, objection.replace("the invite", "its invite"))
                stop((grpc.StatusCode.UNAUTHENTICATED, objection))

        stream = Stream(
            lambda: stop((grpc.StatusCode.UNAVAILABLE, "the stream was cut or replaced"))
        )
        call = self._lanes.open(name, context, stream.cut)
        reader = asyncio.create_task(self._read(name, stream, call))
        writer = asyncio.create_task(_write(stream, call))
        writer.add_done_callback(lambda _: stop())
        self._live[done] = check_invite
        try:
            status = await done
        finally:
            del self._live[done]
            reader.cancel()
            writer.cancel()
            self._lanes.close(call)
            self._run.disconnect(name, stream)
        if status:
            await context.abort(*status)

    async def _read(self, name: str, stream: Stream, call: Call) -> None:
        try:
            connection = await self._greet(name, stream, call)
            await self._receive(connection, stream, call)
        except Error as error:
            self._run.note_refusal(name, str(error))
            self._run.disconnect(name, stream, for_good="it broke the protocol")
            cause = _CAUSES.get(type(error), pb.End.PROTOCOL_BROKEN)
            stream.end(pb.End(cause=cause, reason=str(error)))
        except (EOFError, TimeoutError):
            pass
        finally:
            stream.outbox.put_nowait(None)

    async def _greet(self, name: str, stream: Stream, call: Call) -> Connection:
        hello = (await _expect("hello", call, HELLO_SECONDS)).hello
        wire.require_same_protocol(client=hello.protocol)
        stream.instance = hello.instance
        stream.send(pb.ServerMessage(welcome=self._run.welcome()))
        join = (await _expect("join", call, JOIN_SECONDS)).join
        await self._require_name_free(name, stream)
        return self._run.join(name, stream, join)

    async def _require_name_free(self, name: str, stream: Stream) -> None:
        """A process that answers keeps its name. One that has vanished gives way."""
        connection = self._run.connections.get(name)
        while connection and (rival := connection.stream) and rival.instance != stream.instance:
            heard, deadline = rival.signs_of_life, time.monotonic() + PROBE_SECONDS
            rival.send(pb.ServerMessage(ping=True))
            while connection.stream is rival:
                if rival.signs_of_life > heard:
                    raise AccessError(
                        f"another process is already in this run as {name}; if that is an "
                        "earlier `join` of this one, as in a notebook, call its `run.leave()`"
                    )
                if time.monotonic() > deadline:
                    return
                await asyncio.sleep(0.02)

    async def _receive(self, connection: Connection, stream: Stream, call: Call) -> None:
        run = self._run
        upload: Upload | None = None
        rate = RateLimit()
        unwanted_bytes = 0  # What is still on its way of an update that has been turned down.
        while connection.stream is stream:
            message, data = await _next(call)
            stream.signs_of_life += 1
            kind = message.WhichOneof("body")
            if connection.stream is not stream:
                return
            if kind == "report":
                if upload:
                    run.answers.break_off(connection, upload)
                outcome = await run.answers.take_report(connection, message.report)
                upload = outcome if isinstance(outcome, Upload) else None
                assert run.framings is not None
                largest = max(run.framings.initial.nbytes, run.framings.snapshot.nbytes)
                unwanted_bytes = min(message.report.total_bytes, largest)
                if outcome is False:
                    rate.count()
            elif kind == "leave":
                run.disconnect(connection.name, stream, for_good="left the run")
            elif kind in ("hello", "join"):
                raise ProtocolError(f"a second {kind} on one stream")
            elif kind == "pong" or (upload is None and not 1024 <= len(data) <= unwanted_bytes):
                rate.count()
            unwanted_bytes -= len(data)
            if upload and (data or kind is None):
                wants_more = await run.answers.take_chunk(connection, upload, message, data)
                upload = upload if wants_more else None


class RateLimit:
    def __init__(self) -> None:
        self._second_ends = 0.0
        self._count = 0

    def count(self) -> None:
        if (now := time.monotonic()) > self._second_ends:
            self._second_ends, self._count = now + 1, 0
        self._count += 1
        if self._count > MAX_UNASKED_MESSAGES_PER_SECOND:
            raise ProtocolError(
                f"more than {MAX_UNASKED_MESSAGES_PER_SECOND} unasked messages in a second"
            )


async def _next(call: Call) -> tuple[pb.ClientMessage, memoryview]:
    frame = await call.read()
    if not isinstance(frame, bytes):
        raise EOFError
    return wire.unpack(pb.ClientMessage, frame)


async def _expect(kind: str, call: Call, seconds: float) -> pb.ClientMessage:
    message, _ = await asyncio.wait_for(_next(call), seconds)
    if message.WhichOneof("body") != kind:
        raise ProtocolError(f"expected a {kind} message")
    return message


async def _write(stream: Stream, call: Call) -> None:
    # A write fails when the client has gone, which ends the session like any other disconnect.
    with suppress(grpc.aio.BaseError, grpc.aio.InternalError, SupersededError):
        while (frames := await stream.outbox.get()) is not None:
            for index, frame in enumerate(frames):
                await call.write(frame)
                # Flow control lets a long transfer move only while the client reads it.
                stream.signs_of_life += index > 0
