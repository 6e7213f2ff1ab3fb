"""Further connections that carry the chunks of one site's stream, on a long and fast link.

gRPC's window is the same for every caller, strangers included, and Python can set no quota on its
memory. Its probing widens a window up to 1 GiB whenever the coordinator is slow to answer. So the
window stays small, and an invited site that needs more gets more windows, out of a fixed number.
The site's `connection/lanes.py` says how frames are dealt to them.
"""

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import Any

import grpc

from localsgd_common import wire
from localsgd_common.errors import ProtocolError
from localsgd_common.limits import HEARTBEAT_SECONDS, MAX_LANES

Context = grpc.aio.ServicerContext[bytes, bytes]


class _Lane:
    def __init__(self, pointer: bytes) -> None:
        self.pointer = pointer
        self.inbox: asyncio.Queue[bytes] = asyncio.Queue(1)
        self.outbox: asyncio.Queue[bytes | None] = asyncio.Queue()
        self.has_room = asyncio.Semaphore(1)

    async def receive(self, context: Context) -> None:
        while isinstance(frame := await context.read(), bytes):
            if frame != self.pointer:
                await self.inbox.put(frame)

    async def send(self, context: Context) -> None:
        """A lane's own pointer says that it is granted, and then serves as its heartbeat."""
        frame: bytes | None = self.pointer
        while frame is not None:
            await context.write(frame)
            if frame is not self.pointer:
                self.has_room.release()
            frame = self.pointer
            with suppress(TimeoutError):
                async with asyncio.timeout(HEARTBEAT_SECONDS):
                    frame = await self.outbox.get()


class Call:
    """A site's stream with its lanes, if it has any, to read and write as one."""

    def __init__(self, name: str, context: Context, cut: Callable[[], object]) -> None:
        self.key = name, _header(context, wire.STREAM_KEY)
        self.cut = cut
        self.lanes: dict[bytes, _Lane] = {}
        self._context = context
        self._turn = 0

    async def read(self) -> object:
        frame = await self._context.read()
        if isinstance(frame, bytes) and len(frame) < 8 and frame in wire.LANE_POINTERS.values():
            if frame not in self.lanes:
                raise ProtocolError("a chunk was sent on a lane that is not open")
            return await self.lanes[frame].inbox.get()
        return frame

    async def write(self, frame: bytes) -> None:
        if self.lanes and len(frame) >= wire.LANE_FRAME_BYTES:
            self._turn += 1
            lane = list(self.lanes.values())[self._turn % len(self.lanes)]
            await lane.has_room.acquire()
            lane.outbox.put_nowait(frame)
            frame = lane.pointer
        await self._context.write(frame)


class Lanes:
    """Grants lanes to live streams. `identify` returns a caller's name, or ends its call."""

    def __init__(self, identify: Callable[[Context], Awaitable[str]]) -> None:
        self._identify = identify
        self._calls: dict[tuple[str, object], Call] = {}
        self.granted = 0

    def open(self, name: str, context: Context, cut: Callable[[], object]) -> Call:
        """Let this stream have lanes. `cut` ends it, if one of them breaks."""
        call = Call(name, context, cut)
        self._calls[call.key] = call
        return call

    def close(self, call: Call) -> None:
        """The stream has ended. Its lanes do so once they have sent what they still hold."""
        if self._calls.get(call.key) is call:
            del self._calls[call.key]
        for lane in call.lanes.values():
            lane.outbox.put_nowait(None)

    async def serve(self, _: object, context: Context) -> None:
        """Carry one lane. A call that ends without a word has been turned down."""
        call = self._calls.get((await self._identify(context), _header(context, wire.STREAM_KEY)))
        pointers = {str(number): pointer for number, pointer in wire.LANE_POINTERS.items()}
        pointer = pointers.get(_header(context, wire.LANE_KEY))
        if call is None or pointer is None or pointer in call.lanes or not self._has_room(call):
            return
        lane = call.lanes[pointer] = _Lane(pointer)
        self.granted += 1
        tasks = [asyncio.create_task(each(context)) for each in (lane.receive, lane.send)]
        try:
            await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        finally:
            self.granted -= 1
            call.cut()
            for task in tasks:
                task.cancel()
            await asyncio.gather(*tasks, return_exceptions=True)

    def _has_room(self, call: Call) -> bool:
        """A round waits for its slowest site, so the first to ask must leave lanes for the rest."""
        return self.granted < MAX_LANES and len(call.lanes) < max(2, MAX_LANES // len(self._calls))


def _header(context: Context, key: str) -> Any:
    return next((value for name, value in context.invocation_metadata() or () if name == key), None)
