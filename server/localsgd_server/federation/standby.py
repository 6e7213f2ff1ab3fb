"""The gRPC service at which standing sites wait between runs. `standby.proto` has the protocol."""

import asyncio
import logging
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, NoReturn

import grpc

from localsgd_common import wire
from localsgd_common.errors import ProtocolError
from localsgd_common.limits import HEARTBEAT_SECONDS, MAX_SITE_STATE_BYTES
from localsgd_protos.standby_pb2 import DESCRIPTOR, Notice, SiteState
from localsgd_server.federation.admission import Admission, Context
from localsgd_server.transport.service import HELLO_SECONDS, RateLimit

logger = logging.getLogger("localsgd.server")

SERVICE = DESCRIPTOR.services_by_name["Standby"].full_name


@dataclass
class _Stream:
    state: SiteState
    wake: asyncio.Event = field(default_factory=asyncio.Event)
    told: Notice | None = None


class StandbyService:
    """Keeps what each connected site has last said, and tells it what `notice_for` returns."""

    def __init__(
        self, admission: Admission, notice_for: Callable[[str, SiteState], Notice]
    ) -> None:
        self._admission = admission
        self._notice_for = notice_for
        self._streams: dict[str, _Stream] = {}
        self._is_closed = False

    @property
    def states(self) -> dict[str, SiteState]:
        return {name: stream.state for name, stream in self._streams.items()}

    def add_to(self, server: grpc.aio.Server) -> None:
        handler: grpc.RpcMethodHandler[Any, Any] = grpc.stream_stream_rpc_method_handler(
            self._stand, SiteState.FromString, Notice.SerializeToString
        )
        service = grpc.method_handlers_generic_handler(SERVICE, {"Stand": handler})
        server.add_generic_rpc_handlers([service])

    def announce(self) -> None:
        """Send each site its notice now, if that has changed."""
        for stream in self._streams.values():
            stream.wake.set()

    def close(self) -> None:
        self._is_closed = True
        self.announce()

    def all_told(self) -> bool:
        streams = self._streams.items()
        return all(each.told == self._notice_for(name, each.state) for name, each in streams)

    async def _stand(self, _: object, context: Context) -> None:
        name = await self._admission.identify(context)
        try:
            stream = _Stream(await asyncio.wait_for(_next(context), HELLO_SECONDS))
            wire.require_same_protocol(client=stream.state.protocol)
            await self._attend(name, stream, context)
        except ProtocolError as error:
            await context.abort(grpc.StatusCode.PERMISSION_DENIED, str(error))
        except (EOFError, TimeoutError, grpc.aio.InternalError):
            pass

    async def _attend(self, name: str, stream: _Stream, context: Context) -> None:
        if earlier := self._streams.get(name):
            earlier.wake.set()
        else:
            logger.info("%s: standing by", name)
        self._streams[name] = stream
        reader = asyncio.create_task(_read(stream, context))
        reader.add_done_callback(lambda _: stream.wake.set())
        try:
            await self._write(name, stream, context, reader)
        finally:
            reader.cancel()
            if self._streams.get(name) is stream:
                del self._streams[name]
                logger.info("%s: no longer standing by", name)

    async def _write(
        self, name: str, stream: _Stream, context: Context, reader: asyncio.Task[None]
    ) -> None:
        repeat_at = 0.0
        while not (reader.done() or self._is_closed):
            stream.wake.clear()
            if objection := self._admission.objection(name, context):
                await context.abort(grpc.StatusCode.UNAUTHENTICATED, objection)
            if (newer := self._streams.get(name, stream)) is not stream:
                await _give_way(context, newer.state.instance != stream.state.instance)
            notice = self._notice_for(name, stream.state)
            if notice != stream.told or time.monotonic() > repeat_at:
                await context.write(notice)
                stream.told, repeat_at = notice, time.monotonic() + HEARTBEAT_SECONDS - 1
            with suppress(TimeoutError):
                await asyncio.wait_for(stream.wake.wait(), 1)
        if reader.done():
            reader.result()


async def _give_way(context: Context, to_another_process: bool) -> NoReturn:
    if to_another_process:
        await context.abort(grpc.StatusCode.ABORTED, "another `localsgd site` has this invite")
    raise EOFError


async def _read(stream: _Stream, context: Context) -> None:
    rate = RateLimit()
    with suppress(EOFError):
        while True:
            stream.state = await _next(context)
            stream.wake.set()
            rate.count()


async def _next(context: Context) -> SiteState:
    state = await context.read()
    if not isinstance(state, SiteState):
        raise EOFError
    if state.ByteSize() > MAX_SITE_STATE_BYTES:
        raise ProtocolError(f"a site's state may take {MAX_SITE_STATE_BYTES:,} bytes")
    return state
