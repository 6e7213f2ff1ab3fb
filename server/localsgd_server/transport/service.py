"""The gRPC side of the training stream: the handshake, then one reader and one writer a client."""

import asyncio
import json
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Protocol

import grpc

from localsgd_common import wire
from localsgd_common.errors import AccessError, Error, ModelError, ProtocolError
from localsgd_common.limits import HEARTBEAT_SECONDS, MAX_UNASKED_MESSAGES_PER_SECOND
from localsgd_common.settings.algorithms import choose_algorithm
from localsgd_protos import training_pb2 as pb
from localsgd_server.run.sessions import Desk
from localsgd_server.transport.connection import Peer, Stream, SupersededError
from localsgd_server.transport.upload import BadUpdateError, Upload

HELLO_SECONDS = 30.0
# Between Welcome and Join a client hashes its frozen weights, which may be many gigabytes.
JOIN_SECONDS = 600.0
PROBE_SECONDS = 5.0

Context = grpc.aio.ServicerContext[bytes, bytes]

_CAUSES = {ModelError: pb.End.MODEL_REFUSED, AccessError: pb.End.ACCESS_REFUSED}


class CallerCheck(Protocol):
    """Who is calling, and whether they may."""

    async def identify(self, context: Context) -> str: ...

    def admitted(self, name: str, context: Context) -> bool: ...


class TrainingService:
    def __init__(self, desk: Desk, access: CallerCheck, run_id: str) -> None:
        self._desk = desk
        self._access = access
        self._run_id = run_id
        self._live: dict[Callable[[], bool], Callable[[], None]] = {}

    def add_to(self, server: grpc.aio.Server) -> None:
        wire.keep_freed_chunks()
        handler: grpc.RpcMethodHandler[bytes, bytes]
        handler = grpc.stream_stream_rpc_method_handler(self._session)
        service = grpc.method_handlers_generic_handler(wire.SERVICE, {wire.METHOD: handler})
        server.add_generic_rpc_handlers([service])

    async def expel_revoked(self) -> None:
        """End, within a second, each stream whose invite no longer holds."""
        while True:
            await asyncio.sleep(1)
            for admitted, expel in list(self._live.items()):
                if not admitted():
                    expel()

    async def keep_talking(self) -> None:
        """Send heartbeats, so that a client with a slow upload has no cause to ping."""
        while True:
            await asyncio.sleep(HEARTBEAT_SECONDS)
            for peer in self._desk.peers.values():
                if peer.stream and peer.stream.outbox.empty():
                    peer.stream.send(pb.ServerMessage())

    async def _session(self, _: object, context: Context) -> None:
        name = await self._access.identify(context)
        loop, desk = asyncio.get_running_loop(), self._desk
        done: asyncio.Future[tuple[grpc.StatusCode, str] | None] = loop.create_future()

        def stop(status: tuple[grpc.StatusCode, str] | None = None) -> None:
            if not done.done():
                done.set_result(status)

        def admitted() -> bool:
            return self._access.admitted(name, context)

        def expel() -> None:
            if (peer := desk.peers.get(name)) and peer.stream is stream:
                desk.intake.withdraw(peer)
                desk.disconnect(peer, stream, for_good="its invite was revoked")
            stop((grpc.StatusCode.UNAUTHENTICATED, "the invite has been revoked"))

        stream = Stream(lambda: stop((grpc.StatusCode.UNAVAILABLE, "a newer stream took over")))
        reader = asyncio.create_task(self._read(name, stream, context))
        writer = asyncio.create_task(_write(stream, context))
        writer.add_done_callback(lambda _: stop())
        self._live[admitted] = expel
        try:
            status = await done
        finally:
            del self._live[admitted]
            reader.cancel()
            writer.cancel()
            if name in desk.peers:
                desk.disconnect(desk.peers[name], stream)
        if status:
            await context.abort(*status)

    async def _read(self, name: str, stream: Stream, context: Context) -> None:
        peer = None
        try:
            peer = await self._greet(name, stream, context)
            await self._receive(peer, stream, context)
        except Error as error:
            self._desk.journal.note("refused", name, str(error))
            if peer:
                self._desk.disconnect(peer, stream, for_good="it broke the protocol")
            stream.end(_CAUSES.get(type(error), pb.End.PROTOCOL_BROKEN), str(error))
        except (EOFError, TimeoutError):
            pass
        finally:
            stream.outbox.put_nowait(None)

    async def _greet(self, name: str, stream: Stream, context: Context) -> Peer:
        settings = self._desk.rounds.settings
        hello = (await _expect("hello", context, HELLO_SECONDS)).hello
        if hello.protocol != pb.PROTOCOL_VERSION:
            raise ProtocolError(
                f"the client speaks protocol {hello.protocol} and the coordinator "
                f"{pb.PROTOCOL_VERSION}; install the same localsgd on both"
            )
        stream.instance = hello.instance
        welcome = pb.Welcome(
            run_id=self._run_id,
            private=settings.private,
            compression=settings.compression,
            top_k=settings.top_k,
            sections=["controls"] * (choose_algorithm(settings).correction == "control"),
            correction=choose_algorithm(settings).correction,
            config=json.dumps(settings.config),
            frozen_stay=settings.frozen == "local",
        )
        stream.send(pb.ServerMessage(welcome=welcome))
        join = (await _expect("join", context, JOIN_SECONDS)).join
        await self._require_name_free(name, stream)
        return self._desk.join(name, stream, join)

    async def _require_name_free(self, name: str, stream: Stream) -> None:
        """A process that answers keeps its name. One that has vanished gives way."""
        peer = self._desk.peers.get(name)
        while peer and (rival := peer.stream) and rival.instance != stream.instance:
            heard, deadline = rival.signs_of_life, time.monotonic() + PROBE_SECONDS
            rival.send(pb.ServerMessage(ping=True))
            while peer.stream is rival:
                if rival.signs_of_life > heard:
                    raise AccessError(f"another process is already in this run as {name}")
                if time.monotonic() > deadline:
                    return
                await asyncio.sleep(0.02)

    async def _receive(self, peer: Peer, stream: Stream, context: Context) -> None:
        desk = self._desk
        upload: Upload | None = None
        rate = _RateLimit()
        unwanted_bytes = 0  # What is still on its way of an update that has been turned down.
        while peer.stream is stream:
            message, data = await _next(context)
            stream.signs_of_life += 1
            kind = message.WhichOneof("body")
            if peer.stream is not stream:
                return
            if kind == "report":
                if upload and peer.upload is upload and desk.rounds.owes(peer.name):
                    fault = BadUpdateError("truncated: it broke off")
                    desk.intake.reject(peer, upload.report, fault)
                outcome = await desk.intake.begin(peer, message.report)
                upload = outcome if isinstance(outcome, Upload) else None
                assert desk.framings is not None
                largest = max(desk.framings.initial.nbytes, desk.framings.snapshot.nbytes)
                unwanted_bytes = min(message.report.total_bytes, largest)
                if outcome is False:
                    rate.count()
            elif kind == "leave":
                desk.disconnect(peer, stream, for_good="left the run")
            elif kind in ("hello", "join"):
                raise ProtocolError(f"a second {kind} on one stream")
            elif kind == "pong" or (upload is None and not 1024 <= len(data) <= unwanted_bytes):
                rate.count()
            unwanted_bytes -= len(data)
            if upload and (data or kind is None):
                wants_more = await desk.intake.add_chunk(peer, upload, message, data)
                upload = upload if wants_more else None


class _RateLimit:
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


async def _next(context: Context) -> tuple[pb.ClientMessage, memoryview]:
    frame = await context.read()
    if not isinstance(frame, bytes):
        raise EOFError
    return wire.unpack(pb.ClientMessage, frame)


async def _expect(kind: str, context: Context, seconds: float) -> pb.ClientMessage:
    message, _ = await asyncio.wait_for(_next(context), seconds)
    if message.WhichOneof("body") != kind:
        raise ProtocolError(f"expected a {kind} message")
    return message


async def _write(stream: Stream, context: Context) -> None:
    # A write fails when the client has gone, which ends the session like any other disconnect.
    with suppress(grpc.aio.BaseError, grpc.aio.InternalError, SupersededError):
        while (frames := await stream.outbox.get()) is not None:
            for index, frame in enumerate(frames):
                await context.write(frame)
                # Flow control lets a long transfer move only while the client reads it.
                stream.signs_of_life += index > 0
